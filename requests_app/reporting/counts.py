"""The counters and histograms of /metrics. They are stored, so all web processes agree and a prune lowers none."""

from collections import defaultdict
from collections.abc import Iterable

from requests_app.core import database
from requests_app.models import Count, Request
from requests_app.reporting.histograms import observation

Counts = dict[tuple[str, str, str], float]  # by name, model and part


def add(requests: Iterable[Request]) -> None:
    """Adds ended requests to the stored counts. The caller must mark them settled in the same transaction."""
    rows = {key: [value] for key, value in _count(requests).items()}
    database.add_to_rows(Count, ("name", "model", "part"), ("value",), rows)


def read() -> Counts:
    """The stored counts plus the unsettled requests. Call it in a `read_snapshot`, so that none is counted twice."""
    counts = _count(Request.objects.unsettled().exclude(started_at=None, finished_at=None))
    for name, model, part, value in Count.objects.values_list("name", "model", "part", "value"):
        counts[name, model, part] += value
    return counts


def _count(requests: Iterable[Request]) -> Counts:
    counts: Counts = defaultdict(float)
    for request in requests:
        model = (request.revision_id and request.model) or ""  # A rejected call may name any model at all.
        if not request.is_live:
            counts["requests", model, f"{request.status} {request.abort_reason or ''}"] += 1
        if request.started_at:
            for kind in ("prompt_tokens", "cached_tokens", "completion_tokens"):
                counts[kind, model, ""] += getattr(request, kind)
        for name, at in (("queue_wait", request.started_at), ("time_to_first_token", request.first_token_at)):
            if at:
                for part, value in observation((at - request.created_at).total_seconds()).items():
                    counts[name, model, part] += value
    return counts
