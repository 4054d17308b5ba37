"""The mailbox and the model loop on the fake backend, with no worker and no threads."""

import pytest

from benchmarks import fake
from benchmarks.fake import engine as fake_engine
from inference.interface.backend import EngineRequest
from inference.interface.options import EngineOptions
from inference.interface.params import SamplingParams
from requests_app.reporting.counts import SUM
from requests_app.worker import model_loop
from requests_app.worker.mailbox import EngineMailbox
from requests_app.worker.messages import STEPS_AHEAD, EngineStats, Report


@pytest.fixture
def rig(monkeypatch):
    monkeypatch.setattr(fake_engine, "STEP_SECONDS", 0)
    monkeypatch.setattr(model_loop, "HOLD_SECONDS", 1e12)
    engine, mailbox = fake_engine.load_fake(fake.tokenizer_folder(), EngineOptions()).engine, EngineMailbox()
    return engine, mailbox, model_loop.ModelLoop(engine, mailbox)


def submit(mailbox, key, **params):
    mailbox.submit([(EngineRequest(key, [[5]], SamplingParams(ignore_eos=True, **params)), 1)])


def test_the_loop_pauses_with_nothing_held_back_until_its_output_is_taken(rig):
    engine, mailbox, loop = rig
    submit(mailbox, "a", top_logprobs=1)
    for taken in 1, 2:
        for _ in range(2 * STEPS_AHEAD):
            loop.run_once()
        assert engine.scheduler.running[0].generated == taken * STEPS_AHEAD and mailbox.has_urgent
        [output] = mailbox.take_results(everything=False).outputs
        assert [len(marks["logprobs"]) for marks in output.marks] == [1] * STEPS_AHEAD
    assert sum(count for part, count in mailbox.take_gaps().items() if part != SUM) == 2 * STEPS_AHEAD - 1


def test_a_report_that_crosses_a_request_does_not_free_its_place(rig):
    engine, mailbox, loop = rig
    free = mailbox.capacity.sequences
    submit(mailbox, "a")
    mailbox.report(Report(([], []), engine.capacity(), EngineStats(), adds=0, steps=0))
    assert mailbox.capacity.sequences == free - 1
    loop.run_once()
    assert mailbox.capacity.sequences == free - 1


def test_the_loop_hears_only_of_a_dropped_request_that_it_still_has(rig):
    _, mailbox, loop = rig
    submit(mailbox, "ended", max_tokens=1)
    submit(mailbox, "endless")
    loop.run_once()
    mailbox.drop(["ended", "endless"])
    assert (mailbox.take_commands(0).drops, mailbox.has_output) == (["endless"], False)
