"""CUDA graphs, which launch all of a step's kernels with one call."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import torch
from numpy import ndarray
from torch import Tensor

from inference.kernels.cuda.attention import Tiling
from inference.kernels.cuda.inputs import Inputs
from inference.kernels.transfers import fill_in, pack, unpack, upload
from inference.runners.runner import Sizes
from inference.scheduler.blocks import blocks_for
from inference.scheduler.metadata import BatchMetadata

_EMPTY = BatchMetadata(*(np.zeros(shape, np.int64) for shape in (0, 0, 0, 0, (0, 3), 0)))


class StepGraphs:
    """Runs steps of one tiling. A step is padded to the next of `counts` tokens, and a larger one has no graph.

    All graphs read one input buffer. Only its last array varies in length, so the padded count fixes where each array
    starts. Without CUDA (in tests) the same steps run uncaptured.
    """

    def __init__(
        self,
        forward: Callable[[Inputs, Tiling], Tensor],
        tiling: Tiling,
        counts: list[int],
        sizes: Sizes,
        device: torch.device,
    ) -> None:
        self._forward, self._tiling, self._counts, self._sizes = forward, tiling, counts, sizes
        longest = len(pack(self._padded(_EMPTY, counts[-1]))) + sizes.max_sequences * blocks_for(sizes.max_length) + 1
        self._buffer = torch.zeros(longest, dtype=torch.int64, device=device)
        self._drawn = torch.zeros(sizes.max_sequences, dtype=torch.int64, device=device)
        pool = torch.cuda.graph_pool_handle() if device.type == "cuda" else None
        self._replays = {}
        for count in reversed(counts):  # largest first, so that the others reuse its memory
            *arrays, _ = self._padded(_EMPTY, count)
            start = len(upload(pack(arrays), device, self._buffer))
            work = partial(self._compute, Inputs._make([*unpack(self._buffer, arrays), self._buffer[start:]]))
            self._replays[count] = _capture(work, pool) if pool else work

    def run(self, metadata: BatchMetadata, drawn: Tensor | None) -> Tensor:
        """Returns the last hidden state of each sampled row. The next run may overwrite them."""
        if drawn is not None:
            self._drawn[: len(drawn)] = drawn
        if count := next((count for count in self._counts if count >= len(metadata.tokens)), None):
            upload(pack(self._padded(metadata, count)), self._buffer.device, self._buffer)
            return self._replays[count]()[: len(metadata.sampled)]
        arrays = *metadata[:4], *self._tiling.divide(metadata), metadata.blocks
        return self._compute(Inputs(*unpack(upload(pack(arrays), self._buffer.device), arrays)))

    def _compute(self, inputs: Inputs) -> Tensor:
        return self._forward(inputs._replace(tokens=fill_in(inputs.tokens, self._drawn)), self._tiling)

    def _padded(self, metadata: BatchMetadata, count: int) -> list[ndarray]:
        """The arrays of Inputs. Padding tokens attend to nothing, and their keys go into the cache's spare block."""
        tasks, merges = self._tiling.divide(metadata)
        return [
            _pad(metadata.tokens, count),
            _pad(metadata.positions, count),
            _pad(metadata.slots, count, self._sizes.cache_tokens),
            _pad(metadata.sampled, count),
            _pad(tasks, self._tiling.most_tasks(count, self._sizes.max_sequences)),
            _pad(merges, count),
            metadata.blocks,
        ]


def _pad(array: ndarray, length: int, value: int = 0) -> ndarray:
    padded = np.full((length, *array.shape[1:]), value)
    padded[: len(array)] = array
    return padded


def _capture(work: Callable[[], Tensor], pool: Any) -> Callable[[], Tensor]:
    work()  # a first run lets Triton compile and cuBLAS initialise, which cannot be captured
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph, pool=pool, capture_error_mode="thread_local"):
        result = work()

    def replay() -> Tensor:
        graph.replay()
        return result

    return replay
