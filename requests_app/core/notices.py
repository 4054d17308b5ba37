"""What processes tell each other once a change is committed. Any notice may be lost; the database is the truth.

To engines:    {"type": "queued"}, {"type": "ended", "ids": […]}
To followers:  {"type": "progress", "runs": [[id, index, first, texts, marks, finish_reason], …], "ended": […]}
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
SUBSCRIBERS = "followers"
POLL_SECONDS = 0.5  # how often a web process reads the database, in case a notice was lost

log = logging.getLogger(__name__)
_sending = threading.Lock()
_loop = asyncio.new_event_loop()  # one for all sends: making a loop costs more than a send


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
        log.warning("Could not notify the %s, who will find out by polling: %s", group, error)
