import asyncio
from collections.abc import AsyncIterator
from dataclasses import dataclass

from requests_app.lifecycle.pieces import Piece, is_news
from requests_app.streaming.snapshots import FinalState, Snapshot


@dataclass(slots=True)
class Delta:
    index: int
    pieces: list[Piece]
    offset: int  # how many of the choice's pieces have been delivered, with this delta's
    finish_reason: str | None

    @property
    def is_news(self) -> bool:
        return self.finish_reason is not None or any(map(is_news, self.pieces))


class Subscription:
    """One client's view of one request: every piece once and in order, then the ending."""

    def __init__(self, public_id: str, offsets: list[int]) -> None:
        self.public_id = public_id
        self.offsets = offsets
        self.ending: FinalState | None = None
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

    def final(self) -> FinalState:
        if self.ending is None:
            raise RuntimeError(f"{self.public_id} has not ended")
        return self.ending

    def take_run(self, index: int, first: int, pieces: list[Piece], finish_reason: str | None) -> bool:
        """Take pieces from a notice. False means that they do not follow on, so the database must be read."""
        if first == self.offsets[index]:
            self._add(index, pieces, finish_reason)
        return first + len(pieces) <= self.offsets[index]

    def take_snapshot(self, snapshot: Snapshot) -> None:
        for index, choice in enumerate(snapshot.choices):
            # Notices may have come while it was being read.
            self._add(index, choice.pieces[self.offsets[index] - choice.first :], choice.finish_reason)
        if snapshot.ending:
            self.ending = snapshot.ending
            self._changed.set()

    def _add(self, index: int, pieces: list[Piece], finish_reason: str | None) -> None:
        if index in self._finished or not (pieces or finish_reason):
            return
        self.offsets[index] += len(pieces)
        if finish_reason:
            self._finished.add(index)
        delta = self._undelivered.setdefault(index, Delta(index, [], 0, None))
        delta.pieces += pieces
        delta.offset, delta.finish_reason = self.offsets[index], finish_reason
        self._changed.set()
