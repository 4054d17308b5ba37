import fcntl
import time
from pathlib import Path

from django.db.backends.sqlite3 import base

LOCK_TRIES = 1000  # a millisecond apart; after that, the process that has the lock file is assumed to be frozen


class DatabaseWrapper(base.DatabaseWrapper):
    """Makes writers take turns. SQLite does not queue them, so a busy one would starve aborts, flushes and heartbeats.

    A writer locks a second file while it waits for SQLite's lock. A busy writer needs that file before it writes again.
    """

    def _start_transaction_under_autocommit(self) -> None:
        with Path(f"{self.settings_dict['NAME']}.lock").open("ab", buffering=0) as lock_file:
            for _ in range(LOCK_TRIES):
                try:
                    fcntl.flock(lock_file, fcntl.LOCK_EX | fcntl.LOCK_NB)
                    break
                except BlockingIOError:
                    time.sleep(0.001)
            super()._start_transaction_under_autocommit()  # type: ignore[misc]
