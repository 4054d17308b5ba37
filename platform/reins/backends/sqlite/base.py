import fcntl
import time
from pathlib import Path

from django.db.backends.sqlite3 import base

TURNSTILE_TRIES = 1000  # a millisecond apart; then whoever is in it is taken to be frozen


class DatabaseWrapper(base.DatabaseWrapper):
    """SQLite keeps no queue for its write lock, so a busy writer would starve aborts, flushes and heartbeats.

    A writer that waits for the lock stands in a turnstile, which the busy one must pass before it can write again.
    """

    def _start_transaction_under_autocommit(self) -> None:
        with Path(f"{self.settings_dict['NAME']}.lock").open("ab", buffering=0) as turnstile:
            for _ in range(TURNSTILE_TRIES):
                try:
                    fcntl.flock(turnstile, fcntl.LOCK_EX | fcntl.LOCK_NB)
                    break
                except BlockingIOError:
                    time.sleep(0.001)
            super()._start_transaction_under_autocommit()  # type: ignore[misc]
