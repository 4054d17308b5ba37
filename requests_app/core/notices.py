"""Notices: messages that a process sends to the others, over the channel layer, after it commits a change.

A notice only saves time. Any of them may be lost, so the receivers also poll the database.

To engines:      {"type": "queued"}, {"type": "ended", "ids": […]}
To subscribers:  {"type": "progress", "runs": [[id, index, first, texts, marks, finish_reason], …], "ended": […]}
"""

import asyncio
import logging
import threading
from collections.abc import AsyncIterator
from functools import partial
from typing import Any

from channels.layers import get_channel_layer
from django.db import transaction

ENGINES = "engines"
SUBSCRIBERS = "followers"  # Processes of earlier releases use this group name, so it must not change.
POLL_SECONDS = 0.5  # how often a web process reads the database, in case a notice was lost

log = logging.getLogger(__name__)
_sending = threading.Lock()
_loop = asyncio.new_event_loop()  # All sends share it, because making an event loop costs more than a send.


def send_on_commit(group: str, notice: dict[str, Any]) -> None:
    transaction.on_commit(partial(_send, group, notice))


async def listen(group: str) -> AsyncIterator[dict[str, Any]]:
    layer = get_channel_layer()
    channel = await layer.new_channel()
    await layer.group_add(group, channel)
    try:
        while True:
            yield await layer.receive(channel)
    finally:
        await layer.group_discard(group, channel)


def _send(group: str, notice: dict[str, Any]) -> None:
    try:
        with _sending:
            _loop.run_until_complete(get_channel_layer().group_send(group, notice))
    except Exception as error:
        log.warning("Could not send a notice to the group %r, which will find out by polling: %s", group, error)
