"""The floods. Each function sends one wave, and the benchmark repeats it until the time is up."""

import asyncio
import json
import secrets
import socket
from collections import Counter
from collections.abc import Awaitable, Callable
from contextlib import ExitStack
from dataclasses import dataclass, field
from functools import cache
from io import BytesIO
from tempfile import TemporaryFile
from typing import Any

import aiohttp
from yarl import URL

from benchmarks.batches import client as batches
from benchmarks.calls import ask
from benchmarks.speed.workloads import Prompts

LONG = {"max_tokens": 2000, "ignore_eos": True}
LARGEST_STATIC_FILE = "/static/drf_spectacular_sidecar/redoc/bundles/redoc.standalone.js.map"
MEGABYTE = 10**6


@dataclass
class Flooder:
    http: aiohttp.ClientSession
    url: str
    prompts: Prompts
    seconds: float
    timeout: asyncio.Timeout = field(default_factory=lambda: asyncio.timeout(None))  # it ends the flood
    replies: Counter[str] = field(default_factory=Counter)  # by status, or by the way in which the call broke

    def restart_clock(self) -> None:
        self.timeout.reschedule(asyncio.get_running_loop().time() + self.seconds)

    async def post(self, path: str, body: Any, times: int = 1) -> None:
        """Sends the body this many times at once, and reads every reply. Bytes are sent as they are."""
        data = body if isinstance(body, bytes) else json.dumps(body).encode()
        await asyncio.gather(*(self.send("POST", path, data) for _ in range(times)))

    async def send(self, method: str, path: str, data: bytes | None = None) -> None:
        try:
            async with self.http.request(method, self.url + path, data=data and aiohttp.BytesPayload(data)) as response:
                self.replies[str(response.status)] += 1
                while await response.content.readany():
                    pass
        except aiohttp.ClientError as error:
            self.replies[type(error).__name__] += 1

    async def stall(self, path: str, times: int, signed_in: bool) -> None:
        """Asks for the path on this many connections, and reads only the status of each reply. It never returns."""
        url, loop = URL(self.url), asyncio.get_running_loop()
        credentials = f"Authorization: {self.http.headers['Authorization']}\r\n" if signed_in else ""

        async def ask(connection: socket.socket) -> None:
            connection.setblocking(False)
            connection.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 4096)
            await loop.sock_connect(connection, (url.host, url.port))
            await loop.sock_sendall(
                connection, f"GET {path} HTTP/1.1\r\nHost: {url.host}\r\n{credentials}\r\n".encode()
            )
            status = await loop.sock_recv(connection, len("HTTP/1.1 200"))
            self.replies[status[-3:].decode()] += 1

        with ExitStack() as stack:
            await asyncio.gather(*(ask(stack.enter_context(socket.socket())) for _ in range(times)))
            await asyncio.Future()


FLOODS: dict[str, Callable[[Flooder], Awaitable[None]]] = {}


def flood(send: Callable[[Flooder], Awaitable[None]]) -> None:
    FLOODS[send.__name__] = send


@flood
async def costly_schemas(flooder: Flooder) -> None:
    """24 different schemas of 1.6 kB that each expand to 4,096 alternatives: in one list, and one to a call."""

    def body() -> dict[str, Any]:
        def alternatives() -> list[dict[str, Any]]:
            return [{"type": "object", "properties": {secrets.token_hex(4): {"type": "string"}}} for _ in range(4)]

        return _constrained({"allOf": [{"anyOf": alternatives()} for _ in range(6)]})

    calls = [flooder.post("/v1/chat/completions", body()) for _ in range(24)]
    await asyncio.gather(flooder.post("/api/requests/", [body() for _ in range(24)]), *calls)


