"""Calls a function in a child process, under budgets of CPU time and memory.

It is for work whose cost a request controls, and which cannot be interrupted, such as compiling a schema. It limits
resources only: the function is our own code, and has all the rights of its caller.

A server process imports the function's module once, and forks for each call. So a call that is killed costs no
restart, and leaves no memory behind. The server ends, with any call, when its parent closes the pipe or dies.
"""

import atexit
import os
import pickle
import resource
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from multiprocessing.connection import Connection, Pipe, wait
from pathlib import Path
from typing import Any, Generic, NoReturn, TypeVar

import psutil

from inference.interface.fair_queue import FairQueue

T = TypeVar("T")

MEMORY_BYTES = 256 * 2**20
CALLS_AT_ONCE = 3
NICENESS = 2  # A call gives way to a web process, and shares the cores evenly with a model.
POLL_SECONDS = 0.01


class SandboxError(Exception):
    """The call gave no result. The message completes a sentence whose subject is the work: "takes more than…"."""


@dataclass(frozen=True)
class Outcome(Generic[T]):
    value: T
    seconds: float  # of CPU time
    memory: int  # the most bytes that it held


def run(function: Callable[..., T], *args: Any, seconds: float, owner: Hashable = None) -> Outcome[T]:
    """Blocks until the call has ended. Any thread may call it, and each owner has one call running at a time.

    The function must be at the top level of a module that is quick to import and starts no threads. The budget is CPU
    time, so a busy machine fails no call. An OSError means that no process could run it, and says nothing of the call.
    """
    call = pickle.dumps((function, args, seconds))
    with _pool.reserved_for(owner):
        try:
            answer = _pool.send(call)
        except OSError:  # The server may have been killed since its last call.
            answer = _pool.send(call, on_new_server=True)
    if isinstance(answer, Exception):
        raise answer
    return answer


class _Server:
    def __init__(self) -> None:
        self.connection, theirs = Pipe()
        program = f"from {__name__} import serve; serve({theirs.fileno()})"
        with theirs:
            self._process = subprocess.Popen(
                [sys.executable, "-P", "-c", program],
                env=os.environ | {"PYTHONPATH": os.pathsep.join([_ROOT, *sys.path]), "RUST_BACKTRACE": "0"},
                stdin=subprocess.DEVNULL,
                stdout=subprocess.DEVNULL,
                pass_fds=[theirs.fileno()],
                start_new_session=True,  # so that Ctrl-C does not reach the server
            )

    def close(self) -> None:
        self.connection.close()
        self._process.wait()


class _Pool:
    """Owners share the servers' time fairly, and each has one call running at a time."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._waiting: FairQueue[threading.Event] = FairQueue()
        self._running: set[Hashable] = set()
        self._idle: list[_Server] = []

    @contextmanager
    def reserved_for(self, owner: Hashable) -> Iterator[None]:
        may_start = threading.Event()
        with self._lock:
            self._waiting.push(owner, may_start)
            self._start_next()
        may_start.wait()
        started = time.monotonic()
        try:
            yield
        finally:
            with self._lock:
                self._running.remove(owner)
                self._waiting.charge(owner, time.monotonic() - started)
                self._start_next()

    def _start_next(self) -> None:
        if len(self._running) < CALLS_AT_ONCE and (found := self._waiting.pop(lambda each: each not in self._running)):
            owner, may_start = found
            self._running.add(owner)
            may_start.set()

    def send(self, call: bytes, on_new_server: bool = False) -> Any:
        with self._lock:
            idle = self._idle.pop() if self._idle and not on_new_server else None
        server = idle or _Server()
        try:
            server.connection.send_bytes(call)
            answer = server.connection.recv()
        except BaseException as error:
            server.close()
            if isinstance(error, EOFError):
                raise ChildProcessError("The sandbox's server ended.") from None
            raise
        with self._lock:
            self._idle.append(server)
        return answer

    def close(self) -> None:
        with self._lock:
            while self._idle:
                self._idle.pop().close()


_ROOT = str(Path(__file__).parents[2])  # an editable install may not have it on `sys.path`
_pool = _Pool()
atexit.register(_pool.close)


def serve(descriptor: int) -> None:
    parent = Connection(descriptor)
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    with suppress(EOFError, ConnectionError):
        while True:
            parent.send(_supervise(parent, *parent.recv()))


def _supervise(parent: Connection, function: Callable[..., Any], args: tuple[Any, ...], seconds: float) -> Any:
    """Returns an Outcome, or the exception that the caller raises."""
    results, theirs = Pipe(duplex=False)
    if not (pid := os.fork()):
        parent.close()
        _call(theirs, function, args, seconds)
    theirs.close()
    answer, is_too_large = None, False
    try:
        # macOS does not enforce limits on a process's memory, so it is watched from here.
        while not is_too_large and not (ready := wait([parent, results], POLL_SECONDS)):
            with suppress(psutil.NoSuchProcess):
                is_too_large = psutil.Process(pid).memory_info().rss > MEMORY_BYTES
        if results in ready:
            with suppress(EOFError, OSError):
                answer = results.recv()
    finally:
        results.close()
        os.kill(pid, signal.SIGKILL)  # a process that is already ending keeps its own status
        _, status, usage = os.wait4(pid, 0)

    ending = -os.waitstatus_to_exitcode(status)
    if is_too_large or ending == signal.SIGABRT:  # Rust aborts when it cannot allocate
        return SandboxError(f"takes more than {MEMORY_BYTES >> 20} MiB of memory")
    if isinstance(answer, Exception):
        return answer
    if answer is not None:
        value, baseline = answer
        return Outcome(value, usage.ru_utime + usage.ru_stime, _bytes(usage.ru_maxrss - baseline))
    if ending == signal.SIGPROF:
        return SandboxError(f"takes more than {seconds:g} s of processor time")
    if ending in (signal.SIGSEGV, signal.SIGBUS):
        return SandboxError("overflows the stack")
    return ChildProcessError(f"The sandbox's process was ended by signal {ending}.")


def _call(results: Connection, function: Callable[..., Any], args: tuple[Any, ...], seconds: float) -> NoReturn:
    try:
        os.dup2(1, 2)  # A panic in Rust would print parts of a request. Standard output goes nowhere.
        os.nice(NICENESS)
        with suppress(ValueError, OSError):  # it stops an allocation that is too quick for the server to see
            resource.setrlimit(resource.RLIMIT_DATA, (2 * MEMORY_BYTES, 2 * MEMORY_BYTES))
        baseline = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
        signal.signal(signal.SIGPROF, signal.SIG_DFL)  # the default ends the process, even inside a library's own code
        signal.setitimer(signal.ITIMER_PROF, seconds)
        results.send((function(*args), baseline))
    except MemoryError:
        os.abort()
    except BaseException as error:  # a panic in Rust is not an Exception
        results.send(SandboxError(f"fails with {type(error).__name__}: {' '.join(str(error).split())[:200]}"))
    finally:
        os._exit(0)


def _bytes(maxrss: int) -> int:
    return maxrss if sys.platform == "darwin" else maxrss * 1024
