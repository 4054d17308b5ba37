"""Gets deleted bytes out of SQLite's files."""

import time

from django.db import connection

from requests_app.core import database

LOCK_MILLISECONDS = 100  # the longest that it waits for readers while it keeps writers waiting
PATIENCE_SECONDS = 20


def wipe_free_space() -> bool:
    """Returns whether the deleted bytes are gone. On PostgreSQL they stay until a vacuum has reused their space."""
    return not database.is_postgresql() and _empty_log()


def _empty_log() -> bool:
    """SQLite overwrites what is deleted, but its write-ahead log has the pages as they were before."""
    deadline = time.monotonic() + PATIENCE_SECONDS
    with connection.cursor() as cursor:
        [usual] = cursor.execute("PRAGMA busy_timeout").fetchone()
        cursor.execute(f"PRAGMA busy_timeout = {LOCK_MILLISECONDS}")
        try:
            while time.monotonic() < deadline:
                cursor.execute("PRAGMA wal_checkpoint(PASSIVE)")  # This does most of the work, and stops nobody.
                if not cursor.execute("PRAGMA wal_checkpoint(TRUNCATE)").fetchone()[0]:
                    return True
                time.sleep(LOCK_MILLISECONDS / 1000)
        finally:
            cursor.execute(f"PRAGMA busy_timeout = {usual}")
    return False
