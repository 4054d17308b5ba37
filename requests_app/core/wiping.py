"""Gets deleted bytes out of SQLite's files, while other processes go on using them.

With `secure_delete`, SQLite overwrites a row that it deletes, but two kinds of copy remain. The write-ahead log has
pages as they were before. And when SQLite moves rows between pages, it leaves their old bytes in a page's unallocated
gap, between its cell pointers and its cells. Only VACUUM would clear those, and it stops every writer for as long as it
takes to copy the whole database. So this module empties the log, and writes zeros into the gaps.

It runs as a process of its own, since closing the database's file would release all of SQLite's locks in a process.
"""

import fcntl
import mmap
import os
import sqlite3
import struct
import subprocess
import sys
import time
from collections.abc import Callable
from pathlib import Path

LOCK_SECONDS = 0.1  # the longest that it waits for readers while it keeps writers waiting
PATIENCE_SECONDS = 20
PAGES_AT_ONCE = 2000
MOST_PAGES = 2**25  # Below this, the first byte of an overflow or freelist page is 0 or 1, which is no b-tree type.
_HEADER_BYTES = {2: 12, 5: 12, 10: 8, 13: 8}  # by the type of a b-tree page
_HEADER = struct.Struct(">BxxHH")  # its type, its number of cells, and where their content starts


def wipe(database: Path) -> bool:
    """Zeroes the unused bytes of SQLite's pages.

    Returns False if it could not finish, as when a reader kept an old snapshot open all the while.
    """
    return subprocess.run([sys.executable, "-I", __file__, database], stdin=subprocess.DEVNULL).returncode == 0


class _Wiper:
    def __init__(self, path: str) -> None:
        self._file = os.open(path, os.O_RDWR)  # it stays open until the process ends
        self._queue_file = os.open(f"{path}.lock", os.O_WRONLY | os.O_CREAT)  # writers queue on this file
        self._writer, self._checkpointer = (sqlite3.connect(path, LOCK_SECONDS, isolation_level=None) for _ in range(2))
        self._page_size = self._ask("page_size")

    def run(self) -> bool:
        if self._ask("auto_vacuum") or self._ask("page_count") >= MOST_PAGES or not _retry(self._empty_log):
            return False
        # This reads without a lock, so it only finds candidates. Each is read again before anything is written.
        with mmap.mmap(self._file, 0, prot=mmap.PROT_READ) as pages:
            zeros, used = bytes(self._page_size), []
            for offset in range(self._page_size, len(pages), self._page_size):  # the first page has only the schema
                start, end = self._gap(pages, offset)
                if not zeros.startswith(pages[offset + start : offset + end]):
                    used.append(offset)
        slices = (used[first : first + PAGES_AT_ONCE] for first in range(0, len(used), PAGES_AT_ONCE))
        return all(_retry(self._clear, some) for some in slices) and _retry(self._empty_log)

    def _gap(self, data: bytes | mmap.mmap, offset: int = 0) -> tuple[int, int]:
        """Where the gap of the page at this offset starts and ends, within the page. Other kinds of page have none."""
        kind, cells, content = _HEADER.unpack_from(data, offset)
        start, end = _HEADER_BYTES.get(kind, self._page_size) + 2 * cells, content or 65536
        return (start, end) if start < end <= self._page_size else (0, 0)

    def _clear(self, offsets: list[int]) -> bool:
        """While this has the write lock and the whole log is checkpointed, nobody else writes to the file."""
        self._run_queued("BEGIN IMMEDIATE")
        try:
            if not _retry(self._is_checkpointed, seconds=LOCK_SECONDS):
                return False
            for offset in offsets:
                start, end = self._gap(os.pread(self._file, _HEADER.size, offset).ljust(_HEADER.size, b"\0"))
                os.pwrite(self._file, bytes(end - start), offset + start)
            # Any commit makes other connections drop their cached pages, which they might otherwise write back.
            self._writer.execute(f"PRAGMA user_version = {self._ask('user_version')}")
        finally:
            self._writer.execute("COMMIT")
        os.fsync(self._file)
        return True

    def _is_checkpointed(self) -> bool:
        is_busy, frames, copied = self._checkpointer.execute("PRAGMA wal_checkpoint(PASSIVE)").fetchone()
        return not is_busy and frames == copied

    def _empty_log(self) -> bool:
        self._is_checkpointed()  # This does most of the work, and stops nobody.
        return not self._run_queued("PRAGMA wal_checkpoint(TRUNCATE)")[0][0]

    def _run_queued(self, statement: str) -> list[tuple[int, ...]]:
        fcntl.flock(self._queue_file, fcntl.LOCK_EX)
        try:
            return self._writer.execute(statement).fetchall()
        finally:
            fcntl.flock(self._queue_file, fcntl.LOCK_UN)

    def _ask(self, name: str) -> int:
        return self._writer.execute(f"PRAGMA {name}").fetchone()[0]


def _retry(attempt: Callable[..., bool], *arguments: object, seconds: float = PATIENCE_SECONDS) -> bool:
    deadline = time.monotonic() + seconds
    while time.monotonic() < deadline:
        try:
            if attempt(*arguments):
                return True
        except sqlite3.OperationalError as error:
            if error.sqlite_errorcode != sqlite3.SQLITE_BUSY:
                raise
        time.sleep(seconds / 200)
    return False


if __name__ == "__main__":
    sys.exit(not _Wiper(sys.argv[1]).run())
