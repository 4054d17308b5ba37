import asyncio
import stat

import pytest
from channels.exceptions import ChannelFull

from reins.backends.local_layer import LocalChannelLayer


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


def test_sending_to_a_reader_that_is_behind_drops_and_never_waits(tmp_path):
    async def flood():
        layer, channel = await member(tmp_path, "a")
        for number in range(5000):
            await layer.group_send("a", {"number": number, "padding": "x" * 1000})
        with pytest.raises(ChannelFull):
            await layer.send(channel, {"padding": "x" * 1000})
        return (await layer.receive(channel))["number"]

    assert asyncio.run(flood()) == 0


def test_the_files_of_a_dead_member_are_removed(tmp_path):
    async def outlive():
        layer, channel = await member(tmp_path, "a")
        layer._readers[channel].close()
        await layer.group_send("a", {})

    asyncio.run(outlive())
    assert list(tmp_path.iterdir()) == []
