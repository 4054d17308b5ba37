"""How a web or engine process tells its supervisor that it is alive, and learns when to stop.

Under `reins serve`, standard input is a socket to the supervisor. Under systemd, NOTIFY_SOCKET names one.
"""

import ctypes
import json
import math
import os
import signal
import socket
import sys
import threading
import time
from contextlib import suppress
from dataclasses import asdict, dataclass, field

from django.conf import settings
from setproctitle import setproctitle

SUPERVISED = "REINS_SUPERVISED"  # set in a child of `reins serve`, to the public id of its Process row
ASSIGNED = "REINS_ASSIGNED"  # set in an engine of a config file, to its Assignment
STANDBY = "REINS_STANDBY"  # set in an engine that is to wait until the one before it has ended
RESTARTED = "REINS_RESTARTED"  # set in an engine if one before it has been ready
HANDOVER_EXIT = 4  # such an engine ends to free its memory, and the next one goes on from the state in its row
STARTING, READY = b"s", b"r"  # what a child sends to the supervisor
# The supervisor sends lines: this one, or a new Assignment. If it closes the socket, the child stops without draining.
DRAIN = b"d\n"
NOTIFY_SECONDS = 0.5
EXIT_SECONDS = 15  # this long after its drain, a process is killed, even if it is still waiting for the database
_PR_SET_PDEATHSIG = 1

_supervisor = socket.socket(fileno=os.dup(0)) if os.environ.get(SUPERVISED) else None
_reassigned: "Assignment | None" = None


@dataclass(frozen=True)
class Assignment:
    """What the supervisor tells an engine of a config file, besides its flags."""

    aliases: list[str] = field(default_factory=list)
    on_demand: bool = False
    idle_seconds: float | None = None
    fallbacks: list[str] = field(default_factory=list)
    last_crash: str | None = None  # how the previous process ended, as in "was killed by SIGKILL"
    unready_starts: int = 0  # of the processes before this one, since one was last ready

    @property
    def stays_loaded(self) -> bool:
        return not (self.on_demand or self.idle_seconds)

    @property
    def names(self) -> dict[str, list[str] | None]:
        return model_names(self.aliases, self.fallbacks)

    def as_variables(self) -> dict[str, str]:
        return {ASSIGNED: json.dumps(asdict(self))}

    def as_line(self) -> bytes:
        return f"{json.dumps(asdict(self))}\n".encode()

    def latest(self) -> "Assignment":
        """This one, unless a reload has sent this process another."""
        return _reassigned or self

    @classmethod
    def of_this_process(cls) -> "Assignment | None":
        return cls(**json.loads(os.environ[ASSIGNED])) if _supervisor and ASSIGNED in os.environ else None


def model_names(aliases: list[str], fallbacks: list[str]) -> dict[str, list[str] | None]:
    """As fields of an engine's row."""
    return {"aliases": aliases, "fallbacks": fallbacks or None}


def is_supervised() -> bool:
    return _supervisor is not None


def is_restart() -> bool:
    return _supervisor is not None and RESTARTED in os.environ


def is_standby() -> bool:
    return _supervisor is not None and STANDBY in os.environ


def wait_to_take_over() -> None:
    """The supervisor sends one line, with the variables that a new process would get. Without one, this exits."""
    line = b""
    while not line.endswith(b"\n"):
        if not (_supervisor and (byte := _supervisor.recv(1))):  # What follows the line is for `Shutdown`.
            sys.exit(0)
        line += byte
    del os.environ[STANDBY]
    os.environ.update(json.loads(line))
    setproctitle(" ".join(sys.orig_argv))


def notify_alive(ready: bool = True) -> None:
    with suppress(OSError):
        if _supervisor:
            _supervisor.send(READY if ready else STARTING, socket.MSG_DONTWAIT)
        elif address := os.environ.get("NOTIFY_SOCKET"):
            with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as systemd:
                address = f"\0{address[1:]}" if address.startswith("@") else address
                systemd.sendto(b"READY=1\nWATCHDOG=1" if ready else b"WATCHDOG=1", socket.MSG_DONTWAIT, address)


class SilenceTimer:
    """Times how long something has been silent. Time for which this process was itself suspended does not count."""

    def __init__(self) -> None:
        self._seconds = 0.0
        self._checked_at = time.monotonic()

    def end(self) -> None:
        self._seconds = 0.0

    def exceeds(self, seconds: float) -> bool:
        now = time.monotonic()
        self._seconds += min(now - self._checked_at, 2 * NOTIFY_SECONDS)
        self._checked_at = now
        return self._seconds > seconds


class Shutdown:
    """Whether the process should stop, and until when it may drain. Signal handlers use it, so it has no lock."""

    def __init__(self) -> None:
        self._deadline = math.inf
        self._signalled = self._enforces_exit = False

    @property
    def asked(self) -> bool:
        return self._deadline < math.inf

    @property
    def due(self) -> bool:
        return time.monotonic() >= self._deadline

    def ask(self, drain: float) -> None:
        if time.monotonic() + drain < self._deadline:
            self._deadline = time.monotonic() + drain
            if self._enforces_exit:  # SIGALRM has no handler, so it ends the process
                signal.alarm(math.ceil(drain) + EXIT_SECONDS)

    def on_signals(self) -> "Shutdown":
        """Drains at the first SIGTERM or Ctrl-C, and stops at once at the second."""
        for number in (signal.SIGTERM, signal.SIGINT):
            signal.signal(number, self._handle)
        return self

    def supervised(self) -> "Shutdown":
        """Obeys both signals and the supervisor, and kills the process if it outlasts its drain by EXIT_SECONDS."""
        self._enforces_exit = True
        if _supervisor:
            signal.signal(signal.SIGHUP, signal.SIG_IGN)  # it is meant for the supervisor, as from `pkill -HUP`
            if sys.platform == "linux":  # wake a suspended child when the supervisor dies, so that it can stop
                ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGCONT)
            threading.Thread(target=self._listen, args=[_supervisor], name="supervisor", daemon=True).start()
        return self.on_signals()

    def _handle(self, *signal_and_frame: object) -> None:
        self.ask(0 if self._signalled else settings.REINS_DRAIN_SECONDS)
        self._signalled = True

    def _listen(self, supervisor: socket.socket) -> None:
        global _reassigned
        with suppress(OSError, ValueError), supervisor.makefile("rb") as lines:
            for line in lines:
                if line == DRAIN:
                    self.ask(settings.REINS_DRAIN_SECONDS)
                else:
                    _reassigned = Assignment(**json.loads(line))
        self.ask(0)
