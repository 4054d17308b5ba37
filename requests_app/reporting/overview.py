"""The dashboard's figures. Each is for the requests within a *reach*, as `Caller.reach` gives it."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta
from typing import Any

from django.contrib.auth.models import User
from django.db.models import CharField, Count, F, FloatField, Func, Max, Min, Q, Sum
from django.db.models.functions import Cast, Coalesce, Left

from requests_app.core import database
from requests_app.models import Process, Reading, Request
from requests_app.models.requests import LIVE, RequestQuerySet

RECENT = timedelta(minutes=10)
LOSSES_COUNTED = timedelta(hours=24)
LISTED_USERS = 5
ERRORS = ("failed", "rejected")
TOKENS = F("prompt_tokens") + F("completion_tokens")
SPANS = {"hour": (60, 1), "day": (96, 15)}  # how many points a chart has, and the minutes in each point
BLANKED_LIFE = timedelta(hours=1)  # how long a request whose texts are gone is taken to have been live, at most
EVERYTHING = (Q(),)


class Seconds(Func):
    """A time as a number of seconds. Django's own difference of two times calls Python for each row on SQLite."""

    template = "CAST(EXTRACT(EPOCH FROM %(expressions)s) AS double precision)"
    output_field = FloatField()

    def as_sqlite(self, compiler: Any, connection: Any, **context: Any) -> Any:
        return self.as_sql(compiler, connection, template="(julianday(%(expressions)s) * 86400)", **context)


_SUMS = {
    "requests": Count("pk"),
    "first_tokens": Count("first_token_at"),
    "first_token_seconds": Sum(Seconds("first_token_at") - Seconds("created_at"), default=0),
}


@dataclass(frozen=True)
class Loss:
    """The last engine of a model that did not stop in good order."""

    engine: Process
    at: datetime
    cause: str
    count: int  # of that model's engines that were lost within LOSSES_COUNTED
    is_replaced: bool


def present(reach: Sequence[Q] = EVERYTHING) -> dict[str, Any]:
    """The live requests, the requests of the last few minutes, and the users who sent the most."""
    since = database.now() - RECENT
    total: Counter[str] = Counter()
    users: dict[int, Counter[str]] = defaultdict(Counter)
    owner = database.unindexed("user")
    for part in reach:
        started = Sum(TOKENS, filter=Q(started_at__isnull=False), default=0)
        recent = _since(since, part).values(owner=owner, state=Cast("status", CharField()))
        # An older request that is still live counts towards its user, and not towards the recent rates.
        older = Request.objects.filter(part, created_at__lt=since).among_live()
        older_sums = older.values(owner=owner, state=Cast("status", CharField())).annotate(live=Count("pk"))
        rows: list[Any] = [*recent.annotate(**_SUMS, tokens=started), *older_sums.annotate(tokens=started)]
        for row in rows:
            user, status = row.pop("owner"), row.pop("state")
            count = row.get("requests", 0) + row.pop("live", 0)
            total.update(row | {status if status in LIVE else "errors" if status in ERRORS else "ended": count})
            users[user].update({status: count, "tokens": row["tokens"]})
    ranked = sorted(users, key=lambda user: (-users[user]["tokens"], -users[user]["queued"], user))[:LISTED_USERS]
    names = dict(User.objects.filter(pk__in=ranked).values_list("pk", "username"))
    return {
        "running": total["running"],
        "queued": total["queued"],
        "requests_per_minute": total["requests"] / (RECENT.seconds / 60),
        "tokens": total["tokens"],
        "error_share": total["errors"] / total["requests"] if total["requests"] else None,
        "first_token_seconds": _mean_first_token(total),
        "users": [{"name": names[user]} | {name: users[user][name] for name in (*LIVE, "tokens")} for user in ranked],
    }


