"""A channel layer with no broker, for the processes of one machine.

A channel is a Unix datagram socket, and a group membership is an empty file beside it. Sending never waits: a message
is dropped when it is too big, or when its reader is behind.
"""

import asyncio
import json
import os
import secrets
import socket
from contextlib import suppress
from pathlib import Path
from typing import Any

from channels.exceptions import ChannelFull
from channels.layers import BaseChannelLayer

MESSAGE_BYTES = 128 * 1024


class LocalChannelLayer(BaseChannelLayer):
    extensions = ["groups"]

    def __init__(self, folder: Path) -> None:
        super().__init__()
        folder.mkdir(mode=0o700, exist_ok=True)
        folder.chmod(0o700)
        # A socket's address holds about 100 bytes. Where it can, the folder goes by a name that is always short.
        alias = Path(f"/proc/self/fd/{os.open(folder, os.O_RDONLY)}")
        self._folder = alias if alias.is_dir() else folder
        self._sender = _datagram_socket()
        self._readers: dict[str, socket.socket] = {}

    async def new_channel(self, prefix: str = "channel") -> str:
        channel = f"{prefix}.{secrets.token_hex(6)}"
        self._readers[channel] = _datagram_socket()
        self._readers[channel].bind(str(self._folder / channel))
        return channel

    async def receive(self, channel: str) -> dict[str, Any]:
        return json.loads(await asyncio.get_running_loop().sock_recv(self._readers[channel], MESSAGE_BYTES))

    async def send(self, channel: str, message: dict[str, Any]) -> None:
        self.require_valid_channel_name(channel)
        if not self._deliver(channel, json.dumps(message).encode()):
            raise ChannelFull(channel)

    async def group_add(self, group: str, channel: str) -> None:
        self.require_valid_group_name(group)
        (self._folder / f"{group}@{channel}").touch()

    async def group_discard(self, group: str, channel: str) -> None:
        (self._folder / f"{group}@{channel}").unlink(missing_ok=True)

    async def group_send(self, group: str, message: dict[str, Any]) -> None:
        data = json.dumps(message).encode()
        for name in os.listdir(self._folder):  # noqa: PTH208 (paths would cost more than the send)
            if name.startswith(f"{group}@"):
                self._deliver(name.partition("@")[2], data)

    def _deliver(self, channel: str, data: bytes) -> bool:
        with suppress(OSError):
            try:
                return len(data) <= MESSAGE_BYTES and self._sender.sendto(data, f"{self._folder}/{channel}") > 0
            except (ConnectionRefusedError, FileNotFoundError):  # its process has gone
                for path in [self._folder / channel, *self._folder.glob(f"*@{channel}")]:
                    path.unlink(missing_ok=True)
        return False


def _datagram_socket() -> socket.socket:
    endpoint = socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM)
    endpoint.setblocking(False)
    for buffer in (socket.SO_SNDBUF, socket.SO_RCVBUF):
        endpoint.setsockopt(socket.SOL_SOCKET, buffer, 8 * MESSAGE_BYTES)
    return endpoint
