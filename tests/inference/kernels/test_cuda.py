"""The Triton kernels against plain torch: on a GPU if there is one, and otherwise in Triton's interpreter."""

import copy
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

pytest.importorskip("triton")

from inference.interface.backend import EngineRequest
from inference.interface.options import EngineOptions
from inference.interface.params import SamplingParams
from inference.kernels import attention as plain
from inference.kernels import draws as plain_draws
from inference.kernels.cuda import attention, draws, linear, pointwise
from inference.kernels.cuda.inputs import Inputs
from inference.kernels.interface import LayerCache
from inference.kernels.quantized import QuantizedMatrix, as_float32
from inference.kernels.transfers import Batch
from inference.local.loading import build_engine
from inference.models import selection
from inference.runners.cuda import CudaModel
from inference.scheduler.metadata import BatchMetadata, build_metadata
from tests.inference.rigs import SIZES, assert_close, finish, small_source, spoil, two_steps, word_tokenizer

ON_GPU = torch.cuda.is_available()
DEVICE = torch.device("cuda:0" if ON_GPU else "cpu")
slow_without_a_gpu = pytest.mark.usefixtures("seeded") if ON_GPU else pytest.mark.slow  # the first does nothing
# Triton's interpreter computes tl.dot wrongly in bfloat16, so that dtype is tested only on a GPU.
DTYPES = [torch.float32, pytest.param(torch.float16, marks=slow_without_a_gpu), *[torch.bfloat16] * ON_GPU]
every_dtype = pytest.mark.parametrize("dtype", DTYPES, ids=str)
needs_a_gpu = pytest.mark.skipif(not ON_GPU, reason="it needs a GPU")


@pytest.fixture(autouse=True)
def seeded(monkeypatch):
    torch.manual_seed(0)
    if not ON_GPU:  # the interpreter runs one program at a time
        monkeypatch.setattr(attention, "TARGET_PROGRAMS", 12)
        monkeypatch.setattr(linear, "TARGET_PROGRAMS", 4)
    monkeypatch.setattr(attention, "LEAST_SHARE", 16)  # so that short sequences are split too


def randn(*shape, dtype=torch.float32):
    return torch.randn(shape, device=DEVICE).to(dtype)


@every_dtype
def test_norm_and_gate(dtype):
    residual, update, weight = randn(3, 72), randn(3, 72, dtype=dtype), randn(72)
    total = residual + update
    assert_close(pointwise.add_and_norm(residual, update, weight, 1e-5), F.rms_norm(total, [72], weight, 1e-5), dtype)
    assert torch.equal(residual, total)
    gate_up = randn(2, 2200, dtype=dtype) * 4
    gate, up = gate_up.float().chunk(2, dim=1)
    assert_close(pointwise.gate(gate_up), F.silu(gate) * up, dtype)


@every_dtype
@pytest.mark.parametrize(("norms", "rotates"), [(False, True), (True, True), (False, False)])
def test_rotating_and_storing(dtype, norms, rotates):
    batch = Batch.upload(build_metadata(two_steps((15, 2), (40, 1))[1], None), DEVICE, None)
    qkv, weights, angles = randn(3, 8, 24, dtype=dtype), randn(6, 24), randn(64, 24)
    cache = LayerCache(*torch.zeros(2, 2, SIZES.cache_tokens, 24, dtype=dtype, device=DEVICE))
    expected_cache, heads = copy.deepcopy(cache), qkv[:, :6].float()
    queries = pointwise.rotate_and_store(
        qkv.flatten(1), weights if norms else None, 1e-5, angles if rotates else None, cache, batch
    )
    if norms:
        heads = F.rms_norm(heads, [24], eps=1e-5) * weights
    if rotates:
        (low, high), (cos, sin) = heads.chunk(2, dim=2), angles[batch.positions, None].chunk(2, dim=2)
        heads = torch.cat((low * cos - high * sin, high * cos + low * sin), dim=2)
    expected_cache.store(batch.slots, heads[:, 4:], qkv[:, 6:])
    assert_close(queries, heads[:, :4], dtype)
    assert_close(cache.keys, expected_cache.keys, dtype)
    assert torch.equal(cache.values, expected_cache.values)


