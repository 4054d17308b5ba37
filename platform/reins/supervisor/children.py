"""The processes that `reins serve` keeps running: how each is started, watched and stopped."""

import json
import math
import os
import signal
import socket
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace

from django.conf import settings

from inference.interface.options import EngineOptions
from reins.supervisor import launching, web_count
from reins.supervisor.config import EngineConfig
from reins.supervisor.launching import ChildProcess, Launch
from requests_app.core.supervision import (
    DRAIN,
    HANDOVER_EXIT,
    READY,
    RESTARTED,
    STANDBY,
    SUPERVISED,
    SilenceTimer,
)
from requests_app.lifecycle.heartbeat import new_id

STARTING_SECONDS = 60  # how long a starting child may be silent, since loading a model can block all of its threads
STEADY_SECONDS = 1  # a child that was ready for this long is restarted at once; one that was ready at all, within it
STANDBY_SECONDS = 3  # after an engine is ready, so that starting its standby does not slow the streams that it resumes
FIRST_DELAY_SECONDS = 0.5
MAX_DELAY_SECONDS = 30
_SIGNAL_NAMES = {each.value: each.name for each in signal.Signals}

Launcher = Callable[[Launch], ChildProcess]


class Child:
    """A command that should always be running. It is watched through a socket, as it may have the database locked."""

    fails_alone = False  # otherwise a child that cannot start ends the supervisor
    module = "reins"

    def __init__(self, kind: str, arguments: Sequence[str], descriptors: Sequence[int] = ()) -> None:
        self.title, self.public_id = f"The {kind} process", new_id(kind)
        self.is_running = self.is_ready = self.was_ever_ready = False
        self.start_at = self._next_delay = 0.0
        self._kind, self._arguments, self._descriptors = kind, [kind, *arguments], descriptors

    def start(self) -> None:
        self.is_running, self._went_silent, self._silence = True, False, SilenceTimer()
        self.process, self._socket = self._next_process()

    def fileno(self) -> int:
        """It becomes readable when the process sends something, or ends."""
        return self._socket.fileno()

    def poll(self) -> int | None:
        """Kills the process if it has been silent for too long. Returns its exit status, once it has one."""
        with suppress(OSError):
            if received := self._socket.recv(4096):
                self._silence.end()
                if READY in received and not self.is_ready:
                    self.is_ready = self.was_ever_ready = True
                    self._ready_at = time.monotonic()
        if self._has_hung():
            self._went_silent = True
            self.process.kill()
        return self.process.poll()

    def describe_exit(self) -> str:
        status = self.process.returncode
        if self._went_silent:
            return "went silent, and was killed"
        if status and status < 0:
            return f"was killed by {_SIGNAL_NAMES.get(-status, f'signal {-status}')}"
        return f"exited with status {status}"

    def schedule_restart(self) -> float:
        """Cleans up after an exit, and returns the delay until the next start. It doubles while starts keep failing."""
        delay = self._next_delay
        if self.is_ready:
            delay = 0 if time.monotonic() - self._ready_at > STEADY_SECONDS else min(delay, STEADY_SECONDS)
        self._next_delay = min(2 * delay or FIRST_DELAY_SECONDS, MAX_DELAY_SECONDS)
        self.start_at = time.monotonic() + delay
        self.is_running = self.is_ready = False
        self.public_id = self._next_id()
        self._socket.close()
        return delay

    def stop(self, drain: bool) -> None:
        with suppress(OSError):
            if not self.is_ready:  # it may not be reading its socket yet, and it has no requests to finish
                self.process.terminate()
            elif drain:
                self._socket.send(DRAIN)
            else:
                self._socket.shutdown(socket.SHUT_WR)

    def _next_process(self) -> tuple[ChildProcess, socket.socket]:
        return self._open(self._launch, self._variables())

    def _open(self, launch: Launcher, variables: Mapping[str, str]) -> tuple[ChildProcess, socket.socket]:
        # The pair closes when the supervisor dies, however that happens.
        ours, theirs = socket.socketpair()
        ours.setblocking(False)
        with theirs:
            environment, streams = {**os.environ, **variables}, (theirs.fileno(), 1, 2)
            return launch(Launch(self.module, self._arguments, environment, streams, self._descriptors)), ours

    def _launch(self, launch: Launch) -> ChildProcess:
        return launching.spawn(launch)

    def _variables(self) -> Mapping[str, str]:
        return {SUPERVISED: self.public_id}

    def _next_id(self) -> str:
        return new_id(self._kind)

    def _has_hung(self) -> bool:
        return self._silence.exceeds(settings.REINS_EXPIRY_SECONDS if self.is_ready else STARTING_SECONDS)


