"""In float32, greedy output equals transformers' `generate`, however the engine schedules it."""

import random
from dataclasses import dataclass
from functools import cache

import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from benchmarks.models import GPT2, SMOL, save_tiny
from inference.interface.backend import EngineRequest, OpenChoice
from inference.interface.options import EngineOptions
from inference.interface.params import SamplingParams
from inference.local.loading import load_engine
from inference.models.checkpoint import locate
from inference.scheduler.blocks import BlockPool
from inference.scheduler.scheduler import Scheduler
from tests.inference.rigs import finish, spoil

NEW_TOKENS = 20
STORY = (
    "The lighthouse keeper climbed the stairs each evening at six, carrying a can of oil and a book of tides. "
    "One winter a ship appeared that was on no schedule, and it showed no lights at all. He wrote down the hour, "
    "the wind and the height of the sea, and then he did something that the rules forbade: "
)
TEXTS = [STORY + "he", "The capital of France is", "def fibonacci(n):\n", STORY + "that night, the old man"]
WINDOWED = {"use_sliding_window": True, "sliding_window": 24, "max_window_layers": 1}
LLAMA3_ROPE = {
    "rope_type": "llama3",
    "rope_theta": 500000.0,
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 64,
}
EXPERTS = {"num_experts_per_tok": 2, "moe_intermediate_size": 32}
FUSED = {
    "smollm2": SMOL,
    "llama": {"model_type": "llama", "attention_bias": True, "mlp_bias": True, "rope_parameters": LLAMA3_ROPE},
    "llama-odd-sizes": {"model_type": "llama", "head_dim": 96, "hidden_size": 72, "intermediate_size": 100},
    "mistral": {"model_type": "mistral", "sliding_window": 24},
    "qwen2": {"model_type": "qwen2", "tie_word_embeddings": True, **WINDOWED},
    "qwen3": {"model_type": "qwen3", "vocab_size": 49157},
    "smollm3": {"model_type": "smollm3", "no_rope_layer_interval": 2},
}
GENERAL_ONLY = {
    "llama-odd-heads": {"model_type": "llama", "head_dim": 24},
    "distilgpt2": GPT2,
    "gemma2": {
        "model_type": "gemma2",
        "sliding_window": 24,
        "attn_logit_softcapping": 2.0,
        "tie_word_embeddings": False,
    },
    "gemma3": {"model_type": "gemma3_text", "seed": 1, "sliding_window": 24, "tie_word_embeddings": False},
    "qwen3-moe": {"model_type": "qwen3_moe", "num_experts": 4, **EXPERTS},
    "glm4-moe": {"model_type": "glm4_moe", "n_routed_experts": 4, **EXPERTS},
    "deepseek-v3": {
        **{"model_type": "deepseek_v3", "num_key_value_heads": 4, "head_dim": 64, "first_k_dense_replace": 1},
        **{"n_routed_experts": 4, "n_group": 1, "topk_group": 1, **EXPERTS},
    },
}
# These cover a real model, both paths, biases, windows, head norms and soft caps. The other cases are marked slow.
QUICK = {"smollm2-fused", "llama-fused", "qwen2-fused", "qwen3-fused", "qwen2-general", "gemma2-general"}
CASES = [
    pytest.param((name, path), id=f"{name}-{path}", marks=() if f"{name}-{path}" in QUICK else pytest.mark.slow)
    for path, names in (("fused", FUSED), ("general", FUSED | GENERAL_ONLY))
    for name in names
    if (name, path) != ("smollm2", "general")
]


