"""Wraps channels_redis' publish and subscribe layer, so that a Redis that is down or frozen blocks nothing.

Like the local layer, it sends only to groups, sending never waits, and a message may be dropped.
"""

import asyncio
import atexit
import secrets
import threading
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

from channels.layers import BaseChannelLayer
from channels_redis.pubsub import RedisPubSubChannelLayer
from redis.exceptions import RedisError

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
        self._unsent: asyncio.Queue[tuple[str, dict[str, Any]]] = asyncio.Queue(MAX_UNSENT)
        self._sender = asyncio.new_event_loop()
        threading.Thread(target=self._sender.run_until_complete, args=[self._send_all()], daemon=True).start()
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
        self._sender.call_soon_threadsafe(self._enqueue, group, message)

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

    def _enqueue(self, group: str, message: dict[str, Any]) -> None:
        with suppress(asyncio.QueueFull):
            self._unsent.put_nowait((group, message))

    async def _send_all(self) -> None:
        redis = RedisPubSubChannelLayer(**self._config)
        while True:
            group, message = await self._unsent.get()
            try:
                async with asyncio.timeout(TIMEOUT_SECONDS):
                    await redis.group_send(group, message)
                self._outage.end()
            except _FAILURES as error:
                self._outage.begin(error)
                await _close(redis)
                await asyncio.sleep(RETRY_SECONDS)
                while not self._unsent.empty():  # their readers have polled the database by now
                    self._unsent.get_nowait()
                    self._unsent.task_done()
            self._unsent.task_done()

    def _finish_sending(self) -> None:
        """Waits briefly for queued messages, because a command such as `reins abort` exits right after sending."""
        with suppress(TimeoutError):
            asyncio.run_coroutine_threadsafe(self._unsent.join(), self._sender).result(RETRY_SECONDS)


async def _close(redis: RedisPubSubChannelLayer) -> None:
    with suppress(*_FAILURES):
        async with asyncio.timeout(TIMEOUT_SECONDS):
            await redis.flush()
