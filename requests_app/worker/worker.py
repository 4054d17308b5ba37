"""An engine process's only writer: it claims requests, commits their output, and sends heartbeats."""

import logging
import time
from collections import deque
from collections.abc import Callable, Collection, Iterator
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import Any

from django.db import DatabaseError, InterfaceError
from django.db.models.functions import Coalesce, Now

from inference.interface.errors import SequenceError
from inference.interface.fairness import Capacity
from inference.interface.output import EngineFailure
from requests_app.core import database, json_text, notices
from requests_app.core.errors import ApiError
from requests_app.core.supervision import Assignment, Shutdown
from requests_app.lifecycle import bodies, queue, transitions
from requests_app.lifecycle.announcing import Watchers
from requests_app.lifecycle.changes import Claim, Progress
from requests_app.lifecycle.chunks import chunk_data
from requests_app.lifecycle.heartbeat import BEAT_SECONDS, Heartbeat
from requests_app.models import ModelRevision, Process, Request
from requests_app.models.requests import RequestQuerySet
from requests_app.worker.job import Job
from requests_app.worker.meter import Meter
from requests_app.worker.model_loop import EngineMailbox
from requests_app.worker.residency import Residency

FLUSH_SECONDS = 0.05  # how long a token may wait to share a commit, unless it is a first or a last one
SLICE_SECONDS = 0.02  # the processor time that the jobs' tasks get between two flushes
REST_SECONDS = 0.01  # between two slices, the model loop has the GIL to itself for this long
MOST_AVOIDED = 256  # while its upstream has refused this many requests, an engine claims no others

log = logging.getLogger(__name__)


