"""Paged FlashAttention. A task is one key head of one query tile, so its queries share each read of the cache.

A layer's cache is [key heads, blocks, a block's keys and then its values], stored as the panels that `matmul` reads.
The keys are one panel with a column for each token. The values are a panel for every LANES dimensions of the head, with
a row for each token. Heads are padded to whole LANES. `group` is the number of query heads that share a key head.
"""

from typing import Any, NamedTuple

import numpy as np
from numpy import ndarray

from inference.kernels.cpu.activations import tanh
from inference.kernels.cpu.matmul import COLUMNS, PANELS, multiply, panel_index
from inference.kernels.cpu.memory import round_up, zeros
from inference.kernels.cpu.simd import (
    LANES,
    LOG2_E,
    exp2,
    keep_first,
    load,
    maximum,
    reduce_max,
    reduce_sum,
    splat,
    store,
)
from inference.kernels.cpu.target import inner
from inference.kernels.cpu.thread_pool import TASK, ThreadState, commit, next_exclusive_task, next_task
from inference.kernels.interface import CacheSpec
from inference.scheduler.blocks import BLOCK_SIZE
from inference.scheduler.media import AHEAD
from inference.scheduler.metadata import BatchMetadata

# Blocks of keys that are scored at once. Key tiles start at fixed positions, so chunking a prompt changes no bit.
TILE_BLOCKS = 16
LOWEST = -1e30  # finite, so that a fully masked row gives 0 and not NaN


class Scratch(NamedTuple):
    """For the layers of one shape. Each array's first index is the thread, except for `queries`, which they share."""

    queries: ndarray  # [key heads, tokens * group, padded size]
    vector: ndarray  # one key or value, in the cache's dtype
    starts: ndarray  # the panels to multiply by
    scores: ndarray
    weights: ndarray
    acc: ndarray  # the weighted sum of the values so far
    row_max: ndarray
    row_sum: ndarray


class Store(NamedTuple):
    """The inputs have a row for each token, with its heads end to end. A layer that shares a cache has no keys."""

    queries: ndarray
    keys: ndarray
    values: ndarray
    key_size: int
    value_size: int
    has_window: int
    cache: ndarray
    scratch: Scratch


class Attend(NamedTuple):
    has_window: int
    looks_ahead: int
    window: int
    scale: float
    softcap: float  # or 0
    sinks: ndarray  # [heads], or empty
    cache: ndarray
    out: ndarray  # a row for each token, with its padded heads end to end
    scratch: Scratch


def count_block_elements(shape: CacheSpec) -> int:
    """Of one head."""
    return BLOCK_SIZE * (round_up(shape.key_size, LANES) + round_up(shape.value_size, LANES))


def allocate_scratch(threads: int, tokens: int, heads: int, shape: CacheSpec, stored: Any, dtype: Any) -> Scratch:
    """`stored` is the dtype of the cache, and `dtype` that of a product's left side."""
    group, key_size, value_size = (
        heads // shape.heads,
        *(round_up(n, LANES) for n in (shape.key_size, shape.value_size)),
    )
    # The padding keeps rows from lying a power of two apart, where they would evict each other from the L1 cache.
    rows, width = BLOCK_SIZE * group, TILE_BLOCKS * BLOCK_SIZE + 2 * LANES
    return Scratch(
        queries=zeros((shape.heads, tokens * group, key_size), dtype),
        vector=zeros((threads, round_up(max(key_size, value_size), COLUMNS)), stored),
        starts=zeros((threads, TILE_BLOCKS, PANELS), np.int64),
        scores=zeros((threads, rows, width), np.float32),
        weights=zeros((threads, rows, width), dtype),
        acc=zeros((threads, rows, round_up(value_size, COLUMNS)), np.float32),
        row_max=zeros((threads, rows), np.float32),
        row_sum=zeros((threads, rows), np.float32),
    )


