"""Daphne, on a socket that is already open, and with an orderly stop."""

import asyncio
import logging
import socket
from typing import Any

from daphne.server import Server, reactor, twisted_loop
from django.conf import settings

from reins.asgi import protocols
from requests_app.following.station import Station
from requests_app.following.tether import TetherMiddleware
from requests_app.stopping import on_stop_request

log = logging.getLogger(__name__)


class WebServer(Server):
    def __init__(self, listener: socket.socket) -> None:
        self._listener = listener
        self._station = Station()
        self._stop_asked = asyncio.Event()
        super().__init__(
            TetherMiddleware(protocols, self._station),
            endpoints=["adopted"],
            signal_handlers=False,
            action_logger=_log_reply,
            request_buffer_size=2**18,
            websocket_timeout=-1,
            websocket_max_message_size=settings.DATA_UPLOAD_MAX_MEMORY_SIZE,
            websocket_max_frame_size=settings.DATA_UPLOAD_MAX_MEMORY_SIZE,
            ready_callable=self._start,
            server_name="reins",
        )
        self.endpoints: list[str] = []  # Daphne insists on one, but its own way to adopt a socket knows only IPv4

    def run(self) -> None:
        on_stop_request(lambda: twisted_loop.call_soon_threadsafe(self._stop_asked.set))
        super().run()
        self._life.result()

    def kill_all_applications(self) -> None:
        """`_live` has already ended every request."""

    def _start(self) -> None:
        self._life = twisted_loop.create_task(self._live())

    async def _live(self) -> None:
        try:
            async with self._station.running():
                self._listener.setblocking(False)
                port = reactor.adoptStreamPort(self._listener.fileno(), self._listener.family, self.http_factory)
                await self._stop_asked.wait()
                port.stopReading()
            await self._finish_writing()
        finally:
            reactor.callLater(0, self.stop)

    async def _finish_writing(self) -> None:
        for _ in range(100):
            await asyncio.sleep(0.01)
            if not reactor.getWriters():
                return


def _log_reply(protocol: str, action: str, details: dict[str, Any]) -> None:
    path = details["path"].partition("?")[0]
    if protocol == "http" and not path.startswith(("/health", "/static/")):
        log.info("%s %s %s %.0f ms", details["status"], details["method"], path, 1000 * details["time_taken"])
