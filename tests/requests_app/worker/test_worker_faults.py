"""A request that is damaged, that the database refuses, or that is huge, beside a neighbour that must not notice."""

from contextlib import contextmanager

import pytest
from django.contrib.auth.models import User
from django.db import DataError, IntegrityError, InterfaceError, OperationalError, connection

from inference.interface.errors import SequenceError
from inference.interface.params import SamplingParams
from requests_app.auth.callers import Caller
from requests_app.core import database
from requests_app.lifecycle import bodies, outputs, transitions
from requests_app.lifecycle.changes import AbortCause
from requests_app.models import Body, Chunk, Request
from requests_app.worker import job as job_module
from requests_app.worker import worker as worker_module
from tests.requests_app.conftest import with_texts, work_of
from tests.requests_app.worker.test_worker import rig  # noqa: F401

pytestmark = pytest.mark.usefixtures("rig")


@pytest.fixture
def engine(rig, world):  # noqa: F811
    rig.worker.mark_ready(world.revision, vocabulary=49152)
    return rig


def statuses():
    return list(Request.objects.order_by("pk").values_list("status", flat=True))


@contextmanager
def refusing_changes(condition):
    """Makes the database refuse to leave a request in a state that meets this condition."""
    table = Request._meta.db_table
    with connection.cursor() as cursor:
        if database.is_postgresql():
            cursor.execute(
                f"ALTER TABLE {table} ADD CONSTRAINT refuse CHECK (NOT ({condition.format(row='')})) NOT VALID"
            )
        else:
            when = condition.format(row="NEW.")
            cursor.execute(
                f"CREATE TRIGGER refuse BEFORE UPDATE ON {table} WHEN {when} BEGIN SELECT RAISE(ABORT, 'no'); END"
            )
    try:
        yield
    finally:
        connection.cursor().execute(
            f"ALTER TABLE {table} DROP CONSTRAINT refuse" if database.is_postgresql() else "DROP TRIGGER refuse"
        )


def test_a_damaged_row_fails_alone_with_the_cause(world, engine):
    damage = [
        ("params", '{"logit_bias": {}, "top_a": 0.5}', "not sampling parameters"),
        ("params", '{"logit_bias": {}, "temperature": "hot"}', "`temperature` has a wrong value"),
        ("params", '{"logit_bias": {}, "temperature": NaN}', "`temperature` has a wrong value"),
        ("params", '{"logit_bias": {}, "n": 0}', "out of its range"),
        ("params", '{"logit_bias": {"49152": 1}}', "outside the model's vocabulary"),
        ("params", '{"logit_b', "cannot be read"),
        ("params", None, "body is missing"),
        ("prompts", "[[5, 49152]]", "outside the model's vocabulary"),
        ("prompts", "[[-1]]", "outside the model's vocabulary"),
        ("prompts", "[[1.5]]", "cannot be read"),
        ("prompts", "[[5, 6", "do not match"),
        ("prompts", "[[]]", "do not match"),
        ("prompts", "[[5], [6]]", "do not match"),
    ]
    for column, text, _ in damage:
        statement = f"UPDATE {Body._meta.db_table} SET {column} = %s WHERE request_id = %s"
        connection.cursor().execute(statement, [text, world.admit().pk])
    Body.objects.filter(request=world.admit()).delete()
    world.admit(max_tokens=2)
    engine.finish()
    *failed, neighbour = Request.objects.order_by("pk")
    for request, cause in zip(failed, [*(cause for *_, cause in damage), "body is missing"], strict=True):
        assert cause in request.error["message"]
        assert (request.status, request.attempts, request.completion_tokens) == ("failed", 1, 0)
    assert neighbour.status == "completed"


def test_a_request_is_not_resumed_from_output_with_a_gap(world):
    claim = world.start()
    for first in range(3):
        world.append(claim, "a", first=first)
    transitions.requeue(Request.objects.all())
    Chunk.objects.filter(first=1).delete()
    with pytest.raises(SequenceError, match="output is missing"):
        work_of(world.claim()[0])


