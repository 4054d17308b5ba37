"""Which request is blamed when engines are lost."""

from requests_app.lifecycle import housekeeping, transitions
from requests_app.models import Process, Request
from tests.requests_app.conftest import events_of


def lose_engine():
    transitions.lose(Request.objects.live(), "was killed by SIGSEGV")


def statuses():
    return [request.status for request in Request.objects.order_by("pk")]


def test_lost_requests_resume_one_at_a_time_and_before_all_others(world):
    lost = [world.admit() for _ in range(2)]
    world.claim()
    lose_engine()
    fresh = [world.admit(priority=-1) for _ in range(2)]
    assert [[claim.request for claim in world.claim()] for _ in range(3)] == [[lost[0]], [lost[1]], fresh]


def test_only_the_request_being_resumed_is_blamed_and_fails_after_three_retries(world):
    for _ in range(3):
        world.admit()
    world.claim()
    lose_engine()
    world.append(world.claim()[0], "a", clears_failures=True)
    for _ in range(3):
        assert "failed" not in statuses()
        world.claim()
        lose_engine()
    assert statuses() == ["queued", "failed", "queued"]
    assert "killed by SIGSEGV" in Request.objects.get(status="failed").error["message"]


def test_progress_clears_earlier_losses(world):
    world.start()
    for first in range(3):
        for _ in range(3):
            lose_engine()
            [claim] = world.claim()
        world.append(claim, "a", first=first, clears_failures=True)
    assert statuses() == ["running"]


def test_an_engine_that_hands_its_requests_back_blames_nobody(world):
    world.admit()
    world.admit()
    for _ in range(5):
        assert len(world.claim()) == 2
        transitions.requeue(Request.objects.all())


def test_what_crashed_an_engine_is_kept_for_operators_and_not_told_to_its_requests(world, sent_notices):
    request = world.start().request
    housekeeping.release(Process.objects.filter(pk=world.engine.pk), "crashed: /srv/models is gone")
    assert events_of(request)[-1].cause == "The engine crashed."
    assert Process.objects.get(pk=world.engine.pk).loss == "crashed: /srv/models is gone"
