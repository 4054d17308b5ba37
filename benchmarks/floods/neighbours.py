"""The other users of a flooded server: one streams, one makes short calls, and an operator uses the console."""

import asyncio
import time
from collections.abc import Awaitable, Callable
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import pairwise

import aiohttp
import psutil

from benchmarks.calls import ask, events
from benchmarks.speed.workloads import Prompts

CALL_TOKENS = 8
CONSOLE_PAGE = "/admin/requests_app/request/"


@dataclass
class Observations:
    token_times: list[float] = field(default_factory=list)
    call_seconds: list[float] = field(default_factory=list)
    console_seconds: list[float] = field(default_factory=list)
    web_bytes: int = 0  # the peak, with its child processes

    @property
    def longest_gap(self) -> float:
        return max(after - before for before, after in pairwise(self.token_times))


@dataclass
class Neighbours:
    url: str
    streamer: aiohttp.ClientSession
    caller: aiohttp.ClientSession
    operator: aiohttp.ClientSession  # it has an admin session
    prompts: Prompts

    async def observe(self, web: psutil.Process, during: Callable[[], Awaitable[None]]) -> Observations:
        """Starts `during` once the stream has its first token. Raises if a neighbour gets an error."""
        seen, is_over = Observations(), asyncio.Event()

        async def repeat(action: Callable[[], Awaitable[float]], results: list[float], pause: float) -> None:
            while not is_over.is_set():
                results.append(await action())
                await asyncio.sleep(pause)

        async def watch_memory() -> None:
            while not is_over.is_set():
                with suppress(psutil.NoSuchProcess):
                    family = [web, *web.children(recursive=True)]
                    seen.web_bytes = max(seen.web_bytes, sum(each.memory_info().rss for each in family))
                await asyncio.sleep(0.1)

        has_started = asyncio.Event()
        async with asyncio.TaskGroup() as group:
            group.create_task(self._stream(seen.token_times, has_started, is_over))
            await has_started.wait()
            group.create_task(repeat(self.call, seen.call_seconds, pause=0.3))
            group.create_task(repeat(self.open_console, seen.console_seconds, pause=2))
            group.create_task(watch_memory())
            await during()
            is_over.set()
        return seen

    async def call(self) -> float:
        """The seconds that a short call takes."""
        body = {"prompt": self.prompts.text(8), "max_tokens": CALL_TOKENS, "ignore_eos": True}
        started = time.perf_counter()
        reply = await ask(self.caller, f"{self.url}/v1/completions", body)
        if reply["usage"]["completion_tokens"] != CALL_TOKENS:
            raise RuntimeError(f"A neighbour's call got {reply}")
        return time.perf_counter() - started

    async def open_console(self) -> float:
        started = time.perf_counter()
        async with self.operator.get(self.url + CONSOLE_PAGE, allow_redirects=False) as response:
            if response.status != 200:
                raise RuntimeError(f"The console answered {response.status}")
            await response.read()
        return time.perf_counter() - started

    async def sign_in(self, password: str) -> None:
        async with self.operator.get(f"{self.url}/admin/login/") as response:
            token = response.cookies["reins_csrftoken"].value
        form = {"username": "admin", "password": password, "csrfmiddlewaretoken": token}
        (await self.operator.post(f"{self.url}/admin/login/", data=form, allow_redirects=False)).release()

    async def _stream(self, times: list[float], has_started: asyncio.Event, is_over: asyncio.Event) -> None:
        """The bias makes every token a word. A token with no text sends no event, and would look like a gap."""
        [word] = (await ask(self.streamer, f"{self.url}/tokenize", {"prompt": " word"}))["tokens"][-1:]
        body = {"prompt": "Hello", "max_tokens": -1, "logit_bias": {word: 100}, "stream": True}
        async with self.streamer.post(f"{self.url}/v1/completions", json=body, raise_for_status=True) as response:
            async for _ in events(response):
                times.append(time.perf_counter())
                has_started.set()
                if is_over.is_set():
                    return
        raise RuntimeError("A neighbour's stream ended early")
