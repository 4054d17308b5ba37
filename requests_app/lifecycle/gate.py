"""Pauses, revocations and quotas, checked inside the transaction that admits or claims, so that nothing slips past."""

import math
import zlib
from datetime import datetime, timedelta

from django.db import connection

from requests_app.auth.callers import Caller, invalid_key
from requests_app.core import database
from requests_app.core.errors import ApiError
from requests_app.models import ApiKey, Pause, Request
from requests_app.reporting import usage

MINUTE = timedelta(seconds=60)

_LOCK = zlib.crc32(b"reins gate")
_BARS = f"""
    SELECT scope FROM {Pause._meta.db_table} WHERE scope = 'all' OR user_id = %s OR key_id = %s
    UNION ALL SELECT 'revoked' FROM {ApiKey._meta.db_table} WHERE id = %s AND revoked_at IS NOT NULL
"""
_PAUSED = {"all": "all calls", "user": "this user's calls", "key": "this key's calls"}


def lock_shared() -> datetime:
    """Before any row is locked: keep the gate as it is until the commit. Returns the time, which saves a query."""
    if not database.is_postgresql():  # SQLite has one writer at a time
        return database.now()
    with connection.cursor() as cursor:
        cursor.execute("SELECT pg_advisory_xact_lock_shared(%s), clock_timestamp()", [_LOCK])
        return cursor.fetchone()[1]


def lock_exclusive() -> None:
    """Before any row is locked: wait for those who are passing. Later ones see what this transaction changes."""
    if database.is_postgresql():
        with connection.cursor() as cursor:
            cursor.execute("SELECT pg_advisory_xact_lock(%s)", [_LOCK])


def require_open(caller: Caller, wanted: int, now: datetime) -> None:
    """For `wanted` new requests."""
    key = caller.key
    with connection.cursor() as cursor:
        cursor.execute(_BARS, [caller.user.pk, *[key.pk if key else None] * 2])
        bars = sorted(bar for (bar,) in cursor.fetchall())
    if "revoked" in bars:
        raise invalid_key()
    if bars:
        raise ApiError("paused", f"An operator has paused {_PAUSED[bars[0]]}. Try again later.")
    if key and (key.max_live_requests, key.requests_per_minute, key.tokens_per_day) != (None, None, None):
        _require_quota(key, wanted, now)


def _require_quota(key: ApiKey, wanted: int, now: datetime) -> None:
    if database.is_postgresql():  # web processes count and insert one after the other
        list(ApiKey.objects.filter(pk=key.pk).select_for_update(no_key=True).values_list("pk"))
    if key.tokens_per_day is not None and usage.tokens_of(key, now.date()) >= key.tokens_per_day:
        message = f"This key has used its {key.tokens_per_day} tokens for today. It gets more at 00:00 UTC."
        raise ApiError("insufficient_quota", message, is_final=True)

    if (most := key.max_live_requests) is not None:
        live = Request.objects.live().filter(key=key).count()
        if live + wanted > most:
            message = f"This key may have {most} live requests. It has {live}, and this call asks for {wanted} more."
            raise ApiError("too_many_requests", message, is_final=wanted > most)

    if (most := key.requests_per_minute) is not None:
        message = f"This key may start {most} requests in a minute."
        if wanted > most:
            raise ApiError("rate_limit_exceeded", f"{message} This call asks for {wanted}.", is_final=True)
        recent = Request.objects.filter(key=key, created_at__gt=now - MINUTE).exclude(status=Request.Status.REJECTED)
        for in_the_way in recent.order_by("-created_at").values_list("created_at", flat=True)[most - wanted :][:1]:
            wait = min(MINUTE.seconds, math.ceil((in_the_way + MINUTE - now).total_seconds()))
            raise ApiError("rate_limit_exceeded", f"{message} Try again in {wait} s.", retry_after=wait)
