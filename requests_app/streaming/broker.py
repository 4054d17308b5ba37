import asyncio
import time
from collections import OrderedDict
from collections.abc import Sequence
from contextlib import suppress
from itertools import islice, zip_longest
from typing import Any

from django.db import DatabaseError

from requests_app.core import database, notices, threads
from requests_app.streaming import snapshots
from requests_app.streaming.subscription import Subscription

WAITING_PER_POLL = 500  # requests with no token yet take turns, so that a long queue costs no more than a short one


class StreamBroker:
    """Feeds all of a process's followers: from notices when they follow on, and otherwise from the database."""

    def __init__(self) -> None:
        self._followers: dict[str, set[Subscription]] = {}
        self._waiting: OrderedDict[str, None] = OrderedDict()
        self._started: set[str] = set()
        self._behind: set[str] = set()
        self._wake = asyncio.Event()

    def follow(self, public_id: str, offsets: list[int]) -> Subscription:
        """The request need not exist yet."""
        subscription = Subscription(public_id, offsets)
        self._followers.setdefault(public_id, set()).add(subscription)
        if public_id not in self._started:
            self._waiting[public_id] = None
        return subscription

    def unfollow(self, subscription: Subscription) -> None:
        others = self._followers.get(subscription.public_id, set())
        others.discard(subscription)
        if not others:
            self._followers.pop(subscription.public_id, None)
            self._waiting.pop(subscription.public_id, None)
            self._started.discard(subscription.public_id)

    def catch_up(self, public_id: str) -> None:
        if public_id in self._followers:
            self._behind.add(public_id)
            self._wake.set()

    async def listen(self) -> None:
        async for notice in notices.listen(notices.SUBSCRIBERS):
            self.hear(notice)

    def hear(self, notice: dict[str, Any]) -> None:
        for public_id, index, first, texts, marks, finish_reason in notice["runs"]:
            self._note_start(public_id)
            for subscription in self._followers.get(public_id, ()):
                if not subscription.take_run(index, first, list(zip_longest(texts, marks or ())), finish_reason):
                    self.catch_up(public_id)
        for public_id in notice["ended"]:
            self.catch_up(public_id)

    async def poll(self) -> None:
        next_poll = 0.0
        while True:
            with suppress(TimeoutError):
                async with asyncio.timeout(next_poll - time.monotonic()):
                    await self._wake.wait()
            self._wake.clear()
            ids, self._behind = list(self._behind), set()
            if time.monotonic() >= next_poll:
                ids, next_poll = (
                    list({*ids, *self._started, *self._take_turns()}),
                    time.monotonic() + notices.POLL_SECONDS,
                )
            with suppress(DatabaseError):  # the heartbeat reports it
                for some in database.in_batches(ids):
                    await self._read(some)

    def _take_turns(self) -> list[str]:
        ids = list(islice(self._waiting, WAITING_PER_POLL))
        for public_id in ids:
            self._waiting.move_to_end(public_id)
        return ids

    def _note_start(self, public_id: str) -> None:
        if public_id in self._waiting:
            del self._waiting[public_id]
            self._started.add(public_id)

    async def _read(self, ids: Sequence[str]) -> None:
        # Only these followers are served: one that joins meanwhile may be further back than what is read.
        waiting = {i: open_ for i in ids if (open_ := [f for f in self._followers.get(i, ()) if f.ending is None])}
        if waiting:
            offsets = {i: list(map(min, zip(*(f.offsets for f in fs), strict=True))) for i, fs in waiting.items()}
            for public_id, snapshot in (await threads.streaming.run(snapshots.read, offsets)).items():
                self._note_start(public_id)
                for subscription in waiting[public_id]:
                    subscription.take_snapshot(snapshot)
