"""What the engine does for a GPU's sake, forced here: planning a step ahead, and running out of memory."""

import pytest
import torch

from inference.interface.errors import StepError
from inference.interface.options import EngineOptions
from inference.interface.params import SamplingParams
from inference.local.loading import load_engine
from inference.scheduler.budget import StepBudget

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
    engine.scheduler.pool.forget_prefixes()
    for key, (prompt, params) in enumerate(REQUESTS):
        engine.add(key, prompt, params)
    outputs = []
    while len(engine.scheduler):
        outputs += engine.step()
    assert (engine.step(), engine.cache_tokens_used) == ([], 0)
    return sorted((output.key, output.position, output.token, output.finish_reason) for output in outputs)


def test_planning_ahead_changes_no_token_and_adds_none_after_a_stop(engine):
    expected = serve(engine, overlap=False)
    assert expected[-1][3] == "stop"
    assert serve(engine, overlap=True) == expected


def test_a_step_starts_before_the_one_before_has_landed_and_a_dropped_sequence_takes_nothing(engine):
    engine.overlap = True
    sequence = engine.add("a", [5], SamplingParams(ignore_eos=True))
    assert [len(engine.step()) for _ in range(3)] == [0, 1, 1]
    assert (sequence.generated, sequence.computed) == (2, 3)
    engine.drop(sequence)
    assert (engine.step(), sequence.generated) == ([], 2)


@pytest.mark.parametrize("overlap", [False, True])
@pytest.mark.parametrize("most", [2, 20])
def test_running_out_of_memory_preempts_and_changes_no_token(engine, monkeypatch, overlap, most):
    def run(plan, drawn, honest=engine.model.run):
        if sum(span.tokens for span in plan) > most:
            raise torch.OutOfMemoryError
        return honest(plan, drawn)

    expected, before = serve(engine, overlap), engine.scheduler.preemptions
    monkeypatch.setattr(engine.model, "run", run)
    monkeypatch.setattr(engine, "_pace", StepBudget(timed=False))
    assert serve(engine, overlap) == expected
    assert engine.scheduler.preemptions > before


def test_when_not_even_one_token_fits_the_step_fails(engine, monkeypatch):
    def run(plan, drawn):
        raise torch.OutOfMemoryError

    monkeypatch.setattr(engine.model, "run", run)
    monkeypatch.setattr(engine, "_pace", StepBudget(timed=False))
    with pytest.raises(StepError, match="OutOfMemoryError"):
        serve(engine, overlap=False)
    for sequence in list(engine.scheduler.waiting):
        engine.drop(sequence)
