"""The ops of recurrent layers. A task goes through one span's tokens in order, for a part of the state.

It changes that part in place, so it commits before it starts. `states` is [slots, elements], and the layer's part of a
slot begins at `offset`. Both ops pad what they keep to whole LANES.
"""

from typing import Any, NamedTuple

import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic
from numpy import ndarray

from inference.kernels.cpu.activations import exp_minus
from inference.kernels.cpu.simd import LANES, call, floats_at, keep_first, load, multiply_add, splat, store, vector
from inference.kernels.cpu.target import inlined, inner
from inference.kernels.cpu.thread_pool import TASK, ThreadState, next_exclusive_task
from inference.scheduler.metadata import NO_SAVE, BatchMetadata

STRIPE = 512  # the channels of one task of a convolution


class Convolve(NamedTuple):
    """The state is the last few inputs, as [width - 1, channels]."""

    states: ndarray
    offset: int
    taps: ndarray  # [width + 1, channels]: the weights from the oldest input's to the newest's, and then the biases
    inputs: ndarray
    out: ndarray


class Scan(NamedTuple):
    """The inputs have a row for each token, with its heads end to end.

    A head's state is a panel for every LANES of its values, with a line for each dimension of its keys. The panels do
    not affect each other, so one stays in the L1 cache for the whole span.
    """

    states: ndarray
    offset: int
    shape: tuple[int, int, int, int]  # as in ScanSpec
    is_delta: int
    queries: ndarray
    keys: ndarray
    values: ndarray
    decays: ndarray
    rates: ndarray
    out: ndarray  # with padded heads


def convolve(thread: ThreadState, batch: BatchMetadata, tokens: int, pointer: Any) -> None:
    states, offset, taps, inputs, out = pointer[0]
    kept, channels = len(taps) - 2, taps.shape[1]
    stripes = -(-channels // STRIPE)
    while next_exclusive_task(thread, len(batch.state_spans) * stripes):
        span, stripe = divmod(thread.state[TASK], stripes)
        first, length, slot = batch.state_spans[span, 0], batch.state_spans[span, 1], batch.state_spans[span, 2]
        begin, end = stripe * STRIPE, min(channels, (stripe + 1) * STRIPE)
        state = _floats(states, slot, offset)
        for row in range(first, first + length):
            for tap in range(kept):
                start = offset + tap * channels + begin
                _begin_token(batch, row, states, slot, start, end - begin)
            for at in range(begin, end, LANES):
                newer = load(inputs, row * inputs.shape[1] + at)
                total = _fma(newer, load(taps, kept * channels + at), load(taps, (kept + 1) * channels + at))
                for place in range((kept - 1) * channels + at, -1, -channels):
                    older = load(state, place)
                    store(state, place, newer)
                    total, newer = _fma(older, load(taps, place), total), older
                store(out, row * out.shape[1] + at, total)


def scan(thread: ThreadState, batch: BatchMetadata, tokens: int, pointer: Any) -> None:
    op = pointer[0]
    key_heads, key_size, heads, value_size = op.shape
    panels, size = -(-value_size // LANES), key_size * LANES
    while next_exclusive_task(thread, len(batch.state_spans) * heads):
        span, head = divmod(thread.state[TASK], heads)
        first, length, slot = batch.state_spans[span, 0], batch.state_spans[span, 1], batch.state_spans[span, 2]
        column = head // (heads // key_heads) * key_size
        for index in range(panels):
            start, at = op.offset + (head * panels + index) * size, index * LANES
            panel = _floats(op.states, slot, start)
            for row in range(first, first + length):
                _begin_token(batch, row, op.states, slot, start, size)
                query, key = _floats(op.queries, row, column), _floats(op.keys, row, column)
                decay = exp_minus(splat(-op.decays[row, head]))
                change = keep_first(load(_floats(op.values, row, head * value_size), at), value_size - at, 0)
                if op.is_delta:
                    change = change - decay * _recall(panel, key, key_size)
                found = _update(panel, query, key, key_size, decay, change * splat(op.rates[row, head]))
                store(op.out, row * op.out.shape[1] + head * panels * LANES + at, found)


@inlined
def _floats(array: ndarray, row: int, column: int) -> Any:
    return floats_at(np.int64(array.ctypes.data) + row * array.strides[0] + 4 * column)


@inlined
def _begin_token(batch: BatchMetadata, row: int, states: ndarray, slot: int, start: int, size: int) -> None:
    """Clears a part of the state before a sequence's first token, or saves it if the step asks for that."""
    if batch.positions[row] == 0:
        own = _floats(states, slot, start)
        for at in range(0, size, LANES):
            store(own, at, splat(0))
    elif batch.saves[row] != NO_SAVE:
        own, saved = _floats(states, slot, start), _floats(states, batch.saves[row], start)
        for at in range(0, size, LANES):
            store(saved, at, load(own, at))


@inner
def _recall(panel: Any, key: Any, lines: int) -> Any:
    """The value that the panel holds for this key. With four sums, no addition waits for the one before."""
    a = b = c = d = splat(0)
    for line in range(0, lines - 3, 4):
        a = _fma(load(panel, line * LANES), splat(key[line]), a)
        b = _fma(load(panel, (line + 1) * LANES), splat(key[line + 1]), b)
        c = _fma(load(panel, (line + 2) * LANES), splat(key[line + 2]), c)
        d = _fma(load(panel, (line + 3) * LANES), splat(key[line + 3]), d)
    for line in range(lines - lines % 4, lines):
        a = _fma(load(panel, line * LANES), splat(key[line]), a)
    return (a + b) + (c + d)


@inner
def _update(panel: Any, query: Any, key: Any, lines: int, decay: Any, change: Any) -> Any:
    """Decays the panel and adds `change` under this key. Returns the value that it then holds for the query."""
    even = odd = splat(0)
    for line in range(0, lines - 1, 2):
        even = _fma(_update_line(panel, line, lines, key, decay, change), splat(query[line]), even)
        odd = _fma(_update_line(panel, line + 1, lines, key, decay, change), splat(query[line + 1]), odd)
    if lines % 2:
        even = _fma(_update_line(panel, lines - 1, lines, key, decay, change), splat(query[lines - 1]), even)
    return even + odd


@inlined
def _update_line(panel: Any, line: int, lines: int, key: Any, decay: Any, change: Any) -> Any:
    _prefetch(panel, (line + lines) * LANES)  # the next panel, since a decode is bound by reading its state
    updated = _fma(splat(key[line]), change, load(panel, line * LANES) * decay)
    store(panel, line * LANES, updated)
    return updated


@intrinsic
def _fma(typing: Any, left: Any, right: Any, addend: Any) -> Any:
    return vector(vector, vector, vector), lambda context, builder, signature, values: multiply_add(builder, *values)


@intrinsic
def _prefetch(typing: Any, floats: Any, index: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        address, word = builder.bitcast(builder.gep(arguments[0], [arguments[1]]), cgutils.voidptr_t), ir.IntType(32)
        call(builder, "llvm.prefetch.p0", ir.VoidType(), address, word(0), word(2), word(1))

    return types.void(floats, types.intp), emit
