"""Single aborts, memory and idle web processes, with real models. A reply that is not what it should be raises."""

import asyncio
import random
import statistics
import time
from dataclasses import dataclass, field, replace
from typing import Any

import aiohttp

from benchmarks.calls import ask, events, eventually, run_concurrently
from benchmarks.capacity.gauges import Figures, Gauges

ENDLESS = {"max_tokens": -1, "ignore_eos": True}
CROWD = 16
STEADY_SECONDS = 11  # a process does all of its housekeeping only once it has run for the expiry time


@dataclass
class Bench:
    http: aiohttp.ClientSession
    url: str
    gauges: Gauges
    other_urls: list[str] = field(default_factory=list)  # of web processes that the gauges do not read

    async def aborts_in_a_crowd(self, count: int) -> Figures:
        """Beside 16 clients that each send 128 tokens and take 128, abort streams that have had a first token."""

        async def crowd_call(number: int) -> None:
            await _last_event(await self._open({"prompt": _prompt(128), "max_tokens": 128, "ignore_eos": True}))

        async def probe(number: int) -> float:
            async with await self._open({"prompt": _prompt(1)} | ENDLESS) as response:
                await anext(events(response))
                await asyncio.sleep(random.uniform(0, 0.1))  # Otherwise it always aborts at the start of a step.
                return await self._abort_one(response)

        crowd = asyncio.create_task(run_concurrently(CROWD, 10**6, crowd_call))
        seconds = await run_concurrently(1, count, probe)
        crowd.cancel()
        await self._abort({"stop_all": True})
        return _latencies(seconds)

    async def aborts_while_stalled(self, count: int) -> Figures:
        """Abort running streams while the model loop is hung. The engine is of no use afterwards."""

        async def running(number: int) -> aiohttp.ClientResponse:
            response = await self._open({"prompt": _prompt(1)} | ENDLESS)
            await anext(events(response))
            return response

        responses = await run_concurrently(count, count, running)
        await ask(self.http, f"{self.url}/api/requests/", {"prompt": [777]})
        _require(await eventually(self._is_stalled, 60), "the engine did not stall")
        return _latencies(await run_concurrently(1, count, lambda n: self._abort_one(responses[n])))

    async def many_requests(self, count: int) -> Figures:
        """One-token calls over both kinds of reply, in ten equal parts."""

        async def call(number: int) -> None:
            await _last_event(await self._open({"prompt": _prompt(32), "max_tokens": 1}, stream=number % 2 == 0))

        before, stored = self.gauges.cpu_seconds(), self.gauges.records.stored_bytes()
        seconds, megabytes = [], []
        for _ in range(10):
            started = time.perf_counter()
            await run_concurrently(CROWD, count // 10, call)
            seconds.append(round(time.perf_counter() - started, 1))
            megabytes.append(self.gauges.megabytes())
        memory = {f"{name}_mb": [each[name] for each in megabytes] for name in megabytes[0]}
        cost: Figures = {
            "cpu_ms_each": self._cost(before, count / 1e3),
            "bytes_each": (self.gauges.records.stored_bytes() - stored) // count,
        }
        return {"requests": count, "seconds": seconds} | memory | cost

    async def bystander(self, streams: int, length: int, seconds: float) -> Figures:
        """The web process's share of a core while nothing runs, and while the other ones serve all the streams."""
        others, finished = [replace(self, url=url) for url in self.other_urls], 0

        async def call(number: int) -> None:
            nonlocal finished
            body = {"prompt": _prompt(1), "max_tokens": length, "ignore_eos": True}
            await _last_event(await others[number % len(others)]._open(body))
            finished += 1

        async def percent_of_a_core() -> float:
            before, started = self.gauges.cpu_seconds()["web"], time.perf_counter()
            await asyncio.sleep(seconds)
            return 100 * (self.gauges.cpu_seconds()["web"] - before) / (time.perf_counter() - started)

        await asyncio.sleep(STEADY_SECONDS)
        idle = await percent_of_a_core()
        load = asyncio.create_task(run_concurrently(streams, 10**6, call))

        async def has_warmed_up() -> bool:
            return finished >= streams or load.done()

        _require(await eventually(has_warmed_up, 120), "the other web processes finished too few streams")
        before = await self._tokens_made()
        beside = await percent_of_a_core()
        rate = (await self._tokens_made() - before) / seconds
        if load.done():
            load.result()
        load.cancel()
        return {"streams": streams, "per_second": rate, "idle_percent": idle, "beside_percent": beside}

    async def _tokens_made(self) -> int:
        return (await ask(self.http, f"{self.other_urls[0]}/api/usage/"))["results"][0]["completion_tokens"]

    async def _open(self, body: dict[str, Any], stream: bool = True) -> aiohttp.ClientResponse:
        body = body | {"stream": stream, "temperature": 0}
        return await self.http.post(f"{self.url}/v1/completions", json=body, raise_for_status=True)

    async def _abort(self, selector: dict[str, Any]) -> tuple[int, float]:
        started = time.perf_counter()
        reply = await ask(self.http, f"{self.url}/v1/abort_requests", selector)
        return len(reply["result"]["aborted"]), time.perf_counter() - started

    async def _abort_one(self, response: aiohttp.ClientResponse) -> float:
        aborted, seconds = await self._abort({"req_ids": [response.headers["X-Request-Id"]]})
        _require(aborted == 1, "a stream was not live")
        await _last_event(response)
        return seconds

    async def _is_stalled(self) -> bool:
        before = await ask(self.http, f"{self.url}/api/requests/?status=running")
        await asyncio.sleep(5)
        return before == await ask(self.http, f"{self.url}/api/requests/?status=running")

    def _cost(self, before: dict[str, float], units: float) -> dict[str, float]:
        return {name: round((now - before[name]) / units, 1) for name, now in self.gauges.cpu_seconds().items()}


def _latencies(seconds: list[float]) -> Figures:
    cuts = statistics.quantiles([1000 * each for each in seconds], n=100, method="inclusive")
    return {"aborts": len(seconds), "p50_ms": cuts[49], "p99_ms": cuts[98], "max_ms": 1000 * max(seconds)}


def _prompt(tokens: int) -> list[int]:
    return [random.randrange(1000, 9000) for _ in range(tokens)]


async def _last_event(response: aiohttp.ClientResponse) -> dict[str, Any]:
    last: dict[str, Any] = {}
    async with response:
        async for last in events(response):
            _require("error" not in last, str(last))
    return last


def _require(condition: bool, otherwise: str) -> None:
    if not condition:
        raise RuntimeError(otherwise)
