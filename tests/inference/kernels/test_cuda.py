"""The GPU's kernels against plain torch: on a GPU if there is one, and otherwise in Triton's interpreter."""

import os
import subprocess
import sys
from dataclasses import replace
from importlib.util import find_spec
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

pytest.importorskip("triton")

from inference.kernels import draws as plain_draws
from inference.kernels import penalties as plain_penalties
from inference.kernels import scores as plain_scores
from inference.kernels.cuda import draws, penalties, planes, recurrent, tiling
from inference.kernels.cuda import kernels as choosing
from inference.kernels.cuda.attention import Attention
from inference.kernels.cuda.card import Card
from inference.kernels.cuda.kernels import CudaKernels
from inference.kernels.cuda.recurrent import CudaRecurrence
from inference.kernels.cuda.routing import Router
from inference.kernels.interface import AttentionSpec, CacheSpec, ConvolutionSpec, ScanSpec
from inference.kernels.plain import attention as plain
from inference.kernels.plain.linear import PlainKernels
from inference.kernels.plain.recurrent import PlainRecurrence, States
from inference.kernels.quantized import QuantizedMatrix, quantize_to_fp8
from inference.kernels.transfers import Batch
from inference.layers.linear import Linear
from inference.runners.graphs import StepGraphs
from inference.scheduler.metadata import BatchMetadata, build_metadata
from inference.scheduler.plan import Save
from tests.inference.kernels.devices import DEVICE, ON_GPU, needs_a_gpu, slow_without_a_gpu
from tests.inference.rigs import SIZES, assert_close, two_steps

# Triton's interpreter computes tl.dot wrongly in bfloat16, so that dtype is tested only on a GPU.
DTYPES = [torch.bfloat16 if ON_GPU else torch.float32, pytest.param(torch.float16, marks=slow_without_a_gpu)]
every_dtype = pytest.mark.parametrize("dtype", DTYPES, ids=str)
# The bits, the group, whether there are minimums, and the levels.
KINDS = {
    "int4": (4, 32, False, None),
    "int4-128-minimums": (4, 128, True, None),
    "int5-minimums": (5, 32, True, None),
    "int6-16": (6, 16, False, None),
    "int8": (8, 32, False, None),
    "int8-row-minimums": (8, 640, True, None),
    "iq4": (4, 32, False, "iq4"),
    "fp4": (4, 32, False, "fp4"),
    "fp8-128": (8, 128, False, "fp8"),
}
PLAIN = PlainKernels(DEVICE, torch.float32)


@pytest.fixture(autouse=True)
def seeded(monkeypatch):
    torch.manual_seed(0)
    monkeypatch.setattr(tiling, "LEAST_SHARE", 16)  # so that short sequences are split too
    monkeypatch.setattr(tiling, "SHARE_PER_TOKEN", 0)


def randn(*shape, dtype=torch.float32):
    return torch.randn(shape, device=DEVICE).to(dtype)


ATTENTION = {
    "odd": AttentionSpec(6, CacheSpec(2, 24, 24), 0.2),
    "window-sinks": AttentionSpec(2, CacheSpec(1, 64, 64, 20), 0.2, sinks=torch.tensor([3.0, -1.0], device=DEVICE)),
    "softcap-narrow-values": AttentionSpec(2, CacheSpec(1, 48, 32), 0.2, softcap=1.5),
} | {f"size-{size}": AttentionSpec(8, CacheSpec(2, size, size), size**-0.5) for size in (128, 256, 512) if ON_GPU}


