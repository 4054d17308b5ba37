"""Whether an engine of a config file has its model in memory, or has failed to load it.

Only the end of a process frees all of its memory. So an engine unloads by leaving its state in its row and exiting, and
the supervisor starts a light process that takes the row over.
"""

import logging
import threading
import time
from typing import Any

from requests_app.core.supervision import Assignment
from requests_app.lifecycle import housekeeping
from requests_app.lifecycle.heartbeat import BEAT_SECONDS
from requests_app.models import Process, Request
from requests_app.models.processes import EXPIRY

State = Process.State
FIRST_RETRY_SECONDS, LONGEST_RETRY_SECONDS = 5, 300
RESTING_AFTER_SECONDS = 5  # an engine that has been idle for this long beats less often

log = logging.getLogger(__name__)


class Residency:
    """The main thread loads, and the worker's thread watches the queue."""

    def __init__(self, assignment: Assignment, engine: Process) -> None:
        self._assignment, self._engine = assignment, engine
        self.state, self._error = engine.state, engine.error
        if assignment.last_crash and self.state in (State.LOADING, State.FAILED):
            self.state, self._error = State.FAILED, f"Cannot load {engine.model}: its engine {assignment.last_crash}."
        elif self.state not in (State.UNLOADED, State.FAILED):
            self.state = State.LOADING
        self.is_handing_over = False
        self._is_wanted = threading.Event()
        self._busy_at = time.monotonic()

    # The main thread calls these.

    def wait_after_failure(self) -> None:
        if self.state == State.FAILED:
            doublings = max(0, self._assignment.unready_starts - 1)
            time.sleep(min(FIRST_RETRY_SECONDS * 2**doublings, LONGEST_RETRY_SECONDS))

    @property
    def must_describe(self) -> bool:
        """Whether its model is to be loaded on demand, and no call for it could be admitted yet."""
        return self._assignment.on_demand and self._engine.revision_id is None

    def wait_for_demand(self) -> None:
        """For an on-demand or unloaded model, blocks until a request is queued. For others it returns at once."""
        if self._assignment.on_demand or self.state == State.UNLOADED:
            self.state, self._error = State.UNLOADED, None
            self._is_wanted.wait()

    def mark_ready(self) -> None:
        self._busy_at = time.monotonic()
        self.state, self._error = State.READY, None

    def hand_over(self, error: str | None = None) -> None:
        self.state, self._error, self.is_handing_over = State.FAILED if error else State.UNLOADED, error, True

    # The worker calls these.

    @property
    def fields(self) -> dict[str, Any]:
        """For the engine's row."""
        unloaded = {"kv_tokens_total": 0, "tokens_per_second": 0} if self.state != State.READY else {}
        return {"state": self.state, "error": self._error} | unloaded

    @property
    def beat_seconds(self) -> float:
        is_resting = self.state != State.LOADING and time.monotonic() - self._busy_at > RESTING_AFTER_SECONDS
        return EXPIRY.total_seconds() / 5 if is_resting else BEAT_SECONDS

    def review(self, is_busy: bool, maybe_queued: bool, has_load: bool = False) -> bool:
        """Returns whether the row should be written now. With `has_load`, an adapter or new weights wait for it."""
        self._assignment = self._assignment.latest()
        before, most = (self.state, self.beat_seconds), self._assignment.idle_seconds
        self._busy_at = time.monotonic() if is_busy or has_load else self._busy_at
        if self.state == State.READY and most and time.monotonic() - self._busy_at > most and not self._has_work():
            log.info("Unloading %s, which has been idle for %g s", self._engine.model, most)
            self.hand_over()
        elif (
            self.state == State.UNLOADED
            and not self.is_handing_over
            and (self._assignment.stays_loaded or has_load or (maybe_queued and self._has_work()))
        ):
            self.state = State.LOADING
            self._is_wanted.set()
        elif self.state == State.FAILED and maybe_queued:
            housekeeping.fail_for_failed_engine(self._engine, self._error or "")
        return before != (self.state, self.beat_seconds)

    def _has_work(self) -> bool:
        """Whether a request waits that this engine may take, and that no other engine is ready for."""
        engines = Process.objects.serving().filter(model=self._engine.model)
        if not Request.objects.of_base(self._engine.model).starting_from(Request.objects.queued()).exists():
            return False
        if Process.objects.filter(pk=self._engine.pk, pause__isnull=False).exists():
            return False
        return self.state == State.READY or not engines.filter(state=State.READY).exclude(pk=self._engine.pk).exists()
