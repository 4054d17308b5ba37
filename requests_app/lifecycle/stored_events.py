"""Stores the events that a request's row cannot tell. `reporting/events.py` reads them, and derives the others."""

from collections.abc import Collection, Iterable
from datetime import datetime

from requests_app.core.statements import stored_time
from requests_app.lifecycle import sql
from requests_app.models import Request
from requests_app.models.fields import escaped


def add(requests: Iterable[int], kind: str, at: datetime, engine: int | None = None, cause: str | None = None) -> None:
    sql.ADD_EVENTS.run([(pk, kind, stored_time(at), engine, cause and escaped(cause)) for pk in requests])


def add_first_attempts(requests: Collection[int]) -> None:
    """Call it with locked, running requests, before their rows lose the engine or the time of the attempt."""
    attempts = Request.objects.with_pks(requests).filter(attempts=1).values_list("pk", "started_at", "engine")
    sql.ADD_EVENTS.run([(pk, Request.Status.RUNNING, stored_time(at), on, None) for pk, at, on in attempts if at])
