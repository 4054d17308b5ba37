"""The sampler inside the engine, with and without planning ahead."""

import pytest
import torch

from benchmarks.models import smol_tokenizer, tiny
from inference.interface.backend import EngineRequest, OpenChoice
from inference.interface.params import SamplingParams
from inference.local import adjustments
from tests.inference.rigs import engine_of, finish

OVERFLOWS = 666  # the token whose embedding is infinite
TIED = dict.fromkeys(range(500, 504), 30.0)  # among so few tokens, the penalties decide


@pytest.fixture(scope="module")
def built():
    model = tiny("llama", vocab_size=len(smol_tokenizer()), tie_word_embeddings=False).eval()
    engine = engine_of(model, tokenizer=smol_tokenizer(), kv_cache_tokens=1024, fused=False)
    overflow = torch.where(torch.arange(len(smol_tokenizer())) == OVERFLOWS, torch.inf, 0.0)[:, None]
    embeddings = engine.model.model.body.embed_tokens  # loading refuses weights that are infinite
    embeddings.register_forward_hook(lambda module, arguments, rows: rows + overflow[arguments[0]])
    return engine


@pytest.fixture(params=[False, True], ids=["step by step", "planning ahead"])
def engine(built, request):
    built.overlap = request.param
    return built


def test_penalties_give_the_same_tokens_when_planned_ahead(built):
    params = SamplingParams(
        16, seed=7, repetition_penalty=1.1, frequency_penalty=2, presence_penalty=1, logit_bias=TIED
    )
    built.overlap = False
    [expected] = finish(built, EngineRequest("a", [[500, 5]], params)).values()
    built.overlap = True
    built.add(EngineRequest("b", [[500, 5]], params))
    assert built.step().outputs == []  # its first token is still pending
    assert finish(built)["b", 0].tokens == expected.tokens


def test_a_request_builds_its_biases_once_and_leaves_nothing_behind(engine, monkeypatch):
    def upload(*arguments, original=adjustments._upload_biases):
        uploads.append(arguments[0].key)
        return original(*arguments)

    uploads, state = [], engine._sampler._adjustments
    monkeypatch.setattr(adjustments, "_upload_biases", upload)
    params = SamplingParams(4, n=6, logit_bias=dict.fromkeys(range(1000, 49_000), -100.0) | TIED, repetition_penalty=2)
    assert len(finish(engine, EngineRequest("a", [[5]], params, [OpenChoice(index) for index in range(6)]))) == 6
    assert (uploads, state._biases) == (["a"], {})


@pytest.mark.parametrize(
    ("prompt", "params"),
    [
        ([5, OVERFLOWS], {"temperature": 0}),
        ([5], {"logit_bias": {OVERFLOWS: 100}, "repetition_penalty": 1.1}),
        ([5, OVERFLOWS, 6], {"top_logprobs": 2, "echoes": ["text"]}),
    ],
)
def test_logits_that_are_not_finite_fail_their_request_alone(engine, prompt, params):
    good = EngineRequest("good", [[7, 8]], SamplingParams(6, seed=1, ignore_eos=True))
    [expected] = finish(engine, good).values()
    engine.add(EngineRequest("bad", [prompt], SamplingParams(6, **params)))
    engine.add(good)
    tokens, failures = {"good": [], "bad": []}, []
    while len(engine):
        result = engine.step()
        failures += result.failures
        for output in result.outputs:
            tokens[output.key] += output.tokens
    assert [(failure.key, failure.kind, "--dtype" in failure.message) for failure in failures] == [
        ("bad", "final", True)
    ]
    assert tokens == {"good": expected.tokens, "bad": [] if OVERFLOWS in prompt else [OVERFLOWS]}
