"""The protocol of /ws/v1/generate: the frames that a client sends, and those that it gets."""

from dataclasses import replace
from typing import Annotated, Any

from pydantic import Field

from requests_app.admission.calls import Call
from requests_app.admission.requests import GenerationRequest, RequestContext
from requests_app.api.decoding import decode
from requests_app.api.openai import shapes
from requests_app.api.openai.choices import ChatOrCompletionProtocol
from requests_app.api.protocol import Json, Protocol
from requests_app.api.validation import Body, Note, ShortText, require_short
from requests_app.auth.callers import Caller
from requests_app.core import json_text, limits
from requests_app.core.errors import ApiError, invalid, no_such_request, quoted
from requests_app.lifecycle.chunks import LONG_MARKS
from requests_app.lifecycle.outputs import OutputDelta
from requests_app.models import Request
from requests_app.models.fields import compact_json
from requests_app.streaming.broker import ChoiceUpdate, Subscription

KEY_PREFIX = "bearer."  # a browser cannot set headers on a websocket, so it sends its key as a subprotocol
ABORT_LENGTH = 2**16  # characters of an abort frame, which is parsed on the event loop
ENVELOPE = ("type", "ref", "background", "queue_updates")  # the rest of a `generate` frame is the request's body


class GenerateFrame(Body):
    background: bool = False
    queue_updates: bool = False


class AbortFrame(Body):
    refuses_unknown_fields = True

    type: Any = None
    id: ShortText | None = None
    ref: Any = None
    note: Note = ""


class AttachFrame(Body):
    id: ShortText
    offsets: list[Annotated[int, Field(ge=0)]] = Field([], fail_fast=True)
    queue_updates: bool = False


class WebSocketProtocol(ChatOrCompletionProtocol):
    """Reads one frame from a client, and encodes the frames that answer it.

    A frame that waits for a permit is kept as text, which can be a thirtieth of the size of what it parses to.
    """

    def __init__(self, text: str = "{}") -> None:
        if not isinstance(frame := decode(text), dict):
            raise ApiError("invalid_value", "A frame must be a JSON object.")
        self.type, self.ref, self._id = frame.get("type"), frame.get("ref"), frame.get("id")
        require_short(self.ref, limits.REF_BYTES, "ref")
        if self.type not in ("generate", "abort", "attach"):
            self.type = quoted(self.type)
        if self.type == "generate" or not isinstance(self._id, str) or len(self._id) > limits.REF_BYTES:
            self._id = None
        self.is_background = frame.get("background") is True
        self.wants_positions = frame.get("queue_updates") is True
        self.text = text

    def _take_frame(self) -> Json:
        text, self.text = self.text, ""
        return decode(text)

    @staticmethod
    def read_credentials(http: Any) -> str | None:
        subprotocols = http.scope.get("subprotocols", ())
        offered = (each.removeprefix(KEY_PREFIX) for each in subprotocols if each.startswith(KEY_PREFIX))
        return Protocol.read_credentials(http) or next(offered, None)

    def read_generate(self, context: RequestContext) -> Call:
        def read_body() -> Json:
            frame = self._take_frame()
            self._envelope = {name: frame.pop(name, None) for name in ENVELOPE}
            return frame

        return self.read_call(replace(context, background=self.is_background), read_body)

    def parse(self, context: RequestContext) -> GenerationRequest:
        GenerateFrame.read(self._envelope)
        return super().parse(context)

    def read_abort(self) -> AbortFrame:
        if len(self.text) > ABORT_LENGTH:
            raise ApiError("body_too_large", f"An abort frame may have at most {ABORT_LENGTH} characters.")
        return AbortFrame.read(self._take_frame())

    def read_attach(self, caller: Caller) -> tuple[Request, list[int]]:
        """Returns the request, and the offset at which each choice resumes."""
        frame = AttachFrame.read(self._take_frame())
        request = caller.visible().filter(public_id=frame.id).first()
        if request is None:
            raise no_such_request(frame.id, "id")
        caller.require_texts(request)
        choices = request.choices.order_by("index").values_list("pieces", "held")
        ends = [count + bool(held and not request.is_live) for count, held in choices]
        offsets = frame.offsets or [0] * len(ends)
        if len(offsets) != len(ends):
            raise invalid("offsets", f"must have one offset for each of the request's {len(ends)} choices")
        if any(offset > end for offset, end in zip(offsets, ends, strict=True)):
            raise invalid("offsets", "goes past what the request has produced")
        return request, offsets

    def accepted(self, request: Request, position: int | None) -> list[str]:
        frame = {"type": "accepted", "ref": self.ref, "id": request.public_id, "queue_position": position}
        return [compact_json(frame)]

    def moved(self, subscription: Subscription, position: int | None) -> list[str]:
        return [compact_json({"type": "queue", "id": subscription.public_id, "queue_position": position})]

    def encode(self, subscription: Subscription, updates: list[ChoiceUpdate]) -> list[str]:
        deltas = [_delta(subscription, update) for update in updates if update.has_output]
        # One frame can have the logprobs of a whole echoed prompt.
        return [json_text.dumps(delta) if delta.keys() & LONG_MARKS else compact_json(delta) for delta in deltas]

    def done(self, subscription: Subscription, model: str | None) -> list[str]:
        final = subscription.result()
        done = {
            "type": "done",
            "id": subscription.public_id,
            "model": model,
            "status": final.status,
            "finish_reasons": final.finish_reasons,
            "usage": shapes.usage(final),
            "abort_reason": final.abort_reason,
            "error": final.error,
        }
        return [compact_json(done)]

    def refusal(self, error: ApiError) -> list[str]:
        return [compact_json({"type": "error", "ref": self.ref, "id": self._id} | self.encode_error(error.to_json()))]


def _delta(subscription: Subscription, update: ChoiceUpdate) -> Json:
    output, public_id = OutputDelta.of(update.pieces), subscription.public_id
    frame = {"type": "delta", "id": public_id, "index": update.index, "text": output.text, "offset": update.offset}
    frame |= shapes.extras(output, public_id, update.index)
    if len(subscription.offsets) > 1:  # a client that did not send the request needs this to attach again
        frame["choices"] = len(subscription.offsets)
    return frame
