"""Refuses a body that is too big without waiting for it, or keeping it. Twisted would take it all in first."""

import asyncio
import logging
import math
import socket
import struct
from functools import partial
from typing import Any

from daphne.http_protocol import WebRequest
from django.conf import settings
from twisted.web import http


class BreakingRequest(WebRequest):
    """Breaks the connection of a reply that fails part of the way. Daphne would leave its client waiting for ever."""

    def handle_exception(self, exception: Exception) -> None:
        if not self._response_started:
            super().handle_exception(exception)
        elif self.channel and not self.finished:
            self.channel.transport.abortConnection()


LINGER_SECONDS = 10


class BoundedChannel(http.HTTPChannel):
    """Passes such a request on with no body. Its Content-Length then makes Django refuse it, in the API's own way."""

    length: int | None
    _discarding = False

    def connectionMade(self) -> None:
        # Twisted would also parse what curl calls a form, on the event loop.
        self.requestFactory: Any = partial(BreakingRequest, parsePOSTFormSubmission=False)
        super().connectionMade()

    def dataReceived(self, data: bytes) -> None:
        if not self._discarding:
            super().dataReceived(data)

    def allHeadersReceived(self) -> None:
        if self.length and self.length > settings.REINS_MAX_BODY_BYTES:
            self._discard(self.length)
            self.requests[-1].requestHeaders.removeHeader(b"Expect")
            self.length = 0
        super().allHeadersReceived()

    def rawDataReceived(self, data: bytes) -> None:
        if self._discarding:
            return
        super().rawDataReceived(data)
        is_chunked = self.length is None and not self._handlingRequest
        if is_chunked and (content := self.requests[-1].content).tell() > settings.REINS_MAX_BODY_BYTES:
            self._discard(content.tell())
            content.truncate(0)
            self.allContentReceived()

    def requestDone(self, request: Any) -> None:
        if not self._discarding:
            super().requestDone(request)
            return
        # Closing while the client still sends would reset the connection, and lose the reply.
        self.requests.remove(request)
        self.setTimeout(LINGER_SECONDS)

    def _discard(self, length: int) -> None:
        self._discarding = True
        self.requests[-1].requestHeaders.setRawHeaders(b"Content-Length", [b"%d" % length])
        self.requests[-1].setHeader(b"Connection", b"close")


KERNEL_UNSENT_BYTES = 2**17
_TCP_INFO = struct.Struct("2xB53xI")  # of Linux's tcp_info: retransmits, and milliseconds since the last ACK

log = logging.getLogger(__name__)


def tune(listener: socket.socket) -> None:
    """Connections inherit these. A client that waits for a plain reply is sent nothing, so the kernel probes it."""
    seconds = min(math.ceil(settings.REINS_PING_SECONDS), 32767)
    listener.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
    options = {
        "TCP_NODELAY": 1,
        "TCP_NOTSENT_LOWAT": KERNEL_UNSENT_BYTES,
        "TCP_KEEPIDLE": seconds,
        "TCP_KEEPINTVL": math.ceil(seconds / 4),
        "TCP_KEEPCNT": 4,
    }
    for name, value in options.items():
        if hasattr(socket, name):
            listener.setsockopt(socket.IPPROTO_TCP, getattr(socket, name), value)


async def make_room(transport: Any) -> None:
    """Wait while too much is unsent. Meanwhile a stream's deltas merge. A client that takes nothing is dropped."""
    patience = settings.REINS_PING_SECONDS
    while (unsent := _unsent(transport)) > settings.REINS_MAX_UNSENT_BYTES:
        await asyncio.sleep(0.05)
        patience = settings.REINS_PING_SECONDS if _unsent(transport) != unsent else patience - 0.05
        if patience <= 0:
            drop(transport, f"stopped reading, with {unsent} bytes unsent")


def drop_if_vanished(transport: Any) -> None:
    """The kernel does not probe a client that has data on its way to it, and would resend for a quarter of an hour."""
    if hasattr(socket, "TCP_INFO") and _is_open(transport):
        info = transport.socket.getsockopt(socket.IPPROTO_TCP, socket.TCP_INFO, _TCP_INFO.size)
        retransmits, silence = _TCP_INFO.unpack(info)
        if retransmits > 1 and silence > 2000 * settings.REINS_PING_SECONDS:
            drop(transport, "no longer answers")


def drop(transport: Any, cause: str) -> None:
    if _is_open(transport):
        log.info("Dropped a client that %s", cause)
        transport.abortConnection()


def _is_open(transport: Any) -> bool:
    return bool(transport and transport.connected and not transport._aborting)


def _unsent(transport: Any) -> int:
    return len(transport.dataBuffer) - transport.offset + transport._tempDataLen if _is_open(transport) else 0
