"""The op for all that a model does to one token at a time: norms, RoPE, gates, residuals, routing and the like.

It runs a list of instructions on each row, so the numbers between them stay in the L1 cache. An instruction works on
`chunks` of `width` numbers. Integers and booleans are held as floats.
"""

from enum import IntEnum
from typing import Any, NamedTuple

import numpy as np
from numpy import ndarray

from inference.kernels.cpu.activations import exp_minus, gelu, gelu_tanh, tanh, times_sigmoid
from inference.kernels.cpu.simd import (
    LANES,
    floats_at,
    if_equal,
    keep_first,
    lane,
    load,
    maximum,
    reduce_max,
    reduce_sum,
    splat,
    store,
)
from inference.kernels.cpu.staging import Staged, band_around, stage_row
from inference.kernels.cpu.target import inlined, inner
from inference.kernels.cpu.thread_pool import TASK, ThreadState, next_exclusive_task
from inference.scheduler.metadata import BatchMetadata

TASK_ROWS = 16  # at most


class Code(IntEnum):
    """An instruction has the operands a, b and c, of which those that it is not given are 1."""

    # On vectors:
    MULTIPLY = 0  # a * b * c
    MULTIPLY_ADD = 1  # a * b + c
    SILU = 2  # of a, times b. The same goes for the next four
    GELU_TANH = 3
    GELU = 4
    SIGMOID = 5
    TANH = 6
    EXP = 7  # e ** (a - b)
    DIVIDE = 8  # a / b
    CLAMP = 9  # a, between b and c
    IF_ZERO = 10  # b if a is 0, and otherwise c
    # On one number at a time:
    RSQRT = 11
    COS = 12
    SIN = 13
    LOG = 14
    FLOOR = 15
    SOFTPLUS = 16
    TAKE = 17  # the number that lies b * `detail` after a, where b is kept from 0 to c
    TOKEN = 18
    POSITION = 19
    # On a whole chunk:
    DOT = 20  # the sum of a * b
    MAX = 21
    TOP = 22  # the indexes of the `detail` largest numbers, the largest first
    STAGE = 23  # for the product that follows this op


# An instruction is int64 [5, 5]: a header, and then the places of its target and of a, b and c.
CODE, WIDTH, CHUNKS, DETAIL = range(4)
# A place's address grows by these bytes for each row, thread and chunk. STEP is 0 if a chunk repeats its first number.
ADDRESS, PER_ROW, PER_THREAD, PER_CHUNK, STEP = range(5)


class Rows(NamedTuple):
    instructions: ndarray
    selects: int  # whether row i reads the batch's i-th sampled row
    staged: Staged


