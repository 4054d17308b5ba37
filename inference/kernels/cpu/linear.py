"""Linear layers, with their weights packed in panels (see `matmul`), and the RMS norm that comes before them."""

from typing import Any, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from numpy import ndarray
from torch import Tensor

from inference.kernels.cpu.matmul import COLUMNS, PANELS, multiply
from inference.kernels.cpu.memory import as_tensor, round_up, zeros
from inference.kernels.cpu.simd import EXP_RANGE, LANES, LOG2_E, exp2, load, maximum, reduce_sum, splat, store, widen
from inference.kernels.cpu.target import inner
from inference.kernels.cpu.thread_pool import TASK, ThreadState, commit, next_task

TASK_ROWS = 48  # rows of input in one task, few enough to stay in the L2 cache while the weights stream past


class Matrices(NamedTuple):
    """One linear layer from each of a model's layers. Inputs and outputs are zero-padded to a multiple of COLUMNS."""

    panels: ndarray  # [layers, outputs / LANES, inputs * LANES]
    biases: ndarray  # [layers, outputs]


class Scratch(NamedTuple):
    """Each array's first index is the thread."""

    starts: ndarray
    sums: ndarray


def allocate(layers: int, outputs: int, inputs: int, dtype: Any) -> Matrices:
    outputs, inputs = round_up(outputs, COLUMNS), round_up(inputs, COLUMNS)
    return Matrices(zeros((layers, outputs // LANES, inputs * LANES), dtype), zeros((layers, outputs), np.float32))


def allocate_scratch(threads: int) -> Scratch:
    return Scratch(zeros((threads, PANELS, PANELS), np.int64), zeros((threads, TASK_ROWS, COLUMNS), np.float32))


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


@inner
def look_up(matrices: Matrices, output: int, row: ndarray) -> None:
    """Reads an embedding out of packed weights, so that a model with tied embeddings holds them only once."""
    panel, shift = matrices.panels[0, output // LANES], 2 // matrices.panels.itemsize
    for at in range(len(panel) // LANES):
        row[at] = widen(panel[panel_index(at, output % LANES, shift)])


@inner
def panel_index(row: int, column: int, shift: int) -> int:
    """The flat index of an element in a panel. `shift` is 1 for bfloat16 and 0 for float32."""
    return (((row >> shift) * LANES + column) << shift) + (row & shift)


@inner
def project(
    thread: ThreadState, x: ndarray, matrices: Matrices, layer: int, out: ndarray, add: bool, scratch: Scratch
) -> None:
    """One phase: sets `out` to the linear layer's result, or adds the result to it."""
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
def gated(thread: ThreadState, x: ndarray, matrices: Matrices, layer: int, out: ndarray, scratch: Scratch) -> None:
    """One phase: computes the gate and up projections, and sets `out` to silu(gate) * up."""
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
def _count_tasks(x: ndarray, matrices: Matrices) -> int:
    return -(-len(x) // TASK_ROWS) * (matrices.panels.shape[1] // PANELS)


@inner
def _compute(thread: ThreadState, x: ndarray, matrices: Matrices, layer: int, scratch: Scratch) -> Any:
    """Computes the task's block of output in the thread's scratch. Returns its row range and its first column."""
    _, panels, length = matrices.panels.shape
    band, group = divmod(thread.state[TASK], panels // PANELS)
    bands = -(-len(x) // TASK_ROWS)
    row, end = band * len(x) // bands, (band + 1) * len(x) // bands
    starts = scratch.starts[thread.number, :1]
    for panel in range(PANELS):
        starts[0, panel] = (layer * panels + group * PANELS + panel) * length
    sums = scratch.sums[thread.number]
    multiply(x[row:end], matrices.panels, starts, length // LANES, sums, np.bool_(False), PANELS * length)
    return row, end, group * COLUMNS
