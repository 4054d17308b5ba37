"""The worker and the model loop, turned by hand, on a tiny model."""

import pytest
from django.db import OperationalError

from inference.loading import load_engine
from inference.options import EngineOptions
from requests_app import lifecycle, outputs
from requests_app.changes import Cause
from requests_app.models import Request
from requests_app.worker import worker as worker_module
from requests_app.worker.exchange import Exchange
from requests_app.worker.model_loop import ModelLoop
from requests_app.worker.worker import Worker


class Rig:
    def __init__(self, world, model):
        self.engine, _ = load_engine(EngineOptions(model, kv_cache_tokens=2048, max_sequences=2, step_tokens=32))
        exchange = Exchange()
        self.worker = Worker(exchange, "m")
        self.worker.announce(world.revision)
        self.loop = ModelLoop(self.engine, exchange)
        self.loop.report()

    def turn(self, times=1):
        for _ in range(times):
            self.worker.turn()
            self.loop.turn()
        self.worker.turn()


@pytest.fixture
def rig(world, tiny_model, told, monkeypatch):
    monkeypatch.setattr(worker_module, "FLUSH_SECONDS", 0)
    monkeypatch.setattr(worker_module, "BEAT_SECONDS", 1e6)
    return Rig(world, tiny_model)


def test_an_abort_during_a_long_prefill_stops_it_at_the_next_chunk(world, rig, told):
    world.admit(prompts=[[5] * 1000])
    rig.turn(2)
    [sequence] = rig.engine.scheduler.running
    assert sequence.computed == 64
    lifecycle.abort(Request.objects.all(), Cause("disconnect"))
    rig.worker.hear(told.engines[-1])
    rig.turn()
    assert (len(rig.engine.scheduler), rig.engine.cache_tokens_used, sequence.generated) == (0, 0, 0)


def test_without_a_notice_the_engine_finds_an_abort_at_its_next_write(world, rig):
    world.admit()
    rig.turn(3)
    lifecycle.abort(Request.objects.all(), Cause("disconnect"))
    rig.turn(2)
    assert (len(rig.engine.scheduler), Request.objects.get().completion_tokens) == (0, 3)


def test_without_a_notice_or_a_write_the_engine_finds_work_and_aborts_at_its_next_beat(world, rig, monkeypatch):
    monkeypatch.setattr(worker_module, "BEAT_SECONDS", 0)
    rig.turn()
    world.admit(prompts=[[5] * 1000])
    rig.turn()
    assert len(rig.engine.scheduler) == 1
    lifecycle.abort(Request.objects.all(), Cause("disconnect"))
    rig.turn()
    assert len(rig.engine.scheduler) == 0


def test_the_engine_claims_only_what_it_can_start(world, rig):
    for _ in range(4):
        world.admit()
    rig.turn(3)
    assert [request.status for request in Request.objects.order_by("pk")] == ["running"] * 2 + ["queued"] * 2


def test_a_failed_flush_is_retried_and_loses_nothing(world, rig, monkeypatch):
    def fail(runs):
        raise OperationalError("disk I/O error")

    world.admit(max_tokens=6)
    rig.turn(2)
    [sequence] = rig.engine.scheduler.running
    with monkeypatch.context() as patch:
        patch.setattr(outputs, "write", fail)
        for _ in range(4):
            rig.loop.turn()
            with pytest.raises(OperationalError):
                rig.worker.turn()
    assert Request.objects.get().completion_tokens == 2
    rig.turn()
    request = Request.objects.get()
    assert (request.status, *outputs.read(list(request.choices.all()), "ids").values()) == (
        "completed",
        sequence.tokens[3:],
    )


def test_a_failed_step_fails_its_requests_with_the_cause_and_the_engine_goes_on(world, rig, monkeypatch):
    world.admit()
    rig.turn(2)
    with monkeypatch.context() as patch:
        patch.setattr(rig.engine.runner, "run", lambda plan: 1 / 0)
        rig.turn()
    failed = Request.objects.get()
    assert (failed.status, failed.completion_tokens) == ("failed", 2)
    assert "ZeroDivisionError" in failed.error["message"]
    world.admit(max_tokens=1)
    rig.worker.hear({"type": "queued"})
    rig.turn()
    assert Request.objects.latest("pk").status == "completed"


def test_a_prompt_admitted_for_a_longer_context_fails_alone(world, rig):
    world.admit(max_tokens=1)
    rig.turn()
    world.admit(prompts=[[5], [5] * 3000])
    rig.worker.hear({"type": "queued"})
    rig.turn(2)
    assert Request.objects.latest("pk").error["code"] == "context_length_exceeded"
    assert len(rig.engine.scheduler) == 0
