"""Paged FlashAttention. A task is one key head of one query tile, so its queries share each read of the cache.

The cache is [layers, key heads, blocks, 2, BLOCK_SIZE * head size], stored as the panels that `matmul` reads. A block's
keys are one panel with a column for each token. Its values are a panel for every LANES dimensions of the head, with a
row for each token. `group` is the number of query heads that share a key head.
"""

from typing import Any, NamedTuple

import numpy as np
from numpy import ndarray

from inference.kernels.cpu.linear import normalize, panel_index
from inference.kernels.cpu.matmul import COLUMNS, PANELS, multiply
from inference.kernels.cpu.memory import round_up, zeros
from inference.kernels.cpu.simd import LANES, LOG2_E, exp2, load, maximum, reduce_max, reduce_sum, splat, store
from inference.kernels.cpu.target import inner
from inference.kernels.cpu.thread_pool import TASK, ThreadState, commit, next_exclusive_task, next_task
from inference.scheduler.blocks import BLOCK_SIZE
from inference.scheduler.metadata import BatchMetadata

# Blocks of keys that are scored at once. Key tiles start at fixed positions, so chunking a prompt changes no bit.
TILE_BLOCKS = 16
LOWEST = -1e30  # finite, so that a fully masked row gives 0 and not NaN


class LayerParams(NamedTuple):
    """Each array's first index is the layer."""

    scales: ndarray
    windows: ndarray
    rotates: ndarray
    head_norms: ndarray  # [layers, query + key heads, size], with no heads if the model has no such norm


class Scratch(NamedTuple):
    """Each array's first index is the thread, except for `queries`, which the threads share."""

    queries: ndarray  # [key heads, tokens * group, size]
    vector: ndarray  # one key or value, in the cache's dtype
    starts: ndarray  # the panels to multiply by
    scores: ndarray
    weights: ndarray
    acc: ndarray  # the weighted sum of the values so far
    row_max: ndarray
    row_sum: ndarray


def allocate_scratch(threads: int, tokens: int, heads: int, cache: ndarray, dtype: Any) -> Scratch:
    key_heads, size = cache.shape[1], cache.shape[4] // BLOCK_SIZE
    group = heads // key_heads
    # The padding keeps rows from lying a power of two apart, where they would evict each other from the L1 cache.
    rows, width = BLOCK_SIZE * group, TILE_BLOCKS * BLOCK_SIZE + 2 * LANES
    return Scratch(
        queries=zeros((key_heads, tokens * group, size), dtype),
        vector=zeros((threads, size), cache.dtype),
        starts=zeros((threads, TILE_BLOCKS, PANELS), np.int64),
        scores=zeros((threads, rows, width), np.float32),
        weights=zeros((threads, rows, width), dtype),
        acc=zeros((threads, rows, round_up(size, COLUMNS)), np.float32),
        row_max=zeros((threads, rows), np.float32),
        row_sum=zeros((threads, rows), np.float32),
    )


@inner
def rotate_and_store(
    thread: ThreadState,
    batch: BatchMetadata,
    qkv: ndarray,
    angles: ndarray,
    params: LayerParams,
    eps: float,
    cache: ndarray,
    layer: int,
    scratch: Scratch,
) -> None:
    """One phase: applies the per-head norms and RoPE, and stores the keys and values in the cache."""
    key_heads, size = len(scratch.queries), scratch.queries.shape[2]
    group, shift = scratch.scores.shape[1] // BLOCK_SIZE, 2 // cache.itemsize
    vector = scratch.vector[thread.number]
    while next_exclusive_task(thread, key_heads * len(batch.query_tiles)):
        head, tile = divmod(thread.state[TASK], len(batch.query_tiles))
        for row in range(batch.query_tiles[tile, 0], batch.query_tiles[tile, 0] + batch.query_tiles[tile, 1]):
            block, offset = divmod(batch.slots[row], BLOCK_SIZE)
            keys, values = cache[layer, head, block, 0], cache[layer, head, block, 1]
            rope = angles[batch.positions[row] if params.rotates[layer] else -1]
            for index in range(group + 1):  # the group's query heads, and then its key head
                number = head * group + index if index < group else key_heads * group + head
                source = qkv[row, number * size : (number + 1) * size]
                if params.head_norms.shape[1]:
                    normalize(source, params.head_norms[layer, number], size, eps, source)
                if index < group:
                    _rotate(source, rope, scratch.queries[head, row * group + index])
                else:
                    _rotate(source, rope, vector)
            for at in range(size):
                keys[np.uint64(panel_index(at, offset, shift))] = vector[at]
            for at in range(0, size, LANES):
                store(vector, at, load(qkv[row], (key_heads * (group + 1) + head) * size + at))
            if offset == 0:  # clear a new block, because an unused slot's weight of 0 would not cancel a NaN
                for at in range(0, len(values), LANES):
                    store(values, at, splat(0))
            for at in range(size):
                panel_start = at // LANES * LANES * BLOCK_SIZE
                values[np.uint64(panel_start + panel_index(offset, at % LANES, shift))] = vector[at]


