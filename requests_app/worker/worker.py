import logging
import time
from collections import deque
from typing import Any, cast

from django.db.models.functions import Coalesce, Now

from inference.interface.errors import StepError, UpstreamLostError
from requests_app.core import database
from requests_app.core.errors import ApiError
from requests_app.core.supervision import Shutdown
from requests_app.lifecycle import transitions
from requests_app.lifecycle.changes import Progress
from requests_app.lifecycle.heartbeat import BEAT_SECONDS, Heartbeat
from requests_app.models import ModelRevision, Process, Request
from requests_app.worker.job import Job
from requests_app.worker.mailbox import EngineMailbox, Failure
from requests_app.worker.meter import Meter

FLUSH_SECONDS = 0.05  # how long a token may wait to share a commit, unless it is a first or a last one

log = logging.getLogger(__name__)


class Worker:
    """An engine process's only writer. It claims requests, commits their tokens, and beats."""

    def __init__(self, mailbox: EngineMailbox, model: str, stop: Shutdown) -> None:
        self._mailbox = mailbox
        self._stop = stop
        self._heartbeat = Heartbeat(Process.Kind.ENGINE, Process.State.LOADING, model=model)
        self.row = self._heartbeat.row
        self._meter = Meter(self.row)
        self._facts: dict[str, Any] = {}
        self._jobs: dict[str, Job] = {}
        self._failures: dict[Job, Failure] = {}
        self._unwritten: list[Progress] = []  # kept through a failed flush
        self._ended: deque[str] = deque()
        self._maybe_queued = True
        self._flush_at: float | None = None
        self._flushed_at = self._beat_at = 0.0

    # These two are called from other threads.

    def announce(self, revision: ModelRevision, **facts: Any) -> None:
        """The model is loaded."""
        self.row.revision = revision
        self._facts = facts | {"revision": revision, "state": Process.State.READY}
        self._beat_at = 0
        self._mailbox.worker_wake.set()

    def hear(self, notice: dict[str, Any]) -> None:
        if notice["type"] == "queued":
            self._maybe_queued = True
        else:
            self._ended.extend(notice["ids"])
        self._mailbox.worker_wake.set()

    def run(self) -> None:
        """Until it has been asked to stop, and its requests have ended or the time to drain is up."""
        while not (self._stop.due or (self._stop.asked and not self._jobs)):
            self._mailbox.worker_wake.wait(min(self._beat_at, self._flush_at or self._beat_at) - time.monotonic())
            self._mailbox.worker_wake.clear()
            self._mailbox.worker_is_due = False
            database.retry_until_available(self.turn)
            self._mailbox.worker_is_due = self._flush_at is not None and not self._maybe_queued
        self._mailbox.stop()

    def turn(self) -> None:
        while self._ended:
            self._drop(self._ended.popleft())
        self._write()  # first, so that while it fails the results pile up, and the model loop pauses
        self._collect()
        if self._flush_at is not None and time.monotonic() >= self._flush_at:
            self._flush()
        if time.monotonic() >= self._beat_at:
            self._beat()
        if self._maybe_queued and not self._stop.asked and not any(job.isolated for job in self._jobs.values()):
            self._claim()

    def leave(self, loss: str | None) -> None:
        """Commit what is left, and hand the unfinished requests back."""
        self._write()
        self._collect()
        self._flush()
        self._heartbeat.leave(loss)

    def _collect(self) -> None:
        results = self._mailbox.take_results()
        self._failures |= results.failures
        urgent = results.is_urgent
        for output in results.outputs:
            job, index = cast(tuple[Job, int], output.key)
            job.add(index, output)
            if (gap := job.gap_before(index, output)) is not None:
                self._meter.note_gap(gap)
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
        for job, error in list(self._failures.items()):
            request = job.claim.request
            attempt = Request.objects.running_on(self.row).filter(pk=request.pk, attempts=request.attempts)
            if isinstance(error, StepError):
                transitions.lose(attempt, f"failed in a step, with {error}")
            elif not isinstance(error, UpstreamLostError):
                transitions.fail(attempt, ApiError(error.code, str(error)))
            elif error.is_blameless:
                transitions.requeue(attempt, f"The upstream {error.cause.rstrip('.')}.")
            else:
                transitions.lose(attempt, f"lost its upstream, which {error.cause}")
            del self._failures[job]
            self._end_attempt(request)
        self._flush_at = self._flushed_at + FLUSH_SECONDS if expects_more else None

    def _write(self) -> None:
        if self._unwritten:
            refused = transitions.append(self.row, self._unwritten)
            self._meter.note_commit([progress for progress in self._unwritten if progress not in refused])
            for progress in self._unwritten:
                if progress.clears_failures and (job := self._job_for(progress.request)):
                    job.isolated = False
            for progress in refused + [progress for progress in self._unwritten if progress.complete]:
                self._end_attempt(progress.request)
            self._unwritten = []

    def _claim(self) -> None:
        room = self._mailbox.room
        if room is None or (room.first_waiting is None and not room.admits(0, 0)):
            return
        self._maybe_queued = False  # before looking, so that a notice that comes meanwhile is not lost
        if not Request.objects.queued().filter(revision=self.row.revision_id).exists():
            return  # found out without the write lock
        self._maybe_queued = True
        for claim in transitions.claim(self.row, room):
            request = claim.request
            if request.attempts > 1:
                log.info("Resuming %s after %d tokens", request.public_id, request.completion_tokens)
            self._drop(request.public_id)  # an earlier attempt, if this engine was given up for lost
            self._jobs[request.public_id] = job = Job(claim, places=room.sequences)
            self._mailbox.start(job)

    def _beat(self) -> None:
        """Also squares the engine's rows with its memory, in case a notice or a commit's answer was lost."""
        load, fields = self._mailbox.load, dict(self._facts)
        if "kv_tokens_total" in fields:
            fields |= self._meter.beat(load.kv_tokens_used / (fields["kv_tokens_total"] or 1))
        fields |= {"sequences": load.sequences, "kv_tokens_used": load.kv_tokens_used, "unable_since": None}
        if not load.is_able:
            fields |= {"state": Process.State.LOADING, "unable_since": Coalesce("unable_since", Now())}
        if self._stop.asked:
            fields["state"] = Process.State.STOPPING
        self._heartbeat.beat(**fields)
        self._beat_at = time.monotonic() + BEAT_SECONDS
        self._maybe_queued = True
        self._heartbeat.run_housekeeping()
        running = Request.objects.running_on(self.row)
        recorded = set(running.values_list("public_id", flat=True))
        for public_id in self._jobs.keys() - recorded:
            self._drop(public_id)
        if unknown := recorded - self._jobs.keys():
            transitions.requeue(running.filter(public_id__in=unknown))

    def _job_for(self, claimed: Request) -> Job | None:
        job = self._jobs.get(claimed.public_id)
        return job if job and job.claim.request is claimed else None

    def _end_attempt(self, claimed: Request) -> None:
        if self._job_for(claimed):
            self._drop(claimed.public_id)

    def _drop(self, public_id: str) -> None:
        if job := self._jobs.pop(public_id, None):
            self._mailbox.drop(job)
