"""What the broker reads and holds for clients that are behind."""

import asyncio
import threading

import pytest

from benchmarks.services import until
from requests_app.lifecycle import transitions
from requests_app.lifecycle.changes import AbortCause
from requests_app.lifecycle.outputs import OutputDelta
from requests_app.models import Request
from requests_app.streaming import catch_up, subscription
from requests_app.streaming.broker import NOTIFIED_PER_REQUEST, StreamBroker, Subscription

PIECES = [f"{number} " for number in range(1500)]


@pytest.fixture
def long_id(world, monkeypatch):
    """An aborted request with two choices, each of which takes three reads."""
    monkeypatch.setattr(catch_up, "READ_BYTES", 1)
    claim = world.start(n=2)
    for index in range(2):
        for first in range(0, 1500, 500):
            world.append(claim, PIECES[first : first + 500], first=first, index=index, total=1500 * index + first + 500)
    transitions.abort(Request.objects.all(), AbortCause("timeout"))
    return claim.request.public_id


def with_broker(scenario):
    async def run():
        broker = StreamBroker(web=0)
        polling = asyncio.create_task(broker.poll())
        await scenario(broker)
        polling.cancel()
        await asyncio.wait([polling])

    asyncio.run(run())


def attach(broker, public_id, offsets):
    attached = broker.subscribe(public_id, offsets)
    broker.catch_up(public_id)
    return attached


async def texts(attached):
    found = [""] * len(attached.offsets)
    async for updates in attached.updates():
        for update in updates:
            found[update.index] += OutputDelta.of(update.pieces).text
    return found


def test_a_long_output_comes_whole_in_small_batches_and_only_the_last_sees_the_final_state(long_id):
    async def scenario(broker):
        attached = attach(broker, long_id, [0, 700])
        batches = [(updates, attached.final) async for updates in attached.updates()]
        assert max(sum(len(each.pieces) for each in updates) for updates, _ in batches) == subscription.PIECES_AT_ONCE
        assert [bool(final) for _, final in batches] == [False] * (len(batches) - 1) + [True]
        for index, offset in enumerate([0, 700]):
            own = [each for updates, _ in batches for each in updates if each.index == index]
            for each in own:
                assert [text for text, _ in each.pieces] == PIECES[offset : (offset := each.offset)]
            assert (offset, [each.finish_reason for each in own if each.finish_reason]) == (1500, ["abort"])

    with_broker(scenario)


def test_stalled_clients_are_read_for_only_up_to_their_users_budget_and_streams_that_lack_nothing_still_end(
    long_id, monkeypatch
):
    monkeypatch.setattr(catch_up, "HELD_BYTES", 1)

    async def scenario(broker):
        stalled = attach(broker, long_id, [0, 0])
        await anext(stalled.updates())
        waiting = attach(broker, long_id, [0, 0])
        reading = asyncio.create_task(texts(waiting))
        for _ in range(2):
            assert await texts(attach(broker, long_id, [1500, 1500])) == ["", ""]
        assert (stalled.piece_count, waiting.piece_count) == (500, 0)
        broker.unsubscribe(stalled)
        assert await reading == ["".join(PIECES)] * 2

    with_broker(scenario)


def test_one_users_slow_read_does_not_delay_anothers_stream(world, long_id, monkeypatch, django_user_model):
    claim = world.start()
    world.append(claim, "ab", complete=True, finish_reason="stop")
    Request.objects.filter(pk=claim.request.pk).update(user=django_user_model.objects.create(username="ben"))
    reads, go_on, read = [], threading.Event(), catch_up.read_snapshots

    def hold(offsets, most):
        if long_id in offsets:
            reads.append(offsets)
            go_on.wait()
        return read(offsets, most)

    async def scenario(broker):
        flood = [asyncio.create_task(texts(attach(broker, long_id, [1499, 1500]))) for _ in range(20)]
        await asyncio.to_thread(until, lambda: reads)
        assert await texts(attach(broker, claim.request.public_id, [0])) == ["ab"]
        assert len(reads) == 1
        go_on.set()
        assert await asyncio.gather(*flood) == [["1499 ", ""]] * 20

    monkeypatch.setattr(catch_up, "read_snapshots", hold)
    with_broker(scenario)


def test_notices_do_not_pile_up_for_a_client_that_is_not_reading():
    stalled = Subscription("cmpl-1", [0])
    kept = [stalled.apply_notice(0, first, [("a", None)], None) for first in range(1000)]
    assert sum(kept) == stalled.piece_count == subscription.PIECES_KEPT


def test_a_notice_goes_to_a_few_of_a_requests_subscriptions_and_the_rest_are_fed_from_the_database(world):
    claim = world.start()
    public_id = claim.request.public_id
    world.append(claim, "a", complete=True, finish_reason="stop")

    async def scenario(broker):
        many = [broker.subscribe(public_id, [0]) for _ in range(20)]
        broker._apply_progress({"started": [], "runs": [[public_id, 0, 0, ["a"], None, "stop"]], "completed": []})
        assert sum(each.piece_count for each in many) == NOTIFIED_PER_REQUEST
        assert await asyncio.gather(*map(texts, many)) == [["a"]] * 20

    with_broker(scenario)
