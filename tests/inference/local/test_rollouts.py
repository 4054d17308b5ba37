"""What trainers ask of the local engine: exact logprobs, and control over the tokens and their text."""

import re
from dataclasses import replace

import numpy as np
import pytest
import torch
from transformers import AutoTokenizer, MinPLogitsWarper, TopKLogitsWarper, TopPLogitsWarper

from benchmarks.models import SMOL, tiny
from inference.interface.backend import EngineRequest, OpenChoice
from inference.interface.params import SamplingParams
from inference.kernels import draws, scores
from inference.kernels.cpu import scores as cpu_scores
from inference.local.sampling import LEAST_LOGPROB
from inference.models.checkpoint import locate
from inference.scheduler import planner
from requests_app.lifecycle.outputs import OutputDelta
from tests.inference.rigs import engine_of, finish

PROMPT, END, START = [504, 2365, 2643, 335, 260], 2, 1  # the last two are <|im_end|> and <|im_start|>
ROLLOUT = SamplingParams(12, seed=1, top_logprobs=3, return_token_ids=True, return_tokens_as_token_ids=True)


@pytest.fixture(scope="module")
def model():
    return tiny("llama", vocab_size=49152, initializer_range=0.2).eval().requires_grad_(False)


@pytest.fixture(scope="module")
def engine(model):
    wrapper = AutoTokenizer.from_pretrained(locate(SMOL))
    return engine_of(model, tokenizer=wrapper, fused=False, kv_cache_tokens=4096, step_tokens=48)


def run(engine, *all_params, prompt=PROMPT, stored=()):
    choices = [OpenChoice(0, stored, len(stored))]
    found = finish(engine, *(EngineRequest(str(at), [prompt], each, choices) for at, each in enumerate(all_params)))
    return [found[str(at), 0] for at in range(len(all_params))]


def delta(output):
    return OutputDelta.of(zip(output.texts, output.marks, strict=True))


def expected_logprobs(model, params, tokens):
    """A row for each of the output's tokens, from transformers' model and its own truncation."""
    logits = model(torch.tensor([PROMPT + tokens])).logits[0, len(PROMPT) - 1 : -1].double()
    if params.logprobs_mode == "processed":
        for token, bias in params.logit_bias.items():
            logits[:, token] += bias
        for row in range(len(tokens)):
            logits[row, list(set(tokens[:row]))] -= params.presence_penalty
        if params.allowed_token_ids:
            logits[:, ~np.isin(np.arange(logits.shape[1]), params.allowed_token_ids)] = -torch.inf
        if params.temperature:
            logits = TopKLogitsWarper(params.top_k or logits.shape[1])(None, logits / params.temperature)
            logits = MinPLogitsWarper(params.min_p)(None, TopPLogitsWarper(params.top_p)(None, logits))
    return logits.log_softmax(dim=1).clamp(min=LEAST_LOGPROB)


def assert_exact(model, params, output):
    expected = expected_logprobs(model, params, output.tokens)
    for (name, own, top), token, row in zip(delta(output).logprobs, output.tokens, expected, strict=True):
        assert name == f"token_id:{token}" and own == pytest.approx(row[token].item(), abs=2e-4)
        assert [value for _, value in top] == pytest.approx(row.topk(len(top)).values.tolist(), abs=2e-4)
        assert [value for _, value in top] == pytest.approx([row[int(name[9:])].item() for name, _ in top], abs=2e-4)


@pytest.mark.parametrize("overlap", [False, True])
def test_each_row_of_a_batch_has_the_logprobs_of_its_own_mode(model, engine, overlap, monkeypatch):
    monkeypatch.setattr(engine, "overlap", overlap)
    settings = [
        {"temperature": 0.7},
        {"temperature": 0.5, "top_k": 2},
        {"temperature": 0.3, "top_k": 40, "top_p": 0.8},
        {"min_p": 0.3},
        {"temperature": 0, "top_k": 1, "logit_bias": {7: 3.0}},
        {"presence_penalty": 1.5, "allowed_token_ids": [7, 8, 9, 500]},
    ]
    batch = [replace(ROLLOUT, logprobs_mode=mode, **each) for each in settings for mode in ("raw", "processed")]
    *outputs, unscored = run(engine, *batch, SamplingParams(12, seed=1, temperature=0.7))
    for params, output in zip(batch, outputs, strict=True):
        assert_exact(model, params, output)
    assert [each.tokens for each in outputs[::2]] == [each.tokens for each in outputs[1::2]]
    assert unscored.tokens == outputs[0].tokens and set(outputs[-1].tokens) <= {7, 8, 9, 500}


