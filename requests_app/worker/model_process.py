"""The child process in which an engine loads and steps a local model, so that the two share no interpreter lock.

It has no database connection and no state of its own that matters. It ends with its parent, however that ends.

An upstream's backend computes nothing, so it needs no such process: the same loop steps it on the engine's main thread.
"""

import ctypes
import logging
import multiprocessing
import os
import select
import signal
import sys
import threading
import traceback
from contextlib import suppress
from multiprocessing.connection import Connection
from pathlib import Path
from typing import TYPE_CHECKING, Any

import django
from django.apps import apps
from setproctitle import setproctitle

from inference.interface.backend import Description
from inference.interface.errors import ModelError
from inference.interface.options import EngineOptions
from requests_app.core.errors import first_line
from requests_app.worker import loading
from requests_app.worker.cores import CoreLock
from requests_app.worker.messages import Commands, Report
from requests_app.worker.model_loop import ModelLoop

if TYPE_CHECKING:  # a spawned child imports this file before Django is set up
    from requests_app.worker.mailbox import EngineMailbox

# A fork inherits the imports of a warm parent. On macOS, system libraries are not safe in one.
START_METHOD = "fork" if sys.platform == "linux" else "spawn"
# The model fills every core, so an abort or a flush should come before it. But a higher niceness would starve it:
# beside a busy program, it gets 39% of a core at 2, and 10% at 10.
MODEL_NICENESS = 2
STACK_SECONDS = 1  # how long a hung process has to say where it is
EXIT_SECONDS = 10  # freeing a GPU takes time, and a driver that has hung may never let the process end
DESCRIBE = "describe"
_PR_SET_PDEATHSIG = 1

log = logging.getLogger(__name__)


class ModelLostError(Exception):
    """The model process has ended. The message continues "The engine …"."""

    def __init__(self, loss: str, killed_by: int | None = None) -> None:
        super().__init__(loss)
        self.killed_by = killed_by  # the signal


class ModelProcess:
    """The parent's side. Make it on the main thread, before any other thread starts and with no database connection."""

    def __init__(self, options: EngineOptions, locks: Path | None) -> None:
        """With `locks`, a model on the CPU takes turns on the cores with the others that have that folder."""
        context: Any = multiprocessing.get_context(START_METHOD)
        # The child ends as soon as the lifeline closes. It answers any message on that with the stack of its loop.
        (self._messages, messages), (self._lifeline, lifeline) = context.Pipe(), context.Pipe()
        ends = messages, lifeline, [self._messages, self._lifeline]
        self._process = context.Process(target=_run, args=(*ends, options, locks), name="model")
        with messages, lifeline:
            self._process.start()

    def describe(self) -> Description:
        """Raises ModelError or ModelLostError, as `load` does."""
        return self._ask(DESCRIBE)

    def load(self, adapters: dict[str, Path]) -> loading.Ready:
        return self._ask(adapters)

    def relay(self, mailbox: "EngineMailbox") -> None:
        """Carries messages between the mailbox and the model loop, until it raises a ModelLostError."""
        threading.Thread(target=self._send_commands, args=[mailbox], name="commands", daemon=True).start()
        while True:
            mailbox.report(self._receive())

    def stack(self) -> str:
        """Where its loop is."""
        with suppress(OSError, EOFError):
            self._lifeline.send(None)
            if self._lifeline.poll(STACK_SECONDS):
                return self._lifeline.recv()
        return "Its process does not answer."

    def end(self) -> None:
        """Returns once its memory is free, so that the next engine finds room."""
        self._process.kill()
        self._process.join(EXIT_SECONDS)

    def _ask(self, task: str | dict[str, Path]) -> Any:
        with suppress(OSError):
            self._messages.send(task)
        return self._receive()

    def _receive(self) -> Any:
        try:
            message = self._messages.recv()
        except (EOFError, OSError):
            self._process.join(EXIT_SECONDS)
            if (status := self._process.exitcode or 0) < 0:
                name = next((each.name for each in signal.Signals if each == -status), f"signal {-status}")
                raise ModelLostError(f"was killed by {name}", -status) from None
            raise ModelLostError(f"exited with status {status}") from None
        if isinstance(message, Exception):
            raise message
        return message

    def _send_commands(self, mailbox: "EngineMailbox") -> None:
        """It has a thread of its own, because the pipe can be full for as long as a step takes."""
        try:
            while commands := mailbox.take_commands(None):
                self._messages.send(commands)
        except OSError:
            pass  # `relay` finds out how the process has ended
        except BaseException:
            self._process.kill()  # otherwise the requests would wait for ever
            raise


class _Pipe:
    """The model loop's Channel."""

    stopping = False  # the parent kills the process instead

    def __init__(self, messages: Connection) -> None:
        self._messages = messages

    def take_commands(self, seconds: float) -> Commands | None:
        # `Connection.poll` builds a selector each time, which is too slow for every step.
        return self._messages.recv() if select.select([self._messages], [], [], seconds)[0] else None

    def report(self, report: Report) -> None:
        self._messages.send(report)


def _run(
    messages: Connection, lifeline: Connection, parents: list[Connection], options: EngineOptions, locks: Path | None
) -> None:
    for end in parents:
        end.close()
    # A terminal or systemd signals both processes, and the parent decides what follows.
    for number in signal.SIGINT, signal.SIGTERM, signal.SIGHUP:
        signal.signal(number, lambda *_: None)
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)  # which works even while no thread can run
        setproctitle(f"reins model {options.name}")
    threading.Thread(target=_follow, args=[lifeline], name="lifeline", daemon=True).start()
    os.nice(MODEL_NICENESS)
    if not apps.ready:
        django.setup()  # for the log
    try:
        if (task := messages.recv()) == DESCRIBE:
            messages.send(loading.describe(options))
        else:
            engine, ready = loading.load(options, task)
            messages.send(ready)
            cores = CoreLock(locks) if locks and ready.device == "cpu" else None
            del ready  # it has a copy of the tokenizer
            ModelLoop(engine, _Pipe(messages), cores).run()
    except ModelError as error:
        messages.send(ModelError(str(error)))
    except BaseException as error:
        if not lifeline.poll():  # otherwise the parent has gone, and that is all that went wrong
            log.exception("The model loop has crashed")
            messages.send(ModelLostError(f"crashed: {first_line(error)}"))
    finally:
        os._exit(0)


def _follow(lifeline: Connection) -> None:
    with suppress(EOFError, OSError):
        while True:
            lifeline.recv()
            lifeline.send(stack_of_main_thread())
    os._exit(1)


def stack_of_main_thread() -> str:
    return "".join(traceback.format_stack(sys._current_frames()[threading.main_thread().ident or 0])[-8:]).rstrip()
