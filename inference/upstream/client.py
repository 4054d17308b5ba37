"""HTTP to the upstream. It reads no reply without a bound, and every failure is an UpstreamError."""

import asyncio
import io
import json
import os
import time
from collections.abc import AsyncIterator, Mapping
from contextlib import asynccontextmanager, suppress
from typing import Any

import aiohttp

from inference.upstream.address import Address
from inference.upstream.errors import DeclinedError, UpstreamDownError, UpstreamError, UpstreamLostError, unreadable
from inference.upstream.events import Event, EventReader, read_object
from inference.upstream.refusals import read_error, status_in

REQUEST_SECONDS = 5
REPLY_BYTES = 2**22  # of a reply that is not a stream
KEPT_SECONDS = 2  # how long an idle connection may be reused. Many servers close one after five
ERROR_SECONDS = 1
ERROR_BYTES = 2**16


class Stream:
    """The events of one call. A server that does not stream sends one object, which is then the only event."""

    def __init__(self, response: aiohttp.ClientResponse, key: str, longest_line: int, timeout: float) -> None:
        self.is_done = False  # the upstream has said that nothing follows
        self._response, self._key, self._longest_line, self._timeout = response, key, longest_line, timeout
        self._events = self._read()
        self.note_progress()

    def note_progress(self) -> None:
        """Only output puts the timeout off, since keep-alives and empty chunks can go on for ever."""
        self._deadline = time.monotonic() + self._timeout

    def __aiter__(self) -> "Stream":
        return self

    async def __anext__(self) -> Event:
        return await anext(self._events)

    async def _read(self) -> AsyncIterator[Event]:
        async for event in self._parse():
            if error := _error_in(event, self._key):
                if event.get("usage"):
                    yield {"usage": event["usage"]}
                raise error
            yield event

    async def _parse(self) -> AsyncIterator[Event]:
        is_json_lines = self._response.content_type == "application/x-ndjson"
        while (data := await self._receive()).isspace():
            pass
        if data.lstrip().startswith((b"{", b"[")) and not is_json_lines:
            whole = bytearray(data)
            while len(whole) <= self._longest_line and (data := await self._receive()):
                whole += data
            self.is_done = True
            yield read_object(whole)
            return
        reader = EventReader(self._longest_line, is_json_lines)
        while data:
            for event in reader.feed(data):
                yield event
            data = b"" if reader.is_done else await self._receive()
        for event in reader.close():
            yield event
        self.is_done = reader.is_done

    async def _receive(self) -> bytes:
        if time.monotonic() > self._deadline:
            raise UpstreamLostError(f"sent no output for {self._timeout:g} s")
        return await self._response.content.readany()


