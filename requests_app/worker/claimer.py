"""Decides when an engine looks at the queue, and claims what it has room for."""

import math
import time
from collections.abc import Callable, Iterable
from dataclasses import replace

from django.db.models import F

from inference.interface.fairness import Capacity
from requests_app.core import database
from requests_app.lifecycle import queue, transitions
from requests_app.lifecycle.changes import Claim
from requests_app.models import Process, Request
from requests_app.worker.routing import Routing

MOST_AVOIDED = 256  # while its upstream has refused this many requests, an engine claims no others


class Claimer:
    def __init__(self, engine: Process) -> None:
        self.may_have_calls = self.may_have_lines = True  # whether calls, and lines of batches, may be waiting
        self.stuck: set[int] = set()  # requests of which the database refuses every change, so they are passed over
        self.avoided: dict[int, float] = {}  # requests that its upstream has refused, with when to try each again
        self.routing = Routing(engine)
        self._engine = engine
        self._is_polling = False  # nothing says that a call is waiting, so the write lock is not taken to find out
        self._refused: dict[int | None, float] = {}  # the users whom the engine refused at the last look at the queue
        lines = (
            Request.objects.of_base(engine.model).filter(batch__isnull=False).starting_from(Request.objects.queued())
        )
        self._queued_line = database.CompiledQuery(lines.values_list("pk")[:1])

    @property
    def retry_at(self) -> float:
        """When the first of the avoided requests may be tried again."""
        return min(self.avoided.values(), default=math.inf)

    def review(self) -> None:
        for pk in [pk for pk, until in self.avoided.items() if until <= time.monotonic()]:
            self.may_have_calls = self.may_have_lines = True
            del self.avoided[pk]

    def poll(self) -> None:
        """Has the next claim look at the queue, in case a notice was lost."""
        self._is_polling = self.may_have_lines = True
        if self.avoided:
            live = Request.objects.live().of_base(self._engine.model).filter(pk__in=self.avoided)
            self.avoided = {pk: self.avoided[pk] for pk in live.values_list("pk", flat=True)}

    def wants_calls(self, capacity: Capacity) -> bool:
        is_due = self.may_have_calls or self._is_polling or capacity.refused != self._refused
        return is_due and not capacity.is_closed and len(self.avoided) < MOST_AVOIDED

    def calls(self, capacity: Capacity, last: int | None = None) -> list[Claim]:
        """With `last`, it claims no request that was admitted after that one."""
        is_expected = self.may_have_calls and not (capacity.refused or self.routing.least_attempts)
        self.may_have_calls = self._is_polling = False  # before the query, so that a notice during it is not lost
        self._refused = capacity.refused
        passed_over = self.stuck | self.avoided.keys()
        eligible = queue.Eligible(self._engine, passed_over, None, self.routing.least_attempts, last)
        if not (is_expected or eligible.first(capacity, 1)):
            return []  # unlike a claim, that query needs no write lock
        has_more = True
        try:
            with database.tolerating("A claim"):
                claims, has_more = transitions.claim(eligible, capacity)
                return claims
            first = eligible.first(capacity, max(0, capacity.sequences) + queue.EXTRA_CANDIDATES)
            return self._claim_one(first, lambda pk: transitions.claim(replace(eligible, only=pk), capacity).claims)
        finally:
            if has_more:
                self.may_have_calls = True

    def lines(self, slots: int) -> list[Claim]:
        if slots <= 0 or len(self.avoided) >= MOST_AVOIDED:
            return []
        self.may_have_lines = False
        if not self._queued_line.run():
            return []
        others = Request.objects.exclude(pk__in=self.stuck | self.avoided.keys())
        others = others.filter(attempts__gte=F("moved_after") + self.routing.least_attempts)
        with database.tolerating("A claim") as errors:
            claims = transitions.claim_lines(self._engine, slots, others)
        if errors:
            lines = others.queued().filter(self._engine.can_serve, batch__isnull=False).order_by(*queue.ORDER)
            claims = self._claim_one(
                lines.values_list("pk", flat=True)[: queue.EXTRA_CANDIDATES],
                lambda pk: transitions.claim_lines(self._engine, slots, Request.objects.filter(pk=pk)),
            )
        if claims:
            self.may_have_lines = True
        return claims

    def _claim_one(self, pks: Iterable[int], claim: Callable[[int], list[Claim]]) -> list[Claim]:
        """Tries these requests one at a time, and fails those that cannot be claimed."""
        for pk in pks:
            with database.tolerating("Claiming one request") as errors:
                if claims := claim(pk):
                    return claims
            if errors and not transitions.fail_as_faulty(Request.objects.filter(pk=pk).queued()):
                self.stuck.add(pk)
        return []
