"""Starts the tests' `reins` commands as forks of a warm parent, as `reins serve` starts its engines.

Run as a script, this file is that parent. It has the libraries of a web process too, and a supervisor that is forked
from it forks all of its children too. Each fork still reads its own settings, and imports the application itself.
"""

import atexit
import importlib
import os
import re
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
# A second parent has these as well, for the commands that load a real model or a chat template.
MODEL_LIBRARIES = "numba", "transformers.models.auto.tokenization_auto", "transformers.models.llama.modeling_llama"
# Python and the libraries read these as they start, so a process that needs other values cannot be forked.
READ_EARLY = "PYTHON", "OMP_", "SSL_", "LC_", "LANG", "TZ", "TMPDIR", "LD_"
READ_BY_MODEL_LIBRARIES = "HF_", "NUMBA_", "TRANSFORMERS_", "TRITON_", "CUDA_", "XDG_", "HOME"

_forking = threading.Lock()  # a process adopts one fork at a time
_inherited = dict(os.environ)


def suit(environment):
    return launching.CAN_FORK and _agrees(environment, READ_EARLY)


def fork(arguments, environment, output, errors):
    with_models = _loads_a_model(arguments, environment) and _agrees(environment, READ_BY_MODEL_LIBRARIES)
    with _forking, Path(os.devnull).open() as nothing:
        launch = Launch("reins", arguments, environment, (nothing.fileno(), output.fileno(), errors.fileno()))
        return launching.fork(_parent(with_models), launch)


def _agrees(environment, prefixes):
    differing = {name for name, _ in environment.items() ^ _inherited.items() if name.startswith(prefixes)}
    return differing <= {"PYTHONPATH", "PYTHONDONTWRITEBYTECODE"}


def _loads_a_model(arguments, environment):
    flags = " ".join(map(str, arguments))
    if config := re.search(r"--config=(\S+)", flags):
        flags += Path(config[1]).read_text() if Path(config[1]).exists() else ""
    if arguments[0] not in ("serve", "engine") or re.search("upstream.api", flags):
        return False
    return not environment.get("FAKE_ENGINE") or bool(re.search("chat.template", flags))


@cache
def _parent(with_models):
    """Returns the socket to a new parent, once that is ready."""
    ours, theirs = socket.socketpair()
    command = [sys.executable, "-P", __file__, *(MODEL_LIBRARIES if with_models else ())]
    environment = _inherited | {"PYTHONDONTWRITEBYTECODE": ""}  # or each fork would compile the application again
    with theirs:
        process = subprocess.Popen(command, env=environment, stdin=theirs, process_group=0)
    atexit.register(process.kill)
    assert ours.recv(1) == warm_parent.READY
    return ours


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
    os.environ["PYTORCH_NVML_BASED_CUDA_CHECK"] = "1"  # as in inference/local/preloading.py
    for name in LIBRARIES + sys.argv[1:]:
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
