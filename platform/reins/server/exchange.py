"""One HTTP call and its reply. Twisted parses the call, and this runs the ASGI application for it.

It stands in for Twisted's and Daphne's request classes, which would take longer than the rest of a short call.
"""

import asyncio
import logging
import time
from contextvars import Context
from http import HTTPStatus
from io import BytesIO
from typing import Any
from urllib.parse import unquote

from daphne.http_protocol import WebRequest
from twisted.web.http import NO_BODY_CODES
from twisted.web.http_headers import Headers

from reins.server.bodies import Body, Upload
from reins.server.connections import Connection
from reins.server.limiters import SMALL_BYTES, Permit
from reins.server.paths import without_prefix
from requests_app.core.errors import ApiError
from requests_app.core.masking import mask_secrets

LOGGED_PATH_LENGTH = 500
_PHRASES = {status.value: status.phrase.encode() for status in HTTPStatus}

log = logging.getLogger(__name__)


class Exchange:
    """Twisted's HTTPChannel calls the methods whose names are in camel case."""

    body: Any  # a Body or an Upload, once all of it has arrived
    is_upload = False
    refusal: ApiError | None = None  # why its body was not read
    permit: Permit | None = None  # It ends when the reply starts.

    _ends_with_client = False
    _status = 0  # until the reply starts
    _head = b""  # the status line and the headers, which wait to share a write with the start of the body
    _request_id = b""
    _has_body = True
    _is_chunked = False
    _is_open = True  # the reply has not ended, and the client has not left
    _seconds: float | None = None  # how long the reply took, from its end until it is logged
    _task: asyncio.Task[None] | None = None
    _was_received = False
    _left: asyncio.Event | None = None

    def __init__(self, channel: Any, queued: int = 0) -> None:
        self._channel = channel
        self.connection: Connection = channel.transport
        self.requestHeaders, self.responseHeaders = Headers(), Headers()

    # The call

    def parseCookies(self) -> None:
        """Does nothing, because Django reads them."""

    def gotLength(self, length: int | None) -> None:
        self.content: Any = Upload(SMALL_BYTES) if self.is_upload else Body()

    def handleContentChunk(self, data: bytes) -> None:
        self.connection.pieces += 1
        try:
            self.content.write(data)
            self.content.flush()
        except OSError as error:
            self.refusal = ApiError("database_unavailable", f"The file cannot be stored just now: {error.strerror}.")

    def describe(self, version: bytes) -> dict[str, Any]:
        """The part of the call's scope that says who sends it, which is known before its body has arrived."""
        # Django gives a name with an underscore the same key as one with a hyphen, which a proxy may rely on.
        sent = self.requestHeaders.getAllRawHeaders()
        return {
            "http_version": version[-3:].decode(),
            "headers": [(name.lower(), value) for name, values in sent if b"_" not in name for value in values],
            "client": self.connection.client[:2],
            "server": self.connection.own_address,
        }

    def requestReceived(self, method: bytes, target: bytes, version: bytes) -> None:
        self.body, self.body_size = self.content, self.content.tell()
        self.body.seek(0)
        scope = self.describe(version)
        self.headers = dict(scope["headers"])
        upgrade = b"upgrade" in self.headers and self.requestHeaders.getRawHeaders(b"Upgrade", [b""])[0].lower()
        if upgrade == b"websocket" or not target.isascii():
            self._hand_to_daphne(method, target, version)
            return
        path, _, query = target.partition(b"?")
        self._method, self._path, self._version = method.decode(), path.decode(), version
        self._started_at = time.monotonic()
        scope |= {
            "type": "http",
            "asgi": {"version": "3.0"},
            "method": self._method,
            "scheme": "http",
            "path": unquote(self._path),
            "raw_path": path,
            "query_string": query,
            "protocol": self,
        }
        # The context is empty, since a pipelined call would inherit that of whatever ended the reply before it.
        self._task = asyncio.get_running_loop().create_task(self._run(scope), context=Context())
        _running.add(self._task)

    def connectionLost(self, reason: Any) -> None:
        self._is_open = False
        if self._left:
            self._left.set()
        if self._task is None and hasattr(self, "content"):
            self.content.close()
        elif self._task and self._ends_with_client:
            self._task.cancel()

    def end_with_client(self) -> None:
        """From now on a disconnect cancels the application. That costs less than a task that waits in `receive`."""
        self._ends_with_client = True
        if self._task and not self._is_open:
            self._task.cancel()

    def _hand_to_daphne(self, method: bytes, target: bytes, version: bytes) -> None:
        """It opens a websocket, or refuses the target."""
        self.body.close()
        request = self._channel.requests[-1] = WebRequest(self._channel, parsePOSTFormSubmission=False)
        request.requestHeaders, request.responseHeaders = self.requestHeaders, self.responseHeaders
        request.content = BytesIO()
        request.requestReceived(method, target, version)

    async def _run(self, scope: dict[str, Any]) -> None:
        try:
            await self._channel.factory.server.application(scope, self.receive, self.send)
        except Exception:
            log.exception("The reply to a call has failed")
        finally:
            if self.permit:
                self.permit.end()
            self.fail()
            self._log()
            _running.discard(self._task)
            self._task = None  # It refers to this object, and the cycle would wait for the garbage collector.

    async def receive(self) -> dict[str, Any]:
        if not self._was_received:
            self._was_received = True
            return {"type": "http.request", "file": self.body}
        if self._is_open:
            self._left = self._left or asyncio.Event()
            await self._left.wait()
        return {"type": "http.disconnect"}

    # The reply

    async def send(self, message: dict[str, Any]) -> None:
        if message["type"] == "http.response.start":
            self.start(message["status"], message["headers"])
        elif self._is_open:
            if not self.is_clear:
                await self.connection.wait_until_writable()
            if message.get("more_body"):
                self.write(message.get("body", b""))
            elif self._is_open:
                self._seconds = time.monotonic() - self._started_at
                self._log()  # So whoever has the reply finds its line in the log.
                self.finish(message.get("body", b""))
                self._seconds = None

    @property
    def is_clear(self) -> bool:
        """Whether all that was written has left."""
        return not self.connection.is_writing

    def start(self, status: int, headers: list[tuple[bytes, bytes]]) -> None:
        """Django has checked that no header has a line break."""
        if self.permit:
            self.permit.end()
        named = {name.lower(): value for name, value in headers}
        self._status, self._request_id = status, named.get(b"x-request-id", b"")
        self._has_body = self._method != "HEAD" and status not in NO_BODY_CODES
        self._is_chunked = self._has_body and self._version == b"HTTP/1.1" and b"content-length" not in named
        lines = [b"%b %d %b" % (self._version, status, _PHRASES.get(status, b"")), *map(b": ".join, headers)]
        lines += [b"%b: %b" % (name, value) for name, [value] in self.responseHeaders.getAllRawHeaders()]
        lines += [b"Server: reins"] * (b"server" not in named) + [b"Transfer-Encoding: chunked"] * self._is_chunked
        self._head = b"\r\n".join(lines) + b"\r\n\r\n"

    def write(self, data: bytes, end: bytes = b"") -> None:
        if self._is_open:
            if self._is_chunked and data:
                data = b"%x\r\n%b\r\n%b" % (len(data), data, end)
            else:
                data = data + end if self._has_body else b""
            if self._head:
                data, self._head = self._head + data, b""
            self.connection.write_now(data)

    def finish(self, data: bytes) -> None:
        """Ends the reply. The connection can then take its next call, even before the application has returned."""
        if self._is_open:
            self.write(data, b"0\r\n\r\n" if self._is_chunked else b"")
            self._is_open, self._seconds = False, time.monotonic() - self._started_at
            self._channel.requestDone(self)

    def fail(self) -> None:
        """Ends a reply that the application has left open. One that has started must not look whole."""
        if self._is_open and self._status:
            self.connection.abortConnection()
        elif self._is_open:
            self.start(500, [(b"Content-Length", b"0")])
            self.finish(b"")

    def _log(self) -> None:
        if self._seconds is None or without_prefix(self._path).startswith(("/health", "/static/")):
            return
        path, request_id = mask_secrets(self._path)[:LOGGED_PATH_LENGTH], self._request_id.decode("latin-1")
        values = self._status, self._method, path, 1000 * self._seconds, request_id and f" {request_id}"
        if log.isEnabledFor(logging.INFO):  # `log.info` would also search the stack for its caller.
            log.handle(log.makeRecord(log.name, logging.INFO, __file__, 0, "%d %s %s %.0f ms%s", values, None))


_running: set[asyncio.Task[None] | None] = set()  # The event loop keeps only weak references to its tasks.
