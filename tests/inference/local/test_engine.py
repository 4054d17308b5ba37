"""Steps that fail, and two things that happen only on a GPU unless forced: planning ahead and running out of memory."""

import pytest
import torch

from inference.interface.backend import EngineRequest
from inference.interface.options import EngineOptions
from inference.interface.params import SamplingParams
from inference.local.engine import StepError
from inference.local.loading import load_engine
from inference.scheduler.scheduler import StepBudget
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
    engine.scheduler.pool.reset_prefix_cache()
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
    monkeypatch.setattr(engine, "_budget", StepBudget(timed=False))
    assert serve(engine, overlap) == expected
    assert engine.scheduler.preemptions > before


def test_when_not_even_one_token_fits_the_engine_is_broken(engine, monkeypatch):
    def run(plan, drawn):
        raise torch.OutOfMemoryError

    monkeypatch.setattr(engine.model, "run", run)
    monkeypatch.setattr(engine, "_budget", StepBudget(timed=False))
    with pytest.raises(StepError, match="OutOfMemoryError"):
        serve(engine, overlap=False)
    engine.abort("warm-up")


@pytest.mark.parametrize("overlap", [False, True])
def test_a_failed_step_makes_every_request_a_suspect_and_leaves_the_engine_usable(engine, monkeypatch, overlap):
    def run(plan, drawn, original=engine.model.run):
        return 1 / 0 if any(span.sequence.key == "bad" for span in plan) else original(plan, drawn)

    engine.overlap = overlap
    monkeypatch.setattr(engine.model, "run", run)
    engine.add(EngineRequest("good", [[6]], SamplingParams(ignore_eos=True)))
    engine.step()
    engine.add(EngineRequest("bad", [[5] * 30], SamplingParams()))
    failures = engine.step().failures
    assert [(failure.key, failure.kind) for failure in failures] == [("good", "suspect"), ("bad", "suspect")]
    assert "ZeroDivisionError" in failures[0].message
    assert (len(engine), engine.cache_tokens_used) == (0, 0)
    [again] = finish(engine, EngineRequest("again", [[5] * 30], SamplingParams(max_tokens=1))).values()
    assert again.cached_tokens == 0
