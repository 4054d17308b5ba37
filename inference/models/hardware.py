"""What the machine decides: the device, the dtype and the sizes that the operator left open."""

import psutil
import torch

from inference.interface.errors import ModelError
from inference.interface.options import EngineOptions
from inference.kernels.cpu.target import HAS_BFLOAT16
from inference.models.runner import ModelRunner, Sizes
from inference.scheduler.blocks import BLOCK_SIZE, blocks_for

GIB = 2**30
IDLE_BYTES = 192 * 2**20


def choose_device(name: str) -> torch.device:
    if name == "auto":
        name = "cuda" if torch.cuda.is_available() else "cpu"
    kind, _, index = name.partition(":")
    if kind not in ("cpu", "cuda") or (index and not index.isdecimal()):
        raise ModelError(f"--device must be auto, cpu, cuda or cuda:N, not {name!r}")
    if kind == "cpu":
        return torch.device("cpu")
    if int(index or 0) >= torch.cuda.device_count():
        raise ModelError(f"--device is {name}, but torch sees {torch.cuda.device_count()} CUDA devices")
    torch.cuda.set_device(int(index or 0))  # Triton, graphs and events use the current one
    return torch.device("cuda", int(index or 0))


def choose_dtype(name: str, saved: torch.dtype | None, device: torch.device) -> torch.dtype:
    """With `auto`, a 16-bit checkpoint stays 16-bit wherever the hardware computes that natively."""
    if name != "auto":
        return getattr(torch, name)
    if saved not in (torch.bfloat16, torch.float16):
        return torch.float32
    if device.type == "cuda":
        return saved if torch.cuda.get_device_capability(device)[0] >= 8 else torch.float16
    return torch.bfloat16 if HAS_BFLOAT16 else torch.float32


def choose_sizes(options: EngineOptions, model: ModelRunner, context: int | None) -> Sizes:
    on_gpu = model.device.type == "cuda"
    length = options.max_model_len or context
    if length is None:
        raise ModelError("its config gives no context length; pass --max-model-len")
    if context and length > context:
        raise ModelError(f"--max-model-len is {length}, but the model's context is {context} tokens")
    max_sequences = options.max_sequences or (256 if on_gpu else 64)
    step_tokens = options.step_tokens or (4096 if on_gpu else 256) + max_sequences

    token_bytes = model.dtype.itemsize * sum(shape.numbers_per_token for shape in model.layer_shapes)
    free = _free_memory(model.device)
    if options.kv_cache_tokens:
        cache_tokens = options.kv_cache_tokens
    else:
        # The rest of a GPU is for activations. A CPU shares its memory with everything else on the machine.
        budget = free * 0.85 - GIB if on_gpu else min(free / 2, max(GIB, length * token_bytes))
        cache_tokens = min(int(budget // token_bytes), max_sequences * blocks_for(length) * BLOCK_SIZE)
    if cache_tokens < 2 or cache_tokens * token_bytes > free:
        raise ModelError(
            f"{free / GIB:.1f} GiB of memory is free, which is too little for the KV cache; lower --kv-cache-tokens"
        )
    cache_tokens = blocks_for(cache_tokens) * BLOCK_SIZE
    if options.max_model_len and length > cache_tokens:
        raise ModelError(f"--max-model-len is {length}, but the KV cache holds {cache_tokens} tokens")
    # A CPU's cache takes memory only as it is used, and old prefixes should not make it take all.
    idle_tokens = None if on_gpu or options.kv_cache_tokens else max(length, IDLE_BYTES // token_bytes)
    return Sizes(min(length, cache_tokens), max_sequences, step_tokens, cache_tokens, idle_tokens)


def _free_memory(device: torch.device) -> int:
    if device.type == "cuda":
        torch.cuda.empty_cache()
        return torch.cuda.mem_get_info(device)[0]
    return psutil.virtual_memory().available
