"""The fused path on a GPU: cuBLAS for the linear layers, Triton for the rest, and CUDA graphs for decoding."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from inference.kernels.attention import LayerCache
from inference.kernels.cuda import attention, pointwise
from inference.kernels.transfers import Batch
from inference.models import llama
from inference.models.runner import Sizes
from inference.scheduler.blocks import BLOCK_SIZE, blocks_for
from inference.scheduler.metadata import BatchMetadata, build_metadata
from inference.scheduler.plan import Span

BATCH_SIZE_STEP = 16  # graphs are captured for batches of 1, 2, 4 and 8, and for multiples of this

_EMPTY_BATCH = BatchMetadata(*(np.zeros(shape, np.int64) for shape in (0, 0, 0, 0, (0, 3), 0)))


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
        self._tile_tokens = attention.tile_tokens(self._config.num_attention_heads // self.layer_shapes[0].heads)

    def allocate(self, sizes: Sizes) -> None:
        slots = sizes.cache_tokens + BLOCK_SIZE  # the last block takes what the graphs' padding rows write
        self.cache = [LayerCache.allocate(shape, slots, self.dtype, self.device) for shape in self.layer_shapes]
        self._angles = llama.angle_table(self._rotary, sizes.max_length, self.device)
        self._graphs = DecodeGraphs(self.forward, sizes, self._config.vocab_size, self.device)

    def run(self, plan: list[Span], drawn: Tensor | None = None) -> Tensor:
        metadata = build_metadata(plan, self._tile_tokens)
        if len(metadata.tokens) == len(plan):
            return self._graphs.run(metadata, drawn)
        return self.forward(Batch.upload(metadata, self.device, drawn)).float()

    def forward(self, batch: Batch) -> Tensor:
        """CUDA graphs replay this, so it may depend on the sizes of the batch's arrays, but not on their values."""
        eps, tokens = self._config.rms_norm_eps, len(batch.tokens)
        update = F.embedding(batch.tokens, self._embeddings)  # [tokens, hidden]
        residual = torch.zeros_like(update, dtype=torch.float32)
        for layer, cache in zip(self._layers, self.cache, strict=True):
            qkv = F.linear(pointwise.add_and_norm(residual, update, layer.attention_norm, eps), *layer.qkv)
            angles = self._angles if layer.rotates else None
            queries = pointwise.rotate_and_store(qkv, layer.head_norms, eps, angles, cache, batch)
            update = F.linear(attention.attend(queries, cache, batch, layer.params).view(tokens, -1), *layer.output)
            gate_up = F.linear(pointwise.add_and_norm(residual, update, layer.mlp_norm, eps), *layer.gate_up)
            update = F.linear(pointwise.gate(gate_up), *layer.down)
        return F.linear(pointwise.add_and_norm(residual, update, self._norm, eps)[batch.sampled], *self._head)


class DecodeGraphs:
    """CUDA graphs for steps in which every sequence has one new token. A batch is padded to the next captured size.

    All graphs read one input buffer. Only the metadata's last array varies in length, so the batch size fixes where
    each array starts. Without CUDA (in tests) the same steps run uncaptured.
    """

    def __init__(self, forward: Callable[[Batch], Tensor], sizes: Sizes, vocabulary: int, device: torch.device) -> None:
        most = sizes.max_sequences
        self._forward = forward
        self._padding_block = sizes.cache_tokens // BLOCK_SIZE
        steps = (1, 2, 4, 8, *range(BATCH_SIZE_STEP, most, BATCH_SIZE_STEP))
        self._sizes = [*(size for size in steps if size < most), most]
        self._buffer = torch.zeros(most * (7 + blocks_for(sizes.max_length)) + 8, dtype=torch.int64, device=device)
        self._logits = torch.empty(most, vocabulary, dtype=torch.float32, device=device)
        pool = torch.cuda.graph_pool_handle() if device.type == "cuda" else None
        self._replays = {}
        for size in reversed(self._sizes):  # largest first, so that the others reuse its memory
            work = partial(self._compute, self._stage(_EMPTY_BATCH, size, None))
            self._replays[size] = _capture(work, pool) if pool else work

    def run(self, metadata: BatchMetadata, drawn: Tensor | None) -> Tensor:
        size = next(size for size in self._sizes if size >= len(metadata.tokens))
        self._stage(metadata, size, drawn)
        self._replays[size]()
        return self._logits[: len(metadata.sampled)]

    def _compute(self, batch: Batch) -> None:
        self._logits[: len(batch.tokens)].copy_(self._forward(batch))

    def _stage(self, metadata: BatchMetadata, size: int, drawn: Tensor | None) -> Batch:
        def padded(part: np.ndarray, value: int) -> np.ndarray:
            return np.concatenate((part, np.full(size - len(part), value)))

        tables = padded(metadata.query_tiles[:, 2], len(metadata.blocks))
        filled = BatchMetadata(
            tokens=padded(metadata.tokens, 0),
            positions=padded(metadata.positions, 0),
            slots=padded(metadata.slots, self._padding_block * BLOCK_SIZE),
            sampled=padded(metadata.sampled, 0),
            query_tiles=np.stack((np.arange(size), np.full(size, 1), tables), axis=1),
            blocks=np.append(metadata.blocks, self._padding_block),
        )
        return Batch.upload(filled, self._buffer.device, drawn, into=self._buffer)


def _capture(work: Callable[[], None], pool: Any) -> Callable[[], None]:
    work()  # a first run lets Triton compile and cuBLAS initialise, which cannot be captured
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph, pool=pool, capture_error_mode="thread_local"):
        work()
    return graph.replay
