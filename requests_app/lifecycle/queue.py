"""The order of the queue: which requests an engine claims, by `inference.interface.fairness`, and where each stands."""

from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass
from datetime import datetime
from typing import Any

from django.db import connection

from inference.interface.fairness import SPARE, Capacity
from requests_app.core import database, statements
from requests_app.lifecycle import sql
from requests_app.models import Process, Request
from requests_app.models.requests import IS_QUEUED, RequestQuerySet

MOST_CANDIDATES = 128  # that one claim reads for free slots
EXTRA_CANDIDATES = 32  # a full engine claims requests too, for which its users will yield
ORDER = ("-losses", "priority", "turn", "pk")

_QUEUED = f"{Request._meta.db_table} WHERE {IS_QUEUED}"
_POSITION = f"""
    SELECT id, (
        SELECT count(*) FROM {_QUEUED} AND revision_id = own.revision_id AND losses > own.losses
    ) + (
        SELECT count(*) FROM {_QUEUED} AND revision_id = own.revision_id AND losses = own.losses
        AND (priority, turn, id) <= (own.priority, own.turn, own.id)
    ) FROM {Request._meta.db_table} AS own WHERE id = %s AND status = 'queued' AND parked_at IS NULL
"""
_POSITIONS = f"""
    SELECT id, position FROM (
        SELECT id, row_number() OVER (PARTITION BY revision_id ORDER BY losses DESC, priority, turn, id) AS position
        FROM {_QUEUED}
    ) AS ranked WHERE id IN ({{ids}})
"""


def positions(pks: Sequence[int]) -> dict[int, int]:
    """The position in its model's queue of each of these requests that is queued. The next to be claimed has 1."""
    found: dict[int, int] = {}
    with connection.cursor() as cursor:
        for some in database.in_batches(pks, 20_000):
            cursor.execute(_POSITION if len(some) == 1 else _POSITIONS.format(ids=database.placeholders(some)), some)
            found.update(cursor.fetchall())
    return found


@dataclass(frozen=True)
class Eligible:
    """The queued calls that an engine may claim."""

    engine: Process
    passed_over: Collection[int] = ()
    only: int | None = None  # a request's primary key
    least_attempts: int = 0
    last: int | None = None  # the primary key of the newest that it may claim

    def first(self, capacity: Capacity, count: int) -> list[int]:
        """The primary keys of the first ones. It takes no lock."""
        now = database.now()
        return [pk for (pk,) in sql.CLAIMABLE.run(*self._params(now), *self._share(capacity, now), count)]

    def choose(self, capacity: Capacity, now: datetime) -> tuple[list[Request], bool]:
        """Locks and returns the first requests that the engine admits, and whether there may be others.

        Requests whose last engine was lost come first, and one at a time, so that another loss can be blamed on one.
        """
        share, slots = self._share(capacity, now), min(max(0, capacity.sequences), MOST_CANDIDATES)
        seen: list[int] = []
        chosen: list[Request] = []
        passed_over: dict[int, int] = {}  # for each user, the priority of their first request that stays queued

        def candidates() -> Iterator[Request]:
            """Other engines skip every row that is read here, so it reads past the free slots only if it must."""
            yield from sql.CANDIDATES.run(*self._params(now), *share, slots) if slots else ()
            if not slots or (passed_over and len(seen) == slots):
                yield from sql.CANDIDATES.run(*self._params(now, seen), *share, EXTRA_CANDIDATES)

        for request in candidates():
            seen.append(request.id)
            if request.user_id in passed_over:
                continue
            if any(priority < request.priority for priority in passed_over.values()):
                break
            tokens = request.prompt_tokens + request.completion_tokens
            if not capacity.admits(request.priority, tokens // request.choice_count, request.user_id):
                passed_over[request.user_id] = request.priority
                continue
            capacity = capacity.after(request.priority, request.choice_count, tokens, request.user_id)
            chosen.append(request)
            if request.losses:
                return chosen, True
        return chosen, len(chosen) < len(seen) or len(seen) >= max(1, slots)

    def _params(self, now: datetime, seen: Sequence[int] = ()) -> tuple[Any, ...]:
        engine, left_out = self.engine, statements.listed([*self.passed_over, *seen])
        limits = engine.revision_id, engine.context, ~(engine.features or 0)
        wanted = self.only, self.least_attempts, self.last, statements.listed(list(engine.held_adapters))
        return *limits, statements.stored_time(now), engine.pk, left_out, *wanted

    def _share(self, capacity: Capacity, now: datetime) -> tuple[int, str]:
        """The last priority to claim, and the users who have their share of the engine and must hide nobody."""
        for (first,) in sql.FIRST_PRIORITY.run(*self._params(now)) if capacity.refused else ():
            return first, statements.listed([user for user, priority in capacity.refused.items() if priority <= first])
        return SPARE, "[]"


def choose_lines(queue: RequestQuerySet, slots: int) -> list[Request]:
    """Locks and returns the first lines of batches, for an engine's spare slots."""
    chosen = []
    for request in queue.select_for_update(no_key=True, of=("self",), skip_locked=True).order_by(*ORDER)[:slots]:
        chosen.append(request)
        if request.losses or (slots := slots - request.choice_count) <= 0:
            break
    return chosen
