"""BERT's forward pass over texts that lie end to end. Every thread of the pool runs `encode`.

The hidden size must be a multiple of COLUMNS, and a head's size a multiple of LANES.
"""

from typing import NamedTuple

import numpy as np
from numpy import ndarray

from inference.kernels.cpu import linear
from inference.kernels.cpu.linear import Matrices, project, project_with_gelu
from inference.kernels.cpu.matmul import COLUMNS, PANELS, multiply
from inference.kernels.cpu.memory import round_up, zeros
from inference.kernels.cpu.simd import LANES, LOG2_E, exp2, load, maximum, reduce_max, reduce_sum, splat, store
from inference.kernels.cpu.target import entry, inner
from inference.kernels.cpu.thread_pool import TASK, ThreadState, next_exclusive_task

NORM_ROWS = 16  # in one task
QUERY_ROWS = 24  # that are scored at once


class Weights(NamedTuple):
    heads: int
    eps: float
    embeddings: ndarray  # [words + positions + token types, hidden]
    norms: ndarray  # [2 * layers + 1, 2, hidden]: each weight and bias, in the order in which they are used
    qkv: Matrices
    output: Matrices
    up: Matrices
    down: Matrices


class Batch(NamedTuple):
    rows: ndarray  # [tokens, 3]: each token's rows of the embeddings
    starts: ndarray  # [texts + 1]
    only_first: bool  # whether nothing reads the last states of a text's other tokens


class Buffers(NamedTuple):
    """The activations have a row for each token. The first index of attention's arrays is the thread."""

    states: ndarray
    normed: ndarray  # the same, as the linear layers read them
    qkv: ndarray
    attended: ndarray
    activated: ndarray
    linear: linear.Scratch
    keys: ndarray  # one head's, as a panel for every LANES tokens
    values: ndarray  # one head's, as a panel for every LANES dimensions
    panels: ndarray  # those to multiply by
    scores: ndarray
    sums: ndarray


def allocate(weights: Weights, threads: int, tokens: int, longest: int, input_dtype: type) -> Buffers:
    hidden, inner_size = weights.norms.shape[2], weights.up.biases.shape[1]
    size, longest = hidden // weights.heads, round_up(longest, COLUMNS)
    # The padding keeps rows from lying a power of two apart, where they would evict each other from the L1 cache.
    normed, attended, activated = (zeros((tokens, n + 2 * LANES), input_dtype) for n in (hidden, hidden, inner_size))
    return Buffers(
        zeros((tokens, hidden), np.float32),
        normed,
        zeros((tokens, 3 * hidden + LANES), np.float32),
        attended,
        activated,
        linear.allocate_scratch(threads, 1, inner_size),
        keys=zeros((threads, longest * size), np.float32),
        values=zeros((threads, longest * size), np.float32),
        panels=zeros((threads, 1, PANELS), np.int64),
        scores=zeros((threads, QUERY_ROWS, longest + LANES), np.float32),
        sums=zeros((threads, QUERY_ROWS, COLUMNS), np.float32),
    )


def count_phases(layers: int) -> int:
    """Must match `encode`: the embedding and its norm, seven for each layer, and gathering the first tokens."""
    return 7 * layers + 3


@entry
def encode(thread: ThreadState, batch: Batch, weights: Weights, work: Buffers) -> None:
    """Leaves each token's last state in `work.states`, or with `only_first` each text's first token's."""
    tokens, layers, replace, add = len(batch.rows), len(weights.qkv.panels), np.bool_(False), np.bool_(True)
    while next_exclusive_task(thread, -(-tokens // NORM_ROWS)):
        for row in range(thread.state[TASK] * NORM_ROWS, min(tokens, (thread.state[TASK] + 1) * NORM_ROWS)):
            table, own = weights.embeddings, batch.rows[row]
            for at in range(0, table.shape[1], LANES):
                store(work.states[row], at, load(table[own[0]], at) + load(table[own[1]], at) + load(table[own[2]], at))
    _norm(thread, weights, np.int64(0), tokens, work)
    for layer in range(layers):
        project(thread, work.normed[:tokens], weights.qkv, layer, work.qkv, replace, work.linear)
        _attend(thread, batch.starts, weights.heads, work)
        if batch.only_first and layer == layers - 1:
            tokens = len(batch.starts) - 1
            _gather(thread, batch.starts[:tokens], work)
        project(thread, work.attended[:tokens], weights.output, layer, work.states, add, work.linear)
        _norm(thread, weights, 2 * layer + 1, tokens, work)
        project_with_gelu(thread, work.normed[:tokens], weights.up, layer, work.activated, work.linear)
        project(thread, work.activated[:tokens], weights.down, layer, work.states, add, work.linear)
        _norm(thread, weights, 2 * layer + 2, tokens, work)


@inner
def _norm(thread: ThreadState, weights: Weights, number: int, tokens: int, work: Buffers) -> None:
    """One phase: applies a layer norm to the states in place, and copies them to `normed`."""
    weight, bias, hidden = weights.norms[number, 0], weights.norms[number, 1], weights.norms.shape[2]
    while next_exclusive_task(thread, -(-tokens // NORM_ROWS)):
        for row in range(thread.state[TASK] * NORM_ROWS, min(tokens, (thread.state[TASK] + 1) * NORM_ROWS)):
            state, total, squares = work.states[row], splat(0), splat(0)
            for at in range(0, hidden, LANES):
                total += load(state, at)
            mean = splat(reduce_sum(total) / hidden)
            for at in range(0, hidden, LANES):
                squares += (load(state, at) - mean) * (load(state, at) - mean)
            scale = splat(1 / np.sqrt(reduce_sum(squares) / hidden + weights.eps))
            for at in range(0, hidden, LANES):
                value = (load(state, at) - mean) * scale * load(weight, at) + load(bias, at)
                store(state, at, value)
                store(work.normed[row], at, value)


@inner
def _gather(thread: ThreadState, rows: ndarray, work: Buffers) -> None:
    """One phase of one task: moves these rows, which are in order, to the front."""
    while next_exclusive_task(thread, np.int64(1)):
        for place in range(len(rows)):
            for at in range(0, work.states.shape[1], LANES):
                store(work.states[place], at, load(work.states[rows[place]], at))
                store(work.attended[place], at, load(work.attended[rows[place]], at))


@inner
def _attend(thread: ThreadState, starts: ndarray, heads: int, work: Buffers) -> None:
    """One phase. A task is one head of one text, and it computes in float32."""
    hidden, me, replace = work.states.shape[1], thread.number, np.bool_(False)
    size, keys, values, panels = hidden // heads, work.keys[me], work.values[me], work.panels[me]
    while next_exclusive_task(thread, heads * (len(starts) - 1)):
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
