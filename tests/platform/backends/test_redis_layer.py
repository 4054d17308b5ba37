import asyncio
import signal

import pytest
import redis

from benchmarks.calls import eventually
from benchmarks.services import TIMEOUT, Redis
from reins.backends import redis_layer
from reins.backends.redis_layer import RedisChannelLayer


@pytest.fixture
def server(monkeypatch):
    monkeypatch.setattr(redis_layer, "IDLE_SECONDS", 0.02)
    monkeypatch.setattr(redis_layer, "RETRY_SECONDS", 0.02)
    with Redis() as started:
        yield started


async def member(server, group):
    """Returns a layer, and a queue of what its channel receives."""
    layer, received = RedisChannelLayer(server.url(), "test"), asyncio.Queue()
    channel = await layer.new_channel()
    await layer.group_add(group, channel)

    async def listen():
        try:
            while True:
                received.put_nowait(await layer.receive(channel))
        finally:
            await layer.group_discard(group, channel)

    received.listener = asyncio.create_task(listen())
    await until(lambda: server.subscribers(f"test:{group}") == [1])
    return layer, received


async def until(condition):
    assert await eventually(lambda: asyncio.to_thread(condition), TIMEOUT)


def test_a_group_gets_its_messages_in_order_across_renewals_and_whatever_else_is_published(server):
    async def exchange():
        layer, received = await member(server, "a")
        with redis.Redis.from_url(server.url()) as client:
            for number, junk in enumerate([b"\xff", b"[1]", b"[" * 100_000]):
                renewals = client.info("commandstats")["cmdstat_subscribe"]["calls"]
                await until(lambda least=renewals: client.info("commandstats")["cmdstat_subscribe"]["calls"] > least)
                client.publish("test:a", junk)
                await layer.group_send("ab", {"to": "another group"})
                await layer.group_send("a", {"number": number, "text": "\0\ud83d"})
        return [await received.get() for _ in range(3)]

    assert asyncio.run(exchange()) == [{"number": number, "text": "\0\ud83d"} for number in range(3)]


def test_an_idle_reader_finds_out_that_redis_is_frozen_and_that_it_is_back(server, caplog, monkeypatch):
    monkeypatch.setattr(redis_layer, "TIMEOUT_SECONDS", 0.2)

    async def outlast():
        layer, received = await member(server, "a")
        server.process.send_signal(signal.SIGSTOP)
        await until(lambda: "Redis cannot be used" in caplog.text)
        server.process.send_signal(signal.SIGCONT)
        await until(lambda: not layer._outage.is_on)
        await layer.group_send("a", {"after": True})
        return await received.get()

    assert asyncio.run(outlast()) == {"after": True}
