"""Spreads connections evenly over the web processes that share one listening socket.

The kernel would give most of them to whichever process wakes first, and a client may keep its connection for hours. So
each process writes how many it has in shared memory, and leaves a new one to another process that has fewer.
"""

import asyncio
import math
import mmap
import os
import struct
import sys
import tempfile
import time
from collections.abc import Callable
from typing import Any

REPORT_SECONDS = 0.05
SILENT_SECONDS = 0.2  # nothing is left to a process that has not reported for this long: it is busy, stopping or dead
YIELD_SECONDS = 0.002  # how long the others get to take a connection, before this process looks again
_SLOT = struct.Struct("dd")  # a process's load, and when it wrote that, by the monotonic clock that all share


def new_table(processes: int) -> int:
    """Returns the descriptor of a file with a slot for each process. On Linux, a full disk cannot affect it."""
    if sys.platform == "linux":
        descriptor = os.memfd_create("reins-connections")
    else:
        descriptor, path = tempfile.mkstemp()
        os.unlink(path)  # noqa: PTH108
    os.write(descriptor, _SLOT.pack(0, -math.inf) * processes)
    return descriptor


class Balancer:
    def __init__(self, descriptor: int, slot: int) -> None:
        self._table, self._slot = mmap.mmap(descriptor, 0), slot
        os.close(descriptor)

    def room(self, load: int) -> int:
        """Reports this process's load, and returns how many connections it may take now."""
        now = time.monotonic()
        _SLOT.pack_into(self._table, self._slot * _SLOT.size, load, now)
        least = min(each for each, at in _SLOT.iter_unpack(self._table[:]) if now - at < SILENT_SECONDS)
        # The margin grows with the load, so that thousands of clients are not taken in strict turns.
        return int(least + 1 + least // 16) - load

    def guard(self, port: Any, load: Callable[[], int]) -> None:
        """Has one of Twisted's ports take only this process's share, for as long as it listens."""
        accept, loop = port.doRead, asyncio.get_running_loop()

        def is_listening() -> bool:
            return bool(port.connected and not port.disconnecting)

        def accept_a_share() -> None:
            if (room := self.room(load())) > 0:
                port.numberAccepts = min(port.numberAccepts, room)
                accept()
                self.room(load())
            else:
                port.stopReading()
                loop.call_later(YIELD_SECONDS, lambda: is_listening() and port.startReading())

        def keep_reporting() -> None:
            if is_listening():
                self.room(load())
                loop.call_later(REPORT_SECONDS, keep_reporting)

        port.doRead = accept_a_share
        keep_reporting()
