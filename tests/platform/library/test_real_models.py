"""`LLM` with real weights, in a script that has torch busy already."""

import numpy as np
import pytest
import torch
from transformers import AutoModel, AutoModelForCausalLM, AutoTokenizer

from benchmarks.models import MINILM
from reins import LLM, PoolingParams, PromptError, SamplingParams, StructuredOutputsParams

pytestmark = pytest.mark.slow


def test_tokens_and_logprobs_are_those_of_transformers(tiny_model, own_site):
    reference = AutoModelForCausalLM.from_pretrained(tiny_model, dtype=torch.float32)
    reference(torch.tensor([[1, 2, 3]]))  # This starts torch's threads, which would hang a fork.
    params = SamplingParams(temperature=0.8, seed=3, max_tokens=6, ignore_eos=True, logprobs=2, prompt_logprobs=1)
    with LLM(tiny_model, settings=own_site.environment, dtype="float32", max_model_len=256) as llm:
        [result] = llm.generate(torch.tensor([[500, 600, 700]]), params)
        [chosen] = llm.generate("Hi", SamplingParams(structured_outputs=StructuredOutputsParams(choice=["yes", "no"])))
        [allowed] = llm.generate("Hi", SamplingParams(allowed_token_ids=[700, 701], max_tokens=5))

    [output] = result.outputs
    tokens = result.prompt_token_ids + output.token_ids
    expected = reference(torch.tensor([tokens])).logits[0].log_softmax(-1).detach()
    assert result.prompt_logprobs[0] is None and result.prompt is None
    positions = result.prompt_logprobs[1:] + output.logprobs
    for token, position, row in zip(tokens[1:], positions, expected[:-1], strict=True):
        assert next(iter(position)) == token and position[int(row.argmax())].rank == 1
        assert [each.logprob for each in position.values()] == pytest.approx(row[list(position)].tolist(), abs=1e-3)
    own = [position[token] for token, position in zip(output.token_ids, output.logprobs, strict=True)]
    assert output.cumulative_logprob == pytest.approx(sum(each.logprob for each in own))
    assert "".join(each.decoded_token for each in own) == output.text
    assert chosen.outputs[0].text in ("yes", "no")
    assert set(allowed.outputs[0].token_ids) <= {700, 701}


def test_embeddings_are_those_of_transformers(own_site):
    texts = ["A pear is a fruit.", "The sea is wide and deep."]
    with LLM(MINILM, settings=own_site.environment, dtype="float32") as llm:
        results = llm.embed(texts)
        [short] = llm.embed("word " * 900, truncate_prompt_tokens=9, pooling_params=PoolingParams(dimensions=32))
        with pytest.raises(PromptError, match=r"^Item 1: "):
            llm.embed(["fine", "word " * 900])
        with pytest.raises(ValueError, match="cannot generate"):
            llm.generate("Hi")

    tokenizer, reference = AutoTokenizer.from_pretrained(MINILM), AutoModel.from_pretrained(MINILM)
    for text, result in zip(texts, results, strict=True):
        assert result.prompt_token_ids == tokenizer.encode(text)
        mean = reference(torch.tensor([result.prompt_token_ids])).last_hidden_state[0].mean(0).detach()
        assert np.allclose(result.outputs.embedding, mean / mean.norm(), atol=1e-4)
    assert (len(short.prompt_token_ids), short.outputs.hidden_size) == (9, 32)
    assert own_site.query("SELECT count(*) FROM requests_app_vectors") == [(0,)]
