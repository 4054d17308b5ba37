"""Builds a response object and its events, from a live subscription or from the record."""

import itertools
from collections.abc import Iterable
from typing import Any

from requests_app.api.openai.responses.items import Event, OutputItems
from requests_app.auth.callers import Caller
from requests_app.core.errors import ApiError, quoted
from requests_app.lifecycle import outputs
from requests_app.lifecycle.outputs import Piece
from requests_app.models import Request
from requests_app.models.requests import RequestQuerySet
from requests_app.streaming.broker import FinalState, final_state

# The body's fields that a response repeats, with the value that it gives for one that was left out.
REPEATED: dict[str, Any] = {
    **dict.fromkeys(["instructions", "max_output_tokens", "previous_response_id", "temperature", "top_p", "user"]),
    **{"tools": [], "tool_choice": "auto", "parallel_tool_calls": True, "metadata": {}, "top_logprobs": 0},
    **{"text": {"format": {"type": "text"}}, "reasoning": {"effort": None, "summary": None}},
}


class ResponseBuilder:
    """One response, as an object and as numbered events. Call `begin`, then `add` for its pieces, then `end`."""

    def __init__(self, request: Request, body: dict[str, Any]) -> None:
        self._request, self._body = request, body
        self._items = OutputItems(request.public_id)
        self._numbers = itertools.count()
        self._is_queued = request.background

    def begin(self) -> list[Event]:
        status = "queued" if self._is_queued else "in_progress"
        return self._numbered(
            {"type": f"response.{each}", "response": self.live(status)} for each in ("created", status)
        )

    def add(self, pieces: Iterable[Piece]) -> list[Event]:
        events: list[Event] = []
        for piece in pieces:
            if self._is_queued:
                self._is_queued = False
                events.append({"type": "response.in_progress", "response": self.live("in_progress")})
            events += self._items.add(piece)
        return self._numbered(events)

    def end(self, final: FinalState) -> list[Event]:
        """An error comes after the event that has the text and the usage, since clients raise at it."""
        status = _status(final)
        events = list(self._items.end(is_complete=status == "completed"))
        events.append({"type": f"response.{status.replace('cancelled', 'incomplete')}", "response": self.ended(final)})
        if error := final.error:
            events.append(error | {"type": "error", "error": error})
        return self._numbered(events)

    def live(self, status: str) -> dict[str, Any]:
        request = self._request
        return {
            "id": request.public_id,
            "object": "response",
            "created_at": int(request.created_at.timestamp()),
            "model": request.model,
            "status": status,
            "background": request.background,
            "output": self._items.so_far(),
            **dict.fromkeys(["error", "incomplete_details", "usage"]),
            **{name: usual if self._body.get(name) is None else self._body[name] for name, usual in REPEATED.items()},
            "store": True,
            "truncation": "disabled",
        }

    def ended(self, final: FinalState) -> dict[str, Any]:
        """Call it after `end`."""
        status = _status(final)
        reason = {"cancelled": "abort", "incomplete": "max_output_tokens"}.get(status)
        failure = final.error if status == "failed" else None
        return self.live(status) | {
            "incomplete_details": reason and {"reason": reason},
            "error": failure and {"code": "server_error", "message": failure["message"]},
            "usage": {
                "input_tokens": final.prompt_tokens,
                "input_tokens_details": {"cached_tokens": final.cached_tokens, "cache_write_tokens": 0},
                "output_tokens": final.completion_tokens,
                "output_tokens_details": {"reasoning_tokens": self._items.reasoning_tokens},
                "total_tokens": final.prompt_tokens + final.completion_tokens,
            },
        }

    def _numbered(self, events: Iterable[Event]) -> list[Event]:
        return [event | {"sequence_number": next(self._numbers)} for event in events]


def find_stored(requests: RequestQuerySet, caller: Caller, public_id: str, param: str | None = None) -> Request:
    responses = requests.filter(public_id=public_id, endpoint=Request.Endpoint.RESPONSES, choice_count=1)
    request = responses.select_related("body").defer("body__prompts", "body__params").first()
    if request is None:
        raise ApiError("not_found", f"There is no response {quoted(public_id)}.", param)
    caller.require_texts(request)
    return request


def build_stored(request: Request) -> dict[str, Any]:
    """Call it in the same database snapshot as `find_stored`."""
    [(choice, pieces)] = outputs.whole(request)
    builder = ResponseBuilder(request, request.body.input or {})
    builder.add(pieces)
    if request.is_live:
        return builder.live("in_progress" if request.started_at else "queued")
    final = final_state(request, [choice.finish_reason])
    builder.end(final)
    return builder.ended(final)


def _status(final: FinalState) -> str:
    if final.status == Request.Status.ABORTED:
        return "cancelled"
    return "failed" if final.error else "incomplete" if final.finish_reasons == ["length"] else "completed"
