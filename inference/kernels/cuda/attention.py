"""Paged FlashAttention. A program is one key head of one query tile, so its queries share each read of the cache.

A small batch of decodes has too few programs to fill a GPU. As in Flash-Decoding, each sequence's keys are then split
among several programs, and `_combine` merges their partial softmaxes.
"""

import math

import torch
import triton
import triton.language as tl
from torch import Tensor

from inference.kernels.attention import NO_WINDOW, AttentionParams, LayerCache
from inference.kernels.transfers import Batch
from inference.scheduler.blocks import BLOCK_SIZE

PREFILL_ROWS = 64  # query rows (tokens * query heads for each key head) in one program
MIN_DOT_SIZE = 16  # the smallest side of a matrix that tl.dot accepts
TARGET_PROGRAMS = 512  # about four for each multiprocessor of a large GPU
MAX_SPLITS = 32
KEY_TILE_BYTES = 16384  # of keys in one iteration, which keeps a program within shared memory


def tile_tokens(group: int) -> int:
    return max(1, PREFILL_ROWS // group)


def attend(queries: Tensor, cache: LayerCache, batch: Batch, params: AttentionParams) -> Tensor:
    """queries: [tokens, heads, size]. The batch's keys and values are already in the cache."""
    (_, heads, size), (key_heads, capacity, _) = queries.shape, cache.keys.shape
    group, padded = heads // key_heads, max(MIN_DOT_SIZE, triton.next_power_of_2(size))
    keys_at_once = max(MIN_DOT_SIZE, min(64, KEY_TILE_BYTES // (padded * queries.itemsize)))
    out = torch.empty_like(queries)

    def launch(first: int, count: int, tokens: int, splits: int) -> None:
        acc = stats = None
        if splits > 1:
            acc = queries.new_empty(count, heads, splits, size, dtype=torch.float32)
            stats = queries.new_empty(count, heads, splits, 2, dtype=torch.float32)
        tensors = queries, cache.keys, cache.values, batch.positions, batch.query_tiles, batch.blocks, out, acc, stats
        scalars = first, capacity, params.scale * math.log2(math.e), params.window or NO_WINDOW
        rows = max(MIN_DOT_SIZE, triton.next_power_of_2(tokens * group))
        shape = heads, group, size, padded, rows, keys_at_once, BLOCK_SIZE
        _attend[count, key_heads, splits](*tensors, *scalars, *shape, num_warps=4, num_stages=2)
        if splits > 1:
            _combine[(count * heads,)](acc, stats, out, splits, size, padded, MAX_SPLITS)

    if decodes := batch.decodes:
        launch(0, decodes, 1, min(MAX_SPLITS, triton.cdiv(TARGET_PROGRAMS, decodes * key_heads)))
    if len(batch.query_tiles) > decodes:
        launch(decodes, len(batch.query_tiles) - decodes, tile_tokens(group), 1)
    return out


@triton.jit(do_not_specialize=["first_tile"])
def _attend(
    queries: tl.tensor,
    keys: tl.tensor,
    values: tl.tensor,
    positions: tl.tensor,
    query_tiles: tl.tensor,
    blocks: tl.tensor,
    out: tl.tensor,
    split_acc: tl.tensor,
    split_stats: tl.tensor,
    first_tile: tl.tensor,
    capacity: tl.tensor,
    scale: tl.tensor,
    window: tl.tensor,
    HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    SIZE: tl.constexpr,
    PADDED: tl.constexpr,
    ROWS: tl.constexpr,
    KEYS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    tile, head = query_tiles + 3 * (first_tile + tl.program_id(0)), tl.program_id(1).to(tl.int64)
    first_row, tokens, table = tl.load(tile), tl.load(tile + 1).to(tl.int32), blocks + tl.load(tile + 2)
    position = tl.load(positions + first_row).to(tl.int32)
    row, column = tl.arange(0, ROWS), tl.arange(0, PADDED)[None, :]
    token = row // GROUP
    query = (first_row + token) * HEADS + head * GROUP + row % GROUP
    valid = (token < tokens)[:, None] & (column < SIZE)
    q = tl.load(queries + query[:, None] * SIZE + column, valid, 0.0)

    begin, end = tl.maximum(0, position + 1 - window), position + tokens
    share = tl.cdiv(tl.cdiv(end - begin, tl.num_programs(2)), KEYS) * KEYS
    begin += tl.program_id(2) * share
    end = tl.minimum(end, begin + share)
    row_max = tl.full([ROWS], -1e30, tl.float32)  # finite, so that a fully masked row gives 0 and not NaN
    row_sum = tl.zeros([ROWS], tl.float32)
    acc = tl.zeros([ROWS, PADDED], tl.float32)
    for start in range(begin, end, KEYS):  # an online softmax, in base 2
        at = start + tl.arange(0, KEYS)
        slot = tl.load(table + at // BLOCK, at < end, 0) * BLOCK + at % BLOCK
        cached, written = (head * capacity + slot)[:, None] * SIZE + column, (at < end)[:, None] & (column < SIZE)
        scores = tl.dot(q, tl.trans(tl.load(keys + cached, written, 0.0)), input_precision="ieee") * scale
        distance = (position + token)[:, None] - at[None, :]
        scores = tl.where((distance >= 0) & (distance < window), scores, float("-inf"))
        new_max = tl.maximum(row_max, tl.max(scores, axis=1))
        weights, rescale = tl.exp2(scores - new_max[:, None]), tl.exp2(row_max - new_max)
        v = tl.load(values + cached, written, 0.0)
        acc = tl.dot(weights.to(v.dtype), v, acc * rescale[:, None], input_precision="ieee")
        row_max, row_sum = new_max, row_sum * rescale + tl.sum(weights, axis=1)

    if split_acc is None:
        tl.store(out + query[:, None] * SIZE + column, acc / tl.maximum(row_sum, 1.0)[:, None], valid)
    else:
        part = query * tl.num_programs(2) + tl.program_id(2)
        tl.store(split_acc + part[:, None] * SIZE + column, acc, valid)
        tl.store(split_stats + 2 * part, row_max, token < tokens)
        tl.store(split_stats + 2 * part + 1, row_sum, token < tokens)


@triton.jit(do_not_specialize=["splits"])
def _combine(
    acc: tl.tensor,
    stats: tl.tensor,
    out: tl.tensor,
    splits: tl.tensor,
    SIZE: tl.constexpr,
    PADDED: tl.constexpr,
    SPLITS: tl.constexpr,
) -> None:
    query, split, column = tl.program_id(0), tl.arange(0, SPLITS), tl.arange(0, PADDED)
    part, used = query * splits + split, split < splits
    row_max = tl.load(stats + 2 * part, used, float("-inf"))
    rescale = tl.exp2(row_max - tl.max(row_max))
    parts = tl.load(acc + part[:, None] * SIZE + column[None, :], used[:, None] & (column < SIZE)[None, :], 0.0)
    row_sum = tl.sum(tl.load(stats + 2 * part + 1, used, 0.0) * rescale)
    tl.store(out + query * SIZE + column, tl.sum(parts * rescale[:, None], axis=0) / row_sum, column < SIZE)
