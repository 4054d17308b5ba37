from datetime import timedelta
from types import SimpleNamespace

import pytest
from django.utils import timezone

from requests_app.admission import catalog
from requests_app.core.errors import ApiError
from requests_app.lifecycle import heartbeat, housekeeping, transitions
from requests_app.models import Process, Request


def silence(process, seconds):
    Process.objects.filter(pk=process.pk).update(beat_at=timezone.now() - timedelta(seconds=seconds))


def states():
    return [request.abort_reason or request.status for request in Request.objects.order_by("pk")]


def test_a_lost_engines_requests_go_back_to_the_queue(world):
    world.start()
    silence(world.engine, 30)
    housekeeping.release_lost()
    assert states() == ["queued"]


def test_a_lost_web_process_takes_only_its_foreground_requests_with_it(world):
    world.start()
    world.admit(background=True)
    silence(world.web, 30)
    housekeeping.release_lost()
    assert states() == ["disconnect", "queued"]


def test_what_a_process_takes_on_after_it_was_presumed_dead_is_released_too(world):
    housekeeping.release(Process.objects.all())
    world.start()
    world.start(background=True)
    housekeeping.release_lost()
    assert states() == ["disconnect", "queued"]


def test_a_process_presumes_others_dead_only_after_beating_without_a_gap_for_the_expiry_time(world, monkeypatch):
    clock = SimpleNamespace(now=0)
    monkeypatch.setattr(heartbeat, "time", SimpleNamespace(time=lambda: clock.now))
    me = heartbeat.Heartbeat("web", "ready")
    world.start()
    silence(world.engine, 30)
    for clock.now in (3, 6, 9, 60, 63, 66, 69):
        me.beat()
        me.run_housekeeping()
    assert states() == ["running"]
    clock.now = 72
    me.beat()
    me.run_housekeeping()
    assert states() == ["queued"]


def test_calls_wait_a_minute_for_an_engine_and_background_ones_longer(world):
    world.admit()
    world.admit(background=True)
    silence(world.engine, 30)
    housekeeping.fail_unservable()
    assert states() == ["queued", "queued"]
    silence(world.engine, 90)
    housekeeping.fail_unservable()
    assert states() == ["failed", "queued"]
    with pytest.raises(ApiError) as refused:
        catalog.resolve("m")
    assert (refused.value.status, refused.value.code) == (503, "model_unavailable")


def test_only_requests_with_output_fail_once_other_weights_have_taken_the_name(world):
    world.append(world.start(background=True), "a")
    transitions.requeue(Request.objects.all())
    world.admit(background=True)
    silence(world.engine, 90)
    successor = world.add_process("engine", model="m")
    housekeeping.fail_unservable()
    assert states() == ["queued", "queued"]
    Process.objects.filter(pk=successor.pk).update(revision=world.add_revision("new"))
    housekeeping.fail_unservable()
    assert (states(), "Other weights" in Request.objects.earliest("pk").error["message"]) == (
        ["failed", "queued"],
        True,
    )


def test_a_request_past_its_timeout_is_never_claimed_and_is_aborted(world):
    world.admit(timeout=1000)
    world.admit(timeout=1000)
    Request.objects.filter(pk=Request.objects.earliest("pk").pk).update(deadline=timezone.now())
    world.claim()
    assert states() == ["queued", "running"]
    housekeeping.abort_overdue()
    assert states() == ["timeout", "running"]


def test_calls_wait_only_a_minute_for_an_engine_whose_upstream_does_not_answer(world):
    waiting, background = world.admit(), world.admit(background=True)
    for seconds, status in (50, "queued"), (70, "failed"):
        Process.objects.filter(pk=world.engine.pk).update(unable_since=timezone.now() - timedelta(seconds=seconds))
        housekeeping.fail_unservable()
        assert [Request.objects.get(pk=each.pk).status for each in (waiting, background)] == [status, "queued"]
