"""Notices: messages that a process sends to the others, over the channel layer, after it commits a change.

A notice only saves time. Any of them may be lost, so the receivers also poll the database.

To ENGINES:          {"type": "queued"}, with "models" and "lines" if they are known
                     {"type": "control", "model": name}, when its ModelControl has changed
                     {"type": "watch", "web": pk, "ids": […]}
To both groups:      {"type": "ended", "ids": […]}, for aborts and failures
To DECLINES:         {"type": "declined"}, when a request waits to be moved to a fallback
To one web process:  {"type": "progress", "started": […], "runs": […], "completed": […], "ids": […]}

An item of `started` is [id, weights], and a run is [id, index, first, texts, marks, finish_reason]. An item of
`completed` is [id, prompt_tokens, cached_tokens, completion_tokens, reasoning_tokens, accepted drafts, rejected
drafts, finished_at]. A web process must read the requests in `ids` from the database.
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
SUBSCRIBERS = "subscribers"  # every web process
DECLINES = "declines"  # every web process too
POLL_SECONDS = 0.5  # how often a web process reads the database, in case a notice was lost
WATCH_SECONDS = 2  # how often a web process renews its watches
RELISTEN_SECONDS = 10
NOTICE_BYTES = 128 * 1024  # Its sender keeps a notice within this, as JSON.

log = logging.getLogger(__name__)
_sending = threading.Lock()
_loop = asyncio.new_event_loop()  # All sends share it, because making an event loop costs more than a send.


def group_of(web: int) -> str:
    """The group whose only member is the web process with this primary key."""
    return f"web-{web}"


def send_on_commit(group: str, notice: dict[str, Any]) -> None:
    transaction.on_commit(partial(send, group, notice))


async def listen(*groups: str) -> AsyncIterator[dict[str, Any]]:
    layer = get_channel_layer()
    while True:
        try:
            channel = await layer.new_channel()
            for group in groups:
                await layer.group_add(group, channel)
            break
        except OSError as error:  # as on a full disk
            log.warning("Cannot listen for notices, and polls meanwhile: %s", error)
            await asyncio.sleep(RELISTEN_SECONDS)
    try:
        while True:
            yield await layer.receive(channel)
    finally:
        for group in groups:
            await layer.group_discard(group, channel)


def send(group: str, notice: dict[str, Any]) -> None:
    """Do not call it on an event loop."""
    try:
        with _sending:
            _loop.run_until_complete(get_channel_layer().group_send(group, notice))
    except Exception as error:
        log.warning("Could not send a notice to the group %r, which will find out by polling: %s", group, error)
