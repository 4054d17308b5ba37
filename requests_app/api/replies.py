"""Sends a reply of any size. A small one goes whole, and a large one is built as its client reads it."""

import asyncio
from collections.abc import AsyncIterator, Callable, Iterable, Iterator
from itertools import islice
from typing import Any

from django.http import HttpResponse, HttpResponseBase, StreamingHttpResponse

from requests_app.core import json_text, threads
from requests_app.core.reply_memory import Meter, Reservation, TooLargeError
from requests_app.core.sharing import owner
from requests_app.models.fields import compact_json

SMALL_BYTES = 2**18
BLOCK_BYTES = 2**17  # of a large reply, built in one job on a thread
SOCKET_BYTES = 2**20  # what the server may hold for a client that does not read
COPIES = 2  # of the largest thing that a reply has read: the thing itself, and what is made from it

# Yields a reply's text in parts, and counts what it reads on the meter. It may be called twice, so it only reads.
Builder = Callable[[Meter], Iterable[str]]
ByteBuilder = Callable[[Meter], Iterable[bytes]]


def json_reply(user: int, build: Builder, status: int = 200, headers: dict[str, str] | None = None) -> HttpResponseBase:
    """Call it on a pool's thread. It does little work there, whatever the reply's size."""
    if (text := if_small(build)) is not None:
        return HttpResponse(text, "application/json", status, headers=headers)
    return StreamingHttpResponse(stream(user, build), "application/json", status, headers=headers)


def reply_with_builder(
    user: int, fields: dict[str, Any], name: str, status: int, headers: dict[str, str]
) -> StreamingHttpResponse:
    """A JSON object whose field `name` is known to be large, and is given as a Builder."""

    def build(meter: Meter) -> Iterator[str]:
        yield opening({key: value for key, value in fields.items() if key != name}, name)
        yield from fields[name](meter)
        yield "}"

    return StreamingHttpResponse(stream(user, build), "application/json", status, headers=headers)


def if_small(build: Builder) -> str | None:
    """The whole text, or None as soon as it is seen to be large."""
    built, parts = Meter(SMALL_BYTES), []
    try:
        for part in build(Meter(SMALL_BYTES)):
            built.count(len(part))
            parts.append(part)
    except TooLargeError:
        return None
    return "".join(parts)


async def stream(user: int, build: Builder | ByteBuilder) -> AsyncIterator[bytes]:
    """A user's large replies are built one block at a time, and only while what they hold is within the limit."""
    owner.set(user)
    reservation, meter = Reservation(user), Meter()
    if task := asyncio.current_task():  # Django does not close the iterator of a reply whose client has left.
        task.add_done_callback(lambda _: reservation.resize(0))
    blocks = _blocks(build, meter)
    yield b""  # This sends the headers, however long the first permit takes to come.
    while True:
        async with reservation.permit():
            block = await threads.reports.run(next, blocks, b"")
            reservation.resize(SOCKET_BYTES + len(block) + COPIES * meter.largest if block else 0)
        if not block:
            return
        yield block


def _blocks(build: Builder | ByteBuilder, meter: Meter) -> Iterator[bytes]:
    block = bytearray()
    for part in build(meter):
        for start in range(0, len(part), BLOCK_BYTES):
            some = part[start : start + BLOCK_BYTES]
            block += some.encode() if isinstance(some, str) else some
            if len(block) >= BLOCK_BYTES:
                yield bytes(block)
                block.clear()
    yield bytes(block)


def json_list(groups: Iterable[list[Any]], meter: Meter) -> Iterator[str]:
    """One JSON list with the items of all the groups, which are encoded one at a time."""

    def encode(group: list[Any]) -> list[str]:
        meter.count(len(text := json_text.dumps(group)))
        return [text[1:-1]]

    return joined(map(encode, filter(None, groups)))


def joined(items: Iterable[Iterable[str]]) -> Iterator[str]:
    """One JSON list, from the parts of each item's text."""
    yield "["
    for number, parts in enumerate(items):
        yield "," if number else ""
        yield from parts
    yield "]"


def in_groups(items: Iterable[Any], size: int = 500) -> Iterator[list[Any]]:
    remaining = iter(items)
    return iter(lambda: list(islice(remaining, size)), [])


def opening(fields: dict[str, Any], name: str) -> str:
    """A JSON object with these fields, left open where the value of one more is to follow."""
    return compact_json(fields | {name: 0}).removesuffix("0}")
