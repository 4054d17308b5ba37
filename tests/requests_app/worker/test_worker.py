"""The worker and the model loop, turned by hand, on a tiny model."""

import pytest
from django.db import OperationalError

from inference.interface.errors import StepError
from inference.interface.options import EngineOptions
from inference.interface.params import SamplingParams
from inference.local.loading import load_engine
from requests_app.core.supervision import Shutdown
from requests_app.lifecycle import outputs, transitions
from requests_app.lifecycle.changes import AbortCause
from requests_app.models import Request
from requests_app.worker import mailbox as exchange_module
from requests_app.worker import worker as worker_module
from requests_app.worker.mailbox import EngineMailbox
from requests_app.worker.model_loop import ModelLoop
from requests_app.worker.worker import Worker
from tests.requests_app.conftest import with_texts


class Rig:
    def __init__(self, world, model):
        self.engine, _ = load_engine(EngineOptions(model, kv_cache_tokens=2048, max_sequences=2, step_tokens=32))
        mailbox, self.stop = EngineMailbox(), Shutdown()
        self.worker = Worker(mailbox, "m", self.stop)
        self.worker.announce(world.revision)
        self.loop = ModelLoop(self.engine, mailbox)
        self.loop.report()

    def turn(self, times=1):
        for _ in range(times):
            self.worker.turn()
            self.loop.turn()
        self.worker.turn()

    def finish(self):
        while Request.objects.live().exists():
            self.worker.hear({"type": "queued"})
            self.turn()
        self.turn()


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
    transitions.abort(Request.objects.all(), AbortCause("disconnect"))
    rig.worker.hear(told.engines[-1])
    rig.turn()
    assert (len(rig.engine.scheduler), rig.engine.cache_tokens_used, sequence.generated) == (0, 0, 0)


def test_without_a_notice_the_engine_finds_an_abort_at_its_next_write(world, rig):
    world.admit()
    rig.turn(3)
    transitions.abort(Request.objects.all(), AbortCause("disconnect"))
    rig.turn(2)
    assert (len(rig.engine.scheduler), Request.objects.get().completion_tokens) == (0, 3)


def test_without_a_notice_or_a_write_the_engine_finds_work_and_aborts_at_its_next_beat(world, rig, monkeypatch):
    monkeypatch.setattr(worker_module, "BEAT_SECONDS", 0)
    rig.turn()
    world.admit(prompts=[[5] * 1000])
    rig.turn()
    assert len(rig.engine.scheduler) == 1
    transitions.abort(Request.objects.all(), AbortCause("disconnect"))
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
    assert (request.status, *outputs.read_ids(list(request.choices.all())).values()) == (
        "completed",
        sequence.tokens[3:],
    )


def test_the_model_pauses_while_nothing_can_be_written(world, rig, monkeypatch):
    monkeypatch.setattr(exchange_module, "STEPS_AHEAD", 3)
    world.admit()
    rig.turn()
    [sequence] = rig.engine.scheduler.running
    for _ in range(10):
        rig.loop.turn()
    assert sequence.generated == 4
    rig.turn()
    assert sequence.generated == Request.objects.get().completion_tokens == 5


def break_steps(rig, monkeypatch, when):
    run = rig.engine.model.run
    monkeypatch.setattr(rig.engine.model, "run", lambda plan, _: 1 / 0 if any(map(when, plan)) else run(plan))


@pytest.mark.parametrize("prompts", [[[666]], [[5], [666]]], ids=["its only prompt", "one of its prompts"])
def test_a_request_that_breaks_steps_fails_alone_with_the_cause(world, rig, monkeypatch, prompts):
    break_steps(rig, monkeypatch, lambda span: span.sequence.tokens[0] == 666)
    rig.engine.scheduler.max_sequences = 4
    world.admit(max_tokens=8)
    rig.turn(2)
    world.admit(prompts=prompts, max_tokens=8)
    world.admit(max_tokens=8)
    rig.finish()
    first, culprit, last = Request.objects.order_by("pk")
    assert (culprit.status, culprit.attempts) == ("failed", 4)
    assert "ZeroDivisionError" in culprit.error["message"]
    assert first.status == last.status == "completed"
    assert with_texts(first)[0][1] == with_texts(last)[0][1]
    assert rig.engine.cache_tokens_used == 0


def test_an_engine_whose_every_step_fails_gives_up_and_fails_no_request(world, rig, monkeypatch):
    break_steps(rig, monkeypatch, lambda span: True)
    world.admit()
    with pytest.raises(StepError):
        rig.turn()
    rig.worker.leave("crashed")
    assert Request.objects.get().status == "queued"


def test_an_output_is_the_same_wherever_its_engine_is_lost(world, rig):
    def generate(lose_after=(), **more):
        params = SamplingParams(n=2, seed=7, max_tokens=12, repetition_penalty=1.5, frequency_penalty=1, **more)
        request = world.admit(params=params)
        for tokens in lose_after:
            while not request.choices.filter(completion_tokens__gte=tokens).exists():
                rig.worker.hear({"type": "queued"})
                rig.turn()
            transitions.lose(Request.objects.running_on(rig.worker.row), "died")
        rig.finish()
        request.refresh_from_db()
        assert request.attempts == 1 + len(lose_after)
        return [(text, c.completion_tokens, c.finish_reason) for c, text in with_texts(request)]

    text = generate()[0][0]
    stop = [text[len(text) // 3 : 2 * len(text) // 3]]  # it spans several tokens
    undisturbed = generate(stop=stop)
    assert [reason for *_, reason in undisturbed] == ["stop", "length"]
    for tokens in range(1, 12):
        assert generate([tokens], stop=stop) == undisturbed
    assert generate(range(1, 12), stop=stop) == undisturbed


def test_a_draining_engine_finishes_what_it_has_and_takes_nothing_more(world, rig):
    world.admit(max_tokens=4)
    rig.turn()
    rig.stop.ask(1e6)
    world.admit()
    rig.worker.hear({"type": "queued"})
    rig.turn(4)
    rig.worker.run()
    assert [request.status for request in Request.objects.order_by("pk")] == ["completed", "queued"]


def test_a_prompt_admitted_for_a_longer_context_fails_alone(world, rig):
    world.admit(max_tokens=1)
    rig.turn()
    world.admit(prompts=[[5], [5] * 3000])
    rig.worker.hear({"type": "queued"})
    rig.turn(2)
    assert Request.objects.latest("pk").error["code"] == "context_length_exceeded"
    assert len(rig.engine.scheduler) == 0
