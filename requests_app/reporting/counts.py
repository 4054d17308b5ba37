"""What each request adds to /metrics. Every web process reads the same counts, and a prune takes nothing from them."""

from collections import defaultdict
from collections.abc import Iterable

from requests_app.core import database
from requests_app.models import Count, Request
from requests_app.reporting.histograms import observation

Counts = dict[tuple[str, str, str], float]  # by name, model and part


def add(requests: Iterable[Request]) -> None:
    """The caller marks the requests settled in the same transaction."""
    rows = {key: [value] for key, value in _of(requests).items()}
    database.add_to_rows(Count, ("name", "model", "part"), ("value",), rows)


def read() -> Counts:
    """Call it within one moment."""
    counts = _of(Request.objects.unsettled().exclude(started_at=None, finished_at=None))
    for name, model, part, value in Count.objects.values_list("name", "model", "part", "value"):
        counts[name, model, part] += value
    return counts


def _of(requests: Iterable[Request]) -> Counts:
    counts: Counts = defaultdict(float)
    for request in requests:
        model = (request.revision_id and request.model) or ""  # a rejected call can name anything
        if not request.is_live:
            counts["requests", model, f"{request.status} {request.abort_reason or ''}"] += 1
        if request.started_at:
            for kind in ("prompt_tokens", "cached_tokens", "completion_tokens"):
                counts[kind, model, ""] += getattr(request, kind)
        for name, moment in (("queue_wait", request.started_at), ("time_to_first_token", request.first_token_at)):
            if moment:
                for part, value in observation((moment - request.created_at).total_seconds()).items():
                    counts[name, model, part] += value
    return counts
