import itertools
from collections.abc import Iterable
from typing import Any

from requests_app.api.openai.responses.items import Event, Items
from requests_app.lifecycle.pieces import Piece
from requests_app.models import Request
from requests_app.streaming.snapshots import FinalState

# The body's fields that a response repeats, with what it says of one that was left out.
REPEATED: dict[str, Any] = {
    **dict.fromkeys(["instructions", "max_output_tokens", "previous_response_id", "temperature", "top_p", "user"]),
    **{"tools": [], "tool_choice": "auto", "parallel_tool_calls": True, "metadata": {}, "top_logprobs": 0},
    **{"text": {"format": {"type": "text"}}, "reasoning": {"effort": None, "summary": None}},
}


class ResponseBuilder:
    """One response, as an object and as numbered events: `begin`, then `take` its pieces, then `end`."""

    def __init__(self, request: Request, body: dict[str, Any]) -> None:
        self._request, self._body = request, body
        self._items = Items(request.public_id)
        self._numbers = itertools.count()
        self._is_queued = request.background

    def begin(self) -> list[Event]:
        status = "queued" if self._is_queued else "in_progress"
        return self._numbered(
            {"type": f"response.{each}", "response": self.live(status)} for each in ("created", status)
        )

    def take(self, pieces: Iterable[Piece]) -> list[Event]:
        events: list[Event] = []
        for piece in pieces:
            if self._is_queued:
                self._is_queued = False
                events.append({"type": "response.in_progress", "response": self.live("in_progress")})
            events += self._items.take(piece)
        return self._numbered(events)

    def end(self, ending: FinalState) -> list[Event]:
        """An error comes after the event that has the text and the usage, since clients raise at it."""
        status = _status(ending)
        events = list(self._items.end(is_complete=status == "completed"))
        events.append({"type": f"response.{status.replace('cancelled', 'incomplete')}", "response": self.final(ending)})
        if error := ending.error:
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

    def final(self, ending: FinalState) -> dict[str, Any]:
        """After `end`."""
        status = _status(ending)
        reason = {"cancelled": "abort", "incomplete": "max_output_tokens"}.get(status)
        failure = ending.error if status == "failed" else None
        return self.live(status) | {
            "incomplete_details": reason and {"reason": reason},
            "error": failure and {"code": "server_error", "message": failure["message"]},
            "usage": {
                "input_tokens": ending.prompt_tokens,
                "input_tokens_details": {"cached_tokens": ending.cached_tokens, "cache_write_tokens": 0},
                "output_tokens": ending.completion_tokens,
                "output_tokens_details": {"reasoning_tokens": self._items.reasoning_tokens},
                "total_tokens": ending.usage["total_tokens"],
            },
        }

    def _numbered(self, events: Iterable[Event]) -> list[Event]:
        return [event | {"sequence_number": next(self._numbers)} for event in events]


def _status(ending: FinalState) -> str:
    if ending.status == Request.Status.ABORTED:
        return "cancelled"
    return "failed" if ending.error else "incomplete" if ending.finish_reasons == ["length"] else "completed"
