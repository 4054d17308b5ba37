"""Steps that fail, and two things that happen only on a GPU unless forced: planning ahead and running out of memory."""

import pytest
import torch

from inference.interface.backend import EngineRequest
from inference.interface.options import EngineOptions
from inference.interface.params import SamplingParams
from inference.local.engine import StepError
from inference.local.loading import load_engine
from inference.scheduler.budget import StepSizer
from tests.inference.rigs import finish

REQUESTS = [
    ([5] * 14, SamplingParams(40, seed=1)),
    ([5] * 70, SamplingParams(3, temperature=0)),
    ([6], SamplingParams(1, seed=2)),
    ([7] * 16, SamplingParams(10, temperature=0, repetition_penalty=2, frequency_penalty=1)),
    ([8, 9], SamplingParams(30, seed=3, stop=["a", "e"])),
]


@pytest.fixture(scope="module")
def engine(tiny_model):
    return load_engine(EngineOptions(tiny_model, kv_cache_tokens=1024, fused=False))[0]


def serve(engine, overlap):
    engine.overlap = overlap
    engine.scheduler.cache.reset_prefix_cache()
    outputs = finish(engine, *(EngineRequest(str(n), [prompt], params) for n, (prompt, params) in enumerate(REQUESTS)))
    assert (engine.step(), engine.cache_tokens_used) == (([], []), 0)
    return sorted((output.key, output.tokens, output.finish_reason) for output in outputs.values())


def test_planning_ahead_changes_no_token_and_adds_none_after_a_stop(engine):
    expected = serve(engine, overlap=False)
    assert expected[-1][2] == "stop"
    assert serve(engine, overlap=True) == expected


def test_a_step_starts_before_the_one_before_has_ended_and_an_aborted_sequence_gets_nothing(engine):
    engine.overlap = True
    engine.add(EngineRequest("a", [[5]], SamplingParams(ignore_eos=True)))
    assert [len(engine.step().outputs) for _ in range(3)] == [0, 1, 1]
    [sequence] = engine.scheduler.running
    assert (sequence.processor.token_count, sequence.computed) == (2, 3)
    engine.abort("a")
    assert (engine.step().outputs, sequence.processor.token_count) == ([], 2)


@pytest.mark.parametrize("overlap", [False, True])
@pytest.mark.parametrize("most", [2, 20])
def test_running_out_of_memory_preempts_and_changes_no_token(engine, monkeypatch, overlap, most):
    def run(plan, drawn, original=engine.model.run):
        if sum(span.tokens for span in plan) > most:
            raise torch.OutOfMemoryError
        return original(plan, drawn)

    expected, before = serve(engine, overlap), engine.scheduler.preemptions
    monkeypatch.setattr(engine.model, "run", run)
    monkeypatch.setattr(engine, "_sizer", StepSizer(on_cpu=False))
    assert serve(engine, overlap) == expected
    assert engine.scheduler.preemptions > before


def test_when_not_even_one_token_fits_the_engine_is_broken(engine, monkeypatch):
    def run(plan, drawn):
        raise torch.OutOfMemoryError

    monkeypatch.setattr(engine.model, "run", run)
    monkeypatch.setattr(engine, "_sizer", StepSizer(on_cpu=False))
    with pytest.raises(StepError, match="OutOfMemoryError"):
        serve(engine, overlap=False)
    for key in list(engine.scheduler.requests):
        engine.abort(key)


class Panic(BaseException):
    """As a Rust library raises it."""


@pytest.mark.parametrize("overlap", [False, True])
@pytest.mark.parametrize("error", [ZeroDivisionError, Panic])
def test_a_request_that_breaks_a_step_fails_alone_and_the_others_lose_no_token(engine, monkeypatch, overlap, error):
    def sample(logits, plan, drawn, original=engine._sampler.sample):
        step = original(logits, plan, drawn)
        if any(span.sequence.key == "bad" and span.end > 32 for span in plan):
            raise error
        return step

    def run(*more):
        for number, (prompt, params) in enumerate([*REQUESTS, ([9] * 20, SamplingParams(5, top_logprobs=1))]):
            engine.add(EngineRequest(str(number), [prompt], params))
        for request in more:
            engine.add(request)
        results = []
        while len(engine):
            results.append(engine.step())
        outputs = [output for result in results for output in result.outputs if output.key != "bad"]
        pieces = [(o.key, o.position, o.tokens, len((o.marks[0] or {}).get("logprobs", ()))) for o in outputs]
        return sorted(pieces), [failure for result in results for failure in result.failures]

    engine.overlap = overlap
    expected, _ = run()
    monkeypatch.setattr(engine._sampler, "sample", sample)
    pieces, [failure] = run(EngineRequest("bad", [[5] * 30], SamplingParams(ignore_eos=True)))
    assert (pieces, engine.cache_tokens_used) == (expected, 0)
    assert (failure.key, failure.kind, failure.code) == ("bad", "final", "engine_error")
    assert error.__name__ in failure.message


@pytest.mark.parametrize("overlap", [False, True])
def test_a_failure_that_does_not_repeat_makes_suspects_of_the_requests_in_its_step_only(engine, monkeypatch, overlap):
    def run(plan, drawn):
        monkeypatch.setattr(engine.model, "run", original)
        raise ZeroDivisionError

    engine.overlap, original = overlap, engine.model.run
    monkeypatch.setattr(engine.scheduler, "max_sequences", 2)
    for key in "first", "second", "waiting":
        engine.add(EngineRequest(key, [[5] * 30], SamplingParams(max_tokens=9, ignore_eos=True)))
    engine.step()
    monkeypatch.setattr(engine.model, "run", run)
    failures = engine.step().failures
    assert [(failure.key, failure.kind) for failure in failures] == [("first", "suspect"), ("second", "suspect")]
    assert "ZeroDivisionError" in failures[0].message
    [output] = finish(engine).values()
    assert (output.key, output.token_count, output.cached_tokens) == ("waiting", 9, 0)
