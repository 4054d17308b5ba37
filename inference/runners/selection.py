"""Chooses the kernels and the runner for a device, and loads a model into them."""

from typing import Any

import torch

from inference.kernels.cpu.kernels import CpuKernels
from inference.kernels.cpu.memory import STORAGE
from inference.kernels.interface import Kernels
from inference.kernels.plain.linear import PlainKernels
from inference.layers.filling import fill
from inference.layers.model import Model
from inference.models.vision import Vision
from inference.runners.checks import CheckedKernels
from inference.runners.cpu.runner import choose_runner
from inference.runners.eager import EagerRunner
from inference.runners.runner import ModelRunner
from inference.weights.source import Tensors


def choose_kernels(device: torch.device, dtype: torch.dtype, fused: bool) -> Kernels:
    if fused and device.type == "cuda":
        from inference.kernels.cuda.kernels import CudaKernels  # Triton comes only with torch's CUDA builds

        return CudaKernels(device, dtype)
    if fused and device.type == "cpu" and dtype in STORAGE:
        return CpuKernels(dtype)
    return PlainKernels(device, dtype)


def load_runner(
    skeleton: Any, tensors: Tensors, kernels: Kernels, method: str | None, vision: Vision | None = None
) -> ModelRunner:
    """`method` is how to quantize the weights, if at all."""
    is_plain = isinstance(kernels, PlainKernels)
    filled = fill(skeleton, tensors, kernels if is_plain else CheckedKernels(kernels), method)
    model = Model(skeleton, filled, kernels, vision)
    if is_plain:
        return EagerRunner(model)
    if isinstance(kernels, CpuKernels):
        return choose_runner(model, kernels)
    from inference.runners.cuda import CudaRunner

    return CudaRunner(model)
