"""A process's own row, and its heartbeat."""

import os
import secrets
import socket
import time
from typing import Any

from django.db import transaction
from django.db.models.functions import Now

from requests_app.core.supervision import SUPERVISED
from requests_app.lifecycle import housekeeping, matching
from requests_app.models import Process
from requests_app.models.processes import EXPIRY

BEAT_SECONDS = 0.5
SWEEP_SECONDS = 2
FORGET_SECONDS = 20


def new_id(kind: str) -> str:
    return f"{kind}-{secrets.token_hex(6)}"


class Heartbeat:
    def __init__(self, kind: str, state: str, **fields: Any) -> None:
        public_id = os.environ.get(SUPERVISED) or new_id(kind)
        own = {"kind": kind, "host": socket.gethostname(), "pid": os.getpid()}
        # An engine of a config file takes over its row as its previous process, or a reload, has left it.
        revived = own | {"beat_at": Now(), "stopped_at": None}
        self.row, _ = Process.objects.update_or_create(revived, own | fields | {"state": state}, public_id=public_id)
        # Wall-clock times: a monotonic clock does not count the time for which a laptop sleeps.
        self._steady_since = self._last_beat = self._last_sweep = time.time()
        self._last_forgetting = 0.0

    def beat(self, **fields: Any) -> None:
        """Records that the process is alive, even if others have presumed it dead."""
        with transaction.atomic():  # on SQLite, only a transaction queues fairly for the write lock
            Process.objects.filter(pk=self.row.pk).update(beat_at=Now(), stopped_at=None, **fields)
        now = time.time()
        if self._has_gap(now):
            self._steady_since = now
        self._last_beat = now

    def run_housekeeping(self) -> None:
        """Call it after each beat. Every process does, so none has to be the leader."""
        housekeeping.abort_overdue()
        now = time.time()
        # A process presumes others dead only after it has itself beaten for a whole expiry time without a gap.
        # Whatever caused a gap, such as a database outage, may have kept the others from beating too.
        is_steady = not self._has_gap(now) and now - self._steady_since > EXPIRY.total_seconds()
        if is_steady and abs(now - self._last_sweep) > SWEEP_SECONDS:
            self._last_sweep = now
            housekeeping.release_lost()
            housekeeping.fail_unservable()
            matching.lower_unmet_needs()
            if abs(now - self._last_forgetting) > FORGET_SECONDS and not housekeeping.forget_what_has_expired():
                self._last_forgetting = now

    def leave(self, loss: str | None = None) -> None:
        housekeeping.release(Process.objects.filter(pk=self.row.pk), loss)

    def _has_gap(self, now: float) -> bool:
        return abs(now - self._last_beat) > EXPIRY.total_seconds() / 2
