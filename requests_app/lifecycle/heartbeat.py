"""A process's own row, and its heartbeat."""

import os
import secrets
import socket
import time
from typing import Any

from django.db import transaction
from django.db.models.functions import Now

from requests_app.core.supervision import SUPERVISED
from requests_app.lifecycle import housekeeping
from requests_app.models import Process
from requests_app.models.processes import EXPIRY

BEAT_SECONDS = 0.5
SWEEP_SECONDS = 2


def new_id(kind: str) -> str:
    return f"{kind}-{secrets.token_hex(6)}"


class Heartbeat:
    def __init__(self, kind: str, state: str, **fields: Any) -> None:
        public_id = os.environ.get(SUPERVISED) or new_id(kind)
        self.row = Process.objects.create(
            public_id=public_id, kind=kind, state=state, host=socket.gethostname(), pid=os.getpid(), **fields
        )
        # Wall-clock times: a monotonic clock does not count the time for which a laptop sleeps.
        self._unbroken_since = self._last_beat = self._last_sweep = time.time()

    def beat(self, **fields: Any) -> None:
        """Say that the process lives, even if it was given up for lost."""
        with transaction.atomic():  # on SQLite, only transactions are given their turn
            Process.objects.filter(pk=self.row.pk).update(beat_at=Now(), stopped_at=None, **fields)
        now = time.time()
        if self._is_broken(now):
            self._unbroken_since = now
        self._last_beat = now

    def run_housekeeping(self) -> None:
        """Do this process's share, after a beat."""
        housekeeping.abort_overdue()
        now = time.time()
        # Whatever broke this process's beat may have broken everyone's, so the others get their full time again.
        is_witness = not self._is_broken(now) and now - self._unbroken_since > EXPIRY.total_seconds()
        if is_witness and abs(now - self._last_sweep) > SWEEP_SECONDS:
            self._last_sweep = now
            housekeeping.release_lost()
            housekeeping.fail_unservable()
            housekeeping.forget_what_has_expired()

    def leave(self, loss: str | None = None) -> None:
        housekeeping.release(Process.objects.filter(pk=self.row.pk), loss)

    def _is_broken(self, now: float) -> bool:
        return abs(now - self._last_beat) > EXPIRY.total_seconds() / 2
