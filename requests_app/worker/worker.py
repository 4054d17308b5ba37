"""An engine process's only writer: it claims requests, commits their output, and sends heartbeats."""

import logging
import math
import time
from collections import deque
from collections.abc import Collection, Iterator
from contextlib import suppress
from dataclasses import replace
from typing import Any

from django.db import DatabaseError, InterfaceError
from django.db.models.functions import Coalesce, Now

from inference.interface.backend import EngineRequest
from inference.interface.errors import SequenceError
from inference.interface.fairness import Capacity
from inference.interface.output import EngineFailure
from requests_app.core import database, json_text, notices
from requests_app.core.supervision import Assignment, Shutdown
from requests_app.lifecycle import bodies, sql, transitions
from requests_app.lifecycle.announcing import Watchers
from requests_app.lifecycle.changes import Claim, Progress
from requests_app.lifecycle.chunks import chunk_data
from requests_app.lifecycle.heartbeat import BEAT_SECONDS, Heartbeat
from requests_app.models import ModelRevision, Process, Request
from requests_app.worker.claimer import Claimer
from requests_app.worker.controller import Controller
from requests_app.worker.job import Job
from requests_app.worker.mailbox import EngineMailbox
from requests_app.worker.messages import EngineStats
from requests_app.worker.meter import Meter
from requests_app.worker.residency import Residency

FLUSH_SECONDS = 0.05  # how long a token may wait to share a commit, unless it is a first or a last one
SLICE_SECONDS = 0.02  # the processor time that the jobs' tasks get between two flushes
REST_SECONDS = 0.01  # between two slices, the process's other threads have the GIL for this long

log = logging.getLogger(__name__)


