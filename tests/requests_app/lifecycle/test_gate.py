import pytest
from django.contrib.auth.models import User

from requests_app.auth.callers import Caller
from requests_app.core import limits
from requests_app.core.errors import ApiError
from requests_app.lifecycle import transitions


@pytest.fixture
def send(world):
    def send(name, count=1, **fields):
        caller = Caller(User.objects.get_or_create(username=name)[0])
        transitions.admit([world.prepare(label=name, **fields) for _ in range(count)], caller, None)

    return send


def order(world, count):
    return " ".join(claim.request.label for claim in world.claim(sequences=count))


def test_users_take_turns_within_a_priority_and_a_newcomer_joins_the_turn_being_served(world, send):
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
