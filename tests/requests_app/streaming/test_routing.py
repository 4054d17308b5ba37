"""Which web processes hear of a request's output."""

import asyncio
import itertools
import json
from datetime import timedelta
from types import SimpleNamespace

import pytest
from django.db.models import F

from benchmarks.services import until
from requests_app.core import notices
from requests_app.lifecycle import announcing, settling, transitions
from requests_app.lifecycle.announcing import Watchers
from requests_app.lifecycle.changes import AbortCause, Lease
from requests_app.models import Request
from requests_app.streaming import snapshots
from requests_app.streaming.broker import StreamBroker
from requests_app.worker.mailbox import EngineMailbox
from requests_app.worker.worker import Worker


def heard(sent_notices):
    """The ids in the runs that were sent to each group."""
    runs = {
        group: [run for each in sent for run in each.get("runs", ())] for group, sent in sent_notices.by_group.items()
    }
    return {group: [run[0] for run in found] for group, found in runs.items() if found}


def test_output_goes_only_to_the_process_with_the_lease_and_to_those_that_watch(world, sent_notices):
    second, watching, watchers = world.add_process("web"), world.add_process("web"), Watchers()
    claims = [world.start(), world.start(), world.start(background=True), world.start(background=True)]
    own, moved, watched, _ = (claim.request.public_id for claim in claims)
    transitions.transfer_lease(Request.objects.filter(public_id=moved), Lease(second, "other"))
    watchers.add(watching.pk, [own, watched])
    watchers.add(world.web.pk, [own])
    transitions.append(world.engine, [world.progress(claim, "a") for claim in claims], watchers)
    assert heard(sent_notices) == {
        notices.group_of(world.web.pk): [own],
        notices.group_of(second.pk): [moved],
        notices.group_of(watching.pk): [own, watched],
    }


def test_a_watch_is_forgotten_unless_it_is_renewed(monkeypatch):
    now = [0.0]
    monkeypatch.setattr(announcing, "time", SimpleNamespace(monotonic=lambda: now[0]))
    watchers = Watchers()
    watchers.add(1, ["a"])
    for _ in range(4):
        now[0] += 2 * notices.WATCH_SECONDS
        watchers.add(2, ["a"])
    assert watchers.of("a") == {2}


def test_a_process_watches_the_live_requests_whose_lease_it_lacks_while_it_has_clients_for_them(
    world, sent_notices, monkeypatch
):
    monkeypatch.setattr(notices, "POLL_SECONDS", 0.01)
    monkeypatch.setattr(notices, "WATCH_SECONDS", 0.01)
    own, moved, background, ended = (world.admit(background=flag).public_id for flag in (False, False, True, True))
    transitions.transfer_lease(Request.objects.filter(public_id=moved), Lease(world.add_process("web"), "other"))
    transitions.abort(Request.objects.filter(public_id=ended), AbortCause("timeout"))
    watches = sent_notices.watches

    async def follow():
        broker = StreamBroker(world.web.pk)
        subscriptions = {each: broker.subscribe(each, [0]) for each in (own, moved, background, ended)}
        polling = asyncio.create_task(broker.poll())
        await asyncio.to_thread(until, lambda: len(watches) > 1)
        broker.unsubscribe(subscriptions[moved])
        await asyncio.to_thread(until, lambda: watches[-1]["ids"] == [background])
        polling.cancel()
        await asyncio.wait([polling])

    asyncio.run(follow())
    assert [(each["web"], set(each["ids"])) for each in watches[:2]] == [(world.web.pk, {moved, background})] * 2


def test_over_the_channel_layer_a_watch_reaches_an_engine_and_its_output_comes_back(world, monkeypatch):
    monkeypatch.setattr(notices, "POLL_SECONDS", 0.01)
    monkeypatch.setattr(notices, "WATCH_SECONDS", 0.01)
    worker, claim = Worker(EngineMailbox(), "m", shutdown=None), world.start(background=True)
    public_id, broker, heard = claim.request.public_id, StreamBroker(world.web.pk), []
    monkeypatch.setattr(broker, "_handle", heard.append)

    def commit_until_heard():
        offsets = itertools.count()
        until(
            lambda: (
                transitions.append(world.engine, [world.progress(claim, "a", next(offsets))], worker._watchers) or heard
            )
        )

    async def follow():
        broker.subscribe(public_id, [0])
        tasks = [asyncio.create_task(loop()) for loop in (worker.listen, broker.listen, broker.poll)]
        await asyncio.to_thread(commit_until_heard)
        for task in tasks:
            task.cancel()
        await asyncio.wait(tasks)

    asyncio.run(follow())
    assert [(run[0], run[3]) for run in heard[0]["runs"]] == [(public_id, ["a"])]


def test_a_process_settles_what_another_served_only_once_that_one_is_late(world):
    other = world.add_process("web")
    world.append(world.start(), "a", finish_reason="stop", complete=True)
    Request.objects.update(finished_at=F("finished_at") + timedelta(hours=1))
    assert (settling.is_due(world.web.pk), settling.is_due(other.pk)) == (True, False)
    Request.objects.update(finished_at=F("created_at") - settling.LEFT_TO_ITS_PROCESS - timedelta(seconds=1))
    assert settling.is_due(other.pk)


@pytest.mark.parametrize("loses_a_notice", [False, True])
def test_a_notice_ends_a_stream_as_the_database_would_unless_output_is_missing(world, sent_notices, loses_a_notice):
    claim = world.start(n=2)
    public_id = claim.request.public_id
    world.append(claim, "ab", index=1, finish_reason="length")
    world.append(claim, "c", total=3, finish_reason="stop", complete=True)
    broker = StreamBroker(world.web.pk)
    subscription = broker.subscribe(public_id, [0, 0])
    for notice in sent_notices.subscribers[loses_a_notice:]:
        broker._handle(notice)
    stored = snapshots.read_snapshots({public_id: [0, 0]})[public_id].final
    assert stored.finish_reasons == ["stop", "length"]
    assert (subscription._final, broker._due) == ((None, {public_id}) if loses_a_notice else (stored, set()))


def test_output_that_fits_in_no_notice_costs_the_others_nothing_and_is_named_as_one_to_read(
    world, sent_notices, monkeypatch
):
    monkeypatch.setattr(notices, "NOTICE_BYTES", 1000)
    huge, *others = (world.start() for _ in range(18))
    batch = [world.progress(huge, ["x" * 1000]), *(world.progress(claim, ["é" * 20]) for claim in others)]
    transitions.append(world.engine, batch)
    sent = sent_notices.subscribers
    assert all(len(json.dumps(notice)) <= 1000 for notice in sent)
    with_output = [run[0] for notice in sent for run in notice["runs"]]
    assert with_output == [claim.request.public_id for claim in others[: 2 * announcing.MOST_NOTICES]]
    assert sent[-1]["ids"] == [claim.request.public_id for claim in [huge, *others[len(with_output) :]]]