class Worker:
    def __init__(
        self, mailbox: EngineMailbox, model: str, shutdown: Shutdown, assignment: Assignment | None = None, **names: Any
    ) -> None:
        """`names` are the `model_names` for its row, if it has any."""
        self._mailbox = mailbox
        self._shutdown = shutdown
        self._heartbeat = Heartbeat(Process.Kind.ENGINE, Process.State.LOADING, model=model, **names)
        self.row = self._heartbeat.row
        self.residency = assignment and Residency(assignment, self.row)
        self._meter = Meter(self.row)
        self._loaded_fields: dict[str, Any] = {}
        self.is_listed_as_loaded = False  # whether its row says so, and web processes therefore admit calls for it
        self._jobs: dict[str, Job] = {}  # by the key of their EngineRequest
        self._busy: dict[str, Job] = {}  # those that have a task
        self._unflushed: dict[str, Job] = {}  # those that have output which no progress has taken yet
        self._isolated: dict[str, Job] = {}
        self._to_submit: list[tuple[EngineRequest, int]] = []
        self._failures: dict[str, EngineFailure] = {}
        self._unwritten: list[Progress] = []  # kept until a commit has succeeded
        self._ended_ids: deque[str] = deque()
        self._watchers = Watchers()
        self._claimer = Claimer(self.row)
        self.controller = Controller(self.row, mailbox)
        self._flushed_at = 0.0  # when all of the output was last taken
        self._committed_at = self._claimed_at = self._beat_at = self._slice_at = 0.0
        self._claim_at = math.inf  # for a claim that has been put off, so that more requests share it
        self._vocabulary = bodies.ANY_VOCABULARY
        self._fault: str | None = None  # of its upstream, as its row has it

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
        if notice["type"] == "control":
            if notice["model"] == self.row.model:
                self.controller.look_again()
            return
        if notice["type"] == "queued":
            if self.row.model not in notice.get("models", [self.row.model]):
                return
            self._claimer.may_have_lines |= notice.get("lines", True)
            self._claimer.may_have_calls = True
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
            wake_at = min(self._beat_at, self._flush_at(), self._claim_at, self._claimer.retry_at)
            self._mailbox.worker_wake.wait(min(wake_at, self._slice_at if self._busy else wake_at) - time.monotonic())
            self._mailbox.worker_wake.clear()
            database.retry_until_available(self.run_once)
        self._mailbox.stop()

    def run_once(self) -> None:
        if self._ended_ids:
            self._drop_requests({self._ended_ids.popleft() for _ in range(len(self._ended_ids))})
        self._write()  # before collecting, so that while commits fail the results pile up and the model loop pauses
        if time.monotonic() >= self._flush_at():
            self._flush(everything=time.monotonic() >= self._flushed_at + FLUSH_SECONDS)
        if time.monotonic() >= self._beat_at or self._stats.fault != self._fault:
            self._beat()
        if self.controller.is_due:
            with database.tolerating("Following the model's control"):
                if self.controller.review(self._is_flushed):
                    self._claimer.may_have_calls = self._claimer.may_have_lines = True
        self._claim()
        if self._busy:
            self._run_tasks()
        self._review()

    def leave(self, loss: str | None) -> None:
        """Commits what is left, and requeues the unfinished requests. `loss` says what went wrong, if anything did."""
        self._write()
        self._flush(everything=True)
        if self.residency and self.residency.is_handing_over:
            self._heartbeat.beat(sequences=0, kv_tokens_used=0, **self.residency.fields)
        else:
            self._heartbeat.leave(loss)

    def _review(self) -> None:
        if self.residency:
            if self.residency.review(bool(self._jobs), self._claimer.may_have_calls, self.controller.has_work):
                self._beat_at = 0
            if self.residency.is_handing_over:
                self._shutdown.ask(0)

    @property
    def _stats(self) -> EngineStats:
        fault, stats = self.controller.fault, self._mailbox.stats
        return stats._replace(is_healthy=False, fault=fault) if fault else stats

    def _is_flushed(self) -> bool:
        """Whether all that the model loop has reported is committed."""
        is_serializing = any(job.params for job in self._busy.values())
        return not (self._mailbox.has_output or self._unflushed or self._unwritten or self._failures or is_serializing)

    def _interval(self) -> float:
        return min(FLUSH_SECONDS, database.commit_interval(len(self._jobs)))

    def _flush_at(self) -> float:
        """A first token, a last token and a failure wait only for the interval between commits."""
        if self._mailbox.has_urgent or self._failures or self._unflushed:
            return self._committed_at + self._interval()
        return self._flushed_at + FLUSH_SECONDS if self._mailbox.has_output else math.inf

    def _flush(self, everything: bool) -> None:
        self._committed_at = time.monotonic()
        self._flushed_at = self._committed_at if everything else self._flushed_at
        outputs, failures = self._mailbox.take_results(everything)
        self._failures.update((failure.key, failure) for failure in failures)
        jobs, self._unflushed = self._unflushed, {}
        for output in outputs:
            if job := self._jobs.get(output.key):
                job.add(output)
                jobs[output.key] = job
        for job in jobs.values():
            if not (job.task or job.has_lost_output) and (progress := job.take_progress()):
                if progress.is_large:
                    self._begin(job, self._serialize(progress))
                else:
                    self._unwritten.append(progress)
        self._write()
        for key, failure in list(self._failures.items()):
            if key in self._busy:  # its last output is still being serialized, and has the counts
                continue
            if key in self._jobs:
                self._record_failure(self._jobs[key], failure)
            del self._failures[key]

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
        refused = set(transitions.append(self.row, batch, self._watchers))
        now, ended = time.monotonic(), []
        for progress in batch:
            if progress not in refused:
                self._meter.commits.append((now, progress))
            if progress.complete or progress in refused:
                ended.append(progress.claim.key)
            elif progress.clears_failures and (job := self._isolated.pop(progress.claim.key, None)):
                job.isolated = False
        self._drop(ended)

    def _record_failure(self, job: Job, failure: EngineFailure) -> None:
        request = job.claim.request
        with database.tolerating(f"Recording the failure of {request.public_id}") as errors:
            if seconds := self._claimer.routing.end_attempt(request, failure):
                self._claimer.avoided[request.pk] = time.monotonic() + seconds
        if errors:
            self._claimer.stuck.add(request.pk)
        self._drop([job.claim.key])

    def _claim(self) -> None:
        self._claim_at = math.inf
        self._claimer.review()
        if not (self._mailbox.capacity and self.controller.may_claim):  # in this order, as the engine starts
            return
        # A line of a batch may wait long for its first token, so its isolation keeps only other lines out.
        if self._shutdown.asked or not all(job.claim.request.batch_id for job in self._isolated.values()):
            return
        if (capacity := self._capacity()) and self._claimer.wants_calls(capacity):
            if time.monotonic() < (due := self._claimed_at + self._interval()):
                self._claim_at = due
                return
            self._claimed_at = time.monotonic()
            self._add_jobs(self._claimer.calls(capacity, self.controller.last_request), capacity.sequences)
        takes_lines = self.controller.last_request is None and not self._isolated
        if self._claimer.may_have_lines and takes_lines and (capacity := self._capacity()):
            self._add_jobs(self._claimer.lines(capacity.spare), capacity.spare)

    def _add_jobs(self, claimed: list[Claim], slots: int) -> None:
        # If this engine was presumed dead, it still has a request's last attempt.
        if resumed := [claim.request for claim in claimed if claim.request.attempts > 1]:
            self._drop_requests({request.public_id for request in resumed})
        for request in resumed:
            log.info("Resuming %s after %d tokens", request.public_id, request.completion_tokens)
        for claim in claimed:
            job = self._jobs[claim.key] = Job(claim, slots)
            self._begin(job, self._read(job))
            if job.isolated:
                self._isolated[claim.key] = job
        if claimed and self._claimer.may_have_calls:
            self._claim_at = self._claimed_at + self._interval()

    def _capacity(self) -> Capacity | None:
        """The engine's capacity, less what the requests that are still being read will take."""
        capacity = self._mailbox.capacity
        for job in self._busy.values():
            if capacity and not job.params:
                priority, owner = job.claim.request.rank_in_engine
                capacity = capacity.after(priority, len(job.claim.choices), job.claim.tokens, owner)
        return capacity

    def _begin(self, job: Job, task: Iterator[None]) -> None:
        job.task, job.task_seconds = task, 0
        self._busy[job.claim.key] = job

    def _run_tasks(self) -> None:
        """Runs a slice of the jobs' tasks. Those that have had the least time go first, so a short one ends at once."""
        has_rested = time.monotonic() >= self._slice_at
        jobs = [job for job in self._busy.values() if has_rested or not job.task_seconds]
        if not jobs:
            return
        until = time.thread_time() + SLICE_SECONDS
        try:
            for job in sorted(jobs, key=lambda job: job.task_seconds):
                if self._run_task(job, until) >= until:
                    break
        finally:
            if self._to_submit:
                self._mailbox.submit(self._to_submit)
                self._to_submit = []
        if has_rested:
            self._slice_at = time.monotonic() + REST_SECONDS
        self._write()

    def _run_task(self, job: Job, until: float) -> float:
        """Returns the thread's time at which it stopped."""
        assert job.task
        started, key = time.thread_time(), job.claim.key
        with database.tolerating(f"Reading or serializing {key}") as errors:
            for _ in job.task:
                if (now := time.thread_time()) >= until:
                    job.task_seconds += now - started
                    return now
        job.task = None
        del self._busy[key]
        if errors:
            job.has_lost_output = True
            self._failures[key] = _internal_failure(key, "read this request or serialize its output")
        if job.has_unflushed and not errors:
            self._unflushed[key] = job
        return time.thread_time()

    def _read(self, job: Job) -> Iterator[None]:
        try:
            adapter = self.controller.adapter_key(job.claim.request.adapter_id)
            work = yield from bodies.read(job.claim, self._vocabulary, adapter)
        except SequenceError as error:
            self._failures[job.claim.key] = error.as_failure(job.claim.key)
            return
        except Exception:
            job.task = self._read(job)  # after an outage, it starts again
            raise
        job.start(work.params)
        self._to_submit.append((work, job.claim.tokens))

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
        stats, fields = self._stats, dict(self._loaded_fields)
        if "kv_tokens_total" in fields:
            kv_share = stats.kv_tokens_used / (fields["kv_tokens_total"] or 1)
            with database.tolerating("Storing a reading"):
                fields |= self._meter.beat(kv_share, self._mailbox.take_gaps())
        fields |= {"sequences": stats.sequences, "kv_tokens_used": stats.kv_tokens_used, "unable_since": None}
        fields |= self.residency.fields if self.residency else {}
        fields |= {"error": stats.fault} if stats.fault or self._fault else {}
        if not stats.is_healthy:
            fields |= {"state": Process.State.LOADING, "unable_since": Coalesce("unable_since", Now())}
        if self._shutdown.asked and fields.get("state") != Process.State.FAILED:
            fields["state"] = Process.State.STOPPING
        self._heartbeat.beat(**fields)
        self.is_listed_as_loaded |= fields.get("state") == Process.State.READY
        self._beat_at = time.monotonic() + (self.residency.beat_seconds if self.residency else BEAT_SECONDS)
        self._fault = stats.fault
        self._claimer.routing.review(stats.fault)
        self._claimer.poll()
        self.controller.poll()
        if self.controller.fault:  # Its requests cannot go on here.
            self._drop(list(self._jobs))
        self._reconcile()

    def _reconcile(self) -> None:
        """Makes the jobs and the database agree, in case a notice or the answer to a commit was lost."""
        recorded = {public_id for pk, public_id in sql.RUNNING.run(self.row.pk) if pk not in self._claimer.stuck}
        known = {job.claim.request.public_id for job in self._jobs.values()}
        self._drop_requests(known - recorded)
        if unknown := recorded - known:
            transitions.separately(
                transitions.requeue, Request.objects.running_on(self.row).filter(public_id__in=unknown)
            )

    def _drop_requests(self, public_ids: Collection[str]) -> None:
        if public_ids:
            self._drop([key for key, job in self._jobs.items() if job.claim.request.public_id in public_ids])

    def _drop(self, keys: list[str]) -> None:
        for key in keys:
            for jobs in self._busy, self._unflushed, self._isolated:
                jobs.pop(key, None)
            if (job := self._jobs.pop(key, None)) and job.claim.request.batch_id:
                self._claimer.may_have_lines = True  # another line may have waited for its money
        if keys:
            self._mailbox.drop(keys)


def _internal_failure(key: str, action: str) -> EngineFailure:
    return EngineFailure(key, "final", f"The engine could not {action}. Its log has the cause.", "engine_error")