@flood
async def wide_schemas(flooder: Flooder) -> None:
    """A schema of 2,000 properties, for 32 prompts with `n: 128`, and for one with `n: 16`."""
    names = [secrets.token_hex(4) for _ in range(2000)]
    schema = {"type": "object", "properties": {name: {"type": "integer"} for name in names}, "required": names}
    body = _constrained(schema) | LONG | {"stream": True}
    prompts = {"messages": None, "prompt": [flooder.prompts.text(8) for _ in range(32)], "n": 128}
    await asyncio.gather(
        flooder.post("/v1/completions", body | prompts), flooder.post("/v1/chat/completions", body | {"n": 16})
    )


@flood
async def biases(flooder: Flooder) -> None:
    """49,000 `logit_bias` entries, for 4,096 choices and for 16."""
    body = LONG | {"logit_bias": dict.fromkeys(range(100, 49_100), 1), "stream": True}
    calls = [{"prompt": [flooder.prompts.text(8) for _ in range(32)], "n": 128}, {"prompt": "Hello", "n": 16}]
    await asyncio.gather(*(flooder.post("/v1/completions", body | call) for call in calls))


@flood
async def many_choices(flooder: Flooder) -> None:
    """32 prompts with `n: 128`."""
    prompts = [flooder.prompts.text(8) for _ in range(32)]
    await flooder.post("/v1/completions", LONG | {"prompt": prompts, "n": 128, "stream": True})


@flood
async def large_bodies(flooder: Flooder) -> None:
    """Four bodies at once with 16 MB of `[]` in an unknown field, and four with 16 MB of text."""
    await asyncio.gather(*(flooder.post("/v1/completions", _padded(16, fill), times=4) for fill in ("lists", "text")))


@flood
async def large_frames(flooder: Flooder) -> None:
    """Websocket frames of 13 MB, of both kinds."""
    async with flooder.http.ws_connect(f"{flooder.url}/ws/v1/generate") as websocket:
        for fill in ("lists", "text"):
            await websocket.send_frame(_padded(13, fill), aiohttp.WSMsgType.TEXT)
            while (frame := await websocket.receive_json())["type"] not in ("done", "error"):
                pass
            flooder.replies[frame["type"]] += 1


@flood
async def exports(flooder: Flooder) -> None:
    """Eight 16 MB bodies of each kind, then one export with their texts that is read, and 30 that are not."""
    flooder.timeout.reschedule(None)
    for fill in ("lists", "text") * 8:
        await flooder.post("/v1/completions", _padded(16, fill))
    flooder.restart_clock()
    path = "/api/requests/export.jsonl?texts=true"
    await asyncio.gather(flooder.send("GET", path), flooder.stall(path, times=30, signed_in=True))


@flood
async def refusals(flooder: Flooder) -> None:
    """32 calls at once that are refused late: lists whose last body is bad, and prompts that are too long."""
    bodies = [{"prompt": flooder.prompts.text(20)}] * 4095 + [{"prompt": ""}]
    too_long = {"prompt": flooder.prompts.text(50_000)}
    await asyncio.gather(
        flooder.post("/api/requests/", bodies, times=16), flooder.post("/v1/completions", too_long, times=16)
    )


@flood
async def tokenize(flooder: Flooder) -> None:
    """30 `/tokenize` calls of a million characters."""
    await flooder.post("/tokenize", {"prompt": (flooder.prompts.text(2000) * 100)[:MEGABYTE]}, times=30)


@flood
async def tool_messages(flooder: Flooder) -> None:
    """Four chats of 40,000 `tool` messages."""
    results = [{"role": "tool", "tool_call_id": "call", "content": "A result."}] * 40_000
    await flooder.post("/v1/chat/completions", {"messages": [{"role": "user", "content": "Hi"}, *results]}, times=4)


