"""A web or engine process's side of being supervised: it says that it lives, and learns when to stop.

Under `reins serve`, standard input is a socket to the supervisor. Under systemd, NOTIFY_SOCKET names one.
"""

import ctypes
import math
import os
import signal
import socket
import sys
import threading
import time
from contextlib import suppress

from django.conf import settings

SUPERVISED = "REINS_SUPERVISED"  # in a child of `reins serve`: the id for its row
STARTING, READY = b"s", b"r"  # from a child
DRAIN = b"d"  # from the supervisor; when it hangs up, the child stops without draining
PULSE_SECONDS = 0.5
LAST_WORDS_SECONDS = 15  # after its drain; then the process ends, even if the database holds it up
_PR_SET_PDEATHSIG = 1

_supervisor = socket.socket(fileno=os.dup(0)) if os.environ.get(SUPERVISED) else None


def notify_alive(ready: bool = True) -> None:
    with suppress(OSError):
        if _supervisor:
            _supervisor.send(READY if ready else STARTING, socket.MSG_DONTWAIT)
        elif address := os.environ.get("NOTIFY_SOCKET"):
            with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as systemd:
                address = f"\0{address[1:]}" if address.startswith("@") else address
                systemd.sendto(b"READY=1\nWATCHDOG=1" if ready else b"WATCHDOG=1", socket.MSG_DONTWAIT, address)


class SilenceTimer:
    """Times how long something has been quiet, leaving out the time for which the listener itself was held up."""

    def __init__(self) -> None:
        self._seconds = 0.0
        self._checked_at = time.monotonic()

    def end(self) -> None:
        self._seconds = 0.0

    def exceeds(self, seconds: float) -> bool:
        now = time.monotonic()
        self._seconds += min(now - self._checked_at, 2 * PULSE_SECONDS)
        self._checked_at = now
        return self._seconds > seconds


class Shutdown:
    """Whether the process should stop, and until when it may drain. It takes no lock, for signal handlers."""

    def __init__(self) -> None:
        self._deadline = math.inf
        self._signalled = self._is_firm = False

    @property
    def asked(self) -> bool:
        return self._deadline < math.inf

    @property
    def due(self) -> bool:
        return time.monotonic() >= self._deadline

    def ask(self, drain: float) -> None:
        if time.monotonic() + drain < self._deadline:
            self._deadline = time.monotonic() + drain
            if self._is_firm:  # the kernel ends the process, should it still be there long after
                signal.alarm(math.ceil(drain) + LAST_WORDS_SECONDS)

    def on_signals(self) -> "Shutdown":
        """Drain at SIGTERM or Ctrl-C, and stop at once at a second one."""
        for number in (signal.SIGTERM, signal.SIGINT):
            signal.signal(number, self._handle)
        return self

    def supervised(self) -> "Shutdown":
        """Also do as the supervisor says, and never take much longer than the drain."""
        self._is_firm = True
        if _supervisor:
            if sys.platform == "linux":  # a suspended child must wake to see that it has been left alone
                ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGCONT)
            threading.Thread(target=self._listen, args=[_supervisor], name="supervisor", daemon=True).start()
        return self.on_signals()

    def _handle(self, *signal_and_frame: object) -> None:
        self.ask(0 if self._signalled else settings.REINS_DRAIN_SECONDS)
        self._signalled = True

    def _listen(self, supervisor: socket.socket) -> None:
        with suppress(OSError):
            while supervisor.recv(1):
                self.ask(settings.REINS_DRAIN_SECONDS)
        self.ask(0)