@every_dtype
@pytest.mark.parametrize(("group", "size", "window"), [(3, 24, None), (1, 64, 20)])
@pytest.mark.parametrize(
    "spans",
    [[(140, 1)], [(0, 1), (15, 1), (16, 1), (70, 1)], [(0, 23), (33, 1), (62, 70)], [(3, 1), (200, 5)]],
    ids=["split", "few", "mix", "guess"],
)
def test_attention_over_scattered_blocks(dtype, group, size, window, spans):
    first, plan = two_steps(*spans)
    cache = LayerCache(*torch.full((2, 2, SIZES.cache_tokens, size), torch.nan, dtype=dtype, device=DEVICE))
    for step in (first, plan):
        batch = Batch.upload(build_metadata(step, None), DEVICE, None)
        cache.store(batch.slots, *randn(2, len(batch.slots), 2, size))
    queries, params = randn(len(batch.slots), 2 * group, size, dtype=dtype), plain.AttentionParams(0.2, window)
    expected = plain.attend(queries.float(), LayerCache(cache.keys.float(), cache.values.float()), batch, params)
    tiling = attention.Tiling(2, 1) if len(queries) == len(plan) else attention.Tiling.for_prompts(2 * group, 2)
    tasks, merges = (torch.tensor(each.copy(), device=DEVICE) for each in tiling.divide(batch.host))
    inputs = Inputs(batch.tokens, batch.positions, batch.slots, batch.sampled, tasks, merges, batch.blocks)
    assert_close(attention.attend(queries, cache, inputs, tiling, params), expected, dtype)


@given(st.lists(st.tuples(st.integers(0, 9000), st.integers(1, 70)), min_size=1, max_size=40), st.integers(1, 32))
@settings(settings.get_profile("seeded"), suppress_health_check=list(HealthCheck))
def test_the_tasks_and_their_partial_results_fit_the_buffers_of_a_graph(spans, tile_tokens):
    lengths = np.array([new for _, new in spans])
    positions = np.concatenate([np.arange(cached, cached + new) for cached, new in spans])
    tiles = np.stack((lengths.cumsum() - lengths, lengths, lengths), axis=1)
    tiling = attention.Tiling(2, tile_tokens)
    tasks, merges = tiling.divide(BatchMetadata(*[positions] * 4, tiles, lengths))
    assert len(tasks) <= tiling.most_tasks(len(positions), len(spans)) and len(merges) == len(positions)
    places = [first + split for first, splits in merges.tolist() if splits > 1 for split in range(splits)]
    assert places == list(range(len(places))) and len(places) <= tiling.most_partials


