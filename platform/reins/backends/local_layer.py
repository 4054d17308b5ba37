"""A channel layer with no broker, for the processes of one machine.

A channel is a Unix datagram socket, and a group membership is an empty file beside it. It sends only to groups, and
sending never waits: a message is dropped when it is too big, or when its reader is behind.
"""

import asyncio
import errno
import hashlib
import json
import os
import secrets
import socket
from contextlib import suppress
from pathlib import Path
from typing import Any

from channels.layers import BaseChannelLayer

from reins.environment import data_folder_errors

MESSAGE_BYTES = 128 * 1024  # no less than a notice may have
LINKS = Path("/tmp")  # where a long folder gets a short name. TMPDIR may be long itself, as on macOS


class LocalChannelLayer(BaseChannelLayer):
    extensions = ["groups"]

    def __init__(self, folder: Path) -> None:
        super().__init__()
        # What a reader has not taken counts against the socket that sent it, so each reader has a sender of its own.
        self._senders: dict[str, socket.socket] = {}
        self._readers: dict[str, socket.socket] = {}
        with data_folder_errors(f"create a socket in {folder}"):
            folder.mkdir(mode=0o700, exist_ok=True)
            folder.chmod(0o700)
            self._folder = short_path(folder)
            with _datagram_socket() as probe:  # some file systems cannot store a socket
                probe.bind(f"{self._folder}/probe.{secrets.token_hex(6)}")
                Path(probe.getsockname()).unlink()

    async def new_channel(self, prefix: str = "channel") -> str:
        channel = f"{prefix}.{secrets.token_hex(6)}"
        reader = _datagram_socket()
        reader.bind(str(self._folder / channel))
        self._readers[channel] = reader
        return channel

    async def receive(self, channel: str) -> dict[str, Any]:
        while True:
            data = await asyncio.get_running_loop().sock_recv(self._readers[channel], MESSAGE_BYTES)
            with suppress(ValueError, RecursionError):  # it is not a message, and must not end the reader
                if isinstance(message := json.loads(data), dict):
                    return message

    async def group_add(self, group: str, channel: str) -> None:
        self.require_valid_group_name(group)
        (self._folder / f"{group}@{channel}").touch()

    async def group_discard(self, group: str, channel: str) -> None:
        (self._folder / f"{group}@{channel}").unlink(missing_ok=True)

    async def group_send(self, group: str, message: dict[str, Any]) -> None:
        data = json.dumps(message).encode()
        names = os.listdir(self._folder)  # noqa: PTH208 (making Path objects would cost more than the send)
        for ended in self._senders.keys() - names:
            self._senders.pop(ended).close()
        for name in names:
            if name.startswith(f"{group}@") and len(data) <= MESSAGE_BYTES:
                self._deliver(name.partition("@")[2], data)

    def _deliver(self, channel: str, data: bytes) -> None:
        with suppress(OSError):  # a full buffer is EAGAIN on Linux, and ENOBUFS on macOS
            if channel not in self._senders:
                self._senders[channel] = _datagram_socket()
            try:
                self._senders[channel].sendto(data, f"{self._folder}/{channel}")
            except (ConnectionRefusedError, FileNotFoundError):  # the reader's process has ended
                for path in [self._folder / channel, *self._folder.glob(f"*@{channel}")]:
                    path.unlink(missing_ok=True)


def short_path(folder: Path) -> Path:
    """A path to the folder that leaves space for a socket's name, since its address is at most 103 bytes."""
    if len(bytes(folder)) <= 80:
        return folder
    links = LINKS / f"reins-{os.geteuid()}"
    links.mkdir(mode=0o700, exist_ok=True)
    if links.lstat().st_uid != os.geteuid():
        raise PermissionError(errno.EPERM, f"Its path is too long for a socket, and {links} belongs to another user")
    link = links / hashlib.sha256(bytes(folder)).hexdigest()[:32]
    with suppress(FileExistsError):
        link.symlink_to(folder)
    return link


def _datagram_socket() -> socket.socket:
    endpoint = socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM)
    endpoint.setblocking(False)
    for buffer in (socket.SO_SNDBUF, socket.SO_RCVBUF):  # these also bound one datagram, by default to 2 KiB on macOS
        endpoint.setsockopt(socket.SOL_SOCKET, buffer, 8 * MESSAGE_BYTES)
    return endpoint
