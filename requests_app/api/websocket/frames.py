"""The frames that a client sends, and those that it gets."""

from typing import Any

from requests_app.admission import calls, drafts
from requests_app.admission.context import RequestContext
from requests_app.admission.decoding import decode
from requests_app.admission.fields import Anything, Boolean, StrictField, StrictSerializer, Text
from requests_app.auth.callers import Caller
from requests_app.core import limits
from requests_app.core.errors import ApiError, invalid, no_such_request, quoted
from requests_app.lifecycle.changes import PreparedRequest
from requests_app.lifecycle.pieces import OutputDelta
from requests_app.models import Request
from requests_app.streaming.snapshots import FinalState
from requests_app.streaming.subscription import Delta, Subscription

Frame = dict[str, Any]
TYPES = ("generate", "abort", "attach")
ENVELOPE = ("type", "ref", "background")


class Offsets(StrictField):
    def to_internal_value(self, data: Any) -> list[int]:
        if not isinstance(data, list) or not all(type(offset) is int and offset >= 0 for offset in data):
            raise self.refusal("must be a list of offsets from `delta` frames", data)
        return data


class GenerateFrame(StrictSerializer):
    background = Boolean()


class AbortFrame(StrictSerializer):
    refuses_unknown_fields = True

    type = Anything()
    id = Text(limits.NAME_LENGTH)
    ref = Anything()
    note = Text(limits.NOTE_LENGTH)


class AttachFrame(StrictSerializer):
    id = Text(limits.NAME_LENGTH, required=True)
    offsets = Offsets()


def parse(text: str | None) -> Frame:
    if text is None:
        raise ApiError("invalid_json", "Send JSON in text frames, not in binary ones.")
    frame = decode(text)
    if not isinstance(frame, dict):
        raise ApiError("invalid_value", "A frame must be a JSON object.")
    return frame


def unknown_type(frame: Frame) -> ApiError:
    return invalid("type", f"must be one of {', '.join(TYPES)}, not {quoted(frame.get('type'))}")


def too_many() -> ApiError:
    message = f"One socket may carry at most {limits.SOCKET_REQUESTS} requests at once. Wait for some to end."
    return ApiError("too_many_requests", message)


def read_generate(frame: Frame, caller: Caller) -> calls.Call:
    def check(body: Frame, door: RequestContext) -> list[PreparedRequest]:
        GenerateFrame.read(frame)
        return drafts.draft_one(body, door)

    door = RequestContext(caller, Request.Transport.WEBSOCKET, background=frame.get("background") is True)
    return calls.screen(door, lambda: {name: frame[name] for name in frame if name not in ENVELOPE}, check)


def read_attach(frame: Frame, caller: Caller) -> tuple[str, list[int]]:
    asked = AttachFrame.read(frame)
    request = caller.visible().filter(public_id=asked["id"]).first()
    if request is None:
        raise no_such_request(asked["id"], "id")
    caller.require_texts(request)
    choices = request.choices.order_by("index").values_list("pieces", "held")
    ends = [count + bool(held and not request.is_live) for count, held in choices]
    offsets = asked.get("offsets") or [0] * len(ends)
    if len(offsets) != len(ends):
        raise invalid("offsets", f"must have one offset for each of the request's {len(ends)} choices")
    if any(offset > end for offset, end in zip(offsets, ends, strict=True)):
        raise invalid("offsets", "goes past what the request has produced")
    return request.public_id, list(offsets)


def delta(subscription: Subscription, new: Delta) -> Frame:
    said = OutputDelta.of(new.pieces)
    frame = {"type": "delta", "id": subscription.public_id, "index": new.index, "text": said.text, "offset": new.offset}
    frame |= said.extras(subscription.public_id, new.index)
    if len(subscription.offsets) > 1:  # a client that only attached needs it to attach again
        frame["choices"] = len(subscription.offsets)
    return frame


def done(public_id: str, ending: FinalState) -> Frame:
    return {
        "type": "done",
        "id": public_id,
        "status": ending.status,
        "finish_reasons": ending.finish_reasons,
        "usage": ending.usage,
        "abort_reason": ending.abort_reason,
        "error": ending.error,
    }


def error(cause: ApiError, about: Frame) -> Frame:
    public_id = about.get("id") if about.get("type") != "generate" and isinstance(about.get("id"), str) else None
    return {"type": "error", "ref": about.get("ref"), "id": public_id, "error": cause.to_json()}
