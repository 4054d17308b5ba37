"""Moves a queued request to its next fallback, when its model has declined it or can no longer answer."""

import asyncio
import time
from collections import Counter
from contextlib import suppress
from functools import partial
from operator import attrgetter

from django.db import DatabaseError

from requests_app.admission import calls, catalog, fallbacks, fetching
from requests_app.admission.costs import CallCosts
from requests_app.api.readmission import AT_ONCE, LOOK_SECONDS, SLICE_SECONDS, translate
from requests_app.core import database, notices, shared_reads, statements, threads
from requests_app.core.errors import ApiError
from requests_app.core.sharing import owner
from requests_app.core.writer import writer
from requests_app.lifecycle import queue, sql, transitions
from requests_app.lifecycle.changes import PreparedRequest
from requests_app.models import Request
from requests_app.models.fields import escaped

FETCHING = 4  # of one user's requests, whose URLs are being fetched, or are held in memory


class FallbackMover:
    """Every web process runs one. Two may prepare the same request, and only the first moves it."""

    def __init__(self) -> None:
        self._fetched: dict[int, fetching.Fetched | None] = {}  # by request. None until its URLs have been tried
        self._fetching: Counter[int] = Counter()  # how many of those each user has
        self._wanted: list[tuple[Request, fetching.Unfetched]] = []

    async def run(self) -> None:
        owner.set("fallbacks")
        self._wake = asyncio.Event()
        async with asyncio.TaskGroup() as group:
            group.create_task(self._listen())
            while True:
                self._wake.clear()
                with suppress(DatabaseError), database.tolerating("Moving requests to their fallbacks"):
                    if await threads.batches.run(self.move_some):
                        self._wake.set()
                while self._wanted:
                    group.create_task(self._fetch(*self._wanted.pop()))
                with suppress(TimeoutError):
                    async with asyncio.timeout(LOOK_SECONDS):
                        await self._wake.wait()

    def move_some(self) -> bool:
        """Returns whether there were any to move."""
        outcomes: dict[Request, PreparedRequest | None] = {}
        until, reads = time.thread_time() + SLICE_SECONDS, shared_reads.current.set(shared_reads.SharedReads())
        try:
            for request in self._due():
                if outcomes and time.thread_time() > until:
                    break
                try:
                    outcomes[request] = self._prepare(request)
                except fetching.Unfetched as unfetched:
                    if self._fetching[request.user_id] < FETCHING:
                        self._fetching[request.user_id] += 1
                        self._fetched[request.pk] = None
                        self._wanted.append((request, unfetched))
        finally:
            shared_reads.current.reset(reads)
        if outcomes:
            writer.submit(transitions.fall_back, outcomes).result()
        return bool(outcomes)

    def _due(self) -> list[Request]:
        """A request whose model is down waits where it is, for as long as its fallbacks are down too."""
        waiting = sql.WITH_FALLBACKS.run(statements.listed([escaped(name) for name in catalog.answering()]))
        due = {each.id: each for each in waiting if each.declined_at or any(map(catalog.can_answer, each.fallbacks))}
        for pk in self._fetched.keys() - due.keys():
            del self._fetched[pk]
        self._fetching = Counter(due[pk].user_id for pk in list(self._fetched))
        ready = [each.id for each in sorted(due.values(), key=attrgetter("turn")) if self._is_ready(each)][:AT_ONCE]
        whole = Request.objects.with_pks(ready).select_related("user", "key__team").order_by(*queue.ORDER)
        return [request for request in whole if request.is_live and request.fallbacks]

    def _is_ready(self, request: Request) -> bool:
        """A user whose URLs are slow to fetch holds up only their own requests."""
        if request.id in self._fetched:
            return self._fetched[request.id] is not None
        return self._fetching[request.user_id] < FETCHING

    def _prepare(self, request: Request) -> PreparedRequest | None:
        fetched, costs = self._fetched.pop(request.pk, None), CallCosts(request.user_id)
        with database.tolerating("Preparing a request for a fallback") as errors:
            try:
                sent = translate(request)
                prepare = partial(calls.prepare, sent, costs=costs, fetched=fetched)
                return fallbacks.prepare_for_next(sent, request.model or "", request.fallbacks, prepare)
            except fetching.Unfetched as error:
                unfetched = error
        if errors or fetched is not None:
            return None
        raise unfetched

    async def _fetch(self, request: Request, unfetched: fetching.Unfetched) -> None:
        owner.set(request.user_id)
        try:
            self._fetched[request.pk] = await fetching.fetch(unfetched.wanted)
        except ApiError:
            self._fetched[request.pk] = {}
        self._wake.set()

    async def _listen(self) -> None:
        async for _ in notices.listen(notices.DECLINES):
            self._wake.set()
