import asyncio
import threading

import pytest
from django.db import OperationalError, transaction

from benchmarks.services import until
from requests_app.admission import calls
from requests_app.admission.calls import Call
from requests_app.admission.requests import RequestContext
from requests_app.core.writer import Writer, writer
from requests_app.lifecycle import transitions
from requests_app.lifecycle.changes import AbortCause
from requests_app.lifecycle.outputs import OutputDelta
from requests_app.models import Request
from requests_app.streaming import broker, snapshots
from requests_app.streaming.broker import Subscription
from requests_app.streaming.connection import ClientConnection
from requests_app.streaming.runtime import WebRuntime


@pytest.fixture(autouse=True)
def short_waits(monkeypatch):
    monkeypatch.setattr("requests_app.streaming.runtime.RECONCILE_SECONDS", 0.1)
    monkeypatch.setattr("requests_app.streaming.runtime.FINAL_REPLY_SECONDS", 0.1)


@pytest.fixture
def call(world, monkeypatch):
    """A call that skips rendering and tokenizing, and gives a new request each time that it is admitted."""
    monkeypatch.setattr(Call, "prepared", property(lambda call: [world.prepare()]), raising=False)
    return Call(RequestContext(world.caller))


def outcomes():
    return list(Request.objects.order_by("pk").values_list("status", "abort_reason"))


def fail():
    raise OperationalError("the connection is lost")


def catch_up(subscription):
    subscription.apply_snapshot(
        snapshots.read_snapshots({subscription.public_id: subscription.offsets})[subscription.public_id]
    )


def delivered(subscription):
    async def collect():
        return [
            (OutputDelta.of(d.pieces).text, d.offset, d.finish_reason)
            async for updates in subscription.updates()
            for d in updates
        ]

    return asyncio.run(collect())


def test_lost_and_repeated_notices_lose_and_repeat_nothing(world):
    claim = world.start()
    subscription = Subscription(claim.request.public_id, [0])
    for first, text in enumerate("abcd"):
        world.append(claim, text, first=first)
    assert subscription.apply_notice(0, 0, [("a", None)], None)
    assert not subscription.apply_notice(0, 2, [("c", None)], None)
    catch_up(subscription)
    assert subscription.apply_notice(0, 3, [("d", None)], None)
    world.append(claim, "e", first=4, finish_reason="stop", complete=True)
    stale = snapshots.read_snapshots({subscription.public_id: [4]})[subscription.public_id]
    assert subscription.apply_notice(0, 4, [("e", None)], "stop")
    subscription.apply_snapshot(stale)
    assert delivered(subscription) == [("abcde", 5, "stop")]


@pytest.mark.parametrize(("offset", "text"), [(0, "asto"), (2, "sto"), (3, "")])
def test_text_held_at_an_abort_has_an_offset_of_its_own(world, offset, text):
    claim = world.start()
    world.append(claim, ["a", ""], held="sto")
    transitions.abort(Request.objects.all(), AbortCause("timeout"))
    subscription = Subscription(claim.request.public_id, [offset])
    catch_up(subscription)
    assert delivered(subscription) == [(text, 3, "abort")]


def test_with_no_notices_at_all_polling_brings_everything(world, sent_notices):
    claim = world.start()

    async def follow():
        async with (runtime := WebRuntime()).running():
            subscription = runtime.broker.subscribe(claim.request.public_id, [0])
            updates = subscription.updates()
            await asyncio.to_thread(world.append, claim, "ab")
            [first] = await anext(updates)
            await asyncio.to_thread(world.append, claim, "c", first=2, finish_reason="length", complete=True)
            rest = [update async for some in updates for update in some]
            return [OutputDelta.of(update.pieces).text for update in (first, *rest)], subscription.final.status

    assert asyncio.run(follow()) == (["ab", "c"], "completed")


def test_with_no_notices_polling_comes_round_to_every_request_of_a_long_queue(world, sent_notices, monkeypatch):
    monkeypatch.setattr(broker, "WAITING_PER_POLL", 2)
    queue = [world.admit() for _ in range(5)]
    transitions.abort(Request.objects.filter(pk=queue[-1].pk), AbortCause("timeout"))

    async def follow():
        async with (runtime := WebRuntime()).running():
            *_, last = (runtime.broker.subscribe(request.public_id, [0]) for request in queue)
            return [update.finish_reason async for updates in last.updates() for update in updates]

    assert asyncio.run(follow()) == ["abort"]


