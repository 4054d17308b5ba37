from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from inference.kernels.transfers import Batch
from inference.models.runner import Sizes
from inference.scheduler.blocks import BLOCK_SIZE, blocks_for
from inference.scheduler.metadata import BatchMetadata

STRIDE = 16  # between the batch sizes that have a graph, past the small ones

_NOTHING = BatchMetadata(*(np.zeros(shape, np.int64) for shape in (0, 0, 0, 0, (0, 3), 0)))


class DecodeGraphs:
    """Replays steps in which every sequence has one new token. A step is padded to the next size that has a graph.

    All of them read one buffer. Only a layout's last part varies in length, so a size fixes where each part is.
    """

    def __init__(self, forward: Callable[[Batch], Tensor], sizes: Sizes, vocabulary: int, device: torch.device) -> None:
        most = sizes.max_sequences
        self._forward = forward
        self._spare_block = sizes.cache_tokens // BLOCK_SIZE
        self._sizes = [*(size for size in (1, 2, 4, 8, *range(STRIDE, most, STRIDE)) if size < most), most]
        self._buffer = torch.zeros(most * (7 + blocks_for(sizes.max_length)) + 8, dtype=torch.int64, device=device)
        self._logits = torch.empty(most, vocabulary, dtype=torch.float32, device=device)
        pool = torch.cuda.graph_pool_handle() if device.type == "cuda" else None
        self._replays = {}
        for size in reversed(self._sizes):  # the smaller ones then fit in the largest one's memory
            work = partial(self._compute, self._stage(_NOTHING, size, None))
            self._replays[size] = _capture(work, pool) if pool else work

    def run(self, layout: BatchMetadata, drawn: Tensor | None) -> Tensor:
        size = next(size for size in self._sizes if size >= len(layout.tokens))
        self._stage(layout, size, drawn)
        self._replays[size]()
        return self._logits[: len(layout.sampled)]

    def _compute(self, batch: Batch) -> None:
        self._logits[: len(batch.tokens)].copy_(self._forward(batch))

    def _stage(self, layout: BatchMetadata, size: int, drawn: Tensor | None) -> Batch:
        def padded(part: np.ndarray, value: int) -> np.ndarray:
            return np.concatenate((part, np.full(size - len(part), value)))

        filled = BatchMetadata(
            tokens=padded(layout.tokens, 0),
            positions=padded(layout.positions, 0),
            slots=padded(layout.slots, self._spare_block * BLOCK_SIZE),
            sampled=padded(layout.sampled, 0),
            pieces=np.stack((np.arange(size), np.full(size, 1), padded(layout.pieces[:, 2], len(layout.blocks))), 1),
            blocks=np.append(layout.blocks, self._spare_block),
        )
        return Batch.upload(filled, self._buffer.device, drawn, into=self._buffer)


def _capture(work: Callable[[], None], pool: Any) -> Callable[[], None]:
    work()  # Triton compiles, and cuBLAS sets itself up. Neither can be captured.
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph, pool=pool, capture_error_mode="thread_local"):
        work()
    return graph.replay
