"""The two ways to start a Python module as a child process: in a new interpreter, or as a fork of a warm parent."""

import ctypes
import json
import os
import signal
import socket
import subprocess
import sys
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path

# Python documents a fork with no exec as unsafe on macOS, whose system libraries start threads of their own.
CAN_FORK = sys.platform == "linux"
FORK_SECONDS = 5  # how long a warm parent may take to answer
_PR_SET_CHILD_SUBREAPER = 36


@dataclass(frozen=True)
class Launch:
    """What to start. The process leads a process group of its own, so Ctrl-C reaches only whoever started it."""

    module: str
    arguments: Sequence[str]
    environment: Mapping[str, str]
    streams: tuple[int, int, int]  # the descriptors that become its standard input, output and error
    descriptors: Sequence[int] = field(default_factory=list)  # others, which keep their numbers
    title: str | None = None  # what `ps` shows of a fork, in place of its command


class ForkedProcess:
    """A child of this process that a warm parent has made. It has the methods of Popen that manage a process."""

    def __init__(self, pid: int) -> None:
        self.pid = pid
        self.returncode: int | None = None

    def poll(self) -> int | None:
        if self.returncode is None and (ended := os.waitpid(self.pid, os.WNOHANG))[0]:
            self.returncode = os.waitstatus_to_exitcode(ended[1])
        return self.returncode

    def wait(self, timeout: float | None = None) -> int:
        started = time.monotonic()
        while (status := self.poll()) is None:
            if timeout is not None and time.monotonic() - started > timeout:
                raise subprocess.TimeoutExpired(f"process {self.pid}", timeout)
            time.sleep(0.01)
        return status

    def send_signal(self, number: int) -> None:
        if self.poll() is None:  # afterwards, its id may belong to another process
            os.kill(self.pid, number)

    def terminate(self) -> None:
        self.send_signal(signal.SIGTERM)

    def kill(self) -> None:
        self.send_signal(signal.SIGKILL)


ChildProcess = subprocess.Popen[bytes] | ForkedProcess


def spawn(launch: Launch) -> ChildProcess:
    stdin, stdout, stderr = launch.streams
    return subprocess.Popen(
        [sys.executable, "-P", "-m", launch.module, *launch.arguments],
        stdin=stdin,
        stdout=stdout,
        stderr=stderr,
        pass_fds=launch.descriptors,
        env=launch.environment,
        process_group=0,
    )


def fork(warm_parent: socket.socket, launch: Launch) -> ForkedProcess:
    """Has the process in `warm_parent.py`, at the other end of the socket, fork. Raises OSError if it does not.

    The warm parent must descend from this process. The fork then becomes a child of this one, so its exit status comes
    here, and it does not depend on the warm parent.
    """
    request = {
        "module": launch.module,
        "arguments": list(launch.arguments),
        "environment": dict(launch.environment),
        "numbers": [0, 1, 2, *launch.descriptors],
        "title": launch.title,
        "folder": str(Path.cwd()),
    }
    ours, theirs = socket.socketpair()
    ours.settimeout(FORK_SECONDS)
    with ours, _adopting_orphans():
        with theirs:
            socket.send_fds(warm_parent, [b"f"], [theirs.fileno(), *launch.streams, *launch.descriptors])
        if not (pid := ours.recv(32)):
            raise ChildProcessError("the warm parent has made no process")
        os.waitid(os.P_PID, int(pid), os.WEXITED | os.WNOHANG | os.WNOWAIT)  # this raises unless it was adopted
        ours.sendall(json.dumps(request).encode())
    return ForkedProcess(int(pid))


@contextmanager
def _adopting_orphans() -> Iterator[None]:
    """Meanwhile, a descendant whose parent exits becomes a child of this process, and not of init."""
    prctl = ctypes.CDLL(None).prctl
    prctl(_PR_SET_CHILD_SUBREAPER, ctypes.c_ulong(1))
    try:
        yield
    finally:
        prctl(_PR_SET_CHILD_SUBREAPER, ctypes.c_ulong(0))
