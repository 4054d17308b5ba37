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
from requests_app.models import Request
from requests_app.streaming.catch_up import CatchUpReader
from requests_app.streaming.positions import QueuePositions
from requests_app.streaming.snapshots import FinalState, final_state
from requests_app.streaming.subscription import ChoiceUpdate, Subscription

__all__ = ["ChoiceUpdate", "FinalState", "StreamBroker", "Subscription", "final_state"]

# Requests with no token yet are polled in rotation, so that a long queue costs no more than a short one.
WAITING_PER_POLL = 500
# A notice is passed to this many of a request's subscriptions. Any more are fed from the database, at a bounded pace.
NOTIFIED_PER_REQUEST = 4


class StreamBroker:
    """Feeds all of a process's subscriptions from notices. It polls the database too, as any notice may be lost.

    A poll only finds which subscriptions are behind. The reader of each request's user then reads what they lack.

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
                with suppress(DatabaseError):  # the heartbeat reports an outage
                    for some in database.in_batches([each for each in ids if self._may_be_behind(each)]):
                        await self._find_behind(some)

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
        subscriptions = self._subscriptions.get(public_id, {}).items()
        return any(not (each.has_ended or (reader and reader.is_behind(each))) for each, reader in subscriptions)

    async def _find_behind(self, ids: Sequence[str]) -> None:
        requests, unwatched = Request.objects.filter(public_id__in=ids), []
        heads = requests.values_list("public_id", "user", "web", "finished_at", "pieces")
        for public_id, user, web, finished_at, pieces in await threads.streaming.run(tuple, heads):
            if finished_at or pieces:
                self._mark_started(public_id)
            subscriptions = self._subscriptions.get(public_id, {})
            if finished_at:
                self._watched.discard(public_id)
            elif subscriptions and web != self._web and public_id not in self._watched:
                unwatched.append(public_id)
            for each in subscriptions:
                if not each.has_ended and (finished_at or (each.wants_output and pieces > each.piece_count)):
                    if user not in self._readers:
                        self._readers[user] = CatchUpReader(user, self._reads.create_task)
                    subscriptions[each] = self._readers[user]
                    self._readers[user].add(each)
        self._watched.update(unwatched)
        await self._watch(unwatched)
        for public_id in unwatched:  # No notice comes of what was committed between the read and the watch.
            self.catch_up(public_id)

    async def _watch(self, ids: list[str]) -> None:
        if ids:
            notice = {"type": "watch", "web": self._web, "ids": ids}
            await threads.streaming.run_unchecked(notices.send, notices.ENGINES, notice)
