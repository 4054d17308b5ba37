"""/ws/v1/generate: one socket, with many requests on it."""

import asyncio
import logging
from typing import Any

from channels.generic.websocket import AsyncWebsocketConsumer

from requests_app.api.event_streams import build, size_of
from requests_app.api.websocket.frames import WebSocketProtocol
from requests_app.api.websocket.refs import Refs
from requests_app.api.websocket.sockets import TASK_BYTES, RequestSocket, claim_frame, waiting_frames
from requests_app.core import threads
from requests_app.core.errors import ApiError, as_api_error, invalid, no_such_request, quoted
from requests_app.core.limiters import Claim, Limiter
from requests_app.core.sharing import owner
from requests_app.core.writer import write_urgent
from requests_app.models import Request
from requests_app.operations import aborting
from requests_app.operations.selectors import Selector
from requests_app.streaming.answering import learn_model
from requests_app.streaming.broker import Subscription
from requests_app.streaming.positions import QueuePositions, Waiter

CHOICE_BYTES = 16  # about what a subscription takes for each choice
ATTACHED_BYTES = 2**27  # for all of one user's sockets: about 16,000 requests of one choice

log = logging.getLogger(__name__)

_waiting_aborts = Limiter(2**24, total=2**26)  # Aborts do not wait for a user's other frames.
_attached = Limiter(ATTACHED_BYTES)


class GenerateConsumer(RequestSocket[WebSocketProtocol]):
    async def connect(self) -> None:
        self._positions: QueuePositions = self.scope["runtime"].broker.positions
        self._refs = Refs()
        self._subscribed: set[str] = set()
        self._in_order = asyncio.Lock()  # it is first come, first served, so frames are admitted as they arrived
        await super().connect()

    def read_frame(self, text: str) -> WebSocketProtocol:
        return WebSocketProtocol(text)

    def refusal(self, error: ApiError, frame: WebSocketProtocol | None) -> list[str]:
        return (frame or WebSocketProtocol()).refusal(error)

    async def take(self, frame: WebSocketProtocol) -> None:
        is_abort = frame.type == "abort"
        # A request has one task at a time. Aborts have a higher limit, so that a full socket can abort all of them.
        self._require_room(2 if is_abort else 1)
        waiting = await claim_frame(_waiting_aborts if is_abort else waiting_frames, frame.text).wait()
        if frame.type == "generate":
            self._refs.arrived(frame.ref)
        # A client may send a background request, or an abort, and close at once.
        outlives_client = frame.is_background if frame.type == "generate" else is_abort
        self._start(self._handle(frame, waiting), waiting, outlives_client)

    async def _handle(self, protocol: WebSocketProtocol, waiting: Claim) -> None:
        try:
            match protocol.type:
                case "generate":
                    await self._generate(protocol, waiting)
                case "abort":
                    await self._abort(protocol)
                case "attach":
                    await self._attach(protocol, waiting)
                case _:
                    raise invalid("type", f"must be one of generate, abort, attach, not {protocol.type}")
        except Exception as error:
            await self._refuse(as_api_error(error), protocol)

    async def _generate(self, protocol: WebSocketProtocol, waiting: Claim) -> None:
        request = None
        async with self._in_order:
            try:
                request, subscription = await self._admit(len(protocol.text), protocol.read_generate)
            finally:
                self._refs.answered(protocol.ref, request.public_id if request else None)
        waiting.release()
        self._subscribed.add(request.public_id)
        position = None if self._closed else await self._positions.read(request.pk)
        await self._send(protocol.accepted(request, position))
        if not self._closed:
            await self._relay(protocol, request, subscription, position)
            self._refs.ended(protocol.ref, request.public_id)

    async def _attach(self, protocol: WebSocketProtocol, waiting: Claim) -> None:
        request, offsets = await threads.reading.run(lambda: protocol.read_attach(self._authenticate()))
        waiting.release()
        if (public_id := request.public_id) in self._subscribed:
            raise ApiError("already_attached", f"This socket is already attached to {public_id}.", "id")
        claim = _attached.claim(owner.get(), 2 * TASK_BYTES + CHOICE_BYTES * len(offsets))
        try:
            if not claim.granted.is_set():
                message = f"What one user's sockets attach to may take {ATTACHED_BYTES} bytes. Wait for some to end."
                raise ApiError("too_many_requests", message)
            self._subscribed.add(public_id)
            await self._relay(protocol, request, self._connection.attach(public_id, offsets))
        finally:
            claim.release()

    async def _abort(self, protocol: WebSocketProtocol) -> None:
        """Success has no frame of its own. Whoever is subscribed to the request gets its `done` frame."""
        frame = protocol.read_abort()
        if frame.id is None and frame.ref is None:
            raise ApiError("missing_field", "An abort needs an `id` or a `ref`.", "id")
        if names := (await self._ids_of(protocol.ref) if frame.id is None else [frame.id]):
            outcome = await threads.aborts.run(self._abort_named, names, frame.note)
            if not outcome.stopped and not outcome.already_finished:
                raise no_such_request(names[0], "id")

    def _abort_named(self, names: list[str], note: str) -> aborting.Outcome:
        caller = self._authenticate()
        actor = caller.as_actor(note, Request.Via.WEBSOCKET)
        return write_urgent(aborting.abort, Selector(names), caller.abort_scope(), actor)

    async def _ids_of(self, ref: Any) -> list[str]:
        if self._refs.is_waiting(ref):
            async with self._in_order:  # this waits until the earlier frames have been admitted or refused
                pass
        ids = self._refs.live_ids(ref)
        if ids is None:
            raise ApiError("not_found", f"No request on this socket has the ref {quoted(ref)}.", "ref")
        return ids

    async def _relay(
        self, protocol: WebSocketProtocol, request: Request, subscription: Subscription, position: int | None = None
    ) -> None:
        """Sends a request's output to the client. `position` is the queue position that the client was last told."""
        self._end_with_client()
        waiter = Waiter(request.pk, position, subscription.interrupt)
        self._positions.waiters.update([waiter] if protocol.wants_positions else [])
        try:
            async for updates in subscription.updates():
                if updates:
                    waiter.saw_output()
                if protocol.wants_positions and waiter.position != position:
                    await self._send(protocol.moved(subscription, position := waiter.position))
                await self._send(await build(size_of(updates), protocol.encode, subscription, updates))
        finally:
            self._positions.waiters.discard(waiter)
        await learn_model(request, subscription)
        await self._send(protocol.done(subscription, request.model))
        log.info("%s websocket %s", subscription.result().status, subscription.public_id)
        self._subscribed.discard(subscription.public_id)
        self._connection.release(subscription)


class NoSuchRouteConsumer(AsyncWebsocketConsumer):
    channel_layer_alias = ""

    async def connect(self) -> None:
        await self.close()
