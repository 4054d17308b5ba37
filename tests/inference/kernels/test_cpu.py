"""The CPU kernels against plain torch. A step of one layer leaves each kernel's result in the runner's buffers."""

import copy
import os
import platform
import tempfile
from types import FunctionType
from unittest.mock import Mock

import numba
import numpy as np
import pytest
import torch
import torch.nn.functional as F
from inference.models.llama import weights_of
from numba.core.codegen import get_host_cpu_features
from transformers import AutoModelForCausalLM

from benchmarks.models import SMOL
from inference.interface.backend import EngineRequest
from inference.interface.options import EngineOptions
from inference.interface.params import SamplingParams
from inference.kernels.cpu import target, thread_pool
from inference.kernels.cpu.memory import as_tensor
from inference.local.loading import load_engine
from inference.models.checkpoint import locate
from inference.models.hardware import choose_dtype
from inference.runners.cpu import CpuModel
from inference.scheduler.plan import Span
from tests.inference.kernels.processors import COMPILE_SCRIPT, run_for_processor
from tests.inference.rigs import SIZES, assert_close, small_source, spoil, two_steps

ODD = {"hidden_size": 72, "intermediate_size": 100, "head_dim": 96, "num_attention_heads": 6}
SHAPES = {
    "biased": {"attention_bias": True, "mlp_bias": True, **ODD},
    "normed": {"model_type": "qwen3", "num_key_value_heads": 4},
    "windowed": {"model_type": "mistral", "sliding_window": 20, "num_key_value_heads": 1},
}
# The dtypes that the model is converted to, in order. "widened" computes in float32, with weights stored as bfloat16.
DTYPES = {"float32": [torch.float32], "widened": [torch.bfloat16, torch.float32], "bfloat16": [torch.bfloat16]}


def prepare(source):
    model = CpuModel(weights_of(copy.deepcopy(source)))
    model.allocate(SIZES)
    spoil(model)
    return model


def in_torch(source, tokens):
    """What the runner's buffers should hold for a sequence's tokens."""
    layer, found = source.model.layers[0], {}
    for name, module in {"attended": layer.self_attn.o_proj, "gated": layer.mlp.down_proj}.items():
        module.register_forward_hook(lambda _, inputs, __, name=name: found.update({name: inputs[0][0]}))
    layer.register_forward_hook(lambda _, __, output: found.update(residual=output[0]))
    found["logits"] = source(torch.tensor([tokens])).logits[0]
    normed = layer.input_layernorm(F.embedding(torch.tensor(tokens), source.model.embed_tokens.weight))
    found["values"] = layer.self_attn.v_proj(normed)
    return found


@pytest.mark.parametrize("dtypes", DTYPES)
@pytest.mark.parametrize("shape", SHAPES)
def test_each_kernel_matches_torch_at_the_edges_of_tiles_and_blocks(shape, dtypes):
    source = small_source(num_hidden_layers=1, initializer_range=0.1, **SHAPES[shape])
    for dtype in DTYPES[dtypes]:
        source.to(dtype)
    model = prepare(source)
    assert (model._weights.qkv.panels.itemsize == 4) == (dtypes == "float32")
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
def test_no_bit_of_a_result_depends_on_chunking_batching_or_threads(shape, dtype):
    model = prepare(small_source(dtype=dtype, **SHAPES[shape]))
    first, second = two_steps((299, 1), (5, 270), (0, 1), (31, 2))
    alone = [model.run([Span(span.sequence, 0, span.end, True)]).clone() for span in second]
    model._pool = thread_pool.ThreadPool(5)
    model.allocate(SIZES)
    model.run(first)
    assert torch.equal(model.run(second), torch.cat(alone))


def test_a_stalled_threads_task_is_computed_by_another_thread():
    class Stalled(thread_pool.ThreadPool):
        def run(self, kernel, phases, *arguments):
            progress = np.zeros((phases, 2, thread_pool.LINE_WORDS), np.int32)
            # Thread 1 has taken the sixth of the first phase's ten tasks, and never finishes it.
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


