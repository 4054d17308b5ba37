import asyncio
from collections.abc import Coroutine
from typing import Any

from channels.generic.websocket import AsyncWebsocketConsumer

from requests_app import aborting, threads
from requests_app.access import Caller
from requests_app.changes import Cause
from requests_app.errors import ApiError, as_api_error, no_such_request, quoted
from requests_app.following.follower import Follower
from requests_app.following.tether import Tether
from requests_app.models import Request
from requests_app.models.fields import compact_json
from requests_app.websocket import frames
from requests_app.websocket.credentials import SUBPROTOCOL, authenticate
from requests_app.websocket.frames import Frame
from requests_app.websocket.refs import Refs
from requests_app.writer import writer

UNAUTHORIZED = 4401


class GenerateConsumer(AsyncWebsocketConsumer):
    """Channels hands over one message at a time, so all work is done in tasks: a disconnect never waits."""

    channel_layer_alias = ""  # the hub listens for the whole process

    async def connect(self) -> None:
        self._tether: Tether = self.scope["tether"]
        self._refs = Refs()
        self._following: set[str] = set()
        self._in_order = asyncio.Lock()  # it is fair, so frames are admitted as they arrived
        self._tasks: dict[asyncio.Task[None], bool] = {}  # with whether each must outlive the client
        self._closed = False
        await self.accept(SUBPROTOCOL if SUBPROTOCOL in self.scope["subprotocols"] else None)
        try:
            await self._caller()
        except Exception as error:
            await self._refuse(as_api_error(error), {})

    async def receive(self, text_data: str | None = None, bytes_data: bytes | None = None) -> None:
        if self._closed:
            return
        try:
            frame = frames.parse(text_data)
        except ApiError as error:
            await self._refuse(error, {})
            return
        generates = frame.get("type") == "generate"
        if generates:
            self._refs.arrived(frame.get("ref"))
        # A client may send a background request, or an abort, and close at once.
        outlives_client = frame.get("background") is True if generates else frame.get("type") == "abort"
        self._spawn(self._answer(frame), outlives_client)

    async def disconnect(self, code: int) -> None:
        self._closed = True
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
        ref, follower = frame.get("ref"), None
        async with self._in_order:
            try:
                caller = await self._caller()
                draft = await threads.admission.run(frames.read_generate, frame, caller)
                follower = await self._tether.start(draft, caller)
            finally:
                self._refs.answered(ref, follower.public_id if follower else None)
        await self._send({"type": "accepted", "ref": ref, "id": follower.public_id})
        if not self._closed:
            self._following.add(follower.public_id)
            self._spawn(self._relay(follower)).add_done_callback(lambda _: self._refs.ended(ref, draft.public_id))

    async def _attach(self, frame: Frame) -> None:
        public_id, offsets = await threads.reading.run(frames.read_attach, frame, await self._caller())
        if public_id in self._following:
            raise ApiError("already_attached", f"This socket is already following {public_id}.", "id")
        self._following.add(public_id)
        self._spawn(self._relay(self._tether.attach(public_id, offsets)))

    async def _abort(self, frame: Frame) -> None:
        """Success has no frame of its own: whoever follows the request gets its `done`."""
        asked = frames.AbortFrame.read(frame)
        if "id" not in asked and "ref" not in asked:
            raise ApiError("missing_field", "An abort needs an `id` or a `ref`.", "id")
        names = [asked["id"]] if "id" in asked else await self._ids_of(asked["ref"])
        caller = await self._caller()
        abortable = await threads.reading.run(caller.abortable)
        cause = Cause.requested(caller.user, Request.Via.WEBSOCKET, asked.get("note", ""))
        abort = writer.submit(aborting.abort_named, names, abortable, caller.own(), cause, urgent=True)
        outcome = await asyncio.wrap_future(abort)
        if not outcome.stopped and not outcome.already_finished and names:
            raise no_such_request(names[0], "id")

    async def _ids_of(self, ref: Any) -> list[str]:
        if self._refs.is_waiting(ref):
            async with self._in_order:  # its turn comes once the earlier frames have been answered
                pass
        ids = self._refs.live_ids(ref)
        if ids is None:
            raise ApiError("not_found", f"No request on this socket has the ref {quoted(ref)}.", "ref")
        return ids

    async def _relay(self, follower: Follower) -> None:
        async for deltas in follower.deltas():
            for delta in deltas:
                if delta.text:
                    await self._send(frames.delta(follower.public_id, delta))
        await self._send(frames.done(follower.public_id, follower.final()))
        self._following.discard(follower.public_id)
        self._tether.release(follower)

    async def _caller(self) -> Caller:
        return await threads.reading.run(authenticate, self.scope)

    async def _refuse(self, error: ApiError, frame: Frame) -> None:
        await self._send(frames.error(error, frame))
        if error.status == 401 and not self._closed:
            self._closed = True
            await self.close(UNAUTHORIZED)

    async def _send(self, frame: Frame) -> None:
        if not self._closed:
            await self.send(compact_json(frame))

    def _spawn(self, work: Coroutine[Any, Any, None], outlives_client: bool = False) -> asyncio.Task[None]:
        task = asyncio.create_task(work)
        self._tasks[task] = outlives_client
        task.add_done_callback(self._tasks.pop)
        return task


class NoSuchRouteConsumer(AsyncWebsocketConsumer):
    channel_layer_alias = ""

    async def connect(self) -> None:
        await self.close()
