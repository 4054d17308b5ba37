"""The Prometheus metric families that /metrics serves."""

from collections import Counter, defaultdict
from collections.abc import Iterator
from typing import Any

from prometheus_client import Metric
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, HistogramMetricFamily
from prometheus_client.registry import Collector

from requests_app.core import database
from requests_app.models import Pause, Process, Request
from requests_app.models.requests import LIVE
from requests_app.reporting import counts, histograms

TOKENS = {
    "prompt_tokens": "Prompt tokens of the requests that started.",
    "cached_tokens": "Prompt tokens found in the prefix cache.",
    "completion_tokens": "Generated tokens that were committed.",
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
            return [*_totals(), *_gauges()]


def _totals() -> Iterator[Metric]:
    found: dict[str, dict[str, Any]] = defaultdict(lambda: defaultdict(Counter))
    for (name, model, part), value in sorted(counts.read().items()):
        found[name][model][part] = value
    for model, gaps in Process.objects.engines().exclude(token_gaps=None).values_list("model", "token_gaps"):
        found["time_between_tokens"][model].update(gaps)

    ended = CounterMetricFamily("reins_requests", "Ended requests.", labels=["model", "status", "abort_reason"])
    for model, parts in found["requests"].items():
        for part, value in parts.items():
            ended.add_metric([model, *part.split(" ")], value)
    yield ended
    for name, meaning in TOKENS.items():
        tokens = CounterMetricFamily(f"reins_{name}", meaning, labels=["model"])
        for model, parts in found[name].items():
            tokens.add_metric([model], parts[""])
        yield tokens
    for name, meaning in TIMES.items():
        times = HistogramMetricFamily(f"reins_{name}_seconds", meaning, labels=["model"])
        for model, parts in found[name].items():
            times.add_metric([model], histograms.cumulative(parts), parts[histograms.SUM])
        yield times


def _gauges() -> Iterator[Metric]:
    engines = list(Process.objects.engines().living().with_pause())
    by_status: dict[Any, int] = {(engine.model, status): 0 for engine in engines for status in LIVE}
    by_status |= Counter(Request.objects.live().values_list("model", "status"))
    live = GaugeMetricFamily("reins_live_requests", "Queued and running requests.", labels=["model", "status"])
    for labels, count in sorted(by_status.items()):
        live.add_metric(labels, count)
    yield live

    states = GaugeMetricFamily("reins_engines", "Engines that are alive.", labels=["model", "state"])
    for labels, count in Counter((engine.model, engine.shown_state) for engine in engines).items():
        states.add_metric(labels, count)
    yield states
    for name, meaning in ENGINE_GAUGES.items():
        gauge = GaugeMetricFamily(f"reins_{name}", meaning, labels=["model", "engine"])
        for engine in engines:
            gauge.add_metric([engine.model, engine.public_id], getattr(engine, name))
        yield gauge
    yield GaugeMetricFamily("reins_pauses", "Pauses in force.", Pause.objects.count())
