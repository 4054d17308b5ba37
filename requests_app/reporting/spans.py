"""Describes ended requests as spans, from their records, in the words of OpenTelemetry's GenAI conventions.

A span has only numbers, ids that Reins made, and names that an operator chose. It never has what a caller wrote.

So engines do no work for tracing, and a trace survives a crash. Times are those of the commits, by the database's
clock. `queue` lasts until an engine claims the request, and `prefill` until its first token is committed, or for all of
an embedding. `recovery` lasts from a requeue to the next claim, and the `decode` after it includes the recomputation.
"""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from datetime import datetime
from itertools import pairwise
from typing import Any, NamedTuple

from django.db.models.functions import Length

from requests_app.core import database, money
from requests_app.models import Body, Choice, Request
from requests_app.reporting import events

PARAMS_LENGTH = 2**16  # Longer parameters are left out, because parsing them would stall the process.
FINISH_REASONS = 128  # of one request's choices
# Other endpoints keep their names.
OPERATIONS = {"completions": "text_completion", "tokens": "text_completion", "responses": "chat", "messages": "chat"}
OPERATIONS |= {"ollama_chat": "chat", "ollama_generate": "text_completion", "ollama_embed": "embeddings"}
_STREAMED = Request.Transport.SSE, Request.Transport.NDJSON, Request.Transport.WEBSOCKET
# The parameters to report. One that has its default is not stored, so these are the defaults too.
PARAMS = {"temperature": 1.0, "top_p": 1.0} | dict.fromkeys(
    ("max_tokens", "top_k", "frequency_penalty", "presence_penalty")
)

Status = Request.Status


class Span(NamedTuple):
    name: str
    start: datetime
    end: datetime
    attributes: dict[str, Any]  # `error.type` marks a span that did not end well


def read(pks: Sequence[int]) -> Iterator[tuple[str | None, Span, list[Span]]]:
    """Yields each request's `traceparent`, its own span, and the spans of its phases."""
    reasons = defaultdict(list)
    with database.read_snapshot():
        requests = list(Request.objects.filter(pk__in=pks).select_related("key"))
        changes = events.read(pks)
        choices = Choice.objects.filter(request__in=pks, index__lt=FINISH_REASONS).exclude(finish_reason=None)
        for pk, reason in choices.order_by("request", "index").values_list("request", "finish_reason"):
            reasons[pk].append(reason)
        bodies = Body.objects.filter(request__in=pks).alias(length=Length("params")).filter(length__lte=PARAMS_LENGTH)
        params = dict(bodies.values_list("request", "params"))
    for request in requests:
        attributes = _attributes(request, reasons[request.pk]) | _sampling(request, params.get(request.pk))
        attributes = {name: value for name, value in attributes.items() if value is not None}
        name = " ".join(filter(None, map(attributes.get, ("gen_ai.operation.name", "gen_ai.request.model"))))
        root = Span(name or "request", request.created_at, request.finished_at or request.created_at, attributes)
        yield request.traceparent, root, list(_phases(request, changes[request.pk]))


def _attributes(request: Request, finish_reasons: Sequence[str | None]) -> dict[str, Any]:
    model = request.model if request.revision_id else None  # A rejected call may name anything as its model.
    first_token = request.first_token_at
    attributes = {
        "gen_ai.operation.name": OPERATIONS.get(request.endpoint, request.endpoint) or None,
        "gen_ai.provider.name": "reins",
        "gen_ai.request.model": model,
        "gen_ai.request.stream": request.transport in _STREAMED,
        "gen_ai.request.choice.count": request.choice_count if request.choice_count > 1 else None,
        "gen_ai.response.id": request.public_id,
        "gen_ai.response.finish_reasons": finish_reasons or None,
        "gen_ai.response.time_to_first_chunk": first_token and (first_token - request.created_at).total_seconds(),
        "error.type": "aborted" if request.status == Status.ABORTED else request.error and request.error["code"],
        "reins.status": request.status,
        "reins.abort_reason": request.abort_reason,
        "reins.endpoint": request.endpoint,
        "reins.attempts": request.attempts,
        "reins.priority": request.priority,
        "reins.key": request.key and request.key.public_id,
        "reins.cost": None if request.cost is None else money.as_text(request.cost),
    }
    if request.started_at:
        attributes |= {
            "gen_ai.response.model": model,
            "gen_ai.usage.input_tokens": request.prompt_tokens,
            "gen_ai.usage.cache_read.input_tokens": request.all_cached_tokens,
            "gen_ai.usage.output_tokens": None if request.has_vectors else request.completion_tokens,
            "gen_ai.usage.reasoning.output_tokens": request.reasoning_tokens,
        }
    return attributes


def _sampling(request: Request, params: Any) -> dict[str, Any]:
    if not isinstance(params, dict) or request.has_vectors:
        return {}
    # An upstream has defaults of its own, so only what was sent to it is known.
    given = params.get("forwarded") or PARAMS | params
    numbers: dict[str, Any] = {name: given.get(name) for name in PARAMS}
    return {f"gen_ai.request.{name}": n for name, n in numbers.items() if type(n) in (int, float) and abs(n) < 2**63}


def _phases(request: Request, changes: list[events.StatusChange]) -> Iterator[Span]:
    """Each event is a change of status, so a phase lasts from one event to the next."""
    attempt, first_token = 0, request.first_token_at
    for event, following in pairwise(changes):
        start, end = event.at, following.at
        if event.kind == Status.QUEUED:
            yield Span("recovery" if attempt else "queue", start, end, {})
        elif event.kind == Status.RUNNING:
            attempt += 1
            attributes: dict[str, Any] = {"reins.attempt": attempt, "reins.engine": str(event.engine)}
            # An engine that hands a request back in good order gives no cause.
            has_failed = following.kind == Status.FAILED or following.cause is not None
            last = attributes | ({"error.type": "attempt_failed"} if has_failed else {})
            if request.has_vectors or first_token is None or first_token > end:
                yield Span("prefill", start, end, last)
            elif first_token < start:
                yield Span("decode", start, end, last)
            else:
                yield Span("prefill", start, first_token, attributes)
                yield Span("decode", first_token, end, last)
