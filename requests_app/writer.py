"""A web process's one writing thread. SQLite takes one writer at a time, and a crowd of them loses to time-outs."""

import threading
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import dataclass
from functools import partial
from typing import Any, TypeVar

from django.db import connection, transaction

T = TypeVar("T")
BATCH = 32


@dataclass(frozen=True)
class _Job:
    call: Callable[[], Any]
    future: Future[Any]


class Writer:
    """Runs writes in order, urgent ones first. Those that wait together share a commit, and fail separately."""

    def __init__(self) -> None:
        self._urgent: deque[_Job] = deque()
        self._ordinary: deque[_Job] = deque()
        self._arrived = threading.Condition()
        self._thread: threading.Thread | None = None

    def submit(self, write: Callable[..., T], *args: Any, urgent: bool = False) -> Future[T]:
        """The future is resolved after the commit. Cancelling it withdraws a write that has not started."""
        job = _Job(partial(write, *args), Future())
        with self._arrived:
            if self._thread is None:
                self._thread = threading.Thread(target=self._work, name="writer", daemon=True)
                self._thread.start()
            (self._urgent if urgent else self._ordinary).append(job)
            self._arrived.notify()
        return job.future

    def _work(self) -> None:
        while True:
            self._commit(self._next_batch())

    def _next_batch(self) -> list[_Job]:
        with self._arrived:
            self._arrived.wait_for(lambda: self._urgent or self._ordinary)
            queue = self._urgent or self._ordinary
            # With row locks, two jobs in one transaction would take them out of order, and could deadlock.
            size = min(len(queue), 1 if connection.features.has_select_for_update else BATCH)
            jobs = [queue.popleft() for _ in range(size)]
        return [job for job in jobs if job.future.set_running_or_notify_cancel()]

    def _commit(self, jobs: list[_Job]) -> None:
        try:
            with transaction.atomic():
                answers = [self._attempt(job) for job in jobs]
        except Exception as error:
            connection.close()
            answers = [partial(job.future.set_exception, error) for job in jobs]
        for answer in answers:
            answer()

    def _attempt(self, job: _Job) -> Callable[[], None]:
        try:
            with transaction.atomic():
                result = job.call()
        except Exception as error:
            if connection.needs_rollback:  # the database gave up the whole transaction, as on a full disk
                raise
            return partial(job.future.set_exception, error)
        return partial(job.future.set_result, result)


writer = Writer()


def abort_now(write: Callable[..., T], *args: Any) -> T:
    """For synchronous doors: run an abort ahead of other writes, and wait for its commit."""
    return writer.submit(write, *args, urgent=True).result()
