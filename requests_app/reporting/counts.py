"""The counters and histograms of /metrics. They are stored, so all web processes agree and a prune lowers none."""

from bisect import bisect_left
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from operator import attrgetter

from requests_app.core import database, money
from requests_app.models import Count, Request

BOUNDS = (0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1.0, 2.5, 5.0, 10.0, 30.0, 60.0, 300.0, 1800.0)
BUCKETS = (*map(str, BOUNDS), "+Inf")
SUM = "sum"
TOKENS = {
    "prompt_tokens": "Prompt tokens of the requests that started.",
    "cached_tokens": "Prompt tokens found in the prefix cache.",
    "completion_tokens": "Generated tokens that were committed.",
    "accepted_prediction_tokens": "Draft tokens that proved right.",
    "rejected_prediction_tokens": "Draft tokens that were computed and dropped.",
}

Counts = dict[tuple[str, str, str], float]  # by name, model and part


def observation(seconds: float) -> dict[str, float]:
    """A histogram of one time. A histogram maps each bucket to its count and SUM to the total, so they add up."""
    return {BUCKETS[bisect_left(BOUNDS, seconds)]: 1, SUM: max(0.0, seconds)}


def add(requests: Iterable[Request]) -> None:
    """Adds ended requests to the stored counts. The caller must mark them settled in the same transaction."""
    rows = {key: [value] for key, value in _count(requests).items()}
    database.add_to_rows(Count, ("name", "model", "part"), ("value",), rows)


def add_lost_engine(model: str) -> None:
    """Counts a lost engine. Its row cannot be counted instead, because the next engine may take that row over."""
    database.add_to_rows(Count, ("name", "model", "part"), ("value",), {("engines_lost", model, ""): [1]})


def read() -> Counts:
    """The stored counts plus the unsettled requests. Call it in a `read_snapshot`, so that none is counted twice."""
    unsettled = Request.objects.unsettled().exclude(started_at=None, finished_at=None)
    counts = _count(unsettled.defer("label", "end_user", "abort_note", "error"))
    for name, model, part, value in Count.objects.values_list("name", "model", "part", "value"):
        counts[name, model, part] += value
    return counts


def _count(requests: Iterable[Request]) -> Counts:
    by_model = defaultdict(list)
    for request in requests:  # A rejected call may name any model at all.
        by_model[(request.revision_id and request.model) or ""].append(request)
    counts: Counts = defaultdict(float)
    for model, own in by_model.items():
        counts.update(((name, model, part), value) for name, part, value in _of_one_model(own))
    return counts


def _of_one_model(requests: list[Request]) -> Iterator[tuple[str, str, float]]:
    ended = [request for request in requests if request.finished_at]
    for (status, reason), count in Counter((request.status, request.abort_reason) for request in ended).items():
        yield "requests", f"{status} {reason or ''}", count
    if costs := [divmod(request.cost, money.MILLION) for request in ended if request.cost]:
        # Whole numbers add up exactly in any order. Prometheus would take the least decrease for a reset.
        for part, amounts in zip(("micros", "picos"), zip(*costs, strict=True), strict=True):
            yield "cost", part, sum(amounts)
    started = [request for request in requests if request.started_at]
    for kind in TOKENS if started else ():
        yield kind, "", sum(filter(None, map(attrgetter(f"all_{kind}" if kind == "cached_tokens" else kind), started)))
    for name, end in ("queue_wait", "started_at"), ("time_to_first_token", "first_token_at"):
        times = [(at - each.created_at).total_seconds() for each in requests if (at := getattr(each, end))]
        for bucket, count in Counter(bisect_left(BOUNDS, seconds) for seconds in times).items():
            yield name, BUCKETS[bucket], count
        if times:
            yield name, SUM, sum(seconds for seconds in times if seconds > 0)
