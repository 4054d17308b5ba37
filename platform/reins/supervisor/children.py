"""One of the processes that `reins serve` keeps running."""

import os
import signal
import socket
import subprocess
import sys
import time
from collections.abc import Sequence
from contextlib import suppress

from django.conf import settings

from requests_app.core.supervision import DRAIN, READY, SUPERVISED, SilenceTimer
from requests_app.lifecycle.heartbeat import new_id

STARTING_SECONDS = 60  # loading a model can hold up all of a process's threads


class Child:
    """One run of a command. It is watched without the database, whose locks it may hold."""

    def __init__(self, command: str, arguments: Sequence[str], sockets: Sequence[socket.socket]) -> None:
        self.public_id = new_id(command)
        self.ready_at: float | None = None
        self._silence = SilenceTimer()
        self._was_silent = False
        self._line, theirs = socket.socketpair()  # it closes when the supervisor dies, however that happens
        self._line.setblocking(False)
        with theirs:
            self._process = subprocess.Popen(
                [sys.executable, "-P", "-m", "reins", command, *arguments],
                stdin=theirs.fileno(),
                pass_fds=[each.fileno() for each in sockets],
                env=os.environ | {SUPERVISED: self.public_id},
                process_group=0,  # Ctrl-C reaches only the supervisor
            )

    def check(self) -> int | None:
        """Kills it if it has gone silent. Returns its exit status, once it has one."""
        with suppress(OSError):
            if heard := self._line.recv(4096):
                self._silence.end()
                if READY in heard and self.ready_at is None:
                    self.ready_at = time.monotonic()
        patience = settings.REINS_EXPIRY_SECONDS if self.ready_at else STARTING_SECONDS
        if self._silence.exceeds(patience) and not self._was_silent:
            self._was_silent = True
            self._process.kill()
        status = self._process.poll()
        if status is not None:
            self._line.close()
        return status

    @property
    def fate(self) -> str:
        status = self._process.returncode
        if self._was_silent:
            return "went silent, and was killed"
        return f"was killed by {_signal_name(-status)}" if status < 0 else f"exited with status {status}"

    def stop(self, drain: bool) -> None:
        with suppress(OSError):
            if self.ready_at is None:  # it may not be listening yet, and has nothing to finish
                self._process.terminate()
            elif drain:
                self._line.send(DRAIN)
            else:
                self._line.shutdown(socket.SHUT_WR)


def _signal_name(number: int) -> str:
    return next((each.name for each in signal.Signals if each == number), f"signal {number}")
