"""HTTP on one connection: it keeps a body in memory, within its owner's share, and hands it on without a copy."""

import asyncio
import math
import time
from contextlib import suppress
from typing import Any

from django.conf import settings
from twisted.web import http

from reins.server import limiters, owners, paths
from reins.server.bodies import Body
from reins.server.connections import LARGE_READ_BYTES
from reins.server.exchange import Exchange
from reins.server.limiters import SMALL_BYTES
from requests_app.core import limits
from requests_app.core.errors import ApiError
from requests_app.core.limiters import Limiter

LINGER_SECONDS = 10
PIPELINED_BYTES = 2**16


class Channel(http.HTTPChannel):
    """A body that is too big is discarded, and its request goes on at once without it.

    Its Content-Length then makes Django refuse it, in the API's error format.
    """

    transport: Any
    requests: list[Any]
    length: int | None
    timeOut: Any
    _dataBuffer: list[bytes]
    _discarding = False  # nothing more is parsed, and the connection closes after the reply
    _claiming: asyncio.Task[None] | None = None

    def connectionMade(self) -> None:
        self.requestFactory: Any = Exchange
        super().connectionMade()

    def connectionLost(self, reason: Any) -> None:
        self._stop_claiming()
        super().connectionLost(reason)

    def setTimeout(self, period: float | None) -> float | None:
        """The server looks for silent connections every few seconds, since a timer for each would cost more."""
        before, self.timeOut = self.timeOut, period
        self.resetTimeout()
        return before

    def resetTimeout(self) -> None:
        self.transport.times_out_at = time.monotonic() + self.timeOut if self.timeOut else math.inf

    def dataReceived(self, data: bytes) -> None:
        if not self._discarding:
            super().dataReceived(data)

    def allHeadersReceived(self) -> None:
        is_upload = self._command == b"POST" and paths.UPLOAD.fullmatch(self._path) is not None
        self.requests[-1].is_upload = is_upload
        self._most = limits.UPLOAD_BYTES if is_upload else settings.REINS_MAX_BODY_BYTES
        if self.length and self.length > self._most:
            self._discard(self.length)
            self.requests[-1].requestHeaders.removeHeader(b"Expect")
            self.length = 0
        super().allHeadersReceived()

    def rawDataReceived(self, data: bytes) -> None:
        if self._discarding:
            return
        if self._handlingRequest:
            self._keep_pipelined(data)
            return
        request = self.requests[-1]
        super().rawDataReceived(data)
        if hasattr(request, "body"):  # it is complete
            return
        received = request.content.tell()
        if received > self._most or request.refusal:  # it came in chunks, or the disk is full
            self._go_on_without_body(received)
            return
        self.transport.expect(self.length - received if self.length else getattr(self._transferDecoder, "length", 0))
        if not self._claiming and (self.length or received) > SMALL_BYTES:
            self.transport.hold("body")
            self._claiming = asyncio.create_task(self._claim(request))

    def allContentReceived(self) -> None:
        self._stop_claiming()
        body = self.requests[-1].content
        if body.claim:
            body.claim.shrink(body.tell())
        self.transport.expect(LARGE_READ_BYTES if self._discarding else 0)
        super().allContentReceived()

    def requestDone(self, request: Any) -> None:
        if self._discarding:  # closing while the client is still sending would reset the connection and lose the reply
            self.requests.remove(request)
            self.transport.loseWriteConnection()
            self.setTimeout(LINGER_SECONDS)
        else:
            super().requestDone(request)

    def _keep_pipelined(self, data: bytes) -> None:
        """Twisted would stop reading, and so miss a disconnect. A client must resend what it gets no reply to."""
        self._dataBuffer = [b"".join([*self._dataBuffer, data])]
        if len(self._dataBuffer[0]) > PIPELINED_BYTES:
            self._dataBuffer, self._discarding = [], True
            self.requests[-1].responseHeaders.setRawHeaders(b"Connection", [b"close"])
            self.transport.expect(LARGE_READ_BYTES)

    async def _claim(self, request: Exchange) -> None:
        owner = await owners.identify(request.describe(self._version))
        self.transport.assign(owner)
        if request.is_upload and owner == owners.ANONYMOUS:  # it will be refused, so it gets no space on the disk
            self._go_on_without_body(0)
            return
        limiter = limiters.uploads if request.is_upload else limiters.unread_input
        claim = limiter.claim(owner.account(self._path.decode("latin-1")), self.length or self._most)
        try:
            request.content.claim = await asyncio.wait_for(claim.wait(), limiters.WAIT_SECONDS)
        except TimeoutError:
            request.refusal = too_much_input(limiter)
            self._go_on_without_body(0)
        except asyncio.CancelledError:
            claim.release()
            raise
        self.transport.release("body")

    def _stop_claiming(self) -> None:
        if claiming := self._claiming:
            self._claiming = None
            claiming.cancel()
            self.transport.release("body")

    def _go_on_without_body(self, length: int) -> None:
        self._discard(length)
        with suppress(OSError):  # an upload's last write may have failed, and closing tries it again
            self.requests[-1].content.close()
        self.requests[-1].content = Body()
        self.allContentReceived()

    def _discard(self, length: int) -> None:
        self._discarding = True
        self.requests[-1].requestHeaders.setRawHeaders(b"Content-Length", [b"%d" % length])
        self.requests[-1].responseHeaders.setRawHeaders(b"Connection", [b"close"])


def too_much_input(limiter: Limiter = limiters.unread_input) -> ApiError:
    megabytes = limiter.share // limiters.MEGABYTE
    return ApiError("too_many_requests", f"One user may have {megabytes} MiB of input under way. Send less at once.")
