"""Launches each kernel on an 8B model's shapes, with a driver that has no device, and prints what Triton compiles."""

from types import SimpleNamespace

import numpy as np
import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.runtime import JITFunction

from inference.kernels.attention import AttentionParams, LayerCache
from inference.kernels.cuda import attention, pointwise
from inference.kernels.transfers import Batch
from inference.scheduler.metadata import BatchMetadata


def only_compile(kernel, *arguments, run=JITFunction.run, **options):
    compiled = run(kernel, *arguments, **options | {"warmup": True})
    assert compiled.asm["cubin"]
    assert set(kernel.do_not_specialize) <= set(kernel.arg_names)  # Triton ignores a name that it does not know
    print(kernel.__name__, compiled.metadata.target.arch, compiled.metadata.shared)


def launch_all(dtype, decodes):
    query_tiles = np.array([(row, 1 if row < decodes else 2, 0) for row in range(decodes + 1)])
    batch = Batch.upload(
        BatchMetadata(*[np.zeros(decodes + 2, np.int64)] * 4, query_tiles, query_tiles[0]), torch.device("cpu"), None
    )
    cache = LayerCache(*torch.empty(2, 8, 32, 128, dtype=dtype))

    def rows(width):
        return torch.empty(decodes + 2, width, dtype=dtype)

    pointwise.add_and_norm(rows(4096).float(), rows(4096), torch.empty(4096), 1e-5)
    pointwise.gate(rows(2 * 14336))
    extras = (torch.empty(40, 128), 1e-5, None) if decodes == 1 else (None, 1e-5, torch.empty(9, 128))
    queries = pointwise.rotate_and_store(rows(48 * 128), *extras, cache, batch)
    attention.attend(queries, cache, batch, AttentionParams(0.1))


JITFunction.run = only_compile
for arch in (75, 80, 90, 120):
    driver = SimpleNamespace(
        get_current_target=lambda arch=arch: GPUTarget("cuda", arch, 32),
        get_current_device=lambda arch=arch: arch,
        get_current_stream=lambda device: 0,
    )
    triton.runtime.driver.set_active(driver)
    for decodes in (1, 100):
        launch_all(torch.bfloat16 if arch >= 80 else torch.float16, decodes)
