"""Delivers each request's committed output to the clients of this process that are subscribed to it."""

import asyncio
import time
from collections import OrderedDict
from collections.abc import AsyncIterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from itertools import islice, zip_longest
from typing import Any

from django.db import DatabaseError

from requests_app.core import database, notices, threads
from requests_app.lifecycle.pieces import Piece, is_visible
from requests_app.streaming import snapshots
from requests_app.streaming.snapshots import FinalState, Snapshot

# Requests with no token yet are polled in rotation, so that a long queue costs no more than a short one.
WAITING_PER_POLL = 500


@dataclass(slots=True)
class ChoiceUpdate:
    """The pieces of one choice that a client has not been sent yet."""

    index: int
    pieces: list[Piece]
    offset: int  # how many of the choice's pieces have been delivered, these included
    finish_reason: str | None

    @property
    def has_output(self) -> bool:
        return any(map(is_visible, self.pieces))


class Subscription:
    """One client's view of one request: every piece once and in order, and then the final state."""

    def __init__(self, public_id: str, offsets: list[int]) -> None:
        self.public_id = public_id
        self.offsets = offsets
        self.final: FinalState | None = None
        self._finished: set[int] = set()
        self._undelivered: dict[int, ChoiceUpdate] = {}
        self._changed = asyncio.Event()

    async def updates(self, timeout: float | None = None) -> AsyncIterator[list[ChoiceUpdate]]:  # noqa: ASYNC109
        """Yields what is new until the request ends, or an empty list after `timeout` seconds with nothing new."""
        while self._undelivered or self.final is None:
            if not self._undelivered:
                self._changed.clear()
                try:
                    async with asyncio.timeout(timeout):
                        await self._changed.wait()
                except TimeoutError:
                    yield []
                continue
            updates, self._undelivered = list(self._undelivered.values()), {}
            yield updates

    def result(self) -> FinalState:
        """Call it once `updates` is exhausted."""
        if self.final is None:
            raise RuntimeError(f"{self.public_id} has not ended")
        return self.final

    def apply_notice(self, index: int, first: int, pieces: list[Piece], finish_reason: str | None) -> bool:
        """Returns False if an earlier notice was lost, so that the database must be read."""
        if first == self.offsets[index]:
            self._add(index, pieces, finish_reason)
        return first + len(pieces) <= self.offsets[index]

    def apply_snapshot(self, snapshot: Snapshot) -> None:
        for index, choice in enumerate(snapshot.choices):
            # Notices may have delivered some of these pieces while the snapshot was being read.
            self._add(index, choice.pieces[self.offsets[index] - choice.first :], choice.finish_reason)
        if snapshot.final:
            self.final = snapshot.final
            self._changed.set()

    def _add(self, index: int, pieces: list[Piece], finish_reason: str | None) -> None:
        if index in self._finished or not (pieces or finish_reason):
            return
        self.offsets[index] += len(pieces)
        if finish_reason:
            self._finished.add(index)
        update = self._undelivered.setdefault(index, ChoiceUpdate(index, [], 0, None))
        update.pieces += pieces
        update.offset, update.finish_reason = self.offsets[index], finish_reason
        self._changed.set()


class StreamBroker:
    """Feeds all of a process's subscriptions from notices. It polls the database too, as any notice may be lost."""

    def __init__(self) -> None:
        self._subscriptions: dict[str, set[Subscription]] = {}
        self._waiting: OrderedDict[str, None] = OrderedDict()  # the ids of the requests that have no output yet
        self._started: set[str] = set()  # the ids of the rest
        self._behind: set[str] = set()  # the ids to read at once
        self._wake = asyncio.Event()

    def subscribe(self, public_id: str, offsets: list[int]) -> Subscription:
        """The request need not exist yet."""
        subscription = Subscription(public_id, offsets)
        self._subscriptions.setdefault(public_id, set()).add(subscription)
        if public_id not in self._started:
            self._waiting[public_id] = None
        return subscription

    def unsubscribe(self, subscription: Subscription) -> None:
        others = self._subscriptions.get(subscription.public_id, set())
        others.discard(subscription)
        if not others:
            self._subscriptions.pop(subscription.public_id, None)
            self._waiting.pop(subscription.public_id, None)
            self._started.discard(subscription.public_id)

    def catch_up(self, public_id: str) -> None:
        """Read the request from the database now, and not at the next poll."""
        if public_id in self._subscriptions:
            self._behind.add(public_id)
            self._wake.set()

    async def listen(self) -> None:
        async for notice in notices.listen(notices.SUBSCRIBERS):
            self._handle(notice)

    async def poll(self) -> None:
        next_poll = 0.0
        while True:
            with suppress(TimeoutError):
                async with asyncio.timeout(next_poll - time.monotonic()):
                    await self._wake.wait()
            self._wake.clear()
            ids, self._behind = self._behind, set()
            if time.monotonic() >= next_poll:
                ids.update(self._started, self._next_waiting())
                next_poll = time.monotonic() + notices.POLL_SECONDS
            with suppress(DatabaseError):  # the heartbeat reports an outage
                for some in database.in_batches(list(ids)):
                    await self._read(some)

    def _handle(self, notice: dict[str, Any]) -> None:
        for public_id, index, first, texts, marks, finish_reason in notice["runs"]:
            self._mark_started(public_id)
            for subscription in self._subscriptions.get(public_id, ()):
                if not subscription.apply_notice(index, first, list(zip_longest(texts, marks or ())), finish_reason):
                    self.catch_up(public_id)
        for public_id in notice["ended"]:
            self.catch_up(public_id)

    def _next_waiting(self) -> list[str]:
        ids = list(islice(self._waiting, WAITING_PER_POLL))
        for public_id in ids:
            self._waiting.move_to_end(public_id)
        return ids

    def _mark_started(self, public_id: str) -> None:
        if public_id in self._waiting:
            del self._waiting[public_id]
            self._started.add(public_id)

    async def _read(self, ids: Sequence[str]) -> None:
        # Only the subscriptions that exist now get the result. One made during the read may need earlier pieces.
        readers = {i: open_ for i in ids if (open_ := [s for s in self._subscriptions.get(i, ()) if s.final is None])}
        if readers:
            offsets = {i: list(map(min, zip(*(s.offsets for s in each), strict=True))) for i, each in readers.items()}
            for public_id, snapshot in (await threads.streaming.run(snapshots.read, offsets)).items():
                self._mark_started(public_id)
                for subscription in readers[public_id]:
                    subscription.apply_snapshot(snapshot)
