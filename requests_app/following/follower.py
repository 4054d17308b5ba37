import asyncio
from collections.abc import AsyncIterator
from dataclasses import dataclass

from requests_app.following.snapshots import Ending, Snapshot


@dataclass(frozen=True, slots=True)
class Delta:
    index: int
    text: str
    offset: int  # how many of the choice's tokens have been delivered, with this delta's
    finish_reason: str | None


class Follower:
    """One client's view of one request: every token once and in order, then the ending."""

    def __init__(self, public_id: str, offsets: list[int]) -> None:
        self.public_id = public_id
        self.offsets = offsets
        self.ending: Ending | None = None
        self._finished: set[int] = set()
        self._undelivered: dict[int, Delta] = {}
        self._changed = asyncio.Event()

    async def deltas(self, patience: float | None = None) -> AsyncIterator[list[Delta]]:
        """Yields what is new, or an empty list after `patience` seconds of nothing. At its end, `ending` is set."""
        while self._undelivered or self.ending is None:
            if not self._undelivered:
                self._changed.clear()
                try:
                    async with asyncio.timeout(patience):
                        await self._changed.wait()
                except TimeoutError:
                    yield []
                continue
            deltas, self._undelivered = list(self._undelivered.values()), {}
            yield deltas

    def final(self) -> Ending:
        if self.ending is None:
            raise RuntimeError(f"{self.public_id} has not ended")
        return self.ending

    def take_run(self, index: int, first: int, count: int, text: str, finish_reason: str | None) -> bool:
        """Take tokens from a notice. False means that they do not follow on, so the database must be read."""
        if first == self.offsets[index]:
            self._add(index, count, text, finish_reason)
        return first + count <= self.offsets[index]

    def take_snapshot(self, snapshot: Snapshot) -> None:
        for index, choice in enumerate(snapshot.choices):
            new = choice.texts[self.offsets[index] - choice.first :]  # notices may have come while it was being read
            self._add(index, len(new), "".join(new), choice.finish_reason)
        if snapshot.ending:
            self.ending = snapshot.ending
            self._changed.set()

    def _add(self, index: int, count: int, text: str, finish_reason: str | None) -> None:
        if index in self._finished:
            return
        self.offsets[index] += count
        if finish_reason:
            self._finished.add(index)
        if text or finish_reason:
            before = self._undelivered[index].text if index in self._undelivered else ""
            self._undelivered[index] = Delta(index, before + text, self.offsets[index], finish_reason)
            self._changed.set()
