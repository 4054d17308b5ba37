import re

import pytest
from django.core.management import call_command
from django.db import IntegrityError, connection, transaction
from django.db.models import ProtectedError

from requests_app.core import database, limits
from requests_app.core.errors import ApiError
from requests_app.core.reply_memory import Meter
from requests_app.lifecycle import outputs, settling, transitions
from requests_app.lifecycle.changes import AbortCause
from requests_app.models import Choice, Chunk, Request
from tests.requests_app.conftest import events_of, with_texts, work_of

DISCONNECT = AbortCause("disconnect")


def texts():
    return [text for _, text in with_texts(Request.objects.get())]


def test_the_migrations_match_the_models(db):
    call_command("makemigrations", check=True, dry_run=True)


def test_a_batch_is_admitted_whole_or_not_at_all(world, sent_notices):
    with pytest.raises(IntegrityError):
        transitions.admit([world.prepare(), world.prepare(revision_id=999)], world.caller, None)
    assert (Request.objects.count(), Choice.objects.count(), sent_notices.engines) == (0, 0, [])


def test_no_notice_of_tokens_is_sent_before_their_commit(world, sent_notices):
    claim = world.start()
    with transaction.atomic():
        world.append(claim, "ab")
        assert sent_notices.subscribers == []
    assert sent_notices.subscribers[0]["runs"] == [[claim.request.public_id, 0, 0, ["a", "b"], None, None]]


def test_an_engine_claims_by_priority_then_age_and_only_its_own_revision(world):
    world.admit(revision_id=world.add_revision("other").pk, priority=-9)
    first, urgent, _ = (world.admit(priority=priority) for priority in (0, -1, 0))
    assert [claim.request for claim in world.claim(sequences=2)] == [urgent, first]
    assert Request.objects.queued().count() == 2


def test_an_abort_is_final(world):
    claim = world.start()
    world.append(claim, "ab")
    [stopped] = transitions.abort(Request.objects.all(), DISCONNECT)
    assert (stopped.completion_tokens, stopped.choices) == (2, {0: 2})
    before = Request.objects.values().get()

    assert len(world.append(claim, "c", first=2, finish_reason="stop", complete=True)) == 1
    assert transitions.abort(Request.objects.all(), AbortCause("timeout")) == []
    assert transitions.requeue(Request.objects.all()) == transitions.lose(Request.objects.all(), "died") == []
    assert (Request.objects.values().get(), texts()) == (before, ["ab"])
    assert [event.kind for event in events_of(claim.request)] == ["queued", "running", "aborted"]


def test_an_abort_leaves_finished_choices_alone_and_releases_held_text(world):
    claim = world.start(n=2)
    world.append(claim, "a", finish_reason="stop")
    world.append(claim, ["b", ""], index=1, total=3, held="sto")
    assert texts() == ["a", "b"]
    assert transitions.abort(Request.objects.all(), DISCONNECT)[0].choices == {1: 2}
    assert texts() == ["a", "bsto"]
    assert [choice.finish_reason for choice in Choice.objects.order_by("index")] == ["stop", "abort"]


def test_repeating_a_flush_stores_its_tokens_once(world):
    claim = world.start()
    assert world.append(claim, "ab") == world.append(claim, "ab") == []
    assert texts() == ["ab"]


def test_an_earlier_attempt_can_write_nothing(world):
    old = world.start()
    world.append(old, "ab")
    started_at = Request.objects.get().started_at
    transitions.requeue(Request.objects.all())
    [new] = world.claim()
    assert (new.request.attempts, work_of(new).choices[0].pieces) == (2, [0, 1])
    assert len(world.append(old, "x", first=2)) == 1
    assert world.append(new, "c", first=2) == []
    assert (texts(), Request.objects.get().started_at) == (["abc"], started_at)


def test_compacting_merges_the_chunks_of_ended_requests_only(world):
    claim = world.start()
    world.append(claim, ["a", "\0"])
    world.append(claim, "c", first=2)
    settling.settle(10)
    assert Chunk.objects.count() == 2
    transitions.abort(Request.objects.all(), DISCONNECT)
    assert (settling.settle(10), Chunk.objects.count()) == (False, 1)
    choice = Choice.objects.get()
    assert outputs.read_some(choice, 1, Meter()) == [("\0", None), ("c", None)]


def test_a_big_request_is_compacted_a_little_at_a_time(world):
    claim = world.start(n=3)
    for number in range(6):
        world.append(claim, "ab", first=2 * (number % 2), index=number // 2, total=2 * number + 2)
    transitions.abort(Request.objects.all(), DISCONNECT)
    assert [(settling.settle(4), Chunk.objects.count()) for _ in range(3)] == [(True, 5), (True, 4), (False, 3)]
    assert (Request.objects.get().settled, texts()) == (True, ["abab"] * 3)


def test_a_full_queue_refuses_a_whole_batch_for_its_own_model_only(world, monkeypatch):
    monkeypatch.setattr(limits, "QUEUED", 3)
    world.start()
    world.admit()
    world.admit()
    for size, code in ((2, "queue_full"), (4, "invalid_value")):
        with pytest.raises(ApiError) as refused:
            transitions.admit([world.prepare() for _ in range(size)], world.caller, None)
        assert refused.value.code == code
    world.admit()
    world.admit(revision_id=world.add_revision("other").pk)
    assert Request.objects.queued().count() == 4


@pytest.mark.parametrize(
    "change", [{"status": "completed"}, {"status": "running"}, {"status": "made up"}, {"abort_reason": "timeout"}]
)
def test_the_schema_refuses_a_state_that_cannot_be(world, change):
    world.admit()
    with pytest.raises(IntegrityError):
        Request.objects.update(**change)


def test_a_user_with_records_cannot_be_deleted(world):
    world.admit()
    with pytest.raises(ProtectedError):
        world.caller.user.delete()


@pytest.mark.parametrize("label", ["nul \0", "half \ud83d", "\uffff0000", "plain é"])
def test_any_string_is_stored_as_text_that_postgresql_also_takes(world, label):
    world.admit(label=label, input={"z": label, "a": 1})
    found = Request.objects.get(label=label)
    assert (found.label, list(found.body.input.items())) == (label, [("z", label), ("a", 1)])
    with connection.cursor() as cursor:
        cursor.execute("SELECT label || input FROM requests_app_request, requests_app_body")
        assert b"\0" not in cursor.fetchone()[0].encode()


def test_polling_never_scans_the_ended_requests(world):
    queue = Request.objects.queued().filter(revision=world.revision).order_by("-losses", "priority", "pk")
    transitions.admit([world.prepare() for _ in range(2000)], world.caller, None)
    transitions.abort(Request.objects.all(), DISCONNECT)
    if database.is_postgresql():
        with connection.cursor() as cursor:
            cursor.execute("VACUUM ANALYZE")
    for query in (
        queue,
        Request.objects.running_on(world.engine),
        Request.objects.held_by(world.web),
        Request.objects.live().filter(deadline__lte="2030-01-01T00:00Z"),
    ):
        assert re.search("request_(queued|running|held|deadline|live)", query.explain())
