"""Chooses the sizes that the operator left open: the context, the batch, the step and the KV cache."""

from typing import Any

import torch

from inference.interface.errors import ModelError
from inference.interface.options import EngineOptions
from inference.models.checkpoint import context_length, rope_switch
from inference.models.hardware import GIB, free_memory
from inference.runners.runner import ModelRunner, Sizes
from inference.scheduler.blocks import BLOCK_SIZE, BlockPool, blocks_for
from inference.scheduler.cache import KVCache
from inference.scheduler.managers import LEAST_AHEAD, WindowManager
from inference.scheduler.plan import SCORED_PER_STEP
from inference.scheduler.recurrent import StateManager

IDLE_BYTES = 192 * 2**20  # how much of a CPU's KV cache may hold prefixes that no sequence is using
GRAPH_BYTES = GIB  # for CUDA graphs, and for the workspaces of libraries
FLOAT32_COPIES = 4  # of its widest activations and of its logits, that a step and the graphs' pool hold at once
USUAL_WINDOWS = 2  # the cache is divided among the kinds of layers to suit sequences that are this many windows long
MOST_WINDOWS = 8  # if every layer has a window, sequences may be this many windows long on average
IDLE_STATE_BYTES = GIB  # how much of a CPU's memory saved recurrent states may hold
LEAST_IDLE_STATES = 8  # whatever their size
STATES_PER_SEQUENCE, LEAST_SAVED_STATES = 2, 64  # that are saved beside those of the running sequences, if they fit


def choose_length(options: EngineOptions, context: int | None) -> int:
    length = options.max_model_len or context
    if length is None:
        raise ModelError("its config gives no context length; pass --max-model-len")
    if context and length > context:
        raise ModelError(f"--max-model-len is {length}, but the model's context is {context} tokens")
    return length