def history(span: str, reach: Sequence[Q] = EVERYTHING, with_engines: bool = True) -> dict[str, Any]:
    """A list of points for each series. A request belongs to the point in which it was created."""
    points, minutes = SPANS[span]
    now = database.now().timestamp() / 60
    first = int(now) // minutes - points + 1
    sums: list[Counter[str]] = [Counter() for _ in range(points)]
    counts = {status: Count("pk", filter=Q(status=status)) for status in (*ERRORS, "aborted")}
    for part in reach:
        requests = _since(datetime.fromtimestamp(60 * first * minutes, UTC), part)
        # Both databases write a time as ISO text, in UTC.
        by_minute: Any = requests.values(minute=Left(Cast("created_at", CharField()), len("2030-01-31 12:00")))
        for row in by_minute.annotate(**_SUMS, **counts, output=Sum("completion_tokens")):
            minute = int(datetime.fromisoformat(row.pop("minute")).replace(tzinfo=UTC).timestamp()) // 60
            if (at := minute // minutes - first) < points:
                sums[at].update(row)
    series: dict[str, list[Any]] = {name: [each[name] for each in sums] for name in ("requests", "output", *counts)}
    series["first_token"] = [_mean_first_token(each) for each in sums]
    if with_engines:
        series |= _readings(first, points, minutes, now)
    return {"span": span, "start": 60 * first * minutes, "step": 60 * minutes, "series": series}


def earliest_live_at(at: datetime) -> datetime:
    """A time before which no request was created that was still live at `at`.

    Only the requests that have their texts are indexed by their end, so it allows BLANKED_LIFE for the others.
    """
    at = at.astimezone(UTC)
    unsettled = Request.objects.filter(settled=False).exclude(finished_at__lt=at)
    settled = Request.objects.filter(settled=True, blanked_at=None, finished_at__gte=at)
    # With the column itself, SQLite would walk its index from the oldest request.
    start = Min(Coalesce("created_at", "finished_at"))
    found = [each.aggregate(start=start)["start"] for each in (unsettled, settled)]
    return min([at - BLANKED_LIFE, *filter(None, found)])


def engines() -> tuple[list[Process], list[Loss]]:
    """The living engines, and the last loss of each model that has lost an engine lately."""
    now = database.now()
    rows = Process.objects.engines().defer("card", "token_gaps")
    living = list(rows.living().with_pause().order_by("model", "pk"))
    is_lost = Q(stopped_at=None) | Q(loss__isnull=False)
    lost = rows.filter(is_lost, beat_at__gt=now - LOSSES_COUNTED).exclude(pk__in=[engine.pk for engine in living])
    by_model: dict[str, list[int]] = defaultdict(list)
    for model, pk in lost.order_by("beat_at").values_list("model", "pk"):
        by_model[model].append(pk)
    serving = {engine.model for engine in living if engine.state in (Process.State.READY, Process.State.UNLOADED)}
    return living, [
        Loss(last, last.beat_at, last.loss or "stopped answering", len(by_model[last.model]), last.model in serving)
        for last in rows.filter(pk__in=[pks[-1] for pks in by_model.values()]).order_by("model")
    ]


def _since(start: datetime, part: Q) -> RequestQuerySet:
    return Request.objects.filter(part, created_at__gte=start)


def _mean_first_token(sums: Counter[str]) -> float | None:
    return max(0, sums["first_token_seconds"]) / sums["first_tokens"] if sums["first_tokens"] else None


def _readings(first: int, points: int, minutes: int, now: float) -> dict[str, list[Any]]:
    """What the engines measured. A point is null where there was no engine to measure it.

    Tokens are a mean rate. The queue is the highest sample, and the KV cache the highest share of any one engine.
    """
    series: dict[str, list[Any]] = {name: [None] * points for name in ("tokens", "queued", "kv")}
    readings = Reading.objects.filter(minute__gte=first * minutes).values_list(F("minute") / minutes)
    for step, tokens, queued, kv_share in readings.annotate(Sum("tokens"), Max("most_queued"), Max("most_kv_share")):
        if (at := step - first) < points:
            series["tokens"][at] = tokens / max(60 * min(minutes, now - step * minutes), 5)
            series["queued"][at], series["kv"][at] = queued, kv_share
    return series
