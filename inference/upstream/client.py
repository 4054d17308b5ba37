"""HTTP to the upstream. Its errors are written for callers, so they name neither its address nor its key."""

import json
import os
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from typing import Any

import aiohttp

from inference.interface.errors import SequenceError
from inference.interface.output import EngineFailure

REQUEST_SECONDS = 5
LONGEST_LINE = 2**27  # all the logprobs of an echoed prompt come in one line


class UpstreamLostError(SequenceError):
    """A call broke off, and may succeed later. It is blameless if the request cannot have been the cause."""

    def __init__(self, cause: str, is_blameless: bool = False) -> None:
        super().__init__("upstream_error", f"the upstream {cause}")
        self.cause, self._is_blameless = cause, is_blameless

    def as_failure(self, key: str) -> EngineFailure:
        if self._is_blameless:
            return EngineFailure(key, "blameless", f"The upstream {self.cause.rstrip('.')}.")
        return EngineFailure(key, "suspect", f"lost its upstream, which {self.cause}")


class UpstreamClient:
    def __init__(self, url: str, key: str, stall_seconds: float) -> None:
        """Create it inside its event loop. A stream may be silent for `stall_seconds` seconds."""
        self._url, self._key, self._stall_seconds = url.rstrip("/").removesuffix("/v1"), key, stall_seconds
        self._session = aiohttp.ClientSession(
            headers={"Authorization": f"Bearer {key}"} if key else {},
            # Connections are not reused: closing one aborts its call, and none goes stale when the upstream restarts.
            connector=aiohttp.TCPConnector(limit=0, force_close=True),
        )

    async def close(self) -> None:
        await self._session.close()

    async def fetch(self, path: str, body: Any = None) -> Any:
        """Sends a GET, or with a body a POST, and returns the JSON reply."""
        async with self._call(path, body, aiohttp.ClientTimeout(total=REQUEST_SECONDS)) as response:
            return json.loads(await response.read())

    @asynccontextmanager
    async def stream(self, path: str, body: Any) -> AsyncIterator[AsyncIterator[dict[str, Any]]]:
        timeout = aiohttp.ClientTimeout(sock_connect=REQUEST_SECONDS, sock_read=self._stall_seconds)
        async with self._call(path, body, timeout) as response:
            yield self._events(response)

    async def _events(self, response: aiohttp.ClientResponse) -> AsyncIterator[dict[str, Any]]:
        unfinished = bytearray()
        async for data in response.content.iter_any():
            unfinished += data
            if len(unfinished) > LONGEST_LINE:
                raise ValueError("a line has no end")
            *lines, unfinished = unfinished.split(b"\n") if b"\n" in data else [unfinished]
            for name, _, value in (line.partition(b":") for line in lines):
                if name in (b"data", b"error") and value.strip() not in (b"", b"[DONE]"):
                    event = json.loads(value)
                    if name == b"error" or event.get("error") or event.get("object") == "error":
                        raise UpstreamLostError(f"sent an error: {self._message(event)}")
                    yield event

    @asynccontextmanager
    async def _call(self, path: str, body: Any, limits: aiohttp.ClientTimeout) -> AsyncIterator[aiohttp.ClientResponse]:
        method = "GET" if body is None else "POST"
        try:
            call = self._session.request(method, self._url + path, json=body, timeout=limits, allow_redirects=False)
            async with call as response:
                if response.status != 200:
                    raise self._refusal(response.status, await response.content.read(2**16))
                yield response
        except aiohttp.ClientConnectorError as error:
            cause = os.strerror(error.errno) if error.errno and error.errno > 1 else type(error.os_error).__name__
            raise UpstreamLostError(f"could not be reached: {cause}", is_blameless=True) from None
        except TimeoutError:
            raise UpstreamLostError(f"was silent for {limits.sock_read or limits.total:g} s") from None
        except (aiohttp.ClientError, OSError):
            raise UpstreamLostError("hung up in the middle of a reply") from None
        except (ValueError, LookupError, TypeError, AttributeError, OverflowError) as error:
            raise UpstreamLostError(f"sent a reply that cannot be read ({type(error).__name__})") from None

    def _refusal(self, status: int, data: bytes) -> Exception:
        try:
            cause = f"answered {status}: {self._message(json.loads(data))}"
        except ValueError:
            cause = f"answered {status}"
        if status == 401 and not self._key:
            cause = "answered 401, and REINS_UPSTREAM_KEY is not set. Set it to one of the upstream's keys"
        if status in (408, 429) or status >= 500:
            return UpstreamLostError(cause)
        return SequenceError("upstream_error", f"The upstream {cause}")

    def _message(self, reply: Any) -> str:
        for name in ("error", "message", "detail"):
            reply = reply.get(name, reply) if isinstance(reply, dict) else reply
        text = " ".join(str(reply).split())
        return (text.replace(self._key, "[key]") if self._key else text)[:300]