def choose_sizes(options: EngineOptions, model: ModelRunner, config: Any, indivisible_tokens: int = 0) -> Sizes:
    on_gpu, length = model.device.type == "cuda", choose_length(options, context_length(config))
    free, state_bytes = free_memory(model.device), 4 * sum(spec.elements for spec in model.state_specs)
    max_sequences, saved_states = options.max_sequences or (256 if on_gpu else 64), 0
    if state_bytes:
        max_sequences, saved_states = _divide_states(options, model.device, free, state_bytes, max_sequences)
    free -= (all_states := (max_sequences + saved_states) * state_bytes)
    step_tokens = options.step_tokens or (4096 if on_gpu else 256) + max_sequences
    layers = _Layers(model, length, max_sequences, step_tokens, indivisible_tokens)

    if options.kv_cache_tokens:
        cache_tokens, window_tokens = options.kv_cache_tokens, layers.most_window_tokens
    else:
        if on_gpu:
            # A step that runs out of memory is tried again in smaller ones, so it gets at most a third.
            budget = (
                free - GRAPH_BYTES - max(0.15 * free, min(free / 3, step_bytes(config, step_tokens, max_sequences)))
            )
        else:  # a CPU shares its memory with the rest of the machine
            budget = min(free / 2, max(GIB, length * layers.token_bytes))
        if on_gpu and options.gpu_memory_share:
            left = _left_of_share(model.device, options.gpu_memory_share) - all_states
            budget = min(budget, max(left, length * layers.token_bytes))
        cache_tokens, window_tokens = layers.divide(budget, options.max_model_len or 0)
        cache_tokens = min(cache_tokens, max_sequences * blocks_for(length) * BLOCK_SIZE)
    window_tokens = min(window_tokens, cache_tokens) if layers.window else cache_tokens
    if cache_tokens < 2 or cache_tokens * layers.full_bytes + window_tokens * layers.window_bytes > free:
        raise ModelError(
            f"{free / GIB:.1f} GiB of memory is free, which is too little for the KV cache; lower --kv-cache-tokens"
        )
    cache_tokens, window_tokens = (blocks_for(tokens) * BLOCK_SIZE for tokens in (cache_tokens, window_tokens))
    if options.max_model_len and length > cache_tokens:
        raise ModelError(f"--max-model-len is {length}, but the KV cache holds {cache_tokens} tokens")
    # A CPU's cache takes memory only as it is used, so limit how much of it unused prefixes can fill.
    idle_tokens = None if on_gpu or options.kv_cache_tokens else max(length, IDLE_BYTES // layers.token_bytes)
    idle_states = max(LEAST_IDLE_STATES, IDLE_STATE_BYTES // state_bytes) if state_bytes and not on_gpu else None
    caches = cache_tokens, window_tokens, idle_tokens, indivisible_tokens, saved_states, idle_states
    return Sizes(min(length, cache_tokens), max_sequences, step_tokens, *caches)


def build_cache(sizes: Sizes, model: ModelRunner, config: Any) -> KVCache:
    """The scheduler's side of the KV cache that the model has allocated."""
    most_idle, window = sizes.idle_tokens and sizes.idle_tokens // BLOCK_SIZE, _window_of(model, sizes.max_length)
    ahead = max(LEAST_AHEAD, sizes.indivisible_tokens)
    windows = WindowManager(BlockPool(sizes.window_tokens // BLOCK_SIZE, most_idle), window, ahead) if window else None
    states = StateManager(BlockPool(sizes.state_slots, sizes.idle_states)) if model.state_specs else None
    return KVCache(BlockPool(sizes.cache_tokens // BLOCK_SIZE, most_idle), windows, rope_switch(config), states)


def step_bytes(config: Any, step_tokens: int, max_sequences: int) -> int:
    """An estimate of the memory that the largest step takes, for its activations and its logits."""
    sizes = {name: size for name, size in config.to_dict().items() if isinstance(size, int)}
    hidden, experts = config.hidden_size, sizes.get("num_experts_per_tok") or sizes.get("top_k_experts", 0)
    inner = sizes.get("intermediate_size", 4 * hidden)
    widest = max(hidden + inner, experts * (hidden + sizes.get("moe_intermediate_size", inner)))
    rows = max_sequences + SCORED_PER_STEP
    return int(FLOAT32_COPIES * 4 * (step_tokens * widest + rows * config.vocab_size))


class _Layers:
    """What a model's layers with a window, and those without, need of the cache."""

    def __init__(self, model: ModelRunner, length: int, max_sequences: int, step_tokens: int, indivisible: int) -> None:
        self.window, self._length = _window_of(model, length), length
        sizes = [(spec, model.dtype.itemsize * spec.elements_per_token) for spec in model.cache_specs]
        self.token_bytes = sum(size for _, size in sizes)
        self.window_bytes = sum(size for spec, size in sizes if spec.window and self.window)
        self.full_bytes = self.token_bytes - self.window_bytes
        self._least_window_tokens = WindowManager.most_tokens(self.window, max(LEAST_AHEAD, indivisible))
        # A window for each sequence that runs, some more for the prefix cache, and the chunks of a step.
        windows = max_sequences + max(8, max_sequences // 2)
        self.most_window_tokens = windows * (self.window + 2 * BLOCK_SIZE) + max(step_tokens, self._least_window_tokens)

    def divide(self, budget: float, context: int) -> tuple[int, int]:
        """The tokens of the layers without a window, and of those with one. The first reach `context` if they can."""
        even = int(budget // self.token_bytes)
        if not self.window or even <= self._least_window_tokens:
            return even, even
        if not self.full_bytes:
            tokens = min(even, self.most_window_tokens)
            return max(self._length, MOST_WINDOWS * tokens), tokens
        windows = min(USUAL_WINDOWS, self._length / self.window)
        balanced = budget / (windows * self.full_bytes + self.window_bytes)
        beside_context = (budget - context * self.full_bytes) / self.window_bytes
        tokens = int(max(self._least_window_tokens, min(balanced, beside_context, self.most_window_tokens)))
        return int((budget - tokens * self.window_bytes) // self.full_bytes), tokens


def _divide_states(
    options: EngineOptions, device: torch.device, free: float, state_bytes: int, sequences: int
) -> tuple[int, int]:
    """How many sequences may run, and how many more recurrent states are saved. All get a third of the memory.

    If `sequences` do not fit in two thirds of that, fewer run, unless the operator has asked for so many.
    """
    is_shared = device.type == "cuda" and options.gpu_memory_share
    room = min(free, _left_of_share(device, options.gpu_memory_share or 1)) if is_shared else free
    slots = int(room / 3 // state_bytes)
    sequences = options.max_sequences or max(1, min(sequences, 2 * slots // 3))
    saved = max(2, sequences // 4, min(slots - sequences, max(LEAST_SAVED_STATES, STATES_PER_SEQUENCE * sequences)))
    if (needed := (sequences + saved) * state_bytes) > free:
        cure = "lower --max-sequences" if sequences > 1 else "choose a smaller model, or pass --quantize"
        raise ModelError(f"its recurrent states need {needed / GIB:.1f} GiB, and {free / GIB:.1f} GiB is free; {cure}")
    return sequences, saved


def _window_of(model: ModelRunner, length: int) -> int:
    """The largest window of its layers. It is 0 if there is none, or if no sequence gets beyond it."""
    window = max(spec.window or 0 for spec in model.cache_specs)
    return window if window < length else 0


def _left_of_share(device: torch.device, share: float) -> float:
    """What the KV cache may take beside the weights, which are all that this process has on the GPU so far."""
    return 0.85 * share * torch.cuda.mem_get_info(device)[1] - torch.cuda.memory_reserved(device) - GRAPH_BYTES
