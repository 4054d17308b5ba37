"""Decides whether new requests may enter the queue, and where: pauses, revocations, quotas, queue length and turns.

All of it is checked inside the transaction that admits them, so no request gets past a change that has committed.
"""

import math
import zlib
from collections import Counter
from collections.abc import Iterator, Sequence
from datetime import datetime, timedelta
from itertools import count

from django.db import connection

from inference.interface.fairness import next_turn
from requests_app.auth.callers import Caller, invalid_key
from requests_app.core import database, limits
from requests_app.core.errors import ApiError
from requests_app.lifecycle.changes import PreparedRequest
from requests_app.models import ApiKey, Pause, Request, Team
from requests_app.models.requests import IS_QUEUED

MINUTE = timedelta(seconds=60)
RESERVE_DIVISOR = 100  # each user may have this fraction of a full queue, so that a flood cannot shut others out

_LOCK = zlib.crc32(b"reins gate")
_BLOCKS = f"""
    SELECT scope FROM {Pause._meta.db_table} WHERE scope = 'all' OR user_id = %s OR key_id = %s
    UNION ALL SELECT 'revoked' FROM {ApiKey._meta.db_table} WHERE id = %s AND revoked_at IS NOT NULL
"""
_PAUSED = {"all": "all calls", "user": "this user's calls", "key": "this key's calls"}

_TABLE = Request._meta.db_table
_QUEUED = f"FROM {_TABLE} WHERE {IS_QUEUED} AND revision_id = %s AND priority = %s"
_QUEUE_STATE = f"""SELECT
    (SELECT coalesce(max(id), 0) FROM {_TABLE}),
    (SELECT coalesce(min(turn), 0) {_QUEUED} AND losses = 0),
    (SELECT max(turn) {_QUEUED} AND user_id = %s)
"""

# For each revision: the newest request's id when its queue was last counted, and that count. Each later request adds
# at most one, so the queue needs counting again only when it may be nearly full.
queue_counts: dict[int, tuple[int, int]] = {}


def lock_shared() -> datetime:
    """Takes a shared lock, so that no pause or revocation commits before we do. Call it before locking rows.

    It returns the database's time, which saves a query.
    """
    if not database.is_postgresql():  # SQLite has one writer at a time
        return database.now()
    with connection.cursor() as cursor:
        cursor.execute("SELECT pg_advisory_xact_lock_shared(%s), clock_timestamp()", [_LOCK])
        return cursor.fetchone()[1]


def lock_exclusive() -> None:
    """Waits for the admissions and claims under way, and makes later ones wait. Call it before locking rows."""
    if database.is_postgresql():
        with connection.cursor() as cursor:
            cursor.execute("SELECT pg_advisory_xact_lock(%s)", [_LOCK])


def require_open(caller: Caller, wanted: int, now: datetime, is_batch: bool = False) -> None:
    """Raises ApiError unless the caller may start `wanted` new requests."""
    caller.require_generation()
    key = caller.key
    with connection.cursor() as cursor:
        cursor.execute(_BLOCKS, [caller.user.pk, *[key.pk if key else None] * 2])
        blocks = sorted(scope for (scope,) in cursor.fetchall())
    if "revoked" in blocks:
        raise invalid_key()
    if blocks:
        raise ApiError("paused", f"An operator has paused {_PAUSED[blocks[0]]}. Try again later.")
    for limited in caller.limited:
        _require_quota(limited, wanted, is_batch, now)


def assign_turns(requests: Sequence[PreparedRequest], user: int) -> list[int]:
    """Returns each request's turn in the fair queue of its model and priority. Raises ApiError if a queue is full."""
    turns: dict[tuple[int, int], Iterator[int]] = {}
    with connection.cursor() as cursor:
        for queue in {(request.revision_id, request.priority) for request in requests}:
            cursor.execute(_QUEUE_STATE, [*queue, *queue, user])
            newest_id, being_served, users_last = cursor.fetchone()
            turns[queue] = count(next_turn(being_served, users_last))
    _require_queue_space([request for request in requests if not request.batch], user, newest_id)
    return [next(turns[request.revision_id, request.priority]) for request in requests]


def _require_queue_space(requests: Sequence[PreparedRequest], user: int, newest_id: int) -> None:
    for (revision, model), wanted in Counter((request.revision_id, request.model) for request in requests).items():
        if wanted > limits.QUEUED:
            raise ApiError("invalid_value", f"The queue holds at most {limits.QUEUED} requests. Split the list.")
        counted_id, length = queue_counts.get(revision, (0, 0))
        if newest_id < counted_id or length + newest_id - counted_id + wanted > limits.QUEUED:
            queue = Request.objects.queued().filter(revision=revision, batch=None)
            length = queue.count()
            queue_counts[revision] = newest_id, length
            reserve = max(1, limits.QUEUED // RESERVE_DIVISOR)
            if length + wanted > limits.QUEUED and queue.filter(user=user)[:reserve].count() + wanted > reserve:
                message = f"The queue for {model} is full: it holds at most {limits.QUEUED} requests. Try again soon."
                raise ApiError("queue_full", message)


def _require_quota(limited: ApiKey | Team, wanted: int, is_batch: bool, now: datetime) -> None:
    """Lines of batches get what live calls leave of a quota, and live calls do not count them."""
    if limited.max_live_requests is None and limited.requests_per_minute is None:
        return
    if database.is_postgresql():  # lock it, so that web processes count and insert one after the other
        list(type(limited).objects.filter(pk=limited.pk).select_for_update(no_key=True).values_list("pk"))
    kind, subject = ("team", f"The team {limited}") if isinstance(limited, Team) else ("key", "This key")
    requests = Request.objects.filter(**{kind: limited}, **({} if is_batch else {"batch": None}))
    if (most := limited.max_live_requests) is not None:
        live = _count_live(kind, limited.pk, is_batch)
        if live + wanted > most:
            allowed = f"{most} live request{'s' * (most != 1)}"
            message = f"{subject} may have {allowed}. It has {live}, and this call asks for {wanted} more."
            raise ApiError("too_many_requests", message, is_final=wanted > most)
    if (most := limited.requests_per_minute) is not None:
        message = f"{subject} may start {most} request{'s' * (most != 1)} in a minute."
        if wanted > most:
            raise ApiError("rate_limit_exceeded", f"{message} This call asks for {wanted}.", is_final=True)
        recent = requests.filter(created_at__gt=now - MINUTE).exclude(status=Request.Status.REJECTED)
        for blocking_time in recent.order_by("-created_at").values_list("created_at", flat=True)[most - wanted :][:1]:
            wait = min(MINUTE.seconds, math.ceil((blocking_time + MINUTE - now).total_seconds()))
            raise ApiError("rate_limit_exceeded", f"{message} Try again in {wait} s.", retry_after=wait)


def _count_live(kind: str, pk: int, with_lines: bool) -> int:
    index = database.indexed_by({"key": "request_live", "team": "request_team_live"}[kind])
    live = f"{kind}_id IS NOT NULL AND {kind}_id = %s AND finished_at IS NULL"
    live += "" if with_lines else " AND batch_id IS NULL"
    with connection.cursor() as cursor:
        return cursor.execute(f"SELECT count(*) FROM {_TABLE} {index} WHERE {live}", [pk]).fetchone()[0]