@every_dtype
@pytest.mark.parametrize("name", ATTENTION)
def test_attention_over_scattered_blocks(dtype, name):
    spec = ATTENTION[name]
    attention, shape, seen = Attention(spec, dtype, Card.of(DEVICE)), spec.cache, []
    for spans in [(140, 1)], [(0, 1), (15, 1), (16, 1), (70, 1)], [(0, 23), (33, 1), (62, 70)], [(3, 1), (200, 5)]:
        cache = plain.LayerCache.allocate(shape, SIZES.cache_tokens + 16, dtype, DEVICE)
        cache.keys.fill_(torch.nan), cache.values.fill_(torch.nan)

        def forward(inputs, cache=cache):
            sizes = (spec.heads, shape.key_size), (shape.heads, shape.key_size), (shape.heads, shape.value_size)
            queries, keys, values = (randn(len(inputs.tokens), *each, dtype=dtype) for each in sizes)
            seen.append((queries, keys, attention(queries, keys, values, cache, inputs, inputs.schedules[0])))
            return queries

        steps = StepGraphs(forward, [attention.tiling], SIZES, DEVICE)
        for plan in two_steps(*spans):
            steps.run(metadata := build_metadata(plan, None), None)
        batch, (queries, keys, found) = Batch.upload(metadata, DEVICE, None), seen[-1]
        count, slots = len(batch.tokens), batch.window_slots if shape.window else batch.slots
        assert torch.equal(cache.keys[:, slots].transpose(0, 1), keys[:count])
        exact = plain.LayerCache(cache.keys.float(), cache.values.float())
        assert_close(found[:count], plain.attend(queries[:count].float(), exact, batch, spec), dtype)


def convolution_operands(spec, tokens, dtype):
    bias = randn(spec.channels, dtype=dtype) if spec.width > 3 else None
    return randn(tokens, spec.channels + 8, dtype=dtype)[:, 8:], randn(*spec, dtype=dtype), bias


