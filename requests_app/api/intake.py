"""Takes calls to the admission threads: small ones by the batch, and only so many of each user's at once.

A parsed body can take 30 times the memory of its text, so few may wait to be admitted.

A call for generation leaves the event loop twice: a thread here authenticates, parses and prepares it, and the writer
commits it. A lone call goes to its thread at once. Under load, small calls are gathered, and share their reads.
"""

import asyncio
import contextvars
from collections.abc import AsyncIterator, Callable
from concurrent.futures import Future
from contextlib import ExitStack, asynccontextmanager, suppress
from functools import partial
from typing import Any, TypeVar
from weakref import WeakKeyDictionary

from requests_app.admission.fetching import shared_permit
from requests_app.core import database, shared_reads, threads
from requests_app.core.limiters import Limiter
from requests_app.core.sharing import owner

T = TypeVar("T")

LEAST_BYTES = 2**14  # what a smaller body is counted as
SMALL_BYTES = 2**16
HUGE_BYTES = 2**21
BATCH_CALLS = 32
GATHER_SECONDS = 0.005  # from the start of one batch to that of the next. A call that comes later waits for nothing
PATIENCE_SECONDS = 0.015  # how long a batch keeps to one thread, and its quick calls wait for its slow ones

# A user's small and large bodies are counted apart, so that the small ones need not wait for all the large ones.
_small = Limiter(16 * SMALL_BYTES)
_large = Limiter(1)
_huge = asyncio.Semaphore(2)  # for all users together; each has at most one body waiting for it


@asynccontextmanager
async def permit(size: int) -> AsyncIterator[None]:
    """Waits until the current user may parse a body of this size. Drop the parsed body before the block ends."""
    claim = _small.claim(owner.get(), max(size, LEAST_BYTES)) if size <= SMALL_BYTES else _large.claim(owner.get())
    try:
        await claim.wait()
        if size > HUGE_BYTES:
            await _huge.acquire()
            with ExitStack() as permit:
                permit.callback(_huge.release)
                shared_permit.set(permit.close)
                yield
        else:
            yield
    finally:
        claim.release()


async def prepare(size: int, credential: str, job: Callable[[], T]) -> T:
    """Runs the job that authenticates and prepares a call with a body of this size."""
    if size > SMALL_BYTES:
        return await threads.admission.run(job)
    database.circuit_breaker.require()
    loop = asyncio.get_running_loop()
    batch = _latest.get(loop)
    if batch is None or batch.started_at is not None:
        batch = _latest[loop] = _Batch(batch.started_at + GATHER_SECONDS if batch and batch.started_at else 0)
    future = batch.add(credential, job)
    try:
        await batch.is_over.wait()
        return future.result() if future.done() else await asyncio.wrap_future(future)
    finally:
        future.cancel()
        del future  # An exception refers to this frame, and the cycle would keep the body.


class _Batch:
    """Calls that share their reads of the database, one hop to a thread, and one hop back."""

    def __init__(self, start_at: float) -> None:
        loop = asyncio.get_running_loop()
        self.started_at: float | None = None
        self.is_over = asyncio.Event()  # Each call is done, or must from now on be waited for alone.
        self._jobs: list[threads.Job] = []
        self._credentials: set[str] = set()
        self._reads = shared_reads.SharedReads()
        self._timer: asyncio.Handle | None = (
            loop.call_at(start_at, self._start) if start_at > loop.time() else loop.call_soon(self._start)
        )

    def add(self, credential: str, job: Callable[[], T]) -> Future[T]:
        future: Future[T] = Future()
        context = contextvars.copy_context()
        context.run(shared_reads.current.set, self._reads)
        self._jobs.append(threads.Job(owner.get(), partial(context.run, job), future))
        self._credentials.add(credential)
        if len(self._jobs) >= BATCH_CALLS:
            self._start()
        return future

    def _start(self) -> None:
        loop, jobs, self._jobs = asyncio.get_running_loop(), self._jobs, []
        self.started_at, self._reads.credentials = loop.time(), frozenset(self._credentials)
        self._set_timer(loop.call_later(PATIENCE_SECONDS, self._end))
        unfinished = {job.future for job in jobs}

        def note(future: Future[Any]) -> None:
            unfinished.discard(future)
            if not unfinished and not self.is_over.is_set():
                with suppress(RuntimeError):  # The event loop has ended.
                    loop.call_soon_threadsafe(self._end)

        for job in jobs:
            job.future.add_done_callback(note)
        threads.admission.submit_together(jobs, PATIENCE_SECONDS)

    def _end(self) -> None:
        self._set_timer(None)
        self.is_over.set()
        threads.admission.start_waiting()

    def _set_timer(self, timer: asyncio.Handle | None) -> None:
        if self._timer:
            self._timer.cancel()
        self._timer = timer


_latest: WeakKeyDictionary[asyncio.AbstractEventLoop, _Batch] = WeakKeyDictionary()
