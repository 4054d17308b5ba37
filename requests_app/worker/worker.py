"""An engine process's only writer: it claims requests, commits their output, and sends heartbeats."""

import logging
import time
from collections import deque
from collections.abc import Collection
from typing import Any

from django.db.models.functions import Coalesce, Now

from inference.interface.output import EngineFailure, EngineOutput
from requests_app.core import database, notices
from requests_app.core.errors import ApiError
from requests_app.core.supervision import Shutdown
from requests_app.lifecycle import queue, transitions
from requests_app.lifecycle.changes import Claim, Progress
from requests_app.lifecycle.heartbeat import BEAT_SECONDS, Heartbeat
from requests_app.models import ModelRevision, Process, Request
from requests_app.worker.meter import Meter
from requests_app.worker.model_loop import EngineMailbox, is_urgent

FLUSH_SECONDS = 0.05  # how long a token may wait to share a commit, unless it is a first or a last one

log = logging.getLogger(__name__)


class Job:
    """One attempt at a request, with the output that has not been flushed yet."""

    def __init__(self, claim: Claim, free_sequences: int) -> None:
        request, choices = claim.request, claim.work.choices
        self.claim = claim
        # A request that may have crashed an engine is isolated: nothing more is claimed, so that another crash can be
        # blamed on it. That ends once each of its choices that can run now has committed a token.
        self.isolated = request.losses > 0
        self._choices_to_clear = max(1, min(free_sequences, len(choices)))
        self._unfinished = len(choices)
        self._pieces, self._tokens = request.pieces, request.completion_tokens
        self._token_counts = {choice.index: choice.token_count for choice in choices}
        self._is_estimate: dict[int, bool] = {}  # for each choice that has had output in this attempt
        self._cached: dict[int, int] = {}  # the cached tokens of each prompt's first choice to run, by choice
        self._first_choices: dict[int, int] = {}  # those choices, by prompt
        self._output_at: dict[int, float] = {}
        self._unflushed: dict[int, EngineOutput] = {}

    def add(self, output: EngineOutput) -> float | None:
        """Returns the seconds since the choice's previous output in this attempt."""
        before, self._output_at[output.index] = self._output_at.get(output.index), output.at
        if (earlier := self._unflushed.setdefault(output.index, output)) is not output:
            earlier.extend(output)
        return before and output.at - before

    def take_progress(self) -> Progress | None:
        outputs, self._unflushed = list(self._unflushed.values()), {}
        if not outputs:
            return None
        request, tokens_before = self.claim.request, self._tokens
        for output in outputs:
            self._pieces += len(output.tokens)
            self._tokens += output.token_count - self._token_counts[output.index]
            self._token_counts[output.index] = output.token_count
            self._is_estimate[output.index] = output.is_estimate
            self._unfinished -= output.finish_reason is not None
            if self._first_choices.setdefault(output.index // self.claim.work.params.n, output.index) == output.index:
                self._cached[output.index] = output.cached_tokens
        return Progress(
            self.claim,
            outputs,
            self._pieces,
            self._tokens,
            cached_tokens=request.cached_tokens if request.pieces else sum(self._cached.values()),
            complete=not self._unfinished,
            clears_failures=self.isolated and len(self._output_at) >= self._choices_to_clear,
            is_estimate=request.counts_estimated or any(self._is_estimate.values()),
            new_tokens=self._tokens - tokens_before,
        )


class Worker:
    def __init__(self, mailbox: EngineMailbox, model: str, shutdown: Shutdown) -> None:
        self._mailbox = mailbox
        self._shutdown = shutdown
        self._heartbeat = Heartbeat(Process.Kind.ENGINE, Process.State.LOADING, model=model)
        self.row = self._heartbeat.row
        self._meter = Meter(self.row)
        self._loaded_fields: dict[str, Any] = {}
        self._jobs: dict[str, Job] = {}  # by the key of their EngineRequest
        self._failures: dict[str, EngineFailure] = {}
        self._unwritten: list[Progress] = []  # kept until a commit has succeeded
        self._ended_ids: deque[str] = deque()
        self._maybe_queued = True
        self._refused: dict[int | None, float] = {}  # the users whom the engine refused at the last look at the queue
        self._flush_at: float | None = None
        self._flushed_at = self._beat_at = 0.0

    # Other threads call these three.

    def mark_ready(self, revision: ModelRevision, **fields: Any) -> None:
        """The model is loaded. `fields` are for the engine's row."""
        self.row.revision = revision
        self._loaded_fields = fields | {"revision": revision, "state": Process.State.READY}
        self._beat_at = 0
        self._mailbox.worker_wake.set()

    async def listen(self) -> None:
        async for notice in notices.listen(notices.ENGINES):
            self.on_notice(notice)

    def on_notice(self, notice: dict[str, Any]) -> None:
        if notice["type"] == "queued":
            self._maybe_queued = True
        else:
            self._ended_ids.extend(notice["ids"])
        self._mailbox.worker_wake.set()

    def run(self) -> None:
        """Runs until it has been asked to stop, and its requests have ended or the time to drain is up."""
        while not (self._shutdown.due or (self._shutdown.asked and not self._jobs)):
            self._mailbox.worker_wake.wait(min(self._beat_at, self._flush_at or self._beat_at) - time.monotonic())
            self._mailbox.worker_wake.clear()
            self._mailbox.worker_is_due = False
            database.retry_until_available(self.run_once)
            self._mailbox.worker_is_due = self._flush_at is not None and not self._maybe_queued
        self._mailbox.stop()

    def run_once(self) -> None:
        if self._ended_ids:
            self._drop_requests({self._ended_ids.popleft() for _ in range(len(self._ended_ids))})
        self._write()  # before collecting, so that while commits fail the results pile up and the model loop pauses
        self._collect()
        if self._flush_at is not None and time.monotonic() >= self._flush_at:
            self._flush()
        if time.monotonic() >= self._beat_at:
            self._beat()
        if not self._shutdown.asked and not any(job.isolated for job in self._jobs.values()):
            self._claim()

    def leave(self, loss: str | None) -> None:
        """Commits what is left, and requeues the unfinished requests. `loss` says what went wrong, if anything did."""
        self._write()
        self._collect()
        self._flush()
        self._heartbeat.leave(loss)

    def _collect(self) -> None:
        results = self._mailbox.take_results()
        urgent = is_urgent(results)
        for failure in results.failures:
            self._failures[failure.key] = failure
        for output in results.outputs:
            if job := self._jobs.get(output.key):
                if (gap := job.add(output)) is not None:
                    self._meter.gaps.append(gap)
                urgent = urgent or job.isolated
        if urgent:
            self._flush_at = time.monotonic()
        elif results.outputs and self._flush_at is None:
            self._flush_at = self._flushed_at + FLUSH_SECONDS

    def _flush(self) -> None:
        self._flushed_at = time.monotonic()
        self._unwritten = [progress for job in self._jobs.values() if (progress := job.take_progress())]
        expects_more = any(not progress.complete for progress in self._unwritten)
        self._write()
        for key, failure in list(self._failures.items()):
            if job := self._jobs.get(key):
                self._record_failure(job.claim.request, failure)
                self._drop(key)
            del self._failures[key]
        self._flush_at = self._flushed_at + FLUSH_SECONDS if expects_more else None

    def _write(self) -> None:
        if not self._unwritten:
            return
        refused = transitions.append(self.row, self._unwritten)
        for progress in self._unwritten:
            key = progress.claim.work.key
            if progress not in refused:
                self._meter.commits.append((time.monotonic(), progress))
            if progress.complete or progress in refused:
                self._drop(key)
            elif progress.clears_failures and key in self._jobs:
                self._jobs[key].isolated = False
        self._unwritten = []

    def _record_failure(self, request: Request, failure: EngineFailure) -> None:
        attempt = Request.objects.running_on(self.row).filter(pk=request.pk, attempts=request.attempts)
        if failure.kind == "final":
            transitions.fail(attempt, ApiError(failure.code, failure.message))
        elif failure.kind == "suspect":
            transitions.lose(attempt, failure.message)
        else:
            transitions.requeue(attempt, failure.message)

    def _claim(self) -> None:
        capacity = self._mailbox.capacity
        if capacity is None or capacity.is_closed or not (self._maybe_queued or capacity.refused != self._refused):
            return
        self._maybe_queued = False  # before the query, so that a notice that comes during it is not lost
        self._refused = capacity.refused
        if not queue.claimable(Request.objects.queued().filter(self.row.can_serve), capacity).exists():
            return  # unlike a claim, that query needs no write lock
        self._maybe_queued = True
        for claim in transitions.claim(self.row, capacity):
            request = claim.request
            if request.attempts > 1:
                log.info("Resuming %s after %d tokens", request.public_id, request.completion_tokens)
                self._drop_requests({request.public_id})  # if this engine was presumed dead, it has the last attempt
            self._jobs[claim.work.key] = Job(claim, capacity.sequences)
            self._mailbox.add(claim.work, tokens=request.prompt_tokens + request.completion_tokens)

    def _beat(self) -> None:
        stats, fields = self._mailbox.stats, dict(self._loaded_fields)
        if "kv_tokens_total" in fields:
            fields |= self._meter.beat(stats.kv_tokens_used / (fields["kv_tokens_total"] or 1))
        fields |= {"sequences": stats.sequences, "kv_tokens_used": stats.kv_tokens_used, "unable_since": None}
        if not stats.is_healthy:
            fields |= {"state": Process.State.LOADING, "unable_since": Coalesce("unable_since", Now())}
        if self._shutdown.asked:
            fields["state"] = Process.State.STOPPING
        self._heartbeat.beat(**fields)
        self._beat_at = time.monotonic() + BEAT_SECONDS
        self._maybe_queued = True
        self._heartbeat.run_housekeeping()
        self._reconcile()

    def _reconcile(self) -> None:
        """Makes the jobs and the database agree, in case a notice or the answer to a commit was lost."""
        running = Request.objects.running_on(self.row)
        recorded = set(running.values_list("public_id", flat=True))
        known = {job.claim.request.public_id for job in self._jobs.values()}
        self._drop_requests(known - recorded)
        if unknown := recorded - known:
            transitions.requeue(running.filter(public_id__in=unknown))

    def _drop_requests(self, public_ids: Collection[str]) -> None:
        for key in [key for key, job in self._jobs.items() if job.claim.request.public_id in public_ids]:
            self._drop(key)

    def _drop(self, key: str) -> None:
        if self._jobs.pop(key, None):
            self._mailbox.abort(key)
