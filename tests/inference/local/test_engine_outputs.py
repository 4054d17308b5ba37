"""Schemas, end tokens and logprobs in the local engine."""

import json
from dataclasses import replace

import jsonschema
import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from benchmarks.models import SMOL, smol_tokenizer, tiny
from inference.interface.backend import EngineRequest, OpenChoice
from inference.interface.params import SamplingParams
from inference.models.checkpoint import locate
from inference.scheduler import plan
from inference.text.processor import ProcessorFactory
from requests_app.lifecycle.outputs import OutputDelta
from tests.inference.rigs import engine_of, finish

SCHEMA = {
    "type": "object",
    "properties": {"word": {"type": "string", "maxLength": 20}, "ok": {"type": "boolean"}},
    "required": ["word", "ok"],
    "additionalProperties": False,
}
OPTIONS = {"kv_cache_tokens": 4096, "step_tokens": 48}


@pytest.fixture(scope="module")
def thinker():
    """A tiny random model whose think tags are special tokens."""
    wrapper = AutoTokenizer.from_pretrained(locate(SMOL))
    wrapper.add_tokens(["<think>", "</think>"], special_tokens=True)
    return engine_of(tiny("llama", vocab_size=len(wrapper) + 5).eval(), tokenizer=wrapper, fused=False, **OPTIONS)


def run(engine, *requests):
    """The whole output of each request, given as its prompt, its params and perhaps the tokens to go on from."""
    for number, (prompt, params, *stored) in enumerate(requests):
        choice = OpenChoice(0, stored, len(stored))
        assert engine.add(EngineRequest(str(number), [prompt], params, [choice])) is None
    outputs = finish(engine)
    return [outputs[str(number), 0] for number in range(len(requests))]


def delta(output):
    return OutputDelta.of(zip(output.texts, output.marks, strict=True))


@pytest.mark.parametrize("overlap", [False, True])
def test_each_sequence_of_a_batch_keeps_to_its_own_schema_and_can_go_on_from_any_token(thinker, overlap, monkeypatch):
    monkeypatch.setattr(thinker, "overlap", overlap)
    free, constrained = SamplingParams(max_tokens=12), SamplingParams(schema=SCHEMA, ignore_eos=True, seed=3)
    [alone] = run(thinker, ([5, 6], free))
    beside, whole, listed = run(
        thinker, ([5, 6], free), ([5, 6], constrained), ([5], SamplingParams(schema={"enum": [[1, 2]]}))
    )
    jsonschema.validate(json.loads(delta(whole).text), SCHEMA)
    assert (delta(beside).text, delta(listed).text, whole.finish_reason) == (delta(alone).text, "[1, 2]", "stop")
    rests = run(thinker, *(([5, 6], constrained, *whole.tokens[:cut]) for cut in range(len(whole.tokens))))
    assert {"".join(whole.texts[:cut] + rest.texts) for cut, rest in enumerate(rests)} == {delta(whole).text}


def test_a_seeded_choice_with_penalties_goes_on_the_same_from_any_token(thinker):
    tied = dict.fromkeys(range(500, 504), 30.0)  # among so few tokens, the penalties decide
    params = SamplingParams(12, seed=7, repetition_penalty=1.5, frequency_penalty=5, logit_bias=tied)
    [whole] = run(thinker, ([5], params))
    rests = run(thinker, *(([5], params, *whole.tokens[:cut]) for cut in range(12)))
    assert [rest.tokens for rest in rests] == [whole.tokens[cut:] for cut in range(12)]


def test_a_schema_starts_once_the_thinking_is_over(thinker):
    opener, closer = map(thinker.tokenizer.token_to_id, ("<think>", "</think>"))
    params = SamplingParams(schema=SCHEMA, is_reply=True, thinking="possible", logit_bias={opener: 50, closer: 100})
    [at_once] = run(thinker, ([5], params))
    [after] = run(thinker, ([5], params, opener, *thinker.tokenizer.encode("Let me see").ids))
    assert at_once.tokens[:2] == [opener, closer] and after.tokens[0] == closer
    for outputs in at_once, after:
        jsonschema.validate(json.loads(delta(outputs).text), SCHEMA)


def test_special_tokens_that_a_response_template_names_reach_its_parser(thinker):
    fields = {"thinking": {"open": "<think>", "close": "</think>"}, "content": {}}
    card = replace(thinker.card, response_template={"start_anchor": "<|im_start|>assistant\n", "fields": fields})
    encode = thinker.tokenizer.encode
    prompt, params = encode("<|im_start|>assistant\n<think>").ids, SamplingParams(is_reply=True)
    [processor] = ProcessorFactory(thinker.tokenizer, card).create(EngineRequest("a", [prompt], params))
    outputs = map(processor.append, encode("Hm.</think>Yes<repo_name>.<|im_end|>").ids)
    reply = OutputDelta.of((*output.texts, *output.marks) for output in outputs)
    assert (reply.reasoning, reply.text, processor.finish_reason) == ("Hm.", "Yes.", "stop")


def test_a_schema_with_no_way_on_is_the_callers_fault(thinker):
    thinker.add(EngineRequest("a", [[5]], SamplingParams(schema={"$ref": "#"})))
    while not any(result := thinker.step()):
        pass
    outputs, [failure] = result
    assert (outputs, failure.code, thinker.cache_tokens_used) == ([], "invalid_value", 0)


def test_stop_token_ids_end_an_output_but_not_before_min_tokens(thinker):
    params = SamplingParams(stop_token_ids=[500], logit_bias={500: 100}, ignore_eos=True)
    at_once, later = run(thinker, ([5], params), ([5], replace(params, min_tokens=4)))
    assert [(each.token_count, each.texts[-1], each.finish_reason) for each in (at_once, later)] == [
        (1, "", "stop"),
        (5, "", "stop"),
    ]


@pytest.mark.parametrize("fused", [True, False])
@pytest.mark.parametrize("model", ["tiny", pytest.param(SMOL, marks=pytest.mark.slow)])
def test_logprobs_equal_those_of_transformers_in_float32(fused, model, tiny_model, monkeypatch):
    folder = tiny_model if model == "tiny" else locate(model)
    source = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32).requires_grad_(False)
    monkeypatch.setattr(plan, "SCORED_PER_STEP", 20)
    engine = engine_of(source, tokenizer=smol_tokenizer(), fused=fused, **OPTIONS)
    prompt = engine.tokenizer.encode("The flamingo 🦩 stood on one leg, as flamingos do. " * 3).ids
    params = SamplingParams(max_tokens=4, top_logprobs=3, echoes=[""], temperature=1.5, frequency_penalty=2, seed=1)
    run(engine, (prompt, SamplingParams(max_tokens=1)))  # now its prefix is in the cache
    outputs, only_prompt = run(engine, (prompt, params), (prompt, replace(params, max_tokens=0)))

    tokens = prompt + outputs.tokens
    expected = source(torch.tensor([tokens])).logits[0, :-1].log_softmax(1)
    first, *scores = delta(outputs).logprobs
    assert (first[1], len(delta(only_prompt).logprobs), only_prompt.token_count) == (None, len(prompt), 0)
    assert [score[1] for score in scores] == pytest.approx(
        expected[range(len(expected)), tokens[1:]].tolist(), abs=2e-4
    )
    tops = [logprob for score in scores for _, logprob in score[2]]
    assert tops == pytest.approx(expected.topk(3).values.flatten().tolist(), abs=2e-4)
