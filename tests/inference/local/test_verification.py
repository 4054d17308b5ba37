"""Speculation changes the number of steps, and nothing else."""

from dataclasses import replace

import pytest

from inference.interface.backend import EngineRequest, OpenChoice
from inference.interface.options import EngineOptions
from inference.interface.params import SamplingParams
from inference.local.loading import load_engine
from inference.scheduler.blocks import BlockPool
from inference.scheduler.cache import KVCache
from inference.scheduler.scheduler import Scheduler
from tests.inference.rigs import finish, spoil

PROMPT = list(range(500, 521))
FEW = dict.fromkeys(range(500, 504), 30.0)
WORDS = {"type": "array", "items": {"enum": ["north", "south", "east", "west"]}, "minItems": 12}
SETTINGS = {
    "greedy": {"temperature": 0},
    "seeded": {"seed": 3, "top_p": 0.9},
    "penalties": {"seed": 4, "logit_bias": FEW, "repetition_penalty": 1.1, "frequency_penalty": 0.3},
    "min_tokens": {"temperature": 0, "min_tokens": 33, "stop_token_ids": [700], "logit_bias": {700: 100.0}},
    "logprobs": {"seed": 5, "top_logprobs": 2},
    "schema": {"seed": 6, "schema": WORDS},
}


@pytest.fixture(scope="module", params=[False, True], ids=["fused", "planning ahead"])
def loaded(tiny_model, request):
    engine, _ = load_engine(EngineOptions(tiny_model, dtype="float32", kv_cache_tokens=1024, fused=not request.param))
    engine.overlap = engine.overlap or request.param
    return engine


@pytest.fixture
def engine(loaded, monkeypatch):
    monkeypatch.setattr("inference.text.matchers._Queue.wait_briefly", lambda queue, cursor: queue.wait(cursor, None))
    loaded.scheduler = Scheduler(KVCache(BlockPool(64)), max_sequences=64, step_tokens=256)
    spoil(loaded.model)
    return loaded


def request_of(key="a", prompt=PROMPT, **settings):
    return EngineRequest(key, [prompt], SamplingParams(**{"max_tokens": 60, "ignore_eos": True} | settings))


def undrafted(engine, request):
    engine.speculates = False
    [output] = finish(engine, request).values()
    engine.speculates = True
    engine.scheduler.cache.reset_prefix_cache()
    assert output.accepted_drafts == output.rejected_drafts == 0
    return output


def predicting(request, tokens):
    return replace(request, params=replace(request.params, prediction=tokens))


def assert_same(found, expected):
    def logprobs(output):
        return [entry[1] for marks in output.marks if marks for entry in marks.get("logprobs", ())]

    assert (found.tokens, found.texts, found.token_count) == (expected.tokens, expected.texts, expected.token_count)
    assert (found.finish_reason, found.stop_string) == (expected.finish_reason, expected.stop_string)
    assert logprobs(found) == pytest.approx(logprobs(expected), abs=1e-3)


@pytest.mark.parametrize("name", SETTINGS)
def test_a_prediction_with_a_mistake_gives_the_same_output(engine, name):
    request = request_of(**SETTINGS[name])
    expected = undrafted(engine, request)
    wrong = [*expected.tokens[:20], 9, 9, *expected.tokens[21:]]
    [found] = finish(engine, predicting(request, wrong)).values()
    assert_same(found, expected)
    assert found.accepted_drafts >= 12 and found.rejected_drafts > 0 and engine.cache_tokens_used == 0


def test_each_accepted_draft_saves_a_step(engine, monkeypatch):
    def run(plan, drawn, original=engine.model.run):
        steps.append(plan)
        return original(plan, drawn)

    steps, request = [], request_of(seed=1)
    expected = undrafted(engine, request)
    monkeypatch.setattr(engine.model, "run", run)
    [found] = finish(engine, predicting(request, expected.tokens)).values()
    assert (len(steps), found.rejected_drafts) == (60 - found.accepted_drafts, 0) and len(steps) < 15


def test_nothing_follows_a_stop_string_inside_a_draft(engine):
    whole = undrafted(engine, request_of(seed=1))
    request = request_of(seed=1, stop=["".join(whole.texts[29:31])])
    [found] = finish(engine, predicting(request, whole.tokens)).values()
    assert_same(found, undrafted(engine, request))
    assert found.token_count == 31 and found.accepted_drafts and found.rejected_drafts


def test_the_prefix_cache_gets_the_accepted_tokens_and_not_the_rejected_ones(engine):
    request = request_of(seed=1, max_tokens=62)
    first = undrafted(engine, request)
    wrong = [*first.tokens[:22], *[9] * 30]
    later = [request_of("b", PROMPT + tokens, seed=2, max_tokens=5) for tokens in (first.tokens, wrong)]
    expected = [undrafted(engine, each).tokens for each in later]
    finish(engine, predicting(request, wrong))
    found = [finish(engine, each)["b", 0] for each in later]
    assert [(each.tokens, each.cached_tokens) for each in found] == list(zip(expected, (80, 32), strict=True))


def test_drafting_goes_on_after_preemption_and_after_a_crash(engine):
    requests = [request_of(str(seed), [seed] * 9, seed=seed) for seed in (1, 2)]
    expected = [undrafted(engine, each).tokens for each in requests]
    requests = [predicting(*pair) for pair in zip(requests, expected, strict=True)]
    engine.scheduler = Scheduler(KVCache(BlockPool(6)), max_sequences=8, step_tokens=256)
    found = finish(engine, *requests)
    assert [found[key, 0].tokens for key in "12"] == expected and engine.scheduler.preemptions
    [resumed] = finish(engine, replace(requests[0], choices=[OpenChoice(0, expected[0][:25], 25)])).values()
    assert resumed.tokens == expected[0][25:] and resumed.accepted_drafts > 20


def test_another_requests_text_is_never_drafted(engine):
    request = request_of(seed=1)
    tokens = undrafted(engine, request).tokens
    found = finish(engine, request, request_of("other", PROMPT + tokens, prediction=tokens))["a", 0]
    assert (found.tokens, found.accepted_drafts, found.rejected_drafts) == (tokens, 0, 0)


def test_a_full_batch_has_no_drafts(engine):
    requests = [request_of(str(n), [5], max_tokens=12, logit_bias={7: 100.0}, prediction=[7] * 12) for n in range(40)]
    assert all(output.accepted_drafts == 0 for output in finish(engine, *requests).values())
    assert finish(engine, requests[0])["0", 0].accepted_drafts > 0


def test_a_failure_while_verifying_loses_no_token(engine, monkeypatch):
    def sample(logits, plan, *drawn, original=engine._sampler.sample):
        step = original(logits, plan, *drawn)
        if not drawn and plan.spans[0].start % 3 == 0:
            failures.append(plan)
            raise ZeroDivisionError
        return step

    failures, request = [], request_of(seed=1, top_logprobs=1)
    expected = undrafted(engine, request)
    monkeypatch.setattr(engine._sampler, "sample", sample)
    assert_same(finish(engine, predicting(request, expected.tokens))["a", 0], expected)
    assert failures
