"""The ops of linear layers, experts and embeddings. A layer with no experts counts as having one.

The weights are either unquantized `Panels` (see `matmul`), or `Strips` (see `strips`).
"""

from typing import Any, NamedTuple

import numpy as np
from numpy import ndarray

from inference.kernels.cpu import matmul
from inference.kernels.cpu.activations import gelu
from inference.kernels.cpu.integers import RECORD_BYTES
from inference.kernels.cpu.matmul import COLUMNS, PANELS, panel_index
from inference.kernels.cpu.simd import LANES, call_address, load, splat, store, widen
from inference.kernels.cpu.staging import Routing, count_bands, read_band
from inference.kernels.cpu.strips import STRIP
from inference.kernels.cpu.target import by_type
from inference.kernels.cpu.thread_pool import TASK, ThreadState, commit, next_exclusive_task, next_task
from inference.scheduler.metadata import BatchMetadata

# What a table has for each strip: where it is in `data`, its period, and its format's functions from `strip_matmul`.
# A strip that is only padding has no functions.
OFFSET, PERIOD, PRODUCT, READER = range(4)
REPLACE, ADD, GELU = range(3)  # what a product does with its result


class Panels(NamedTuple):
    data: ndarray  # [experts, outputs / LANES, inputs * LANES]


class Strips(NamedTuple):
    data: ndarray  # uint8 [experts, bytes]
    table: ndarray  # [strips, 4]
    groups: int  # of inputs


class Multiply(NamedTuple):
    weights: Panels | Strips
    biases: ndarray  # [experts, outputs], where the outputs are padded to a multiple of COLUMNS
    x: ndarray  # the staged floats or halves
    records: ndarray
    routing: Routing
    out: ndarray  # a row for each token, with the outputs of its experts end to end
    finish: int
    starts: ndarray  # the scratch space, whose first index is the thread
    sums: ndarray


class LookUp(NamedTuple):
    weights: Panels | Strips
    ids: ndarray  # float32 [tokens, 1 and padding]
    length: int  # of the table
    out: ndarray


def multiply(thread: ThreadState, batch: BatchMetadata, tokens: int, pointer: Any) -> None:
    """An op. A task multiplies one band by COLUMNS outputs."""
    op = pointer[0]
    routing, outputs, sums, out = op.routing, op.biases.shape[1], op.sums[thread.number], op.out
    while next_task(thread, count_bands(routing, tokens) * (outputs // COLUMNS)):
        band, block = divmod(thread.state[TASK], outputs // COLUMNS)
        expert, first, rows = read_band(routing, tokens, band)
        if rows > 0:
            _multiply(op.weights, expert, block, op.x, op.records, first, rows, op.starts[thread.number], sums)
        if not commit(thread):
            continue
        for index in range(rows):
            token, choice = divmod(routing.pairs[first + index], routing.top) if routing.top else (first + index, 0)
            start = token * out.shape[1] + choice * outputs + block * COLUMNS
            for at in range(0, COLUMNS, LANES):
                value = load(sums, index * COLUMNS + at) + load(op.biases, expert * outputs + block * COLUMNS + at)
                if op.finish != REPLACE:
                    value = value + load(out, start + at) if op.finish == ADD else gelu(value)
                store(out, start + at, value)


def _multiply_panels(
    panels: Panels, expert: int, block: int, x: ndarray, records: ndarray, first: int, rows: int, starts: Any, sums: Any
) -> None:
    _, count, length = panels.data.shape
    for panel in range(PANELS):
        starts[0, panel] = (expert * count + block * PANELS + panel) * length
    band = x[first : first + rows]
    matmul.multiply(band, panels.data, starts[:1], length // LANES, sums, np.bool_(False), PANELS * length)


def _multiply_strips(
    strips: Strips, expert: int, block: int, x: ndarray, records: ndarray, first: int, rows: int, starts: Any, sums: Any
) -> None:
    data, table, groups = strips
    for at in range(0, rows * COLUMNS, LANES):
        store(sums, at, splat(0))
    floats = np.int64(x.ctypes.data) + first * x.strides[0]
    rounded = np.int64(records.ctypes.data) + first * groups * RECORD_BYTES
    for side in range(COLUMNS // STRIP):
        strip = block * (COLUMNS // STRIP) + side
        address = np.int64(data.ctypes.data) + expert * data.shape[1] + table[strip, OFFSET]
        own = np.int64(sums.ctypes.data) + 4 * side * STRIP
        if table[strip, PRODUCT]:
            numbers = address, groups, table[strip, PERIOD], floats, x.strides[0], rounded, rows, own
            call_address(table[strip, PRODUCT], numbers)


_multiply = by_type({Panels: _multiply_panels, Strips: _multiply_strips})


def look_up(thread: ThreadState, batch: BatchMetadata, tokens: int, pointer: Any) -> None:
    """An op that reads embeddings out of packed weights, so that a model with tied embeddings holds them only once."""
    op = pointer[0]
    while next_exclusive_task(thread, tokens):
        token = thread.state[TASK]
        _look_up(op.weights, max(0, min(np.int64(op.ids[token, 0]), op.length - 1)), op.out[token])


def _look_up_in_panels(panels: Panels, output: int, row: ndarray) -> None:
    panel, shift = panels.data[0, output // LANES], 2 // panels.data.itemsize
    for at in range(len(panel) // LANES):
        row[at] = widen(panel[np.uint64(panel_index(at, output % LANES, shift))])


def _look_up_in_strips(strips: Strips, output: int, row: ndarray) -> None:
    strip = strips.table[output // STRIP]
    address = np.int64(strips.data.ctypes.data) + strip[OFFSET]
    call_address(strip[READER], (address, strips.groups, strip[PERIOD], output % STRIP, np.int64(row.ctypes.data)))


_look_up = by_type({Panels: _look_up_in_panels, Strips: _look_up_in_strips})
