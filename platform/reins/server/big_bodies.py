"""Refuses a body that is too big without waiting for it, or keeping it. Twisted would take it all in first."""

from functools import partial
from typing import Any

from django.conf import settings
from twisted.web import http

from reins.server.broken_replies import BreakingRequest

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
