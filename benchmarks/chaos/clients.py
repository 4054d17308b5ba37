"""Clients of every kind, each of which writes down what it was told."""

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
MANNERS = ("stays",) * 6 + ("leaves", "leaves", "aborts", "times out")
LOST = (aiohttp.ClientError, ConnectionError)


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
            "stop": ["s\0\0", "e\0\0"],  # these never come, but text is often held back for them
            "ignore_eos": True,
        }
        | rng.choice([{"temperature": 0}, sampled])
        for _ in range(count)
    ]


@dataclass
class Heard:
    """What one connection was told about one request."""

    id: str
    texts: dict[int, str] = field(default_factory=lambda: defaultdict(str))
    endings: list[int] = field(default_factory=list)  # the token count that came with each
    closed_cleanly: bool = False


@dataclass
class Client:
    label: str
    body_number: int
    transport: str
    manner: str
    patience: float  # seconds until it leaves, aborts or times out
    heard: list[Heard] = field(default_factory=list)
    abort_counts: dict[str, int] = field(default_factory=dict)
    surprises: list[str] = field(default_factory=list)

    async def run(self, http: aiohttp.ClientSession, any_url: Callable[[], str], body: dict[str, Any]) -> None:
        body = body | {"request_id": self.label} | ({"timeout": self.patience} if self.manner == "times out" else {})
        calling = asyncio.create_task(self._call_until_answered(http, any_url, body))
        try:
            if self.manner in ("leaves", "aborts"):
                await asyncio.wait([calling], timeout=self.patience)
            if self.manner == "aborts":
                await self._abort(http, any_url())
            if self.manner != "leaves" or calling.done():
                await calling
        finally:
            calling.cancel()

    async def _call_until_answered(self, http: aiohttp.ClientSession, any_url: Callable[[], str], body: Any) -> None:
        call = self._socket if self.transport == "websocket" else self._post
        while True:
            with suppress(*LOST):
                if await call(http, any_url(), body):
                    return
            await asyncio.sleep(0.3)

    async def _post(self, http: aiohttp.ClientSession, url: str, body: dict[str, Any]) -> bool:
        route = "/api/requests/" if self.transport == "background" else "/v1/completions"
        streams = {"stream": True, "stream_options": {"include_usage": True}} if self.transport == "sse" else {}
        async with http.post(url + route, json=body | streams, headers={"Idempotency-Key": self.label}) as response:
            if response.content_type == "text/event-stream":
                heard = self._listen(response.headers["X-Request-Id"])
                async for event in events(response):
                    _note(heard, event)
                heard.closed_cleanly = True
                return True
            reply = await response.json()
            if "id" not in reply:
                return self._is_final(reply["error"])
            heard = self._listen(reply["id"])
            if self.transport == "plain":
                _note(heard, reply)
            return True

    async def _socket(self, http: aiohttp.ClientSession, url: str, body: dict[str, Any]) -> bool:
        async with http.ws_connect(f"{url}/ws/v1/generate") as socket:
            await socket.send_json({"type": "generate"} | body)
            async for message in socket:
                frame: Any = json.loads(message.data) if message.type == aiohttp.WSMsgType.TEXT else {"type": None}
                if frame["type"] == "error":
                    return self._is_final(frame["error"])
                if frame["type"] == "accepted":
                    heard = self._listen(frame["id"])
                elif frame["type"] == "delta":
                    heard.texts[frame["index"]] += frame["text"]
                elif frame["type"] == "done":
                    heard.endings.append(frame["usage"]["completion_tokens"])
                    return True
        return False

    async def _abort(self, http: aiohttp.ClientSession, url: str) -> None:
        with suppress(*LOST):
            async with http.post(f"{url}/v1/abort_requests", json={"req_ids": [self.label]}) as response:
                reply = await response.json()
            if "error" in reply:
                self._is_final(reply["error"])
            else:
                self.abort_counts = {a["request_id"]: a["output_token_count"] for a in reply["result"]["aborted"]}

    def _listen(self, public_id: str) -> Heard:
        self.heard.append(Heard(public_id))
        return self.heard[-1]

    def _is_final(self, error: dict[str, Any]) -> bool:
        if error["code"] in ("database_unavailable", "model_unavailable", "shutting_down"):
            return False
        self.surprises.append(error["message"])
        return True


def _note(heard: Heard, event: dict[str, Any]) -> None:
    for choice in event.get("choices", ()):
        heard.texts[choice["index"]] += choice["text"]
    if event.get("usage"):
        heard.endings.append(event["usage"]["completion_tokens"])
