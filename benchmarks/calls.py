"""The client's side of a benchmark."""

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
    """A GET, or with a body a POST, that must succeed."""
    async with http.request("GET" if body is None else "POST", url, json=body, raise_for_status=True) as response:
        return await response.json()


async def events(response: aiohttp.ClientResponse) -> AsyncIterator[dict[str, Any]]:
    async for line in response.content:
        if line.startswith(b"data: {") and line.endswith(b"\n"):
            yield json.loads(line[6:])


async def in_lanes(lanes: int, count: int, work: Callable[[int], Awaitable[Any]]) -> list[Any]:
    """`work` for each number below `count`, so many at a time. The results are in the numbers' order."""
    numbers, results = iter(range(count)), [None] * count

    async def lane() -> None:
        for number in numbers:
            results[number] = await work(number)

    await asyncio.gather(*(lane() for _ in range(lanes)))
    return results


async def eventually(condition: Callable[[], Awaitable[Any]], seconds: float) -> bool:
    try:
        async with asyncio.timeout(seconds):
            while not await condition():  # noqa: ASYNC110
                await asyncio.sleep(0.1)
    except TimeoutError:
        return False
    return True
