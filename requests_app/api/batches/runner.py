"""Runs batches in a web process: it keeps a few lines of each in the queue, and writes the results of those that end.

One web process has each batch, and another takes it over when that one is gone. Two may overlap, which is harmless.
A batch with nothing to do sleeps until `circumstances.py` shows a change, so waiting costs next to nothing.
"""

import asyncio
import time
from collections.abc import Callable
from contextlib import suppress
from itertools import starmap
from typing import Any

from django.conf import settings
from django.db import DatabaseError

from requests_app.admission import fetching
from requests_app.admission.fetching import Fetched, Unfetched
from requests_app.api.batches import circumstances, lines
from requests_app.auth.callers import Caller, invalid_key
from requests_app.core import database, threads
from requests_app.core.errors import ApiError
from requests_app.core.sharing import owner
from requests_app.core.writer import writer
from requests_app.lifecycle import batches, files, funding, queue, transitions
from requests_app.lifecycle.changes import PreparedRequest, Refusal
from requests_app.lifecycle.spending import OverLimitError
from requests_app.models import ApiKey, Batch, FileLine, PendingLine, Process, Request
from requests_app.models.requests import RequestQuerySet
from requests_app.reporting.models import model_states

QUEUED_LINES = 128  # of one user, in all of their batches
LEAST_QUEUED_LINES = 4  # of one batch
LINES_AT_ONCE = 32  # in one commit, since a live call may be waiting for the database
LINES_FETCHING = 8  # of one user, whose URLs are fetched ahead, and held in memory
SLICE_SECONDS = 0.05
LOOK_SECONDS = 1
SHORTEST_REST, BUSY_REST, LONGEST_REST = 0.2, 1.0, 60.0
_PASSING = ("too_many_requests", "rate_limit_exceeded")  # These obstacles pass with no change of circumstances.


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
                    found = await threads.streaming.run(circumstances.of_batches, web.pk)
                    for pk in found.keys() - self._running.keys():
                        self._running[pk] = BatchRun(pk, found[pk].user, web, self._count)
                        group.create_task(self._keep(self._running[pk]))
                    for pk, run in self._running.items():
                        run.notice(found.get(pk))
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
            rest = BUSY_REST
            with suppress(DatabaseError), database.tolerating("Running a batch"):
                rest = await threads.batches.run(run.step)
            await (run.fetch() if run.wanted else _rest(run.wake, rest))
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
        self.wanted: dict[int, Unfetched] = {}  # by a line's position
        self._fetched: dict[int, Fetched | ApiError] = {}  # by a line's position
        self._seen: circumstances.Circumstances | None = None

    def notice(self, seen: circumstances.Circumstances | None) -> None:
        """Takes note of the batch's circumstances.

        `seen` is None once the batch has ended, or another process has it.
        """
        if seen != self._seen:
            self._seen = seen
            self.wake.set()

    async def fetch(self) -> None:
        """Fetches the URLs of the next lines between two steps, so that it holds no thread."""

        async def for_line(position: int, unfetched: Unfetched) -> None:
            try:
                self._fetched[position] = await fetching.fetch(unfetched.wanted)
            except ApiError as error:
                self._fetched[position] = error.detached()

        wanted, self.wanted = self.wanted, {}
        await asyncio.gather(*starmap(for_line, wanted.items()))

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
        obstacle = None
        if batch.status != Batch.Status.IN_PROGRESS:
            has_more = self._skip(batch)
            if self._parked().exists():  # a line ran out of money after its key had stopped working
                _write(batches.give_up, batch, _as_fault(invalid_key()))
        elif has_more := batch.expires_at <= database.now():
            _write(batches.expire, batch)
        else:
            has_more, obstacle = self._advance(batch)
        if has_results or has_more:
            self._rest = SHORTEST_REST
        elif obstacle and obstacle.code in _PASSING:
            self._rest = min(obstacle.retry_after, 1.5 * self._rest)
        else:
            self._rest = LONGEST_REST if obstacle else min(LONGEST_REST, 1.5 * self._rest)
        return 0 if has_more else self._rest

    def _advance(self, batch: Batch) -> tuple[bool, ApiError | None]:
        """Gets lines into the queue. Returns whether to go on at once, and what the batch is waiting for."""
        has_more, obstacle = False, None
        try:
            if first := self._parked().order_by(*queue.ORDER).first():
                self._resume(batch, first)
            else:
                has_more = batch.taken < batch.total and self._feed(batch)
            if not has_more:
                self._require_engine()
        except ApiError as error:
            obstacle = error
            if error.code not in _PASSING:  # The wait may be long.
                self._fetched = {}
        if not has_more and batch.waiting != (obstacle and obstacle.message):
            _write(_note_waiting, batch, obstacle)
        return has_more, obstacle

    def _resume(self, batch: Batch, first: Request) -> None:
        """Puts the parked lines back in the queue, if there is money for the first."""
        if _caller_of(batch) is None:
            _write(batches.give_up, batch, _as_fault(invalid_key()))
        elif short := funding.fund([first], database.now().date(), lock=False).short:
            raise OverLimitError(short[first])
        else:
            _write(transitions.unpark, self._parked())

    def _require_engine(self) -> None:
        """Raises if no line is running, and a queued one has no engine that would take it."""
        live = self._pending().filter(request__finished_at=None)
        found = set(live.values_list("request__status", "request__model").distinct())
        if found and all(status == Request.Status.QUEUED for status, _ in found):
            states = model_states()
            for model in sorted(model for _, model in found):
                state = states[model].state if model in states else "stopped"
                if state not in (Process.State.READY, Process.State.UNLOADED):
                    raise ApiError("model_unavailable", f"No engine is serving {model}: its state is `{state}`.")

    def _adopt(self) -> bool:
        return circumstances.runnable_by(self._web.pk).filter(pk=self.pk).update(web=self._web) > 0

    def _pending(self) -> Any:
        return PendingLine.objects.filter(batch=self.pk)

    def _parked(self) -> RequestQuerySet:
        return Request.objects.parked().starting_from(Request.objects.filter(pk__in=self._pending().values("request")))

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
        names = left.order_by("position").values_list("position", "custom_id", "end_user")[: 2 * files.SLICE_LINES]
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
            _write(batches.give_up, batch, _as_fault(invalid_key()))
            return True
        try:
            if prepared := self._prepare(batch, caller, min(wanted, self._at_once)):
                _write(batches.take, batch, caller, prepared)
                self._fetched = {at: each for at, each in self._fetched.items() if at > prepared[-1][0].position}
        except ApiError:
            if self._at_once == 1:
                raise
            self._at_once = 1
            return True
        self._at_once = min(LINES_AT_ONCE, 2 * self._at_once)
        return True

    def _prepare(self, batch: Batch, caller: Caller, count: int) -> list[tuple[files.Line, PreparedRequest | Refusal]]:
        prepared: list[tuple[files.Line, PreparedRequest | Refusal]] = []
        until, choices = time.thread_time() + SLICE_SECONDS, 0
        ahead = LINES_FETCHING // self._count_batches(self.user)
        for line in files.read_some(batch.input_file_id, batch.taken, min(count, batch.total - batch.taken)):
            each = lines.prepare(batch, caller, line, self._fetched.get(line.position))
            if isinstance(each, Unfetched):
                self.wanted[line.position] = each
                if len(self.wanted) + len(self._fetched) < ahead and time.thread_time() < until:
                    continue
                break
            if self.wanted:  # Lines are taken in their order.
                break
            if isinstance(each, Refusal) and lines.must_wait(each.error, batch):
                if not prepared:
                    raise each.error
                break
            prepared.append((line, each))
            choices += each.params.choice_count(len(each.prompts)) if isinstance(each, PreparedRequest) else 0
            if time.thread_time() > until or choices > 8 * LINES_AT_ONCE:
                break
        return prepared


def _caller_of(batch: Batch) -> Caller | None:
    """The caller who created the batch, or None if their key or login no longer works."""
    if batch.key is None:
        needs_no_key = batch.user.is_staff or batch.user.get_username() == settings.REINS_LOCAL_USER
        return Caller(batch.user) if batch.user.is_active and needs_no_key else None
    return Caller(batch.user, batch.key) if ApiKey.objects.working().filter(pk=batch.key.pk).exists() else None


def _note_waiting(batch: Batch, error: ApiError | None) -> None:
    batches.in_progress(Batch.objects.filter(pk=batch.pk)).update(waiting=error and error.message)
    if isinstance(error, OverLimitError):
        error.allowance.announce(batch.user_id, batch.team_id)


def _as_fault(error: ApiError) -> dict[str, Any]:
    return {"code": error.code, "line": None, "message": error.message, "param": None}


def _write(write: Callable[..., Any], *args: Any) -> Any:
    return writer.submit(write, *args).result()


async def _rest(wake: asyncio.Event, seconds: float) -> None:
    with suppress(TimeoutError):
        async with asyncio.timeout(seconds):
            await wake.wait()
