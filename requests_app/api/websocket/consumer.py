import asyncio
import logging
from collections.abc import Coroutine
from typing import Any

from channels.generic.websocket import AsyncWebsocketConsumer

from requests_app.api.websocket import frames
from requests_app.api.websocket.frames import Frame
from requests_app.api.websocket.refs import Refs
from requests_app.auth.sockets import SUBPROTOCOL, UNAUTHORIZED, authenticate
from requests_app.auth.watcher import WatchedSocket
from requests_app.core import limits, threads
from requests_app.core.errors import ApiError, as_api_error, no_such_request, quoted
from requests_app.core.writer import write_urgent
from requests_app.lifecycle.pieces import is_news
from requests_app.models import Request
from requests_app.models.fields import compact_json
from requests_app.operations import aborting
from requests_app.operations.selectors import Selector
from requests_app.streaming.connection import ClientConnection
from requests_app.streaming.subscription import Subscription

log = logging.getLogger(__name__)


class GenerateConsumer(AsyncWebsocketConsumer):
    """Channels hands over one message at a time, so all work is done in tasks: a disconnect never waits."""

    channel_layer_alias = ""  # the hub listens for the whole process

    async def connect(self) -> None:
        self._tether: ClientConnection = self.scope["tether"]
        self._refs = Refs()
        self._following: set[str] = set()
        self._in_order = asyncio.Lock()  # it is fair, so frames are admitted as they arrived
        self._tasks: dict[asyncio.Task[None], bool] = {}  # with whether each must outlive the client
        self._closed = False
        self._guest: WatchedSocket | None = None
        await self.accept(SUBPROTOCOL if SUBPROTOCOL in self.scope["subprotocols"] else None)
        try:
            caller = await threads.reading.run(authenticate, self.scope)
        except Exception as error:
            await self._refuse(as_api_error(error), {})
        else:
            self._guest = WatchedSocket(caller, self.scope, lambda error: self._refuse(error, {}))
            self.scope["runtime"].watcher.guests.add(self._guest)

    async def receive(self, text_data: str | None = None, bytes_data: bytes | None = None) -> None:
        if self._closed:
            return
        try:
            frame = frames.parse(text_data)
        except ApiError as error:
            await self._refuse(error, {})
            return
        generates, aborts = frame.get("type") == "generate", frame.get("type") == "abort"
        # A request has one task at a time. A full socket must still be able to abort all of them.
        if len(self._tasks) >= limits.SOCKET_REQUESTS * (2 if aborts else 1):
            await self._refuse(frames.too_many(), frame)
            return
        if generates:
            self._refs.arrived(frame.get("ref"))
        # A client may send a background request, or an abort, and close at once.
        outlives_client = frame.get("background") is True if generates else aborts
        self._spawn(self._answer(frame), outlives_client)

    async def disconnect(self, code: int) -> None:
        self._closed = True
        self.scope["runtime"].watcher.guests.discard(self._guest)
        for task, outlives_client in self._tasks.items():
            if not outlives_client:
                task.cancel()
        self._tether.cut()
        await asyncio.gather(*self._tasks, return_exceptions=True)

    async def _answer(self, frame: Frame) -> None:
        try:
            if frame.get("type") == "generate":
                await self._generate(frame)
            elif frame.get("type") == "abort":
                await self._abort(frame)
            elif frame.get("type") == "attach":
                await self._attach(frame)
            else:
                raise frames.unknown_type(frame)
        except Exception as error:
            await self._refuse(as_api_error(error), frame)

    async def _generate(self, frame: Frame) -> None:
        ref, subscription = frame.get("ref"), None
        async with self._in_order:
            try:
                call = await threads.admission.run(lambda: frames.read_generate(frame, authenticate(self.scope)))
                _, subscription = await self._tether.start(call)
            finally:
                self._refs.answered(ref, subscription.public_id if subscription else None)
        self._following.add(subscription.public_id)
        await self._send({"type": "accepted", "ref": ref, "id": subscription.public_id})
        if not self._closed:
            await self._relay(subscription)
            self._refs.ended(ref, subscription.public_id)

    async def _attach(self, frame: Frame) -> None:
        public_id, offsets = await threads.reading.run(lambda: frames.read_attach(frame, authenticate(self.scope)))
        if public_id in self._following:
            raise ApiError("already_attached", f"This socket is already following {public_id}.", "id")
        self._following.add(public_id)
        await self._relay(self._tether.attach(public_id, offsets))

    async def _abort(self, frame: Frame) -> None:
        """Success has no frame of its own: whoever follows the request gets its `done`."""
        asked = frames.AbortFrame.read(frame)
        if "id" not in asked and "ref" not in asked:
            raise ApiError("missing_field", "An abort needs an `id` or a `ref`.", "id")
        names = [asked["id"]] if "id" in asked else await self._ids_of(asked["ref"])
        if not names:
            return
        outcome = await threads.aborts.run(self._abort_named, names, asked.get("note", ""))
        if not outcome.stopped and not outcome.already_finished:
            raise no_such_request(names[0], "id")

    def _abort_named(self, names: list[str], note: str) -> aborting.Outcome:
        caller = authenticate(self.scope)
        return write_urgent(
            aborting.abort, Selector(names), caller.abort_scope(), caller.as_actor(note, Request.Via.WEBSOCKET)
        )

    async def _ids_of(self, ref: Any) -> list[str]:
        if self._refs.is_waiting(ref):
            async with self._in_order:  # its turn comes once the earlier frames have been answered
                pass
        ids = self._refs.live_ids(ref)
        if ids is None:
            raise ApiError("not_found", f"No request on this socket has the ref {quoted(ref)}.", "ref")
        return ids

    async def _relay(self, subscription: Subscription) -> None:
        if task := asyncio.current_task():
            self._tasks[task] = False
        async for deltas in subscription.deltas():
            for delta in deltas:
                if any(map(is_news, delta.pieces)):
                    await self._send(frames.delta(subscription, delta))
        await self._send(frames.done(subscription.public_id, subscription.final()))
        log.info("%s websocket %s", subscription.final().status, subscription.public_id)
        self._following.discard(subscription.public_id)
        self._tether.release(subscription)

    async def _refuse(self, error: ApiError, frame: Frame) -> None:
        await self._send(frames.error(error, frame))
        if error.status == 401 and not self._closed:
            self._closed = True
            await self.close(UNAUTHORIZED)

    async def _send(self, frame: Frame) -> None:
        if not self._closed:
            await self.send(compact_json(frame))

    def _spawn(self, work: Coroutine[Any, Any, None], outlives_client: bool) -> None:
        task = asyncio.create_task(work)
        self._tasks[task] = outlives_client
        task.add_done_callback(self._tasks.pop)


class NoSuchRouteConsumer(AsyncWebsocketConsumer):
    channel_layer_alias = ""

    async def connect(self) -> None:
        await self.close()