def random_matrix(rows, columns, bits, group=32, has_minimums=False):
    scales = (randn(rows, columns // group) * 2**-bits).half().float()
    codes = torch.randint(2**bits, (rows, columns), dtype=torch.uint8, device=DEVICE)
    return QuantizedMatrix(bits, codes, scales, scales.abs() * 2 ** (bits - 1) if has_minimums else None)


@every_dtype
@pytest.mark.parametrize(
    "kind", [(4, 32, False), (4, 32, True), (5, 32, True), (6, 16, False), (8, 32, False)], ids=str
)
def test_a_quantized_matrix_gives_the_products_and_rows_of_its_weights(monkeypatch, dtype, kind):
    monkeypatch.setattr(linear, "MOST_FUSED_TOKENS", 3)
    matrix, bias = random_matrix(70, 576, *kind), randn(70, dtype=dtype)
    weight, packed = matrix.dequantize(), linear.pack((matrix[:50], matrix[50:]), bias, dtype)
    for tokens in 3, 1, 4:
        inputs = randn(tokens, 576, dtype=dtype)
        assert_close(packed.apply(inputs), F.linear(inputs.float(), weight, bias.float()), dtype)
    rows = torch.tensor([69, 0, 69], device=DEVICE)
    assert_close(packed.look_up(rows), weight[rows], dtype)


def test_parts_of_different_types_make_one_layer():
    parts, bias, inputs = (random_matrix(9, 64, 4), randn(5, 64), random_matrix(7, 64, 6, 16)), randn(21), randn(2, 64)
    expected = F.linear(inputs, torch.cat([as_float32(part) for part in parts]), bias)
    assert_close(linear.pack(parts, bias, torch.float32).apply(inputs), expected, torch.float32)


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


def engine_of(monkeypatch, fused, dtype=torch.float32, quantize=None, **config):
    monkeypatch.setattr(selection, "fused_path", lambda source, device: selection._on_cuda)
    options = EngineOptions(
        fused=fused, kv_cache_tokens=256, max_sequences=5, step_tokens=None if ON_GPU else 16, quantize=quantize
    )
    engine = build_engine(lambda: small_source(dtype=dtype, **config), word_tokenizer(), DEVICE, options)
    assert isinstance(engine.model, CudaModel) == fused
    engine.overlap = fused
    return engine


def test_the_whole_path_with_graphs_and_planning_ahead_gives_the_general_paths_tokens(monkeypatch):
    def serve(fused):
        engine = engine_of(monkeypatch, fused, model_type="qwen3", num_attention_heads=2, num_key_value_heads=1)
        spoil(engine.model)
        requests = [([5] * 14, 0, 6), ([6], 1, 4), ([7, 8], 0.7, 2)]
        requests += [(list(range(number, 9 * number)), 0.7, 30) for number in range(1, 6)] * ON_GPU
        for key, (prompt, temperature, length) in enumerate(requests):
            params = SamplingParams(length, temperature, top_p=0.9, ignore_eos=True)
            engine.add(EngineRequest(str(key), [prompt], params))
        return {choice: output.tokens for choice, output in finish(engine).items()}

    assert serve(fused=True) == serve(fused=False)


@slow_without_a_gpu
@pytest.mark.parametrize("quantize", ["int8", "int4"])
def test_a_model_that_is_quantized_as_it_loads_passes_its_check_and_generates(monkeypatch, quantize):
    engine = engine_of(monkeypatch, True, quantize=quantize, num_hidden_layers=1, tie_word_embeddings=True)
    assert isinstance(engine.model._layers[0].down, linear.QuantizedLinear)
    [output] = finish(engine, EngineRequest("a", [[5, 6]], SamplingParams(3, ignore_eos=True))).values()
    assert output.token_count == 3


@pytest.mark.slow
def test_every_kernel_compiles_for_turing_to_blackwell(tmp_path):
    environment = os.environ | {"TRITON_INTERPRET": "0", "TRITON_CACHE_DIR": str(tmp_path)}
    script = Path(__file__).with_name("compile_for_cuda.py")
    done = subprocess.run([sys.executable, script], env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    rows = [line.split() for line in done.stdout.splitlines()]
    kernels = {
        "_add_and_norm",
        "_gate",
        "_rotate_and_store",
        "_attend",
        "_combine",
        "_multiply",
        "_dequantize",
        "_draw",
    }
    # The most shared memory that one program may use, on the smallest cards that run each architecture's code.
    limits = {"75": 64 * 1024, "80": 99 * 1024, "90": 99 * 1024, "120": 99 * 1024}
    assert {(name, arch) for name, arch, _ in rows} == {(name, arch) for name in kernels for arch in limits}
    assert all(int(shared_bytes) <= limits[arch] for _, arch, shared_bytes in rows)


@slow_without_a_gpu
def test_guesses_are_verified_in_a_graph(monkeypatch):
    engine = engine_of(monkeypatch, fused=True, num_hidden_layers=1, num_attention_heads=2, num_key_value_heads=1)
    spoil(engine.model)

    def serve(prediction):
        params = SamplingParams(9, seed=1, ignore_eos=True, prediction=prediction)
        return finish(engine, EngineRequest("a", [[5] * 12], params))["a", 0]

    tokens = serve([]).tokens
    found = serve([*tokens[:5], tokens[5] ^ 1, *tokens[6:]])
    assert (found.tokens, found.accepted_guesses > 0, found.rejected_guesses > 0) == (tokens, True, True)


@needs_a_gpu
def test_a_step_never_makes_torch_wait_for_the_device(monkeypatch):
    engine = engine_of(monkeypatch, fused=True, dtype=torch.bfloat16)
    biased = SamplingParams(9, top_k=5, top_p=0.9, logit_bias={3: 1.0}, ignore_eos=True)
    engine.add(EngineRequest("a", [[5] * 20], biased))
    engine.add(EngineRequest("b", [[6]], SamplingParams(4, temperature=0, repetition_penalty=1.2, ignore_eos=True)))
    torch.cuda.set_sync_debug_mode("error")
    try:
        assert sum(len(engine.step().outputs) for _ in range(12)) == 13
    finally:
        torch.cuda.set_sync_debug_mode("default")
