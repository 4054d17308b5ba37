"""What the dashboard shows."""

from collections import defaultdict
from datetime import datetime, timedelta
from statistics import median
from typing import Any

from django.db.models import Count, F, Max, Q, Sum

from requests_app import database
from requests_app.models import Pause, Process, Reading, Request

RECENT = timedelta(minutes=10)
LISTED_REQUESTS = 50
LISTED_USERS = 8
TIMED_REQUESTS = 200
SPANS = {"hour": (60, 1), "day": (96, 15)}  # points, and minutes in each


def present() -> dict[str, Any]:
    with database.one_moment():
        now = database.now()
        engines = list(Process.objects.engines().living().with_pause().order_by("pk"))
        live = Request.objects.among_live()
        loads = list(live.values_list("user__username", "status").annotate(Count("pk")))
        pauses = Pause.objects.select_related("user", "key", "engine").order_by("pk")
        return {
            "running": sum(count for _, status, count in loads if status == Request.Status.RUNNING),
            "queued": sum(count for _, status, count in loads if status == Request.Status.QUEUED),
            "tokens_per_second": sum(engine.tokens_per_second for engine in engines),
            "first_token_seconds": _usual_first_token(now),
            "engines": [_engine(engine) for engine in engines],
            "pauses": [{"scope": p.scope, "name": p.name, "actor": p.actor, "note": p.note} for p in pauses],
            "users": _heaviest_users(loads, now),
            "requests": [
                row | {"age": (now - row.pop("created_at")).total_seconds()}
                for row in live.order_by("-status", "pk").values(
                    *("public_id", "status", "label", "end_user", "model", "prompt_tokens", "completion_tokens"),
                    "created_at",
                    owner=F("user__username"),
                )[:LISTED_REQUESTS]
            ],
        }


def history() -> dict[str, Any]:
    """For each span, a list of points for each chart. A point is null where no engine was there to measure it."""
    now = database.now().timestamp() / 60
    spans = {}
    for span, (points, minutes) in SPANS.items():
        first = int(now) // minutes - points + 1
        readings = Reading.objects.filter(minute__gte=first * minutes).values_list(F("minute") / minutes)
        found = readings.annotate(
            Sum("tokens"), Sum("first_tokens"), Sum("first_token_seconds"), Max("most_queued"), Max("most_kv_share")
        )
        charts: dict[str, list[Any]] = {name: [None] * points for name in ("tokens", "first_token", "queued", "kv")}
        for step, tokens, first_tokens, first_token_seconds, queued, kv_share in found:
            if (at := step - first) < points:
                charts["tokens"][at] = tokens / max(60 * min(minutes, now - step * minutes), 5)
                charts["first_token"][at] = first_token_seconds / first_tokens if first_tokens else None
                charts["queued"][at], charts["kv"][at] = queued, kv_share
        spans[span] = {"start": 60 * first * minutes, "step": 60 * minutes, "charts": charts}
    return spans


def _engine(engine: Process) -> dict[str, Any]:
    plain = ("public_id", "model", "device", "host", "sequences", "kv_tokens_used", "kv_tokens_total")
    return {name: getattr(engine, name) for name in plain} | {"state": engine.shown_state}


def _usual_first_token(now: datetime) -> float | None:
    served = Request.objects.filter(created_at__gt=now - RECENT).exclude(first_token_at=None).order_by("-created_at")
    times = served.values_list("created_at", "first_token_at")[:TIMED_REQUESTS]
    waits = [(first - created).total_seconds() for created, first in times if first]
    return median(waits) if waits else None


def _heaviest_users(loads: list[tuple[str, str, int]], now: datetime) -> list[dict[str, Any]]:
    """By the tokens of their live and recent requests."""
    users: dict[str, dict[str, int]] = defaultdict(lambda: {"tokens": 0, "running": 0, "queued": 0})
    for name, status, count in loads:
        users[name][status] = count
    tokens = Sum(F("prompt_tokens") + F("completion_tokens"), filter=Q(started_at__isnull=False), default=0)
    recent = Q(created_at__gt=now - RECENT, created_at__lte=now)
    for requests in Request.objects.filter(recent), Request.objects.among_live().exclude(recent):
        for name, count in requests.values_list("user__username").annotate(tokens=tokens):
            users[name]["tokens"] += count
    ranked = sorted(users, key=lambda name: (-users[name]["tokens"], -users[name]["queued"], name))
    return [{"name": name} | users[name] for name in ranked[:LISTED_USERS]]
