"""Launches each kernel on an 8B model's shapes, with a driver that has no device, and prints what Triton compiles."""

from types import SimpleNamespace

import numpy as np
import torch
import triton
from inference.kernels.attention import AttentionParams, LayerCache
from triton.backends.compiler import GPUTarget
from triton.runtime import JITFunction

from inference.kernels.cuda import attention, draws, linear, pointwise
from inference.kernels.cuda.inputs import Inputs
from inference.kernels.quantized import QuantizedMatrix


def only_compile(kernel, *arguments, run=JITFunction.run, **options):
    compiled = run(kernel, *arguments, **options | {"warmup": True})
    assert compiled.asm["cubin"]
    assert set(kernel.do_not_specialize) <= set(kernel.arg_names)  # Triton ignores a name that it does not know
    print(kernel.__name__, compiled.metadata.target.arch, compiled.metadata.shared)


def launch_all(dtype, tokens):
    inputs = Inputs(*torch.zeros(7, tokens, dtype=torch.int64).repeat(1, 2))
    cache = LayerCache(*torch.empty(2, 8, 32, 128, dtype=dtype))

    def rows(width):
        return torch.empty(tokens, width, dtype=dtype)

    pointwise.add_and_norm(rows(4096).float(), rows(4096), torch.empty(4096), 1e-5)
    pointwise.gate(rows(2 * 14336))
    extras = (torch.empty(40, 128), 1e-5, None) if tokens == 1 else (None, 1e-5, torch.empty(9, 128))
    queries = pointwise.rotate_and_store(rows(48 * 128), *extras, cache, inputs)
    tiling = attention.Tiling(8, 1) if tokens == 1 else attention.Tiling.for_prompts(32, 8)
    attention.attend(queries, cache, inputs, tiling, AttentionParams(0.1))
    draws.draw(torch.empty(1, 128256), np.zeros((1, 4), np.float32), np.zeros(1, np.int64))
    # The widest panels and the most planes take the most shared memory.
    for bits, group in [(4, 32), (6, 16)] if tokens == 1 else [(5, 32), (8, 32)]:
        scales = torch.ones(128, 8192 // group)
        matrix = QuantizedMatrix(bits, torch.zeros(128, 8192, dtype=torch.uint8), scales, scales if bits == 5 else None)
        packed = linear.pack((matrix,), None, dtype)
        packed.apply(rows(8192))
        packed.look_up(inputs.tokens)


JITFunction.run = only_compile
for arch in (75, 80, 90, 120):
    driver = SimpleNamespace(
        get_current_target=lambda arch=arch: GPUTarget("cuda", arch, 32),
        get_current_device=lambda arch=arch: arch,
        get_current_stream=lambda device: 0,
    )
    triton.runtime.driver.set_active(driver)
    for tokens in (1, linear.MOST_FUSED_TOKENS):
        launch_all(torch.bfloat16 if arch >= 80 else torch.float16, tokens)
