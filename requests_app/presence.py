"""A process's own row, and its heartbeat."""

import os
import secrets
import socket
import time
from typing import Any

from django.db.models.functions import Now

from requests_app import housekeeping
from requests_app.models import Process
from requests_app.models.processes import EXPIRY

SWEEP_SECONDS = 2


class Presence:
    def __init__(self, kind: str, state: str, **fields: Any) -> None:
        public_id = f"{kind}-{secrets.token_hex(6)}"
        self.row = Process.objects.create(
            public_id=public_id, kind=kind, state=state, host=socket.gethostname(), pid=os.getpid(), **fields
        )
        # Wall-clock times: a monotonic clock does not count the time for which a laptop sleeps.
        self._unbroken_since = self._last_beat = self._last_sweep = time.time()

    def beat(self, **fields: Any) -> None:
        """Say that the process lives, even if it was given up for lost, and do its share of the housekeeping."""
        Process.objects.filter(pk=self.row.pk).update(beat_at=Now(), stopped_at=None, **fields)
        now = time.time()
        if abs(now - self._last_beat) > EXPIRY.total_seconds() / 2:
            self._unbroken_since = now
        self._last_beat = now
        housekeeping.abort_overdue()
        # Whatever broke this process's beat may have broken everyone's, so the others get their full time again.
        if now - self._unbroken_since > EXPIRY.total_seconds() and abs(now - self._last_sweep) > SWEEP_SECONDS:
            self._last_sweep = now
            housekeeping.release(Process.objects.lost())
            housekeeping.fail_unservable()

    def leave(self) -> None:
        housekeeping.release(Process.objects.filter(pk=self.row.pk))
