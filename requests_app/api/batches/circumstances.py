"""All that can give a sleeping batch something to do, read for all batches in a few queries."""

from functools import cache
from typing import Any, NamedTuple

from django.db.models import Count, Exists, OuterRef, Q, QuerySet
from django.db.models.functions import Now

from requests_app.core import database
from requests_app.core.database import CompiledQuery
from requests_app.models import ApiKey, Batch, Pause, PendingLine, Price, Process

_LIMITS = "max_live_requests", "requests_per_minute", "tokens_per_minute", "tokens_per_day", "budget_per_month"


class Circumstances(NamedTuple):
    """What decides whether a waiting batch can go on. The runner looks only at whether it has changed."""

    user: int
    batch: list[Any]
    lines: list[Any] | None
    server: list[Any]


def runnable_by(web: int) -> QuerySet[Batch]:
    """The unfinished batches that this web process has, or that no living one has."""
    has_runner = Exists(Process.objects.living().filter(pk=OuterRef("web")))
    return Batch.objects.filter(Q(web=web) | ~Q(has_runner), finished_at=None)


def of_batches(web: int) -> dict[int, Circumstances]:
    """The circumstances of each batch that this web process may run, by its primary key."""
    if not (batches := _batches(web).run()):
        return {}
    lines = {batch: counts for batch, *counts in _lines().run()}
    server = [database.now().date(), *(query.run() for query in _server())]
    return {pk: Circumstances(user, rest, lines.get(pk), server) for pk, user, *rest in batches}


@cache
def _batches(web: int) -> CompiledQuery:
    key_works = Exists(ApiKey.objects.filter(pk=OuterRef("key"), revoked_at=None).exclude(expires_at__lte=Now()))
    limits = (f"{owner}__{name}" for owner in ("key", "team") for name in _LIMITS)
    batches = runnable_by(web).annotate(is_overdue=Q(expires_at__lte=Now()), key_works=key_works)
    return CompiledQuery(batches.values_list("pk", "user", "status", "is_overdue", "key_works", *limits))


@cache
def _lines() -> CompiledQuery:
    counts = {name: Count(f"request__{name}") for name in ("finished_at", "engine", "parked_at")}
    return CompiledQuery(PendingLine.objects.values_list("batch").annotate(all=Count("pk"), **counts))


@cache
def _server() -> list[CompiledQuery]:
    engines = Process.objects.engines().living().values_list("pk", "state", "revision", "unable_since")
    pauses, prices = Pause.objects.values_list("pk"), Price.objects.values_list("pk", "input", "output")
    return [CompiledQuery(rows.order_by("pk")) for rows in (engines, pauses, prices)]
