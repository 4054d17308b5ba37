"""HTTP client functions that the benchmarks share."""

import asyncio
import json
from collections.abc import AsyncIterator, Awaitable, Callable
from typing import Any

import aiohttp


def session(key: str, reuse: bool = True) -> aiohttp.ClientSession:
    return aiohttp.ClientSession(
        headers={"Authorization": f"Bearer {key}"},
        connector=aiohttp.TCPConnector(limit=0, force_close=not reuse),
        timeout=aiohttp.ClientTimeout(),
    )


async def ask(http: aiohttp.ClientSession, url: str, body: Any = None) -> Any:
    """Sends a GET, or a POST if there is a body, and returns the JSON reply. An error status raises."""
    async with http.request("GET" if body is None else "POST", url, json=body, raise_for_status=True) as response:
        return await response.json()


async def events(response: aiohttp.ClientResponse) -> AsyncIterator[dict[str, Any]]:
    async for line in response.content:
        if line.startswith(b"data: {") and line.endswith(b"\n"):
            yield json.loads(line[6:])


async def run_concurrently(concurrency: int, count: int, work: Callable[[int], Awaitable[Any]]) -> list[Any]:
    """Awaits `work` for each number below `count`, `concurrency` at a time, and returns the results in order."""
    numbers, results = iter(range(count)), [None] * count

    async def worker() -> None:
        for number in numbers:
            results[number] = await work(number)

    await asyncio.gather(*(worker() for _ in range(concurrency)))
    return results


async def eventually(condition: Callable[[], Awaitable[Any]], seconds: float) -> bool:
    try:
        async with asyncio.timeout(seconds):
            while not await condition():  # noqa: ASYNC110
                await asyncio.sleep(0.1)
    except TimeoutError:
        return False
    return True
