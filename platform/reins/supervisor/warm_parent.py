"""A process that imports an engine's libraries once, and forks each engine, which so starts seconds sooner.

It reads no settings, opens no database and uses no device, so a fork has nothing to undo: it takes on its own
environment, and runs its command from the top. Standard input is a socket, on which `launching.fork` sends requests.
"""

import ctypes
import fcntl
import gc
import importlib
import json
import os
import runpy
import signal
import socket
import sys
import time
from contextlib import suppress
from typing import Any

from setproctitle import setproctitle

from inference.interface.errors import cause_of
from requests_app.worker.preloading import preload

READY = b"r"  # as in supervision.py, which cannot be imported here: it reads the environment as it is imported
MOST_DESCRIPTORS = 16
_PR_SET_PDEATHSIG = 1
# What every command imports. None of these reads the settings when it is imported.
LIBRARIES = (
    "channels.layers",
    "django.contrib.admin",
    "django.core.management.commands.migrate",
    "django.utils.log",
    "platformdirs",
    "psycopg",
    "pydantic.main",
    "reins.cli",
    "rest_framework.compat",
)

_inherited = dict(os.environ)


def import_libraries() -> None:
    gc.disable()  # imports leave little garbage, and looking for it would take seconds
    for name in LIBRARIES:
        importlib.import_module(name)


def wait_to_fork() -> str:
    """Returns only in a fork, with the module that it is to run. The warm parent exits when its socket closes."""
    gc.freeze()  # a collection would write to every object, and so make each fork copy its memory
    gc.enable()
    with socket.socket(fileno=os.dup(0)) as requests, suppress(ConnectionError):
        requests.send(READY)
        while descriptors := socket.recv_fds(requests, 1, MOST_DESCRIPTORS)[1]:
            if _fork_an_orphan():
                requests.close()
                return _become(_exchange(descriptors[0]), descriptors[1:])
            for each in descriptors:
                os.close(each)
    os._exit(0)


def _fork_an_orphan() -> bool:
    """Forks twice, so that whoever asked adopts the new process. Returns True in that process, once it is adopted."""
    if middle := os.fork():
        os.waitpid(middle, 0)
        return False
    middle = os.getpid()
    if os.fork():
        os._exit(0)
    os.setpgid(0, 0)
    while os.getppid() == middle:
        time.sleep(0.001)
    return True


def _exchange(descriptor: int) -> dict[str, Any]:
    """Sends this process's id, and returns the request. If whoever asked has given up, the process exits."""
    with suppress(OSError, ValueError), socket.socket(fileno=descriptor) as asker, asker.makefile("rb") as request:
        asker.sendall(str(os.getpid()).encode())
        return json.load(request)
    os._exit(1)


def _become(request: dict[str, Any], descriptors: list[int]) -> str:
    # A descriptor may have arrived under the very number that another one needs, so all are moved out of the way.
    moved = [fcntl.fcntl(each, fcntl.F_DUPFD, max(request["numbers"] + descriptors) + 1) for each in descriptors]
    for each in descriptors:
        os.close(each)
    for each, number in zip(moved, request["numbers"], strict=True):
        os.dup2(each, number)
        os.close(each)
    os.chdir(request["folder"])
    sys.argv[1:] = request["arguments"]
    sys.orig_argv = [sys.executable, "-m", request["module"], *request["arguments"]]
    setproctitle(request["title"] or " ".join(sys.orig_argv))  # `ps` would show the warm parent's command
    set_by_imports = dict(os.environ.items() - _inherited.items())
    os.environ.clear()
    os.environ.update(set_by_imports | request["environment"])
    return request["module"]


def die_with_parent() -> None:
    """A fork does not inherit this."""
    ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)


def main() -> None:
    die_with_parent()  # while it imports, it would not see its socket close
    import_libraries()
    try:
        preload()
    except Exception as error:
        sys.exit(f"reins: Engines will restart slowly, as their libraries cannot be kept imported: {cause_of(error)}")
    runpy.run_module(wait_to_fork(), run_name="__main__", alter_sys=True)


if __name__ == "__main__":
    main()
