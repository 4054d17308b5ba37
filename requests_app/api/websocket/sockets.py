"""What every websocket that takes requests does: it signs its client in, bounds its frames, and admits their calls."""

import asyncio
import sys
from abc import ABC, abstractmethod
from collections.abc import Callable, Coroutine
from functools import partial
from typing import Any, Generic, TypeVar

from channels.generic.websocket import AsyncWebsocketConsumer

from requests_app.admission.calls import Call, prepare_all
from requests_app.admission.requests import RequestContext
from requests_app.api import intake
from requests_app.api.base import names_in
from requests_app.api.websocket.credentials import (
    SUBPROTOCOL,
    UNAUTHORIZED,
    authenticate,
    credential_of,
    handshake,
    identify,
)
from requests_app.auth.watcher import WatchedSocket
from requests_app.core import limits, threads
from requests_app.core.errors import ApiError, as_api_error
from requests_app.core.limiters import Claim, Limiter
from requests_app.core.sharing import owner
from requests_app.models import Request
from requests_app.reporting import tracing
from requests_app.streaming.broker import Subscription
from requests_app.streaming.connection import ClientConnection

Frame = TypeVar("Frame")

INLINE_LENGTH = 2**13  # A frame of up to this many characters is first read on the event loop.
TASK_BYTES = 2**12  # about what a frame's task takes in memory

# The memory of each user's frames that have not been acted on.
waiting_frames = Limiter(2**25, total=2**27)


class RequestSocket(AsyncWebsocketConsumer, ABC, Generic[Frame]):
    """Each frame gets a task, because Channels delivers one message at a time and a disconnect must not wait."""

    channel_layer_alias = ""  # the stream broker listens for the whole process

    @abstractmethod
    def read_frame(self, text: str) -> Frame:
        """Reads only what is needed to route the frame. It may run on any thread."""

    @abstractmethod
    async def take(self, frame: Frame) -> None:
        """Starts the frame's task. Until it returns, the server reads no more from the socket."""

    @abstractmethod
    def refusal(self, error: ApiError, frame: Frame | None) -> list[str]:
        """The frames that report an error."""

    async def connect(self) -> None:
        self._connection: ClientConnection = self.scope["connection"]
        self._authenticate = partial(authenticate, self.scope)
        self._tasks: dict[asyncio.Task[None], bool] = {}  # with whether each must go on after a disconnect
        self._names = names_in(handshake(self.scope))
        self._closed = False
        self._watched: WatchedSocket | None = None
        await self.accept(SUBPROTOCOL if SUBPROTOCOL in self.scope["subprotocols"] else None)
        try:
            await identify(self.scope)
            self._credential = credential_of(self.scope)
            caller = await threads.authentication.run(self._authenticate)
        except Exception as error:
            await self._refuse(as_api_error(error))
        else:
            self._watched = WatchedSocket(caller, self._authenticate, self._refuse)
            self.scope["runtime"].watcher.sockets.add(self._watched)

    async def receive(self, text_data: str | None = None, bytes_data: bytes | None = None) -> None:
        if self._closed:
            return
        frame = None
        try:
            if text_data is None:
                raise ApiError("invalid_json", "Send JSON in text frames, not in binary ones.")
            is_small = len(text_data) <= INLINE_LENGTH
            frame = self.read_frame(text_data) if is_small else await threads.admission.run(self.read_frame, text_data)
            await self.take(frame)
        except Exception as error:
            await self._refuse(as_api_error(error), frame)

    async def disconnect(self, code: int) -> None:
        self._closed = True
        self.scope["runtime"].watcher.sockets.discard(self._watched)
        for task, outlives_client in self._tasks.items():
            if not outlives_client:
                task.cancel()
        self._connection.close()
        await asyncio.gather(*self._tasks, return_exceptions=True)

    def _require_room(self, tasks_per_request: int = 1) -> None:
        if len(self._tasks) >= limits.SOCKET_REQUESTS * tasks_per_request:
            message = f"One socket may carry at most {limits.SOCKET_REQUESTS} requests at once. Wait for some to end."
            raise ApiError("too_many_requests", message)

    def _start(self, work: Coroutine[Any, Any, None], waiting: Claim, outlives_client: bool) -> asyncio.Task[None]:
        task = asyncio.create_task(work)
        task.add_done_callback(lambda _: waiting.release())
        self._tasks[task] = outlives_client
        task.add_done_callback(self._tasks.pop)
        return task

    def _end_with_client(self) -> None:
        """From here on, the current task only serves the client, so a disconnect cancels it."""
        if task := asyncio.current_task():
            self._tasks[task] = False

    async def _admit(self, size: int, read: Callable[[RequestContext], Call]) -> tuple[Request, Subscription]:
        parent = tracing.parent_of_socket(self.scope)
        given: dict[str, Any] = {"transport": Request.Transport.WEBSOCKET, "traceparent": parent} | self._names
        async with intake.permit(size):
            call = await intake.prepare(
                size, self._credential, lambda: prepare_all(read(RequestContext(self._authenticate(), **given)))
            )
            return await self._connection.start(call)

    async def _refuse(self, error: ApiError, frame: Frame | None = None) -> None:
        await self._send(self.refusal(error, frame))
        if error.status == 401 and not self._closed:
            self._closed = True
            await self.close(UNAUTHORIZED)

    async def _send(self, frames: list[str]) -> None:
        for frame in frames:
            if not self._closed:
                await self.send(frame)


def claim_frame(limiter: Limiter, text: str) -> Claim:
    """Claims the memory that a frame and its task take, for the current user."""
    return limiter.claim(owner.get(), sys.getsizeof(text) + TASK_BYTES)
