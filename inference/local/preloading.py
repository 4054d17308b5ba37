"""Does the part of loading that is the same for every model, in a process that will then fork.

Neither CUDA nor OpenMP's threads survive a fork, so nothing here may compute with torch or ask the GPU anything.
"""

import ctypes
import importlib
import os
from importlib.util import find_spec

from inference.interface.errors import ModelError

MODULES = (
    "inference.local.loading",
    "numpy.random",
    "transformers.models.llama.modeling_llama",  # it imports nearly all that any other family does
    "transformers.models.auto.tokenization_auto",
)
GPU_MODULES = "triton.compiler", "torch._inductor.compile_fx", "torch._inductor.codegen.triton"


def preload() -> None:
    """Raises ModelError if a library has started CUDA all the same."""
    # Libraries ask whether there is a GPU as they are imported. This makes torch answer without starting CUDA.
    os.environ["PYTORCH_NVML_BASED_CUDA_CHECK"] = "1"
    import torch
    from huggingface_hub import close_session, get_session
    from numba.core.registry import cpu_target
    from transformers.conversion_mapping import get_checkpoint_conversion_mapping

    for name in MODULES + (GPU_MODULES if torch.cuda.is_available() and find_spec("triton") else ()):
        importlib.import_module(name)
    get_checkpoint_conversion_mapping("llama")  # the first call compiles the patterns of every family
    get_session()  # this imports its HTTP client, and connects to nothing
    close_session()
    cpu_target.target_context.refresh()  # Numba would import its implementations as it loads the first kernel
    del os.environ["PYTORCH_NVML_BASED_CUDA_CHECK"]
    if _has_started_cuda():
        raise ModelError("a library has started CUDA as it was imported, and a fork could not use the GPU")


def _has_started_cuda() -> bool:
    """It asks the driver, since torch knows only of its own calls."""
    try:
        driver = ctypes.CDLL("libcuda.so.1", os.RTLD_NOLOAD)
    except OSError:
        return False
    return driver.cuDeviceGetCount(ctypes.byref(ctypes.c_int())) == 0  # before cuInit, it fails
