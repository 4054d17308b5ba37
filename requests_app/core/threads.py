"""Thread pools that run blocking work for async code, so that a waiting client holds no database connection."""

import asyncio
import contextvars
import ctypes
import os
import threading
import time
from collections import Counter
from collections.abc import Callable, Iterable
from concurrent.futures import Future, ThreadPoolExecutor
from functools import partial
from typing import Any, NamedTuple, TypeVar

from inference.interface.fair_queue import FairQueue
from requests_app.core import database
from requests_app.core.sharing import Owner, owner

T = TypeVar("T")

TRIM_AFTER_SECONDS = 0.2  # in one job
# glibc keeps what a thread has freed for that thread, so large jobs on four threads would hold four times the memory.
_trim_memory = getattr(ctypes.CDLL(None), "malloc_trim", lambda keep: None)


class Job(NamedTuple):
    owner: Owner
    work: Callable[[], Any]
    future: Future[Any]


class Threads:
    """A pool that users share fairly. A job is charged to the `owner` of the task that runs it."""

    def __init__(self, name: str, size: int, per_owner: int = 1) -> None:
        self._executor = ThreadPoolExecutor(size, thread_name_prefix=name)
        self._size, self._per_owner = size, per_owner
        self._queue: FairQueue[Job] = FairQueue()
        self._running: Counter[Owner] = Counter()
        self._lock = threading.Lock()
        self._spread_at = 0.0  # Until then, a thread that ends a job starts no other thread.

    async def run(self, call: Callable[..., T], *args: Any) -> T:
        database.circuit_breaker.require()
        return await self.run_unchecked(call, *args)

    async def run_unchecked(self, call: Callable[..., T], *args: Any) -> T:
        """Like `run`, but it does not refuse the work while the database has stopped answering."""
        future: Future[T] = Future()
        job = Job(owner.get(), partial(contextvars.copy_context().run, call, *args), future)
        with self._lock:
            self._queue.push(job.owner, job)
            self._start_threads()
        del job
        return await asyncio.wrap_future(future)

    def submit_together(self, jobs: Iterable[Job], seconds: float) -> None:
        """Starts one thread for them all, since short jobs on several would only pass the GIL back and forth.

        Call `start_waiting` once `seconds` have passed, in case one of them is not short.
        """
        with self._lock:
            for job in jobs:
                self._queue.push(job.owner, job)
            self._spread_at = time.monotonic() + seconds
            if first := self._take():
                self._executor.submit(self._work, [first])

    def start_waiting(self) -> None:
        with self._lock:
            self._start_threads()

    def _start_threads(self) -> None:
        while job := self._take():
            self._executor.submit(self._work, [job])

    def _take(self) -> Job | None:
        while found := self._queue.pop(self._may_start):
            if (job := found[1]).future.set_running_or_notify_cancel():
                self._running[job.owner] += 1
                return job
        return None

    def _may_start(self, whose: Owner) -> bool:
        """The last free thread goes only to an owner who has none."""
        return self._running[whose] < min(self._per_owner, self._size - self._running.total())

    def _work(self, next_job: list[Job]) -> None:
        """Runs jobs for as long as one may start. The first comes in a list, so that the executor does not keep it."""
        while next_job:
            whose, started = next_job[0].owner, time.monotonic()
            _run(next_job.pop())
            with self._lock:
                self._running[whose] -= 1
                if not self._running[whose]:
                    del self._running[whose]
                self._queue.charge(whose, time.monotonic() - started)
                next_job += filter(None, [self._take()])
                if next_job and time.monotonic() >= self._spread_at:
                    self._start_threads()


def _run(job: Job) -> None:
    started = time.monotonic()
    try:
        database.refresh()
        job.future.set_result(job.work())
    except BaseException as error:
        job.future.set_exception(error)
    finally:
        del job  # An exception refers to this frame, and the cycle would keep the job's arguments.
        if time.monotonic() - started > TRIM_AFTER_SECONDS:
            _trim_memory(0)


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
