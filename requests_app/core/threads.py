"""Thread pools that run blocking work for async code, so that a waiting client holds no database connection."""

import asyncio
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar

from requests_app.core import database

T = TypeVar("T")


class Threads:
    def __init__(self, name: str, size: int) -> None:
        self._executor = ThreadPoolExecutor(size, thread_name_prefix=name)

    async def run(self, call: Callable[..., T], *args: Any) -> T:
        database.circuit_breaker.require()
        return await self.run_unchecked(call, *args)

    async def run_unchecked(self, call: Callable[..., T], *args: Any) -> T:
        """Like `run`, but it does not refuse the work while the database has stopped answering."""
        return await asyncio.get_running_loop().run_in_executor(self._executor, _connected, call, *args)


def _connected(call: Callable[..., T], *args: Any) -> T:
    database.refresh()
    return call(*args)


# Each kind of work has its own pool, so that nothing urgent waits behind a long prompt or a big listing.
admission = Threads("admission", 4)
aborts = Threads("aborts", 2)
streaming = Threads("streaming", 2)
reading = Threads("reading", 3)
reports = Threads("reports", 2)
heartbeat = Threads("heartbeat", 1)
