"""Daphne, on a socket that is already open, with limits on its clients and a graceful shutdown."""

import asyncio
import gc
import logging
import socket
import sys
from collections.abc import Callable
from typing import Any

from daphne.server import Server, reactor, twisted_loop
from django.conf import settings

from reins.server.asgi import Application
from reins.server.balancing import Balancer
from reins.server.connections import MAX_CONNECTIONS, Connections
from reins.server.http import Channel
from reins.server.websocket import WebSocket
from requests_app.api import readmission
from requests_app.api.batches.runner import BatchRunner
from requests_app.api.falling_back import FallbackMover
from requests_app.core import database, supervision
from requests_app.core.supervision import Shutdown
from requests_app.streaming.deliveries import WebhookSender
from requests_app.streaming.runtime import WebRuntime

GOING_AWAY = 1001  # the websocket close code
_WRITABLE = (WebSocket.STATE_CONNECTING, WebSocket.STATE_OPEN)

log = logging.getLogger(__name__)


class WebServer(Server):
    def __init__(self, listener: socket.socket, prepare: Callable[[], None], balancer: Balancer | None = None) -> None:
        self._listener, self._balancer = listener, balancer
        self._runtime = WebRuntime(prepare, BatchRunner(), [readmission.run, FallbackMover().run, WebhookSender().run])
        self._open = Connections()
        self._stop = Shutdown().supervised()
        super().__init__(
            Application(self._runtime),
            endpoints=["adopted"],
            signal_handlers=False,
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

    def create_application(self, protocol: Any, scope: dict[str, Any]) -> Any:
        return super().create_application(protocol, scope | {"protocol": protocol})

    async def handle_reply(self, protocol: WebSocket, message: dict[str, Any]) -> None:
        await protocol.connection.wait_until_writable()
        if protocol.state in _WRITABLE:
            await super().handle_reply(protocol, message)

    def timeout_checker(self) -> None:
        self._open.drop_dead()
        super().timeout_checker()

    def kill_all_applications(self) -> None:
        """Does nothing, because `_serve` has already ended every request."""

    def _start(self) -> None:
        self.http_factory.protocol = Channel
        self.http_factory.log = lambda request: None  # Twisted would format a line that no handler prints
        self.ws_factory.protocol = WebSocket
        self._serving = twisted_loop.create_task(self._serve())

    async def _serve(self) -> None:
        try:
            await self._runtime.try_to_start()
            port = self._listen()
            notifying = asyncio.create_task(_notify_alive())
            while not self._runtime.has_started:  # meanwhile, each call gets a 503 with the cause
                if self._stop.asked:
                    return
                await asyncio.sleep(database.RETRY_SECONDS)
                await self._runtime.try_to_start()
            async with self._runtime.running():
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
        # A garbage collection stalls every stream, so keep it small or rare, and exempt the objects made at start-up.
        gc.freeze()
        gc.set_threshold(10_000, 2, 50)
        # A thread that computes keeps the GIL for a whole interval, each time that the event loop wants it back.
        sys.setswitchinterval(0.0005)
        with self._listener:  # Twisted makes its own copy
            self._listener.setblocking(False)
            port = reactor.adoptStreamPort(self._listener.fileno(), self._listener.family, self.http_factory)
        if self._balancer:
            self._balancer.guard(port, self._load)
        self._open.accept_from(port)
        return port

    def _load(self) -> int:
        """A process that can only refuse calls counts as full, so that it gets clients only if no other is well."""
        return len(self._open.all) + (0 if self._runtime.has_started else MAX_CONNECTIONS)

    async def _close_connections(self) -> None:
        for protocol in self.connections:
            if isinstance(protocol, WebSocket) and protocol.state == protocol.STATE_OPEN:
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
