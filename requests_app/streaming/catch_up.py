"""Brings one user's subscriptions up to date from the database, without delaying anyone else's."""

import asyncio
import time
from collections.abc import Callable, Coroutine
from typing import Any

from django.db import DatabaseError

from requests_app.core import threads
from requests_app.core.sharing import owner
from requests_app.streaming.snapshots import READ_BYTES, read_snapshots
from requests_app.streaming.subscription import Subscription

HELD_BYTES = 2**23  # of stored output that was read for a user, and is not sent yet. Parsed, it is ten times as much
BYTES_PER_SECOND = 2**21  # of stored output: 100,000 plain tokens, or 3,000 with 20 logprobs each
LONGEST_PAUSE = 0.5  # seconds; the user's other streams cannot end meanwhile
CHOICES_AT_ONCE = 2000
REQUESTS_AT_ONCE = 200


class CatchUpReader:
    """Does one bounded read at a time, and only for subscriptions whose clients are waiting for more."""

    def __init__(self, user: int, start_task: Callable[[Coroutine[Any, Any, None]], Any]) -> None:
        self._user, self._start_task = user, start_task
        self._behind: set[Subscription] = set()
        self._queue: dict[Subscription, None] = {}  # those that are behind and waiting, in order
        self._over_limit: dict[Subscription, None] = {}  # those that left the queue until less is held
        self._held: dict[Subscription, int] = {}
        self._held_total = 0
        self._is_running = False

    def is_behind(self, subscription: Subscription) -> bool:
        return subscription in self._behind

    def add(self, subscription: Subscription) -> None:
        self._behind.add(subscription)
        subscription.on_waiting = self._on_waiting
        if subscription.is_waiting and not subscription.has_updates:
            self._enqueue(subscription)

    def remove(self, subscription: Subscription) -> None:
        subscription.on_waiting = None
        self._behind.discard(subscription)
        self._queue.pop(subscription, None)
        self._over_limit.pop(subscription, None)
        self._release(subscription)

    def _on_waiting(self, subscription: Subscription) -> None:
        self._release(subscription)
        if subscription in self._behind:
            self._enqueue(subscription)

    def _release(self, subscription: Subscription) -> None:
        self._held_total -= self._held.pop(subscription, 0)
        if self._over_limit and self._held_total < HELD_BYTES:
            for each in self._over_limit:
                self._enqueue(each)
            self._over_limit.clear()

    def _enqueue(self, subscription: Subscription) -> None:
        self._queue[subscription] = None
        if not self._is_running:
            self._is_running = True
            self._start_task(self._run())

    async def _run(self) -> None:
        owner.set(self._user)
        while self._queue:
            started = time.monotonic()
            if size := await self._read(self._next_batch()):
                # Reading and encoding keep the interpreter busy, so a user with a backlog gets only part of the time.
                pause = max(size / BYTES_PER_SECOND, time.monotonic() - started if self._queue else 0)
                await asyncio.sleep(min(pause, LONGEST_PAUSE))
        self._is_running = False

    def _next_batch(self) -> dict[str, Subscription]:
        batch: dict[str, Subscription] = {}
        choices = 0
        for subscription in self._queue:
            if choices >= CHOICES_AT_ONCE or len(batch) >= REQUESTS_AT_ONCE:
                break
            if subscription.public_id not in batch:
                batch[subscription.public_id] = subscription
                choices += len(subscription.offsets)
        for subscription in batch.values():
            del self._queue[subscription]
            self._behind.discard(subscription)  # A notice that comes during the read makes it behind again.
        return batch

    async def _read(self, batch: dict[str, Subscription]) -> int:
        """Returns the bytes read. Past HELD_BYTES it reads no pieces, but a stream that has them all still ends."""
        most = READ_BYTES if self._held_total < HELD_BYTES else 0
        offsets = {name: each.offsets[:] if each.wants_output else None for name, each in batch.items()}
        try:
            snapshots = await threads.streaming.run(read_snapshots, offsets, most)
        except DatabaseError:  # The heartbeat reports an outage, and the broker's next poll tries again.
            return 0
        for public_id, snapshot in snapshots.items():
            if (subscription := batch[public_id]).on_waiting is None:  # Its client has left.
                continue
            subscription.apply_snapshot(snapshot)
            self._held[subscription] = self._held.get(subscription, 0) + snapshot.size
            self._held_total += snapshot.size
            if subscription.has_ended:
                self._behind.discard(subscription)
            elif snapshot.is_partial:
                self._behind.add(subscription)
            self._queue.pop(subscription, None)
            if subscription.is_waiting and not subscription.has_updates:
                self._release(subscription)
                if snapshot.is_partial and self._held_total >= HELD_BYTES:
                    self._over_limit[subscription] = None
                elif subscription in self._behind:
                    self._enqueue(subscription)
        return sum(snapshot.size for snapshot in snapshots.values())
