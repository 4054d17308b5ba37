"""A request's events, which are its changes of status.

Its row tells when it was admitted, when its first attempt began and when it ended. So events are stored only for a
request that has gone back to the queue: the start of each of its attempts, and each return.
"""

from collections import defaultdict
from collections.abc import Collection
from datetime import datetime
from typing import NamedTuple

from requests_app.models import Event, Request

Status = Request.Status


class StatusChange(NamedTuple):
    at: datetime
    kind: str
    engine: str | None = None  # its id
    cause: str | None = None  # why the request went back to the queue


def read(requests: Collection[int]) -> dict[int, list[StatusChange]]:
    """The events of each of these requests, oldest first. For a live one, call it in a `read_snapshot`."""
    stored = defaultdict(list)
    changes = Event.objects.filter(request__in=requests)
    for pk, *change in changes.values_list("request", "at", "kind", "engine__public_id", "cause"):
        stored[pk].append(StatusChange._make(change))
    found = {}
    times = "created_at", "started_at", "finished_at"
    rows = Request.objects.filter(pk__in=requests).values_list("pk", "status", "attempts", "engine__public_id", *times)
    for pk, status, attempts, engine, created_at, started_at, finished_at in rows:
        admission = [] if status == Status.REJECTED else [StatusChange(created_at, Status.QUEUED.value)]
        if attempts == 1 and started_at and engine:
            stored[pk].append(StatusChange(started_at, Status.RUNNING.value, engine))
        found[pk] = admission + stored[pk] + ([StatusChange(finished_at, status)] if finished_at else [])
    return found
