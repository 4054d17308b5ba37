"""Paged attention. A task is one key head of one piece, so keys and values are read once for all its queries.

The cache is [layers, key heads, blocks, 2, BLOCK_SIZE * head size], and holds panels. A block's keys are one panel
with a column for each token. Its values are a panel for every LANES numbers of the head, with a row for each token.
"""

from typing import Any, NamedTuple

import numpy as np
from numpy import ndarray

from inference.kernels.cpu.linear import normalize, place
from inference.kernels.cpu.memory import round_up, zeros
from inference.kernels.cpu.simd import LANES, LOG2_E, exp2, greatest, load, maximum, splat, store, total
from inference.kernels.cpu.target import inner
from inference.kernels.cpu.thread_pool import TASK, ThreadState, attempt, commit, take
from inference.kernels.cpu.tile import COLUMNS, PANELS, multiply
from inference.scheduler.blocks import BLOCK_SIZE
from inference.scheduler.metadata import BatchMetadata

STRETCH = 16  # blocks whose scores are held at once. Stretches start at fixed positions, so chunking changes no bit.
LOWEST = -1e30


class Rules(NamedTuple):
    """For each layer."""

    scales: ndarray
    windows: ndarray
    rotates: ndarray
    head_norms: ndarray  # [layers, query + key heads, size], or no heads


class Scratch(NamedTuple):
    """For each thread, except for the queries."""

    queries: ndarray  # [key heads, tokens * group, size]
    line: ndarray
    starts: ndarray
    scores: ndarray
    weights: ndarray
    mixed: ndarray
    highest: ndarray
    totals: ndarray


def allocate_scratch(threads: int, tokens: int, heads: int, cache: ndarray, dtype: Any) -> Scratch:
    key_heads, size = cache.shape[1], cache.shape[4] // BLOCK_SIZE
    group = heads // key_heads
    rows, width = BLOCK_SIZE * group, STRETCH * BLOCK_SIZE + 2 * LANES  # rows a power of two apart evict each other
    return Scratch(
        queries=zeros((key_heads, tokens * group, size), dtype),
        line=zeros((threads, size), cache.dtype),
        starts=zeros((threads, STRETCH, PANELS), np.int64),
        scores=zeros((threads, rows, width), np.float32),
        weights=zeros((threads, rows, width), dtype),
        mixed=zeros((threads, rows, round_up(size, COLUMNS)), np.float32),
        highest=zeros((threads, rows), np.float32),
        totals=zeros((threads, rows), np.float32),
    )