def test_drafted_tokens_and_those_of_a_resumed_choice_have_exact_logprobs(model, engine):
    params = replace(ROLLOUT, max_tokens=40, temperature=0.8, top_p=0.9, logprobs_mode="processed")
    [plain] = run(engine, params)
    [drafted] = run(engine, replace(params, prediction=plain.tokens))
    assert drafted.accepted_drafts > 20 and drafted.tokens == plain.tokens
    assert_exact(model, params, drafted)
    [rest] = run(engine, params, stored=plain.tokens[:17])
    assert [own for _, own, _ in delta(rest).logprobs] == pytest.approx(
        [own for _, own, _ in delta(plain).logprobs[17:]], abs=1e-4
    )


def test_the_cpus_kernel_scores_as_plain_torch_does():
    rng, size = np.random.default_rng(0), 3003
    logits = torch.tensor(rng.normal(size=(60, size)) * rng.choice([0.5, 4], (60, 1))).float()
    choices = [0.3, 1, 2], [1, 7, 300, size, size], [0, 0.5, 0.95, 1, 1], [0, 0, 0, 0.1]
    settings = np.stack([rng.choice(each, 60) for each in choices], axis=1).astype(np.float32)
    logits[0, 700], logits[1, 3], logits[2, 2:] = torch.nan, torch.inf, -torch.inf
    tokens = draws.draw(logits, settings, rng.integers(2**63, size=60))
    found, expected = (torch.cat(each.score(logits, settings, tokens, 5)) for each in (cpu_scores, scores))
    assert found[:2].isnan().all() and found[2:60].isfinite().all()
    torch.testing.assert_close(found[2:60], expected[2:60], atol=2e-5, rtol=0)
    (values, ids), (expected_values, expected_ids) = (each[60:].view(2, 60, 5)[:, 2:] for each in (found, expected))
    torch.testing.assert_close(values, expected_values, atol=2e-5, rtol=1e-6)
    assert torch.equal(ids[values.isfinite()], expected_ids[values.isfinite()])


def test_an_end_token_has_its_logprob_and_openais_clients_are_not_sent_it(model, engine):
    ending = SamplingParams(5, top_logprobs=0, min_tokens=2, logit_bias={END: 100.0})
    plain, rollout = run(engine, ending, replace(ending, return_token_ids=True))
    assert plain.tokens == rollout.tokens == delta(rollout).token_ids and plain.tokens[2:] == [END]
    expected = expected_logprobs(model, ending, plain.tokens)[-1, END].item()
    assert delta(rollout).logprobs[2][1] == pytest.approx(expected, abs=2e-4) == plain.marks[-1]["end_logprob"]
    assert len(delta(plain).logprobs) == 2