def store_heads(thread: ThreadState, batch: BatchMetadata, rows: int, pointer: Any) -> None:
    """An op that puts the keys and values in the cache, and the queries in the scratch."""
    op = pointer[0]
    cache, queries, vector = op.cache, op.scratch.queries, op.scratch.vector[thread.number]
    group, shift = op.scratch.scores.shape[1] // BLOCK_SIZE, 2 // cache.itemsize
    slots, panel = batch.window_slots if op.has_window else batch.slots, BLOCK_SIZE * queries.shape[2]
    while next_exclusive_task(thread, len(cache) * len(batch.query_tiles)):
        head, tile = divmod(thread.state[TASK], len(batch.query_tiles))
        for row in range(batch.query_tiles[tile, 0], batch.query_tiles[tile, 0] + batch.query_tiles[tile, 1]):
            for index in range(group):
                _copy_head(op.queries[row], head * group + index, op.key_size, queries[head, row * group + index])
            if not len(op.keys):
                continue
            block, offset = cache[head, slots[row] // BLOCK_SIZE], slots[row] % BLOCK_SIZE
            _copy_head(op.keys[row], head, op.key_size, vector)
            for at in range(queries.shape[2]):
                block[np.uint64(panel_index(at, offset, shift))] = vector[np.uint64(at)]
            if offset == 0:  # clear a new block, because an unused slot's weight of 0 would not cancel a NaN
                for at in range(panel, len(block), LANES):
                    store(block, at, splat(0))
            _copy_head(op.values[row], head, op.value_size, vector)
            for start in range(0, op.value_size, LANES):
                for at in range(LANES):
                    index = panel + start * BLOCK_SIZE + panel_index(offset, at, shift)
                    block[np.uint64(index)] = vector[np.uint64(start + at)]


@inner
def _copy_head(row: ndarray, head: int, size: int, out: ndarray) -> None:
    for at in range(0, size, LANES):
        store(out, at, keep_first(load(row, head * size + at), size - at, 0))


def attend(thread: ThreadState, batch: BatchMetadata, tokens: int, pointer: Any) -> None:
    """An op. For each key tile it computes the scores, updates the softmax, and adds the weighted values."""
    op, me = pointer[0], thread.number
    cache, scratch, window = op.cache, op.scratch, op.window
    group, key_size = scratch.scores.shape[1] // BLOCK_SIZE, scratch.queries.shape[2]
    stride, panel, value_size = cache.shape[2], BLOCK_SIZE * key_size, cache.shape[2] // BLOCK_SIZE - key_size
    starts, acc, tables = scratch.starts[me], scratch.acc[me], batch.window_blocks if op.has_window else batch.blocks
    while next_task(thread, len(cache) * len(batch.query_tiles)):
        head, tile = divmod(thread.state[TASK], len(batch.query_tiles))
        first_row, rows = batch.query_tiles[tile, 0], batch.query_tiles[tile, 1] * group
        position, blocks, base = batch.positions[first_row], tables[batch.query_tiles[tile, 2] :], head * cache.shape[1]
        queries = scratch.queries[head, first_row * group : first_row * group + rows]
        for row in range(rows):
            scratch.row_max[me, row], scratch.row_sum[me, row] = LOWEST, 0
            if len(op.sinks):
                scratch.row_max[me, row], scratch.row_sum[me, row] = op.sinks[head * group + row % group] / op.scale, 1
            for at in range(0, acc.shape[1], LANES):
                store(acc[row], at, splat(0))

        looks_ahead, furthest = op.looks_ahead and len(batch.image_marks), position
        for token in range(rows // group if looks_ahead else 0):
            furthest = max(furthest, position + token + batch.image_marks[first_row + token, AHEAD])
        begin, last = max(0, position + 1 - window) // BLOCK_SIZE, furthest // BLOCK_SIZE
        while begin <= last:
            count = min(TILE_BLOCKS - begin % TILE_BLOCKS, last + 1 - begin)
            for block in range(0, count, PANELS):
                for each in range(PANELS):  # panels past the end repeat the last one, here and below
                    starts[0, each] = (base + blocks[begin + min(block + each, count - 1)]) * stride
                scores = scratch.scores[me, :, block * BLOCK_SIZE :]
                multiply(queries, cache, starts[:1], key_size, scores, np.bool_(False), panel)
            for row in range(rows):
                if op.softcap:
                    _cap(scratch.scores[me, row], count * BLOCK_SIZE, op.softcap / op.scale)
                end = position + row // group + 1 - begin * BLOCK_SIZE
                later = batch.image_marks[first_row + row // group, AHEAD] if looks_ahead else 0
                _online_softmax(scratch, me, row, count * BLOCK_SIZE, end - window, end + later, op.scale)
            for column in range(0, value_size, COLUMNS):
                for block in range(count):
                    for each in range(PANELS):
                        part = min(column + each * LANES, value_size - LANES) * BLOCK_SIZE
                        starts[block, each] = (base + blocks[begin + block]) * stride + panel + part
                weights, ahead = scratch.weights[me, :rows], TILE_BLOCKS * stride - panel
                multiply(weights, cache, starts[:count], np.int64(BLOCK_SIZE), acc[:, column:], np.bool_(True), ahead)
            begin += count

        if not commit(thread):
            continue
        for row in range(rows):
            target, share = op.out[first_row + row // group], splat(1 / scratch.row_sum[me, row])
            for at in range(0, value_size, LANES):
                store(target, (head * group + row % group) * value_size + at, load(acc[row], at) * share)


@inner
def _cap(scores: ndarray, width: int, limit: float) -> None:
    for at in range(0, width, LANES):
        store(scores, at, tanh(load(scores, at) * splat(1 / limit)) * splat(limit))


@inner
def _online_softmax(scratch: Scratch, me: int, row: int, width: int, begin: int, end: int, scale: float) -> None:
    """Turns a row's scores from `begin` to `end` into weights, and rescales its sums to the new maximum."""
    scores, weights, acc = scratch.scores[me, row], scratch.weights[me, row], scratch.acc[me, row]
    for at in range(min(begin, width)):
        scores[at] = -np.inf
    for at in range(max(0, end), width):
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