def test_auto_computes_in_bfloat16_only_with_the_instructions_for_it():
    expected = torch.bfloat16 if target.NAME == "AVX-512 BF16" else torch.float32
    assert choose_dtype("auto", torch.bfloat16, torch.device("cpu")) == expected
    assert os.environ.get("EXPECTED_KERNELS", target.NAME) == target.NAME


def add_one(number):
    return number + 1


def test_a_change_to_any_kernel_file_invalidates_the_cache(monkeypatch, tmp_path):
    def is_read_from_cache(sources):
        monkeypatch.setattr(target, "SOURCES", sources)
        kernel = target.entry(FunctionType(add_one.__code__, {"__name__": "builtins"}))
        assert kernel(1) == 2
        return bool(kernel.stats.cache_hits)

    monkeypatch.setattr(numba.config, "CACHE_DIR", str(tmp_path))
    assert [is_read_from_cache(sources) for sources in ("old", "old", "new")] == [False, True, False]


def test_a_kernel_runs_uncached_when_no_folder_is_writable(monkeypatch, caplog):
    monkeypatch.setattr(tempfile, "TemporaryFile", Mock(side_effect=PermissionError))  # how Numba tests a folder
    assert target.entry(lambda number: number + 1)(1) == 2
    assert "NUMBA_CACHE_DIR" in caplog.text


@pytest.mark.slow
@pytest.mark.parametrize(
    ("kernels", "name", "features"), [("portable", "generic", ""), ("AVX2", "haswell", "+avx2,+fma")]
)
def test_the_kernels_are_right_on_older_processors(tmp_path, kernels, name, features):
    if features and "+avx2" not in get_host_cpu_features():
        pytest.skip("this processor cannot run AVX2")
    tests = "(matches_torch and biased and bfloat16) or auto_computes"
    arguments = "-m", "pytest", "-p", "no:cacheprovider", __file__, "-k", tests
    assert "2 passed" in run_for_processor(name, features, tmp_path, *arguments, EXPECTED_KERNELS=kernels)


@pytest.mark.slow
def test_the_kernels_compile_for_arm_with_ordered_atomics(tmp_path):
    triples = "aarch64-unknown-linux-gnu", "arm64-apple-darwin"
    assembly = run_for_processor("generic", "", tmp_path, "-m", COMPILE_SCRIPT, *triples)
    assert {"fmla", "fmla.4s"} <= set(assembly.split())  # vector multiply-adds, in Linux's and in Apple's syntax
    assert {"ldar", "ldaxr", "stlxr"} <= set(assembly.split())  # acquiring loads and releasing stores
    assert "llvm.x86" not in assembly


@pytest.mark.slow
@pytest.mark.skipif(platform.machine() != "x86_64", reason="Numba compiles only for this machine's architecture")
def test_the_kernels_compile_for_avx512_bf16(tmp_path):
    assembly = run_for_processor("cooperlake", "+avx512f,+avx512bf16", tmp_path, "-m", COMPILE_SCRIPT)
    assert {"vdpbf16ps", "vcvtneps2bf16"} <= set(assembly.split())


@pytest.mark.slow
def test_bfloat16_logits_are_as_close_to_float32_as_transformers_own(tokenizer):
    prompt = tokenizer.encode("Water boils at a lower temperature on a mountain, because the air").ids
    with torch.inference_mode():
        exact, theirs = (
            AutoModelForCausalLM.from_pretrained(locate(SMOL), dtype=dtype)(torch.tensor([prompt])).logits[0, -1]
            for dtype in (torch.float32, torch.bfloat16)
        )
        engine, _ = load_engine(EngineOptions(SMOL, device="cpu", dtype="bfloat16", kv_cache_tokens=64))
        assert engine.model.description.startswith("fused")
        engine.add(EngineRequest("a", [prompt], SamplingParams()))
        ours = engine.model.run(engine.scheduler.plan())[0]
    assert (ours - exact).std() <= (theirs - exact).std()
