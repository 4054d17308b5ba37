"""Paged attention. A program is one key head of one piece, so keys and values are read once for all its queries.

When a few sequences decode, that is too few programs to fill a GPU. Their keys are then split among several each.
"""

import math

import torch
import triton
import triton.language as tl
from torch import Tensor

from inference.kernels.attention import NO_WINDOW, AttentionRule, LayerCache
from inference.kernels.transfers import Batch
from inference.scheduler.blocks import BLOCK_SIZE

PREFILL_ROWS = 64  # of queries, for one program
LEAST_SIDE = 16  # of a matrix in tl.dot
ENOUGH_PROGRAMS = 512  # about four for each multiprocessor of a large GPU
MOST_SPLITS = 32
KEY_TILE_BYTES = 16384


def piece_tokens(group: int) -> int:
    return max(1, PREFILL_ROWS // group)


def attend(queries: Tensor, cache: LayerCache, batch: Batch, rule: AttentionRule) -> Tensor:
    """queries: [tokens, heads, size]. The batch's keys and values are already in the cache."""
    (_, heads, size), (key_heads, capacity, _) = queries.shape, cache.keys.shape
    group, padded = heads // key_heads, max(LEAST_SIDE, triton.next_power_of_2(size))
    keys_at_once = max(LEAST_SIDE, min(64, KEY_TILE_BYTES // (padded * queries.itemsize)))
    out = torch.empty_like(queries)

    def launch(first: int, count: int, tokens: int, splits: int) -> None:
        mixed = totals = None
        if splits > 1:
            mixed = queries.new_empty(count, heads, splits, size, dtype=torch.float32)
            totals = queries.new_empty(count, heads, splits, 2, dtype=torch.float32)
        tensors = queries, cache.keys, cache.values, batch.positions, batch.pieces, batch.blocks, out, mixed, totals
        numbers = first, capacity, rule.scale * math.log2(math.e), rule.window or NO_WINDOW
        rows = max(LEAST_SIDE, triton.next_power_of_2(tokens * group))
        shape = heads, group, size, padded, rows, keys_at_once, BLOCK_SIZE
        _attend[count, key_heads, splits](*tensors, *numbers, *shape, num_warps=4, num_stages=2)
        if splits > 1:
            _combine[(count * heads,)](mixed, totals, out, splits, size, padded, MOST_SPLITS)

    if singles := batch.singles:
        launch(0, singles, 1, min(MOST_SPLITS, triton.cdiv(ENOUGH_PROGRAMS, singles * key_heads)))
    if len(batch.pieces) > singles:
        launch(singles, len(batch.pieces) - singles, piece_tokens(group), 1)
    return out


@triton.jit(do_not_specialize=["first_piece"])
def _attend(
    queries: tl.tensor,
    keys: tl.tensor,
    values: tl.tensor,
    positions: tl.tensor,
    pieces: tl.tensor,
    blocks: tl.tensor,
    out: tl.tensor,
    split_mixed: tl.tensor,
    split_totals: tl.tensor,
    first_piece: tl.tensor,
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
    piece, head = pieces + 3 * (first_piece + tl.program_id(0)), tl.program_id(1).to(tl.int64)
    first_row, tokens, table = tl.load(piece), tl.load(piece + 1).to(tl.int32), blocks + tl.load(piece + 2)
    position = tl.load(positions + first_row).to(tl.int32)
    row, column = tl.arange(0, ROWS), tl.arange(0, PADDED)[None, :]
    token = row // GROUP
    query = (first_row + token) * HEADS + head * GROUP + row % GROUP
    wanted = (token < tokens)[:, None] & (column < SIZE)
    asking = tl.load(queries + query[:, None] * SIZE + column, wanted, 0.0)

    begin, end = tl.maximum(0, position + 1 - window), position + tokens
    share = tl.cdiv(tl.cdiv(end - begin, tl.num_programs(2)), KEYS) * KEYS
    begin += tl.program_id(2) * share
    end = tl.minimum(end, begin + share)
    highest = tl.full([ROWS], -1e30, tl.float32)  # finite, so that a row that sees nothing here gives 0, not NaN
    total = tl.zeros([ROWS], tl.float32)
    mixed = tl.zeros([ROWS, PADDED], tl.float32)
    for start in range(begin, end, KEYS):
        at = start + tl.arange(0, KEYS)
        slot = tl.load(table + at // BLOCK, at < end, 0) * BLOCK + at % BLOCK
        cached, written = (head * capacity + slot)[:, None] * SIZE + column, (at < end)[:, None] & (column < SIZE)
        scores = tl.dot(asking, tl.trans(tl.load(keys + cached, written, 0.0)), input_precision="ieee") * scale
        behind = (position + token)[:, None] - at[None, :]
        scores = tl.where((behind >= 0) & (behind < window), scores, float("-inf"))
        top = tl.maximum(highest, tl.max(scores, axis=1))
        weights, fade = tl.exp2(scores - top[:, None]), tl.exp2(highest - top)
        found = tl.load(values + cached, written, 0.0)
        mixed = tl.dot(weights.to(found.dtype), found, mixed * fade[:, None], input_precision="ieee")
        highest, total = top, total * fade + tl.sum(weights, axis=1)

    if split_mixed is None:
        tl.store(out + query[:, None] * SIZE + column, mixed / tl.maximum(total, 1.0)[:, None], wanted)
    else:
        part = query * tl.num_programs(2) + tl.program_id(2)
        tl.store(split_mixed + part[:, None] * SIZE + column, mixed, wanted)
        tl.store(split_totals + 2 * part, highest, token < tokens)
        tl.store(split_totals + 2 * part + 1, total, token < tokens)


@triton.jit(do_not_specialize=["splits"])
def _combine(
    mixed: tl.tensor,
    totals: tl.tensor,
    out: tl.tensor,
    splits: tl.tensor,
    SIZE: tl.constexpr,
    PADDED: tl.constexpr,
    SPLITS: tl.constexpr,
) -> None:
    query, split, column = tl.program_id(0), tl.arange(0, SPLITS), tl.arange(0, PADDED)
    part, used = query * splits + split, split < splits
    highest = tl.load(totals + 2 * part, used, float("-inf"))
    fade = tl.exp2(highest - tl.max(highest))
    parts = tl.load(mixed + part[:, None] * SIZE + column[None, :], used[:, None] & (column < SIZE)[None, :], 0.0)
    total = tl.sum(tl.load(totals + 2 * part + 1, used, 0.0) * fade)
    tl.store(out + query * SIZE + column, tl.sum(parts * fade[:, None], axis=0) / total, column < SIZE)
