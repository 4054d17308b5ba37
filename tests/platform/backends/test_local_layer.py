import asyncio
import errno
import json
import os
import socket
import stat

import pytest
from django.core.exceptions import ImproperlyConfigured
from hypothesis import given
from hypothesis import strategies as st

from benchmarks.services import TIMEOUT
from reins.backends import local_layer
from reins.backends.local_layer import MESSAGE_BYTES, LocalChannelLayer


async def member(folder, group):
    layer = LocalChannelLayer(folder)
    channel = await layer.new_channel()
    await layer.group_add(group, channel)
    return layer, channel


def test_a_group_reaches_its_members_only_even_in_a_folder_with_a_long_path(tmp_path):
    folder = tmp_path / ("long" * 40)

    async def exchange():
        members = [await member(folder, group) for group in ("a", "a", "ab")]
        sender = LocalChannelLayer(folder)
        await sender.group_send("a", {"to": "a\0"})
        await sender.group_send("ab", {"to": "ab"})
        return [(await layer.receive(channel))["to"] for layer, channel in members]

    assert asyncio.run(exchange()) == ["a\0", "a\0", "ab"]
    assert stat.S_IMODE(folder.stat().st_mode) == 0o700


def test_a_short_name_is_not_kept_in_a_folder_of_another_user(tmp_path, monkeypatch):
    monkeypatch.setattr(local_layer, "LINKS", tmp_path)
    monkeypatch.setattr(os, "geteuid", lambda: tmp_path.stat().st_uid + 1)
    with pytest.raises(ImproperlyConfigured, match=r"belongs to another user\. Set REINS_DATA_DIR"):
        LocalChannelLayer(tmp_path / ("long" * 40))


def test_sending_to_a_reader_that_is_behind_drops_and_never_waits(tmp_path):
    async def flood():
        layer, channel = await member(tmp_path, "a")
        for number in range(5000):
            await layer.group_send("a", {"number": number, "padding": "x" * 1000})
        assert (await layer.receive(channel))["number"] == 0
        numbers = []
        while None not in numbers:  # the marker fits once the reader has made space, and ends what was kept
            await layer.group_send("a", {"number": None})
            numbers.append((await layer.receive(channel))["number"])
        return numbers[:-1]

    kept = asyncio.run(flood())
    assert kept == list(range(1, len(kept) + 1))
    assert len(kept) < 4999


def test_a_large_message_arrives_whole_and_one_that_is_too_big_is_dropped(tmp_path):
    async def exchange():
        layer, channel = await member(tmp_path, "a")
        for size in (MESSAGE_BYTES, MESSAGE_BYTES - 100):
            await layer.group_send("a", {"text": "x" * size})
        return (await layer.receive(channel))["text"]

    assert len(asyncio.run(exchange())) == MESSAGE_BYTES - 100


def test_a_file_system_without_sockets_is_refused_with_the_cure(tmp_path, monkeypatch):
    def refuse(*arguments):
        raise OSError(errno.EOPNOTSUPP, "Operation not supported")

    monkeypatch.setattr(socket.socket, "bind", refuse)
    with pytest.raises(
        ImproperlyConfigured, match=r"create a socket in .*: Operation not supported. Set REINS_DATA_DIR"
    ):
        LocalChannelLayer(tmp_path)


def test_the_files_of_a_dead_member_are_removed(tmp_path):
    async def outlive():
        layer, channel = await member(tmp_path, "a")
        layer._readers[channel].close()
        await layer.group_send("a", {})

    asyncio.run(outlive())
    assert list(tmp_path.iterdir()) == []


def test_a_reader_that_is_behind_costs_the_others_nothing(tmp_path):
    async def flood():
        stuck = [await member(tmp_path, "a") for _ in range(4)]
        layer, channel = await member(tmp_path, "a")
        for number in range(40):
            await stuck[0][0].group_send("a", {"number": number, "padding": "x" * 100_000})
            assert (await asyncio.wait_for(layer.receive(channel), TIMEOUT))["number"] == number

    asyncio.run(flood())


@given(
    junk=st.lists(st.binary().filter(lambda data: b"{" not in data), max_size=3),
    messages=st.lists(st.dictionaries(st.text(), st.text(st.characters()) | st.integers() | st.none()), max_size=5),
)
def test_any_messages_arrive_whole_and_in_order_whatever_else_is_sent(tmp_path_factory, junk, messages):
    async def exchange():
        layer, channel = await member(tmp_path_factory.mktemp("layer"), "a")
        for data in junk:
            layer._deliver(channel, data)
        for message in messages:
            await layer.group_send("a", message)
        return [await layer.receive(channel) for _ in messages]

    assert asyncio.run(exchange()) == json.loads(json.dumps(messages))
