"""The CPU's traced programs and their kernels, against transformers."""

import os
import platform
import tempfile
from array import array
from types import FunctionType
from unittest.mock import Mock

import numba
import numpy as np
import pytest
import torch
from numba.core.codegen import get_host_cpu_features
from transformers import AutoModelForCausalLM
from transformers.models.llama.modeling_llama import LlamaMLP

from benchmarks.models import FAMILIES, SMOL
from inference.interface.backend import EngineRequest
from inference.interface.errors import ModelError
from inference.interface.options import EngineOptions
from inference.interface.params import SamplingParams
from inference.kernels.cpu import target, thread_pool
from inference.local.loading import load_engine
from inference.models.checkpoint import locate
from inference.models.hardware import choose_dtype
from inference.runners.cpu.runner import CpuRunner
from inference.runners.cpu.translations import TRANSLATIONS
from inference.scheduler.plan import Plan
from tests.inference.kernels.invariance import assert_batching_changes_no_bit
from tests.inference.kernels.processors import COMPILE_SCRIPT, run_for_processor
from tests.inference.rigs import SIZES, assert_close, engine_of, small_source, spoil, two_steps

ODD = {"hidden_size": 72, "intermediate_size": 100, "head_dim": 72, "num_attention_heads": 6}
SHAPES = {
    "biased": {"attention_bias": True, "mlp_bias": True, **ODD},
    "normed": {"model_type": "qwen3", "num_key_value_heads": 4},
    "windowed": {"model_type": "mistral", "sliding_window": 20, "num_key_value_heads": 1},
    "capped": FAMILIES["gemma2"],
    "experts with sinks": FAMILIES["gpt-oss"] | ODD,
}
# Beside the usual families: layer norms and learned positions, two kinds of interleaved RoPE, and groups of experts.
TRACED = FAMILIES | {name: {"model_type": name} for name in ("gpt2", "glm4", "cohere")}
TRACED["groups"] = FAMILIES["glm4-moe"] | {"n_routed_experts": 8, "n_group": 2}
# The dtypes that the model is converted to, in order. "widened" computes in float32, with weights stored as bfloat16.
DTYPES = {"float32": [torch.float32], "widened": [torch.bfloat16, torch.float32], "bfloat16": [torch.bfloat16]}


def prepare(source, dtype=torch.float32):
    model = engine_of(source, dtype=str(dtype).removeprefix("torch."), kv_cache_tokens=64).model
    assert isinstance(model, CpuRunner)
    model.allocate(SIZES)
    spoil(model)
    return model


def in_transformers(source, span):
    source.set_attn_implementation("eager")
    return source(torch.tensor([span.sequence.tokens])).logits[0, -1:]


@pytest.mark.parametrize("family", TRACED)
def test_a_familys_program_gives_transformers_logits(family):
    source, (first, second) = small_source(**TRACED[family]), two_steps((40, 1), (0, 60), (17, 20))
    model = prepare(source)
    model.run(first)
    assert_close(model.run(second), torch.cat([in_transformers(source, span) for span in second]), torch.float32)


@pytest.mark.parametrize("dtypes", DTYPES)
@pytest.mark.parametrize("shape", ["biased", "normed", "windowed"])
def test_each_kernel_matches_torch_at_the_edges_of_tiles_and_blocks(shape, dtypes):
    source = small_source(initializer_range=0.05, **SHAPES[shape])
    for dtype in DTYPES[dtypes]:
        for parameter in source.parameters():
            parameter.copy_(parameter.to(dtype))
    model = prepare(source, dtype)
    assert (model.model.body.embed_tokens.table.product.packed.weights.data.itemsize == 4) == (dtypes == "float32")
    for cached, new in [*((0, rows) for rows in range(1, 8)), (15, 1), (16, 1), (9, 49), (250, 30), (300, 1)]:
        first, (span,) = two_steps((cached, new))
        for plan in filter(None, (first, Plan([span]))):
            logits = model.run(plan)
        assert_close(logits, in_transformers(source, span), dtype)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("shape", SHAPES)
def test_no_bit_of_a_result_depends_on_chunking_batching_or_threads(shape, dtype):
    model = prepare(small_source(**SHAPES[shape]), dtype)
    assert_batching_changes_no_bit(model)


def test_a_window_has_its_own_blocks_and_reads_none_from_before_it():
    source, (first, (span,)) = small_source(**FAMILIES["gemma3"]), two_steps((100, 3))
    model, sequence = prepare(source), span.sequence
    sequence.window_blocks = array("q", range(len(sequence.blocks)))
    model.run(first)
    sequence.window_blocks[:4] = array("q", [100] * 4)  # a block that holds NaN
    assert_close(model.run(Plan([span])), in_transformers(source, span), torch.float32)


def test_a_model_with_an_operator_that_programs_lack_runs_its_modules_on_the_same_products():
    source, (_, (span,)) = small_source(hidden_act="mish"), two_steps((0, 20))
    model = engine_of(source, dtype="float32", kv_cache_tokens=64).model
    assert model.description == f"general path, {target.NAME} kernels"
    model.allocate(SIZES)
    assert_close(model.run(Plan([span])), in_transformers(source, span), torch.float32)


def test_a_model_that_mixes_tokens_outside_attention_is_not_traced(monkeypatch):
    monkeypatch.setattr(LlamaMLP, "forward", lambda self, x: x + x.flip(1))
    assert engine_of(small_source(), kv_cache_tokens=64).model.description.startswith("general path")


def test_a_wrong_program_stops_the_start(monkeypatch):
    monkeypatch.setitem(TRANSLATIONS, "silu", TRANSLATIONS["tanh"])
    with pytest.raises(ModelError, match="fail their check"):
        prepare(small_source(initializer_range=0.1))


def test_the_check_accepts_either_side_of_a_tie_between_experts_but_not_a_worse_expert(monkeypatch):
    source = small_source(**FAMILIES["mixtral"] | {"num_local_experts": 8, "initializer_range": 0.1})
    with monkeypatch.context() as patch:
        top = TRANSLATIONS["topk"]
        patch.setitem(TRANSLATIONS, "topk", lambda *arguments: [each[:, [0, 0]] for each in top(*arguments)])
        with pytest.raises(ModelError, match="fail their check"):
            prepare(source)
    for layer in source.model.layers:
        layer.mlp.gate.weight.zero_()
    assert torch.zeros(8).topk(2).indices.sort().values.tolist() != [0, 1]  # which the kernels choose
    prepare(source)


def test_a_stalled_threads_task_is_computed_by_another_thread():
    class Stalled(thread_pool.ThreadPool):
        def run(self, kernel, phases, *arguments):
            progress = np.zeros((phases, 2, thread_pool.LINE_WORDS), np.int32)
            # Thread 1 has taken the sixth of the second phase's ten tasks, which look up embeddings, and never
            # finishes it.
            progress[1, 1, [thread_pool.TAKEN, thread_pool.RUNNING]] = 1, 5 + 1
            kernel(thread_pool.ThreadState(0, progress, np.zeros(thread_pool.LINE_WORDS, np.int64)), *arguments)

    source, (_, plan) = small_source(), two_steps((0, 10))
    model = prepare(source)
    model._pool = Stalled(2)
    assert torch.equal(model.run(plan), prepare(source).run(plan))


def test_a_token_outside_the_vocabulary_is_refused():
    _, plan = two_steps((0, 1))
    plan.spans[0].sequence.tokens[0] = 10**6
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
