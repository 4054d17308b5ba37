"""The order of the queue: which requests an engine claims, by `inference.interface.fairness`, and where each stands."""

from collections.abc import Iterator, Sequence

from django.db import connection

from inference.interface.fairness import Capacity
from requests_app.core import database
from requests_app.models import Request
from requests_app.models.requests import IS_QUEUED, RequestQuerySet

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
    SELECT id, place FROM (
        SELECT id, row_number() OVER (PARTITION BY revision_id ORDER BY losses DESC, priority, turn, id) AS place
        FROM {_QUEUED}
    ) AS ranked WHERE id IN ({{ids}})
"""


def positions(pks: Sequence[int]) -> dict[int, int]:
    """The place in its model's queue of each of these requests that is queued. The next to be claimed has 1."""
    found: dict[int, int] = {}
    with connection.cursor() as cursor:
        for some in database.in_batches(pks, 20_000):
            cursor.execute(_POSITION if len(some) == 1 else _POSITIONS.format(ids=database.placeholders(some)), some)
            found.update(cursor.fetchall())
    return found


def claimable(queue: RequestQuerySet, capacity: Capacity) -> RequestQuerySet:
    """Leaves out the requests of users who have their share of the engine, so that they hide nobody behind them."""
    if not capacity.refused:
        return queue
    first = queue.filter(losses=0).order_by("priority").values_list("priority", flat=True).first()
    if first is None:
        return queue
    refused = [user for user, priority in capacity.refused.items() if priority <= first]
    return queue.filter(priority__lte=first).exclude(user__in=refused)


def choose(queue: RequestQuerySet, capacity: Capacity) -> list[Request]:
    """Locks and returns the first requests that the engine admits.

    Requests whose last engine was lost come first, and one at a time, so that another loss can be blamed on one.
    """
    unlocked = claimable(queue, capacity).select_for_update(no_key=True, of=("self",), skip_locked=True)
    ordered = unlocked.order_by(*ORDER)
    chosen: list[Request] = []
    passed_over: dict[int, int] = {}  # for each user, the priority of their first request that stays queued

    def candidates(places: int) -> Iterator[Request]:
        """Other engines skip every row that is read here, so it reads past the free places only if it must."""
        first = list(ordered[:places])
        yield from first
        if not places or (passed_over and len(first) == places):
            yield from ordered.exclude(pk__in=[request.pk for request in first])[:EXTRA_CANDIDATES]

    for request in candidates(max(0, capacity.sequences)):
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
            break
    return chosen


def choose_lines(queue: RequestQuerySet, places: int) -> list[Request]:
    """Locks and returns the first lines of batches, for an engine's spare places."""
    chosen = []
    for request in queue.select_for_update(no_key=True, of=("self",), skip_locked=True).order_by(*ORDER)[:places]:
        chosen.append(request)
        if request.losses or (places := places - request.choice_count) <= 0:
            break
    return chosen
