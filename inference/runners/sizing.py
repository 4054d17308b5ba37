"""Chooses the sizes that the operator left open: the context, the batch, the step and the KV cache."""

import torch

from inference.interface.errors import ModelError
from inference.interface.options import EngineOptions
from inference.models.hardware import GIB, free_memory
from inference.runners.runner import ModelRunner, Sizes
from inference.scheduler.blocks import BLOCK_SIZE, blocks_for

IDLE_BYTES = 192 * 2**20  # how much of a CPU's KV cache may hold prefixes that no sequence is using


def choose_length(options: EngineOptions, context: int | None) -> int:
    length = options.max_model_len or context
    if length is None:
        raise ModelError("its config gives no context length; pass --max-model-len")
    if context and length > context:
        raise ModelError(f"--max-model-len is {length}, but the model's context is {context} tokens")
    return length


def choose_sizes(options: EngineOptions, model: ModelRunner, context: int | None) -> Sizes:
    on_gpu, length = model.device.type == "cuda", choose_length(options, context)
    max_sequences = options.max_sequences or (256 if on_gpu else 64)
    step_tokens = options.step_tokens or (4096 if on_gpu else 256) + max_sequences

    token_bytes = model.dtype.itemsize * sum(shape.elements_per_token for shape in model.cache_specs)
    free = free_memory(model.device)
    if options.kv_cache_tokens:
        cache_tokens = options.kv_cache_tokens
    else:
        # A GPU's remaining memory is left for activations. A CPU shares its memory with the rest of the machine.
        budget = free * 0.85 - GIB if on_gpu else min(free / 2, max(GIB, length * token_bytes))
        if on_gpu and options.gpu_memory_share:
            budget = min(budget, max(_left_of_share(model.device, options.gpu_memory_share), length * token_bytes))
        cache_tokens = min(int(budget // token_bytes), max_sequences * blocks_for(length) * BLOCK_SIZE)
    if cache_tokens < 2 or cache_tokens * token_bytes > free:
        raise ModelError(
            f"{free / GIB:.1f} GiB of memory is free, which is too little for the KV cache; lower --kv-cache-tokens"
        )
    cache_tokens = blocks_for(cache_tokens) * BLOCK_SIZE
    if options.max_model_len and length > cache_tokens:
        raise ModelError(f"--max-model-len is {length}, but the KV cache holds {cache_tokens} tokens")
    # A CPU's cache takes memory only as it is used, so limit how much of it unused prefixes can fill.
    idle_tokens = None if on_gpu or options.kv_cache_tokens else max(length, IDLE_BYTES // token_bytes)
    return Sizes(min(length, cache_tokens), max_sequences, step_tokens, cache_tokens, cache_tokens, idle_tokens)


def _left_of_share(device: torch.device, share: float) -> float:
    """What the KV cache may take beside the weights, which are all that this process has on the GPU so far."""
    return 0.85 * share * torch.cuda.mem_get_info(device)[1] - torch.cuda.memory_reserved(device) - GIB
