"""A websocket on one connection: it reads no faster than the application takes messages, within its owner's share."""

import asyncio
from collections import deque
from typing import Any

from autobahn.websocket.types import ConnectionDeny
from daphne.ws_protocol import WebSocketProtocol
from django.conf import settings

from reins.server import limiters
from reins.server.connections import Connection
from reins.server.http import LINGER_SECONDS, too_much_input
from reins.server.limiters import SMALL_BYTES, Permit
from requests_app.core.errors import ApiError
from requests_app.core.limiters import Claim

TRY_AGAIN_LATER = 1013  # the close code
UNREAD_MESSAGES = 4


class WebSocket(WebSocketProtocol):
    def connectionMade(self) -> None:
        self.connection: Connection = self.transport
        self._message = bytearray()  # Autobahn would keep an object for each fragment, even an empty one
        self._claim: Claim | None = None  # for the message that is arriving
        self._waiting: asyncio.Task[None] | None = None
        self._unread: deque[Claim | None] = deque()  # for each message that the application has not finished with
        self._permit: Permit | None = None
        # Dropping the connection at once would lose the close code, and the client may still be sending its message.
        self.failByDrop, self.closeHandshakeTimeout = False, LINGER_SECONDS
        super().connectionMade()

    async def receive(self) -> dict[str, Any]:
        """The application calls this when it has finished with the message before."""
        if self._permit:
            self._permit.end()
            self._permit = None
            if claim := self._unread.popleft():
                claim.release()
            self.connection.release("unread")
        message = await self.application_queue.get()
        if message["type"] == "websocket.receive":
            # A closed socket has only a few messages left, and its requests are aborted once those are handled.
            limiter = limiters.few_permits if self.connection.is_open else limiters.permits
            self._permit = await Permit.take(limiter, (self.connection.owner, "messages"))
        return message

    def refuse(self, error: ApiError) -> None:
        self.handshake_deferred.errback(ConnectionDeny(error.status, error.message))
        del self.handshake_deferred

    def application_ended(self) -> None:
        self.muted = True
        while not self.application_queue.empty():
            self.application_queue.get_nowait()
        for claim in filter(None, self._unread):
            claim.release()
        self.connection.release("unread")

    def processHandshake(self) -> None:
        """Autobahn keeps all that comes before the handshake is answered, though a client may send nothing then."""
        if not hasattr(self, "application_queue"):
            super().processHandshake()
        elif len(self.data) > SMALL_BYTES:
            self.dropConnection(abort=True)

    def processData(self) -> bool:
        if self.connection.is_held:
            self.connection.backlog = self.consumeData
            return False
        has_more = super().processData()
        frame = self.current_frame
        self.connection.expect(frame.length - self.current_frame_masker.pointer() if frame else 0)
        return has_more

    def onFrameBegin(self) -> None:
        self.connection.pieces += 1
        super().onFrameBegin()

    def onMessageFrameBegin(self, length: int) -> None:
        super().onMessageFrameBegin(length)  # it closes the socket if the message is too big
        if self._is_listening and self.message_data_total_length > SMALL_BYTES and not self._claim:
            size = self.message_data_total_length if self.current_frame.fin else settings.REINS_MAX_BODY_BYTES
            self._claim = limiters.unread_input.claim(self.connection.owner.account(""), size)
            if not self._claim.granted.is_set():
                self.connection.hold("message")
                self._waiting = asyncio.create_task(self._wait_for(self._claim))

    def onMessageFrameData(self, payload: bytes) -> None:
        if self._is_listening:
            self._message += payload

    def onMessageEnd(self) -> None:
        if self._is_listening:
            if self._claim:
                self._claim.shrink(len(self._message))
            self._unread.append(self._claim)
            self._claim = None
            self.onMessage(bytes(self._message) if self.message_is_binary else self._message, self.message_is_binary)
            if len(self._unread) >= UNREAD_MESSAGES:
                self.connection.hold("unread")
        self._discard_message()

    def onPing(self, payload: bytes) -> None:
        if not self.connection.is_full:  # otherwise a client that does not read could pile up pongs
            super().onPing(payload)

    def sendCloseFrame(self, *arguments: Any, **options: Any) -> None:
        super().sendCloseFrame(*arguments, **options)
        self._discard_message()

    def connectionLost(self, *reason: Any) -> None:
        self._discard_message()
        super().connectionLost(*reason)

    @property
    def _is_listening(self) -> bool:
        return self.state == self.STATE_OPEN and not self.muted

    async def _wait_for(self, claim: Claim) -> None:
        try:
            await asyncio.wait_for(claim.wait(), limiters.WAIT_SECONDS)
        except TimeoutError:
            self.sendCloseFrame(code=TRY_AGAIN_LATER, reasonUtf8=too_much_input().message.encode())
        self.connection.release("message")

    def _discard_message(self) -> None:
        self._message = bytearray()
        if self._claim:
            self._claim.release()
        if self._waiting:
            self._waiting.cancel()
        self._claim = self._waiting = None
        self.connection.release("message")
