"""Runs batches in a web process: it keeps a few lines of each in the queue, and writes the results of those that end.

One web process has each batch, and another takes it over when that one is gone. Two may overlap, which is harmless.
"""

import asyncio
import time
from collections.abc import Callable
from contextlib import suppress
from functools import cache
from typing import Any

from django.db import DatabaseError
from django.db.models import Exists, OuterRef, Q

from requests_app.api.batches import lines
from requests_app.auth.callers import Caller, invalid_key
from requests_app.core import database, threads
from requests_app.core.errors import ApiError
from requests_app.core.fair_queue import owner
from requests_app.core.writer import writer
from requests_app.lifecycle import batches, files
from requests_app.lifecycle.changes import PreparedRequest, Refusal
from requests_app.lifecycle.spending import OverLimitError
from requests_app.models import ApiKey, Batch, FileLine, PendingLine, Process, Request

QUEUED_LINES = 128  # of one user, in all of their batches
LEAST_QUEUED_LINES = 4  # of one batch
LINES_AT_ONCE = 32  # in one commit, since a live call may be waiting for the database
SLICE_SECONDS = 0.05
LOOK_SECONDS = 1
SHORTEST_REST, LONGEST_REST = 0.2, 1.0


class BatchRunner:
    def __init__(self) -> None:
        self._running: dict[int, BatchRun] = {}
        self._wake = asyncio.Event()

    async def run(self, web: Process) -> None:
        self._loop = asyncio.get_running_loop()
        async with asyncio.TaskGroup() as group:
            while True:
                self._wake.clear()
                with suppress(DatabaseError):  # the heartbeat reports an outage
                    for pk, user in await threads.streaming.run(_ours_or_free(web.pk).run):
                        if pk not in self._running:
                            self._running[pk] = BatchRun(pk, user, web, self._count)
                            group.create_task(self._keep(self._running[pk]))
                await _rest(self._wake, LOOK_SECONDS)

    def wake(self, batch: Batch) -> None:
        """Says that a batch has been created or cancelled. Any thread may call it."""
        run = self._running.get(batch.pk)
        self._loop.call_soon_threadsafe(run.wake.set if run else self._wake.set)

    def _count(self, user: int) -> int:
        return sum(run.user == user for run in list(self._running.values()))

    async def _keep(self, run: "BatchRun") -> None:
        owner.set(f"{run.user}, batches")  # so that the user's live calls do not wait for this work
        while not run.is_over:
            run.wake.clear()
            rest = LONGEST_REST
            with suppress(DatabaseError), database.tolerating("Running a batch"):
                rest = await threads.batches.run(run.step)
            await _rest(run.wake, rest)
        del self._running[run.pk]