def test_a_flush_that_the_database_refuses_fails_one_request_and_commits_the_others(world, engine):
    culprit, neighbour = world.admit(max_tokens=5), world.admit(max_tokens=5)
    Chunk.objects.create(choice=culprit.choices.get(), first=2, count=1, data={"ids": [5], "content": ["a"]})
    engine.finish()
    assert list(Request.objects.order_by("pk").values_list("status", "completion_tokens")) == [
        ("failed", 2),
        ("completed", 5),
    ]
    assert len(with_texts(neighbour)[0][1].split()) == 5
    assert engine.engine.cache_tokens_used == 0


@pytest.mark.parametrize(("kinds", "outcome"), [("'running'", "failed"), ("'running', 'failed'", "queued")])
def test_a_request_that_cannot_be_claimed_does_not_block_the_queue(world, engine, kinds, outcome):
    culprit, _, _ = (world.admit(max_tokens=2) for _ in range(3))
    with refusing_changes(f"{{row}}id = {culprit.pk} AND {{row}}status IN ({kinds})"):
        engine.step(8)
    assert statuses() == [outcome, "completed", "completed"]


def test_housekeeping_that_the_database_refuses_for_one_request_goes_on_for_the_others(world, monkeypatch):
    monkeypatch.setattr(transitions, "BATCH_ROWS", 40)
    requests = [world.admit() for _ in range(5)]
    with refusing_changes(f"{{row}}id = {requests[1].pk} AND {{row}}status = 'aborted'"):
        ended = transitions.separately(
            lambda some: transitions.abort(some, AbortCause("timeout")), Request.objects.all()
        )
    assert (len(ended), statuses()) == (4, ["aborted", "failed", "aborted", "aborted", "aborted"])


@pytest.mark.parametrize("error", [IntegrityError, DataError, OperationalError, InterfaceError])
def test_only_an_outage_is_retried(error, monkeypatch):
    def write():
        if errors:
            raise errors.pop()
        return "written"

    monkeypatch.setattr(database, "RETRY_SECONDS", 0)
    errors = [error("no")]
    if error in (OperationalError, InterfaceError):
        assert database.retry_until_available(write) == "written"
    else:
        with pytest.raises(error):
            database.retry_until_available(write)


def test_an_outage_while_a_body_is_read_only_delays_the_request(world, engine, monkeypatch):
    def fail(*arguments):
        raise OperationalError("the server closed the connection")

    world.admit(max_tokens=2)
    with monkeypatch.context() as patch, pytest.raises(OperationalError):
        patch.setattr(bodies, "read", fail)
        engine.step()
    engine.finish()
    assert statuses() == ["completed"]


@pytest.fixture
def shortest_slices(monkeypatch):
    monkeypatch.setattr(worker_module, "SLICE_SECONDS", 0)
    monkeypatch.setattr(worker_module, "REST_SECONDS", 0)


def test_a_newcomer_is_served_while_a_huge_request_is_still_being_read(world, engine, shortest_slices):
    world.admit(prompts=[[500] * 1000] * 40)
    engine.step()
    transitions.admit([world.prepare(max_tokens=3)], Caller(User.objects.create(username="ben")), None)
    engine.worker.on_notice({"type": "queued"})
    engine.step(4)
    assert (statuses(), len(engine.engine)) == (["running", "completed"], 0)
    engine.step(45)
    assert len(engine.engine) == 40


def test_tokens_are_committed_while_a_huge_echo_is_serialized(
    world, engine, shortest_slices, sent_notices, monkeypatch
):
    monkeypatch.setattr(job_module, "LARGE_BYTES", 10_000)
    params = SamplingParams(max_tokens=4, top_logprobs=20, echoes=["echo"], ignore_eos=True)
    echo, neighbour = world.admit(params=params, prompts=[[5] * 30]), world.admit(max_tokens=12)
    while Request.objects.get(pk=neighbour.pk).is_live:
        engine.step()
    assert (len(engine.engine), Request.objects.get(pk=echo.pk).pieces) == (0, 0)
    engine.finish()
    [(choice, output)] = outputs.read_choices(echo)
    assert (choice.finish_reason, len(output.logprobs), output.text[:4]) == ("length", 34, "echo")
    offsets = [run[2] for notice in sent_notices.subscribers for run in notice["runs"] if run[0] == echo.public_id]
    assert offsets == [1]
