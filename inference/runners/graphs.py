"""CUDA graphs, which launch all of a step's kernels with one call."""

from collections.abc import Callable
from functools import partial
from itertools import cycle
from operator import le
from typing import Any

import numpy as np
import torch
from numpy import ndarray
from torch import Tensor

from inference.kernels.cuda import recurrent
from inference.kernels.cuda.inputs import Inputs, Schedule
from inference.kernels.cuda.tiling import Tiling
from inference.kernels.transfers import fill_in, pack, starts_of, unpack, upload
from inference.runners.runner import Sizes
from inference.scheduler.blocks import blocks_for
from inference.scheduler.media import MARKS
from inference.scheduler.metadata import BatchMetadata

LEAST_TOKENS = 2  # torch.compile would compile again for a single token
# The token counts that get a graph, in a step with a prompt. A larger step takes longer than its launches do.
MIXED_TOKENS = (8, 16, 32, 48, 64, 96, 128, 160, 192, 256, 320, 384, 512, 640, 768, 896, 1024, 1152, 1280, 1536)


class StepGraphs:
    """A step is padded to the tokens of the next graph. Steps that only decode have graphs of their own.

    All graphs read one input buffer. Only its last array varies in length, so the padded count fixes where each array
    starts. Without CUDA (in tests) the same steps run uncaptured.
    """

    def __init__(
        self,
        forward: Callable[[Inputs], Tensor],
        tilings: list[Tiling],
        sizes: Sizes,
        device: torch.device,
        has_states: bool = False,
        has_images: bool = False,
    ) -> None:
        self._has_states, self._has_images = has_states, has_images
        self._forward, self._tilings, self._sizes, self._device = forward, tilings, sizes, device
        self._drawn = torch.zeros(sizes.max_sequences, dtype=torch.int64, device=device)
        self._graphs: dict[bool, list[tuple[_Layout, Callable[[], Tensor]]]] = {False: [], True: []}

    def capture(self) -> None:
        sizes, most = self._sizes, max(LEAST_TOKENS, self._sizes.max_sequences)
        decoding = [*(count for count in (2, 4, 8, *range(16, most, 16)) if count < most), most]
        mixed = [count for count in MIXED_TOKENS if count <= max(sizes.step_tokens, MIXED_TOKENS[0])]
        layouts = [self._layout(count, False) for count in decoding] + [self._layout(count, True) for count in mixed]
        tables = 2 * (sizes.max_sequences * blocks_for(sizes.max_length) + 1)
        self._buffer = self._drawn.new_zeros(max(len(layout.blank) for layout in layouts) + tables)
        pool = torch.cuda.graph_pool_handle() if self._device.type == "cuda" else None
        for layout in sorted(layouts, key=lambda each: -each.tokens):  # so that the others reuse the largest's memory
            upload(layout.blank, self._device, self._buffer)
            work = partial(self._compute, layout.view(self._buffer))
            self._graphs[layout.has_prompts].insert(0, (layout, _capture(work, pool) if pool else work))

    def run(self, metadata: BatchMetadata, drawn: Tensor | None) -> Tensor:
        """Returns the last hidden state of each sampled row. The next run may overwrite them."""
        if drawn is not None:
            self._drawn[: len(drawn)] = drawn
        tokens, has_prompts = len(metadata.tokens), len(metadata.tokens) > len(metadata.query_tiles)
        schedules = [array for tiling in self._tilings for array in tiling.divide(metadata)]
        tables = [metadata.blocks, metadata.window_blocks][: 1 + any(each.window for each in self._tilings)]
        for layout, replay in self._graphs[has_prompts]:
            if layout.tokens >= tokens and all(map(le, map(len, schedules), layout.rows)):
                upload(layout.fill(metadata, schedules, tables), self._device, self._buffer)
                return replay()[: len(metadata.sampled)]
        layout = self._layout(max(LEAST_TOKENS, tokens), has_prompts, max(map(len, schedules[1::3])))
        inputs = layout.view(upload(layout.fill(metadata, schedules, tables), self._device))
        return self._compute(inputs)[: len(metadata.sampled)]

    def run_blank(self, tokens: int) -> Tensor:
        """Runs a step that is all padding."""
        layout = self._layout(tokens, True)
        return self._compute(layout.view(upload(np.append(layout.blank, 0), self._device)))

    def _layout(self, tokens: int, has_prompts: bool, talls: int | None = None) -> "_Layout":
        rows = [
            count for each in self._tilings for count in each.most_rows(tokens, self._sizes.max_sequences, has_prompts)
        ]
        if talls is not None:
            rows[1::3] = [talls] * len(self._tilings)
        return _Layout(tokens, has_prompts, rows, self._sizes, self._has_states, self._has_images)

    def _compute(self, inputs: Inputs) -> Tensor:
        return self._forward(inputs._replace(tokens=fill_in(inputs.tokens, self._drawn)))


class _Layout:
    """Where the arrays of Inputs lie in one upload. `rows` is the padded length of each array of each Schedule."""

    def __init__(
        self, tokens: int, has_prompts: bool, rows: list[int], sizes: Sizes, has_states: bool, has_images: bool
    ) -> None:
        self.tokens, self.has_prompts, self.rows = tokens, has_prompts, rows
        # Padding tokens attend to nothing, and their keys go into each cache's spare block.
        arrays = [np.full(tokens, value) for value in (0, 0, 0, sizes.cache_tokens, sizes.window_tokens, 0)]
        self._has_states, spans = has_states, recurrent.most_rows(tokens, sizes.max_sequences, has_prompts)
        states, marks = (
            (has_states * tokens, *((has_states * count, 3) for count in spans)),
            (has_images * tokens, MARKS),
        )
        arrays += (np.zeros(shape, np.int64) for shape in (1, *states, marks, *zip(rows, cycle((6, 6, 3)))))
        self._arrays, self._starts, self.blank = arrays, list(starts_of(arrays)), pack(arrays)

    def view(self, buffer: Tensor) -> Inputs:
        views = unpack(buffer, self._arrays)
        first = len(views) - len(self.rows)
        schedules = [Schedule(*views[at : at + 3]) for at in range(first, len(views), 3)]
        return Inputs._make([*views[:first], schedules, buffer[len(self.blank) :]])

    def fill(self, step: BatchMetadata, schedules: list[ndarray], tables: list[ndarray]) -> ndarray:
        packed = np.concatenate((self.blank, *tables))
        arrays = step.tokens, step.positions, step.rope_positions, step.slots, step.window_slots, step.sampled
        states = (step.saves, *recurrent.divide(step)) if self._has_states else (step.saves,) * 3
        others = np.array([len(step.tokens)]), *states, step.image_marks, *schedules
        for start, array in zip(self._starts, (*arrays, *others), strict=False):
            packed[start : start + array.size] = array.ravel()
        return packed


def _capture(work: Callable[[], Tensor], pool: Any) -> Callable[[], Tensor]:
    work()  # a first run lets Triton compile and cuBLAS initialise, which cannot be captured
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph, pool=pool, capture_error_mode="thread_local"):
        result = work()

    def replay() -> Tensor:
        graph.replay()
        return result

    return replay
