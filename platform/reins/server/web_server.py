"""Daphne, on a socket that is already open, with limits on its clients and a graceful shutdown."""

import asyncio
import gc
import logging
import socket
from typing import Any

from daphne.server import Server, reactor, twisted_loop
from daphne.ws_protocol import WebSocketProtocol
from django.conf import settings

from reins.server import connections
from reins.server.asgi import protocol_router
from requests_app.core import supervision
from requests_app.core.supervision import Shutdown
from requests_app.streaming.connection import ConnectionMiddleware
from requests_app.streaming.runtime import WebRuntime

GOING_AWAY = 1001  # the websocket close code
_WRITABLE = (WebSocketProtocol.STATE_CONNECTING, WebSocketProtocol.STATE_OPEN)

log = logging.getLogger(__name__)


class WebServer(Server):
    def __init__(self, listener: socket.socket) -> None:
        self._listener = listener
        self._runtime = WebRuntime()
        self._stop = Shutdown().supervised()
        super().__init__(
            ConnectionMiddleware(protocol_router(), self._runtime),
            endpoints=["adopted"],
            signal_handlers=False,
            request_buffer_size=2**18,
            websocket_timeout=-1,
            ping_interval=settings.REINS_PING_SECONDS,
            ping_timeout=settings.REINS_PING_SECONDS,
            websocket_max_message_size=settings.REINS_MAX_BODY_BYTES,
            websocket_max_frame_size=settings.REINS_MAX_BODY_BYTES,
            ready_callable=self._start,
            server_name="reins",
        )
        self.endpoints: list[str] = []  # Daphne requires an endpoint, but its own can adopt only an IPv4 socket

    def run(self) -> None:
        super().run()
        self._serving.result()

    async def handle_reply(self, protocol: Any, message: dict[str, Any]) -> None:
        await connections.wait_until_writable(getattr(protocol, "transport", None))
        if isinstance(protocol, WebSocketProtocol) and protocol.state not in _WRITABLE:
            return
        await super().handle_reply(protocol, message)
        if message["type"] == "http.response.body" and not message.get("more_body") and protocol.finished:
            _log_reply(protocol)

    def timeout_checker(self) -> None:
        for protocol in self.connections:
            connections.drop_if_vanished(getattr(protocol, "transport", None))
        super().timeout_checker()

    def kill_all_applications(self) -> None:
        """Does nothing, because `_serve` has already ended every request."""

    def _start(self) -> None:
        self.http_factory.protocol = connections.BodyLimitChannel
        self._serving = twisted_loop.create_task(self._serve())

    async def _serve(self) -> None:
        try:
            async with self._runtime.running():
                port = self._listen()
                notifying = asyncio.create_task(_notify_alive())
                while not self._stop.asked:  # noqa: ASYNC110
                    await asyncio.sleep(0.1)
                if self._runtime.clients.are_waiting:
                    log.info("Draining: no new calls are taken, and the open ones may finish")
                port.stopListening()
                await self._runtime.drain(lambda: self._stop.due)
            await self._close_connections()
            notifying.cancel()
        finally:
            reactor.callLater(0, self.stop)

    def _listen(self) -> Any:
        # A full garbage collection stalls every stream, so make it rare, and exempt the objects made at start-up.
        gc.freeze()
        gc.set_threshold(10_000)
        with self._listener:  # Twisted makes its own copy
            self._listener.setblocking(False)
            return reactor.adoptStreamPort(self._listener.fileno(), self._listener.family, self.http_factory)

    async def _close_connections(self) -> None:
        for protocol in self.connections:
            if isinstance(protocol, WebSocketProtocol) and protocol.state == protocol.STATE_OPEN:
                protocol.sendCloseFrame(code=GOING_AWAY)
        for _ in range(100):  # unsent data gets one second to leave
            await asyncio.sleep(0.01)
            if not reactor.getWriters():
                return


async def _notify_alive() -> None:
    """Runs on the event loop, so that the supervisor notices when the loop is blocked."""
    while True:
        supervision.notify_alive()
        await asyncio.sleep(supervision.NOTIFY_SECONDS)


def _log_reply(reply: Any) -> None:
    path = reply.path.decode()
    if not path.startswith(("/health", "/static/")):
        request_id = "".join(f" {value}" for value in reply.responseHeaders.getRawHeaders("X-Request-Id", []))
        log.info("%d %s %s %.0f ms%s", reply.code, reply.method.decode(), path, 1000 * reply.duration(), request_id)
