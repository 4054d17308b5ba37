"""Delivers each request's committed output to the clients of this process that are subscribed to it."""

import asyncio
import time
from collections import OrderedDict
from collections.abc import Sequence
from contextlib import suppress
from itertools import islice, zip_longest
from typing import Any

from django.db import DatabaseError

from requests_app.core import database, notices, threads
from requests_app.streaming.catch_up import CatchUpReader
from requests_app.streaming.positions import QueuePositions
from requests_app.streaming.snapshots import FinalState, Head, final_state, read_heads
from requests_app.streaming.subscription import ChoiceUpdate, Subscription

__all__ = ["ChoiceUpdate", "FinalState", "StreamBroker", "Subscription", "final_state"]

# Requests with no token yet are polled in rotation, so that a long queue costs no more than a short one.
WAITING_PER_POLL = 500
# A notice is passed to this many of a request's subscriptions. Any more are fed from the database, at a bounded pace.
NOTIFIED_PER_REQUEST = 4
ENDINGS_AT_ONCE = 200  # before the event loop does its other work
# When many streams end together, every client is told before their tasks wake to clean up and write to the log.
CLEANUP_DELAY_SECONDS = 1


class StreamBroker:
    """Feeds all of a process's subscriptions from notices. It polls the database too, as any notice may be lost.

    A poll ends the subscriptions that lack only their end, and finds which others are behind. The reader of each
    request's user then reads what those lack.

    An engine notifies the process that has a request's lease. If a poll finds that a request has no lease, or that
    another process has it, this one watches the request: it asks the engines, again and again, for its notices too.
    """

    def __init__(self, web: int) -> None:
        self._web = web  # this process's primary key
        # Each request's subscriptions in order, with the reader of any that has been behind.
        self._subscriptions: dict[str, dict[Subscription, CatchUpReader | None]] = {}
        self._waiting: OrderedDict[str, None] = OrderedDict()  # the ids of the requests that have no output yet
        self._started: set[str] = set()  # the ids of the rest
        self._due: set[str] = set()  # the ids to poll at once
        self._notified: set[str] = set()  # the ids that a notice has brought up to date since the last poll
        self._watched: set[str] = set()
        self._readers: dict[int, CatchUpReader] = {}  # by user
        self._wake = asyncio.Event()
        self.positions = QueuePositions()

    def subscribe(self, public_id: str, offsets: list[int]) -> Subscription:
        """The request need not exist yet."""
        subscription = Subscription(public_id, offsets)
        self._subscriptions.setdefault(public_id, {})[subscription] = None
        if public_id not in self._started:
            self._waiting[public_id] = None
        return subscription

    def unsubscribe(self, subscription: Subscription) -> None:
        subscription.close()
        others = self._subscriptions.get(subscription.public_id, {})
        if reader := others.pop(subscription, None):
            reader.remove(subscription)
        if not others:
            self._subscriptions.pop(subscription.public_id, None)
            self._waiting.pop(subscription.public_id, None)
            self._started.discard(subscription.public_id)
            self._watched.discard(subscription.public_id)

    def catch_up(self, public_id: str) -> None:
        """Read the request from the database now, and not at the next poll."""
        if public_id in self._subscriptions:
            self._due.add(public_id)
            self._wake.set()

    async def listen(self) -> None:
        async for notice in notices.listen(notices.group_of(self._web), notices.SUBSCRIBERS):
            self._handle(notice)

    async def poll(self) -> None:
        next_poll = next_renewal = 0.0
        async with asyncio.TaskGroup() as self._reads:
            self._reads.create_task(self.positions.run())
            while True:
                with suppress(TimeoutError):
                    async with asyncio.timeout(next_poll - time.monotonic()):
                        await self._wake.wait()
                self._wake.clear()
                ids, self._due = self._due, set()
                if time.monotonic() >= next_poll:
                    ids.update(self._started - self._notified, self._next_waiting())
                    self._notified.clear()
                    next_poll = time.monotonic() + notices.POLL_SECONDS
                if time.monotonic() >= next_renewal:
                    await self._watch(list(self._watched))
                    next_renewal = time.monotonic() + notices.WATCH_SECONDS
                behind = [each for each in ids if self._may_be_behind(each)]
                await asyncio.gather(*map(self._find_behind, database.in_batches(behind)))

    def _handle(self, notice: dict[str, Any]) -> None:
        if notice["type"] == "progress":
            self._apply_progress(notice)
        for public_id in notice["ids"]:
            self.catch_up(public_id)

    def _apply_progress(self, notice: dict[str, Any]) -> None:
        for public_id, weights in notice["started"]:
            for subscription in islice(self._subscriptions.get(public_id, ()), NOTIFIED_PER_REQUEST):
                subscription.weights = weights
        changed: dict[Subscription, None] = {}
        for public_id, index, first, texts, marks, finish_reason in notice["runs"]:
            if not (subscriptions := self._subscriptions.get(public_id)):
                continue
            if public_id in self._waiting:
                self._mark_started(public_id)
            is_plain, room, is_behind = not (index or marks or finish_reason), NOTIFIED_PER_REQUEST, False
            for each in subscriptions:
                if (room := room - 1) < 0:
                    is_behind = True
                    break
                if not (is_plain and each.relay_text(first, texts)):
                    is_behind |= not each.apply_notice(
                        index, first, list(zip_longest(texts, marks or ())), finish_reason
                    )
                    changed[each] = None
            if is_behind:
                self.catch_up(public_id)
            else:
                self._notified.add(public_id)
        for public_id, *counts, finished_at in notice["completed"]:
            if subscriptions := self._subscriptions.get(public_id):
                notified = list(islice(subscriptions, NOTIFIED_PER_REQUEST))
                changed |= dict.fromkeys(notified)
                if sum([each.apply_completion(counts, finished_at) for each in notified]) < len(subscriptions):
                    self.catch_up(public_id)
        for each in changed:  # So each client gets one write for all that the commit has for it.
            if each.deliver():
                each.wake()

    def _next_waiting(self) -> list[str]:
        ids = list(islice(self._waiting, WAITING_PER_POLL))
        for public_id in ids:
            self._waiting.move_to_end(public_id)
        return ids

    def _mark_started(self, public_id: str) -> None:
        if public_id in self._waiting:
            del self._waiting[public_id]
            self._started.add(public_id)

    def _may_be_behind(self, public_id: str) -> bool:
        """False if its subscriptions have ended or are known to be behind, so that stalled clients cost no reads."""
        for each, reader in self._subscriptions.get(public_id, {}).items():
            if not (each.has_ended or (reader and reader.is_behind(each))):
                return True
        return False

    async def _find_behind(self, ids: Sequence[str]) -> None:
        try:
            heads = await threads.streaming.run(read_heads, ids)
        except DatabaseError:  # The heartbeat reports an outage.
            return
        told: list[Subscription] = []
        for count, head in enumerate(heads, 1):
            told += self._apply_head(head)
            if count % ENDINGS_AT_ONCE == 0 and told:
                await asyncio.sleep(0)
        if told:
            self._reads.create_task(_wake_all(told))
        live = (head.public_id for head in heads if not head.has_ended and head.web != self._web)
        unwatched = [each for each in live if each in self._subscriptions and each not in self._watched]
        self._watched.update(unwatched)
        await self._watch(unwatched)
        for public_id in unwatched:  # No notice comes of what was committed between the read and the watch.
            self.catch_up(public_id)

    def _apply_head(self, head: Head) -> list[Subscription]:
        """Returns the subscriptions whose replies it has ended."""
        if head.has_ended or head.pieces:
            self._mark_started(head.public_id)
        if head.has_ended:
            self._watched.discard(head.public_id)
        subscriptions, told = self._subscriptions.get(head.public_id, {}), []
        for number, each in enumerate(subscriptions):
            if each.has_ended:
                continue
            if number < NOTIFIED_PER_REQUEST and each.apply_head(head):
                told += [each] * each.deliver()
            elif head.has_ended or (each.wants_output and head.pieces > each.piece_count):
                if head.user not in self._readers:
                    self._readers[head.user] = CatchUpReader(head.user, self._reads.create_task)
                subscriptions[each] = self._readers[head.user]
                self._readers[head.user].add(each)
        return told

    async def _watch(self, ids: list[str]) -> None:
        for some in database.in_batches(ids):
            notice = {"type": "watch", "web": self._web, "ids": some}
            await threads.streaming.run_unchecked(notices.send, notices.ENGINES, notice)


async def _wake_all(told: list[Subscription]) -> None:
    if len(told) > ENDINGS_AT_ONCE:
        await asyncio.sleep(CLEANUP_DELAY_SECONDS)
    for some in database.in_batches(told, ENDINGS_AT_ONCE):
        for each in some:
            each.wake()
        await asyncio.sleep(0)
