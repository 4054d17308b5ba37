"""Starts a script's host, the process of `reins/supervisor/script_host.py`, and talks to it.

The host has Django and starts the engine, so nothing that the script has imported, configured or started can get in
their way. Each call gets a socket of its own. So threads may call at once, and an interrupt that lands in the middle of
a message spoils no later call.
"""

import json
import os
import socket
import subprocess
import sys
import weakref
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from typing import Any

from reins.library.prompts import as_json
from reins.supervisor import launching

MODULE = "reins.supervisor.script_host"
EXIT_SECONDS = 30  # for which a script waits for its host to end. One that needs longer ends by itself
_DJANGO_VARIABLES = ("DJANGO_SETTINGS_MODULE", "DATABASE_URL", "REDIS_URL")


class PromptError(ValueError):
    """A prompt was refused, and with it the whole list."""

    def __init__(self, message: str, index: int | None = None) -> None:
        super().__init__(message)
        self.index = index


class Host:
    def __init__(self, flags: Mapping[str, Any], settings: Mapping[str, Any]) -> None:
        """Returns once the model is loaded."""
        if sys.platform == "win32":
            raise RuntimeError("Reins does not run on Windows itself. Run the script inside WSL.")
        arguments = [str(os.getpid()), json.dumps(flags, default=as_json)]
        environment = _inherited() | {name: str(value) for name, value in settings.items()}
        self._control, theirs = _socket_pair()
        with theirs:  # The script's standard output may be its results, so the host gets only its standard error.
            process = launching.spawn(launching.Launch(MODULE, arguments, environment, (theirs.fileno(), 2, 2)))
        self.close = weakref.finalize(self, _end, process, self._control, os.getpid())
        try:
            self.facts: dict[str, Any] = next(_messages(self._control))
        except BaseException:
            self.close()
            raise

    @contextmanager
    def call(self, head: Mapping[str, Any], bodies: Sequence[str]) -> Iterator[Iterator[dict[str, Any]]]:
        """Yields the host's messages. Leaving the block aborts what is still live, and waits until that is stored."""
        if not self.close.alive:
            raise RuntimeError("This LLM has been closed.")
        ours, theirs = _socket_pair()
        with ours:
            try:
                with theirs, suppress(ConnectionError):  # Reading then finds that the host has gone.
                    socket.send_fds(self._control, [b"c"], [theirs.fileno()])
                with suppress(ConnectionError):
                    for line in (json.dumps({**head, "count": len(bodies)}), *bodies):
                        ours.sendall(f"{line}\n".encode())
                yield _messages(ours)
            finally:
                with suppress(OSError):
                    ours.shutdown(socket.SHUT_WR)
                    while ours.recv(2**16):
                        pass


def _messages(line: socket.socket) -> Iterator[dict[str, Any]]:
    with suppress(ConnectionError), line.makefile("rb") as lines:
        while (text := lines.readline()).endswith(b"\n"):
            if not (error := (message := json.loads(text)).get("error")):
                yield message
            elif error.get("index") is not None:
                raise PromptError(error["message"], error["index"])
            else:
                raise (ValueError if error["is_invalid"] else RuntimeError)(error["message"])
    raise RuntimeError("The processes of this LLM have ended. Their log, on standard error, has the cause.")


def _socket_pair() -> tuple[socket.socket, socket.socket]:
    ours, theirs = socket.socketpair()
    ours.settimeout(None)  # The script may have set a default.
    return ours, theirs


def _inherited() -> dict[str, str]:
    """The script's environment, without what is meant for the script's own Django project, or for systemd."""
    settings = getattr(sys.modules.get("django.conf"), "settings", None)
    if settings is not None and settings.configured:
        has_own_project = "requests_app" not in settings.INSTALLED_APPS
    else:
        has_own_project = os.environ.get("DJANGO_SETTINGS_MODULE", "") not in ("", "reins.settings")
    left_out = ["NOTIFY_SOCKET", *_DJANGO_VARIABLES * has_own_project]
    return {name: value for name, value in os.environ.items() if name not in left_out}


def _end(process: launching.ChildProcess, control: socket.socket, owner: int) -> None:
    with control:
        if os.getpid() == owner:  # A fork of the script runs this too, when it exits.
            with suppress(OSError):
                control.shutdown(socket.SHUT_RDWR)  # Closing would not be enough, while a fork has a copy.
            with suppress(subprocess.TimeoutExpired):
                process.wait(EXIT_SECONDS)
