"""A channel layer on Redis's publish and subscribe, with which a Redis that is down or frozen blocks nothing.

Like the local layer, it sends only to groups, sending never waits, and a message may be dropped. A thread publishes
with the blocking client, which takes a fraction of the asynchronous one's processor time.
"""

import asyncio
import atexit
import json
import queue
import secrets
import threading
import time
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

from channels.layers import BaseChannelLayer
from redis import Redis
from redis import asyncio as aioredis
from redis.asyncio.client import PubSub
from redis.exceptions import RedisError

from requests_app.core.errors import Outage

TIMEOUT_SECONDS = 2
RETRY_SECONDS = 0.5
IDLE_SECONDS = 10  # a subscription that is silent for this long is renewed, because a dead one looks the same
MAX_UNSENT = 1000
_OPTIONS: dict[str, Any] = {"socket_timeout": TIMEOUT_SECONDS, "socket_connect_timeout": TIMEOUT_SECONDS}
_FAILURES = (RedisError, OSError)  # a time-out is an OSError


@dataclass
class _Channel:
    topics: set[str] = field(default_factory=set)  # Redis's names for its groups
    subscription: PubSub | None = None  # `receive` opens it


class RedisChannelLayer(BaseChannelLayer):
    extensions = ["groups"]

    def __init__(self, url: str, prefix: str) -> None:
        super().__init__()
        self._url, self._prefix = url, prefix
        self._outage = Outage("Redis")
        self._channels: dict[str, _Channel] = {}
        self._unsent: queue.Queue[tuple[str, str]] = queue.Queue(MAX_UNSENT)
        threading.Thread(target=self._send_all, name="redis", daemon=True).start()
        atexit.register(self._finish_sending)

    async def new_channel(self, prefix: str = "channel") -> str:
        name = f"{prefix}.{secrets.token_hex(6)}"
        self._channels[name] = _Channel()
        return name

    async def group_add(self, group: str, channel: str) -> None:
        """Like `group_discard`, it takes effect at the channel's next `receive`."""
        self._channels[channel].topics.add(self._topic(group))
        await _unsubscribe(self._channels[channel])

    async def group_discard(self, group: str, channel: str) -> None:
        self._channels[channel].topics.discard(self._topic(group))
        await _unsubscribe(self._channels[channel])

    async def group_send(self, group: str, message: dict[str, Any]) -> None:
        with suppress(queue.Full):
            self._unsent.put_nowait((self._topic(group), json.dumps(message)))

    async def receive(self, channel: str) -> dict[str, Any]:
        while True:
            try:
                reply = await self._next_reply(self._channels[channel])
            except _FAILURES as error:
                self._outage.begin(error)
                await _unsubscribe(self._channels[channel])
                await asyncio.sleep(RETRY_SECONDS)
                continue
            self._outage.end()
            with suppress(ValueError, RecursionError):  # it is not a message, and must not end the reader
                if reply["type"] == "message" and isinstance(message := json.loads(reply["data"]), dict):
                    return message

    async def _next_reply(self, channel: _Channel) -> dict[str, Any]:
        """A message, or Redis's confirmation of a subscription. Subscribing again loses no message."""
        if not channel.subscription:
            channel.subscription = PubSub(aioredis.ConnectionPool.from_url(self._url, **_OPTIONS))
        elif reply := await channel.subscription.get_message(timeout=IDLE_SECONDS):
            return reply
        await channel.subscription.subscribe(*channel.topics)
        if reply := await channel.subscription.get_message(timeout=TIMEOUT_SECONDS):
            return reply
        raise TimeoutError("it does not answer")

    def _topic(self, group: str) -> str:
        return f"{self._prefix}:{group}"

    def _send_all(self) -> None:
        redis = Redis.from_url(self._url, **_OPTIONS)
        while True:
            topic, data = self._unsent.get()
            try:
                redis.publish(topic, data)
                self._outage.end()
            except _FAILURES as error:
                self._outage.begin(error)
                time.sleep(RETRY_SECONDS)
                while not self._unsent.empty():  # their readers have polled the database by now
                    self._unsent.get_nowait()
                    self._unsent.task_done()
            self._unsent.task_done()

    def _finish_sending(self) -> None:
        """Waits briefly for queued messages, because a command such as `reins abort` exits right after sending."""
        with self._unsent.all_tasks_done:
            self._unsent.all_tasks_done.wait_for(lambda: not self._unsent.unfinished_tasks, RETRY_SECONDS)


async def _unsubscribe(channel: _Channel) -> None:
    subscription, channel.subscription = channel.subscription, None
    if subscription:
        with suppress(*_FAILURES):
            async with asyncio.timeout(TIMEOUT_SECONDS):
                await subscription.aclose()
