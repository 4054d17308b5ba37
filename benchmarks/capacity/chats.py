"""Streamed chats, and a client for them that takes little of the cores that it shares with the server."""

import asyncio
import json
import random
import re
import time
from typing import Any, Self
from urllib.parse import urlsplit

SYSTEM_PROMPT = "You are the assistant of a small bookshop. Answer briefly and politely, and say so if you do not know."
WORDS = re.findall(
    "[a-z]+",
    "about after again author before borrow chapter cover every first garden history letter library morning novel "
    "often order paper people poem price print quiet reader river second shelf story summer table title travel",
)
LAST_CHUNK = b"\r\n0\r\n\r\n"
TOKEN = re.compile(rb'"content": ?"[^"]')


def chat(max_tokens: int, **options: Any) -> dict[str, Any]:
    """A body with a system prompt, two earlier exchanges and a question: about 150 tokens, unlike any other call's."""
    roles = ("user", "assistant", "user", "assistant", "user")
    history = [{"role": role, "content": " ".join(random.choices(WORDS, k=18)) + "."} for role in roles]
    messages = [{"role": "system", "content": SYSTEM_PROMPT}, *history]
    streaming = {"stream": True, "stream_options": {"include_usage": True}}
    return {"messages": messages, "max_tokens": max_tokens, "ignore_eos": True} | streaming | options


class Client(asyncio.Protocol):
    """One connection, which makes a call at a time. It reads only the start and the end of a reply."""

    _transport: Any
    _tail: bytes  # the last bytes of the reply so far

    def __init__(self, key: str) -> None:
        self._head = f"POST /v1/chat/completions HTTP/1.1\r\nHost: localhost\r\nAuthorization: Bearer {key}\r\n"
        self._head += "Content-Type: application/json\r\nContent-Length: "
        self._reset()

    @classmethod
    async def connect(cls, url: str, key: str) -> Self:
        address = urlsplit(url)
        connecting = asyncio.get_running_loop().create_connection(lambda: cls(key), address.hostname, address.port)  # type: ignore[arg-type]
        return (await connecting)[1]

    def send(self, body: dict[str, Any]) -> None:
        self._reset()
        data = json.dumps(body)
        self._transport.write(f"{self._head}{len(data)}\r\n\r\n{data}".encode())

    async def complete(self, body: dict[str, Any]) -> None:
        """Raises unless the reply has all the tokens that the body asks for."""
        self.send(body)
        await self.ending(rb'"completion_tokens": ?%d\b' % body["max_tokens"])

    async def ending(self, pattern: bytes) -> None:
        """Waits for the end of the reply, and raises unless its last events match."""
        await self._ended.wait()
        if not re.search(pattern, self._tail):
            raise RuntimeError(f"a reply ended with {self._tail!r}")

    def close(self) -> None:
        self._transport.close()

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport = transport

    def data_received(self, data: bytes) -> None:
        is_refusal = not self.started.is_set() and not data.startswith(b"HTTP/1.1 200")
        self.heard_at = time.perf_counter()
        self._tail = self._tail[-1000:] + data[-2000:]
        self.started.set()
        if TOKEN.search(data):
            self.token_times.append(self.heard_at)
        if is_refusal or self._tail.endswith(LAST_CHUNK):
            self._ended.set()

    def connection_lost(self, error: Exception | None) -> None:
        self.started.set()
        self._ended.set()

    def _reset(self) -> None:
        self.started, self._ended = asyncio.Event(), asyncio.Event()
        self.token_times: list[float] = []  # when each read that had tokens ended
        self.heard_at = 0.0
        self._tail = b""