class WarmParent(Child):
    """The process of `warm_parent.py`. Engines do without it while it is down, so its failure only slows them."""

    fails_alone = True
    module = "reins.supervisor.warm_parent"

    def __init__(self) -> None:
        super().__init__("warm", [])
        self.title, self._arguments = "The engines' warm parent", []

    @property
    def is_importing(self) -> bool:
        """Whether engines should wait for it. They give up on one that takes very long."""
        return self.is_running and not self.is_ready and not self._silence.exceeds(STARTING_SECONDS)

    def schedule_restart(self) -> float:
        """If its imports have failed, they would fail again."""
        has_failed = not self.is_ready and (self.process.returncode or 0) > 0
        self._next_delay = math.inf if has_failed else self._next_delay
        return super().schedule_restart()

    def if_useful_to(self, model: EngineOptions) -> "WarmParent | None":
        """An upstream's engine needs no torch, so it gains nothing from a warm parent."""
        return self if launching.CAN_FORK and not model.upstream else None

    def fork_or_spawn(self, launch: Launch) -> ChildProcess:
        if self.is_ready:
            try:
                return launching.fork(self._socket, launch)
            except OSError:
                self.process.kill()  # it has died or frozen, and the supervisor starts another
        return launching.spawn(launch)

    def stop(self, drain: bool) -> None:
        self.process.kill()  # it has nothing to finish, and may be frozen

    def _variables(self) -> Mapping[str, str]:
        return {}

    def _has_hung(self) -> bool:
        return False  # it sends nothing while it imports or sleeps, so a frozen one shows only when it is to fork


class Engine(Child):
    """While it is ready, a standby waits beside it, which is the next engine with half of its start behind it."""

    has_standby = True
    is_held = False  # a reload has stopped it, and may yet start it again

    def __init__(self, model: str, arguments: Sequence[str], warm_parent: WarmParent | None) -> None:
        super().__init__("engine", arguments)
        self.model, self.warm_parent = model, warm_parent
        self._standby: tuple[ChildProcess, socket.socket] | None = None
        self._needs_standby = False

    @property
    def names(self) -> dict[str, list[str] | None]:
        """Fields of its row."""
        return {}

    def poll(self) -> int | None:
        status = super().poll()
        if self._standby and self._standby[0].poll() is not None:
            self.end_standby()
        is_steady = status is None and self.is_ready and time.monotonic() - self._ready_at > STANDBY_SECONDS
        if self._needs_standby and is_steady and self.warm_parent and self.warm_parent.is_ready:
            self._needs_standby = False  # One that fails is not replaced, since the next would fail too.
            self._standby = self._open(self._launch_standby, {**self._variables(), STANDBY: "1"})
        return status

    def end_standby(self) -> None:
        self._needs_standby = False
        if self._standby:
            (process, line), self._standby = self._standby, None
            line.close()
            process.kill()
            process.wait()

    def _next_process(self) -> tuple[ChildProcess, socket.socket]:
        standby, self._needs_standby = self._standby, self.has_standby
        if standby:
            with suppress(OSError):
                standby[1].sendall(f"{json.dumps(self._variables())}\n".encode())
                self._standby = None
                return standby
            self.end_standby()
        return super()._next_process()

    def _variables(self) -> Mapping[str, str]:
        return {**super()._variables(), **({RESTARTED: "1"} if self.was_ever_ready else {})}

    def _launch_standby(self, launch: Launch) -> ChildProcess:
        return self._launch(replace(launch, title=f"reins standby {self.model}"))

    def _launch(self, launch: Launch) -> ChildProcess:
        return self.warm_parent.fork_or_spawn(launch) if self.warm_parent else launching.spawn(launch)


class AssignedEngine(Engine):
    """An engine of a config file. Its processes share one id and one row, so it stays listed while none is loaded."""

    fails_alone = True

    def __init__(self, config: EngineConfig, warm_parent: WarmParent) -> None:
        super().__init__(config.options.name, config.arguments, warm_parent.if_useful_to(config.options))
        self.title, self.config = f"The engine of {self.model}", config
        self.has_standby = config.assignment.stays_loaded  # The others are meant to take no memory.
        self.last_crash: str | None = None
        self._unready_starts = 0

    @property
    def names(self) -> dict[str, list[str] | None]:
        return self.config.assignment.names

    def reassign(self, config: EngineConfig) -> None:
        """Takes a config that runs like its own. A new share of a GPU holds from its next process on."""
        before, self.config = self.config, config
        self._arguments, self.has_standby = [self._kind, *config.arguments], config.assignment.stays_loaded
        has_new_share = config.share != before.share and not web_count.computes_on_cpu(config.options)
        if has_new_share or self.has_standby != before.assignment.stays_loaded:
            self.end_standby()
            self._needs_standby = self.has_standby
        if self.is_running and config.assignment != before.assignment:
            with suppress(OSError):
                self._socket.sendall(config.assignment.as_line())

    def schedule_restart(self) -> float:
        """A process that has handed over, or was held, is followed at once. The next waits if a load has failed."""
        is_planned = self.is_held or self.process.returncode == HANDOVER_EXIT
        self.last_crash = None if is_planned else self.describe_exit()
        self._unready_starts = 0 if self.is_ready else self._unready_starts + 1
        self._next_delay = 0 if is_planned else self._next_delay
        return super().schedule_restart()

    def _variables(self) -> Mapping[str, str]:
        assignment = replace(self.config.assignment, last_crash=self.last_crash, unready_starts=self._unready_starts)
        return {**self.config.variables, **assignment.as_variables(), **super()._variables()}

    def _next_id(self) -> str:
        return self.public_id
