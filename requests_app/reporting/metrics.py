"""The Prometheus metric families that /metrics serves."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping
from itertools import accumulate
from typing import Any

from prometheus_client import Metric
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, HistogramMetricFamily
from prometheus_client.registry import Collector

from requests_app.core import database
from requests_app.models import Pause, Process, Request
from requests_app.models.requests import LIVE
from requests_app.reporting import counts
from requests_app.reporting.models import STATES, model_states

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
            return [*_totals(), *_gauges()]


def _totals() -> Iterator[Metric]:
    found: dict[str, dict[str, Any]] = defaultdict(lambda: defaultdict(Counter))
    for (name, model, part), value in sorted(counts.read().items()):
        found[name][model][part] = value
    for model, gaps in Process.objects.engines().exclude(token_gaps=None).values_list("model", "token_gaps"):
        found["time_between_tokens"][model].update(gaps)

    ended = {(model, *part.split(" ")): n for model, parts in found["requests"].items() for part, n in parts.items()}
    yield _family(CounterMetricFamily, "requests", "Ended requests.", ["model", "status", "abort_reason"], ended)
    for name, meaning in counts.TOKENS.items():
        tokens = {(model,): parts[""] for model, parts in found[name].items()}
        yield _family(CounterMetricFamily, name, meaning, ["model"], tokens)
    for name, meaning in TIMES.items():
        times = HistogramMetricFamily(f"reins_{name}_seconds", meaning, labels=["model"])
        for model, parts in found[name].items():
            cumulative = accumulate(parts[bucket] for bucket in counts.BUCKETS)
            times.add_metric([model], list(zip(counts.BUCKETS, cumulative, strict=True)), parts[counts.SUM])
        yield times


def _gauges() -> Iterator[Metric]:
    engines = list(Process.objects.engines().living().with_pause())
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


def _family(kind: Any, name: str, meaning: str, labels: list[str], values: Mapping[Any, float]) -> Metric:
    family = kind(f"reins_{name}", meaning, labels=labels)
    for label_values, value in sorted(values.items()):
        family.add_metric(label_values, value)
    return family
