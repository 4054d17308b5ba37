"""Linear layers, and the RMS norm that comes before them.

The weights are either `Matrices`, packed in panels (see `matmul`), or a quantized model's `Strips` (see `strips`).
"""

from typing import Any, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from numpy import ndarray
from torch import Tensor

from inference.kernels.cpu.integers import RECORD_BYTES, round_group
from inference.kernels.cpu.matmul import COLUMNS, PANELS, multiply
from inference.kernels.cpu.memory import as_tensor, round_up, zeros
from inference.kernels.cpu.simd import EXP_RANGE, LANES, LOG2_E, exp2, load, maximum, reduce_sum, splat, store, widen
from inference.kernels.cpu.strip_matmul import multiply_strip, read_output
from inference.kernels.cpu.strips import ADDRESS, FORMAT, STRIP, Strips
from inference.kernels.cpu.target import by_type, inner
from inference.kernels.cpu.thread_pool import TASK, ThreadState, commit, next_exclusive_task, next_task
from inference.kernels.quantized import GROUP

TASK_ROWS = 48  # rows of input in one task, few enough to stay in the L2 cache while the weights stream past
TASK_GROUPS = 16  # of inputs that one task rounds, in each of its rows


class Matrices(NamedTuple):
    """One linear layer from each of a model's layers. Inputs and outputs are zero-padded to a multiple of COLUMNS."""

    panels: ndarray  # [layers, outputs / LANES, inputs * LANES]
    biases: ndarray  # [layers, outputs]

    def count_bytes(self) -> int:
        return self.panels.nbytes


Packed = Matrices | Strips


class Scratch(NamedTuple):
    """Each array's first index is the thread, except for `rounded`, which the threads share."""

    starts: ndarray
    sums: ndarray
    rounded: ndarray  # the input of a quantized layer, as records of [bands, groups, rows of the band]


