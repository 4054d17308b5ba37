"""The op that adds LoRA adapters to a product's result, and the layout of their weights.

An adapter of a high rank is the sum of pieces of at most COLUMNS ranks. A piece is the panels (see `matmul`) of its
`down`, and then those of its `up`. All lie in the order in which a step reads them.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from numpy import ndarray
from torch import Tensor

from inference.kernels.adapters import ADDRESS, NO_ROW, RANK, START, TABLE_COLUMNS, WIDTH, Segments, band_rows
from inference.kernels.cpu import matmul
from inference.kernels.cpu.matmul import COLUMNS, PANELS
from inference.kernels.cpu.memory import STORAGE, as_tensor, round_up, zeros
from inference.kernels.cpu.program import Op
from inference.kernels.cpu.simd import LANES, integers_at, load, store
from inference.kernels.cpu.target import inner
from inference.kernels.cpu.thread_pool import TASK, ThreadState, next_exclusive_task
from inference.kernels.quantized import GROUP
from inference.scheduler.metadata import BatchMetadata

BAND_ROWS = 24
TASKS_PER_THREAD = 4
AHEAD_BYTES = 4096  # how far before their use the weights are prefetched


def pack(segments: Segments, columns: Sequence[ndarray], dtype: torch.dtype) -> tuple[ndarray, ndarray]:
    """Returns the table and the weights. `columns` has `Packed.columns` for each segment of the model."""
    table, blocks, size = np.zeros((len(columns), TABLE_COLUMNS), np.int64), list[torch.Tensor](), 0
    for number, outputs, (down, up) in segments:
        own = torch.from_numpy(columns[number][outputs.start : outputs.stop])
        start, width = int(own[0]), round_up(int(own[-1] - own[0]) + 1, LANES)
        spread = up.new_zeros(width, len(down)).index_copy_(0, own - start, up)
        table[number] = size * dtype.itemsize, len(down), start, width
        for down_piece, up_piece in zip(down.split(COLUMNS), spread.split(COLUMNS, dim=1), strict=True):
            blocks += _panels(down_piece, GROUP, dtype), _panels(up_piece, 2, dtype)
            size += len(blocks[-2]) + len(blocks[-1])
    weights = zeros((size,), STORAGE[dtype])
    torch.cat(blocks, out=as_tensor(weights))
    table[:, ADDRESS] += weights.ctypes.data
    return table, weights


def _panels(matrix: Tensor, depth_unit: int, dtype: torch.dtype) -> Tensor:
    padded = F.pad(matrix, (0, -matrix.shape[1] % depth_unit, 0, -len(matrix) % LANES)).to(dtype).contiguous()
    return padded.view(torch.int32).unflatten(0, (-1, LANES)).mT.flatten().view(dtype)


class Scratch(NamedTuple):
    """The first index of each is the thread."""

    x: ndarray  # the inputs of a band
    low: ndarray  # their product with one piece's `down`
    sums: ndarray
    starts: ndarray


class Adapt(NamedTuple):
    bands: ndarray
    first: int  # of the product's segments
    segments: int
    x: ndarray  # the staged floats
    out: ndarray
    origin: ndarray  # It has the type of the weights, and `matmul` finds those by their distance from it.
    scratch: Scratch


class Adapting:
    """Makes the ops of one program, and tells them before each step which rows have which adapter."""

    def __init__(self, threads: int, tokens: int, widest_input: int, dtype: torch.dtype) -> None:
        self._bands = np.zeros((2, 1 + tokens, 1 + BAND_ROWS), np.int64)  # of the tokens, and of the sampled rows
        self._origin = zeros((LANES,), STORAGE[dtype])
        widths = round_up(widest_input, GROUP) + LANES, COLUMNS, COLUMNS
        floats = (zeros((threads, BAND_ROWS, width), np.float32) for width in widths)
        self._scratch = Scratch._make([*floats, zeros((threads, PANELS, PANELS), np.int64)])

    def op(self, segments: range, x: ndarray, out: ndarray, is_sampled: bool) -> Op:
        bands = self._bands[int(is_sampled)]
        return Op(adapt, Adapt(bands, segments.start, len(segments), x, out, self._origin, self._scratch))

    def assign(self, addresses: ndarray, sampled: ndarray) -> None:
        """`addresses` has that of each token's table, or 0."""
        for bands, own in zip(self._bands, (addresses, addresses[sampled]), strict=True):
            found = band_rows(own, BAND_ROWS)
            bands[: len(found)] = found


def adapt(thread: ThreadState, batch: BatchMetadata, tokens: int, pointer: Any) -> None:
    """An op. Its tasks share out the segments of all bands.

    Their number is fixed, because the bands may be those of the next step by the time that a late thread gets here.
    """
    op, me, tasks = pointer[0], thread.number, TASKS_PER_THREAD * thread.progress.shape[1]
    low, sums, starts = op.scratch.low[me], op.scratch.sums[me], op.scratch.starts[me]
    while next_exclusive_task(thread, tasks):
        task, items, gathered, x = thread.state[TASK], op.bands[0, 0] * op.segments, -1, op.x
        for item in range(task * items // tasks, (task + 1) * items // tasks):
            number, segment = divmod(item, op.segments)
            band = op.bands[1 + number]
            entry = integers_at(band[0] + 8 * TABLE_COLUMNS * (op.first + segment))
            if not entry[RANK]:
                continue
            if gathered != number:
                gathered, x = number, op.scratch.x[me][: _gather(op.x, band[1:], op.scratch.x[me])]
            at = (entry[ADDRESS] - np.int64(op.origin.ctypes.data)) // op.origin.itemsize
            for piece in range(0, entry[RANK], COLUMNS):
                rank = min(COLUMNS, entry[RANK] - piece)
                at = _multiply(x, op.origin, at, rank, op.x.shape[1] - LANES, starts, low)
                for column in range(0, entry[WIDTH], COLUMNS):
                    width = min(COLUMNS, entry[WIDTH] - column)
                    at = _multiply(low[: len(x)], op.origin, at, width, rank + rank % 2, starts, sums)
                    for index in range(len(x)):
                        target = band[1 + index] * op.out.shape[1] + entry[START] + column
                        for lane in range(0, width, LANES):
                            total = load(op.out, target + lane) + load(sums, index * COLUMNS + lane)
                            store(op.out, target + lane, total)


@inner
def _gather(x: ndarray, rows: ndarray, scratch: ndarray) -> int:
    """Copies a band's rows, and returns how many there are."""
    count = 0
    while count < len(rows) and rows[count] != NO_ROW:
        for at in range(0, x.shape[1] - LANES, LANES):
            store(scratch, count * scratch.shape[1] + at, load(x, rows[count] * x.shape[1] + at))
        count += 1
    return count


@inner
def _multiply(x: ndarray, origin: ndarray, at: int, width: int, depth: int, starts: ndarray, out: ndarray) -> int:
    """Multiplies by the panels for `width` outputs that start at `at`, and returns where those end."""
    panels = -(-width // LANES)
    for panel in range(PANELS):  # a tile may be wider than the panels that there are, so it repeats the last
        starts[0, panel] = at + min(panel, panels - 1) * depth * LANES
    matmul.multiply_some(x, origin, starts[:1], depth, out, np.bool_(False), AHEAD_BYTES // origin.itemsize, panels)
    return at + panels * depth * LANES
