import asyncio
import threading

import pytest
from django.db import OperationalError, transaction

from benchmarks.services import until
from requests_app.admission.calls import Call
from requests_app.admission.context import Door
from requests_app.core.writer import writer
from requests_app.lifecycle import transitions
from requests_app.lifecycle.changes import Cause
from requests_app.lifecycle.pieces import Said
from requests_app.models import Request
from requests_app.streaming import broker, snapshots
from requests_app.streaming.connection import Tether
from requests_app.streaming.runtime import Station
from requests_app.streaming.subscription import Follower


def outcomes():
    return list(Request.objects.order_by("pk").values_list("status", "abort_reason"))


def fail():
    raise OperationalError("the connection is lost")


def catch_up(follower):
    follower.take_snapshot(snapshots.read({follower.public_id: follower.offsets})[follower.public_id])


def delivered(follower):
    async def collect():
        return [
            (Said.by(d.pieces).text, d.offset, d.finish_reason) async for deltas in follower.deltas() for d in deltas
        ]

    return asyncio.run(collect())


def test_lost_and_repeated_notices_lose_and_repeat_nothing(world):
    claim = world.start()
    follower = Follower(claim.request.public_id, [0])
    for first, text in enumerate("abcd"):
        world.append(claim, text, first=first)
    assert follower.take_run(0, 0, [("a", None)], None)
    assert not follower.take_run(0, 2, [("c", None)], None)
    catch_up(follower)
    assert follower.take_run(0, 3, [("d", None)], None)
    world.append(claim, "e", first=4, finish_reason="stop", complete=True)
    stale = snapshots.read({follower.public_id: [4]})[follower.public_id]
    assert follower.take_run(0, 4, [("e", None)], "stop")
    follower.take_snapshot(stale)
    assert delivered(follower) == [("abcde", 5, "stop")]


@pytest.mark.parametrize(("offset", "text"), [(0, "asto"), (2, "sto"), (3, "")])
def test_text_held_at_an_abort_has_an_offset_of_its_own(world, offset, text):
    claim = world.start()
    world.append(claim, ["a", ""], held="sto")
    transitions.abort(Request.objects.all(), Cause("timeout"))
    follower = Follower(claim.request.public_id, [offset])
    catch_up(follower)
    assert delivered(follower) == [(text, 3, "abort")]


def test_with_no_notices_at_all_polling_brings_everything(world, told):
    claim = world.start()

    async def follow():
        async with (station := Station()).running():
            follower = station.hub.follow(claim.request.public_id, [0])
            deltas = follower.deltas()
            await asyncio.to_thread(world.append, claim, "ab")
            [first] = await anext(deltas)
            await asyncio.to_thread(world.append, claim, "c", first=2, finish_reason="length", complete=True)
            rest = [delta async for some in deltas for delta in some]
            return [Said.by(delta.pieces).text for delta in (first, *rest)], follower.ending.status

    assert asyncio.run(follow()) == (["ab", "c"], "completed")


def test_with_no_notices_polling_comes_round_to_every_request_of_a_long_queue(world, told, monkeypatch):
    monkeypatch.setattr(broker, "WAITING_PER_POLL", 2)
    queue = [world.admit() for _ in range(5)]
    transitions.abort(Request.objects.filter(pk=queue[-1].pk), Cause("timeout"))

    async def follow():
        async with (station := Station()).running():
            *_, last = (station.hub.follow(request.public_id, [0]) for request in queue)
            return [delta.finish_reason async for deltas in last.deltas() for delta in deltas]

    assert asyncio.run(follow()) == ["abort"]


@pytest.mark.parametrize(("moment", "rows"), [("before", []), ("during", [("aborted", "disconnect")])])
def test_a_disconnect_before_or_during_the_insert_leaves_nothing_live(world, monkeypatch, moment, rows):
    reached, go_on, admit = threading.Event(), threading.Event(), transitions.admit

    def pause(*arguments):
        reached.set()
        go_on.wait()
        return arguments and admit(*arguments)

    async def leave():
        async with (station := Station()).running():
            if moment == "before":
                writer.submit(pause)
                await asyncio.to_thread(reached.wait)
            monkeypatch.setattr(transitions, "admit", pause)
            tether = Tether(station, "http")
            view = asyncio.create_task(tether.start(Call(Door(world.caller), {}, [world.draft()])))
            await asyncio.to_thread(reached.wait)
            view.cancel()
            tether.cut()
            go_on.set()
            await asyncio.to_thread(until, lambda: outcomes() == rows)

    asyncio.run(leave())
    assert outcomes() == rows


def test_an_insert_that_was_committed_though_its_answer_was_lost_is_aborted(world, monkeypatch):
    admit = transitions.admit

    def lose_the_answer(*arguments):
        transaction.on_commit(fail)
        return admit(*arguments)

    async def call():
        async with (station := Station()).running():
            monkeypatch.setattr(transitions, "admit", lose_the_answer)
            with pytest.raises(OperationalError):
                await Tether(station, "http").start(Call(Door(world.caller), {}, [world.draft()]))
            await asyncio.to_thread(until, lambda: not Request.objects.live().exists())

    asyncio.run(call())
    assert outcomes() == [("aborted", "disconnect")]


def test_a_disconnect_whose_abort_fails_is_aborted_later_and_other_clients_are_left_alone(world, monkeypatch):
    abort, failed = transitions.abort, threading.Event()

    def fail_once(*arguments):
        if not failed.is_set():
            failed.set()
            fail()
        return abort(*arguments)

    async def leave():
        async with (station := Station()).running():
            tethers = [Tether(station, "websocket") for _ in range(2)]
            for tether in tethers:
                await tether.start(Call(Door(world.caller), {}, [world.draft()]))
            monkeypatch.setattr(transitions, "abort", fail_once)
            tethers[0].cut()
            await asyncio.to_thread(until, lambda: outcomes()[0][0] == "aborted")

    asyncio.run(leave())
    assert outcomes() == [("aborted", "disconnect"), ("aborted", "shutdown")]