def allocate(layers: int, outputs: int, inputs: int, dtype: Any) -> Matrices:
    outputs, inputs = round_up(outputs, COLUMNS), round_up(inputs, COLUMNS)
    return Matrices(zeros((layers, outputs // LANES, inputs * LANES), dtype), zeros((layers, outputs), np.float32))


def allocate_scratch(threads: int, tokens: int, inputs: int) -> Scratch:
    """`inputs` is the most that any layer has."""
    starts, sums = zeros((threads, PANELS, PANELS), np.int64), zeros((threads, TASK_ROWS, COLUMNS), np.float32)
    return Scratch(starts, sums, zeros((tokens * inputs // GROUP * RECORD_BYTES,), np.uint8))


def count_inputs(matrices: Packed) -> int:
    """With their padding."""
    return (
        round_up(matrices.groups * GROUP, COLUMNS)
        if isinstance(matrices, Strips)
        else matrices.panels.shape[2] // LANES
    )


def pack(matrices: Matrices, layer: int, weight: Tensor, bias: Tensor | None) -> None:
    """Copies a weight of [outputs, inputs] into the layer's panels."""
    panels, per_line = as_tensor(matrices.panels[layer]), 4 // matrices.panels.itemsize
    padding = (0, panels.shape[1] // LANES - weight.shape[1], 0, len(panels) * LANES - len(weight))
    padded = (F.pad(weight, padding) if any(padding) else weight).to(panels.dtype).contiguous()
    words = padded.view(len(panels), LANES, -1, per_line).view(torch.int32).squeeze(3)
    panels.view(torch.int32).view(len(panels), -1, LANES).copy_(words.transpose(1, 2))
    if bias is not None:
        as_tensor(matrices.biases[layer, : len(bias)]).copy_(bias)


def interleave(gate_up: Tensor) -> Tensor:
    """Reorders a weight's or a bias's outputs for `gated`, so that panels of the gate and of `up` alternate."""
    halves = gate_up.view(2, len(gate_up) // 2, -1)
    halves = F.pad(halves, (0, 0, 0, -halves.shape[1] % LANES))
    return halves.unflatten(1, (-1, LANES)).transpose(0, 1).reshape(-1, *gate_up.shape[1:])


@inner
def normalize(row: ndarray, weight: ndarray, width: int, eps: float, out: ndarray) -> None:
    """Writes the RMS norm of a row of `width` numbers. The row and the weight must be zero-padded to whole LANES."""
    squares = splat(0)
    for at in range(0, width, LANES):
        squares += load(row, at) * load(row, at)
    scale = splat(1 / np.sqrt(reduce_sum(squares) / width + eps))
    for at in range(0, width, LANES):
        store(out, at, load(row, at) * scale * load(weight, at))


def _look_up_in_panels(matrices: Matrices, output: int, row: ndarray) -> None:
    panel, shift = matrices.panels[0, output // LANES], 2 // matrices.panels.itemsize
    for at in range(len(panel) // LANES):
        row[at] = widen(panel[panel_index(at, output % LANES, shift)])


def _look_up_in_strips(strips: Strips, output: int, row: ndarray) -> None:
    strip = strips.table[0, output // STRIP]
    read_output(row, (strip[ADDRESS], strip[FORMAT], strips.groups, output % STRIP))


# Reads an embedding out of packed weights, so that a model with tied embeddings holds them only once.
look_up = by_type({Matrices: _look_up_in_panels, Strips: _look_up_in_strips})


@inner
def panel_index(row: int, column: int, shift: int) -> int:
    """The flat index of an element in a panel. `shift` is 1 for bfloat16 and 0 for float32."""
    return (((row >> shift) * LANES + column) << shift) + (row & shift)


@inner
def project(
    thread: ThreadState, x: ndarray, matrices: Packed, layer: int, out: ndarray, add: bool, scratch: Scratch
) -> None:
    """One phase, or two with strips: sets `out` to the linear layer's result, or adds the result to it."""
    _prepare(matrices, thread, x, scratch)
    while next_task(thread, _count_tasks(x, matrices)):
        row, end, column = _compute(thread, x, matrices, layer, scratch)
        if not commit(thread):
            continue
        for index in range(row, end):
            sums, target = scratch.sums[thread.number, index - row], out[index]
            for at in range(0, COLUMNS, LANES):
                value = load(sums, at) + load(matrices.biases[layer], column + at)
                store(target, column + at, value + load(target, column + at) if add else value)


@inner
def gated(thread: ThreadState, x: ndarray, matrices: Packed, layer: int, out: ndarray, scratch: Scratch) -> None:
    """Like `project`: computes the gate and up projections, and sets `out` to silu(gate) * up."""
    _prepare(matrices, thread, x, scratch)
    while next_task(thread, _count_tasks(x, matrices)):
        row, end, column = _compute(thread, x, matrices, layer, scratch)
        if not commit(thread):
            continue
        for index in range(row, end):
            sums, biases = scratch.sums[thread.number, index - row], matrices.biases[layer]
            for at in range(0, COLUMNS, 2 * LANES):
                gate = load(sums, at) + load(biases, column + at)
                up = load(sums, at + LANES) + load(biases, column + at + LANES)
                exp_minus_gate = exp2(splat(0) - maximum(gate * splat(LOG2_E), splat(-EXP_RANGE)))
                store(out[index], (column + at) // 2, gate / (splat(1) + exp_minus_gate) * up)


@inner
def project_with_gelu(
    thread: ThreadState, x: ndarray, matrices: Packed, layer: int, out: ndarray, scratch: Scratch
) -> None:
    """Like `project`, but sets `out` to the GELU of the result."""
    _prepare(matrices, thread, x, scratch)
    while next_task(thread, _count_tasks(x, matrices)):
        row, end, column = _compute(thread, x, matrices, layer, scratch)
        if not commit(thread):
            continue
        for index in range(row, end):
            sums, biases = scratch.sums[thread.number, index - row], matrices.biases[layer]
            for at in range(0, COLUMNS, LANES):
                store(out[index], column + at, _gelu(load(sums, at) + load(biases, column + at)))


@inner
def _gelu(x: Any) -> Any:
    """It takes the normal distribution's tail from Abramowitz and Stegun's formula 26.2.17, which is within 1e-7."""
    size = maximum(x, splat(0) - x)
    t = splat(1) / (splat(1) + splat(0.2316419) * size)
    series = splat(1.781477937) + t * (splat(-1.821255978) + t * splat(1.330274429))
    series = t * (splat(0.319381530) + t * (splat(-0.356563782) + t * series))
    return maximum(splat(0), x) - size * series * exp2(x * x * splat(-LOG2_E / 2)) * splat(0.3989422804)


@inner
def _count_tasks(x: ndarray, matrices: Packed) -> int:
    return -(-len(x) // TASK_ROWS) * (matrices.biases.shape[1] // COLUMNS)


@inner
def _rows_of(x: ndarray, band: int) -> tuple[int, int]:
    bands = -(-len(x) // TASK_ROWS)
    return band * len(x) // bands, (band + 1) * len(x) // bands


@inner
def _compute(thread: ThreadState, x: ndarray, matrices: Packed, layer: int, scratch: Scratch) -> Any:
    """Computes the task's block of output in the thread's scratch. Returns its row range and its first column."""
    band, block = divmod(thread.state[TASK], matrices.biases.shape[1] // COLUMNS)
    row, end = _rows_of(x, band)
    _multiply(matrices, layer, block, x[row:end], row, scratch, thread.number)
    return row, end, block * COLUMNS


def _multiply_panels(
    matrices: Matrices, layer: int, block: int, x: ndarray, row: int, scratch: Scratch, me: int
) -> None:
    _, panels, length = matrices.panels.shape
    starts = scratch.starts[me, :1]
    for panel in range(PANELS):
        starts[0, panel] = (layer * panels + block * PANELS + panel) * length
    multiply(x, matrices.panels, starts, length // LANES, scratch.sums[me], np.bool_(False), PANELS * length)


def _multiply_strips(strips: Strips, layer: int, block: int, x: ndarray, row: int, scratch: Scratch, me: int) -> None:
    sums, records = scratch.sums[me], scratch.rounded[row * strips.groups * RECORD_BYTES :]
    for at in range(0, len(x) * COLUMNS, LANES):
        store(sums, at, splat(0))
    for side in range(COLUMNS // STRIP):
        strip = strips.table[layer, block * (COLUMNS // STRIP) + side]
        # `gated` wants LANES outputs of the gate and of `up` by turns.
        first, step = (side * LANES, STRIP) if strips.is_gated else (side * STRIP, LANES)
        multiply_strip(x, records, sums, (strip[ADDRESS], strip[FORMAT], strips.groups, first, first + step))


def _round_inputs(strips: Strips, thread: ThreadState, x: ndarray, scratch: Scratch) -> None:
    """One phase: rounds x to 8 bits, once for all of the layer's outputs."""
    parts = -(-strips.groups // TASK_GROUPS)
    while next_exclusive_task(thread, -(-len(x) // TASK_ROWS) * parts):
        band, part = divmod(thread.state[TASK], parts)
        first, end = _rows_of(x, band)
        for row in range(first, end):
            for group in range(part * TASK_GROUPS, min(strips.groups, (part + 1) * TASK_GROUPS)):
                record = first * strips.groups + group * (end - first) + row - first
                round_group(x[row], group * GROUP, scratch.rounded, record * RECORD_BYTES)


_multiply = by_type({Matrices: _multiply_panels, Strips: _multiply_strips})
_prepare = by_type({Matrices: lambda matrices, thread, x, scratch: None, Strips: _round_inputs})
