"""Compiles the CPU kernels in bfloat16 without running them, and prints their assembly.

NUMBA_CPU_NAME and NUMBA_CPU_FEATURES choose the code that is generated. Each argument is an LLVM triple to compile that
code for. With no argument, the assembly is for Numba's own target. QUANTIZE chooses the kernels of a quantized model.
"""

import os
import sys

import numba
import numpy as np
import torch
from inference.models.llama import weights_of
from llvmlite import binding

from inference.kernels.cpu import draws, thread_pool
from inference.models import streaming
from inference.runners.cpu import CpuModel
from tests.inference.rigs import SIZES, small_source, two_steps


def only_compile(pool, kernel, phases, *arguments):
    thread = thread_pool.ThreadState(0, np.zeros((1, 1, 1), np.int32), np.zeros(1, np.int64))
    signature = tuple(map(numba.typeof, (thread, *arguments)))
    kernel.compile(signature)
    if not sys.argv[1:]:
        print(kernel.inspect_asm(signature))
    for triple in sys.argv[1:]:
        machine = binding.Target.from_triple(triple).create_target_machine(codemodel="small")
        module = binding.parse_assembly(kernel.inspect_llvm(signature))
        module.triple, module.data_layout = triple, str(machine.target_data)
        print(machine.emit_assembly(module))


binding.initialize_all_targets()
binding.initialize_all_asmprinters()
thread_pool.ThreadPool.run = only_compile
source = small_source(dtype=torch.bfloat16)
if method := os.environ.get("QUANTIZE"):
    empty, tensors = streaming.skeleton(source.config, source.device), streaming.tensors_in_model(source)
    model = CpuModel(streaming.LayerStream(empty, tensors, method, source.dtype, source.device).weights([0], [0]))
else:
    model = CpuModel(weights_of(source))
model.allocate(SIZES)
model.run(two_steps((0, 1))[1])
draws.draw(np.zeros((1, 16), np.float32), np.ones((1, 4), np.float32), np.zeros(1, np.int64))
