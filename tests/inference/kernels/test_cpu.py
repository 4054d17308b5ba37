"""The CPU kernels against plain torch. A step of one layer leaves each kernel's result in the workspace."""

import copy
import os
import subprocess
import sys

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from transformers import AutoModelForCausalLM

from benchmarks.models import SMOL
from inference.interface.options import EngineOptions
from inference.interface.params import SamplingParams
from inference.kernels.cpu import target, thread_pool
from inference.kernels.cpu.memory import as_tensor
from inference.local.loading import load_engine
from inference.models.checkpoint import locate
from inference.models.cpu import CpuModel
from inference.models.hardware import choose_dtype
from inference.scheduler.scheduler import Span
from tests.inference.rigs import SIZES, assert_close, small_source, spoil, two_steps

ODD = {"hidden_size": 72, "intermediate_size": 100, "head_dim": 96, "num_attention_heads": 6}
SHAPES = {
    "biased": {"attention_bias": True, "mlp_bias": True, **ODD},
    "normed": {"model_type": "qwen3", "num_key_value_heads": 4},
    "windowed": {"model_type": "mistral", "sliding_window": 20, "num_key_value_heads": 1},
}
# In float32, weights that are exactly bfloat16 stay short.
NUMBERS = {"float32": [torch.float32], "short": [torch.bfloat16, torch.float32], "bfloat16": [torch.bfloat16]}


def prepare(source):
    model = CpuModel(copy.deepcopy(source))
    model.allocate(SIZES)
    spoil(model)
    return model


def in_torch(source, tokens):
    """What the workspace should hold for a sequence's tokens."""
    layer, found = source.model.layers[0], {}
    for name, module in {"attended": layer.self_attn.o_proj, "gated": layer.mlp.down_proj}.items():
        module.register_forward_hook(lambda _, inputs, __, name=name: found.update({name: inputs[0][0]}))
    layer.register_forward_hook(lambda _, __, output: found.update(residual=output[0]))
    found["logits"] = source(torch.tensor([tokens])).logits[0]
    normed = layer.input_layernorm(F.embedding(torch.tensor(tokens), source.model.embed_tokens.weight))
    found["values"] = layer.self_attn.v_proj(normed)
    return found


@pytest.mark.parametrize("numbers", NUMBERS)
@pytest.mark.parametrize("shape", SHAPES)
def test_each_kernel_at_every_edge_of_a_tile_a_block_and_a_stretch(shape, numbers):
    source = small_source(num_hidden_layers=1, initializer_range=0.1, **SHAPES[shape])
    for dtype in NUMBERS[numbers]:
        source.to(dtype)
    model = prepare(source)
    assert (model._weights.qkv.panels.itemsize == 4) == (numbers == "float32")
    for cached, new in [*((0, rows) for rows in range(1, 8)), (15, 1), (16, 1), (9, 49), (250, 30), (300, 1)]:
        first, (span,) = two_steps((cached, new))
        for plan in filter(None, (first, [span])):
            logits = model.run(plan)
        expected = in_torch(copy.deepcopy(source).float(), span.sequence.tokens)
        assert_close(logits, expected.pop("logits")[-1:], dtype)
        values = expected.pop("values")[cached:]
        width = (source.config.num_attention_heads + 2 * source.config.num_key_value_heads) * source.config.head_dim
        assert_close(as_tensor(model._buffers.qkv)[:new, width - values.shape[1] : width], values, dtype)
        for name, rows in expected.items():
            assert_close(as_tensor(getattr(model._buffers, name))[:new, : rows.shape[1]], rows[cached:], dtype)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("shape", SHAPES)
def test_no_bit_of_a_result_depends_on_chunks_batch_mates_or_threads(shape, dtype):
    model = prepare(small_source(dtype=dtype, **SHAPES[shape]))
    first, second = two_steps((299, 1), (5, 270), (0, 1), (31, 2))
    alone = [model.run([Span(span.sequence, 0, span.end, True)]).clone() for span in second]
    model._pool = thread_pool.ThreadPool(5)
    model.allocate(SIZES)
    model.run(first)
    assert torch.equal(model.run(second), torch.cat(alone))


def test_a_task_whose_thread_never_comes_back_is_computed_by_another():
    class Stalled(thread_pool.ThreadPool):
        def run(self, kernel, phases, *arguments):
            progress = np.zeros((phases, 2, thread_pool.LINE_WORDS), np.int32)
            # Of the first phase's ten tasks, it has begun the sixth.
            progress[0, 1, [thread_pool.TAKEN, thread_pool.RUNNING]] = 1, 5 + 1
            kernel(thread_pool.ThreadState(0, progress, np.zeros(thread_pool.LINE_WORDS, np.int64)), *arguments)

    source, (_, plan) = small_source(), two_steps((0, 10))
    model = prepare(source)
    model._pool = Stalled(2)
    assert torch.equal(model.run(plan), prepare(source).run(plan))


def test_a_token_outside_the_vocabulary_is_refused():
    _, plan = two_steps((0, 1))
    plan[0].sequence.tokens[0] = 10**6
    with pytest.raises(ValueError, match="vocabulary"):
        prepare(small_source()).run(plan)


def test_a_processor_without_any_extension_gets_portable_kernels(request):
    if os.environ.get("NUMBA_CPU_NAME") != "generic":
        tests = (
            request.node.name,
            f"{test_each_kernel_at_every_edge_of_a_tile_a_block_and_a_stretch.__name__}[biased-bfloat16]",
        )
        command = [sys.executable, "-m", "pytest", "-p", "no:cacheprovider", *(f"{__file__}::{each}" for each in tests)]
        forced = subprocess.run(command, env=os.environ | {"NUMBA_CPU_NAME": "generic"}, capture_output=True, text=True)
        assert "2 passed" in forced.stdout, forced.stdout
        return
    assert target.NAME == "portable"
    assert choose_dtype("auto", torch.bfloat16, torch.device("cpu")) == torch.float32


def test_bfloat16_logits_are_as_close_to_float32_as_transformers_own(tokenizer):
    prompt = tokenizer.encode("Water boils at a lower temperature on a mountain, because the air").ids
    with torch.inference_mode():
        exact, theirs = (
            AutoModelForCausalLM.from_pretrained(locate(SMOL), dtype=dtype)(torch.tensor([prompt])).logits[0, -1]
            for dtype in (torch.float32, torch.bfloat16)
        )
        engine, _ = load_engine(EngineOptions(SMOL, device="cpu", dtype="bfloat16", kv_cache_tokens=64))
        assert engine.model.description.startswith("fused")
        engine.add("a", prompt, SamplingParams())
        ours = engine.model.run(engine.scheduler.plan())[0]
    assert (ours - exact).std() <= (theirs - exact).std()
