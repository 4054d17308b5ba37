import pytest
from django.contrib.auth.models import User
from django.db import transaction

from inference.interface.fairness import Capacity, Load
from requests_app.auth.callers import Caller
from requests_app.core import database, limits
from requests_app.core.errors import ApiError
from requests_app.lifecycle import gate, queue, transitions
from requests_app.models import Request


@pytest.fixture
def send(world):
    def send(name, count=1, **fields):
        caller = Caller(User.objects.get_or_create(username=name)[0])
        transitions.admit([world.prepare(label=name, **fields) for _ in range(count)], caller, None)

    return send


def order(world, count):
    return " ".join(claim.request.label for claim in world.claim(sequences=count))


def test_users_take_turns_within_a_priority_and_a_newcomer_joins_the_round_being_served(world, send):
    send("ana", 6)
    assert order(world, 2) == "ana ana"
    send("ben", 2)
    send("cy")
    send("late", priority=1)
    assert order(world, 9) == "ana ben cy ana ben ana ana late"


def test_a_flood_that_fills_the_queue_leaves_a_place_for_another_users_request(world, send, monkeypatch):
    monkeypatch.setattr(limits, "QUEUED", 3)
    send("ana", 3)
    send("ben")
    for name, count in ("ana", 1), ("ben", 1), ("cy", 2):
        with pytest.raises(ApiError, match="is full"):
            send(name, count)


def test_a_full_queue_takes_a_few_requests_of_each_other_user(world, send, monkeypatch):
    monkeypatch.setattr(limits, "QUEUED", 6)
    monkeypatch.setattr(gate, "RESERVE_DIVISOR", 2)
    send("ana", 6)
    send("ben", 2)
    send("ben")
    with pytest.raises(ApiError, match="is full"):
        send("ben")


def claimed(world, **users):
    """What an engine with no free slot claims, when these users are in it."""
    loads = {User.objects.get_or_create(username=name)[0].pk: load for name, load in users.items()}
    with transaction.atomic():
        chosen, _ = queue.Eligible(world.engine).choose(Capacity(0, 99, 99, False, loads), database.now())
    return [request.label for request in chosen]


def test_a_full_engine_finds_a_newcomer_behind_any_number_of_a_floods_requests(world, send):
    send("ana", 2 * queue.EXTRA_CANDIDATES)
    send("ben")
    Request.objects.update(turn=0)  # as after the flood's engine has stopped
    assert claimed(world, ana=Load(running=64)) == ["ben"]


def test_a_full_engine_claims_no_newcomer_while_a_lower_priority_number_is_queued(world, send):
    send("ana")
    send("ben", priority=1)
    assert claimed(world, ana=Load(running=64)) == []
    send("cy")
    assert claimed(world, ana=Load(running=64)) == ["cy"]
