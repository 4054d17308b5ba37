"""The websocket at /v1/responses: `response.create` frames come in, and the events of their streams go out."""

import asyncio
import logging
from collections.abc import Container
from dataclasses import replace
from typing import Any

from requests_app.admission.calls import Call
from requests_app.admission.requests import RequestContext
from requests_app.api.decoding import decode
from requests_app.api.event_streams import build, size_of
from requests_app.api.openai.responses import open_responses, stored_logprobs
from requests_app.api.openai.responses.views import ResponsesProtocol, encode_event
from requests_app.api.protocol import Json
from requests_app.api.validation import Body, ShortText
from requests_app.api.websocket.credentials import handshake
from requests_app.api.websocket.sockets import RequestSocket, claim_frame, waiting_frames
from requests_app.core import threads
from requests_app.core.errors import CODES, ApiError, as_api_error, invalid, quoted
from requests_app.core.limiters import Claim, Limiter
from requests_app.models import Request
from requests_app.models.fields import compact_json
from requests_app.streaming.answering import learn_model
from requests_app.streaming.broker import Subscription

CREATE = "response.create"
ENVELOPE = ("type", "stream_id")  # the rest of a frame is the response's body
IN_LANES_BYTES = 2**25  # for all of one user's sockets

log = logging.getLogger(__name__)

# A frame may wait in its lane for hours. If this limit is reached, the frame is refused: to wait for room would leave
# the socket unread, and its disconnect unseen.
_in_lanes = Limiter(IN_LANES_BYTES)


class Envelope(Body):
    type: Any = None
    stream_id: ShortText | None = None


class CreateProtocol(ResponsesProtocol):
    """Reads one frame, and encodes each event that answers it as a frame. A frame that waits is kept as text."""

    def __init__(self, text: str = "{}", follows_specification: bool = False) -> None:
        super().__init__(follows_specification)
        if not isinstance(frame := decode(text), dict):
            raise ApiError("invalid_value", "A frame must be a JSON object.")
        envelope = Envelope.read({name: frame.get(name) for name in ENVELOPE})
        self.type = CREATE if envelope.type == CREATE else quoted(envelope.type)
        self.lane, self.is_background, self.text = envelope.stream_id, frame.get("background") is True, text

    def read_create(self, context: RequestContext, held: Container[str]) -> Call:
        def read_body() -> Json:
            text, self.text = self.text, ""
            return {name: value for name, value in decode(text).items() if name not in ENVELOPE}

        return self.read_call(replace(context, held=held), read_body)

    def finish(self, subscription: Subscription) -> list[str]:
        return self._frames(self._builder.end(subscription.result()))

    def refusal(self, error: ApiError) -> list[str]:
        described, status = error.to_json(), error.status
        if error.param == "previous_response_id" and error.code in ("not_found", "texts_blanked"):
            # At this code, OpenAI's clients send the whole conversation again.
            described, status = described | {"code": "previous_response_not_found"}, 400
        return [compact_json(self._in_lane({"type": "error", "status": status, "error": described}))]

    def _frame(self, event: Json) -> str:
        if event["type"] == "error":
            event = event | {"status": CODES.get(event["code"], CODES["internal_error"])[0]}
        return encode_event(self._in_lane(event))

    def _in_lane(self, event: Json) -> Json:
        return event if self.lane is None else event | {"stream_id": self.lane}


class ResponsesConsumer(RequestSocket[CreateProtocol]):
    """Events do not name their response. So the responses of one lane, which is a `stream_id`, run one at a time."""

    async def connect(self) -> None:
        self._follows_specification = open_responses.HEADER in handshake(self.scope).headers
        self._lanes: dict[str | None, asyncio.Task[None]] = {}  # the last task of each lane that is busy
        self._held: set[str] = set()
        await super().connect()

    def read_frame(self, text: str) -> CreateProtocol:
        return CreateProtocol(text, self._follows_specification)

    def refusal(self, error: ApiError, frame: CreateProtocol | None) -> list[str]:
        return (frame or CreateProtocol()).refusal(error)

    async def take(self, frame: CreateProtocol) -> None:
        if frame.type != CREATE:
            raise invalid("type", f"must be {CREATE}, not {frame.type}")
        self._require_room()
        if (before := self._lanes.get(frame.lane)) is None:
            waiting = await claim_frame(waiting_frames, frame.text).wait()
        elif not (waiting := claim_frame(_in_lanes, frame.text)).granted.is_set():
            waiting.release()
            message = f"One user's frames that wait for earlier responses may take {IN_LANES_BYTES} bytes."
            raise ApiError("too_many_requests", f"{message} Wait for some to end.")
        self._lanes[frame.lane] = self._start(self._handle(frame, waiting, before), waiting, frame.is_background)

    async def _handle(self, frame: CreateProtocol, waiting: Claim, before: asyncio.Task[None] | None) -> None:
        try:
            if before:
                await asyncio.wait([before])
            request, subscription = await self._admit(
                len(frame.text), lambda context: frame.read_create(context, self._held)
            )
            waiting.release()
            if not self._closed:
                await self._relay(frame, request, subscription)
        except Exception as error:
            await self._refuse(as_api_error(error), frame)
        finally:
            if self._lanes.get(frame.lane) is asyncio.current_task():
                del self._lanes[frame.lane]

    async def _relay(self, protocol: CreateProtocol, request: Request, subscription: Subscription) -> None:
        self._end_with_client()
        total = protocol.repeated_size
        if request.blank_after is not None:
            self._held.add(request.public_id)
        try:
            if not request.background:  # The first event names the model.
                await learn_model(request, subscription)
            await self._send(await build(total, protocol.begin, request))
            await learn_model(request, subscription)
            async for updates in subscription.updates():
                total += (size := size_of(updates))
                await self._send_events(await build(size, protocol.encode, subscription, updates))
            await self._send_events(await build(total, protocol.finish, subscription))
            if request.blank_after is not None:  # The next frame may continue it, as OpenAI's clients do.
                self._connection.keep_texts(subscription)
            log.info("%s websocket %s", subscription.result().status, request.public_id)
        finally:
            self._connection.release(subscription)

    async def _send_events(self, frames: list[str]) -> None:
        for frame in frames:
            is_whole = stored_logprobs.PLACEHOLDER not in frame
            await self._send([frame if is_whole else await threads.reports.run(stored_logprobs.fill_frame, frame)])
