"""The queue for a web process's writes. SQLite allows one writer at a time, and competing threads would time out."""

import threading
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future
from functools import partial
from typing import Any, TypeVar

from django.db import connection, transaction

from requests_app.core import database

T = TypeVar("T")
BATCH = 8  # writes in one commit on SQLite; kept small, because an abort may be waiting

_Job = tuple[Callable[[], Any], Future[Any]]  # a write, and the future of its result


class Writer:
    """Runs writes in order, urgent ones first.

    On SQLite, one thread runs them all. Writes that wait together share a commit, but one can fail without the others.
    On PostgreSQL, urgent writes have a thread of their own, so that neither kind waits for the other's locks.
    """

    def __init__(self) -> None:
        self._urgent: deque[_Job] = deque()
        self._ordinary: deque[_Job] = deque()
        self._arrived = threading.Condition()
        self._started = False

    def submit(self, write: Callable[..., T], *args: Any, urgent: bool = False) -> Future[T]:
        """The future is resolved after the commit. Cancelling it withdraws a write that has not started."""
        future: Future[T] = Future()
        with self._arrived:
            if not self._started:
                self._start()
            (self._urgent if urgent else self._ordinary).append((partial(write, *args), future))
            self._arrived.notify_all()
        return future

    def _start(self) -> None:
        self._started = True
        both = [self._urgent, self._ordinary]
        for queues in [[queue] for queue in both] if database.is_postgresql() else [both]:
            threading.Thread(target=self._work, args=[queues], name="writer", daemon=True).start()

    def _work(self, queues: list[deque[_Job]]) -> None:
        while True:
            self._commit(self._next_batch(queues))

    def _next_batch(self, queues: list[deque[_Job]]) -> list[_Job]:
        with self._arrived:
            self._arrived.wait_for(lambda: any(queues))
            queue = next(filter(None, queues))
            # On PostgreSQL each job commits alone: two together could lock rows out of order, and deadlock.
            size = min(len(queue), 1 if database.is_postgresql() else BATCH)
            jobs = [queue.popleft() for _ in range(size)]
        return [(write, future) for write, future in jobs if future.set_running_or_notify_cancel()]

    def _commit(self, jobs: list[_Job]) -> None:
        try:
            database.refresh()
            with transaction.atomic():
                answers = [self._attempt(write, future, alone=len(jobs) == 1) for write, future in jobs]
        except Exception as error:
            answers = [partial(future.set_exception, error) for _, future in jobs]
        for answer in answers:
            answer()

    def _attempt(self, write: Callable[[], T], future: Future[T], alone: bool) -> Callable[[], None]:
        """Runs one write. Returns a function that resolves its future, which must wait for the commit."""
        try:
            with transaction.atomic(savepoint=not alone):
                result = write()
        except Exception as error:
            if connection.needs_rollback:  # There was no savepoint, or the database lost it, as on a full disk.
                raise
            return partial(future.set_exception, error)
        return partial(future.set_result, result)


writer = Writer()


def write_urgent(write: Callable[..., T], *args: Any) -> T:
    """Runs an abort, a pause or a revocation ahead of the other writes, and blocks until it is committed."""
    return writer.submit(write, *args, urgent=True).result()
