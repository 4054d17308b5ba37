"""What the record's path costs, for streamed chats on the stand-in device. Each workload returns its figures."""

import asyncio
import random
import statistics
import time
from collections.abc import Callable
from typing import Any

from benchmarks.calls import ask, eventually, run_concurrently, session
from benchmarks.capacity.chats import Client, chat
from benchmarks.capacity.gauges import Figures
from benchmarks.capacity.serving import STREAMS, Server

CROWD = 64
SHORT_REPLY = 16  # tokens
ORDINARY_SAMPLING = {"temperature": 0.7, "top_k": 20, "repetition_penalty": 1.05, "logprobs": True}


async def chats(server: Server, scale: float) -> Figures:
    """The CPU time and the statements of a short chat, among 64 at once."""
    count = round(1280 * scale)
    used = await _run(server, CROWD, count, lambda: chat(SHORT_REPLY))
    cpu = {name: 1e3 * seconds / count for name, seconds in used["cpu"].items()}
    return {"per_second": count / used["seconds"], "cpu_ms": cpu, "statements": used["statements"] / count}


async def tokens(server: Server, scale: float) -> Figures:
    """The CPU time of a token, with 256 streams. It includes its share of admitting and settling the chat."""
    length = round(600 * scale)
    used, count = await _run(server, STREAMS, STREAMS, lambda: chat(length)), STREAMS * length
    cpu = {name: 1e6 * seconds / count for name, seconds in used["cpu"].items()}
    return {"per_second": count / used["seconds"], "cpu_us": cpu}


async def steps(server: Server, scale: float) -> Figures:
    """The model loop's CPU time for a step that decodes 256 sequences."""
    figures = {}
    for name, options in (("greedy_ms", {"temperature": 0}), ("sampled_ms", ORDINARY_SAMPLING)):
        clients = await _open_streams(server, STREAMS, options)
        await _count_steps(server, 10)
        figures[name] = await _count_steps(server, round(200 * scale))
        await _abort_all(server, clients)
        await _until_settled(server)
    return figures | {"ratio": figures["sampled_ms"] / figures["greedy_ms"]}


async def first_token(server: Server, scale: float) -> Figures:
    """The time from sending a chat to an idle server until its first token arrives."""
    client, times = await Client.connect(server.url, server.key), []
    for _ in range(round(40 * scale)):
        await asyncio.sleep(random.uniform(0.05, 0.1))
        body, started = chat(SHORT_REPLY), time.perf_counter()
        await client.complete(body)
        times.append(1e3 * (client.token_times[0] - started))
    client.close()
    return {"p50_ms": statistics.median(times), "p90_ms": statistics.quantiles(times, n=10)[-1]}


async def abort_all(server: Server, scale: float) -> Figures:
    """One call aborts 10,000 streams, nearly all of which are queued."""
    count, started = round(10_000 * scale), time.perf_counter()
    clients = await _open_streams(server, count, {})
    opening = time.perf_counter() - started
    await asyncio.sleep(2)
    held = {"web_mb": server.gauges.megabytes()["web"], "connections": server.gauges.web_connections()}
    returned, told = await _abort_all(server, clients)
    return {"streams": count, "open_s": opening, **held, "returned_s": returned, "all_told_s": told}


async def warm_up(server: Server) -> None:
    await _run(server, CROWD, 2 * CROWD, lambda: chat(SHORT_REPLY))


async def _run(server: Server, at_once: int, count: int, make_body: Callable[[], dict[str, Any]]) -> Figures:
    """Makes the calls, and returns what was used until all of them were settled."""
    gauges, bodies = server.gauges, [make_body() for _ in range(count)]
    clients = await run_concurrently(32, at_once, lambda _: Client.connect(server.url, server.key))

    async def call_until_done(client: Client) -> None:
        while bodies:
            await client.complete(bodies.pop())

    cpu, statements, started = gauges.cpu_seconds(), gauges.counters().statements, time.perf_counter()
    await asyncio.gather(*map(call_until_done, clients))
    seconds = time.perf_counter() - started
    await _until_settled(server)
    cpu = {name: now - cpu[name] for name, now in gauges.cpu_seconds().items()}
    for client in clients:
        client.close()
    return {"seconds": seconds, "cpu": cpu, "statements": gauges.counters().statements - statements}


async def _open_streams(server: Server, count: int, options: dict[str, Any]) -> list[Client]:
    """Opens streams that go on until they are aborted."""

    async def open_stream(number: int) -> Client:
        client = await Client.connect(server.url, server.key)
        client.send(chat(-1, **options))
        await client.started.wait()
        return client

    return await run_concurrently(CROWD, count, open_stream)


async def _abort_all(server: Server, clients: list[Client]) -> tuple[float, float]:
    """Returns the seconds until the call returned, and until the last stream ended."""
    async with session(server.operator_key) as http:
        started = time.perf_counter()
        await ask(http, f"{server.url}/v1/abort_requests", {"stop_all": True})
        returned = time.perf_counter() - started
    for client in clients:
        await client.ending(rb'"finish_reason": ?"abort"')
    for client in clients:
        client.close()
    return returned, max(client.heard_at for client in clients) - started


async def _count_steps(server: Server, count: int) -> float:
    """Waits for this many full steps, and returns their mean host time in milliseconds."""
    before = server.gauges.counters()

    async def have_run() -> bool:
        return server.gauges.counters().full_steps - before.full_steps >= count

    if not await eventually(have_run, 120):
        raise RuntimeError(f"the engine took fewer than {count} steps of {STREAMS} sequences")
    after = server.gauges.counters()
    return (after.host_nanoseconds - before.host_nanoseconds) / (after.full_steps - before.full_steps) / 1e6


async def _until_settled(server: Server) -> None:
    async def is_settled() -> bool:
        return not server.gauges.has_unsettled_requests()

    if not await eventually(is_settled, 300):
        raise RuntimeError("some requests were never settled")
