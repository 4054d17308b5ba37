"""Transitions that meet on two real connections."""

import random
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
from django.db import DatabaseError, connection, transaction

from benchmarks.services import until
from requests_app.admission import idempotency
from requests_app.admission.idempotency import Retry
from requests_app.auth import keys
from requests_app.auth.callers import Actor, Caller
from requests_app.core import database
from requests_app.core.errors import ApiError
from requests_app.lifecycle import settling, transitions
from requests_app.lifecycle.changes import AbortCause
from requests_app.models import Request
from requests_app.operations import key_changes, pauses

pytestmark = pytest.mark.postgresql


@pytest.fixture
def elsewhere():
    """Runs a call on a connection of its own."""

    def connected(call, *arguments):
        try:
            return call(*arguments)
        finally:
            connection.close()

    with ThreadPoolExecutor(8) as pool:
        yield lambda *call: pool.submit(connected, *call)


def someone_waits_for_a_lock():
    with connection.cursor() as cursor:
        cursor.execute(
            "SELECT count(*) FROM pg_locks WHERE NOT granted AND pg_backend_pid() = ANY(pg_blocking_pids(pid))"
        )
        return cursor.fetchone()[0]


@pytest.fixture
def race(elsewhere):
    """The second call starts after the first has written, and is waiting for it when it commits."""

    def run(first, second):
        with transaction.atomic():
            result, other = first(), elsewhere(second)
            until(someone_waits_for_a_lock)
        return result, other.result()

    return run


def abort_all():
    return transitions.abort(Request.objects.all(), AbortCause("requested", Actor("olga", "api")))


def test_an_abort_that_waits_for_an_append_counts_its_tokens(world, race):
    claim = world.start()
    _, [stopped] = race(lambda: world.append(claim, "abc"), abort_all)
    assert (stopped.completion_tokens, stopped.choices) == (3, {0: 3})


def test_an_abort_that_waits_for_the_last_token_leaves_the_request_completed(world, race):
    claim = world.start()
    _, stopped = race(lambda: world.append(claim, "a", finish_reason="stop", complete=True), abort_all)
    assert (stopped, Request.objects.get().status) == ([], "completed")


def test_an_append_that_waits_for_an_abort_is_refused(world, race):
    claim = world.start()
    _, refused = race(abort_all, lambda: world.append(claim, "a", finish_reason="stop", complete=True))
    request = Request.objects.get()
    assert (len(refused), request.status, request.completion_tokens) == (1, "aborted", 0)


def test_an_append_that_waits_for_its_engine_to_be_presumed_dead_is_refused(world, race):
    claim = world.start()

    def lose_and_claim_again():
        transitions.lose(Request.objects.all(), "stopped answering")
        world.claim()

    assert len(race(lose_and_claim_again, lambda: world.append(claim, "a"))[1]) == 1


def test_two_claims_take_different_requests_and_neither_waits(world, elsewhere):
    queue = [world.admit() for _ in range(4)]
    other = world.add_process("engine", model="m", revision=world.revision)
    with transaction.atomic():
        claims = world.claim(sequences=2) + elsewhere(world.claim, other).result()
    assert [claim.request for claim in claims] == queue


def test_of_two_abort_alls_one_stops_each_request(world, race):
    world.start()
    world.admit()
    first, second = race(abort_all, abort_all)
    assert (len(first), second, Request.objects.filter(status="aborted").count()) == (2, [], 2)


def test_two_first_uses_of_an_idempotency_key_make_one_request(world, race):
    def call():
        return idempotency.admit_or_join(Retry.of("key", None, {}), lambda: [world.prepare()], world.caller, None)

    first, second = race(call, call)
    assert first == second == list(Request.objects.all())


def test_a_process_that_freezes_while_it_holds_locks_loses_them_and_writes_nothing(world, elsewhere, monkeypatch):
    monkeypatch.setattr(database, "LOCK_SECONDS", 0.5)
    claim, locked, wake = world.start(), threading.Event(), threading.Event()

    def freeze_in_a_flush():
        database.bound_session(connection)
        with transaction.atomic():
            world.append(claim, "abc")
            locked.set()
            wake.wait()

    frozen = elsewhere(freeze_in_a_flush)
    until(lambda: locked.is_set() or frozen.done())
    [stopped] = abort_all()
    wake.set()
    assert isinstance(frozen.exception(), DatabaseError)
    assert stopped.completion_tokens == Request.objects.get().completion_tokens == 0


@pytest.mark.slow
def test_transitions_on_the_same_rows_never_deadlock(world, elsewhere):
    def flush(claims, go):
        go.wait()
        for first in range(3):
            transitions.append(world.engine, [world.progress(claim, "a", first=first) for claim in claims])

    def at(go, change, *arguments):
        go.wait()
        return change(*arguments)

    for seed in range(30):
        transitions.admit([world.prepare(priority=-number) for number in range(40)], world.caller, None)
        claims = world.claim(sequences=30)
        random.Random(seed).shuffle(claims)
        go = threading.Barrier(6)
        aborts = [elsewhere(at, go, abort_all) for _ in range(2)]
        others = [
            elsewhere(flush, claims, go),
            elsewhere(at, go, world.claim),
            elsewhere(at, go, transitions.lose, Request.objects.running_on(world.engine), "died"),
            elsewhere(at, go, settling.settle, 1000),
        ]
        stopped = [(s.public_id, s.completion_tokens) for abort in aborts for s in abort.result()]
        for other in others:
            other.result()
        assert sorted(stopped) == sorted(
            Request.objects.order_by("-pk").values_list("public_id", "completion_tokens")[:40]
        )


def test_a_pause_waits_for_an_admission_so_that_an_abort_after_it_misses_nothing(world, race):
    def pause_and_abort():
        pauses.pause({"all": True}, Actor("olga", "api"))
        return abort_all()

    admitted, [stopped] = race(world.admit, pause_and_abort)
    assert stopped.public_id == admitted.public_id


def test_an_admission_that_waits_for_a_revocation_or_for_the_quotas_last_place_is_refused(world, race):
    def admit():
        try:
            return transitions.admit([world.prepare()], Caller(key.user, key), None)
        except ApiError as error:
            return error.code

    key, _ = keys.issue(world.caller.user, "test", max_live_requests=1)
    assert race(admit, admit)[1] == "too_many_requests"
    assert race(lambda: key_changes.revoke(key, True, Actor("olga", "api")), admit)[1] == "invalid_api_key"
