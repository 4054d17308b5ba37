"""Clients for each transport. Each one keeps what it received, for the audit."""

import asyncio
import json
import random
from collections import defaultdict
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

import aiohttp

from benchmarks.calls import events

TRANSPORTS = ("sse", "plain", "websocket", "background")
BEHAVIOURS = ("stays",) * 6 + ("leaves", "leaves", "aborts", "times out")
CONNECTION_ERRORS = (aiohttp.ClientError, ConnectionError)


def bodies(count: int, rng: random.Random) -> list[dict[str, Any]]:
    sampled: dict[str, Any] = {"temperature": 0.9, "top_k": 40, "repetition_penalty": 1.2, "frequency_penalty": 0.5}
    return [
        {
            "prompt": [
                [rng.randrange(1000, 9000) for _ in range(rng.choice([3, 40, 200]))]
                for _ in range(rng.choice([1, 1, 2]))
            ],
            "n": rng.choice([1, 1, 2]),
            "max_tokens": rng.choice([1, 20, 60, 120]),
            "seed": rng.randrange(1000),
            "stop": ["s\0\0", "e\0\0"],  # These never match, but the engine often has to hold text back for them.
            "ignore_eos": True,
        }
        | rng.choice([{"temperature": 0}, sampled])
        for _ in range(count)
    ]


@dataclass
class Received:
    """What one connection received for one request."""

    id: str
    texts: dict[int, str] = field(default_factory=lambda: defaultdict(str))
    endings: list[int] = field(default_factory=list)  # the token count in each final message
    closed_cleanly: bool = False


@dataclass
class Client:
    label: str
    body_number: int
    transport: str
    behaviour: str
    wait_seconds: float  # how long until it leaves, aborts or times out
    received: list[Received] = field(default_factory=list)
    abort_counts: dict[str, int] = field(default_factory=dict)
    unexpected_errors: list[str] = field(default_factory=list)

    async def run(self, http: aiohttp.ClientSession, any_url: Callable[[], str], body: dict[str, Any]) -> None:
        body = (
            body
            | {"request_id": self.label}
            | ({"timeout": self.wait_seconds} if self.behaviour == "times out" else {})
        )
        calling = asyncio.create_task(self._call_until_answered(http, any_url, body))
        try:
            if self.behaviour in ("leaves", "aborts"):
                await asyncio.wait([calling], timeout=self.wait_seconds)
            if self.behaviour == "aborts":
                await self._abort(http, any_url())
            if self.behaviour != "leaves" or calling.done():
                await calling
        finally:
            calling.cancel()

    async def _call_until_answered(self, http: aiohttp.ClientSession, any_url: Callable[[], str], body: Any) -> None:
        call = self._socket if self.transport == "websocket" else self._post
        while True:
            with suppress(*CONNECTION_ERRORS):
                if await call(http, any_url(), body):
                    return
            await asyncio.sleep(0.3)

    async def _post(self, http: aiohttp.ClientSession, url: str, body: dict[str, Any]) -> bool:
        route = "/api/requests/" if self.transport == "background" else "/v1/completions"
        streams = {"stream": True, "stream_options": {"include_usage": True}} if self.transport == "sse" else {}
        async with http.post(url + route, json=body | streams, headers={"Idempotency-Key": self.label}) as response:
            if response.content_type == "text/event-stream":
                received = self._start_reply(response.headers["X-Request-Id"])
                async for event in events(response):
                    _add_event(received, event)
                received.closed_cleanly = True
                return True
            reply = await response.json()
            if "id" not in reply:
                return self._is_final(reply["error"])
            received = self._start_reply(reply["id"])
            if self.transport == "plain":
                _add_event(received, reply)
            return True

    async def _socket(self, http: aiohttp.ClientSession, url: str, body: dict[str, Any]) -> bool:
        async with http.ws_connect(f"{url}/ws/v1/generate") as socket:
            await socket.send_json({"type": "generate"} | body)
            async for message in socket:
                frame: Any = json.loads(message.data) if message.type == aiohttp.WSMsgType.TEXT else {"type": None}
                if frame["type"] == "error":
                    return self._is_final(frame["error"])
                if frame["type"] == "accepted":
                    received = self._start_reply(frame["id"])
                elif frame["type"] == "delta":
                    received.texts[frame["index"]] += frame["text"]
                elif frame["type"] == "done":
                    received.endings.append(frame["usage"]["completion_tokens"])
                    return True
        return False

    async def _abort(self, http: aiohttp.ClientSession, url: str) -> None:
        with suppress(*CONNECTION_ERRORS):
            async with http.post(f"{url}/v1/abort_requests", json={"req_ids": [self.label]}) as response:
                reply = await response.json()
            if "error" in reply:
                self._is_final(reply["error"])
            else:
                self.abort_counts = {a["request_id"]: a["output_token_count"] for a in reply["result"]["aborted"]}

    def _start_reply(self, public_id: str) -> Received:
        self.received.append(Received(public_id))
        return self.received[-1]

    def _is_final(self, error: dict[str, Any]) -> bool:
        """A client retries the errors that a fault explains. It stops at any other, and the audit reports it."""
        if error["code"] in ("database_unavailable", "model_unavailable", "shutting_down"):
            return False
        self.unexpected_errors.append(error["message"])
        return True


def _add_event(received: Received, event: dict[str, Any]) -> None:
    for choice in event.get("choices", ()):
        received.texts[choice["index"]] += choice["text"]
    if event.get("usage"):
        received.endings.append(event["usage"]["completion_tokens"])
