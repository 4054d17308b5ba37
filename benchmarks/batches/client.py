"""Starts batches and reads their results, for the benchmarks and the chaos run."""

import asyncio
import json
from collections.abc import Iterable
from io import BytesIO
from typing import IO, Any

import aiohttp

from benchmarks.calls import ask

ENDINGS = ("completed", "failed", "cancelled", "expired")


def write_lines(file: IO[bytes], bodies: Iterable[dict[str, Any]]) -> IO[bytes]:
    """Each line's `custom_id` is its number, from 0."""
    for number, body in enumerate(bodies):
        line = {"custom_id": str(number), "method": "POST", "url": "/v1/completions", "body": body}
        file.write(f"{json.dumps(line)}\n".encode())
    file.seek(0)
    return file


async def start(http: aiohttp.ClientSession, url: str, lines: IO[bytes] | list[dict[str, Any]]) -> str:
    form = aiohttp.FormData({"purpose": "batch"})
    form.add_field("file", write_lines(BytesIO(), lines) if isinstance(lines, list) else lines, filename="lines.jsonl")
    async with http.post(f"{url}/v1/files", data=form, raise_for_status=True) as reply:
        body = {"input_file_id": (await reply.json())["id"], "endpoint": "/v1/completions"}
    return (await ask(http, f"{url}/v1/batches", body))["id"]


async def ended(http: aiohttp.ClientSession, url: str, batch_id: str, interval: float = 0.25) -> dict[str, Any]:
    while (batch := await ask(http, f"{url}/v1/batches/{batch_id}"))["status"] not in ENDINGS:  # noqa: ASYNC110
        await asyncio.sleep(interval)
    return batch


async def results(http: aiohttp.ClientSession, url: str, batch: dict[str, Any]) -> list[dict[str, Any]]:
    """The lines of both of its files."""
    lines: list[dict[str, Any]] = []
    for file in filter(None, [batch["output_file_id"], batch["error_file_id"]]):
        async with http.get(f"{url}/v1/files/{file}/content", raise_for_status=True) as reply:
            lines += map(json.loads, (await reply.read()).splitlines())
    return lines
