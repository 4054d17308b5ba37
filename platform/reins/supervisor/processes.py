"""Keeps the child processes of `reins serve` running, and lets none of them outlive it."""

import logging
import os
import signal
import socket
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any, Self

from django.conf import settings
from django.db import connection

from requests_app.core import database
from requests_app.core.supervision import (
    DRAIN,
    HANDOVER_EXIT,
    READY,
    SUPERVISED,
    Assignment,
    Shutdown,
    SilenceTimer,
    notify_alive,
)
from requests_app.lifecycle import housekeeping
from requests_app.lifecycle.heartbeat import new_id
from requests_app.management.base import EXPLAINED_EXIT
from requests_app.models import Process

TICK_SECONDS = 0.05
STARTING_SECONDS = 60  # how long a starting child may be silent, since loading a model can block all of its threads
STEADY_SECONDS = 10  # a child that was ready for this long is restarted at once; one that was ready at all, within 1 s
FIRST_DELAY_SECONDS = 0.5
MAX_DELAY_SECONDS = 30
RELEASE_SECONDS = 5
_SIGNAL_NAMES = {each.value: each.name for each in signal.Signals}

log = logging.getLogger(__name__)


class Child:
    """A command that should always be running. It is watched through a socket, as it may have the database locked."""

    fails_alone = False  # otherwise a child that cannot start ends the supervisor

    def __init__(self, command: str, arguments: Sequence[str], sockets: Sequence[socket.socket] = ()) -> None:
        self.command, self._arguments, self.sockets = command, arguments, sockets
        self.is_running = self.is_ready = self.was_ever_ready = False
        self.start_at = self._next_delay = 0.0
        self.title = f"The {command} process"

    def start(self) -> None:
        self._start(new_id(self.command), {})

    def _start(self, public_id: str, variables: dict[str, str]) -> None:
        self.public_id = public_id
        self.is_running, self._went_silent, self._silence = True, False, SilenceTimer()
        self._socket, child_socket = socket.socketpair()  # it closes when the supervisor dies, however that happens
        self._socket.setblocking(False)
        with child_socket:
            self._process = subprocess.Popen(
                [sys.executable, "-P", "-m", "reins", self.command, *self._arguments],
                stdin=child_socket.fileno(),
                pass_fds=[each.fileno() for each in self.sockets],
                env=os.environ | variables | {SUPERVISED: self.public_id},
                process_group=0,  # Ctrl-C reaches only the supervisor
            )

    def poll(self) -> int | None:
        """Kills the process if it has been silent for too long. Returns its exit status, once it has one."""
        with suppress(OSError):
            if received := self._socket.recv(4096):
                self._silence.end()
                if READY in received and not self.is_ready:
                    self.is_ready = self.was_ever_ready = True
                    self._ready_at = time.monotonic()
        if self._silence.exceeds(settings.REINS_EXPIRY_SECONDS if self.is_ready else STARTING_SECONDS):
            self._went_silent = True
            self._process.kill()
        return self._process.poll()

    def describe_exit(self) -> str:
        status = self._process.returncode
        if self._went_silent:
            return "went silent, and was killed"
        if status < 0:
            return f"was killed by {_SIGNAL_NAMES.get(-status, f'signal {-status}')}"
        return f"exited with status {status}"

    def schedule_restart(self) -> float:
        """Cleans up after an exit, and returns the delay until the next start. It doubles while starts keep failing."""
        delay = self._next_delay
        if self.is_ready:
            delay = 0 if time.monotonic() - self._ready_at > STEADY_SECONDS else min(delay, 1)
        self._next_delay = min(2 * delay or FIRST_DELAY_SECONDS, MAX_DELAY_SECONDS)
        self.start_at = time.monotonic() + delay
        self.is_running = self.is_ready = False
        self._socket.close()
        return delay

    def stop(self, drain: bool) -> None:
        with suppress(OSError):
            if not self.is_ready:  # it may not be reading its socket yet, and it has no requests to finish
                self._process.terminate()
            elif drain:
                self._socket.send(DRAIN)
            else:
                self._socket.shutdown(socket.SHUT_WR)


class AssignedEngine(Child):
    """An engine of a config file. Its processes share one id and one row, so it stays listed while none is loaded."""

    fails_alone = True

    def __init__(self, model: str, arguments: Sequence[str], assignment: Assignment, variables: dict[str, str]) -> None:
        super().__init__("engine", arguments)
        self.title, self.public_id = f"The engine of {model}", new_id("engine")
        self._assignment, self._variables = assignment, variables

    def start(self) -> None:
        self._start(self.public_id, self._variables | self._assignment.as_variables())

    def schedule_restart(self) -> float:
        """A process that has handed over is followed at once. The next one waits, if a load has failed."""
        crash = None if self._process.returncode == HANDOVER_EXIT else self.describe_exit()
        starts = 0 if self.is_ready else self._assignment.unready_starts + 1
        self._assignment = replace(self._assignment, last_crash=crash, unready_starts=starts)
        self._next_delay = self._next_delay if crash else 0
        return super().schedule_restart()


class Supervisor:
    def __init__(self, web: Child, *engines: Child) -> None:
        self._web, self._engines, self._children = web, engines, (web, *engines)
        self._releases: list[threading.Thread] = []
        self._stopping = False

    def __enter__(self) -> Self:
        self._stop = Shutdown().on_signals()
        return self

    def __exit__(self, *error: Any) -> None:
        """The web process drains first, while the engines still serve its requests. Then they stop at once."""
        self._stopping = True
        for each in self._web.sockets:
            each.close()
        for group in [self._web], self._engines:
            while running := [child for child in group if child.is_running]:
                for child in running:
                    child.stop(drain=child is self._web and not self._stop.due)
                self._tick()
        for engine in self._engines:  # one may have handed over, and have no successor yet
            if engine.fails_alone:
                self._start_release(engine, "has stopped")
        for release in self._releases:
            release.join(RELEASE_SECONDS)

    def run(self, until: Callable[[], bool] = lambda: False) -> None:
        """Starts and restarts the children, until the condition is true or a signal arrives."""
        while not self._stop.asked and not until():
            for child in self._children:
                if not child.is_running and time.monotonic() >= child.start_at:
                    child.start()
            self._tick()

    def _tick(self) -> None:
        time.sleep(TICK_SECONDS)
        notify_alive()
        for child in self._children:
            if child.is_running and (status := child.poll()) is not None:
                cause, delay = child.describe_exit(), child.schedule_restart()
                if status == HANDOVER_EXIT:
                    continue
                self._start_release(child, cause)
                if self._stopping or self._stop.asked:
                    continue
                if status == EXPLAINED_EXIT and not (child.was_ever_ready or child.fails_alone):
                    raise SystemExit(1)  # the child has printed why it cannot start, and trying again would not help
                when = f"in {delay:g} s" if delay else "now"
                log.warning("%s %s; starting another %s", child.title, cause, when)

    def _start_release(self, child: Child, cause: str) -> None:
        """It runs on a thread, because the database may be down, or locked by another child."""
        self._releases = [thread for thread in self._releases if thread.is_alive()]
        self._releases.append(threading.Thread(target=_release, args=[child.public_id, cause], daemon=True))
        self._releases[-1].start()


def _release(public_id: str, cause: str) -> None:
    """Records that a process has ended and frees its requests, without waiting for its heartbeat to expire."""
    row = Process.objects.filter(public_id=public_id, stopped_at=None)
    with database.tolerating("Releasing a process's requests"):
        database.retry_until_available(lambda: housekeeping.release(row, cause))
    connection.close()
