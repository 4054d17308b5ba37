"""Builds a response object and its events, from a live subscription or from the record."""

import itertools
from collections.abc import Callable, Iterable
from datetime import timedelta
from typing import Any

from django.db.models import TextField
from django.db.models.functions import Cast

from requests_app.api.openai.responses.items import Event, Item, OutputItems
from requests_app.api.openai.responses.repeated import FIELDS, MODEL_DEFAULTS, repeated_in
from requests_app.auth.callers import Caller
from requests_app.core import database
from requests_app.core.errors import ApiError, quoted, texts_blanked
from requests_app.core.json_members import members
from requests_app.core.reply_memory import Meter
from requests_app.lifecycle import outputs
from requests_app.lifecycle.outputs import Piece
from requests_app.models import Body, Request
from requests_app.models.requests import RequestQuerySet
from requests_app.streaming.broker import FinalState, final_state

# The start of the id of a response with `generate: false`. It has no output, and is complete once its prompt is read.
WARM_UP = "resp_warm_"

_CUT_SHORT: dict[str | None, str] = {"length": "max_output_tokens", "content_filter": "content_filter"}


class ResponseBuilder:
    """One response, as an object and as numbered events. Call `begin`, then `add` for its pieces, then `end`."""

    def __init__(self, request: Request, repeated: Callable[[], dict[str, Any]]) -> None:
        """`repeated` gives the fields that the response repeats from its body."""
        self._request, self._repeated = request, repeated
        self._items = OutputItems(request.public_id)
        self._numbers = itertools.count()
        self._is_queued = request.background
        self._is_warm_up = request.public_id.startswith(WARM_UP)

    def begin(self) -> list[Event]:
        status = "queued" if self._is_queued else "in_progress"
        return self._numbered(
            {"type": f"response.{each}", "response": self.live(status)} for each in ("created", status)
        )

    def add(self, pieces: Iterable[Piece]) -> list[Event]:
        events: list[Event] = []
        for piece in () if self._is_warm_up else pieces:
            if self._is_queued:
                self._is_queued = False
                events.append({"type": "response.in_progress", "response": self.live("in_progress")})
            events += self._items.add(piece)
        return self._numbered(events)

    def add_plain(self, texts: list[str]) -> tuple[Event, Iterable[int]] | None:
        """The short way for pieces that are only text: `OutputItems.add_plain`, and the numbers of the events."""
        event = self._items.add_plain(texts)
        return (event, itertools.islice(self._numbers, len(texts))) if event else None

    def end(self, final: FinalState) -> list[Event]:
        """An error comes after the event that has the text and the usage, since clients raise at it."""
        status = self._status(final)
        events = list(self._items.end(is_complete=status == "completed" and not self._is_warm_up))
        events.append({"type": f"response.{status.replace('cancelled', 'incomplete')}", "response": self.ended(final)})
        if error := final.error:
            events.append(error | {"type": "error", "error": error})
        return self._numbered(events)

    def live(self, status: str) -> dict[str, Any]:
        request, shown = self._request, self._items.carrier.shown()
        fields = {
            "id": request.public_id,
            "object": "response",
            "created_at": int(request.created_at.timestamp()),
            "model": request.model,
            "status": status,
            "background": request.background,
            "output": self._items.so_far(),
            **dict.fromkeys(["completed_at", "error", "incomplete_details", "usage"]),
            **self._repeated(),
            "truncation": "disabled",
        }
        return {"service_tier": "default"} | shown | fields

    def ended(self, final: FinalState) -> dict[str, Any]:
        """Call it after `end`."""
        status = self._status(final)
        reason = {"cancelled": "abort", "incomplete": _CUT_SHORT.get(final.finish_reasons[0])}.get(status)
        failure = final.error if status == "failed" else None
        completed_at = final.finished_at if status == "completed" else None
        return self.live(status) | {
            "completed_at": completed_at and int(completed_at.timestamp()),
            "incomplete_details": reason and {"reason": reason},
            "error": failure and {"code": "server_error", "message": failure["message"]},
            "usage": {
                "input_tokens": final.prompt_tokens,
                "input_tokens_details": {"cached_tokens": final.cached_tokens, "cache_write_tokens": 0},
                "output_tokens": final.completion_tokens,
                "output_tokens_details": {"reasoning_tokens": final.reasoning_tokens},
                "total_tokens": final.prompt_tokens + final.completion_tokens,
            },
        }

    def _status(self, final: FinalState) -> str:
        if final.status == Request.Status.ABORTED:
            return "cancelled"
        is_cut_short = final.finish_reasons[0] in _CUT_SHORT and not self._is_warm_up
        return "failed" if final.error else "incomplete" if is_cut_short else "completed"

    def _numbered(self, events: Iterable[Event]) -> list[Event]:
        return [event | {"sequence_number": next(self._numbers)} for event in events]


def find_stored(
    requests: RequestQuerySet, caller: Caller, public_id: str, param: str | None = None, is_held: bool = False
) -> Request:
    """One with `store: false` is gone when its time is over, blanked or not, unless this client still holds it."""
    responses = requests.filter(public_id=public_id, endpoint=Request.Endpoint.RESPONSES, choice_count=1)
    request = responses.first()
    if request is None:
        raise ApiError("not_found", f"There is no response {quoted(public_id)}.", param)
    caller.require_texts(request)
    ended, seconds = request.finished_at, None if is_held else request.blank_after
    if ended and seconds is not None and (not seconds or ended + timedelta(seconds=seconds) <= database.now()):
        raise texts_blanked(public_id)
    return request


def stored_texts(request: Request, *columns: str) -> list[str]:
    """Columns of the request's body, not yet parsed."""
    texts = Body.objects.filter(request=request).values_list(*(Cast(column, TextField()) for column in columns))
    return [text or "null" for text in texts.first() or [None] * len(columns)]


def stored_fields(request: Request, meter: Meter) -> dict[str, Any]:
    sent, params = stored_texts(request, "input", "params")
    meter.count(len(sent))
    return repeated_in(members(sent, FIELDS), members(params, MODEL_DEFAULTS))


def build_stored(request: Request, repeated: dict[str, Any], meter: Meter) -> dict[str, Any]:
    """Call it in the same database snapshot as `find_stored`."""
    [choice] = outputs.stored_choices([request.pk])[request.pk]
    builder = ResponseBuilder(request, lambda: repeated)
    for piece in outputs.each_piece(choice, not request.is_live, meter):
        builder.add([piece])
    if request.is_live:
        return builder.live("in_progress" if request.started_at else "queued")
    final = final_state(request, [choice.finish_reason])
    builder.end(final)
    return builder.ended(final)


def stored_output(request: Request, has_logprobs: bool = False) -> list[Item]:
    """The output of a response that has ended. Call it in the same database snapshot that read the request."""
    if request.public_id.startswith(WARM_UP):
        return []
    [choice], built = outputs.stored_choices([request.pk])[request.pk], OutputItems(request.public_id)
    for text, marks in outputs.each_piece(choice, True, Meter()):
        list(built.add((text, marks if has_logprobs else marks and marks | {"logprobs": []})))
    list(built.end(request.status == Request.Status.COMPLETED and choice.finish_reason not in _CUT_SHORT))
    return built.so_far()
