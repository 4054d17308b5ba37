"""Responses as the record has them. Call these within one moment."""

from typing import Any

from requests_app.api.openai.responses.builder import ResponseBuilder
from requests_app.auth.callers import Caller
from requests_app.core.errors import ApiError, quoted
from requests_app.lifecycle import outputs
from requests_app.models import Request
from requests_app.models.requests import RequestQuerySet
from requests_app.streaming import snapshots


def find(requests: RequestQuerySet, caller: Caller, public_id: str, param: str | None = None) -> Request:
    responses = requests.filter(public_id=public_id, endpoint=Request.Endpoint.RESPONSES, choice_count=1)
    request = responses.select_related("body").defer("body__prompts", "body__params").first()
    if request is None:
        raise ApiError("not_found", f"There is no response {quoted(public_id)}.", param)
    caller.require_texts(request)
    return request


def response(request: Request) -> dict[str, Any]:
    [(choice, pieces)] = outputs.whole(request)
    builder = ResponseBuilder(request, request.body.input or {})
    builder.take(pieces)
    if request.is_live:
        return builder.live("in_progress" if request.started_at else "queued")
    ending = snapshots.final_state(request, [choice.finish_reason])
    builder.end(ending)
    return builder.final(ending)
