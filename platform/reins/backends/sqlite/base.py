import fcntl
import os
import time
from contextlib import suppress
from functools import cached_property
from pathlib import Path
from typing import Any

from django.db import OperationalError
from django.db.backends.sqlite3 import base
from django.db.utils import DatabaseErrorWrapper

LOCK_TRIES = 1000  # a millisecond apart; after that, the process that has the lock file is assumed to be frozen
FULL_BYTES = 2**20  # a disk with less than this free counts as full


class _ErrorWrapper(DatabaseErrorWrapper):
    """SQLite reports a full disk as an I/O error, unless it was writing a page of the database."""

    wrapper: "DatabaseWrapper"

    def __exit__(self, kind: Any, error: Any, traceback: Any) -> None:
        if getattr(error, "sqlite_errorname", "").startswith(("SQLITE_IOERR", "SQLITE_CANTOPEN", "SQLITE_FULL")):
            with suppress(OSError):
                disk = os.statvfs(Path(self.wrapper.settings_dict["NAME"]).parent)
                if disk.f_bavail * disk.f_frsize < FULL_BYTES:
                    raise OperationalError("its disk is full") from error
        super().__exit__(kind, error, traceback)


class _Cursor(base.SQLiteCursorWrapper):
    def convert_query(self, query: str, *, param_names: Any = None) -> str:
        """Django's regular expression is slow, and only a named parameter or an escaped `%` needs it."""
        if param_names is None and "%%" not in query:
            return query.replace("%s", "?")
        return super().convert_query(query, param_names=param_names)


class DatabaseWrapper(base.DatabaseWrapper):
    """Makes writers take turns. SQLite does not queue them, so a busy one would starve aborts, flushes and heartbeats.

    A writer locks a second file while it waits for SQLite's lock. A busy writer needs that file before it writes again.
    """

    @cached_property
    def wrap_database_errors(self) -> DatabaseErrorWrapper:
        return _ErrorWrapper(self)

    def create_cursor(self, name: str | None = None) -> _Cursor:
        return self.connection.cursor(factory=_Cursor)

    def _start_transaction_under_autocommit(self) -> None:
        with Path(f"{self.settings_dict['NAME']}.lock").open("ab", buffering=0) as lock_file:
            for _ in range(LOCK_TRIES):
                try:
                    fcntl.flock(lock_file, fcntl.LOCK_EX | fcntl.LOCK_NB)
                    break
                except BlockingIOError:
                    time.sleep(0.001)
            super()._start_transaction_under_autocommit()  # type: ignore[misc]
