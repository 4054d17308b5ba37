"""An engine that holds its output back for a flush, as it does under a model loop."""

import sys
from dataclasses import replace

import pytest

from benchmarks.models import smol_tokenizer, tiny
from inference.interface.backend import EngineRequest, OpenChoice
from inference.interface.params import SamplingParams
from inference.scheduler.blocks import BlockPool
from inference.scheduler.budget import StepSizer
from inference.scheduler.cache import KVCache
from inference.scheduler.scheduler import Scheduler
from inference.scheduler.table import MOST_RECENT
from inference.text.logprobs import write_logprobs
from tests.inference.rigs import engine_of, finish

FEW = dict.fromkeys(range(500, 504), 30.0)
ORDINARY = SamplingParams(40, temperature=0.7, top_k=20, repetition_penalty=1.05, top_logprobs=2, ignore_eos=True)


@pytest.fixture(scope="module")
def built():
    source = tiny("llama", vocab_size=len(smol_tokenizer())).eval()
    return engine_of(source, tokenizer=smol_tokenizer(), kv_cache_tokens=4096, fused=False)


def renew(engine, holds, overlap=True, blocks=256):
    engine.scheduler = Scheduler(KVCache(BlockPool(blocks)), max_sequences=64, step_tokens=256)
    engine._sizer = StepSizer(on_cpu=False)  # Chunks that follow the clock would change the last bits of logprobs.
    engine.overlap, engine._holds_output = overlap, False
    return engine.hold_output() if holds else None


def finish_holding(engine, spellings, requests, steps_per_flush):
    for request in requests:
        engine.add(request)
    merged, written, steps = {}, {}, 0
    while len(engine):
        result, steps = engine.step(), steps + 1
        if steps % steps_per_flush == 0:
            result.extend(engine.flush()[0])
        assert not result.failures
        written |= spellings.new_in(result.outputs)
        for output in result.outputs:
            write_logprobs(output, written.__getitem__)
            if (earlier := merged.setdefault((output.key, output.index), output)) is not output:
                assert output.position == earlier.position + len(earlier.tokens)
                earlier.extend(output)
    return merged


@pytest.mark.parametrize(("overlap", "steps_per_flush"), [(False, 7), (True, 7), (True, 999)])
def test_holding_changes_no_output_across_stops_preemption_and_drafts(built, overlap, steps_per_flush):
    renew(built, holds=False)
    [whole] = finish(built, EngineRequest("a", [[5]], ORDINARY)).values()
    settings = [
        {},
        {"stop": ["".join(whole.texts[20:22])]},
        {"stop_token_ids": [whole.tokens[12]], "top_logprobs": 0},
        {"max_tokens": MOST_RECENT + 12, "logit_bias": FEW, "top_logprobs": None, "thinking": "open"},
        {"echoes": ["echo"], "max_tokens": 9, "top_logprobs": 5},
        {"echoes": ["echo"], "max_tokens": 0},
    ]
    requests = [EngineRequest(str(at), [[5]], replace(ORDINARY, **each)) for at, each in enumerate(settings)]
    requests.append(EngineRequest("resumed", [[5]], ORDINARY, [OpenChoice(0, whole.tokens[:9], 9)]))
    renew(built, holds=False, overlap=overlap, blocks=7)
    expected = finish(built, *requests)
    found = finish_holding(built, renew(built, True, overlap, blocks=7), requests, steps_per_flush)
    assert found == expected and built.scheduler.preemptions and found["3", 0].accepted_drafts
    assert [found[key, 0].token_count for key in "12"] == [22, 13]
    assert found["resumed", 0].tokens == whole.tokens[9:]


def test_only_the_first_and_the_last_output_leave_without_a_flush(built):
    renew(built, holds=True)
    built.add(EngineRequest("a", [[5]], replace(ORDINARY, max_tokens=6)))
    assert [[len(each.tokens) for each in built.step().outputs] for _ in range(7)] == [[], [1], [], [], [], [], [5]]
    result, gaps = built.flush()
    assert (result, sum(count for _, count in gaps)) == (([], []), 5)


def test_a_resumed_choice_holds_nothing_back_until_it_is_past_where_it_may_have_crashed(built):
    renew(built, holds=True, overlap=False)
    built.add(EngineRequest("a", [[5]], replace(ORDINARY, max_tokens=99), [OpenChoice(0, [7], 1)]))
    assert [len(built.step().outputs) for _ in range(MOST_RECENT + 2)] == [1] * MOST_RECENT + [0, 0]
    built.abort("a")


def test_tokens_that_were_held_are_stored_if_their_request_fails(built, monkeypatch):
    renew(built, holds=True, overlap=False)
    built.add(EngineRequest("a", [[5]], ORDINARY))
    assert sum(len(built.step().outputs) for _ in range(5)) == 1
    monkeypatch.setattr(built.model, "run", lambda *given, run=built.model.run: run(*given) * float("nan"))
    [output], [failure] = built.step()
    assert (output.position, output.token_count, failure.kind, len(built)) == (1, 5, "final", 0)


def test_a_steady_step_calls_no_more_functions_for_more_sequences(built, monkeypatch):
    def count_calls(sequences):
        renew(built, holds=True)
        for number in range(sequences):
            built.add(EngineRequest(str(number), [[5]], replace(ORDINARY, seed=number), owner=number))
        for _ in range(4):
            built.step()
        files, before = [], [each.generated for each in built.scheduler.running]
        sys.setprofile(lambda frame, event, _: event == "call" and files.append(frame.f_code.co_filename))
        try:
            built.step()
        finally:
            sys.setprofile(None)
        assert [each.generated - count for each, count in zip(built.scheduler.running, before, strict=True)] == [
            1
        ] * sequences
        return sum("/inference/" in name and "/kernels/" not in name for name in files)

    monkeypatch.setattr(built, "speculates", False)
    assert 0 < count_calls(2) == count_calls(12)
