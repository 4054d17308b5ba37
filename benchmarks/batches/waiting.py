"""What batches that wait for money cost another user's call."""

import asyncio
import time
from statistics import mean, median

import aiohttp
import psutil

from benchmarks.batches import client
from benchmarks.calls import ask, eventually, session

USERS, BATCHES_EACH, LINES = 20, 10, 30
LINE = {"prompt": "Once upon a time", "max_tokens": 40}
PRICE, BUDGET = "1000000", "70"  # Every token costs 1, so each user can pay for one line, and part of another.
CALLS = 300


async def measure(url: str, key: str, model: str, processes: list[psutil.Process]) -> None:
    """It times calls before the batches start, while they wait, and once they have been cancelled."""
    async with session(key) as http:
        await ask(http, f"{url}/api/prices/", {"model": model, "input": PRICE, "output": PRICE})
        await _time_calls(http, url, processes, CALLS // 6)
        before = await _time_calls(http, url, processes)
        batches = [each for number in range(USERS) for each in await _start_batches(http, url, f"user-{number}")]

        async def all_have(field: str) -> bool:
            return all(batch[field] for batch in (await ask(http, f"{url}/v1/batches?limit={len(batches)}"))["data"])

        if not await eventually(lambda: all_have("waiting"), 120):
            raise RuntimeError("Not every batch came to wait")
        await eventually(lambda: _is_quiet(processes), 120)
        waiting = await _time_calls(http, url, processes)
        await ask(http, f"{url}/v1/abort_requests", {"stop_all": True})
        await eventually(lambda: all_have("cancelled_at"), 120)
        await eventually(lambda: _is_quiet(processes), 120)
        after = await _time_calls(http, url, processes)
    print("| batches | median | mean | CPU for a call, all processes |\n" + "| --- " * 4 + "|")
    for name, figures in ("none yet", before), (f"{len(batches)} waiting", waiting), ("all cancelled", after):
        print(f"| {name} | {' | '.join(f'{1000 * each:.1f} ms' for each in figures)} |")
    print(f"They add {waiting[0] / mean([before[0], after[0]]) - 1:.1%} to the median.")


async def _start_batches(http: aiohttp.ClientSession, url: str, user: str) -> list[str]:
    async with session((await ask(http, f"{url}/api/keys/", {"user": user, "budget_per_month": BUDGET}))["key"]) as own:
        return [await client.start(own, url, [LINE] * LINES) for _ in range(BATCHES_EACH)]


async def _time_calls(
    http: aiohttp.ClientSession, url: str, processes: list[psutil.Process], count: int = CALLS
) -> tuple[float, float, float]:
    times, busy = [], _cpu_seconds(processes)
    for _ in range(count):
        started = time.perf_counter()
        await ask(http, f"{url}/v1/completions", {"prompt": "Hi", "max_tokens": 1})
        times.append(time.perf_counter() - started)
    return median(times), mean(times), (_cpu_seconds(processes) - busy) / count


async def _is_quiet(processes: list[psutil.Process]) -> bool:
    busy = _cpu_seconds(processes)
    await asyncio.sleep(1)
    return _cpu_seconds(processes) - busy < 0.1


def _cpu_seconds(processes: list[psutil.Process]) -> float:
    return sum(sum(process.cpu_times()[:2]) for process in processes)
