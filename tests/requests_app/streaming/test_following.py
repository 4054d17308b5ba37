import asyncio
import threading

import pytest
from django.db import OperationalError, transaction

from benchmarks.services import until
from requests_app.admission.calls import Call
from requests_app.admission.context import RequestContext
from requests_app.core.writer import writer
from requests_app.lifecycle import transitions
from requests_app.lifecycle.changes import AbortCause
from requests_app.lifecycle.pieces import OutputDelta
from requests_app.models import Request
from requests_app.streaming import broker, snapshots
from requests_app.streaming.connection import ClientConnection
from requests_app.streaming.runtime import WebRuntime
from requests_app.streaming.subscription import Subscription


def outcomes():
    return list(Request.objects.order_by("pk").values_list("status", "abort_reason"))


def fail():
    raise OperationalError("the connection is lost")


def catch_up(subscription):
    subscription.take_snapshot(snapshots.read({subscription.public_id: subscription.offsets})[subscription.public_id])


def delivered(subscription):
    async def collect():
        return [
            (OutputDelta.of(d.pieces).text, d.offset, d.finish_reason)
            async for deltas in subscription.deltas()
            for d in deltas
        ]

    return asyncio.run(collect())


def test_lost_and_repeated_notices_lose_and_repeat_nothing(world):
    claim = world.start()
    subscription = Subscription(claim.request.public_id, [0])
    for first, text in enumerate("abcd"):
        world.append(claim, text, first=first)
    assert subscription.take_run(0, 0, [("a", None)], None)
    assert not subscription.take_run(0, 2, [("c", None)], None)
    catch_up(subscription)
    assert subscription.take_run(0, 3, [("d", None)], None)
    world.append(claim, "e", first=4, finish_reason="stop", complete=True)
    stale = snapshots.read({subscription.public_id: [4]})[subscription.public_id]
    assert subscription.take_run(0, 4, [("e", None)], "stop")
    subscription.take_snapshot(stale)
    assert delivered(subscription) == [("abcde", 5, "stop")]


@pytest.mark.parametrize(("offset", "text"), [(0, "asto"), (2, "sto"), (3, "")])
def test_text_held_at_an_abort_has_an_offset_of_its_own(world, offset, text):
    claim = world.start()
    world.append(claim, ["a", ""], held="sto")
    transitions.abort(Request.objects.all(), AbortCause("timeout"))
    subscription = Subscription(claim.request.public_id, [offset])
    catch_up(subscription)
    assert delivered(subscription) == [(text, 3, "abort")]


def test_with_no_notices_at_all_polling_brings_everything(world, told):
    claim = world.start()

    async def follow():
        async with (runtime := WebRuntime()).running():
            subscription = runtime.broker.follow(claim.request.public_id, [0])
            deltas = subscription.deltas()
            await asyncio.to_thread(world.append, claim, "ab")
            [first] = await anext(deltas)
            await asyncio.to_thread(world.append, claim, "c", first=2, finish_reason="length", complete=True)
            rest = [delta async for some in deltas for delta in some]
            return [OutputDelta.of(delta.pieces).text for delta in (first, *rest)], subscription.ending.status

    assert asyncio.run(follow()) == (["ab", "c"], "completed")


def test_with_no_notices_polling_comes_round_to_every_request_of_a_long_queue(world, told, monkeypatch):
    monkeypatch.setattr(broker, "WAITING_PER_POLL", 2)
    queue = [world.admit() for _ in range(5)]
    transitions.abort(Request.objects.filter(pk=queue[-1].pk), AbortCause("timeout"))

    async def follow():
        async with (runtime := WebRuntime()).running():
            *_, last = (runtime.broker.follow(request.public_id, [0]) for request in queue)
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
        async with (runtime := WebRuntime()).running():
            if moment == "before":
                writer.submit(pause)
                await asyncio.to_thread(reached.wait)
            monkeypatch.setattr(transitions, "admit", pause)
            tether = ClientConnection(runtime, "http")
            view = asyncio.create_task(tether.start(Call(RequestContext(world.caller), {}, [world.draft()])))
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
        async with (runtime := WebRuntime()).running():
            monkeypatch.setattr(transitions, "admit", lose_the_answer)
            with pytest.raises(OperationalError):
                await ClientConnection(runtime, "http").start(Call(RequestContext(world.caller), {}, [world.draft()]))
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
        async with (runtime := WebRuntime()).running():
            tethers = [ClientConnection(runtime, "websocket") for _ in range(2)]
            for tether in tethers:
                await tether.start(Call(RequestContext(world.caller), {}, [world.draft()]))
            monkeypatch.setattr(transitions, "abort", fail_once)
            tethers[0].cut()
            await asyncio.to_thread(until, lambda: outcomes()[0][0] == "aborted")

    asyncio.run(leave())
    assert outcomes() == [("aborted", "disconnect"), ("aborted", "shutdown")]
