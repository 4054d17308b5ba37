"""Each CPU kernel against plain torch."""

import pytest
import torch
import torch.nn.functional as F
from transformers import AutoModelForCausalLM

from benchmarks.models import SMOL
from inference.batch import Batch
from inference.cache import LayerCache
from inference.checkpoint import locate
from inference.kernels.attention import AttentionRule
from inference.kernels.cpu import CpuKernels
from inference.kernels.cpu_matmul import PanelLinear
from inference.kernels.plain import TorchKernels
from inference.loading import load_engine
from inference.options import EngineOptions
from inference.params import SamplingParams

both_dtypes = pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def assert_close(found, expected):
    tolerance = 1e-4 if found.dtype == torch.float32 else 3e-2
    torch.testing.assert_close(found.float(), expected.float(), atol=tolerance, rtol=tolerance)


@pytest.mark.parametrize("rows", [*range(1, 8), 61, 130])
@pytest.mark.parametrize("outputs", [5, 16, 83])
@pytest.mark.parametrize("short", [False, True])
def test_the_panel_product_at_every_edge_of_a_tile(rows, outputs, short):
    x, weight, bias = torch.randn(rows, 37), torch.randn(outputs, 37), torch.randn(outputs)
    weight = weight.bfloat16().float() if short else weight
    assert_close(PanelLinear(weight, bias, threads=3)(x), F.linear(x, weight, bias))


@both_dtypes
def test_linear(dtype):
    x, weight, bias = (torch.randn(size).to(dtype) for size in ((9, 64), (48, 64), (48,)))
    assert_close(CpuKernels().linear(weight, bias)(x), F.linear(x.float(), weight.float(), bias.float()))


@both_dtypes
def test_norm_and_gate(dtype):
    residual, update, weight = torch.randn(5, 64), torch.randn(5, 64).to(dtype), torch.randn(64)
    expected_residual = residual.clone()
    expected = TorchKernels().add_and_norm(expected_residual, update, weight, 1e-5)
    assert_close(CpuKernels().add_and_norm(residual, update, weight, 1e-5), expected)
    assert_close(residual, expected_residual)
    gate_up = (torch.randn(5, 128) * torch.tensor([1, 1, 1, 10, 200])[:, None]).to(dtype)
    assert_close(CpuKernels().gate(gate_up), TorchKernels().gate(gate_up.float()))


@both_dtypes
@pytest.mark.parametrize("window", [None, 20])
def test_rotation_storing_and_attention_over_scattered_blocks(dtype, window):
    positions, blocks = torch.tensor([0, 15, 16, 45]), torch.randperm(12).view(4, 3)
    slots = blocks[range(4), positions // 16] * 16 + positions % 16
    qkv, angles, stored = torch.randn(4, 10, 32).to(dtype), torch.randn(4, 16), torch.randn(2, 2, 192, 32).to(dtype)
    results = []
    for kernels in (CpuKernels(), TorchKernels()):
        cache = LayerCache(*stored.clone())
        batch = Batch(positions, positions, slots, positions, blocks, (positions + 1).tolist(), [])
        queries = kernels.rotate_and_store(qkv, angles.cos(), angles.sin(), cache, slots)
        results.append((kernels.attend(queries, cache, batch, AttentionRule(0.2, window)), cache.keys, cache.values))
    for found, expected in zip(*results, strict=True):
        assert_close(found, expected)


def test_bfloat16_logits_are_about_as_close_to_float32_as_transformers_own(tokenizer):
    prompt = tokenizer.encode("Water boils at a lower temperature on a mountain, because the air").ids
    with torch.inference_mode():
        exact, theirs = (
            AutoModelForCausalLM.from_pretrained(locate(SMOL), dtype=dtype)(torch.tensor([prompt])).logits[0, -1]
            for dtype in (torch.float32, torch.bfloat16)
        )
        engine, _ = load_engine(EngineOptions(SMOL, device="cpu", dtype="bfloat16", kv_cache_tokens=64))
        engine.add("a", prompt, SamplingParams())
        ours = engine.runner.run(engine.scheduler.plan())[0]
    assert (ours - exact).std() < 1.5 * (theirs - exact).std()
