"""The worker and the model loop on the fake backend. The tests run their iterations one at a time, with no threads."""

import pytest
from django.contrib.auth.models import User
from django.db import OperationalError

from benchmarks import fake
from benchmarks.fake import engine as fake_engine
from inference.interface.options import EngineOptions
from inference.interface.output import EngineFailure, EngineOutput, StepResult
from inference.interface.params import SamplingParams
from requests_app.auth.callers import Caller
from requests_app.core.supervision import Shutdown
from requests_app.lifecycle import outputs, transitions
from requests_app.lifecycle.changes import AbortCause
from requests_app.models import Chunk, Request
from requests_app.worker import model_loop
from requests_app.worker import worker as worker_module
from requests_app.worker.mailbox import EngineMailbox
from requests_app.worker.model_loop import ModelLoop
from requests_app.worker.worker import Job, Worker
from tests.requests_app.conftest import with_texts


class Rig:
    def __init__(self, world):
        options = EngineOptions(kv_cache_tokens=2048, max_sequences=2, step_tokens=30)
        self.engine = fake_engine.load_fake(fake.tokenizer_folder(), options).engine
        mailbox, self.shutdown = EngineMailbox(), Shutdown()
        self.worker = Worker(mailbox, "m", self.shutdown)
        self.worker.row.context, self.worker.row.features = self.engine.card.limits
        self.worker.mark_ready(world.revision)
        self.loop = ModelLoop(self.engine, mailbox)

    def step(self, times=1):
        for _ in range(times):
            self.worker.run_once()
            self.loop.run_once()
        self.worker.run_once()

    def finish(self):
        while Request.objects.live().exists():
            self.worker.on_notice({"type": "queued"})
            self.step()
        self.step()


@pytest.fixture
def rig(world, sent_notices, monkeypatch):
    monkeypatch.setattr(worker_module, "FLUSH_SECONDS", 0)
    monkeypatch.setattr(worker_module, "BEAT_SECONDS", 1e6)
    monkeypatch.setattr(model_loop, "HOLD_SECONDS", 0)
    monkeypatch.setattr(fake_engine, "STEP_SECONDS", 0)
    return Rig(world)


def test_an_abort_during_a_long_prefill_stops_it_at_the_next_chunk(world, rig, sent_notices):
    world.admit(prompts=[[5] * 1000])
    rig.step(2)
    [sequence] = rig.engine.scheduler.running
    assert sequence.computed == 64
    transitions.abort(Request.objects.all(), AbortCause("disconnect"))
    rig.worker.on_notice(sent_notices.engines[-1])
    rig.step()
    assert (len(rig.engine.scheduler), rig.engine.cache_tokens_used, sequence.processor.token_count) == (0, 0, 0)


def test_without_a_notice_the_engine_finds_an_abort_at_its_next_write(world, rig):
    world.admit()
    rig.step(3)
    transitions.abort(Request.objects.all(), AbortCause("disconnect"))
    rig.step(2)
    assert (len(rig.engine.scheduler), Request.objects.get().completion_tokens) == (0, 3)


def test_without_a_notice_or_a_write_the_engine_finds_work_and_aborts_at_its_next_beat(world, rig, monkeypatch):
    monkeypatch.setattr(worker_module, "BEAT_SECONDS", 0)
    rig.step()
    world.admit(prompts=[[5] * 1000])
    rig.step()
    assert len(rig.engine.scheduler) == 1
    transitions.abort(Request.objects.all(), AbortCause("disconnect"))
    rig.step()
    assert len(rig.engine.scheduler) == 0


def test_the_engine_claims_only_what_it_can_start(world, rig):
    for _ in range(4):
        world.admit()
    rig.step(3)
    assert [request.status for request in Request.objects.order_by("pk")] == ["running"] * 2 + ["queued"] * 2


def test_a_failed_flush_is_retried_and_loses_nothing(world, rig, monkeypatch):
    def fail(new, serialized):
        raise OperationalError("disk I/O error")

    world.admit(max_tokens=6)
    rig.step(2)
    [sequence] = rig.engine.scheduler.running
    with monkeypatch.context() as patch:
        patch.setattr(outputs, "write", fail)
        for _ in range(4):
            rig.loop.run_once()
            with pytest.raises(OperationalError):
                rig.worker.run_once()
    assert Request.objects.get().completion_tokens == 2
    rig.step()
    request = Request.objects.get()
    stored = [token for data in Chunk.objects.order_by("first").values_list("data", flat=True) for token in data["ids"]]
    assert (request.status, stored) == ("completed", sequence.tokens[3:])


