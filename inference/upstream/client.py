"""HTTP to the upstream. It reads no reply without a bound, and every failure is an UpstreamError."""

import asyncio
import io
import json
import os
import re
import time
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from email.utils import mktime_tz, parsedate_tz
from typing import Any
from urllib.parse import urlsplit

import aiohttp

from inference.upstream import errors
from inference.upstream.errors import UpstreamDownError, UpstreamError, UpstreamLostError
from inference.upstream.events import Event, EventReader, read_object

REQUEST_SECONDS = 5
REPLY_BYTES = 2**22  # of a reply that is not a stream
KEPT_SECONDS = 2  # how long an idle connection may be reused. Many servers close one after five
ERROR_SECONDS = 1
ERROR_BYTES = 2**16
MESSAGE_LENGTH = 300


class UpstreamClient:
    def __init__(self, url: str, key: str, stall_seconds: float, reuses: bool = False) -> None:
        """Create it inside its event loop. A stream may be silent for `stall_seconds` seconds."""
        self._url, self._key, self._stall_seconds = url.rstrip("/").removesuffix("/v1"), key, stall_seconds
        has_version = self._url == url.rstrip("/") and re.search(r"/v\d", urlsplit(url).path)
        self.api = "" if has_version else "/v1"  # what goes before /chat/completions, as in a URL like /v1beta/openai
        # Reuse saves a TLS handshake, but a connection goes stale when the upstream restarts.
        keeping: dict[str, Any] = {"keepalive_timeout": KEPT_SECONDS} if reuses else {"force_close": True}
        self._session = aiohttp.ClientSession(
            headers={"Authorization": f"Bearer {key}"} if key else {},
            connector=aiohttp.TCPConnector(limit=0, **keeping),
            cookie_jar=aiohttp.DummyCookieJar(),
        )

    async def close(self) -> None:
        await self._session.close()

    async def fetch(self, path: str, body: Any = None) -> dict[str, Any]:
        """Sends a GET, or with a body a POST, and returns the JSON reply."""
        data = None if body is None else json.dumps(body).encode()
        async with self._call(path, data, aiohttp.ClientTimeout(total=REQUEST_SECONDS)) as response:
            return read_object(await _read_at_most(response, REPLY_BYTES))

    async def compute(self, path: str, data: bytes, most_bytes: int) -> dict[str, Any]:
        """Like `fetch`, for a call that takes as long as a stream may."""
        timeout = aiohttp.ClientTimeout(sock_connect=REQUEST_SECONDS, sock_read=self._stall_seconds)
        async with self._call(path, data, timeout) as response:
            return read_object(await _read_at_most(response, most_bytes))

    @asynccontextmanager
    async def stream(self, path: str, data: bytes, longest_line: int) -> AsyncIterator[AsyncIterator[Event]]:
        timeout = aiohttp.ClientTimeout(sock_connect=REQUEST_SECONDS, sock_read=self._stall_seconds)
        async with self._call(path, data, timeout) as response:
            yield self._events(response, EventReader(longest_line))

    async def _events(self, response: aiohttp.ClientResponse, reader: EventReader) -> AsyncIterator[Event]:
        while not reader.is_done and (data := await response.content.readany()):
            for event in reader.feed(data):
                if event.get("error") or event.get("object") == "error":
                    raise errors.for_status(_status_of(event), f"sent an error: {self._message(event)}")
                yield event

    @asynccontextmanager
    async def _call(
        self, path: str, data: bytes | None, limits: aiohttp.ClientTimeout
    ) -> AsyncIterator[aiohttp.ClientResponse]:
        method, url = "GET" if data is None else "POST", self._url + path
        payload = data and aiohttp.BytesIOPayload(io.BytesIO(data), content_type="application/json", disposition=None)
        try:
            call = self._session.request(method, url, data=payload, timeout=limits, allow_redirects=False)
            async with call as response:
                if response.status != 200:
                    raise await self._refusal(response)
                yield response
        except aiohttp.ClientConnectorError as error:
            cause = os.strerror(error.errno) if error.errno and error.errno > 1 else type(error.os_error).__name__
            raise UpstreamDownError(f"could not be reached ({cause})") from None
        except TimeoutError:
            raise UpstreamLostError(f"was silent for {limits.sock_read or limits.total:g} s") from None
        except (aiohttp.ClientError, OSError):
            raise UpstreamLostError("hung up in the middle of a reply") from None

    async def _refusal(self, response: aiohttp.ClientResponse) -> UpstreamError:
        """The status decides, whatever becomes of the body."""
        cause, reply = f"answered {response.status}", {}
        with suppress(UpstreamError, aiohttp.ClientError, OSError):
            async with asyncio.timeout(ERROR_SECONDS):
                reply = read_object(await _read_at_most(response, ERROR_BYTES))
                cause += f": {self._message(reply)}"
        if response.status == 401 and not self._key:
            cause = "answered 401, and REINS_UPSTREAM_KEY is not set. Set it to one of the upstream's keys"
        error = errors.for_status(response.status, cause)
        error.retry_after = read_retry_after(response.headers.get("Retry-After", ""), time.time())
        error.own_code = str(reply["error"].get("code")) if isinstance(reply.get("error"), dict) else None
        return error

    def _message(self, reply: Any) -> str:
        for name in ("error", "message", "detail"):
            reply = reply.get(name, reply) if isinstance(reply, dict) else reply
        text = str(reply).replace(self._key, "[key]") if self._key else str(reply)
        return " ".join(text[:ERROR_BYTES].split())[:MESSAGE_LENGTH]


def read_retry_after(header: str, now: float) -> float | None:
    """The seconds that the header asks to wait, as a number or as a date. None if it is neither."""
    with suppress(ValueError):
        return seconds if (seconds := float(header)) >= 0 else None
    with suppress(ValueError, OverflowError, IndexError):
        if date := parsedate_tz(header):
            return max(0, mktime_tz(date) - now)
    return None


async def _read_at_most(response: aiohttp.ClientResponse, size: int) -> bytes:
    try:
        await response.content.readexactly(size + 1)
    except asyncio.IncompleteReadError as whole:
        return whole.partial
    raise errors.unreadable(f"it has more than {size} bytes")


def _status_of(event: Event) -> int | None:
    """A stream has already begun with 200, so an error in it gives its status as its code. Reins gives only a type."""
    error = event["error"] if isinstance(event.get("error"), dict) else event
    if isinstance(code := error.get("code"), int) and 400 <= code < 600:
        return code
    return {"rate_limit_error": 429, "overloaded_error": 529, "invalid_request_error": 400}.get(str(error.get("type")))
