"""Protects the server from huge bodies, and from clients that stop reading or vanish.

This is the only file that uses private attributes of Daphne and Twisted. Its tests notice when one of them changes.
"""

import asyncio
import logging
import socket
import struct
import sys
from functools import partial
from typing import Any

from daphne.http_protocol import WebRequest
from django.conf import settings
from twisted.web import http

LINGER_SECONDS = 10
_TCP_INFO = struct.Struct("2xB53xI")  # two fields of Linux's tcp_info: retransmits, and milliseconds since the last ACK

log = logging.getLogger(__name__)


class AbortingRequest(WebRequest):
    """Aborts the connection when a reply fails after it has started. Daphne would leave the client waiting for ever."""

    def handle_exception(self, exception: Exception) -> None:
        if not self._response_started:
            super().handle_exception(exception)
        elif self.channel and not self.finished:
            self.channel.transport.abortConnection()


class BodyLimitChannel(http.HTTPChannel):
    """Discards a body that is too big, where Twisted would first store all of it.

    The request goes on at once with no body. Its Content-Length then makes Django refuse it, in the API's error format.
    """

    length: int | None
    _discarding = False

    def connectionMade(self) -> None:
        # Twisted must not parse forms: curl labels JSON as a form by default, and parsing would block the event loop.
        self.requestFactory: Any = partial(AbortingRequest, parsePOSTFormSubmission=False)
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
        if self._discarding:  # closing while the client is still sending would reset the connection and lose the reply
            self.requests.remove(request)
            self.setTimeout(LINGER_SECONDS)
        else:
            super().requestDone(request)

    def _discard(self, length: int) -> None:
        self._discarding = True
        self.requests[-1].requestHeaders.setRawHeaders(b"Content-Length", [b"%d" % length])
        self.requests[-1].setHeader(b"Connection", b"close")


async def wait_until_writable(transport: Any) -> None:
    """Waits while too much is unsent, since Daphne has no back-pressure. A client that reads nothing is dropped."""
    seconds_left = settings.REINS_PING_SECONDS
    while (unsent := _unsent_bytes(transport)) > settings.REINS_MAX_UNSENT_BYTES:
        await asyncio.sleep(0.05)
        seconds_left = settings.REINS_PING_SECONDS if _unsent_bytes(transport) != unsent else seconds_left - 0.05
        if seconds_left <= 0:
            log.info("Dropped a client that stopped reading, with %d bytes unsent", unsent)
            transport.abortConnection()


def drop_if_vanished(transport: Any) -> None:
    """Drops a client that acknowledges no data. Linux would resend for 15 minutes, and send no keepalive meanwhile."""
    if sys.platform == "linux" and _is_open(transport):  # other systems lay out tcp_info differently, or lack it
        info = transport.socket.getsockopt(socket.IPPROTO_TCP, socket.TCP_INFO, _TCP_INFO.size)
        retransmits, silent_milliseconds = _TCP_INFO.unpack(info)
        if retransmits > 1 and silent_milliseconds > 2000 * settings.REINS_PING_SECONDS:
            log.info("Dropped a client that no longer answers")
            transport.abortConnection()


def _is_open(transport: Any) -> bool:
    return bool(transport and transport.connected and not transport._aborting)


def _unsent_bytes(transport: Any) -> int:
    return len(transport.dataBuffer) - transport.offset + transport._tempDataLen if _is_open(transport) else 0