@pytest.mark.parametrize(("moment", "rows"), [("before", []), ("during", [("aborted", "disconnect")])])
def test_a_disconnect_before_or_during_the_insert_leaves_nothing_live(world, call, monkeypatch, moment, rows):
    reached, go_on, admit = threading.Event(), threading.Event(), transitions.admit_all
    monkeypatch.setattr("requests_app.streaming.runtime.RECONCILE_SECONDS", 3600)  # it must not need that

    def pause(*arguments):
        reached.set()
        go_on.wait()
        return arguments and admit(*arguments)

    async def leave():
        async with (runtime := WebRuntime()).running():
            if moment == "before":
                writer.submit(pause)
                await asyncio.to_thread(reached.wait)
            monkeypatch.setattr(transitions, "admit_all", pause)
            connection = ClientConnection(runtime.clients, is_http=False)
            view = asyncio.create_task(connection.start(call))
            await asyncio.to_thread(until, lambda: reached.is_set() and (moment == "during" or writer._items))
            view.cancel()
            await asyncio.sleep(0)  # in which the task is told
            go_on.set()
            with pytest.raises(asyncio.CancelledError):
                await view
            await asyncio.to_thread(until, lambda: outcomes() == rows)

    asyncio.run(leave())
    assert outcomes() == rows


def test_an_insert_that_was_committed_though_its_answer_was_lost_is_aborted(world, call, monkeypatch):
    admit = transitions.admit_all
    monkeypatch.setattr(calls, "writer", Writer())  # so that no other write shares the commit that fails

    def lose_the_answer(*arguments):
        transaction.on_commit(fail)
        return admit(*arguments)

    async def send():
        async with (runtime := WebRuntime()).running():
            monkeypatch.setattr(transitions, "admit_all", lose_the_answer)
            with pytest.raises(OperationalError):
                await ClientConnection(runtime.clients, is_http=False).start(call)
            await asyncio.to_thread(until, lambda: not Request.objects.live().exists())

    asyncio.run(send())
    assert outcomes() == [("aborted", "disconnect")]


def test_a_disconnect_whose_abort_fails_is_aborted_later_and_other_clients_are_left_alone(world, call, monkeypatch):
    abort, failed = transitions.abort, threading.Event()

    def fail_once(*arguments):
        if not failed.is_set():
            failed.set()
            fail()
        return abort(*arguments)

    async def leave():
        async with (runtime := WebRuntime()).running():
            connections = [ClientConnection(runtime.clients, is_http=False) for _ in range(2)]
            for connection in connections:
                await connection.start(call)
            monkeypatch.setattr(transitions, "abort", fail_once)
            connections[0].close()
            await asyncio.to_thread(until, lambda: outcomes()[0][0] == "aborted")

    asyncio.run(leave())
    assert outcomes() == [("aborted", "disconnect"), ("aborted", "shutdown")]


def test_a_call_that_is_admitted_after_the_shutdowns_abort_is_aborted_too(world, call, monkeypatch):
    abort, aborted = transitions.abort, threading.Event()
    monkeypatch.setattr(transitions, "abort", lambda *arguments: (abort(*arguments), aborted.set())[0])
    admit = calls.admit

    async def admit_late(*arguments):
        await asyncio.to_thread(aborted.wait)
        return await admit(*arguments)

    monkeypatch.setattr(calls, "admit", admit_late)
    monkeypatch.setattr("requests_app.streaming.runtime.FINAL_REPLY_SECONDS", 3600)

    async def client(connection):
        _, subscription = await connection.start(call)
        async for _ in subscription.updates():
            pass
        connection.close()

    async def stop():
        async with (runtime := WebRuntime()).running():
            view = asyncio.create_task(client(ClientConnection(runtime.clients, is_http=False)))
            await asyncio.sleep(0)
        await view

    asyncio.run(stop())
    assert outcomes() == [("aborted", "shutdown")]
