"""Paged FlashAttention, with windows, sinks and soft caps. `tiling` says how a step is divided among programs."""

import math

import torch
import triton
import triton.language as tl
from torch import Tensor

from inference.kernels.cuda.card import Card
from inference.kernels.cuda.inputs import Inputs, Schedule
from inference.kernels.cuda.tiling import MAX_SPLITS, MERGED_AT_ONCE, PROGRAMS_PER_MULTIPROCESSOR, Tiling
from inference.kernels.interface import NO_WINDOW, AttentionSpec
from inference.kernels.plain.attention import LayerCache
from inference.scheduler.blocks import BLOCK_SIZE
from inference.scheduler.media import AHEAD, MARKS

MIN_DOT_SIZE = 16  # the smallest side of a matrix that tl.dot accepts
MOST_ROWS, MOST_KEYS = 128, 64  # in a tile. A row is one query head of one token
KEY_TILE_BYTES = 16384  # of keys in one iteration, which keeps a program within shared memory

_BLOCK, _LOG2_E = tl.constexpr(BLOCK_SIZE), tl.constexpr(math.log2(math.e))
_AHEAD, _MARKS = tl.constexpr(AHEAD), tl.constexpr(MARKS)


class Attention:
    """The kernels' settings for one layer."""

    def __init__(self, spec: AttentionSpec, dtype: torch.dtype, card: Card) -> None:
        self._spec, self._card, cache = spec, card, spec.cache
        self._group = spec.heads // cache.heads
        self._sizes = cache.key_size, _padded(cache.key_size), cache.value_size, _padded(cache.value_size)
        row_bytes = max(self._sizes) * dtype.itemsize
        self._keys = max(MIN_DOT_SIZE, min(MOST_KEYS, KEY_TILE_BYTES // row_bytes))
        rows = min(MOST_ROWS, KEY_TILE_BYTES * (1 + card.is_large) // row_bytes)
        target = max(1, PROGRAMS_PER_MULTIPROCESSOR * card.multiprocessors // cache.heads)
        self.tiling = Tiling(target, max(2, rows // self._group), cache.window)

    def __call__(
        self, queries: Tensor, keys: Tensor, values: Tensor, cache: LayerCache, inputs: Inputs, schedule: Schedule
    ) -> Tensor:
        """Stores the keys and values, and attends. All are [tokens, heads, size]. Padding rows are left unwritten."""
        spec, capacity = self._spec, cache.keys.shape[1]
        if spec.shares is None:
            slots = inputs.window_slots if spec.cache.window else inputs.slots
            new = keys, *keys.stride(), values, *values.stride()
            _store[len(keys), spec.cache.heads](
                *new, slots, cache.keys, cache.values, capacity, *self._sizes, num_warps=1
            )
        size, partials = spec.cache.value_size, self.tiling.most_partials(len(schedule.talls) > 0)
        acc, stats = (queries.new_empty(partials, spec.heads, width, dtype=torch.float32) for width in (size, 2))
        out = queries.new_empty(len(queries), spec.heads, size)
        optional = spec.sinks, inputs.image_marks if spec.looks_ahead else None
        tensors = queries, cache.keys, cache.values, *optional, inputs.positions, inputs.blocks, out, acc, stats
        scalars = capacity, spec.scale, spec.softcap or None, spec.cache.window or NO_WINDOW
        for tasks, tokens in (schedule.talls, self.tiling.tokens), (schedule.singles, 1):
            if len(tasks):
                shape = spec.heads, self._group, *self._sizes, _padded(tokens * self._group), self._keys
                skips_masks, stages = tokens > 1 and not spec.cache.window, 2 + (tokens > 1 and self._card.is_large)
                _attend[(len(tasks) * spec.cache.heads,)](
                    tasks, *tensors, *scalars, *shape, skips_masks, num_stages=stages
                )
        grid = min(len(queries), MERGED_AT_ONCE), spec.heads
        _combine[grid](acc, stats, schedule.merges, out, *self._sizes[2:], MAX_SPLITS)
        return out


def _padded(size: int) -> int:
    return max(MIN_DOT_SIZE, triton.next_power_of_2(size))


@triton.jit(do_not_specialize=["capacity", "key_head_stride", "value_head_stride"])
def _store(
    new_keys: tl.tensor,
    key_stride: tl.tensor,
    key_head_stride: tl.tensor,
    KEY_STEP: tl.constexpr,
    new_values: tl.tensor,
    value_stride: tl.tensor,
    value_head_stride: tl.tensor,
    VALUE_STEP: tl.constexpr,
    slots: tl.tensor,
    keys: tl.tensor,
    values: tl.tensor,
    capacity: tl.tensor,
    SIZE: tl.constexpr,
    PADDED: tl.constexpr,
    VALUE_SIZE: tl.constexpr,
    VALUE_PADDED: tl.constexpr,
) -> None:
    token, head = tl.program_id(0).to(tl.int64), tl.program_id(1).to(tl.int64)
    slot, at, value_at = head * capacity + tl.load(slots + token), tl.arange(0, PADDED), tl.arange(0, VALUE_PADDED)
    key = tl.load(new_keys + token * key_stride + head * key_head_stride + at * KEY_STEP, at < SIZE)
    source = new_values + token * value_stride + head * value_head_stride
    value = tl.load(source + value_at * VALUE_STEP, value_at < VALUE_SIZE)
    tl.store(keys + slot * SIZE + at, key, at < SIZE)
    tl.store(values + slot * VALUE_SIZE + value_at, value, value_at < VALUE_SIZE)


@triton.jit(do_not_specialize=["capacity", "window"])
def _attend(
    tasks: tl.tensor,
    queries: tl.tensor,
    keys: tl.tensor,
    values: tl.tensor,
    sinks: tl.tensor,
    marks: tl.tensor,
    positions: tl.tensor,
    blocks: tl.tensor,
    out: tl.tensor,
    split_acc: tl.tensor,
    split_stats: tl.tensor,
    capacity: tl.tensor,
    scale: tl.tensor,
    softcap: tl.tensor,
    window: tl.tensor,
    HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    SIZE: tl.constexpr,
    PADDED: tl.constexpr,
    VALUE_SIZE: tl.constexpr,
    VALUE_PADDED: tl.constexpr,
    ROWS: tl.constexpr,
    KEYS: tl.constexpr,
    SKIPS_MASKS: tl.constexpr,
) -> None:
    task, head = tasks + 6 * (tl.program_id(0) // (HEADS // GROUP)), (tl.program_id(0) % (HEADS // GROUP)).to(tl.int64)
    first_row, tokens, table = tl.load(task), tl.load(task + 1).to(tl.int32), blocks + tl.load(task + 2)
    splits, split, first_partial = tl.load(task + 3).to(tl.int32), tl.load(task + 4).to(tl.int32), tl.load(task + 5)
    position = tl.load(positions + first_row).to(tl.int32)
    if tokens == 0:
        return
    row, column = tl.arange(0, ROWS), tl.arange(0, PADDED)[None, :]
    token, own_head = row // GROUP, head * GROUP + row % GROUP
    query = (first_row + token) * HEADS + own_head
    q = tl.load(queries + query[:, None] * SIZE + column, (token < tokens)[:, None] & (column < SIZE), 0.0)

    begin, end = tl.maximum(0, position + 1 - window), position + tokens
    last, reach = position + token, window  # a row sees the `reach` keys that end with its `last`
    if marks is not None:
        later = tl.load(marks + (first_row + token) * _MARKS + _AHEAD, token < tokens, 0).to(tl.int32)
        last, reach = last + later, (window + later)[:, None]
        end = tl.max(tl.where(token < tokens, last, 0)) + 1
    share = tl.cdiv(tl.cdiv(end - begin, splits), KEYS) * KEYS
    begin += split * share
    end = tl.minimum(end, begin + share)
    row_max = tl.full([ROWS], -1e30, tl.float32)  # finite, so that a fully masked row gives 0 and not NaN
    row_sum = tl.zeros([ROWS], tl.float32)
    if sinks is not None:  # a sink is a key with no value, which the first split counts
        row_max = tl.where(split == 0, tl.load(sinks + own_head) * _LOG2_E, row_max)
        row_sum += tl.where(split == 0, 1.0, 0.0)
    state = tl.zeros([ROWS, VALUE_PADDED], tl.float32), row_max, row_sum
    cache = keys + head * capacity * SIZE, values + head * capacity * VALUE_SIZE, table
    last = last.to(tl.uint32)
    if SKIPS_MASKS:  # every query of the tile sees the keys before its first
        seen = tl.maximum(begin, tl.minimum(end, position) // KEYS * KEYS)
        state = _add_keys(state, q, cache, begin, seen, last, scale, softcap, None, SIZE, VALUE_SIZE, KEYS)
        begin = seen
    acc, row_max, row_sum = _add_keys(state, q, cache, begin, end, last, scale, softcap, reach, SIZE, VALUE_SIZE, KEYS)

    value_column = tl.arange(0, VALUE_PADDED)[None, :]
    valid = (token < tokens)[:, None] & (value_column < VALUE_SIZE)
    if splits == 1:
        tl.store(out + query[:, None] * VALUE_SIZE + value_column, acc / tl.maximum(row_sum, 1e-9)[:, None], valid)
    else:
        part = (first_partial + token * splits) * HEADS + own_head
        tl.store(split_acc + part[:, None] * VALUE_SIZE + value_column, acc, valid)
        tl.store(split_stats + 2 * part, row_max, token < tokens)
        tl.store(split_stats + 2 * part + 1, row_sum, token < tokens)


@triton.jit
def _add_keys(
    state: tl.tuple,
    q: tl.tensor,
    cache: tl.tuple,
    begin: tl.tensor,
    end: tl.tensor,
    last: tl.tensor,
    scale: tl.tensor,
    softcap: tl.tensor,
    window: tl.tensor,
    SIZE: tl.constexpr,
    VALUE_SIZE: tl.constexpr,
    KEYS: tl.constexpr,
) -> tl.tuple:
    """Continues an online softmax, in base 2. With no `window`, nothing is masked, and KEYS must divide the range."""
    acc, row_max, row_sum = state
    keys, values, table = cache
    column, value_column = tl.arange(0, q.shape[1])[None, :], tl.arange(0, acc.shape[1])[None, :]
    factor = (scale if softcap is None else softcap) * _LOG2_E
    for start in range(begin, end, KEYS):
        at = (start + tl.arange(0, KEYS)).to(tl.uint32)  # unsigned, since that makes the divisions single shifts
        written = tl.full([KEYS], True, tl.int1) if window is None else at < end
        slot = (tl.load(table + at // _BLOCK, written, 0).to(tl.uint32) * _BLOCK + at % _BLOCK).to(tl.int64)[:, None]
        k = tl.load(keys + slot * SIZE + column, written[:, None] & (column < SIZE), 0.0)
        scores = tl.dot(q, tl.trans(k), input_precision="ieee")
        if softcap is not None:
            scores = 2 * tl.sigmoid(scores * (2 * scale / softcap)) - 1  # tanh
        if window is not None:  # the distance wraps around for a later key
            scores = tl.where(last[:, None] - at[None, :] < window, scores, float("-inf"))
        new_max = tl.maximum(row_max, tl.max(scores, axis=1) * factor)
        weights, rescale = tl.exp2(scores * factor - new_max[:, None]), tl.exp2(row_max - new_max)
        v = tl.load(values + slot * VALUE_SIZE + value_column, written[:, None] & (value_column < VALUE_SIZE), 0.0)
        acc = tl.dot(weights.to(v.dtype), v, acc * rescale[:, None], input_precision="ieee")
        row_max, row_sum = new_max, row_sum * rescale + tl.sum(weights, axis=1)
    return acc, row_max, row_sum


@triton.jit
def _combine(
    acc: tl.tensor,
    stats: tl.tensor,
    merges: tl.tensor,
    out: tl.tensor,
    SIZE: tl.constexpr,
    PADDED: tl.constexpr,
    SPLITS: tl.constexpr,
) -> None:
    head, heads, split, column = tl.program_id(1), tl.num_programs(1), tl.arange(0, SPLITS), tl.arange(0, PADDED)
    merge = merges + 3 * tl.program_id(0)
    token, first, splits = tl.load(merge), tl.load(merge + 1), tl.load(merge + 2)
    while splits > 0:
        part, used = (first + split) * heads + head, split < splits
        row_max = tl.load(stats + 2 * part, used, float("-inf"))
        rescale = tl.exp2(row_max - tl.max(row_max))
        parts = tl.load(acc + part[:, None] * SIZE + column[None, :], used[:, None] & (column < SIZE)[None, :], 0.0)
        row_sum = tl.sum(tl.load(stats + 2 * part + 1, used, 0.0) * rescale)
        merged = tl.sum(parts * rescale[:, None], axis=0) / row_sum
        tl.store(out + (token * heads + head) * SIZE + column, merged, column < SIZE)
        merge += 3 * tl.num_programs(0)
        token, first, splits = tl.load(merge), tl.load(merge + 1), tl.load(merge + 2)