@dataclass
class Case:
    engine: object
    prompts: list
    expected: list

    def schedule(self, blocks=64, step_tokens=256):
        self.engine.scheduler = Scheduler(BlockPool(blocks), max_sequences=8, step_tokens=step_tokens)
        return self.engine.scheduler

    def start(self, index, generated=()):
        """Returns the sequence."""
        params = SamplingParams(max_tokens=NEW_TOKENS, temperature=0, ignore_eos=True)
        choice = OpenChoice(0, generated, len(generated))
        self.engine.add(EngineRequest(str(index), [self.prompts[index]], params, [choice]))
        return self.engine.scheduler.requests[str(index)][0]

    def finish(self, *sequences):
        finish(self.engine)
        assert self.engine.cache_tokens_used == 0
        return [sequence.tokens[sequence.prompt_length :] for sequence in sequences]


def generate(source, prompt):
    output = source.generate(
        torch.tensor([prompt]),
        max_new_tokens=NEW_TOKENS,
        do_sample=False,
        output_logits=True,
        return_dict_in_generate=True,
    )
    best, second = torch.cat(output.logits).topk(2).values.T
    assert (best - second).min() > 3e-4, "rounding would decide this prompt's output, so it proves nothing"
    return output.sequences[0, -NEW_TOKENS:].tolist()


@pytest.fixture(scope="module")
def reference(tmp_path_factory):
    @cache
    def work_out(name):
        model = (FUSED | GENERAL_ONLY)[name]
        if isinstance(model, str):
            prompts = list(map(AutoTokenizer.from_pretrained(locate(model)).encode, TEXTS))
        else:
            model = save_tiny(tmp_path_factory.mktemp(name), **model)
            story, pick = random.Random(0).choices(range(3, 9000), k=70), random.Random(1)
            prompts = [story, [7], pick.choices(range(3, 9000), k=16), [*story[:66], 5, 6]]
        source = AutoModelForCausalLM.from_pretrained(locate(model), dtype=torch.float32, attn_implementation="eager")
        source.generation_config.eos_token_id = None
        return model, prompts, [generate(source, prompt) for prompt in prompts]

    return work_out


@pytest.fixture(scope="module", params=CASES)
def case(request, reference):
    name, path = request.param
    model, prompts, expected = reference(name)
    fused = path == "fused" or name in GENERAL_ONLY
    engine, _ = load_engine(EngineOptions(model, dtype="float32", kv_cache_tokens=1024, fused=fused))
    assert engine.model.description.startswith(path)
    engine.overlap = engine.overlap or (path == "general" and name in FUSED)  # as on a GPU
    spoil(engine.model)
    return Case(engine, prompts, expected)


def test_alone(case):
    case.schedule()
    assert case.finish(case.start(0)) == case.expected[:1]


def test_in_a_batch_that_mixes_prompts_with_decoding(case):
    case.schedule()
    sequences = []
    for index in (1, 0, 2, 3):
        sequences.append(case.start(index))
        case.engine.step()
        case.engine.step()
    assert case.finish(*sequences) == [case.expected[index] for index in (1, 0, 2, 3)]


def test_with_a_chunked_prompt(case):
    case.schedule(step_tokens=13)
    sequence = case.start(0)
    assert case.engine.step().outputs == []
    assert case.finish(sequence) == case.expected[:1]


def test_with_a_reused_prefix(case):
    case.schedule()
    case.finish(case.start(0))
    sequence = case.start(3)
    assert case.finish(sequence) == case.expected[3:]
    assert sequence.processor.cached_tokens >= 48


def test_with_a_prefix_shared_in_the_step_that_computes_it(case):
    case.schedule()
    first, second = case.start(0), case.start(3)
    assert case.finish(first, second) == [case.expected[0], case.expected[3]]
    assert second.processor.cached_tokens >= 48


def test_after_preemption(case):
    scheduler = case.schedule(blocks=7)
    sequences = [case.start(index) for index in (1, 2, 0)]
    assert case.finish(*sequences) == [case.expected[index] for index in (1, 2, 0)]
    assert scheduler.preemptions > 0


def test_when_continued_from_stored_tokens(case):
    case.schedule()
    assert case.finish(case.start(2, generated=case.expected[2][:7])) == [case.expected[2]]
