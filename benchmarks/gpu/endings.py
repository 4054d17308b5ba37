"""Ends running streams by disconnects and by an abort, and compares what their clients got with the records."""

import asyncio
import time
from dataclasses import dataclass, field

import aiohttp

from benchmarks.calls import ask, events, eventually, session
from benchmarks.speed.served import Server
from benchmarks.speed.workloads import Prompts

PATIENCE = 30  # seconds


@dataclass
class Client:
    id: str = ""
    text: str = ""
    tokens: int | None = None
    has_output: asyncio.Event = field(default_factory=asyncio.Event)

    async def stream(self, http: aiohttp.ClientSession, url: str, prompt: str) -> None:
        body = {"prompt": prompt, "max_tokens": 30_000, "ignore_eos": True, "stream": True}
        async with http.post(f"{url}/v1/completions", json=body, raise_for_status=True) as response:
            async for event in events(response):
                self.id, self.tokens = event["id"], (event.get("usage") or {}).get("completion_tokens")
                self.text += event["choices"][0]["text"]
                self.has_output.set()


async def end_streams(server: Server, prompts: Prompts, count: int) -> float:
    """Half of the clients leave, and the others are aborted. Returns the seconds until those have all been told.

    It needs an operator's key, and raises an error if a record is wrong or the engine keeps any of the work.
    """
    clients = [Client() for _ in range(count)]
    leaving, staying = clients[: count // 2], clients[count // 2 :]
    async with session(server.key) as http:
        async with asyncio.TaskGroup() as group:
            tasks = [group.create_task(client.stream(http, server.url, prompts.text(32))) for client in clients]
            for client in clients:
                await client.has_output.wait()
            for task in tasks[: len(leaving)]:
                task.cancel()
            started = time.perf_counter()
            await ask(http, f"{server.url}/v1/abort_requests", {"req_ids": [client.id for client in staying]})
        seconds = time.perf_counter() - started

        async def is_idle() -> bool:
            [engine] = (await ask(http, f"{server.url}/api/engines/"))["results"]
            return engine["sequences"] == engine["kv_tokens_used"] == 0

        if not await eventually(is_idle, PATIENCE):
            raise RuntimeError("The engine still holds requests that have ended.")
        for client in clients:
            record = await ask(http, f"{server.url}/api/requests/{client.id}/")
            reason, text = record["abort_reason"], record["choices"][0]["text"]
            if client in leaving:
                is_right = reason == "disconnect" and text.startswith(client.text)
            else:
                is_right = (reason, text, record["completion_tokens"]) == ("requested", client.text, client.tokens)
            if not is_right:
                raise RuntimeError(f"A client got {client}, but its record is {record}.")
    return seconds