@inner
def _rotate(source: ndarray, rope: ndarray, out: ndarray) -> None:
    half = len(source) // 2
    for at in range(0, half, LANES):
        low, high, cosine, sine = load(source, at), load(source, half + at), load(rope, at), load(rope, half + at)
        store(out, at, low * cosine - high * sine)
        store(out, half + at, high * cosine + low * sine)


@inner
def attend(
    thread: ThreadState,
    batch: BatchMetadata,
    params: LayerParams,
    cache: ndarray,
    layer: int,
    out: ndarray,
    scratch: Scratch,
) -> None:
    """One phase: for each key tile, computes the scores, updates the softmax, and adds the weighted values."""
    key_heads, size = len(scratch.queries), scratch.queries.shape[2]
    group, window, me = scratch.scores.shape[1] // BLOCK_SIZE, params.windows[layer], thread.number
    starts, acc, panel = scratch.starts[me], scratch.acc[me], BLOCK_SIZE * size
    while next_task(thread, key_heads * len(batch.query_tiles)):
        head, tile = divmod(thread.state[TASK], len(batch.query_tiles))
        first_row, tokens = batch.query_tiles[tile, 0], batch.query_tiles[tile, 1]
        position, blocks = batch.positions[first_row], batch.blocks[batch.query_tiles[tile, 2] :]
        rows, base = tokens * group, (layer * key_heads + head) * cache.shape[2]
        queries = scratch.queries[head, first_row * group : first_row * group + rows]
        for row in range(rows):
            scratch.row_max[me, row], scratch.row_sum[me, row] = LOWEST, 0
            for at in range(0, acc.shape[1], LANES):
                store(acc[row], at, splat(0))

        begin, last = max(0, position + 1 - window) // BLOCK_SIZE, position // BLOCK_SIZE
        while begin <= last:
            count = min(TILE_BLOCKS - begin % TILE_BLOCKS, last + 1 - begin)
            for block in range(0, count, PANELS):
                for each in range(PANELS):  # panels past the end repeat the last one, here and below
                    starts[0, each] = (base + blocks[begin + min(block + each, count - 1)]) * 2 * panel
                scores = scratch.scores[me, :, block * BLOCK_SIZE :]
                multiply(queries, cache, starts[:1], size, scores, np.bool_(False), panel)
            for row in range(rows):
                end = position + row // group + 1 - begin * BLOCK_SIZE
                _online_softmax(scratch, me, row, count * BLOCK_SIZE, end - window, end, params.scales[layer])
            for column in range(0, size, COLUMNS):
                for block in range(count):
                    for each in range(PANELS):
                        part = min(column + each * LANES, size - LANES) * BLOCK_SIZE
                        starts[block, each] = ((base + blocks[begin + block]) * 2 + 1) * panel + part
                weights, ahead = scratch.weights[me, :rows], (2 * TILE_BLOCKS - 1) * panel
                multiply(weights, cache, starts[:count], np.int64(BLOCK_SIZE), acc[:, column:], np.bool_(True), ahead)
            begin += count

        if not commit(thread):
            continue
        for row in range(rows):
            target, share = out[first_row + row // group], splat(1 / scratch.row_sum[me, row])
            for at in range(0, size, LANES):
                store(target, (head * group + row % group) * size + at, load(acc[row], at) * share)


@inner
def _online_softmax(scratch: Scratch, me: int, row: int, width: int, begin: int, end: int, scale: float) -> None:
    """Turns a row's scores from `begin` to `end` into weights, and rescales its sums to the new maximum."""
    scores, weights, acc = scratch.scores[me, row], scratch.weights[me, row], scratch.acc[me, row]
    for at in range(begin):
        scores[at] = -np.inf
    for at in range(end, width):
        scores[at] = -np.inf
    before = splat(scratch.row_max[me, row])
    top = before
    for at in range(0, width, LANES):
        top = maximum(load(scores, at), top)
    scratch.row_max[me, row] = reduce_max(top)
    top, factor, sums = splat(scratch.row_max[me, row]), splat(scale * LOG2_E), splat(0)
    for at in range(0, width, LANES):
        weight = exp2((load(scores, at) - top) * factor)
        store(weights, at, weight)
        sums += weight
    rescale = exp2((before - top) * factor)
    scratch.row_sum[me, row] = scratch.row_sum[me, row] * reduce_max(rescale) + reduce_sum(sums)
    for at in range(0, len(acc), LANES):
        store(acc, at, load(acc, at) * rescale)
