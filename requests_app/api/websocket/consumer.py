"""/ws/v1/generate: one socket, with many requests on it."""

import asyncio
import logging
import sys
from functools import partial
from typing import Any

from channels.generic.websocket import AsyncWebsocketConsumer

from requests_app.admission.calls import prepare_all
from requests_app.api import intake
from requests_app.api.base import build, size_of
from requests_app.api.websocket.credentials import SUBPROTOCOL, UNAUTHORIZED, authenticate, identify
from requests_app.api.websocket.frames import WebSocketProtocol
from requests_app.api.websocket.refs import Refs
from requests_app.auth.watcher import WatchedSocket
from requests_app.core import limits, threads
from requests_app.core.budgets import Budget, Claim
from requests_app.core.errors import ApiError, as_api_error, invalid, no_such_request, quoted
from requests_app.core.fair_queue import owner
from requests_app.core.writer import write_urgent
from requests_app.models import Request
from requests_app.operations import aborting
from requests_app.operations.selectors import Selector
from requests_app.streaming.broker import Subscription
from requests_app.streaming.connection import ClientConnection

INLINE_LENGTH = 2**13  # A frame of up to this many characters is first read on the event loop.
TASK_BYTES = 2**12  # about what a frame's task takes in memory
CHOICE_BYTES = 16  # and what a subscription takes for each choice
ATTACHED_BYTES = 2**27  # for all of one user's sockets: about 16,000 requests of one choice

log = logging.getLogger(__name__)

# The memory of each user's frames that have not been acted on. Aborts do not wait for the others.
_waiting_frames = Budget(2**25, total=2**27)
_waiting_aborts = Budget(2**24, total=2**26)
_attached = Budget(ATTACHED_BYTES)


class GenerateConsumer(AsyncWebsocketConsumer):
    """Each frame gets a task, because Channels delivers one message at a time and a disconnect must not wait."""

    channel_layer_alias = ""  # the stream broker listens for the whole process

    async def connect(self) -> None:
        self._connection: ClientConnection = self.scope["connection"]
        self._authenticate = partial(authenticate, self.scope)
        self._refs = Refs()
        self._subscribed: set[str] = set()
        self._in_order = asyncio.Lock()  # it is first come, first served, so frames are admitted as they arrived
        self._tasks: dict[asyncio.Task[None], bool] = {}  # with whether each must go on after a disconnect
        self._closed = False
        self._watched: WatchedSocket | None = None
        await self.accept(SUBPROTOCOL if SUBPROTOCOL in self.scope["subprotocols"] else None)
        try:
            await identify(self.scope)
            caller = await threads.authentication.run(self._authenticate)
        except Exception as error:
            await self._refuse(as_api_error(error))
        else:
            self._watched = WatchedSocket(caller, self._authenticate, self._refuse)
            self.scope["runtime"].watcher.sockets.add(self._watched)

    async def receive(self, text_data: str | None = None, bytes_data: bytes | None = None) -> None:
        if self._closed:
            return
        try:
            protocol = await _read(text_data)
        except Exception as error:
            await self._refuse(as_api_error(error))
            return
        # A request has one task at a time. Aborts have a higher limit, so that a full socket can abort all of them.
        if len(self._tasks) >= limits.SOCKET_REQUESTS * (2 if protocol.type == "abort" else 1):
            message = f"One socket may carry at most {limits.SOCKET_REQUESTS} requests at once. Wait for some to end."
            await self._refuse(ApiError("too_many_requests", message), protocol)
            return
        # While this waits, the server reads no more from the socket.
        budget = _waiting_aborts if protocol.type == "abort" else _waiting_frames
        waiting = await budget.claim(owner.get(), sys.getsizeof(protocol.text) + TASK_BYTES).wait()
        if protocol.type == "generate":
            self._refs.arrived(protocol.ref)
        task = asyncio.create_task(self._handle(protocol, waiting))
        task.add_done_callback(lambda _: waiting.release())
        # A client may send a background request, or an abort, and close at once.
        self._tasks[task] = protocol.is_background if protocol.type == "generate" else protocol.type == "abort"
        task.add_done_callback(self._tasks.pop)

    async def disconnect(self, code: int) -> None:
        self._closed = True
        self.scope["runtime"].watcher.sockets.discard(self._watched)
        for task, outlives_client in self._tasks.items():
            if not outlives_client:
                task.cancel()
        self._connection.close()
        await asyncio.gather(*self._tasks, return_exceptions=True)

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
                request, subscription = await self._admit(protocol)
            finally:
                self._refs.answered(protocol.ref, request.public_id if request else None)
        waiting.release()
        self._subscribed.add(request.public_id)
        await self._send(protocol.begin(request))
        if not self._closed:
            await self._relay(protocol, subscription)
            self._refs.ended(protocol.ref, request.public_id)

    async def _admit(self, protocol: WebSocketProtocol) -> tuple[Request, Subscription]:
        async with intake.turn(len(protocol.text)):
            call = await threads.admission.run(lambda: prepare_all(protocol.read_generate(self._authenticate())))
            return await self._connection.start(call)

    async def _attach(self, protocol: WebSocketProtocol, waiting: Claim) -> None:
        public_id, offsets = await threads.reading.run(lambda: protocol.read_attach(self._authenticate()))
        waiting.release()
        if public_id in self._subscribed:
            raise ApiError("already_attached", f"This socket is already attached to {public_id}.", "id")
        claim = _attached.claim(owner.get(), 2 * TASK_BYTES + CHOICE_BYTES * len(offsets))
        try:
            if not claim.granted.is_set():
                message = f"What one user's sockets attach to may take {ATTACHED_BYTES} bytes. Wait for some to end."
                raise ApiError("too_many_requests", message)
            self._subscribed.add(public_id)
            await self._relay(protocol, self._connection.attach(public_id, offsets))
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

    async def _relay(self, protocol: WebSocketProtocol, subscription: Subscription) -> None:
        if task := asyncio.current_task():
            self._tasks[task] = False  # from here on, the task only serves the client
        async for updates in subscription.updates():
            await self._send(await build(size_of(updates), protocol.encode, subscription, updates))
        await self._send(protocol.finish(subscription))
        log.info("%s websocket %s", subscription.result().status, subscription.public_id)
        self._subscribed.discard(subscription.public_id)
        self._connection.release(subscription)

    async def _refuse(self, error: ApiError, protocol: WebSocketProtocol | None = None) -> None:
        await self._send((protocol or WebSocketProtocol()).refusal(error))
        if error.status == 401 and not self._closed:
            self._closed = True
            await self.close(UNAUTHORIZED)

    async def _send(self, frames: list[str]) -> None:
        for frame in frames:
            if not self._closed:
                await self.send(frame)


async def _read(text: str | None) -> WebSocketProtocol:
    if text is None:
        raise ApiError("invalid_json", "Send JSON in text frames, not in binary ones.")
    if len(text) <= INLINE_LENGTH:
        return WebSocketProtocol(text)
    return await threads.admission.run(WebSocketProtocol, text)


class NoSuchRouteConsumer(AsyncWebsocketConsumer):
    channel_layer_alias = ""

    async def connect(self) -> None:
        await self.close()
