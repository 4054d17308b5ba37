"""compile_for_cuda.py ARCH KILOBYTES: launches each kernel on real models' shapes, with a driver that has no device.

It prints the name and the shared memory of each kernel that Triton compiles.
"""

import sys
from types import SimpleNamespace

import numpy as np
import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.runtime import JITFunction

from inference.kernels.cuda import adapters, draws, penalties
from inference.kernels.cuda.attention import Attention
from inference.kernels.cuda.card import Card
from inference.kernels.cuda.inputs import Inputs, Schedule
from inference.kernels.cuda.kernels import CudaKernels
from inference.kernels.cuda.recurrent import CudaRecurrence
from inference.kernels.interface import AttentionSpec, CacheSpec, ConvolutionSpec, ScanSpec
from inference.kernels.penalties import Penalties
from inference.kernels.plain.attention import LayerCache
from inference.kernels.plain.recurrent import States
from inference.kernels.quantized import QuantizedMatrix

ARCH, KILOBYTES = map(int, sys.argv[1:])
CARD, DTYPE = Card(divmod(ARCH, 10), KILOBYTES * 1024, 132), torch.bfloat16 if ARCH >= 80 else torch.float16
SPECS = [
    AttentionSpec(32, CacheSpec(8, 128, 128), 0.1),  # Llama
    AttentionSpec(64, CacheSpec(8, 64, 64, 128), 0.1, sinks=torch.zeros(64)),  # gpt-oss
    AttentionSpec(8, CacheSpec(4, 128, 128, 1024), 0.1, looks_ahead=True),  # Gemma 3 with images
    *[
        AttentionSpec(8, CacheSpec(4, 256, 256, 1024), 0.1, softcap=50.0),  # Gemma 2
        AttentionSpec(32, CacheSpec(4, 512, 512), 0.1),  # Gemma 4, which cannot run in Turing's float16
    ]
    * (ARCH >= 80),
]


def only_compile(kernel, *arguments, run=JITFunction.run, **options):
    compiled = run(kernel, *arguments, **options | {"warmup": True})
    assert compiled.asm["cubin"]
    assert set(kernel.do_not_specialize) <= set(kernel.arg_names)  # Triton ignores a name that it does not know
    print(kernel.__name__, compiled.metadata.shared)


def empty(*shape):
    return torch.empty(shape, dtype=DTYPE)


def quantized(bits, group, levels=None):
    scales, codes = torch.ones(256, 4096 // group), torch.zeros(256, 4096, dtype=torch.uint8)
    return QuantizedMatrix(bits, codes, scales, scales if bits == 5 else None, levels=levels)


JITFunction.run = only_compile
target = GPUTarget("cuda", ARCH, 32)
triton.runtime.driver.set_active(
    SimpleNamespace(get_current_target=lambda: target, get_current_device=lambda: 0, get_current_stream=lambda _: 0)
)
numbers, kernels = torch.zeros(2, dtype=torch.int64), CudaKernels(torch.device("cpu"), DTYPE)
kernels.card = CARD
for spec in SPECS:
    keys, cache = empty(2, spec.cache.heads, spec.cache.key_size), LayerCache.allocate(spec.cache, 32, DTYPE, "cpu")
    step = cache, Inputs._make([numbers] * len(Inputs._fields)), Schedule(*[numbers] * 3)
    Attention(spec, DTYPE, CARD)(empty(2, spec.heads, spec.cache.key_size), keys, keys, *step)
# Qwen3.5's layers, and then Nemotron's scan.
states = States([ConvolutionSpec(8192, 4), ScanSpec(16, 128, 32, 128), ScanSpec(8, 128, 64, 64)], 1, "cpu")
recurrence = CudaRecurrence(states, step[1])
recurrence.convolve(empty(2, 8192), empty(8192, 4), empty(8192))
for key_heads, heads, size in (16, 32, 128), (8, 64, 64):
    keys, factors = torch.empty(2, key_heads, 128), torch.empty(2, heads)
    recurrence.scan(keys, keys, empty(2, heads, size), factors, factors, size == 128)
draws.draw(torch.empty(1, 128256), np.zeros((1, 4), np.float32), np.zeros(1, np.int64))
draws.least_kept(torch.empty(1, 128256), np.ones((1, 4), np.float32))
seen = torch.zeros(2, 300, 2, dtype=torch.int32)
penalties.penalize(torch.empty(1, 128256), Penalties(seen, np.zeros((1, 5), np.int64), np.ones((1, 3))), numbers)
for tokens, dtype in (2, DTYPE), (400, DTYPE), *[(2, torch.float8_e4m3fn)] * CARD.has_fp8:
    scales = None if dtype == DTYPE else torch.ones(256)
    adapters.adapt(empty(tokens, 4096).to(dtype), empty(tokens, 256), numbers, range(3), 256, DTYPE, scales)
# The widest panels and the most planes take the most shared memory.
for tokens, matrix in (1, quantized(6, 16)), (64, quantized(5, 32)), (64, quantized(8, 128, "fp8")):
    packed = kernels.pack((matrix,), None)
    packed.multiply(empty(tokens, 4096), DTYPE)
    packed.look_up(numbers)
for tokens, matrix in (
    *((tokens, empty(256, 4096)) for tokens in (2, 40, 400)),
    (2, quantized(4, 32, "fp4")),
    (400, quantized(4, 32, "iq4")),
):
    kernels.pack_experts((matrix,), None, 4).multiply(empty(tokens, 1, 4096), numbers.repeat(tokens, 1), False)
