"""Compiles the CPU kernels in bfloat16 without running them, and prints their assembly.

NUMBA_CPU_NAME and NUMBA_CPU_FEATURES choose the code that is generated. Each argument is an LLVM triple to compile that
code for. With no argument, the assembly is for Numba's own target. QUANTIZE chooses the kernels of a quantized model.
"""

import os
import sys

import numpy as np
import torch
from llvmlite import binding

from inference.kernels.cpu import draws, program, target, thread_pool
from inference.layers.skeleton import build_skeleton
from inference.runners import selection
from inference.weights.source import ModelInMemory
from tests.inference.rigs import SIZES, small_source

compiled = []


def recorded(*arguments, cached=target._cached):
    compiled.append(cached(*arguments))
    return compiled[-1]


binding.initialize_all_targets()
binding.initialize_all_asmprinters()
target._cached, thread_pool.ThreadPool.run, selection.CheckedKernels = recorded, lambda *_: None, lambda same: same
source, kernels = small_source(), selection.choose_kernels(torch.device("cpu"), torch.bfloat16, True)
skeleton = build_skeleton(source.config, torch.float32)
tensors = ModelInMemory(source, None).tensors(skeleton)
selection.load_runner(skeleton, tensors, kernels, os.environ.get("QUANTIZE")).allocate(SIZES)
assert len(compiled) >= len(program._COMPILED) > 0
own = binding.get_process_triple(), os.environ["NUMBA_CPU_NAME"], os.environ["NUMBA_CPU_FEATURES"]
for triple, name, features in [(triple, "", "") for triple in sys.argv[1:]] or [own]:
    machine = binding.Target.from_triple(triple).create_target_machine(name, features, codemodel="small")
    for function in compiled:
        module = binding.parse_assembly(function.inspect_llvm())
        module.triple, module.data_layout = triple, str(machine.target_data)
        print(machine.emit_assembly(module))
draws.draw(np.zeros((1, 16), np.float32), np.ones((1, 4), np.float32), np.zeros(1, np.int64))