class BatchRun:
    """One batch, as this process runs it. All that matters is in the database, so it can be dropped at any moment."""

    def __init__(self, pk: int, user: int, web: Process, count_batches: Callable[[int], int]) -> None:
        self.pk, self.user, self._web, self._count_batches = pk, user, web, count_batches
        self.wake = asyncio.Event()
        self.is_over = False
        self._at_once = LINES_AT_ONCE  # it falls to one at a limit, so that the batch can use all that the limit leaves
        self._rest = SHORTEST_REST
        self._is_filling = False

    def step(self) -> float:
        """Does a little work. Returns how long to wait before the next step."""
        batch = Batch.objects.select_related("user", "key__team").filter(pk=self.pk, finished_at=None).first()
        if batch is None or not (batch.web_id == self._web.pk or _write(self._adopt)):
            self.is_over = True
            return 0
        if batch.completed + batch.failed == batch.total:
            _write(batches.finish, batch)
            return 0
        has_results, has_more = self._collect(batch)
        if has_more or (has_results and batch.taken == batch.total and not self._pending().exists()):
            return 0
        if batch.status != Batch.Status.IN_PROGRESS:
            has_more = self._skip(batch)
        elif has_more := batch.expires_at <= database.now():
            _write(batches.expire, batch)
        else:
            has_more = batch.taken < batch.total and self._feed(batch)
        self._rest = SHORTEST_REST if has_results or has_more else min(LONGEST_REST, 1.5 * self._rest)
        return 0 if has_more else self._rest

    def _adopt(self) -> bool:
        return _free(self._web.pk).filter(pk=self.pk).update(web=self._web) > 0

    def _pending(self) -> Any:
        return PendingLine.objects.filter(batch=self.pk)

    def _collect(self, batch: Batch) -> tuple[bool, bool]:
        """Writes the results of ended requests. Returns whether there were any, and whether there may be more."""
        ended = self._pending().filter(request__finished_at__isnull=False).select_related("request")
        found, results = list(ended[: 2 * LINES_AT_ONCE + 1]), []
        until, room = time.thread_time() + SLICE_SECONDS, files.SLICE_BYTES
        for pending in found[: 2 * LINES_AT_ONCE]:
            results.append(lines.result(batch, pending.request, pending.position))
            if (room := room - len(results[-1].line.data)) <= 0 or time.thread_time() > until:
                break
        if results:
            _write(batches.write_results, batch, results)
        return bool(results), len(results) < len(found)

    def _skip(self, batch: Batch) -> bool:
        """Ends some of the lines that a stopped batch never took. Returns whether there were any."""
        left = FileLine.objects.filter(file=batch.input_file_id, position__gte=batch.taken, position__lt=batch.total)
        names = left.order_by("position").values_list("position", "custom_id")[: 2 * files.SLICE_LINES]
        if skipped := lines.never_started(batch, names):
            _write(batches.skip, batch, skipped)
        return bool(skipped)

    def _feed(self, batch: Batch) -> bool:
        """Admits the next lines, if few are queued. Returns whether it should be called again at once."""
        most = max(LEAST_QUEUED_LINES, QUEUED_LINES // self._count_batches(self.user))
        wanted = most - self._pending().filter(request__status=Request.Status.QUEUED).count()
        self._is_filling = wanted > 0 if self._is_filling else wanted >= min(LINES_AT_ONCE, most // 2)
        if not self._is_filling:
            return False
        if (caller := _caller_of(batch)) is None:
            error = invalid_key()
            _write(lambda: batches.stop(Batch.objects.filter(pk=batch.pk), errors=[_as_fault(error)]))
            return True
        try:
            _write(batches.take, batch, caller, self._prepare(batch, caller, min(wanted, self._at_once)))
        except ApiError as error:
            was_one, self._at_once = self._at_once == 1, 1
            if was_one and error.message != batch.waiting:
                _write(_note_waiting, batch, error)
            return not was_one
        self._at_once = min(LINES_AT_ONCE, 2 * self._at_once)
        return True

    def _prepare(self, batch: Batch, caller: Caller, count: int) -> list[tuple[files.Line, PreparedRequest | Refusal]]:
        prepared: list[tuple[files.Line, PreparedRequest | Refusal]] = []
        until, choices = time.thread_time() + SLICE_SECONDS, 0
        for line in files.read_some(batch.input_file_id, batch.taken, min(count, batch.total - batch.taken)):
            each = lines.prepare(batch, caller, line)
            if isinstance(each, Refusal) and lines.must_wait(each.error):
                if not prepared:
                    raise each.error
                break
            prepared.append((line, each))
            choices += each.params.choice_count(len(each.prompts)) if isinstance(each, PreparedRequest) else 0
            if time.thread_time() > until or choices > 8 * LINES_AT_ONCE:
                break
        return prepared


def _caller_of(batch: Batch) -> Caller | None:
    """None if the key or the login that created the batch no longer works."""
    if batch.key is None:
        return Caller(batch.user) if batch.user.is_active and batch.user.is_staff else None
    return Caller(batch.user, batch.key) if ApiKey.objects.working().filter(pk=batch.key.pk).exists() else None


def _note_waiting(batch: Batch, error: ApiError) -> None:
    batches.in_progress(Batch.objects.filter(pk=batch.pk)).update(waiting=error.message)
    if isinstance(error, OverLimitError):
        error.allowance.announce(batch.user_id, batch.team_id)


def _as_fault(error: ApiError) -> dict[str, Any]:
    return {"code": error.code, "line": None, "message": error.message, "param": None}


def _free(web: int) -> Any:
    has_runner = Exists(Process.objects.living().filter(pk=OuterRef("web")))
    return Batch.objects.filter(Q(web=web) | ~Q(has_runner), finished_at=None)


@cache
def _ours_or_free(web: int) -> database.CompiledQuery:
    return database.CompiledQuery(_free(web).values_list("pk", "user"))


def _write(write: Callable[..., Any], *args: Any) -> Any:
    return writer.submit(write, *args).result()


async def _rest(wake: asyncio.Event, seconds: float) -> None:
    with suppress(TimeoutError):
        async with asyncio.timeout(seconds):
            await wake.wait()