class Worker:
    def __init__(
        self, mailbox: EngineMailbox, model: str, shutdown: Shutdown, assignment: Assignment | None = None
    ) -> None:
        self._mailbox = mailbox
        self._shutdown = shutdown
        aliases = assignment and assignment.aliases
        self._heartbeat = Heartbeat(Process.Kind.ENGINE, Process.State.LOADING, model=model, aliases=aliases)
        self.row = self._heartbeat.row
        self.residency = assignment and Residency(assignment, self.row)
        self._meter = Meter(self.row)
        self._loaded_fields: dict[str, Any] = {}
        self._jobs: dict[str, Job] = {}  # by the key of their EngineRequest
        self._failures: dict[str, EngineFailure] = {}
        self._unwritten: list[Progress] = []  # kept until a commit has succeeded
        self._ended_ids: deque[str] = deque()
        self._watchers = Watchers()
        self._maybe_queued = self._maybe_lines = True  # whether calls, and lines of batches, may be waiting
        self._refused: dict[int | None, float] = {}  # the users whom the engine refused at the last look at the queue
        self._flush_at: float | None = None
        self._flushed_at = self._beat_at = self._slice_at = 0.0
        self._vocabulary = bodies.ANY_VOCABULARY
        lines = Request.objects.filter(model=model, batch__isnull=False).starting_from(Request.objects.queued())
        self._queued_line = database.CompiledQuery(lines.values_list("pk")[:1])
        self._stuck: set[int] = set()  # requests of which the database refuses every change, so they are passed over
        self._avoided: dict[int, float] = {}  # requests that its upstream has refused, with when to try each again

    # Other threads call these.

    def mark_ready(self, revision: ModelRevision, vocabulary: int = bodies.ANY_VOCABULARY, **fields: Any) -> None:
        """The model is loaded. `fields` are for the engine's row."""
        self.row.revision, self._vocabulary = revision, vocabulary
        self._loaded_fields = fields | {"revision": revision, "state": Process.State.READY}
        if self.residency:
            self.residency.mark_ready()
        self._beat_at = 0
        self._mailbox.worker_wake.set()

    async def listen(self) -> None:
        async for notice in notices.listen(notices.ENGINES):
            self.on_notice(notice)

    def on_notice(self, notice: dict[str, Any]) -> None:
        if notice["type"] == "watch":
            self._watchers.add(notice["web"], notice["ids"])
            return
        if notice["type"] == "queued":
            if self.row.model not in notice.get("models", [self.row.model]):
                return
            self._maybe_queued = True
            self._maybe_lines |= notice.get("lines", True)
        else:
            self._ended_ids.extend(notice["ids"])
        self._mailbox.worker_wake.set()

    def keep_house(self) -> None:
        """It has a thread of its own, since it may end thousands of requests, and no flush should wait for that."""
        while not self._shutdown.due:
            time.sleep(BEAT_SECONDS)
            with suppress(DatabaseError, InterfaceError), database.tolerating("Housekeeping"):  # `run` logs an outage
                database.refresh()
                self._heartbeat.run_housekeeping()

    def run(self) -> None:
        """Runs until it has been asked to stop, and its requests have ended or the time to drain is up."""
        while not (self._shutdown.due or (self._shutdown.asked and not self._jobs)):
            slice_at = self._slice_at if any(job.task for job in self._jobs.values()) else self._beat_at
            wake_at = min(self._beat_at, self._flush_at or slice_at, slice_at, *self._avoided.values())
            self._mailbox.worker_wake.wait(wake_at - time.monotonic())
            self._mailbox.worker_wake.clear()
            database.retry_until_available(self.run_once)
        self._mailbox.stop()

    def run_once(self) -> None:
        if self._ended_ids:
            self._drop_requests({self._ended_ids.popleft() for _ in range(len(self._ended_ids))})
        self._write()  # before collecting, so that while commits fail the results pile up and the model loop pauses
        if self._mailbox.has_output and self._flush_at is None:
            self._flush_at = self._flushed_at + FLUSH_SECONDS
        if self._mailbox.has_urgent or (self._flush_at is not None and time.monotonic() >= self._flush_at):
            self._collect()
            self._flush()
        if time.monotonic() >= self._beat_at:
            self._beat()
        # A line of a batch may wait long for its first token, so its isolation keeps only other lines out.
        isolated = [job.claim.request for job in self._jobs.values() if job.isolated]
        if not self._shutdown.asked and all(request.batch_id for request in isolated):
            self._claim()
            if not any(job.isolated for job in self._jobs.values()):
                self._claim_lines()
        self._run_tasks()
        self._review()

    def leave(self, loss: str | None) -> None:
        """Commits what is left, and requeues the unfinished requests. `loss` says what went wrong, if anything did."""
        self._write()
        self._collect()
        self._flush()
        if self.residency and self.residency.is_handing_over:
            self._heartbeat.beat(sequences=0, kv_tokens_used=0, **self.residency.fields)
        else:
            self._heartbeat.leave(loss)

    def _review(self) -> None:
        if due := [pk for pk, until in self._avoided.items() if until <= time.monotonic()]:
            self._maybe_queued = self._maybe_lines = True
            self._mailbox.worker_wake.set()
            for pk in due:
                del self._avoided[pk]
        if self.residency:
            if self.residency.review(bool(self._jobs), self._maybe_queued):
                self._beat_at = 0
            if self.residency.is_handing_over:
                self._shutdown.ask(0)

    def _collect(self) -> None:
        results = self._mailbox.take_results(everything=True)
        for failure in results.failures:
            self._failures[failure.key] = failure
        for output in results.outputs:
            if job := self._jobs.get(output.key):
                job.add(output)

    def _flush(self) -> None:
        self._flushed_at, expects_more = time.monotonic(), False
        for job in self._jobs.values():
            if not (job.task or job.has_lost_output) and (progress := job.take_progress()):
                expects_more |= not progress.complete
                if progress.is_large:
                    job.task, job.task_seconds = self._serialize(progress), 0
                else:
                    self._unwritten.append(progress)
        self._write()
        for key, failure in list(self._failures.items()):
            if key in self._jobs:
                self._record_failure(self._jobs[key], failure)
            del self._failures[key]
        self._flush_at = self._flushed_at + FLUSH_SECONDS if expects_more else None

    def _write(self) -> None:
        """If the batch cannot be stored, each request gets a commit of its own, and only those at fault fail."""
        if len(self._unwritten) > 1:
            with database.tolerating("A flush"):
                self._commit(self._unwritten)
                self._unwritten = []
        while self._unwritten:
            key = self._unwritten[0].claim.key
            with database.tolerating(f"Storing the output of {key}") as errors:
                self._commit(self._unwritten[:1])
            if errors and key in self._jobs:
                self._record_failure(self._jobs[key], _internal_failure(key, "store this request's output"))
            del self._unwritten[0]

    def _commit(self, batch: list[Progress]) -> None:
        refused = transitions.append(self.row, batch, self._watchers)
        for progress in batch:
            key = progress.claim.key
            if progress not in refused:
                self._meter.commits.append((time.monotonic(), progress))
            if progress.complete or progress in refused:
                self._drop(key)
            elif progress.clears_failures and key in self._jobs:
                self._jobs[key].isolated = False

    def _record_failure(self, job: Job, failure: EngineFailure) -> None:
        request = job.claim.request
        attempt = Request.objects.running_on(self.row).filter(pk=request.pk, attempts=request.attempts)
        with database.tolerating(f"Recording the failure of {request.public_id}") as errors:
            if failure.kind == "final":
                transitions.fail(attempt, ApiError(failure.code, failure.message))
            elif failure.kind == "suspect":
                transitions.lose(attempt, failure.message)
            else:
                if failure.retry_after:
                    self._avoided[request.pk] = time.monotonic() + failure.retry_after
                transitions.requeue(attempt, failure.message)
        if errors:
            self._stuck.add(request.pk)
        self._drop(job.claim.key)

    def _claim(self) -> None:
        capacity = self._capacity()
        if capacity is None or capacity.is_closed or not (self._maybe_queued or capacity.refused != self._refused):
            return
        if len(self._avoided) >= MOST_AVOIDED:
            return
        self._maybe_queued = False  # before the query, so that a notice that comes during it is not lost
        self._refused = capacity.refused
        others = self._not_passed_over()
        claimable = queue.claimable(others.queued().filter(self.row.can_serve, batch=None), capacity)
        if not claimable.exists():
            return  # unlike a claim, that query needs no write lock
        self._maybe_queued = True
        with database.tolerating("A claim") as errors:
            claimed = transitions.claim(self.row, capacity, others)
        if errors:
            claimed = self._claim_one(claimable, capacity.sequences, partial(transitions.claim, self.row, capacity))
        self._add_jobs(claimed, capacity.sequences)

    def _claim_lines(self) -> None:
        capacity = self._capacity()
        if not (self._maybe_lines and capacity and capacity.spare > 0 and len(self._avoided) < MOST_AVOIDED):
            return
        self._maybe_lines, others = False, self._not_passed_over()
        if not self._queued_line.run():
            return
        claim = partial(transitions.claim_lines, self.row, capacity.spare)
        with database.tolerating("A claim") as errors:
            claimed = claim(others)
        if errors:
            claimed = self._claim_one(others.queued().filter(self.row.can_serve, batch__isnull=False), 1, claim)
        self._maybe_lines |= bool(claimed)
        self._add_jobs(claimed, capacity.spare)

    def _not_passed_over(self) -> RequestQuerySet:
        passed_over = self._stuck | self._avoided.keys()
        return Request.objects.exclude(pk__in=passed_over) if passed_over else Request.objects.all()

    def _add_jobs(self, claimed: list[Claim], places: int) -> None:
        for claim in claimed:
            request = claim.request
            if request.attempts > 1:
                log.info("Resuming %s after %d tokens", request.public_id, request.completion_tokens)
                self._drop_requests({request.public_id})  # if this engine was presumed dead, it has the last attempt
            job = self._jobs[claim.key] = Job(claim, places)
            job.task = self._read(job)

    def _claim_one(
        self, claimable: RequestQuerySet, places: int, claim: Callable[[RequestQuerySet], list[Claim]]
    ) -> list[Claim]:
        """Tries the first requests one at a time, and fails those that cannot be claimed."""
        first = claimable.order_by(*queue.ORDER).values_list("pk", flat=True)
        for pk in first[: max(0, places) + queue.EXTRA_CANDIDATES]:
            alone = Request.objects.filter(pk=pk)
            with database.tolerating("Claiming one request") as errors:
                if claimed := claim(alone):
                    self._mailbox.worker_wake.set()  # the others are claimed in the next rounds
                    return claimed
            if errors and not transitions.fail_as_faulty(alone.queued()):
                self._stuck.add(pk)
        return []

    def _capacity(self) -> Capacity | None:
        """The engine's capacity, less what the requests that are still being read will take."""
        capacity = self._mailbox.capacity
        for job in self._jobs.values():
            if capacity and not job.params:
                priority, owner = job.claim.request.rank_in_engine
                capacity = capacity.after(priority, len(job.claim.choices), job.claim.tokens, owner)
        return capacity

    def _run_tasks(self) -> None:
        """Runs a slice of the jobs' tasks. Those that have had the least time go first, so a short one ends at once."""
        has_rested = time.monotonic() >= self._slice_at
        jobs = [job for job in self._jobs.values() if job.task and (has_rested or not job.task_seconds)]
        if not jobs:
            return
        until = time.thread_time() + SLICE_SECONDS
        for job in sorted(jobs, key=lambda job: job.task_seconds):
            self._run_task(job, until)
            if time.thread_time() >= until:
                break
        if has_rested:
            self._slice_at = time.monotonic() + REST_SECONDS
        self._write()

    def _run_task(self, job: Job, until: float) -> None:
        assert job.task
        started, key = time.thread_time(), job.claim.key
        with database.tolerating(f"Reading or serializing {key}") as errors:
            for _ in job.task:
                if (now := time.thread_time()) >= until:
                    job.task_seconds += now - started
                    return
        job.task = None
        if errors:
            job.has_lost_output = True
            self._failures[key] = _internal_failure(key, "read this request or serialize its output")
        if job.has_unflushed or key in self._failures:
            self._flush_at = time.monotonic()

    def _read(self, job: Job) -> Iterator[None]:
        try:
            work = yield from bodies.read(job.claim, self._vocabulary)
        except SequenceError as error:
            self._failures[job.claim.key] = error.as_failure(job.claim.key)
            return
        except Exception:
            job.task = self._read(job)  # after an outage, it starts again
            raise
        job.params = work.params
        self._mailbox.submit([(work, job.claim.tokens)])

    def _serialize(self, progress: Progress) -> Iterator[None]:
        serialized = {}
        for output in progress.outputs:
            parts = []
            for part in json_text.pieces(chunk_data(output.tokens, output.texts, output.marks)):
                parts.append(part)
                yield
            serialized[progress.claim.choice_pks[output.index]] = "".join(parts)
        self._unwritten.append(replace(progress, serialized=serialized))

    def _beat(self) -> None:
        stats, fields = self._mailbox.stats, dict(self._loaded_fields)
        if "kv_tokens_total" in fields:
            kv_share = stats.kv_tokens_used / (fields["kv_tokens_total"] or 1)
            with database.tolerating("Storing a reading"):
                fields |= self._meter.beat(kv_share, self._mailbox.take_gaps())
        fields |= {"sequences": stats.sequences, "kv_tokens_used": stats.kv_tokens_used, "unable_since": None}
        fields |= self.residency.fields if self.residency else {}
        if not stats.is_healthy:
            fields |= {"state": Process.State.LOADING, "unable_since": Coalesce("unable_since", Now())}
        if self._shutdown.asked and fields.get("state") != Process.State.FAILED:
            fields["state"] = Process.State.STOPPING
        self._heartbeat.beat(**fields)
        self._beat_at = time.monotonic() + (self.residency.beat_seconds if self.residency else BEAT_SECONDS)
        self._maybe_queued = self._maybe_lines = True
        self._reconcile()

    def _reconcile(self) -> None:
        """Makes the jobs and the database agree, in case a notice or the answer to a commit was lost."""
        running = Request.objects.running_on(self.row).exclude(pk__in=self._stuck)
        recorded = set(running.values_list("public_id", flat=True))
        known = {job.claim.request.public_id for job in self._jobs.values()}
        self._drop_requests(known - recorded)
        if self._avoided:
            live = Request.objects.live().filter(pk__in=self._avoided).values_list("pk", flat=True)
            self._avoided = {pk: self._avoided[pk] for pk in live}
        if unknown := recorded - known:
            transitions.separately(transitions.requeue, running.filter(public_id__in=unknown))

    def _drop_requests(self, public_ids: Collection[str]) -> None:
        for key in [key for key, job in self._jobs.items() if job.claim.request.public_id in public_ids]:
            self._drop(key)

    def _drop(self, key: str) -> None:
        if job := self._jobs.pop(key, None):
            self._mailbox.drop([key])
            self._maybe_lines |= job.claim.request.batch_id is not None  # another line may have waited for its money


def _internal_failure(key: str, action: str) -> EngineFailure:
    return EngineFailure(key, "final", f"The engine could not {action}. Its log has the cause.", "engine_error")
