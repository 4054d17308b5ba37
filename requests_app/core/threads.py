"""Thread pools that run blocking work for async code, so that a waiting client holds no database connection."""

import asyncio
import contextvars
import ctypes
import os
import threading
import time
from collections import Counter
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from functools import partial
from typing import Any, TypeVar

from requests_app.core import database
from requests_app.core.fair_queue import FairQueue, Owner, owner

T = TypeVar("T")

TRIM_AFTER_SECONDS = 0.2  # of processor time in one job
# glibc keeps what a thread has freed for that thread, so large jobs on four threads would hold four times the memory.
_trim_memory = getattr(ctypes.CDLL(None), "malloc_trim", lambda keep: None)


class Threads:
    """A pool that users share fairly. A job is charged to the `owner` of the task that runs it."""

    def __init__(self, name: str, size: int, per_owner: int = 1) -> None:
        self._executor = ThreadPoolExecutor(size, thread_name_prefix=name)
        self._size, self._per_owner = size, per_owner
        self._queue: FairQueue[tuple[Callable[[], Any], Future[Any]]] = FairQueue()
        self._running: Counter[Owner] = Counter()
        self._lock = threading.Lock()

    async def run(self, call: Callable[..., T], *args: Any) -> T:
        database.circuit_breaker.require()
        return await self.run_unchecked(call, *args)

    async def run_unchecked(self, call: Callable[..., T], *args: Any) -> T:
        """Like `run`, but it does not refuse the work while the database has stopped answering."""
        future: Future[T] = Future()
        with self._lock:
            self._queue.push(owner.get(), (partial(contextvars.copy_context().run, call, *args), future))
            self._start_jobs()
        return await asyncio.wrap_future(future)

    def _start_jobs(self) -> None:
        while found := self._queue.pop(self._may_start):
            whose, (job, future) = found
            if future.set_running_or_notify_cancel():
                self._running[whose] += 1
                self._executor.submit(self._work, whose, job, future)

    def _may_start(self, whose: Owner) -> bool:
        """The last free thread goes only to an owner who has none."""
        return self._running[whose] < min(self._per_owner, self._size - self._running.total())

    def _work(self, whose: Owner, job: Callable[[], T], future: Future[T]) -> None:
        started, busy_before = time.monotonic(), time.thread_time()
        try:
            database.refresh()
            future.set_result(job())
        except BaseException as error:
            future.set_exception(error)
        finally:
            del job, future  # An exception refers to this frame, and the cycle would keep the job's arguments.
            if time.thread_time() - busy_before > TRIM_AFTER_SECONDS:
                _trim_memory(0)
            with self._lock:
                self._running -= Counter([whose])
                self._queue.charge(whose, time.monotonic() - started)
                self._start_jobs()


# Each kind of work has its own pool, so that nothing urgent waits behind a long prompt or a big listing.
authentication = Threads("authentication", 2)
# Tokenizing keeps a core busy for each thread, so on a small machine one user gets only one.
admission = Threads("admission", 4, per_owner=2 if (os.cpu_count() or 1) >= 4 else 1)
encoding = Threads("encoding", 2)  # of large replies; it does not use the database
aborts = Threads("aborts", 3)
streaming = Threads("streaming", 3, per_owner=2)
reading = Threads("reading", 3, per_owner=2)
reports = Threads("reports", 2)
files = Threads("files", 2)  # for uploads and erasures, which take seconds
batches = Threads("batches", 2)
heartbeat = Threads("heartbeat", 1)
