"""The Prometheus metric families that /metrics serves."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping
from datetime import datetime, timedelta
from itertools import accumulate
from typing import Any

from django.db.models import Count
from prometheus_client import Metric
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, HistogramMetricFamily
from prometheus_client.registry import Collector

from requests_app.auth import throttle
from requests_app.core import database, money
from requests_app.models import Batch, Delivery, Pause, Process, Request, Team
from requests_app.models.processes import SCRIPT_MARK
from requests_app.models.requests import LIVE
from requests_app.reporting import counts, usage
from requests_app.reporting.models import STATES, model_states

NEAR_EXPIRY = timedelta(hours=1)
TOTALS = counts.TOKENS | {
    "cost": "Cost of the ended requests, in the currency of the prices.",
    "engines_lost": "Engines that crashed, hung or went silent.",
}
TIMES = {
    "queue_wait": "From admission to the first claim by an engine.",
    "time_to_first_token": "From admission to the commit of the first token.",
    "time_between_tokens": "Between two tokens of one choice, as the engine made them.",
}
ENGINE_GAUGES = {
    "sequences": "Choices that the engine is working on.",
    "kv_tokens_used": "KV cache held by requests, in tokens.",
    "kv_tokens_total": "Size of the KV cache, in tokens.",
}


class RecordCollector(Collector):
    def collect(self) -> list[Metric]:
        with database.read_snapshot():
            now = database.now()
            metrics = [*_totals(), *_gauges(), *_backlogs(now)]
        return [*metrics, *_budgets(now)]  # A usage report takes a snapshot of its own.


def _totals() -> Iterator[Metric]:
    found: dict[str, dict[str, Any]] = defaultdict(lambda: defaultdict(Counter))
    for (name, model, part), value in sorted(counts.read().items()):
        found[name][model][part] = value
    for model, gaps in Process.objects.engines().exclude(token_gaps=None).values_list("model", "token_gaps"):
        found["time_between_tokens"][model].update(gaps)

    for cost in found["cost"].values():
        cost[""] = (int(cost["micros"]) * money.MILLION + int(cost["picos"])) / money.MILLION**2

    # These start at 0, because Prometheus sees no increase in the first sample of a series.
    for model in model_states():
        found["requests"][model].update({"completed ": 0, "failed ": 0})
        for name in TOTALS:
            found[name][model][""] += 0

    ended = {(model, *part.split(" ")): n for model, parts in found["requests"].items() for part, n in parts.items()}
    yield _family(CounterMetricFamily, "requests", "Ended requests.", ["model", "status", "abort_reason"], ended)
    for name, meaning in TOTALS.items():
        totals = {(model,): parts[""] for model, parts in found[name].items()}
        yield _family(CounterMetricFamily, name, meaning, ["model"], totals)
    for name, meaning in TIMES.items():
        times = HistogramMetricFamily(f"reins_{name}_seconds", meaning, labels=["model"])
        for model, parts in found[name].items():
            cumulative = accumulate(parts[bucket] for bucket in counts.BUCKETS)
            times.add_metric([model], list(zip(counts.BUCKETS, cumulative, strict=True)), parts[counts.SUM])
        yield times


def _gauges() -> Iterator[Metric]:
    engines = list(Process.objects.engines().shared().living().with_pause())
    live: dict[Any, int] = {(engine.model, status): 0 for engine in engines for status in LIVE}
    live |= Counter(Request.objects.live().values_list("model", "status"))
    yield _family(GaugeMetricFamily, "live_requests", "Queued and running requests.", ["model", "status"], live)
    states = Counter((engine.model, engine.shown_state) for engine in engines)
    yield _family(GaugeMetricFamily, "engines", "Engines that are alive.", ["model", "state"], states)
    models = {(name, state): state == own.state for name, own in model_states().items() for state in STATES}
    yield _family(GaugeMetricFamily, "model_state", "1 for the state that a model is in.", ["model", "state"], models)
    for name, meaning in ENGINE_GAUGES.items():
        loads = {(engine.model, engine.public_id): getattr(engine, name) for engine in engines}
        yield _family(GaugeMetricFamily, name, meaning, ["model", "engine"], loads)
    yield GaugeMetricFamily("reins_pauses", "Pauses in force.", Pause.objects.count())


def _backlogs(now: datetime) -> Iterator[Metric]:
    oldest: dict[tuple, float] = {(model,): 0.0 for model in model_states()}
    # Batches and scripts wait on purpose, and a request that is queued again has not waited since its admission.
    for model, since, batch, attempts in Request.objects.queued().values_list(
        "model", "created_at", "batch", "attempts"
    ):
        if not (batch or attempts or SCRIPT_MARK in (model or "")):
            oldest[model,] = max(oldest.get((model,), 0), (now - since).total_seconds())
    meaning = "How long the oldest request that has never run has been queued, leaving out batches."
    yield _family(GaugeMetricFamily, "oldest_queued_seconds", meaning, ["model"], oldest)

    batches = list(Batch.objects.filter(finished_at=None).values_list("total", "completed", "failed", "expires_at"))
    lines = sum(total - completed - failed for total, completed, failed, _ in batches)
    yield GaugeMetricFamily("reins_unfinished_batches", "Batches that have not ended.", len(batches))
    yield GaugeMetricFamily("reins_unfinished_batch_lines", "Lines of those batches that have no result.", lines)
    near = sum(expiry - now < NEAR_EXPIRY for *_, expiry in batches)
    yield GaugeMetricFamily("reins_batches_near_expiry", "Unfinished batches that expire within an hour.", near)

    statuses = Delivery.Status.PENDING.value, Delivery.Status.FAILED.value
    found = Delivery.objects.filter(status__in=statuses).values_list("status").annotate(Count("pk"))
    deliveries = {(status,): 0 for status in statuses} | {(status,): count for status, count in found}
    meaning = "Stored webhook events that are not delivered."
    yield _family(GaugeMetricFamily, "webhook_deliveries", meaning, ["status"], deliveries)
    meaning = "Failed password sign-ins in the last 15 minutes."
    yield GaugeMetricFamily("reins_failed_sign_ins", meaning, throttle.recent(now).count())


def _budgets(now: datetime) -> Iterator[Metric]:
    budgets = dict(Team.objects.exclude(budget_per_month=None).values_list("name", "budget_per_month"))
    rows = usage.report(["team"], {"month": now.date().replace(day=1)}, None) if budgets else ()
    costs = {row["team"]: row["cost"] for row in rows}
    amounts = {(team,): float(budget or 0) for team, budget in budgets.items()}
    yield _family(GaugeMetricFamily, "team_budget", "A team's budget for a month.", ["team"], amounts)
    spent = {(team,): float(costs.get(team, 0)) for team in budgets}
    yield _family(GaugeMetricFamily, "team_spent", "What a team with a budget has spent this month.", ["team"], spent)


def _family(kind: Any, name: str, meaning: str, labels: list[str], values: Mapping[Any, float]) -> Metric:
    family = kind(f"reins_{name}", meaning, labels=labels)
    for label_values, value in sorted(values.items()):
        family.add_metric(label_values, value)
    return family