@flood
async def ollama(flooder: Flooder) -> None:
    """Chats of 20,000 calls whose results have no ids, the longest `context`, and a `suffix` for 4,096 prompts."""
    calls = {"role": "assistant", "tool_calls": [{"function": {"name": "look", "arguments": {}}}] * 20_000}
    results = [{"role": "tool", "tool_name": "look", "content": "A result."}] * 20_000
    await asyncio.gather(
        flooder.post("/api/chat", {"messages": [{"role": "user", "content": "Hi"}, calls, *results]}, times=2),
        flooder.post("/api/generate", {"prompt": "Hi", "context": [2**24, *[2**22] * (2**17 - 1)]}, times=2),
        flooder.post("/v1/completions", {"prompt": ["Hi"] * 4096, "suffix": "word " * 800}),
    )


@flood
async def every_slot(flooder: Flooder) -> None:
    """One long request with `n: 64`."""
    await flooder.post("/v1/completions", LONG | {"prompt": "Once upon a time", "n": 64, "stream": True})


@flood
async def long_prompt(flooder: Flooder) -> None:
    """One prompt of 8,000 tokens."""
    await flooder.post("/v1/completions", {"prompt": flooder.prompts.text(8000), "max_tokens": 1, "stream": True})


@flood
async def many_requests(flooder: Flooder) -> None:
    """500 long requests with `priority: -1`, and 500 with none."""
    for priority in (-1, None):
        bodies = [LONG | {"prompt": flooder.prompts.text(32), "priority": priority} for _ in range(500)]
        await flooder.post("/api/requests/", bodies)
    await asyncio.Future()


@flood
async def uploads(flooder: Flooder) -> None:
    """Four files at once of 50,000 short lines, each run as a batch, and four of 40 MB with no line break."""

    async def run(data: bytes) -> None:
        try:
            with TemporaryFile() as file:  # A file is sent in pieces, so it does not hold up the neighbours' clients.
                await asyncio.to_thread(file.write, data)
                file.seek(0)
                await batches.start(flooder.http, flooder.url, file)
            flooder.replies["200"] += 1
        except aiohttp.ClientResponseError as error:
            flooder.replies[str(error.status)] += 1

    lines = await asyncio.to_thread(_short_lines)
    await asyncio.gather(*(run(data) for data in [lines, b"x" * 40 * MEGABYTE] * 4))


@flood
async def conversations(flooder: Flooder) -> None:
    """A conversation that grows by 20 items of 10 kB at a time, while eight calls list it and four build on it."""
    conversation = (await ask(flooder.http, f"{flooder.url}/v1/conversations", {}))["id"]
    items, path = [{"role": "user", "content": "word " * 2000}] * 20, f"/v1/conversations/{conversation}/items"
    while True:
        await flooder.post(path, {"items": items}, times=4)
        turns = flooder.post("/v1/responses", {"conversation": conversation, "input": "Hi"}, times=4)
        await asyncio.gather(turns, *(flooder.send("GET", f"{path}?limit=100") for _ in range(8)))


@flood
async def stalled_downloads(flooder: Flooder) -> None:
    """32 downloads of a static file that are never read, with no login."""
    await flooder.stall(LARGEST_STATIC_FILE, times=32, signed_in=False)


@cache
def _short_lines() -> bytes:
    return batches.write_lines(BytesIO(), [{"prompt": "Hello", "max_tokens": 1}] * 50_000).read()


def _constrained(schema: dict[str, Any]) -> dict[str, Any]:
    response_format = {"type": "json_schema", "json_schema": {"name": "answer", "schema": schema}}
    return {"messages": [{"role": "user", "content": "Hi"}], "max_tokens": 8, "response_format": response_format}


@cache
def _padded(megabytes: int, fill: str) -> bytes:
    """A one-token request with a large field that Reins does not know. It is a websocket frame too."""
    size = megabytes * MEGABYTE
    padding = b"[" + b"[]," * (size // 3) + b"[]]" if fill == "lists" else b'"' + b"text " * (size // 5) + b'"'
    return b'{"type": "generate", "prompt": "Hello", "max_tokens": 1, "padding": ' + padding + b"}"
