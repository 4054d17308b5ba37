"""Which request is blamed when engines are lost."""

from inference.interface.output import Output
from requests_app.lifecycle import transitions
from requests_app.models import Request
from requests_app.worker.job import Job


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


def test_only_the_request_being_resumed_earns_strikes_and_three_fail_it(world):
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


def test_progress_clears_strikes(world):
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


def test_one_healthy_choice_does_not_clear_a_request(world):
    world.start(n=3)
    lose_engine()
    job = Job(world.claim()[0], places=2)
    verdicts = []
    for index, position in ((0, 0), (0, 1), (1, 0)):
        job.add(index, Output(None, position, 5, "a", "", None, 0))
        verdicts.append(job.take_progress().clears_failures)
    assert verdicts == [False, False, True]
