"""How `reins reload` reaches a server, and hears of the outcome.

Each server listens on a Unix socket in the data folder, which only its owner can open. A killed server's socket refuses
connections, so nothing is ever sent to a process that has merely got its id. Each message is a line of JSON.
"""

import json
import logging
import os
import secrets
import socket
from collections.abc import Iterator
from contextlib import suppress
from typing import Any, Self

from django.conf import settings

from reins.backends.local_layer import short_path
from reins.environment import data_folder_errors
from reins.supervisor.hangups import Hangups
from requests_app.auth.callers import Actor
from requests_app.models import Request

FOLDER = settings.REINS_DATA_DIR / "servers"
PATIENCE_SECONDS = 2  # of the server, with a command that does not write or read

log = logging.getLogger(__name__)


class ReloadRequest:
    """All that it is told also goes to the log. A reload goes on if its command has gone."""

    def __init__(self, actor: Actor, command: socket.socket | None = None) -> None:
        self.actor, self._command = actor, command

    def tell(self, line: str) -> None:
        log.info("%s", line)
        self._send({"line": line})

    def end(self, error: str | None = None, has_config: bool = True) -> None:
        if error:
            log.error("%s", error)
        self._send({"error": error, "has_config": has_config})
        if self._command:
            self._command.close()

    def _send(self, message: dict[str, Any]) -> None:
        if self._command:
            with suppress(OSError):
                _send(self._command, message)


class ReloadListener:
    """The server's end."""

    def __init__(self, hangups: Hangups) -> None:
        self._hangups, self._socket = hangups, socket.socket(socket.AF_UNIX)
        self._path = FOLDER / f"{os.getpid()}-{secrets.token_hex(4)}"  # containers may share the folder, and an id

    def __enter__(self) -> Self:
        with data_folder_errors(f"create a socket in {FOLDER}"):
            FOLDER.mkdir(mode=0o700, exist_ok=True)
            for other in connections():  # this removes the sockets of killed servers
                other.close()
            hidden = short_path(FOLDER) / f".{self._path.name}"  # until it listens, it would pass for one of those
            self._socket.bind(str(hidden))
            self._socket.listen()
            hidden.rename(self._path)
        return self

    def __exit__(self, *error: Any) -> None:
        with suppress(OSError):
            self._path.unlink()
        self._socket.close()

    def next(self, seconds: float) -> ReloadRequest | None:
        """Waits for at most so long."""
        if self._hangups.take_reload():
            return ReloadRequest(Actor("SIGHUP", Request.Via.CLI))
        with suppress(OSError, ValueError):
            self._socket.settimeout(seconds)
            command = self._socket.accept()[0]
            command.settimeout(PATIENCE_SECONDS)
            with command, command.makefile("rb") as lines:
                sent = json.loads(lines.readline())
                return ReloadRequest(Actor(sent["actor"], Request.Via.CLI, sent["note"]), command.dup())
        return None


def connections() -> Iterator[socket.socket]:
    """One to each running server of the data folder."""
    for path in sorted(FOLDER.glob("[0-9]*")):
        server = socket.socket(socket.AF_UNIX)
        try:
            server.connect(str(short_path(FOLDER) / path.name))
        except (ConnectionRefusedError, FileNotFoundError):
            server.close()
            path.unlink(missing_ok=True)
        else:
            yield server


def ask(server: socket.socket, actor: Actor) -> Iterator[dict[str, Any]]:
    """Yields messages that have a `line`, and last of all one that has an `error`, which may be None."""
    with suppress(ConnectionError), server, server.makefile("rb") as lines:
        _send(server, {"actor": actor.name, "note": actor.note})
        for message in map(json.loads, lines):
            yield message
            if "error" in message:
                return
    yield {"error": "The server has stopped before the reload was done.", "has_config": True}


def _send(connection: socket.socket, message: dict[str, Any]) -> None:
    connection.sendall(f"{json.dumps(message)}\n".encode())
