"""Clients that have stopped reading, or that have vanished without closing their connection."""

import asyncio
import logging
import math
import socket
import struct
from typing import Any

from django.conf import settings

KERNEL_UNSENT_BYTES = 2**17
_TCP_INFO = struct.Struct("2xB53xI")  # of Linux's tcp_info: retransmits, and milliseconds since the last ACK

log = logging.getLogger(__name__)


def tune(listener: socket.socket) -> None:
    """Connections inherit these. A client that waits for a plain reply is sent nothing, so the kernel probes it."""
    seconds = min(math.ceil(settings.REINS_PING_SECONDS), 32767)
    listener.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
    options = {
        "TCP_NODELAY": 1,
        "TCP_NOTSENT_LOWAT": KERNEL_UNSENT_BYTES,
        "TCP_KEEPIDLE": seconds,
        "TCP_KEEPINTVL": math.ceil(seconds / 4),
        "TCP_KEEPCNT": 4,
    }
    for name, value in options.items():
        if hasattr(socket, name):
            listener.setsockopt(socket.IPPROTO_TCP, getattr(socket, name), value)


async def make_room(transport: Any) -> None:
    """Wait while too much is unsent. Meanwhile a stream's deltas merge. A client that takes nothing is dropped."""
    patience = settings.REINS_PING_SECONDS
    while (unsent := _unsent(transport)) > settings.REINS_MAX_UNSENT_BYTES:
        await asyncio.sleep(0.05)
        patience = settings.REINS_PING_SECONDS if _unsent(transport) != unsent else patience - 0.05
        if patience <= 0:
            drop(transport, f"stopped reading, with {unsent} bytes unsent")


def drop_if_vanished(transport: Any) -> None:
    """The kernel does not probe a client that has data on its way to it, and would resend for a quarter of an hour."""
    if hasattr(socket, "TCP_INFO") and _is_open(transport):
        info = transport.socket.getsockopt(socket.IPPROTO_TCP, socket.TCP_INFO, _TCP_INFO.size)
        retransmits, silence = _TCP_INFO.unpack(info)
        if retransmits > 1 and silence > 2000 * settings.REINS_PING_SECONDS:
            drop(transport, "no longer answers")


def drop(transport: Any, cause: str) -> None:
    if _is_open(transport):
        log.info("Dropped a client that %s", cause)
        transport.abortConnection()


def _is_open(transport: Any) -> bool:
    return bool(transport and transport.connected and not transport._aborting)


def _unsent(transport: Any) -> int:
    return len(transport.dataBuffer) - transport.offset + transport._tempDataLen if _is_open(transport) else 0
