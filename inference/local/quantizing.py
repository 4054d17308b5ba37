"""What --quantize means for the memory and the identity of any model's weights."""

import hashlib
from typing import Any

import torch

from inference.interface.errors import ModelError
from inference.interface.options import EngineOptions
from inference.layers import filling
from inference.models import hardware
from inference.weights.source import Identity, WeightSource


def identify(source: WeightSource, options: EngineOptions) -> Identity:
    """Engines continue each other's requests only if their fingerprints are equal."""
    stored = source.identify()
    if not options.quantize:
        return stored
    fingerprint = hashlib.sha256(f"{stored.fingerprint} {options.quantize}".encode()).hexdigest()
    return Identity(fingerprint, stored.commit, " as ".join(filter(None, [stored.quantization, options.quantize])))


def check_fit(
    source: WeightSource, skeleton: Any, dtype: torch.dtype, device: torch.device, options: EngineOptions
) -> None:
    if not options.quantize:
        size = source.count_bytes(skeleton, dtype)
    elif source.quantization:
        raise ModelError(f"it is already quantized, as {source.quantization}; leave out --quantize")
    elif options.quantize == "fp8" and not hardware.has_fp8(device):
        raise ModelError("--quantize fp8 needs a GPU that has FP8, from Ada and Hopper on; pass --quantize int8")
    else:
        size = filling.quantized_bytes(skeleton, options.quantize, dtype)
    advice = "a smaller model, a 16-bit --dtype or --quantize"
    hardware.require_memory(size + filling.working_bytes(skeleton), device, advice)
