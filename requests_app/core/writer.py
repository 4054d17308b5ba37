"""The queue for a web process's writes. SQLite allows one writer at a time, and competing threads would time out."""

import asyncio
import threading
import time
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import Any, TypeVar

from django.db import connection, transaction

from inference.interface.fair_queue import FairQueue
from requests_app.core import database
from requests_app.core.sharing import Owner, owner

T = TypeVar("T")
# On SQLite, a commit takes no more writes after this many, or this long, because an abort or an engine may be waiting.
BATCH = 8
BATCH_SECONDS = 0.02
GROUP_SIZE = 2**20  # A group takes no more items once their sizes add up to this, which takes about 10 ms to write.
ITEM_SIZE = 4000  # what any item costs, besides its own size
SIZE_SECONDS = 1e-8

WriteAll = Callable[[Sequence[Any]], Sequence[Any]]  # returns a result, or an exception, for each item


@dataclass(frozen=True)
class _Job:
    owner: Owner
    write: Callable[[], Any]
    future: Future[Any]


@dataclass(slots=True)
class _Item:
    """One caller's part of a write that many share."""

    write_all: WriteAll
    value: Any
    size: int
    answer: asyncio.Future[Any]
    is_taken: bool = False
    is_withdrawn: bool = False
    is_answered: bool = False


class Writer:
    """Runs urgent writes first. Users share its time fairly, and the writes of each run in order.

    On SQLite, one thread runs them all. Writes that wait together share a commit, but one can fail without the others.
    On PostgreSQL, urgent writes have a thread of their own, so that neither kind waits for the other's locks.
    """

    def __init__(self) -> None:
        self._urgent: FairQueue[_Job] = FairQueue()
        self._ordinary: FairQueue[_Job] = FairQueue()
        self._items: FairQueue[_Item] = FairQueue()
        self._group_at = 0.0  # when the next group may be written
        self.count_clients: Callable[[], int] = lambda: 0  # With more of them, items wait longer to share a commit.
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

    async def write_together(self, write_all: WriteAll, value: Any, size: int) -> Any:
        """Has one call of `write_all` write this value and the others that wait. Returns or raises its outcome.

        If the task is cancelled, it ends only once the value has been withdrawn or committed.
        """
        item = _Item(write_all, value, size + ITEM_SIZE, asyncio.get_running_loop().create_future())
        with self._arrived:
            if not self._started:
                self._start()
            if not self._items:
                self._arrived.notify_all()
            self._items.push(owner.get(), item)
        try:
            outcome = await item.answer
        except asyncio.CancelledError:
            with self._arrived:
                item.is_withdrawn = not item.is_taken
            if item.is_taken and not item.is_answered:
                item.answer = item.answer.get_loop().create_future()
                await item.answer
            raise
        if isinstance(outcome, Exception):
            raise outcome
        return outcome

    def _start(self) -> None:
        self._started = True
        both = [self._urgent, self._ordinary]
        for queues in [[queue] for queue in both] if database.is_postgresql() else [both]:
            threading.Thread(target=self._work, args=[queues], name="writer", daemon=True).start()

    def _work(self, queues: list[FairQueue[_Job]]) -> None:
        """Groups and ordinary jobs alternate, so that a flood of either kind does not stop the other."""
        takes_groups, was_group = self._ordinary in queues, False
        while True:
            with self._arrived:
                while True:
                    wait = self._group_at - time.monotonic() if takes_groups and self._items else None
                    queue, is_due = next(filter(None, queues), None), wait is not None and wait <= 0
                    if queue or is_due:
                        break
                    self._arrived.wait(wait)
            was_group = is_due and not (queue and (queue is self._urgent or was_group))
            if was_group:
                self._commit_group()
            elif queue:
                self._commit(queue)

    def _commit_group(self) -> None:
        started, room = time.monotonic(), GROUP_SIZE
        taken: dict[tuple[WriteAll, asyncio.AbstractEventLoop], list[_Item]] = {}
        with self._arrived:
            while room > 0 and (found := self._items.pop()):
                whose, item = found
                if not item.is_withdrawn:
                    item.is_taken, room = True, room - item.size
                    self._items.charge(whose, item.size * SIZE_SECONDS)
                    taken.setdefault((item.write_all, item.answer.get_loop()), []).append(item)
        self._group_at = started + database.commit_interval(self.count_clients())
        for (write_all, loop), items in taken.items():
            outcomes = _write_or_split(write_all, [item.value for item in items])
            with suppress(RuntimeError):  # its loop has been closed
                loop.call_soon_threadsafe(_answer, items, outcomes)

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


def _write_or_split(write_all: WriteAll, values: Sequence[Any]) -> Sequence[Any]:
    """If the database refuses a group, each half is tried by itself, so that only the values at fault fail."""
    try:
        database.refresh()
        with transaction.atomic():
            return write_all(values)
    except Exception as error:
        if len(values) == 1 or database.is_outage(error):
            return [error] * len(values)
    middle = len(values) // 2
    return [*_write_or_split(write_all, values[:middle]), *_write_or_split(write_all, values[middle:])]


def _answer(items: Sequence[_Item], outcomes: Sequence[Any]) -> None:
    for item, outcome in zip(items, outcomes, strict=True):
        item.is_answered = True
        if not item.answer.done():
            item.answer.set_result(outcome)


writer = Writer()


def write_urgent(write: Callable[..., T], *args: Any) -> T:
    """Runs an abort, a pause or a revocation ahead of the other writes, and blocks until it is committed."""
    return writer.submit(write, *args, urgent=True).result()
