"""The CPU's integer kernels, against products in float64 with the weights that the `gguf` package decodes."""

import os
import platform
from dataclasses import replace

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from numba.core.codegen import get_host_cpu_features

from benchmarks import gguf_files
from inference.kernels.cpu import integers, staging, target
from inference.kernels.cpu.kernels import CpuKernels, Workspace
from inference.kernels.cpu.memory import zeros
from inference.kernels.cpu.program import Program
from inference.kernels.cpu.thread_pool import ThreadPool
from inference.kernels.quantized import GROUP, QuantizedMatrix, as_float32, quantize
from inference.weights.gguf.blocks import DECODERS
from inference.weights.gguf.file import FLOATS
from tests.inference.kernels.processors import COMPILE_SCRIPT, run_for_processor

INPUTS = 768


def run(parts, x, threads=1):
    """Returns the product, the weights as they are looked up, and x as the kernel has rounded it."""
    product, width = CpuKernels(torch.float32).pack(parts, None, is_table=True), x.shape[1]
    packed, work, padded = product.packed, Workspace(threads, len(x), zeros), F.pad(x, (0, GROUP), value=torch.nan)
    out = zeros((len(x), packed.padded_outputs), np.float32)
    Program([*work.stage(packed, padded.numpy()), work.multiply(packed, out)]).run(ThreadPool(threads), len(x))
    if "records" in packed.forms:  # this is right only if the rows are one band
        records = torch.from_numpy(work.staged(packed).records).view(-1, len(x), integers.RECORD_BYTES).transpose(0, 1)
        x = records[..., :GROUP].view(torch.int8) * records[..., integers.SCALE : integers.SUM].view(torch.float32)
    weights = product.look_up(torch.arange(parts[0].shape[0]))
    return torch.from_numpy(out[:, packed.columns]), weights, x.flatten(1)[:, :width]


