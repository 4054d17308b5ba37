"""The fused path on a GPU: cuBLAS for the linear layers, Triton for the rest, and CUDA graphs for decoding."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from inference.kernels.attention import LayerCache
from inference.kernels.cuda import attention, pointwise
from inference.kernels.transfers import Batch
from inference.models import llama
from inference.models.graphs import DecodeGraphs
from inference.models.runner import Sizes
from inference.scheduler.blocks import BLOCK_SIZE
from inference.scheduler.metadata import build_metadata
from inference.scheduler.scheduler import Span


class CudaModel:
    description = "fused path, Triton kernels"

    def __init__(self, source: Any) -> None:
        """`source` is already on the device."""
        self.dtype: torch.dtype = source.dtype
        self.device: torch.device = source.device
        self.layer_shapes = llama.layer_shapes(source)
        self._config = source.config
        self._rotary = source.model.rotary_emb
        self._embeddings = source.model.embed_tokens.weight
        self._norm = llama.norm_weight(source.model.norm)
        self._head = llama.Linear(source.lm_head.weight, source.lm_head.bias)
        self._layers = list(llama.take_layers(source))
        self._piece_tokens = attention.piece_tokens(self._config.num_attention_heads // self.layer_shapes[0].heads)

    def allocate(self, sizes: Sizes) -> None:
        slots = sizes.cache_tokens + BLOCK_SIZE  # the last block takes what the graphs' padding rows write
        self.cache = [LayerCache.allocate(shape, slots, self.dtype, self.device) for shape in self.layer_shapes]
        self._angles = llama.angle_table(self._rotary, sizes.max_length, self.device)
        self._graphs = DecodeGraphs(self.forward, sizes, self._config.vocab_size, self.device)

    def run(self, plan: list[Span], drawn: Tensor | None = None) -> Tensor:
        layout = build_metadata(plan, self._piece_tokens)
        if len(layout.tokens) == len(plan):
            return self._graphs.run(layout, drawn)
        return self.forward(Batch.upload(layout, self.device, drawn)).float()

    def forward(self, batch: Batch) -> Tensor:
        """A graph replays this, so of the batch's host side it may use only the sizes."""
        eps, tokens = self._config.rms_norm_eps, len(batch.tokens)
        update = F.embedding(batch.tokens, self._embeddings)  # [tokens, hidden]
        residual = torch.zeros_like(update, dtype=torch.float32)
        for layer, cache in zip(self._layers, self.cache, strict=True):
            qkv = F.linear(pointwise.add_and_norm(residual, update, layer.attention_norm, eps), *layer.qkv)
            angles = self._angles if layer.rotates else None
            queries = pointwise.rotate_and_store(qkv, layer.head_norms, eps, angles, cache, batch)
            update = F.linear(attention.attend(queries, cache, batch, layer.rule).view(tokens, -1), *layer.output)
            gate_up = F.linear(pointwise.add_and_norm(residual, update, layer.mlp_norm, eps), *layer.gate_up)
            update = F.linear(pointwise.gate(gate_up), *layer.down)
        return F.linear(pointwise.add_and_norm(residual, update, self._norm, eps)[batch.sampled], *self._head)