def test_the_model_pauses_while_nothing_can_be_written(world, rig, monkeypatch):
    monkeypatch.setattr(model_loop, "STEPS_AHEAD", 3)
    monkeypatch.setattr("requests_app.worker.mailbox.STEPS_AHEAD", 3)
    world.admit()
    rig.step()
    [sequence] = rig.engine.scheduler.running
    for _ in range(10):
        rig.loop.run_once()
    assert sequence.processor.token_count == 4
    rig.step()
    assert sequence.processor.token_count == Request.objects.get().completion_tokens == 5


def break_steps(engine, monkeypatch):
    """A step with a prompt that starts with 666 fails, as a step of the local backend does."""

    def step(original=engine.step):
        keys = list(engine.scheduler.requests)
        if not any(sequence.tokens[0] == 666 for key in keys for sequence in engine.scheduler.requests[key]):
            return original()
        for key in keys:
            engine.abort(key)
        return StepResult([], [EngineFailure(key, "suspect", "failed in a step, with a test's error") for key in keys])

    monkeypatch.setattr(engine, "step", step)


@pytest.mark.parametrize("prompts", [[[666]], [[5], [666]]], ids=["its only prompt", "one of its prompts"])
def test_a_request_that_breaks_steps_fails_alone_with_the_cause(world, rig, monkeypatch, prompts):
    break_steps(rig.engine, monkeypatch)
    rig.engine.scheduler.max_sequences = 4
    world.admit(max_tokens=8)
    rig.step(2)
    world.admit(prompts=prompts, max_tokens=8)
    world.admit(max_tokens=8)
    rig.finish()
    first, culprit, last = Request.objects.order_by("pk")
    assert (culprit.status, culprit.attempts) == ("failed", 4)
    assert "a test's error" in culprit.error["message"]
    assert first.status == last.status == "completed"
    assert with_texts(first)[0][1] == with_texts(last)[0][1]
    assert rig.engine.cache_tokens_used == 0


def test_a_backend_that_is_broken_ends_the_loop_and_fails_no_request(world, rig, monkeypatch):
    monkeypatch.setattr(rig.engine, "step", lambda: 1 / 0)
    world.admit()
    with pytest.raises(ZeroDivisionError):
        rig.step()
    rig.worker.leave("crashed")
    assert Request.objects.get().status == "queued"


def test_an_output_is_the_same_wherever_its_engine_is_lost(world, rig):
    def generate(lose_after=(), **more):
        params = SamplingParams(n=2, seed=7, max_tokens=12, **more)
        request = world.admit(params=params)
        for tokens in lose_after:
            while not request.choices.filter(completion_tokens__gte=tokens).exists():
                rig.worker.on_notice({"type": "queued"})
                rig.step()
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
    rig.step()
    rig.shutdown.ask(1e6)
    world.admit()
    rig.worker.on_notice({"type": "queued"})
    rig.step(4)
    rig.worker.run()
    assert [request.status for request in Request.objects.order_by("pk")] == ["completed", "queued"]


def test_a_prompt_admitted_for_a_longer_context_fails_alone(world, rig):
    world.admit(max_tokens=1)
    rig.step()
    world.admit(prompts=[[5], [5] * 3000])
    rig.worker.on_notice({"type": "queued"})
    rig.step(2)
    assert Request.objects.latest("pk").error["code"] == "context_length_exceeded"
    assert len(rig.engine.scheduler) == 0


def test_one_healthy_choice_does_not_clear_a_request(world):
    world.start(n=3)
    transitions.lose(Request.objects.all(), "died")
    job = Job(world.claim()[0], free_sequences=2)
    verdicts = []
    for index, position in ((0, 0), (0, 1), (1, 0)):
        job.add(EngineOutput("key", index, position, [5], ["a"], [None], position + 1))
        verdicts.append(job.take_progress().clears_failures)
    assert verdicts == [False, False, True]


def test_a_request_with_many_choices_does_not_keep_another_user_waiting(world, rig):
    many = world.admit(n=50, max_tokens=2)
    rig.step()
    next_in_line = world.admit(max_tokens=2)
    [newcomer] = transitions.admit([world.prepare(max_tokens=2)], Caller(User.objects.create(username="ben")), None)
    rig.worker.on_notice({"type": "queued"})
    rig.step(4)
    statuses = dict(Request.objects.values_list("pk", "status"))
    assert [statuses[each.pk] for each in (many, next_in_line, newcomer)] == ["running", "queued", "completed"]


def test_an_output_of_several_tokens_is_stored_as_that_many_pieces(world):
    job = Job(world.start(), free_sequences=1)
    job.add(EngineOutput("key", 0, 0, [5, 6], ["a", "b"], [None, None], 2))
    job.add(EngineOutput("key", 0, 2, [7, 8], ["c", "d"], [None, None], 4, "length"))
    transitions.append(world.engine, [job.take_progress()])
    request = Request.objects.get()
    [(choice, text)] = with_texts(request)
    assert (request.status, text) == ("completed", "abcd")
    assert request.completion_tokens == request.pieces == choice.pieces == 4
