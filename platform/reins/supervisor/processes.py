"""Keeps the processes of `reins serve` running, and lets none of them outlive it."""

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
from dataclasses import dataclass
from typing import Any, Self

from django.conf import settings
from django.db import connection

from requests_app.core import database, supervision
from requests_app.core.supervision import DRAIN, READY, SUPERVISED, Shutdown, SilenceTimer
from requests_app.lifecycle import housekeeping
from requests_app.lifecycle.heartbeat import new_id
from requests_app.management.base import EXPLAINED_EXIT
from requests_app.models import Process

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


TICK_SECONDS = 0.05
STEADY_SECONDS = 10  # a child that was ready for this long is restarted at once; one that was ready at all, within 1 s
FIRST_DELAY_SECONDS = 0.5
LONGEST_DELAY_SECONDS = 30
RELEASE_SECONDS = 5

log = logging.getLogger(__name__)


class CannotStartError(Exception):
    """A command refused to start, and has printed why. Trying again would not help."""


@dataclass
class Post:
    """A command that should always be running."""

    command: str
    arguments: list[str]
    sockets: Sequence[socket.socket]
    child: Child | None = None
    has_served: bool = False
    start_at: float = 0.0
    next_delay: float = 0.0

    def vacate(self, ready_at: float | None) -> float:
        """Returns how long until the next start."""
        if ready_at is not None:
            self.next_delay = 0 if time.monotonic() - ready_at > STEADY_SECONDS else min(self.next_delay, 1)
        delay, self.next_delay = self.next_delay, min(2 * self.next_delay or FIRST_DELAY_SECONDS, LONGEST_DELAY_SECONDS)
        self.child, self.start_at = None, time.monotonic() + delay
        self.has_served = self.has_served or ready_at is not None
        return delay


class Supervisor:
    def __init__(self) -> None:
        self._posts: list[Post] = []
        self._releases: list[threading.Thread] = []
        self._stopping = False

    def __enter__(self) -> Self:
        self._stop = Shutdown().on_signals()
        return self

    def __exit__(self, *error: Any) -> None:
        """Children stop in the order in which they were added. Only the first drains, while the rest serve it."""
        self._stopping = True
        for post in self._posts:
            for each in post.sockets:
                each.close()
        for post in self._posts:
            while post.child:
                post.child.stop(drain=post is self._posts[0] and not self._stop.due)
                time.sleep(TICK_SECONDS)
                self._check()
        for release in self._releases:
            release.join(RELEASE_SECONDS)

    def add(self, command: str, arguments: list[str], sockets: Sequence[socket.socket] = ()) -> Post:
        self._posts.append(Post(command, arguments, sockets))
        return self._posts[-1]

    def watch(self, until: Callable[[], bool] = lambda: False) -> bool:
        """True once `until` holds; False if asked to stop first."""
        while not self._stop.asked:
            for post in self._posts:
                if post.child is None and time.monotonic() >= post.start_at:
                    post.child = Child(post.command, post.arguments, post.sockets)
            self._check()
            if until():
                return True
            time.sleep(TICK_SECONDS)
        return False

    def _check(self) -> None:
        supervision.notify_alive()
        for post in self._posts:
            if (child := post.child) and (status := child.check()) is not None:
                delay = post.vacate(child.ready_at)
                self._release(child)
                if self._stopping or self._stop.asked:
                    continue
                if status == EXPLAINED_EXIT and not post.has_served:
                    raise CannotStartError
                when = f"in {delay:g} s" if delay else "now"
                log.warning("The %s process %s; starting another %s", post.command, child.fate, when)

    def _release(self, child: Child) -> None:
        """On a thread, since the database may be down, or locked by the other child."""

        def release() -> None:
            row = Process.objects.filter(public_id=child.public_id, stopped_at=None)
            database.retry_until_available(lambda: housekeeping.release(row, child.fate))
            connection.close()

        self._releases = [thread for thread in self._releases if thread.is_alive()]
        self._releases.append(threading.Thread(target=release, name="release", daemon=True))
        self._releases[-1].start()
