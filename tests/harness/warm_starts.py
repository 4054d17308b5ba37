"""Starts the tests' `reins` commands as forks of a warm parent, as `reins serve` starts its engines.

Run as a script, this file is that parent. It has the libraries of a web process too, and a supervisor that is forked
from it forks all of its children too. Each fork still reads its own settings, and imports the application itself.
"""

import atexit
import importlib
import os
import runpy
import socket
import subprocess
import sys
import threading
from contextlib import suppress
from functools import cache, partial
from pathlib import Path

from setproctitle import setproctitle

from reins.supervisor import launching, warm_parent
from reins.supervisor.launching import Launch

LIBRARIES = """
    aiohttp autobahn.twisted.websocket django.core.handlers.asgi django.db.backends.postgresql.base
    django.db.backends.sqlite3.base django.test jinja2.sandbox joblib jsonschema_rs llguidance numpy prometheus_client
    psutil pydantic.fields pydantic.type_adapter redis.asyncio tokenizers twisted.internet.asyncioreactor
    twisted.internet.endpoints twisted.web.http yaml
""".split()  # noqa: SIM905
# Python and those libraries read these as they start, so a process that needs other values starts cold.
READ_EARLY = "PYTHON", "OMP_", "SSL_", "LC_", "LANG", "TZ", "TMPDIR", "LD_"

_forking = threading.Lock()  # a process adopts one fork at a time


def suit(environment):
    return launching.CAN_FORK and _read_early(environment) == _parent()[1]


def fork(arguments, environment, output, errors):
    with _forking, Path(os.devnull).open() as nothing:
        launch = Launch("reins", arguments, environment, (nothing.fileno(), output.fileno(), errors.fileno()))
        return launching.fork(_parent()[0], launch)


def _read_early(environment):
    names = {name for name in environment if name.startswith(READ_EARLY)} - {"PYTHONPATH", "PYTHONDONTWRITEBYTECODE"}
    return {name: environment[name] for name in names}


@cache
def _parent():
    """Returns the socket to the parent, and the variables that it started with."""
    ours, theirs = socket.socketpair()
    environment = os.environ | {"PYTHONDONTWRITEBYTECODE": ""}  # or each fork would compile the application again
    with theirs:
        process = subprocess.Popen([sys.executable, "-P", __file__], env=environment, stdin=theirs, process_group=0)
    atexit.register(process.kill)
    assert ours.recv(1) == warm_parent.READY
    return ours, _read_early(environment)


def _keep_a_parent():
    """Gives a supervisor a copy of the parent, since it can adopt only its own descendants.

    Returns None in the supervisor, and in each of its children the module to run.
    """
    ours, theirs = socket.socketpair()
    with theirs:
        if os.fork():
            launching.spawn = partial(launching.fork, ours)
            return None
        os.dup2(theirs.fileno(), 0)
    ours.close()
    setproctitle("the tests' warm parent")
    return warm_parent.wait_to_fork()


def _serve():
    warm_parent.import_libraries()
    for name in LIBRARIES:
        importlib.import_module(name)
    from django.contrib.auth.hashers import PBKDF2PasswordHasher

    PBKDF2PasswordHasher.iterations = 1000  # each server's first password, and each login, would take half a second
    module = warm_parent.wait_to_fork()
    warm_parent.die_with_parent()  # a signal to pytest's process group does not reach a fork
    if sys.argv[1:2] == ["serve"]:
        module = _keep_a_parent() or module
    # Python does this much as it starts.
    sys.path[:0] = [str(Path.cwd()), *filter(None, os.environ.get("PYTHONPATH", "").split(os.pathsep))]
    sys.modules.pop("sitecustomize", None)
    with suppress(ModuleNotFoundError):
        importlib.import_module("sitecustomize")
    if module == warm_parent.__name__:
        warm_parent.main()
    else:
        runpy.run_module(module, run_name="__main__", alter_sys=True)


if __name__ == "__main__":
    _serve()
