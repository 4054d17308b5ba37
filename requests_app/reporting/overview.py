"""What the dashboard shows."""

from collections import defaultdict
from datetime import datetime, timedelta
from statistics import median
from typing import Any

from django.contrib.auth.models import User
from django.db.models import F, Max, Sum

from requests_app.core import database
from requests_app.models import Pause, Process, Reading, Request

RECENT = timedelta(minutes=10)
LISTED_REQUESTS = 50
LISTED_USERS = 8
TIMED_REQUESTS = 200
ENGINE_FIELDS = (
    "public_id",
    "model",
    "device",
    "host",
    "aliases",
    "error",
    "sequences",
    "kv_tokens_used",
    "kv_tokens_total",
)
REQUEST_FIELDS = ("public_id", "status", "label", "end_user", "model", "prompt_tokens", "completion_tokens")
TOKENS = F("prompt_tokens") + F("completion_tokens")
SPANS = {"hour": (60, 1), "day": (96, 15)}  # how many points a chart has, and the minutes in each point


def present() -> dict[str, Any]:
    """The current load, engines, pauses and live requests."""
    with database.read_snapshot():
        now = database.now()
        engines = list(Process.objects.engines().living().with_pause().order_by("model", "pk"))
        live = Request.objects.live()
        loads = list(live.values_list("user", "status", TOKENS, "created_at"))
        running_first = live.order_by(F("started_at").asc(nulls_last=True), database.unindexed("pk"))
        listed = running_first.values(*REQUEST_FIELDS, "created_at", owner=F("user__username"))[:LISTED_REQUESTS]
        pauses = Pause.in_force()
        return {
            "running": sum(status == Request.Status.RUNNING for _, status, *_ in loads),
            "queued": sum(status == Request.Status.QUEUED for _, status, *_ in loads),
            "tokens_per_second": sum(engine.tokens_per_second for engine in engines),
            "first_token_seconds": _median_time_to_first_token(now),
            "engines": [{name: getattr(e, name) for name in ENGINE_FIELDS} | {"state": e.shown_state} for e in engines],
            "pauses": [{"scope": p.scope, "name": p.name, "actor": p.actor, "note": p.note} for p in pauses],
            "users": _heaviest_users(loads, now),
            "requests": [row | {"age": (now - row.pop("created_at")).total_seconds()} for row in listed],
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


def _median_time_to_first_token(now: datetime) -> float | None:
    recent = Request.objects.filter(created_at__gt=now - RECENT).exclude(first_token_at=None).order_by("-created_at")
    times = recent.values_list("created_at", "first_token_at")[:TIMED_REQUESTS]
    waits = [(first - created).total_seconds() for created, first in times if first]
    return median(waits) if waits else None


def _heaviest_users(loads: list[tuple[int, str, int, datetime]], now: datetime) -> list[dict[str, Any]]:
    """Ranks users by the tokens of their recent requests, and of their older ones that are still running."""
    users: dict[int, dict[str, int]] = defaultdict(lambda: {"tokens": 0, "running": 0, "queued": 0})
    for user, status, tokens, created_at in loads:
        users[user][status] += 1
        users[user]["tokens"] += tokens if status == Request.Status.RUNNING and created_at <= now - RECENT else 0
    recent = Request.objects.filter(created_at__gt=now - RECENT, started_at__isnull=False)
    for user, tokens in recent.values_list(database.unindexed("user")).annotate(tokens=Sum(TOKENS)):
        users[user]["tokens"] += tokens
    ranked = sorted(users, key=lambda user: (-users[user]["tokens"], -users[user]["queued"], user))[:LISTED_USERS]
    names = dict(User.objects.filter(pk__in=ranked).values_list("pk", "username"))
    return [{"name": names[user]} | users[user] for user in ranked]
