"""The fused path on a CPU: packs the weights, and makes one compiled call for each step."""

from typing import Any

import numpy as np
import torch
from numpy import ndarray
from torch import Tensor

from inference.kernels.cpu import attention, linear, strips, target
from inference.kernels.cpu.matmul import COLUMNS
from inference.kernels.cpu.memory import STORAGE, round_up, zeros
from inference.kernels.cpu.simd import LANES
from inference.kernels.cpu.step import Buffers, Weights, count_phases, step
from inference.kernels.cpu.thread_pool import shared_pool
from inference.kernels.interface import NO_WINDOW
from inference.models import llama
from inference.runners.runner import Sizes
from inference.scheduler.blocks import BLOCK_SIZE
from inference.scheduler.metadata import build_metadata
from inference.scheduler.plan import Span


class CpuModel:
    device = torch.device("cpu")

    def __init__(self, source: llama.Weights) -> None:
        self.dtype = source.dtype
        self.layer_shapes = source.layer_shapes
        self._config = source.config
        self._rotary = source.rotary
        self._pool = shared_pool()
        self._is_quantized = source.is_quantized
        packer = _StripPacker() if source.is_quantized else _PanelPacker(source)
        self._weights = _pack(source, packer)
        kernels = f"{target.INTEGER_NAME} integer" if source.is_quantized else target.NAME
        self.description = f"fused path, {kernels} kernels"

    @staticmethod
    def supports(source: Any) -> bool:
        return source.dtype in STORAGE and llama.layer_shapes(source)[0].key_size % (2 * LANES) == 0

    def count_step_bytes(self) -> int:
        """The size of the matrices that every step reads, which are all but the embeddings if those are not tied."""
        weights = self._weights
        return sum(
            each.count_bytes() for each in (weights.qkv, weights.output, weights.gate_up, weights.down, weights.head)
        )

    def allocate(self, sizes: Sizes) -> None:
        shape, blocks = self.layer_shapes[0], sizes.cache_tokens // BLOCK_SIZE
        sides = len(self.layer_shapes), shape.heads, blocks, 2, BLOCK_SIZE * shape.key_size
        self.cache = zeros(sides, STORAGE[self.dtype], sparse=True)
        self._angles = llama.angle_table(self._rotary, sizes.max_length, self.device).numpy()
        self._buffers = self._allocate_buffers(sizes.step_tokens)

    def run(self, plan: list[Span], drawn: Tensor | None = None) -> Tensor:
        metadata = build_metadata(plan, BLOCK_SIZE)
        tokens, vocabulary = metadata.tokens, self._config.vocab_size
        if len(tokens) > len(self._buffers.residual) or tokens.min() < 0 or tokens.max() >= vocabulary:
            raise ValueError("the step has too many tokens, or one outside the vocabulary")  # kernels check no index
        arguments = metadata, self._weights, self._angles, self.cache, self._buffers
        self._pool.run(step, count_phases(len(self.cache), self._is_quantized), *arguments)
        return torch.from_numpy(self._buffers.logits[: len(metadata.sampled), :vocabulary])

    def _allocate_buffers(self, tokens: int) -> Buffers:
        weights, threads, heads = self._weights, self._pool.threads, self._config.num_attention_heads
        input_dtype = np.int16 if self.dtype == torch.bfloat16 and target.HAS_BFLOAT16 else np.float32

        linear_dtype = np.float32 if self._is_quantized else input_dtype
        widest = max(map(linear.count_inputs, (weights.qkv, weights.output, weights.down)))

        def inputs_of(matrices: linear.Packed) -> ndarray:
            # The extra cache line keeps rows from being a power of two apart, where they would evict each other.
            return zeros((tokens, linear.count_inputs(matrices) + 2 * LANES), linear_dtype)

        def outputs_of(matrices: linear.Packed) -> ndarray:
            return zeros((tokens, matrices.biases.shape[1]), np.float32)

        return Buffers(
            rows=np.arange(tokens),
            residual=outputs_of(weights.output),
            normed=inputs_of(weights.qkv),
            qkv=outputs_of(weights.qkv),
            attended=inputs_of(weights.output),
            gated=inputs_of(weights.down),
            logits=outputs_of(weights.head),
            linear=linear.allocate_scratch(threads, tokens, widest),
            attention=attention.allocate_scratch(threads, tokens, heads, self.cache, input_dtype),
        )


class _PanelPacker:
    def __init__(self, source: llama.Weights) -> None:
        # Decoding is limited by memory bandwidth, so the weights are stored as bfloat16 whenever that loses nothing.
        exact = (torch.equal(each.bfloat16().float(), each) for each in source.source.parameters())
        self._storage = np.int16 if source.dtype == torch.bfloat16 or all(exact) else np.float32

    def add(
        self, stack: Any, layer: int, layers: int, weight: Any, bias: Tensor | None, is_gated: bool
    ) -> linear.Packed:
        weight = linear.interleave(weight) if is_gated else weight
        stack = stack or linear.allocate(layers, len(weight), weight.shape[1], self._storage)
        linear.pack(stack, layer, weight, bias)
        return stack


class _StripPacker:
    def __init__(self) -> None:
        self._packer = strips.Packer()

    def add(
        self, stack: Any, layer: int, layers: int, weight: Any, bias: Tensor | None, is_gated: bool
    ) -> linear.Packed:
        parts = weight if isinstance(weight, tuple) else weight.chunk(2) if is_gated else (weight,)
        stack = stack or self._packer.allocate(layers, parts, is_gated)
        self._packer.pack(stack, layer, parts, bias)
        return stack


def _pack(source: llama.Weights, packer: _PanelPacker | _StripPacker) -> Weights:
    config, count = source.config, len(source.layer_shapes)
    stacks: dict[str, linear.Packed] = {}

    def add(name: str, index: int, layers: int, weight: Any, bias: Tensor | None) -> linear.Packed:
        is_gated = name == "gate_up"
        bias = linear.interleave(bias) if is_gated and bias is not None else bias
        stacks[name] = packer.add(stacks.get(name), index, layers, weight, bias, is_gated)
        return stacks[name]

    head = add("head", 0, 1, *source.head)
    stacks["embeddings"] = head if source.is_tied else add("embeddings", 0, 1, source.embeddings, None)

    norms, head_norms, params = [], [], []
    for index, layer in enumerate(source.layers):
        for name in ("qkv", "output", "gate_up", "down"):
            add(name, index, count, *getattr(layer, name))
        norms += [layer.attention_norm, layer.mlp_norm]
        head_norms.append(torch.empty(0, 0) if layer.head_norms is None else layer.head_norms)
        params.append((layer.params.scale, layer.params.window or NO_WINDOW, layer.rotates))
    padded = zeros((2 * count + 1, round_up(config.hidden_size, COLUMNS)), np.float32)
    padded[:, : config.hidden_size] = torch.stack([*norms, source.norm]).numpy()
    scales, windows, rotates = map(np.array, zip(*params, strict=True))
    return Weights(
        hidden=config.hidden_size,
        eps=float(config.rms_norm_eps),
        norms=padded,
        params=attention.LayerParams(scales.astype(np.float32), windows, rotates, torch.stack(head_norms).numpy()),
        **stacks,
    )