def random_matrix(kind, outputs):
    """A matrix as Reins decodes it, and its weights as the `gguf` package does."""
    data = gguf_files.encode(0.1 * torch.randn(outputs, INPUTS), kind)
    weights = gguf_files.decode(data, kind)
    if kind in FLOATS:
        return weights, weights
    return DECODERS[kind](
        torch.from_numpy(data).view(outputs, INPUTS // (256 if "K" in kind or "XS" in kind else 32), -1)
    ), weights


def assert_is_product(found, x, weights):
    x, weights = x.double(), weights.double()
    assert ((found - x @ weights.T).abs() <= 2e-6 * x.abs().sum(dim=1, keepdim=True) * weights.abs().max()).all()


@pytest.fixture(autouse=True)
def seed():
    torch.manual_seed(0)


@pytest.mark.parametrize("kind", [*gguf_files.QUANTIZED, *FLOATS])
def test_each_type_is_decoded_packed_and_multiplied_without_loss(kind):
    (matrix, weights), x = random_matrix(kind, 75), torch.randn(5, INPUTS)
    found, looked_up, rounded = run((matrix,), x)
    assert torch.equal(as_float32(matrix), weights) and torch.equal(looked_up, weights)
    assert_is_product(found, x if kind in FLOATS else rounded, weights)
    largest = x.unflatten(1, (-1, GROUP)).abs().amax(dim=2).repeat_interleave(GROUP, dim=1)
    assert ((rounded - x).abs() <= largest * (1.001 if integers.BOUNDS_PAIRS else 0.501) / 127).all()


@pytest.mark.parametrize("kind", gguf_files.QUANTIZED)
def test_the_largest_codes_and_activations_do_not_saturate(kind):
    matrix, _ = random_matrix(kind, 32)
    patterns = torch.tensor([[1, 1], [1, 0], [0, 1], [0, 0]]).repeat(8, INPUTS // 2)
    matrix = replace(matrix, codes=(patterns * (2**matrix.bits - 1)).to(torch.uint8))
    # A pair of equal values rounds to 64 and 64 if pairs are bounded, which is the most that 16 bits can take.
    pairs = torch.tensor([[1, 1], [1, -1], [1, 0], [0.999, 0.001], [0, 0]]).repeat(1, INPUTS // 2)
    x = torch.cat([pairs * size for size in (1, -1, 1e20, -1e-20)])
    found, _, rounded = run((matrix,), x)
    assert_is_product(found, rounded, matrix.dequantize())
    torch.testing.assert_close(
        rounded / x.abs().amax(1, True).clamp(1e-30), x / x.abs().amax(1, True).clamp(1e-30), atol=0.01, rtol=0
    )


@pytest.mark.parametrize(
    ("bits", "inputs", "group", "has_minimums", "levels"),
    [
        (4, 256, 32, True, None),
        (4, 256, 64, False, None),
        (4, 256, 128, True, None),
        (8, 72, 72, True, None),
        (8, 256, 128, False, "fp8"),
        (8, 40, 40, False, "fp8"),
        (4, 256, 32, False, "fp4"),
    ],
)
def test_factors_that_float16_cannot_hold_lose_nothing(bits, inputs, group, has_minimums, levels):
    codes, shape = torch.randint(2**bits, (45, inputs), dtype=torch.uint8), (45, inputs // group)
    codes[codes % 128 == 127] = 0  # FP8's NaN
    scales = 2.0 ** torch.randint(-40, -20, shape) if levels == "fp4" else 1e-7 * torch.rand(shape)
    minimums = scales * torch.randint(2**bits, shape) if has_minimums else None
    matrix = QuantizedMatrix(bits, codes, scales, minimums, levels=levels)
    found, looked_up, rounded = run((matrix,), torch.randn(5, inputs))
    assert torch.equal(looked_up, matrix.dequantize())
    assert_is_product(found, rounded, matrix.dequantize())


@pytest.mark.parametrize("kind", ["Q4_0", "F32"])
@pytest.mark.parametrize("choices", [1, 2])
def test_an_experts_result_is_that_of_its_matrix_alone(kind, choices):
    experts, outputs, kernels = 5, 40, CpuKernels(torch.float32)
    parts, bias = [random_matrix(kind, experts * outputs)[0] for _ in range(2)], torch.randn(experts, 2 * outputs)
    # Expert 0 gets no token, and expert 4 more than a band.
    x, chosen = torch.randn(60, choices, INPUTS), torch.stack((torch.randint(1, 4, (60,)), torch.full((60,), 4)), 1)
    found = kernels.pack_experts(tuple(parts), bias, experts).multiply(x, chosen, False)
    for expert in range(1, experts):
        alone = kernels.pack(tuple(part[expert * outputs : (expert + 1) * outputs] for part in parts), bias[expert])
        assert torch.equal(found[chosen == expert], alone.multiply(x.expand(-1, 2, -1)[chosen == expert], x.dtype))


def test_scales_at_the_ends_of_float16_are_read_exactly():
    scales = torch.tensor([0, 2**-24, -(2**-15), 2**-14, 65504, -65504]).repeat(32, 4)
    matrix = QuantizedMatrix(8, torch.randint(256, (32, INPUTS), dtype=torch.uint8), scales)
    assert torch.equal(run((matrix,), torch.ones(1, INPUTS))[1], matrix.dequantize())


@pytest.mark.parametrize("value", [torch.nan, torch.inf])
def test_an_activation_that_is_not_finite_spoils_its_own_row_and_no_other(value):
    x = torch.randn(3, INPUTS)
    x[1, 41] = value
    found = run((random_matrix("Q4_0", 32)[0],), x)[0]
    assert found.isfinite().sum(dim=1).tolist() == [32, 0, 32]


def test_no_bit_of_a_mixed_layers_result_depends_on_the_batch_or_the_threads():
    parts = tuple(random_matrix(kind, 20)[0] for kind in [*gguf_files.QUANTIZED, *FLOATS])
    x = torch.randn(2 * staging.BAND_ROWS + 5, INPUTS)
    together = run(parts, x, threads=3)[0]
    for rows in slice(0, 1), slice(40, 56), slice(len(x) - 1, None):
        # Unquantized parts have other kernels when they are alone.
        alone = [run((part, parts[0]), x[rows])[0][:, :20] for part in parts]
        assert torch.equal(together[rows], torch.cat(alone, dim=1))


@pytest.mark.parametrize(("bits", "peer"), [(8, "Q8_0"), (4, "Q4_0")])
def test_quantizing_loses_no_more_than_ggufs_type_of_that_size(bits, peer):
    weight = 0.1 * torch.randn(64, INPUTS) * torch.rand(64, INPUTS)
    weight[0, :GROUP] = 0
    ours, theirs = quantize(weight, bits), gguf_files.decode(gguf_files.encode(weight, peer), peer)
    assert torch.equal(ours.scales.half().float(), ours.scales) and not ours.dequantize()[0, :GROUP].any()
    assert (ours.dequantize() - weight).norm() < (theirs - weight).norm()


def test_the_kernels_are_those_of_this_processor():
    assert os.environ.get("EXPECTED_KERNELS", target.INTEGER_NAME) == target.INTEGER_NAME
    assert (target.INTEGER_NAME in ("AVX2", "AVX-512")) == integers.BOUNDS_PAIRS


@pytest.mark.slow
@pytest.mark.parametrize(
    ("kernels", "name", "features"), [("portable", "generic", ""), ("AVX2", "haswell", "+avx2,+fma,+f16c")]
)
def test_the_kernels_are_right_on_older_processors(tmp_path, kernels, name, features):
    if features and "+avx2" not in get_host_cpu_features():
        pytest.skip("this processor cannot run AVX2")
    arguments = "-m", "pytest", "-p", "no:cacheprovider", __file__, "-m", "not slow"
    assert " passed" in run_for_processor(name, features, tmp_path, *arguments, EXPECTED_KERNELS=kernels)


@pytest.mark.slow
@pytest.mark.skipif(platform.machine() != "x86_64", reason="Numba compiles only for this machine's architecture")
@pytest.mark.parametrize(
    ("name", "features", "register"),
    [("cascadelake", "+avx512f,+avx512bw,+avx512vnni", "zmm"), ("alderlake", "+avx2,+f16c,+avxvnni", "ymm")],
)
def test_the_kernels_compile_for_vnni(tmp_path, name, features, register):
    assembly = run_for_processor(name, features, tmp_path, "-m", COMPILE_SCRIPT, QUANTIZE="int4")
    assert any("vpdpbusd" in line and register in line for line in assembly.splitlines())
    assert "vpmaddubsw" not in assembly


@pytest.mark.slow
def test_the_kernels_compile_for_arm(tmp_path):
    assembly = run_for_processor(
        "generic", "", tmp_path, "-m", COMPILE_SCRIPT, "aarch64-unknown-linux-gnu", QUANTIZE="int4"
    )
    assert "scvtf" in assembly and "llvm.x86" not in assembly