class UpstreamClient:
    """A route like "models" is one of the API's. One like "/props" is the server's own, and has no version."""

    def __init__(self, url: str, key: str, stall_seconds: float, timeout: float = 0, reuses: bool = False) -> None:
        """Create it inside its event loop. A call may be silent for `stall_seconds`, and lack output for `timeout`."""
        self.address, self._key, self._timeout = Address(url), key, max(timeout, stall_seconds)
        self._limits = aiohttp.ClientTimeout(connect=REQUEST_SECONDS, sock_read=stall_seconds)
        # Reuse saves a TLS handshake, but a connection goes stale when the upstream restarts.
        keeping: dict[str, Any] = {"keepalive_timeout": KEPT_SECONDS} if reuses else {"force_close": True}
        self._session = aiohttp.ClientSession(
            headers={"Authorization": f"Bearer {key}"} if key else {},
            connector=aiohttp.TCPConnector(limit=0, **keeping),
            cookie_jar=aiohttp.DummyCookieJar(),
            proxy=self.address.proxy,
        )

    async def close(self) -> None:
        await self._session.close()

    def send_key_in(self, header: str) -> None:
        if self._key:
            self._session.headers[header] = self._key

    async def fetch(self, route: str, body: Any = None, headers: Mapping[str, str] | None = None) -> dict[str, Any]:
        """Sends a GET, or with a body a POST, and returns the JSON reply."""
        data = None if body is None else json.dumps(body).encode()
        limits = aiohttp.ClientTimeout(connect=REQUEST_SECONDS - 1, total=REQUEST_SECONDS)
        async with self._call(route, data, limits, headers) as response:
            return read_object(await _read_at_most(response, REPLY_BYTES))

    async def compute(self, route: str, data: bytes, most_bytes: int) -> dict[str, Any]:
        """Like `fetch`, for a call that may take until the timeout."""
        limits = aiohttp.ClientTimeout(connect=REQUEST_SECONDS, total=self._timeout)
        async with self._call(route, data, limits) as response:
            reply = read_object(await _read_at_most(response, most_bytes))
        if error := _error_in(reply, self._key):
            raise error
        return reply

    @asynccontextmanager
    async def stream(self, route: str, data: bytes, longest_line: int) -> AsyncIterator[Stream]:
        async with self._call(route, data, self._limits) as response:
            yield Stream(response, self._key, longest_line, self._timeout)

    @asynccontextmanager
    async def _call(
        self, route: str, data: bytes | None, limits: aiohttp.ClientTimeout, headers: Mapping[str, str] | None = None
    ) -> AsyncIterator[aiohttp.ClientResponse]:
        await asyncio.sleep(0)  # the loop has not run while it was idle, so it has yet to see which connections closed
        try:
            async with asyncio.timeout(self._timeout + REQUEST_SECONDS):  # `limits` leave out the sending of the body
                response = await self._send(route, data, limits, headers)
            async with response:
                if response.status != 200:
                    raise await self._refusal(response)
                yield response
        except aiohttp.ClientConnectorError as error:
            cause = os.strerror(error.errno) if error.errno and error.errno > 1 else type(error.os_error).__name__
            way = " through its proxy" if self.address.proxy else ""
            raise UpstreamDownError(f"could not be reached{way} ({cause})") from None
        except aiohttp.ClientHttpProxyError as error:
            raise UpstreamDownError(f"could not be reached (its proxy answered {error.status})") from None
        except aiohttp.ConnectionTimeoutError:
            raise UpstreamDownError(f"could not be reached (no connection in {limits.connect:g} s)") from None
        except TimeoutError:
            raise UpstreamLostError(f"was silent for {limits.sock_read or limits.total:g} s") from None
        except (aiohttp.ClientError, OSError):
            raise UpstreamLostError("hung up in the middle of a reply") from None

    async def _send(
        self, route: str, data: bytes | None, limits: aiohttp.ClientTimeout, headers: Mapping[str, str] | None
    ) -> aiohttp.ClientResponse:
        """Until a POST has shown which of two bases is right, a route that one lacks is tried at the other."""
        address, is_own = self.address, route.startswith("/")
        missing = None
        for base in [address.root] if is_own else address.bases:
            body = data and aiohttp.BytesIOPayload(io.BytesIO(data), content_type="application/json", disposition=None)
            method, url = "GET" if data is None else "POST", address.url(base, route)
            response = await self._session.request(
                method, url, data=body, headers=headers, timeout=limits, allow_redirects=False
            )
            if response.status not in (404, 405):
                if response.status == 200 and not is_own:
                    address.prefer(base, is_certain=data is not None)
                return response
            missing = missing or await self._refusal(response)
            response.close()
        assert missing
        raise missing

    async def _refusal(self, response: aiohttp.ClientResponse) -> UpstreamError:
        """The status decides, whatever becomes of the body."""
        reply: Any = ""
        with suppress(UpstreamError, aiohttp.ClientError, OSError):
            async with asyncio.timeout(ERROR_SECONDS):
                data = await _read_at_most(response, ERROR_BYTES)
            reply = "" if data.lstrip().startswith(b"<") else data.decode(errors="replace")  # a page may name the host
            reply = read_object(data)
        if response.status == 401 and not self._key:
            error = DeclinedError(
                "answered 401, and Reins has no key for it. Name its variable in --upstream-key-env", 401
            )
            error.fault = error.cause
            return error
        return read_error(f"answered {response.status}", response.status, reply, self._key, response.headers)


def _error_in(event: Event, key: str) -> UpstreamError | None:
    """OpenRouter can put an error in the choice, and Groq in a field of its own."""
    choices = event.get("choices")
    for place in event, choices[0] if isinstance(choices, list) and choices else None, event.get("x_groq"):
        if isinstance(place, dict) and (place.get("error") or place.get("object") == "error"):
            error = read_error("sent an error", status_in(place), place, key)
            error.may_be_billed |= isinstance(error, UpstreamLostError)  # it had taken the call, and may have begun
            return error
    return None


async def _read_at_most(response: aiohttp.ClientResponse, size: int) -> bytes:
    try:
        await response.content.readexactly(size + 1)
    except asyncio.IncompleteReadError as whole:
        return whole.partial
    raise unreadable(f"it has more than {size} bytes")
