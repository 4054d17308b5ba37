"""Wraps channels_redis' publish and subscribe layer, so that a Redis that is down or frozen blocks nothing.

Like the local layer, it sends only to groups, sending never waits, and a message may be dropped. A thread publishes in
channels_redis' format with the blocking client, which takes a fraction of the asynchronous one's processor time.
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
from channels_redis.pubsub import RedisPubSubChannelLayer
from redis import Redis
from redis.backoff import NoBackoff
from redis.exceptions import RedisError
from redis.retry import Retry

from requests_app.core.errors import Outage

TIMEOUT_SECONDS = 2
RETRY_SECONDS = 0.5
IDLE_SECONDS = 10  # a subscription that is idle for this long is renewed, because a dead one looks the same
MAX_UNSENT = 1000
MAX_UNREAD = 250
_FAILURES = (RedisError, OSError)  # a time-out is an OSError


@dataclass
class _Channel:
    groups: set[str] = field(default_factory=set)
    messages: asyncio.Queue[dict[str, Any]] = field(default_factory=lambda: asyncio.Queue(MAX_UNREAD))
    subscriber: asyncio.Task[None] | None = None


class RedisChannelLayer(BaseChannelLayer):
    extensions = ["groups"]

    def __init__(self, url: str, prefix: str) -> None:
        super().__init__()
        self._config = {"hosts": [url], "prefix": prefix, "serializer_format": "json"}
        self._outage = Outage("Redis")
        self._channels: dict[str, _Channel] = {}
        self._unsent: queue.Queue[tuple[str, dict[str, Any]]] = queue.Queue(MAX_UNSENT)
        threading.Thread(target=self._send_all, args=[url, prefix], name="redis", daemon=True).start()
        atexit.register(self._finish_sending)

    async def new_channel(self, prefix: str = "channel") -> str:
        name = f"{prefix}.{secrets.token_hex(6)}"
        self._channels[name] = _Channel()
        return name

    async def group_add(self, group: str, channel: str) -> None:
        self._resubscribe(self._channels[channel], self._channels[channel].groups | {group})

    async def group_discard(self, group: str, channel: str) -> None:
        self._resubscribe(self._channels[channel], self._channels[channel].groups - {group})

    async def receive(self, channel: str) -> dict[str, Any]:
        return await self._channels[channel].messages.get()

    async def group_send(self, group: str, message: dict[str, Any]) -> None:
        with suppress(queue.Full):
            self._unsent.put_nowait((group, message))

    def _resubscribe(self, channel: _Channel, groups: set[str]) -> None:
        if channel.subscriber:
            channel.subscriber.cancel()
        channel.groups = groups
        channel.subscriber = asyncio.create_task(self._stay_subscribed(channel)) if groups else None

    async def _stay_subscribed(self, channel: _Channel) -> None:
        while True:
            redis = RedisPubSubChannelLayer(**self._config)
            try:
                async with asyncio.timeout(TIMEOUT_SECONDS):
                    name = await redis.new_channel()
                    for group in channel.groups:
                        await redis.group_add(group, name)
                self._outage.end()
                with suppress(TimeoutError):
                    while True:
                        with suppress(asyncio.QueueFull, ValueError):  # its reader is behind, or it is not JSON
                            async with asyncio.timeout(IDLE_SECONDS):
                                channel.messages.put_nowait(await redis.receive(name))
            except _FAILURES as error:
                self._outage.begin(error)
                await asyncio.sleep(RETRY_SECONDS)
            finally:
                await _close(redis)

    def _send_all(self, url: str, prefix: str) -> None:
        timeouts = {"socket_timeout": TIMEOUT_SECONDS, "socket_connect_timeout": TIMEOUT_SECONDS}
        redis = Redis.from_url(url, retry=Retry(NoBackoff(), 0), **timeouts)
        while True:
            group, message = self._unsent.get()
            try:
                redis.publish(f"{prefix}__group__{group}", json.dumps(message))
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


async def _close(redis: RedisPubSubChannelLayer) -> None:
    with suppress(*_FAILURES):
        async with asyncio.timeout(TIMEOUT_SECONDS):
            await redis.flush()
