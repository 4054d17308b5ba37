"""Every format of weights on this machine's quick kernels, which are the GPU's if there is one."""

import random
from functools import partial

import pytest
import torch

from benchmarks import gguf_files, quantized_checkpoints
from benchmarks.models import FAMILIES
from inference.interface.options import QUANTIZATIONS, EngineOptions
from inference.local.loading import load_engine
from inference.models.hardware import has_fp8
from tests.inference.kernels.devices import DEVICE, ON_GPU
from tests.inference.rigs import VOCABULARY, engine_of, logits_of, small_source, word_tokenizer

SIZES = {"kv_cache_tokens": 256, "max_sequences": 2, "step_tokens": 40}
STORY = random.Random(0).choices(range(3, VOCABULARY), k=40)
DTYPE = "bfloat16" if ON_GPU else "float32"


def distance(engine, expected):
    """A median over prompts, because rounding can send a token to other experts."""
    found = torch.cat([logits_of(engine.model, STORY[:length]).cpu() for length in (3, 9, 20, 33, 40)])
    expected = torch.cat([expected(STORY[:length]).cpu() for length in (3, 9, 20, 33, 40)])
    return ((found - expected).std(dim=1) / expected.std(dim=1)).median().item()


def wide_source(family, **config):
    widths = {"hidden_size": 256, "intermediate_size": 256, "moe_intermediate_size": 256, "head_dim": 64}
    return small_source(**FAMILIES[family] | widths | {"initializer_range": 0.04} | config)


def check_file(path, source):
    engine, _ = load_engine(EngineOptions(str(path), device=str(DEVICE), dtype=DTYPE, **SIZES))
    assert engine.model.description.startswith("fused")
    source.set_attn_implementation("eager")
    rounds_inputs = any(getattr(each, "row_scales", None) is not None for each in engine.model.model.body.modules())
    limit = 0.15 if rounds_inputs else 0.05
    assert distance(engine, lambda prompt: source(torch.tensor([prompt])).logits[0, -1:]) < limit


@pytest.mark.parametrize("name", quantized_checkpoints.FORMATS)
def test_a_quantized_checkpoint_gives_the_logits_that_transformers_does_with_its_weights(tmp_path, name):
    source = wide_source("gpt-oss" if name == "mxfp4" else "qwen3-moe", num_hidden_layers=2 if name == "mxfp4" else 1)
    quantized_checkpoints.save(tmp_path, source, name)
    word_tokenizer().save_pretrained(tmp_path)
    check_file(tmp_path, source)


@pytest.mark.parametrize(
    ("family", "kinds"),
    [
        ("llama", {"": "Q4_K", "token_embd": "Q5_1", "attn_k": "F16", "attn_v": "Q6_K", "ffn_up": "Q5_K"}),
        ("qwen3-moe", {"": "IQ4_XS", "ffn_down_exps": "Q5_0", "output": "Q4_0"}),
        ("gpt-oss", {"": "Q8_0", "ffn_gate_exps": "MXFP4", "ffn_up_exps": "MXFP4", "ffn_down_exps": "MXFP4"}),
    ],
)
def test_a_gguf_file_gives_the_logits_that_transformers_does_with_its_weights(tmp_path, family, kinds):
    source = wide_source(family)
    check_file(gguf_files.save(tmp_path / "model.gguf", source, kinds), source)


@pytest.mark.parametrize("method", [each for each in QUANTIZATIONS if each != "fp8" or has_fp8(DEVICE)])
def test_quantizing_gives_the_logits_that_the_plain_kernels_do(method):
    source = wide_source("gemma3", tie_word_embeddings=True)
    plain = engine_of(source, DEVICE, quantize=method, dtype="float32", fused=False, **SIZES).model
    limit = 0.15 if method == "fp8" else 0.05  # the plain kernels do not round a layer's inputs to FP8
    assert distance(engine_of(source, DEVICE, quantize=method, dtype=DTYPE, **SIZES), partial(logits_of, plain)) < limit
