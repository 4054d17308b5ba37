"""Any server that speaks OpenAI's API, over streamed /v1/completions calls."""

import asyncio
import time
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

import aiohttp

from benchmarks.calls import ask, events, run_concurrently, session
from benchmarks.speed.workloads import Prompts, Workload

LONG_PROMPT = 4000
AGENT_TURNS = 2000, 50  # the tokens of a task, and then of a tool's result


@dataclass(frozen=True)
class Server:
    url: str
    key: str = "none"

    async def measure(self, workload: Workload, texts: list[str]) -> float:
        async with session(self.key, reuse=False) as http:
            model = await self._model(http)

            async def call(number: int) -> dict[str, int]:
                name = workload.adapter_of(number) or model
                body = {"model": name, "prompt": texts[number], "max_tokens": workload.output_tokens}
                body |= {} if workload.logprobs is None else {"logprobs": workload.logprobs}
                usage = await self._stream(http, body | workload.sampling, [])
                if usage.get("completion_tokens") != workload.output_tokens:
                    raise RuntimeError(f"{self.url} was asked for {workload.output_tokens} tokens, and reports {usage}")
                return usage

            started = time.perf_counter()
            usages = await run_concurrently(workload.clients, len(texts), call)
            seconds = time.perf_counter() - started
        prompts, outputs = (sum(usage[name] for usage in usages) for name in ("prompt_tokens", "completion_tokens"))
        return workload.rate(prompts, outputs, seconds)

    async def longest_stall(self, prompts: Prompts, streams: int = 4) -> float:
        """The longest wait between two events of a running stream, in seconds, while a long prompt is computed."""
        async with session(self.key) as http, asyncio.TaskGroup() as group:
            body = {"model": await self._model(http), "temperature": 0}
            times: list[list[float]] = [[] for _ in range(streams)]
            endless = body | {"prompt": prompts.text(32), "max_tokens": LONG_PROMPT}
            running = [group.create_task(self._stream(http, endless, each)) for each in times]
            while not all(times):  # noqa: ASYNC110
                await asyncio.sleep(0.1)
            await self._stream(http, body | {"prompt": prompts.text(LONG_PROMPT), "max_tokens": 1}, [])
            for task in running:
                task.cancel()
            return max(after - before for each in times for before, after in pairwise([*each, time.perf_counter()]))

    async def second_turn(self, prompts: Prompts) -> tuple[int, int]:
        """How many of its prompt's tokens an agent's second turn computes, and how many there are."""
        async with session(self.key) as http:
            messages: list[dict[str, str]] = []
            for tokens in AGENT_TURNS:
                messages.append({"role": "user", "content": prompts.text(tokens)})
                body = {"model": await self._model(http), "messages": messages, "max_tokens": 32, "temperature": 0}
                reply = await ask(http, f"{self.url}/v1/chat/completions", body)
                messages.append({"role": "assistant", "content": reply["choices"][0]["message"]["content"] or ""})
        total = reply["usage"]["prompt_tokens"]
        return total - reply["usage"]["prompt_tokens_details"]["cached_tokens"], total

    async def _model(self, http: aiohttp.ClientSession) -> str:
        return next(each["id"] for each in (await ask(http, f"{self.url}/v1/models"))["data"] if not each.get("parent"))

    async def _stream(self, http: aiohttp.ClientSession, body: dict[str, Any], times: list[float]) -> dict[str, int]:
        body = body | {"stream": True, "stream_options": {"include_usage": True}, "ignore_eos": True}
        usage: dict[str, int] = {}
        async with http.post(f"{self.url}/v1/completions", json=body, raise_for_status=True) as response:
            async for event in events(response):
                times.append(time.perf_counter())
                usage = event.get("usage") or usage
        return usage