@inner
def rotate_and_store(
    seat: ThreadState,
    layout: BatchMetadata,
    qkv: ndarray,
    angles: ndarray,
    rules: Rules,
    eps: float,
    cache: ndarray,
    layer: int,
    scratch: Scratch,
) -> None:
    """Norms and turns queries and keys, and puts keys and values in the cache. One phase."""
    key_heads, size = len(scratch.queries), scratch.queries.shape[2]
    group, shift = scratch.scores.shape[1] // BLOCK_SIZE, 2 // cache.itemsize
    line = scratch.line[seat.number]
    while take(seat, key_heads * len(layout.pieces)):
        head, piece = divmod(seat.state[TASK], len(layout.pieces))
        for row in range(layout.pieces[piece, 0], layout.pieces[piece, 0] + layout.pieces[piece, 1]):
            block, offset = divmod(layout.slots[row], BLOCK_SIZE)
            keys, values = cache[layer, head, block, 0], cache[layer, head, block, 1]
            turn = angles[layout.positions[row] if rules.rotates[layer] else -1]
            for member in range(group + 1):
                number = head * group + member if member < group else key_heads * group + head
                source = qkv[row, number * size : (number + 1) * size]
                if rules.head_norms.shape[1]:
                    normalize(source, rules.head_norms[layer, number], size, eps, source)
                if member < group:
                    _rotate(source, turn, scratch.queries[head, row * group + member])
                else:
                    _rotate(source, turn, line)
            for at in range(size):
                keys[np.uint64(place(at, offset, shift))] = line[at]
            for at in range(0, size, LANES):
                store(line, at, load(qkv[row], (key_heads * (group + 1) + head) * size + at))
            if offset == 0:  # unused slots get a weight of 0, which would not hide a NaN
                for at in range(0, len(values), LANES):
                    store(values, at, splat(0))
            for at in range(size):
                values[np.uint64(at // LANES * LANES * BLOCK_SIZE + place(offset, at % LANES, shift))] = line[at]


@inner
def _rotate(source: ndarray, turn: ndarray, out: ndarray) -> None:
    half = len(source) // 2
    for at in range(0, half, LANES):
        low, high, cosine, sine = load(source, at), load(source, half + at), load(turn, at), load(turn, half + at)
        store(out, at, low * cosine - high * sine)
        store(out, half + at, high * cosine + low * sine)


@inner
def attend(
    seat: ThreadState, layout: BatchMetadata, rules: Rules, cache: ndarray, layer: int, out: ndarray, scratch: Scratch
) -> None:
    """One phase."""
    key_heads, size = len(scratch.queries), scratch.queries.shape[2]
    group, window, own = scratch.scores.shape[1] // BLOCK_SIZE, rules.windows[layer], seat.number
    starts, mixed, panel = scratch.starts[own], scratch.mixed[own], BLOCK_SIZE * size
    while attempt(seat, key_heads * len(layout.pieces)):
        head, piece = divmod(seat.state[TASK], len(layout.pieces))
        first_row, tokens = layout.pieces[piece, 0], layout.pieces[piece, 1]
        position, blocks = layout.positions[first_row], layout.blocks[layout.pieces[piece, 2] :]
        rows, base = tokens * group, (layer * key_heads + head) * cache.shape[2]
        queries = scratch.queries[head, first_row * group : first_row * group + rows]
        for row in range(rows):
            scratch.highest[own, row], scratch.totals[own, row] = LOWEST, 0
            for at in range(0, mixed.shape[1], LANES):
                store(mixed[row], at, splat(0))

        begin, last = max(0, position + 1 - window) // BLOCK_SIZE, position // BLOCK_SIZE
        while begin <= last:
            count = min(STRETCH - begin % STRETCH, last + 1 - begin)
            for block in range(0, count, PANELS):
                for each in range(PANELS):  # spare panels repeat the last one, here and below
                    starts[0, each] = (base + blocks[begin + min(block + each, count - 1)]) * 2 * panel
                scores = scratch.scores[own, :, block * BLOCK_SIZE :]
                multiply(queries, cache, starts[:1], size, scores, np.bool_(False), panel)
            for row in range(rows):
                end = position + row // group + 1 - begin * BLOCK_SIZE
                _weigh(scratch, own, row, count * BLOCK_SIZE, end - window, end, rules.scales[layer])
            for column in range(0, size, COLUMNS):
                for block in range(count):
                    for each in range(PANELS):
                        part = min(column + each * LANES, size - LANES) * BLOCK_SIZE
                        starts[block, each] = ((base + blocks[begin + block]) * 2 + 1) * panel + part
                weights, depth = scratch.weights[own, :rows], np.int64(BLOCK_SIZE)
                multiply(
                    weights, cache, starts[:count], depth, mixed[:, column:], np.bool_(True), (2 * STRETCH - 1) * panel
                )
            begin += count

        if not commit(seat):
            continue
        for row in range(rows):
            target, share = out[first_row + row // group], splat(1 / scratch.totals[own, row])
            for at in range(0, size, LANES):
                store(target, (head * group + row % group) * size + at, load(mixed[row], at) * share)


@inner
def _weigh(scratch: Scratch, own: int, row: int, width: int, begin: int, end: int, scale: float) -> None:
    """A running softmax: turns the scores from `begin` to `end` into weights, and rescales what is mixed so far."""
    scores, weights, mixed = scratch.scores[own, row], scratch.weights[own, row], scratch.mixed[own, row]
    for at in range(begin):
        scores[at] = -np.inf
    for at in range(end, width):
        scores[at] = -np.inf
    before = splat(scratch.highest[own, row])
    top = before
    for at in range(0, width, LANES):
        top = maximum(load(scores, at), top)
    scratch.highest[own, row] = greatest(top)
    top, factor, sums = splat(scratch.highest[own, row]), splat(scale * LOG2_E), splat(0)
    for at in range(0, width, LANES):
        weight = exp2((load(scores, at) - top) * factor)
        store(weights, at, weight)
        sums += weight
    fade = exp2((before - top) * factor)
    scratch.totals[own, row] = scratch.totals[own, row] * greatest(fade) + total(sums)
    for at in range(0, len(mixed), LANES):
        store(mixed, at, load(mixed, at) * fade)
