"""The ops that BERT needs beside the linear layers. Its texts lie end to end, and their number is the sampled rows'.

The hidden size must be a multiple of COLUMNS, and a head's size a multiple of LANES.
"""

from typing import Any, NamedTuple

import numpy as np
from numpy import ndarray

from inference.kernels.cpu.matmul import COLUMNS, PANELS, multiply
from inference.kernels.cpu.memory import round_up, zeros
from inference.kernels.cpu.simd import LANES, LOG2_E, exp2, load, maximum, reduce_max, reduce_sum, splat, store
from inference.kernels.cpu.target import inner
from inference.kernels.cpu.thread_pool import TASK, ThreadState, next_exclusive_task
from inference.scheduler.metadata import BatchMetadata

NORM_ROWS = 16  # in one task
QUERY_ROWS = 24  # that are scored at once


class Norm(NamedTuple):
    weight: ndarray
    bias: ndarray
    eps: float
    states: ndarray
    normed: ndarray  # the same, as the next linear layer reads them
    table: ndarray  # the embeddings of positions and token types
    rows: ndarray  # [tokens, rows of `table` that are first added to the token's state]


class Gather(NamedTuple):
    starts: ndarray
    states: ndarray
    attended: ndarray


class Attend(NamedTuple):
    """The first index of the arrays from `keys` on is the thread."""

    heads: int
    hidden: int
    starts: ndarray  # [texts + 1]
    qkv: ndarray
    attended: ndarray
    keys: ndarray  # one head's, as a panel for every LANES tokens
    values: ndarray  # one head's, as a panel for every LANES dimensions
    panels: ndarray  # those to multiply by
    scores: ndarray
    sums: ndarray


def allocate_attention(threads: int, heads: int, hidden: int, longest: int, attended: ndarray) -> Attend:
    size, longest, tokens = hidden // heads, round_up(longest, COLUMNS), len(attended)
    return Attend(
        heads,
        hidden,
        starts=zeros((tokens + 1,), np.int64),
        # The padding keeps rows from lying a power of two apart, where they would evict each other from the L1 cache.
        qkv=zeros((tokens, 3 * hidden + LANES), np.float32),
        attended=attended,
        keys=zeros((threads, longest * size), np.float32),
        values=zeros((threads, longest * size), np.float32),
        panels=zeros((threads, 1, PANELS), np.int64),
        scores=zeros((threads, QUERY_ROWS, longest + LANES), np.float32),
        sums=zeros((threads, QUERY_ROWS, COLUMNS), np.float32),
    )


def normalize(thread: ThreadState, batch: BatchMetadata, tokens: int, pointer: Any) -> None:
    """Applies a layer norm to the states in place, and copies them to `normed`."""
    op = pointer[0]
    hidden = len(op.weight)
    while next_exclusive_task(thread, -(-tokens // NORM_ROWS)):
        for row in range(thread.state[TASK] * NORM_ROWS, min(tokens, (thread.state[TASK] + 1) * NORM_ROWS)):
            state, total, squares = op.states[row], splat(0), splat(0)
            for index in range(op.rows.shape[1]):
                for at in range(0, hidden, LANES):
                    store(state, at, load(state, at) + load(op.table[op.rows[row, index]], at))
            for at in range(0, hidden, LANES):
                total += load(state, at)
            mean = splat(reduce_sum(total) / hidden)
            for at in range(0, hidden, LANES):
                squares += (load(state, at) - mean) * (load(state, at) - mean)
            scale = splat(1 / np.sqrt(reduce_sum(squares) / hidden + op.eps))
            for at in range(0, hidden, LANES):
                value = (load(state, at) - mean) * scale * load(op.weight, at) + load(op.bias, at)
                store(state, at, value)
                store(op.normed[row], at, value)


def gather(thread: ThreadState, batch: BatchMetadata, texts: int, pointer: Any) -> None:
    """One task, which moves each text's first row to the front."""
    starts, states, attended = pointer[0]
    while next_exclusive_task(thread, np.int64(1)):
        for place in range(texts):
            for at in range(0, states.shape[1], LANES):
                store(states[place], at, load(states[starts[place]], at))
                store(attended[place], at, load(attended[starts[place]], at))


def attend(thread: ThreadState, batch: BatchMetadata, texts: int, pointer: Any) -> None:
    """A task is one head of one text, and it computes in float32."""
    work, me, replace = pointer[0], thread.number, np.bool_(False)
    heads, hidden, starts = work.heads, work.hidden, work.starts
    size, keys, values, panels = hidden // heads, work.keys[me], work.values[me], work.panels[me]
    while next_exclusive_task(thread, heads * texts):
        text, head = divmod(thread.state[TASK], heads)
        first, length, column = starts[text], starts[text + 1] - starts[text], head * size
        for token in range(length):
            source, lane = work.qkv[first + token], token // LANES * LANES * size + token % LANES
            for at in range(size):
                keys[np.uint64(lane + at * LANES)] = source[np.uint64(hidden + column + at)]
            for at in range(0, size, LANES):
                store(values, at * length + token * LANES, load(source, 2 * hidden + column + at))
        for row in range(first, first + length, QUERY_ROWS):
            count = min(QUERY_ROWS, first + length - row)
            for key in range(0, length, COLUMNS):
                for each in range(PANELS):
                    panels[0, each] = (key + each * LANES) * size
                queries, scores = work.qkv[row : row + count, column:], work.scores[me, :, key:]
                multiply(queries, keys, panels, size, scores, replace, np.int64(0))
            for index in range(count):
                _softmax(work.scores[me, index], length, 1 / np.sqrt(size))
            for start in range(0, size, COLUMNS):
                for each in range(PANELS):  # panels past the end repeat the last one
                    panels[0, each] = min(start + each * LANES, size - LANES) * length
                multiply(work.scores[me, :count], values, panels, length, work.sums[me], replace, np.int64(0))
                for index in range(count):
                    for at in range(0, min(COLUMNS, size - start), LANES):
                        store(work.attended[row + index], column + start + at, load(work.sums[me, index], at))


@inner
def _softmax(scores: ndarray, length: int, scale: float) -> None:
    store(scores, length, splat(-np.inf))
    top, total, factor = splat(-np.inf), splat(0), splat(scale * LOG2_E)
    for at in range(0, length, LANES):
        top = maximum(top, load(scores, at))
    top = splat(reduce_max(top))
    for at in range(0, length, LANES):
        weights = exp2((load(scores, at) - top) * factor)
        store(scores, at, weights)
        total += weights
    share = splat(1 / reduce_sum(total))
    for at in range(0, length, LANES):
        store(scores, at, load(scores, at) * share)
