"""Tells an operator's SIGHUP, which asks for a reload, from that of a closing terminal, which ends the server."""

import math
import os
import signal
import time

# A closing terminal's signal may come through its shell, a little before or after the terminal itself has gone.
TOGETHER_SECONDS = 1


class Hangups:
    """The signal's handler uses it, so it has no lock."""

    def __init__(self) -> None:
        self._outlives_terminal = signal.signal(signal.SIGHUP, self._handle) == signal.SIG_IGN  # as under nohup
        self._signalled_at = self._taken_at = -math.inf
        self._closed_at = math.inf if _has_terminal() else -math.inf

    def has_terminal_closed(self) -> bool:
        """Call it often. A server that was disowned loses its terminal with no signal, and goes on."""
        if self._closed_at == math.inf and not _has_terminal():
            self._closed_at = time.monotonic()
        return self._is_from_terminal(self._signalled_at) and not self._outlives_terminal

    def take_reload(self) -> bool:
        """Whether an operator has sent the signal since this last returned True."""
        at = self._signalled_at
        may_be_closing = self._closed_at == math.inf and time.monotonic() < at + TOGETHER_SECONDS
        if at == self._taken_at or may_be_closing or self._is_from_terminal(at):
            return False
        self._taken_at = at
        return True

    def _is_from_terminal(self, signalled_at: float) -> bool:
        return abs(signalled_at - self._closed_at) < TOGETHER_SECONDS

    def _handle(self, *signal_and_frame: object) -> None:
        self._signalled_at = time.monotonic()
        self.has_terminal_closed()  # a migration may keep the supervisor from looking


def _has_terminal() -> bool:
    try:
        os.close(os.open("/dev/tty", os.O_RDONLY | os.O_NONBLOCK))
    except OSError:
        return False
    return True
