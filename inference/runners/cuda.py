"""The fused path on a GPU: cuBLAS for unquantized linear layers, Triton for the rest, and CUDA graphs."""

import torch
from torch import Tensor

from inference.kernels.cuda import attention, draws, linear, pointwise
from inference.kernels.cuda.attention import Tiling
from inference.kernels.cuda.inputs import Inputs
from inference.kernels.interface import LayerCache
from inference.models import llama
from inference.runners.graphs import StepGraphs
from inference.runners.runner import Sizes
from inference.scheduler.blocks import BLOCK_SIZE
from inference.scheduler.metadata import build_metadata
from inference.scheduler.plan import Span

# The token counts that get a graph. A larger step keeps the GPU busy for longer than its launches take.
GRAPH_TOKENS = (8, 16, 32, 48, 64, 96, 128, 160, 192, 256, 320, 384, 512, 640, 768, 896, 1024)


class CudaLayer:
    def __init__(self, layer: llama.Layer, dtype: torch.dtype) -> None:
        self.attention_norm, self.mlp_norm, self.head_norms = layer.attention_norm, layer.mlp_norm, layer.head_norms
        self.rotates, self.params = layer.rotates, layer.params
        self.qkv, self.output, self.gate_up, self.down = (
            linear.pack(*each, dtype) for each in (layer.qkv, layer.output, layer.gate_up, layer.down)
        )


class CudaModel:
    description = "fused path, Triton kernels"
    draw = staticmethod(draws.draw)

    def __init__(self, weights: llama.Weights) -> None:
        self.dtype, self.device, self.layer_shapes = weights.dtype, weights.device, weights.layer_shapes
        self._config, self._rotary, self._norm = weights.config, weights.rotary, weights.norm
        self._head = linear.pack(*weights.head, self.dtype)
        self._embeddings = self._head if weights.is_tied else linear.pack((weights.embeddings,), None, self.dtype)
        self._layers = [CudaLayer(layer, self.dtype) for layer in weights.layers]

    def allocate(self, sizes: Sizes) -> None:
        slots = sizes.cache_tokens + BLOCK_SIZE  # the last block takes what the graphs' padding rows write
        self.cache = [LayerCache.allocate(shape, slots, self.dtype, self.device) for shape in self.layer_shapes]
        self._angles = llama.angle_table(self._rotary, sizes.max_length, self.device)
        key_heads, most = self.layer_shapes[0].heads, sizes.max_sequences
        decoding = [*(count for count in (1, 2, 4, 8, *range(16, most, 16)) if count < most), most]
        mixed = [count for count in GRAPH_TOKENS if count <= max(sizes.step_tokens, GRAPH_TOKENS[0])]
        for_prompts = Tiling.for_prompts(self._config.num_attention_heads, key_heads)
        self._mixed = StepGraphs(self._forward, for_prompts, mixed, sizes, self.device)
        self._decoding = StepGraphs(self._forward, Tiling(key_heads, 1), decoding, sizes, self.device)
        if self.device.type == "cuda":  # the head is in no graph, and compiling it later would stop every stream
            for count in decoding:
                self._head.apply(self._norm.new_zeros(count, len(self._norm), dtype=self.dtype), torch.float32)

    def run(self, plan: list[Span], drawn: Tensor | None = None) -> Tensor:
        metadata = build_metadata(plan, None)
        hidden = (self._decoding if len(metadata.tokens) == len(plan) else self._mixed).run(metadata, drawn)
        if not len(hidden):
            return hidden.new_empty(0, self._config.vocab_size, dtype=torch.float32)
        return self._head.apply(hidden, torch.float32)

    def _forward(self, inputs: Inputs, tiling: Tiling) -> Tensor:
        """CUDA graphs replay this, so it may depend on the sizes of the inputs, but not on their values."""
        eps = self._config.rms_norm_eps
        update = self._embeddings.look_up(inputs.tokens)  # [tokens, hidden]
        residual = torch.zeros_like(update, dtype=torch.float32)
        for layer, cache in zip(self._layers, self.cache, strict=True):
            qkv = layer.qkv.apply(pointwise.add_and_norm(residual, update, layer.attention_norm, eps))
            angles = self._angles if layer.rotates else None
            queries = pointwise.rotate_and_store(qkv, layer.head_norms, eps, angles, cache, inputs)
            update = layer.output.apply(attention.attend(queries, cache, inputs, tiling, layer.params).flatten(1))
            gate_up = layer.gate_up.apply(pointwise.add_and_norm(residual, update, layer.mlp_norm, eps))
            update = layer.down.apply(pointwise.gate(gate_up))
        return pointwise.add_and_norm(residual, update, self._norm, eps)[inputs.sampled]
