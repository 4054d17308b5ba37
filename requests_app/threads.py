"""Blocking work from async code, on a fixed set of threads: a waiting client holds no database connection."""

import asyncio
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar

from django.db import DatabaseError, connection

T = TypeVar("T")


class Threads:
    def __init__(self, name: str, size: int) -> None:
        self._executor = ThreadPoolExecutor(size, thread_name_prefix=name)

    async def run(self, call: Callable[..., T], *args: Any) -> T:
        return await asyncio.get_running_loop().run_in_executor(self._executor, _reconnecting, call, *args)


def _reconnecting(call: Callable[..., T], *args: Any) -> T:
    try:
        return call(*args)
    except DatabaseError:
        connection.close()
        raise


admission = Threads("admission", 4)  # tokenizing can take seconds, so nothing else waits behind it
reading = Threads("reading", 2)
