"""Runs the processes of `reins serve`, and lets none of them outlive it."""

import os
import signal
import socket
import subprocess
import sys
import threading
from collections.abc import Callable, Sequence
from typing import Any, Self

from requests_app import housekeeping
from requests_app.management.base import EXPLAINED_EXIT
from requests_app.models import Process
from requests_app.stopping import SUPERVISED, on_stop_request

STOP_SECONDS = 15


class ChildExitedError(Exception):
    def __init__(self, command: str, status: int) -> None:
        how = f"was killed by {signal.Signals(-status).name}" if status < 0 else f"exited with status {status}"
        super().__init__(f"The {command} process {how}, so the server has stopped.")
        self.explained = status == EXPLAINED_EXIT  # the child has printed its own last line


class Supervisor:
    def __init__(self) -> None:
        self._children: dict[str, subprocess.Popen[bytes]] = {}
        self._stop_asked = threading.Event()

    def __enter__(self) -> Self:
        on_stop_request(self._stop_asked.set)
        return self

    def __exit__(self, *error: Any) -> None:
        for child in self._children.values():
            child.terminate()
            try:
                child.wait(STOP_SECONDS)
            except subprocess.TimeoutExpired:
                child.kill()
                child.wait()
        pids = [child.pid for child in self._children.values()]
        housekeeping.release(Process.objects.filter(host=socket.gethostname(), pid__in=pids, stopped_at=None))

    def start(self, command: str, arguments: list[str], sockets: Sequence[socket.socket] = ()) -> int:
        """Children stop in the order in which they start. Returns the process id."""
        self._children[command] = subprocess.Popen(
            [sys.executable, "-P", "-m", "reins", command, *arguments],
            stdin=subprocess.PIPE,  # it closes when this process dies, however that happens
            pass_fds=[each.fileno() for each in sockets],
            env=os.environ | {SUPERVISED: "1"},
            start_new_session=True,  # Ctrl-C reaches only the supervisor
        )
        return self._children[command].pid

    def watch(self, until: Callable[[], bool] = lambda: False) -> bool:
        """True once `until` holds; False if asked to stop first."""
        while not self._stop_asked.wait(0.1):
            for command, child in self._children.items():
                if child.poll() is not None:
                    raise ChildExitedError(command, child.returncode)
            if until():
                return True
        return False