def run_rows(thread: ThreadState, batch: BatchMetadata, rows: int, pointer: Any) -> None:
    instructions, selects, staged = pointer[0]
    size, me = max(1, min(TASK_ROWS, rows // (4 * thread.progress.shape[1]))), thread.number
    while next_exclusive_task(thread, -(-rows // size)):
        for row in range(thread.state[TASK] * size, min(rows, (thread.state[TASK] + 1) * size)):
            source = batch.sampled[row] if selects else row
            for index in range(len(instructions)):
                own = instructions[index]
                code, width, detail = own[0, CODE], own[0, WIDTH], own[0, DETAIL]
                to = _address(own[1], row, me)
                starts = _address(own[2], source, me), _address(own[3], source, me), _address(own[4], source, me)
                steps = own[2, STEP], own[3, STEP], own[4, STEP]
                strides = own[1, PER_CHUNK], own[2, PER_CHUNK], own[3, PER_CHUNK], own[4, PER_CHUNK]
                if code < Code.RSQRT:
                    _map_vectors(code, (width, own[0, CHUNKS], (to, *starts), strides, steps))
                    continue
                for chunk in range(own[0, CHUNKS]):
                    out, a, b, c = _chunk((to, *starts), strides, chunk)
                    if code < Code.TOKEN:
                        _map_numbers(code, width, detail, out, a, b, c, steps)
                    elif code < Code.DOT:
                        out[0] = batch.tokens[row] if code == Code.TOKEN else batch.rope_positions[row]
                    elif code < Code.TOP:
                        out[0] = _reduce(code, width, a, b, steps[1])
                    elif code == Code.TOP:
                        _top(width, detail, out, a)
                    else:
                        first, count = band_around(row, rows)
                        stage_row(a, staged, row, first, count)


@inner
def _address(place: ndarray, row: int, thread: int) -> int:
    return place[ADDRESS] + row * place[PER_ROW] + thread * place[PER_THREAD]


@inner
def _read(operand: Any, at: int, step: int) -> Any:
    return load(operand, at) if step else splat(operand[0])


@inner
def _chunk(starts: tuple[int, ...], strides: tuple[int, ...], chunk: int) -> tuple[Any, Any, Any, Any]:
    out, a = floats_at(starts[0] + chunk * strides[0]), floats_at(starts[1] + chunk * strides[1])
    return out, a, floats_at(starts[2] + chunk * strides[2]), floats_at(starts[3] + chunk * strides[3])


@inner
def _map_vectors(code: int, layout: Any) -> None:
    """The codes that see most of the numbers get a copy of the loop, in which the code is a constant."""
    if code == Code.MULTIPLY:
        _loop(np.int64(Code.MULTIPLY.value), layout)
    elif code == Code.MULTIPLY_ADD:
        _loop(np.int64(Code.MULTIPLY_ADD.value), layout)
    elif code == Code.SILU:
        _loop(np.int64(Code.SILU.value), layout)
    elif code == Code.GELU_TANH:
        _loop(np.int64(Code.GELU_TANH.value), layout)
    else:
        _loop(code, layout)


@inlined
def _loop(code: int, layout: Any) -> None:
    width, chunks, starts, strides, steps = layout
    whole = width - width % LANES
    for chunk in range(chunks):
        out, a, b, c = _chunk(starts, strides, chunk)
        for at in range(0, whole, LANES):
            store(out, at, _apply(code, _read(a, at, steps[0]), _read(b, at, steps[1]), _read(c, at, steps[2])))
        if (at := whole) < width:
            value = _apply(code, _read(a, at, steps[0]), _read(b, at, steps[1]), _read(c, at, steps[2]))
            out[whole] = lane(value, 0)  # a chunk is often one number
            for index in range(1, width - whole):
                out[whole + index] = lane(value, index)


@inlined
def _apply(code: int, x: Any, y: Any, z: Any) -> Any:
    if code == Code.MULTIPLY:
        value = x * y * z
    elif code == Code.MULTIPLY_ADD:
        value = x * y + z
    elif code == Code.SILU:
        value = times_sigmoid(x * y, x)
    elif code == Code.GELU_TANH:
        value = gelu_tanh(x) * y
    elif code == Code.GELU:
        value = gelu(x) * y
    elif code == Code.SIGMOID:
        value = times_sigmoid(y, x)
    elif code == Code.TANH:
        value = tanh(x) * y
    elif code == Code.EXP:
        value = if_equal(x, splat(-np.inf), splat(0), exp_minus(y - x))
    elif code == Code.DIVIDE:
        value = x / y
    elif code == Code.CLAMP:
        value = splat(0) - maximum(splat(0) - z, splat(0) - maximum(y, x))
    else:
        value = if_equal(x, splat(0), y, z)
    return value


@inner
def _map_numbers(
    code: int, width: int, detail: int, out: Any, a: Any, b: Any, c: Any, steps: tuple[int, int, int]
) -> None:
    for at in range(width):
        x = a[at * steps[0]]
        if code == Code.RSQRT:
            out[at] = np.float32(1) / np.sqrt(x)
        elif code == Code.COS:
            out[at] = np.cos(x)
        elif code == Code.SIN:
            out[at] = np.sin(x)
        elif code == Code.LOG:
            out[at] = np.log(x)
        elif code == Code.FLOOR:
            out[at] = np.floor(x)
        elif code == Code.SOFTPLUS:
            out[at] = x if x > 20 else np.log1p(np.exp(x))
        else:
            out[at] = a[at * steps[0] + detail * max(0, min(int(b[at * steps[1]]), int(c[0])))]


@inner
def _reduce(code: int, width: int, a: Any, b: Any, step: int) -> Any:
    if code == Code.MAX:
        top = splat(-np.inf)
        for at in range(0, width, LANES):
            top = maximum(keep_first(load(a, at), width - at, -np.inf), top)
        return reduce_max(top)
    whole, total = width - width % LANES, splat(0)
    for at in range(0, whole, LANES):
        total += load(a, at) * _read(b, at, step)
    return reduce_sum(total + keep_first(load(a, whole) * _read(b, whole, step), width - whole, 0))


@inner
def _top(width: int, count: int, out: Any, a: Any) -> None:
    """An insertion sort. Among equal numbers the first wins, and the indexes are distinct even if some are NaN."""
    for index in range(width):
        place = min(index, count)
        while place and a[index] > a[np.int64(out[place - 1])]:
            if place < count:
                out[place] = out[place - 1]
            place -= 1
        if place < count:
            out[place] = index
