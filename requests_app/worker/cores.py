"""Lets the engines of one machine take turns on its cores. Each uses them all, so two at once would mostly wait."""

import fcntl
import os
import sys
import time
import zlib
from pathlib import Path
from typing import TextIO

SLICE_SECONDS = 0.1  # after this, an engine passes the cores on at the end of its step, if another is waiting
PATIENCE_SECONDS = 5  # an engine that has waited this long computes anyway, as the other may hang
POLL_SECONDS = 0.001


class CoreLock:
    """Whoever waits for the cores holds a second lock, which keeps their holder from taking them straight back."""

    def __init__(self, folder: Path) -> None:
        # Engines that have been pinned to different cores need not wait for each other.
        name = zlib.crc32(str(sorted(os.sched_getaffinity(0)) if sys.platform == "linux" else []).encode())
        self._cores, self._next = ((folder / f"cores-{name:x}{end}.lock").open("w") for end in ("", "-next"))
        self._ends_at: float | None = None

    def take(self) -> None:
        """Waits for the cores, unless this engine's time slice is still running. Call it before each step."""
        if self._ends_at is not None and time.monotonic() < self._ends_at:
            return
        self.release()
        deadline = time.monotonic() + PATIENCE_SECONDS
        has_cores = _lock(self._next, deadline) and _lock(self._cores, deadline)
        fcntl.flock(self._next, fcntl.LOCK_UN)
        self._ends_at = time.monotonic() + (SLICE_SECONDS if has_cores else PATIENCE_SECONDS)

    def release(self) -> None:
        if self._ends_at is not None:
            fcntl.flock(self._cores, fcntl.LOCK_UN)
            self._ends_at = None


def _lock(file: TextIO, deadline: float) -> bool:
    while time.monotonic() < deadline:
        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            time.sleep(POLL_SECONDS)
        else:
            return True
    return False