def scan_operands(spec, tokens, dtype):
    """Many tokens have the same key, as in a text that repeats itself."""
    queries, keys = torch.nn.functional.normalize(randn(2, tokens, spec.key_heads, spec.key_size), dim=3)
    keys[tokens // 2 :] = keys[0]
    decays, rates = -(2 * randn(tokens, spec.heads) - 3).exp(), (randn(tokens, spec.heads) + 2).sigmoid()
    return queries, keys, randn(tokens, spec.heads, spec.value_size, dtype=dtype), decays, rates, spec.key_size > 16


RECURRENT = {
    "convolution": ConvolutionSpec(40, 4),
    "short-convolution": ConvolutionSpec(72, 3),
    "delta": ScanSpec(1, 24, 2, 20),
    "mamba": ScanSpec(1, 16, 1, 40),
} | ({"qwen": ScanSpec(16, 128, 32, 128), "wide-convolution": ConvolutionSpec(8192, 4)} if ON_GPU else {})


@every_dtype
@pytest.mark.parametrize("name", RECURRENT)
def test_recurrent_layers_go_on_from_their_states_and_save_them(dtype, name, monkeypatch):
    monkeypatch.setattr(recurrent, "PROMPTS_AT_ONCE", 2)
    spec, seen = RECURRENT[name], []
    operator, operands = ("scan", scan_operands) if isinstance(spec, ScanSpec) else ("convolve", convolution_operands)
    ours, exact = (States([spec], SIZES.state_slots, DEVICE) for _ in range(2))
    ours.slots.fill_(torch.nan), exact.slots.fill_(torch.nan)

    def forward(inputs):
        arguments = operands(spec, len(inputs.tokens), dtype)
        seen.append((arguments, getattr(CudaRecurrence(ours, inputs), operator)(*arguments)))
        return inputs.tokens

    steps = StepGraphs(forward, [tiling.Tiling(4, 16, None)], SIZES, DEVICE, has_states=True)
    first, second = two_steps((16, 1), (0, 1), (1, 2), (15, 22), (0, 17))
    second.saves = [Save(second.spans[at].sequence, *to) for at, to in ((0, (16, 5)), (3, (16, 6)), (3, (32, 7)))]
    for plan in first, second:
        steps.run(metadata := build_metadata(plan, None, True), None)
        arguments, found = seen[-1]
        assert_close(found, getattr(PlainRecurrence(exact, metadata), operator)(*arguments), dtype)
    assert torch.equal(ours.slots.isnan(), exact.slots.isnan()) and not exact.slots[:, 0].isnan().any()
    assert_close(ours.slots.nan_to_num(), exact.slots.nan_to_num(), dtype)


@given(
    st.lists(st.tuples(st.integers(0, 9000), st.integers(1, 70)), min_size=1, max_size=40),
    st.builds(tiling.Tiling, st.integers(1, 200), st.integers(2, 32), st.none() | st.integers(1, 900)),
)
@settings(derandomize=True, deadline=None, suppress_health_check=list(HealthCheck))
def test_the_partial_results_of_a_step_never_overlap_and_fit_their_buffers(spans, rule):
    spans.sort(key=lambda span: span[1] > 1)
    lengths = np.array([new for _, new in spans])
    positions = np.concatenate([np.arange(cached, cached + new) for cached, new in spans])
    tiles = np.stack((lengths.cumsum() - lengths, lengths, lengths), axis=1)
    singles, talls, merges = rule.divide(BatchMetadata(*[positions] * 4, tiles, *[lengths] * 4))
    room = rule.most_rows(len(positions), len(spans), len(talls) > 0)
    assert len(singles) <= room[0] and len(merges) + tiling.MERGED_AT_ONCE <= room[2]
    assert len(talls) <= room[1] or len(spans) > 8
    indexes = [first + split for _, first, splits in merges.tolist() for split in range(splits)]
    assert len(set(indexes)) == len(indexes) and max(indexes, default=0) < rule.most_partials(len(talls) > 0)


def random_matrix(rows, columns, bits, group=32, has_minimums=False, levels=None):
    codes = torch.randint(2**bits, (rows, columns), dtype=torch.uint8, device=DEVICE)
    scales = 2 ** torch.randint(-3, 0, (rows, columns // group), device=DEVICE).float()
    if levels == "fp8":
        codes[codes & 127 == 127] = 1  # the others are NaN
    if levels != "fp4":
        scales = (scales * (1 + torch.rand_like(scales)) * 2.0 ** -(7 if levels else bits)).bfloat16().float()
    minimums = scales * torch.randint_like(scales, 2**bits) if has_minimums else None
    return QuantizedMatrix(bits, codes, scales, minimums, levels=levels)


def check_product(kind, dtype, rows, batches):
    matrix, bias = random_matrix(rows, 640, *KINDS[kind]), randn(rows, dtype=dtype)
    packed, reference = (each.pack((matrix[:50], matrix[50:]), bias) for each in (CudaKernels(DEVICE, dtype), PLAIN))
    for tokens in batches:
        inputs = randn(tokens, 640, dtype=dtype)
        assert_close(packed.multiply(inputs, dtype), reference.multiply(inputs.float(), torch.float32), dtype)
    return matrix, packed


def check_experts(kind, dtype, rows, batches):
    kernels, bias = CudaKernels(DEVICE, dtype), randn(5, 2 * rows, dtype=dtype)
    parts = tuple(
        random_matrix(5 * rows, 640, *KINDS[kind]) if kind else randn(5 * rows, 640, dtype=dtype) for _ in "ab"
    )
    packed, reference = (each.pack_experts(parts, bias, 5) for each in (kernels, PLAIN))
    for tokens in batches:
        chosen = torch.rand(tokens + 1, 5, device=DEVICE).topk(2).indices
        kernels.router.length = torch.tensor([tokens], device=DEVICE)  # the last token is padding
        for is_routed in False, True:
            inputs = randn(tokens + 1, 1 + is_routed, 640, dtype=dtype)
            expected = reference.multiply(inputs.float(), chosen, False)
            assert_close(packed.multiply(inputs, chosen, is_routed)[:tokens], expected[:tokens], dtype)
    return packed


@every_dtype
@pytest.mark.parametrize("kind", KINDS)
def test_a_quantized_matrix_gives_the_products_and_rows_of_its_weights(monkeypatch, dtype, kind):
    monkeypatch.setattr(planes, "MOST_FUSED_TOKENS", 3)
    matrix, packed = check_product(kind, dtype, 70, (3, 4))
    rows = torch.tensor([69, 0, 69], device=DEVICE)
    assert_close(packed.look_up(rows), matrix.dequantize()[rows], dtype)


@pytest.mark.parametrize(
    "kind", [None, "fp4", *(pytest.param(k, marks=slow_without_a_gpu) for k in ("iq4", "int6-16"))]
)
def test_each_token_reaches_its_own_experts(kind):
    check_experts(kind, DTYPES[0], 20, (1, 40, 1500) if ON_GPU else (1, 19))


@needs_a_gpu
@pytest.mark.skipif(not find_spec("humming"), reason="it needs humming-kernels")
@pytest.mark.parametrize("kind", ["int4", "int4-128-minimums", "int8", "int8-row-minimums", "fp4", "fp8-128"])
@pytest.mark.parametrize("has_experts", [False, True])
def test_humming_reads_each_type_as_we_do(monkeypatch, kind, has_experts):
    from inference.kernels.cuda import humming

    monkeypatch.setattr(choosing, "SMALL_MATRIX", 0)
    monkeypatch.setattr(humming, "TOKENS", (16, 1024))
    monkeypatch.setattr(humming, "TOKENS_OF_EXPERTS", (2, 48))
    if has_experts:
        assert isinstance(check_experts(kind, torch.bfloat16, 160, (1, 40, 1500)), humming.HummingExperts)
    else:
        assert isinstance(check_product(kind, torch.bfloat16, 328, (1, 17, 1500))[1], humming.HummingProduct)


def test_routing_lists_every_real_pair_once_under_its_expert():
    router, chosen = Router(), torch.rand(1100, 7, device=DEVICE).topk(2).indices
    chosen[chosen == 3] = 6  # an expert with no token
    router.length = torch.tensor([1090], device=DEVICE)
    pairs, experts, used = router.route(chosen, 7, 24, False)
    blocks = pairs[: used.item()].view(-1, 24).long()
    assert blocks[blocks < 2200].sort().values.tolist() == list(range(2180)) and blocks.max() == 2200
    assert ((chosen.flatten()[blocks.clamp(max=2199)] == experts[: len(blocks), None]) | (blocks == 2200)).all()


def test_parts_of_different_types_make_one_layer():
    dtype = DTYPES[0]
    parts = random_matrix(9, 64, 4), randn(5, 64, dtype=dtype), random_matrix(7, 64, 6, 16)
    bias, inputs = randn(21, dtype=dtype), randn(2, 64, dtype=dtype)
    expected = PLAIN.pack(parts, bias).multiply(inputs.float(), torch.float32)
    assert_close(CudaKernels(DEVICE, dtype).pack(parts, bias).multiply(inputs, dtype), expected, dtype)


@pytest.mark.parametrize("tokens", [2, 40])
def test_fp8_scales_each_token_by_itself(tokens):
    kernels, matrix, bias = CudaKernels(DEVICE, DTYPES[0]), quantize_to_fp8(randn(48, 96)), randn(48, dtype=DTYPES[0])
    if ON_GPU and not kernels.card.has_fp8:
        pytest.skip("this GPU has no FP8")
    kernels.card = kernels.card if ON_GPU else replace(kernels.card, capability=(8, 9))
    layer, inputs = Linear(kernels, (matrix,), bias), randn(tokens, 96, dtype=DTYPES[0])
    inputs[0] *= 1e4
    expected = quantize_to_fp8(inputs).dequantize() @ matrix.dequantize().T + bias
    assert layer.runs[0].row_scales is not None
    assert ((layer(inputs) - expected).norm(dim=1) < 0.01 * expected.norm(dim=1)).all()


def test_the_kernel_draws_what_plain_torch_does(monkeypatch):
    rows, size = (2000, 50_003) if ON_GPU else (30, 1003)
    monkeypatch.setattr(draws, "MOST_AT_ONCE", draws.MOST_AT_ONCE if ON_GPU else 512)
    rng = np.random.default_rng(0)
    logits = torch.tensor(rng.normal(size=(rows, size)) * rng.choice([0.5, 4], (rows, 1)), device=DEVICE).float()
    choices = [0, 0.7, 1, 2], [1, 7, 300, size, size], [0, 0.5, 0.8, 0.95, 1], [0, 0, 0, 0.1]
    options = np.stack([rng.choice(each, rows) for each in choices], axis=1).astype(np.float32)
    logits[0, 700], logits[1, 3], logits[2], logits[3, 1:], logits[4] = torch.nan, torch.inf, -torch.inf, -torch.inf, 1
    keys = rng.integers(2**63, size=rows)
    found = draws.draw(logits, options, keys)
    assert found.tolist() == plain_draws.draw(logits, options, keys).tolist()
    assert found[:4].tolist() == [plain_draws.NO_TOKEN] * 3 + [0]
    assert (found != logits.argmax(dim=1))[4:].sum() > rows // 8


def test_the_kernel_finds_the_cutoffs_that_plain_torch_does(monkeypatch):
    rows, size = (2000, 50_003) if ON_GPU else (8, 203)
    monkeypatch.setattr(draws, "MOST_AT_ONCE", draws.MOST_AT_ONCE if ON_GPU else 128)
    logits = 3 * torch.randn(rows, size, generator=torch.Generator().manual_seed(0)).to(DEVICE)
    kinds = [0.7, 7, 1, 0], [2, size, 0.8, 0], [1, size, 1, 0.1], [1, 50, 0.9, 0.01], [1, size, 0, 0], [1, size, 1, 0]
    options = np.array([kinds[row % len(kinds)] for row in range(rows)], np.float32)
    agree = draws.least_kept(logits, options) == plain_scores.least_kept(logits, options)
    assert agree.float().mean() > 0.99  # Sums in another order can move a cutoff of top-p by one token.


def test_the_kernel_counts_and_penalizes_as_plain_torch_does(monkeypatch):
    monkeypatch.setattr(penalties, "AT_ONCE", penalties.AT_ONCE if ON_GPU else 4)
    rng, factors = np.random.default_rng(0), np.array([[1.3, 0, 0], [0.7, 0.3, -0.6], [1, -0.1, 0.6]])
    tables = torch.zeros(2, 4, 20, 2, dtype=torch.int32, device=DEVICE)
    for size in range(1, 13):
        drawn = torch.tensor(rng.integers(-1, 9, 3), device=DEVICE)
        # The first row's token is pending, and the last row counts only its first token.
        rows = [[3, 0, size, 1, -1 - size % 3], [0, 2, size, 1, rng.integers(9)], [1, 3, 1, size == 1, 5]]
        logits = torch.tensor(rng.normal(size=(4, 9)), device=DEVICE).float().repeat(2, 1, 1)
        before = logits[0].clone()
        for kernels, own, seen in zip((penalties, plain_penalties), logits, tables, strict=True):
            kernels.penalize(own, plain_penalties.Penalties(seen, np.array(rows), factors), drawn)
        assert torch.equal(*logits) and (logits[0] != before).any(dim=1).tolist() == [True, True, False, True]


@pytest.mark.slow
# The most shared memory that one program may use, on the smallest cards that run each architecture's code.
@pytest.mark.parametrize(("arch", "kilobytes"), [(75, 64), (80, 163), (89, 99), (90, 227), (100, 227), (120, 99)])
def test_every_kernel_compiles_for_turing_to_blackwell(tmp_path, arch, kilobytes):
    environment = os.environ | {"TRITON_INTERPRET": "0", "TRITON_CACHE_DIR": str(tmp_path)}
    command = [sys.executable, Path(__file__).with_name("compile_for_cuda.py"), str(arch), str(kilobytes)]
    done = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    rows = [line.split() for line in done.stdout.splitlines()]
    kernels = {"_store", "_attend", "_combine", "_route", "_project", "_multiply", "_dequantize", "_draw", "_penalize"}
    kernels |= {"_convolve", "_scan_token", "_scan_chunks", "_shrink", "_expand", "_least_kept"}
    assert {name for name, _ in rows} == kernels
    assert [row for row in rows if int(row[1]) > kilobytes * 1024] == []
