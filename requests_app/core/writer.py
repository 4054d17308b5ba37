"""The queue for a web process's writes. SQLite allows one writer at a time, and competing threads would time out."""

import threading
import time
from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import dataclass
from functools import partial
from typing import Any, TypeVar

from django.db import connection, transaction

from requests_app.core import database
from requests_app.core.fair_queue import FairQueue, Owner, owner

T = TypeVar("T")
# On SQLite, a commit takes no more writes after this many, or this long, because an abort or an engine may be waiting.
BATCH = 8
BATCH_SECONDS = 0.02


@dataclass(frozen=True)
class _Job:
    owner: Owner
    write: Callable[[], Any]
    future: Future[Any]


class Writer:
    """Runs urgent writes first. Users share its time fairly, and the writes of each run in order.

    On SQLite, one thread runs them all. Writes that wait together share a commit, but one can fail without the others.
    On PostgreSQL, urgent writes have a thread of their own, so that neither kind waits for the other's locks.
    """

    def __init__(self) -> None:
        self._urgent: FairQueue[_Job] = FairQueue()
        self._ordinary: FairQueue[_Job] = FairQueue()
        self._arrived = threading.Condition()
        self._started = False

    def submit(self, write: Callable[..., T], *args: Any, urgent: bool = False) -> Future[T]:
        """The future is resolved after the commit. Cancelling it withdraws a write that has not started."""
        job = _Job(owner.get(), partial(write, *args), Future())
        with self._arrived:
            if not self._started:
                self._start()
            (self._urgent if urgent else self._ordinary).push(job.owner, job)
            self._arrived.notify_all()
        return job.future

    def _start(self) -> None:
        self._started = True
        both = [self._urgent, self._ordinary]
        for queues in [[queue] for queue in both] if database.is_postgresql() else [both]:
            threading.Thread(target=self._work, args=[queues], name="writer", daemon=True).start()

    def _work(self, queues: list[FairQueue[_Job]]) -> None:
        while True:
            with self._arrived:
                self._arrived.wait_for(lambda: any(queues))
                queue = next(filter(None, queues))
            self._commit(queue)

    def _take(self, queue: FairQueue[_Job]) -> _Job | None:
        with self._arrived:
            while found := queue.pop():
                if (job := found[1]).future.set_running_or_notify_cancel():
                    return job
        return None

    def _commit(self, queue: FairQueue[_Job]) -> None:
        if not (first := self._take(queue)):
            return
        # On PostgreSQL each job commits alone: two together could lock rows out of order, and deadlock.
        alone = database.is_postgresql() or not queue
        jobs, answers = [first], []
        try:
            database.refresh()
            with transaction.atomic():
                deadline = time.monotonic() + BATCH_SECONDS
                for job in jobs:
                    answers.append(self._attempt(job, queue, alone))
                    if not alone and len(jobs) < BATCH and time.monotonic() < deadline and (more := self._take(queue)):
                        jobs.append(more)
        except Exception as error:
            answers = [partial(job.future.set_exception, error) for job in jobs]
        for answer in answers:
            answer()

    def _attempt(self, job: _Job, queue: FairQueue[_Job], alone: bool) -> Callable[[], None]:
        """Runs one write. Returns a function that resolves its future, which must wait for the commit."""
        started = time.monotonic()
        try:
            with transaction.atomic(savepoint=not alone):
                result = job.write()
        except Exception as error:
            if connection.needs_rollback:  # There was no savepoint, or the database lost it, as on a full disk.
                raise
            return partial(job.future.set_exception, error)
        finally:
            with self._arrived:
                queue.charge(job.owner, time.monotonic() - started)
        return partial(job.future.set_result, result)


writer = Writer()


def write_urgent(write: Callable[..., T], *args: Any) -> T:
    """Runs an abort, a pause or a revocation ahead of the other writes, and blocks until it is committed."""
    return writer.submit(write, *args, urgent=True).result()
