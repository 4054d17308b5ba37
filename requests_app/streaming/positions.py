"""Tells a web process's clients where their requests stand in the queue. One read of the database serves them all."""

import asyncio
import time
from collections.abc import Callable
from contextlib import suppress

from django.db import DatabaseError

from requests_app.core import threads
from requests_app.lifecycle import queue

REFRESH_SECONDS = 0.5
SECONDS_PER_WAITER = 0.001  # Each waiter may cost a frame, so thousands of them are refreshed less often.
REST = 3  # After a read, none starts for this many times as long as it took.


class Waiter:
    """One client's view of a request's position. It is None while the request is not queued."""

    def __init__(self, request: int, position: int | None, on_change: Callable[[], None]) -> None:
        self.request, self.position = request, position
        self.has_output = False  # since the last read began
        self._on_change = on_change

    def saw_output(self) -> None:
        """Output shows that the request has left the queue, so the next read can pass over it."""
        self.position, self.has_output = None, True

    def move(self, position: int | None) -> None:
        if position != self.position and not self.has_output:
            self.position = position
            self._on_change()


class QueuePositions:
    """Requests are given by primary key."""

    def __init__(self) -> None:
        self.waiters: set[Waiter] = set()
        self._asked: list[tuple[int, asyncio.Future[int | None]]] = []
        self._wake = asyncio.Event()

    async def read(self, request: int) -> int | None:
        """The position now. Callers get their answers in the order in which they asked."""
        answer: asyncio.Future[int | None] = asyncio.get_running_loop().create_future()
        self._asked.append((request, answer))
        self._wake.set()
        return await answer

    async def run(self) -> None:
        next_refresh = 0.0
        while True:
            with suppress(TimeoutError):
                async with asyncio.timeout(next_refresh - time.monotonic()):
                    await self._wake.wait()
            self._wake.clear()
            started, due = time.monotonic(), []
            if started >= next_refresh:
                next_refresh = started + max(REFRESH_SECONDS, SECONDS_PER_WAITER * len(self.waiters))
                due = [waiter for waiter in self.waiters if not waiter.has_output]
                for waiter in self.waiters:
                    waiter.has_output = False
            await asyncio.sleep(REST * await self._answer(due))

    async def _answer(self, due: list[Waiter]) -> float:
        """Returns how many seconds the read took, without its wait for a thread."""
        asked, self._asked = self._asked, []
        found: dict[int, int] = {}
        seconds = 0.0
        if requests := {request for request, _ in asked} | {waiter.request for waiter in due}:
            with suppress(DatabaseError):  # the heartbeat reports an outage
                found, seconds = await threads.streaming.run(_timed_read, list(requests))
                for waiter in due:
                    waiter.move(found.get(waiter.request))
        for request, answer in asked:
            if not answer.done():  # its client may have left
                answer.set_result(found.get(request))
        return min(seconds, REFRESH_SECONDS)


def _timed_read(requests: list[int]) -> tuple[dict[int, int], float]:
    started = time.monotonic()
    return queue.positions(requests), time.monotonic() - started