def test_a_prompt_is_ranked_over_several_steps_once_for_all_its_choices(model, engine, monkeypatch):
    monkeypatch.setattr(planner, "SCORED_PER_STEP", 7)
    greedy = run(engine, SamplingParams(20, temperature=0, ignore_eos=True))[0].tokens
    prompt, params = PROMPT + greedy, SamplingParams(2, n=2, temperature=0.1, prompt_logprobs=2)
    echoing = replace(params, n=1, echoes=["…"], top_logprobs=4, logprobs_mode="processed")
    requests = (
        EngineRequest("a", [prompt], params, [OpenChoice(0), OpenChoice(1)]),
        EngineRequest("b", [prompt], echoing),
    )
    first, second, echoed = (delta(output) for _, output in sorted(finish(engine, *requests).items()))
    assert not second.prompt_logprobs and not first.logprobs and first.prompt_logprobs[0] == []
    expected = model(torch.tensor([prompt])).logits[0, :-1].log_softmax(dim=1)
    for found in first, echoed:
        for ranking, token, row in zip(found.prompt_logprobs[1:], prompt[1:], expected, strict=True):
            assert [each[0] for each in ranking] == list(dict.fromkeys([token, *row.topk(2).indices.tolist()]))
            for each, _, logprob, rank in ranking:
                assert logprob == pytest.approx(row[each].item(), abs=2e-4)
                assert (row > row[each] + 1e-4).sum() < rank <= (row >= row[each] - 1e-4).sum()
    assert [len(top) for _, _, top in echoed.logprobs] == [0] + [4] * (len(prompt) + 1)
    [lone] = run(engine, replace(params, n=1), prompt=[5])
    assert delta(lone).prompt_logprobs == [[]]


def test_allowed_tokens_hold_beside_min_tokens_and_a_schema(engine):
    only_ends = SamplingParams(5, min_tokens=3, allowed_token_ids=[END])
    with_more = replace(only_ends, allowed_token_ids=[END, 9], logit_bias={END: 50.0, 10: 100.0})
    digits = SamplingParams(5, schema={"enum": [1, 2, 3]}, allowed_token_ids=[END, engine.tokenizer.token_to_id("2")])
    ended, longer, two = run(engine, only_ends, with_more, digits)
    assert (ended.tokens, longer.tokens, delta(two).text) == ([END], [9, 9, 9, END], "2")
    assert engine.add(EngineRequest("stuck", [PROMPT], replace(digits, allowed_token_ids=[9]))) is None
    failures = []
    while len(engine):
        failures += engine.step().failures
    assert [(each.code, "allowed_token_ids" in each.message) for each in failures] == [("invalid_value", True)]


@pytest.mark.parametrize(
    ("fields", "text"),
    [
        ({}, ""),
        ({"include_stop_str_in_output": True}, ""),
        ({"skip_special_tokens": False}, "<|im_start|><|im_start|>"),
        ({"skip_special_tokens": False, "include_stop_str_in_output": True}, "<|im_start|><|im_start|><|im_end|>"),
        ({"skip_special_tokens": False, "stop": ["start|><|im"]}, "<|im_"),
        (
            {"skip_special_tokens": False, "stop": ["start|><|im"], "include_stop_str_in_output": True},
            "<|im_start|><|im",
        ),
    ],
)
def test_special_tokens_and_stops_are_written_only_on_request(engine, fields, text):
    params = SamplingParams(5, min_tokens=2, allowed_token_ids=[START, END], logit_bias={END: 100.0}, **fields)
    [whole], [rest] = run(engine, params), run(engine, params, stored=[START])
    assert delta(whole).text == text == whole.texts[0] + delta(rest).text


@pytest.mark.parametrize(
    ("constraint", "pattern"),
    [
        (("regex", r"^\d{2}/[a-c]{3}é$"), r"\d{2}/[a-c]{3}é"),
        (("choice", ["yes", "yes, but", 'say "no"\n', "東京"]), 'yes|yes, but|say "no"\n|東京'),
        (("grammar", 'root ::= "(" digit "+" digit ")"\ndigit ::= [0-9]'), r"\(\d\+\d\)"),
        (("grammar", 'start: "a" B "c"\nB: /b{1,3}/'), "ab{1,3}c"),
    ],
)
def test_a_constraint_holds_the_output_to_its_end_token_also_when_resumed(engine, constraint, pattern):
    outputs = run(engine, *(SamplingParams(30, seed=seed, ignore_eos=True, constraint=constraint) for seed in range(4)))
    for output in outputs:
        assert re.fullmatch(pattern, delta(output).text) and (output.tokens[-1], output.finish_reason) == (END, "stop")
    [rest] = run(
        engine, SamplingParams(30, constraint=constraint), stored=outputs[0].tokens[:2][: len(outputs[0].tokens) - 1]
    )
    assert outputs[0].tokens[-len(rest.tokens) :] == rest.tokens
