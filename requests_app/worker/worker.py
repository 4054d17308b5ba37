import logging
import time
from collections import deque
from typing import Any, cast

from django.db import DatabaseError, connection

from requests_app import lifecycle
from requests_app.changes import Progress
from requests_app.errors import ApiError
from requests_app.models import ModelRevision, Process, Request
from requests_app.presence import Presence
from requests_app.worker.exchange import Exchange
from requests_app.worker.job import Job

FLUSH_SECONDS = 0.025  # how long a token may wait to share a commit, unless it is a first or a last one
BEAT_SECONDS = 0.5
RETRY_SECONDS = 0.5

log = logging.getLogger(__name__)


class Worker:
    """An engine process's only writer. It claims requests, commits their tokens, and beats."""

    def __init__(self, exchange: Exchange, model: str) -> None:
        self._exchange = exchange
        self._presence = Presence(Process.Kind.ENGINE, Process.State.LOADING, model=model)
        self.row = self._presence.row
        self._facts: dict[str, Any] = {}
        self._jobs: dict[str, Job] = {}
        self._failures: dict[Job, ApiError] = {}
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
        self._exchange.worker_wake.set()

    def hear(self, notice: dict[str, Any]) -> None:
        if notice["type"] == "queued":
            self._maybe_queued = True
        else:
            self._ended.extend(notice["ids"])
        self._exchange.worker_wake.set()

    def run(self) -> None:
        while not self._exchange.stopping:
            self._exchange.worker_wake.wait(min(self._beat_at, self._flush_at or self._beat_at) - time.monotonic())
            self._exchange.worker_wake.clear()
            try:
                self.turn()
            except DatabaseError as error:
                log.warning("Could not use the database; trying again: %s", error)
                connection.close()
                time.sleep(RETRY_SECONDS)

    def turn(self) -> None:
        while self._ended:
            self._drop(self._ended.popleft())
        self._collect()
        if self._flush_at is not None and time.monotonic() >= self._flush_at:
            self._flush()
        if time.monotonic() >= self._beat_at:
            self._beat()
        if self._maybe_queued:
            self._claim()

    def leave(self) -> None:
        """Commit what is left, and hand the unfinished requests back."""
        self._presence.beat(state=Process.State.STOPPING)
        self._collect()
        self._flush()
        self._presence.leave()

    def _collect(self) -> None:
        results = self._exchange.take_results()
        self._failures |= results.failures
        urgent = bool(results.failures)
        for output in results.outputs:
            job, index = cast(tuple[Job, int], output.key)
            job.add(index, output)
            urgent = urgent or output.position == 0 or output.finish_reason is not None
        if urgent:
            self._flush_at = time.monotonic()
        elif results.outputs and self._flush_at is None:
            self._flush_at = self._flushed_at + FLUSH_SECONDS

    def _flush(self) -> None:
        self._flushed_at = time.monotonic()
        self._write()
        self._unwritten = [progress for job in self._jobs.values() if (progress := job.take_progress())]
        self._write()
        for job, error in list(self._failures.items()):
            attempt = Request.objects.running_on(self.row).filter(pk=job.claim.request.pk)
            lifecycle.fail(attempt.filter(attempts=job.claim.request.attempts), error)
            del self._failures[job]
        self._flush_at = None

    def _write(self) -> None:
        if self._unwritten:
            refused = lifecycle.append(self.row, self._unwritten)
            for progress in refused + [progress for progress in self._unwritten if progress.complete]:
                job = self._jobs.get(progress.request.public_id)
                if job and job.claim.request is progress.request:
                    self._drop(job.public_id)
            self._unwritten = []

    def _claim(self) -> None:
        room = self._exchange.room
        if room is None or (room.first_waiting is None and not room.admits(0, 0)):
            return
        self._maybe_queued = False  # before looking, so that a notice that comes meanwhile is not lost
        if not Request.objects.queued().filter(revision=self.row.revision_id).exists():
            return  # found out without the write lock
        self._maybe_queued = True
        for claim in lifecycle.claim(self.row, room):
            self._drop(claim.request.public_id)  # an earlier attempt, if this engine was given up for lost
            self._jobs[claim.request.public_id] = job = Job(claim)
            self._exchange.start(job)

    def _beat(self) -> None:
        """Also squares the engine's rows with its memory, in case a notice or a commit's answer was lost."""
        self._beat_at = time.monotonic() + BEAT_SECONDS
        self._presence.beat(**self._facts, **self._exchange.load)
        self._maybe_queued = True
        running = Request.objects.running_on(self.row)
        recorded = set(running.values_list("public_id", flat=True))
        for public_id in self._jobs.keys() - recorded:
            self._drop(public_id)
        if unknown := recorded - self._jobs.keys():
            lifecycle.requeue(running.filter(public_id__in=unknown))

    def _drop(self, public_id: str) -> None:
        if job := self._jobs.pop(public_id, None):
            self._exchange.drop(job)
