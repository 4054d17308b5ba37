"""Paged FlashAttention. A program is one key head of one query tile, so its queries share each read of the cache.

A small batch has too few tiles to fill a GPU, and one long sequence would keep a large batch waiting. So, as in
Flash-Decoding, a tile's keys can be split among several programs, and `_combine` merges their partial softmaxes.
"""

import math
from dataclasses import dataclass

import numpy as np
import torch
import triton
import triton.language as tl
from numpy import ndarray
from torch import Tensor

from inference.kernels.attention import NO_WINDOW, AttentionParams, LayerCache
from inference.kernels.cuda.inputs import Inputs
from inference.scheduler.blocks import BLOCK_SIZE
from inference.scheduler.metadata import BatchMetadata

PREFILL_ROWS = 64  # query rows (tokens * query heads for each key head) in one program
MIN_DOT_SIZE = 16  # the smallest side of a matrix that tl.dot accepts
TARGET_PROGRAMS = 512  # about four for each multiprocessor of a large GPU
MAX_SPLITS = 64
LEAST_SHARE = 128  # keys, for one program of a split tile
MERGED_AT_ONCE = 64  # tokens
KEY_TILE_BYTES = 16384  # of keys in one iteration, which keeps a program within shared memory
MOST_KEYS, WARPS, STAGES = 64, 4, 2


@dataclass(frozen=True)
class Tiling:
    """How a step's attention is divided among programs."""

    key_heads: int
    tokens: int  # in a tile

    @classmethod
    def for_prompts(cls, heads: int, key_heads: int) -> "Tiling":
        return cls(key_heads, max(1, PREFILL_ROWS // (heads // key_heads)))

    @property
    def target(self) -> int:
        """Splitting aims at this many tasks. A task has a program for each key head."""
        return max(1, TARGET_PROGRAMS // self.key_heads)

    @property
    def most_partials(self) -> int:
        return 2 * self.target * self.tokens  # rounding up at most doubles the tasks of the tiles that are split

    def most_tasks(self, tokens: int, sequences: int) -> int:
        return min(tokens, sequences + tokens // self.tokens) + self.target

    def divide(self, metadata: BatchMetadata) -> tuple[ndarray, ndarray]:
        """Returns the `tasks` and `merges` of Inputs. `metadata` has one query tile for each span."""
        row, length, table = metadata.query_tiles.T
        if len(metadata.tokens) > len(row):
            span, place = _expand(-(-length // self.tokens))
            skipped = place * self.tokens
            row, length, table = row[span] + skipped, np.minimum(length[span] - skipped, self.tokens), table[span]
        keys = metadata.positions[row] + length
        share = max(LEAST_SHARE, -(-int(keys.sum()) // self.target))
        splits = np.minimum(-(-keys // share), MAX_SPLITS)
        partials = splits * length * (splits > 1)
        first_partial = partials.cumsum() - partials
        tile, split = _expand(splits)
        tasks = np.array((row[tile], length[tile], table[tile], splits[tile], split, first_partial[tile] + split))
        tile, token = _expand(length)
        merges = np.array((first_partial[tile] + token * splits[tile], splits[tile]))
        return tasks.T[::-1], merges.T  # a prompt's last tiles take the longest, so they start first


def _expand(counts: ndarray) -> tuple[ndarray, ndarray]:
    """Repeats each index `counts[index]` times. Returns the indices, and each one's place among its repeats."""
    index = np.arange(len(counts)).repeat(counts)
    return index, np.arange(len(index)) - (counts.cumsum() - counts)[index]


def attend(queries: Tensor, cache: LayerCache, inputs: Inputs, tiling: Tiling, params: AttentionParams) -> Tensor:
    """queries: [tokens, heads, size]. The step's keys and values are already in the cache."""
    (tokens, heads, size), (key_heads, capacity, _) = queries.shape, cache.keys.shape
    group, padded = heads // key_heads, max(MIN_DOT_SIZE, triton.next_power_of_2(size))
    keys_at_once = max(MIN_DOT_SIZE, min(MOST_KEYS, KEY_TILE_BYTES // (padded * queries.itemsize)))
    rows = max(MIN_DOT_SIZE, triton.next_power_of_2(tiling.tokens * group))
    acc, stats = (queries.new_empty(tiling.most_partials, heads, width, dtype=torch.float32) for width in (size, 2))
    out = torch.empty_like(queries)
    tensors = queries, cache.keys, cache.values, inputs.positions, inputs.tasks, inputs.blocks, out, acc, stats
    scalars = capacity, params.scale * math.log2(math.e), params.window or NO_WINDOW
    shape = heads, group, size, padded, rows, keys_at_once, BLOCK_SIZE
    _attend[(len(inputs.tasks) * key_heads,)](*tensors, *scalars, *shape, num_warps=WARPS, num_stages=STAGES)
    _combine[min(tokens, MERGED_AT_ONCE), heads](acc, stats, inputs.merges, out, tokens, size, padded, MAX_SPLITS)
    return out


@triton.jit
def _attend(
    queries: tl.tensor,
    keys: tl.tensor,
    values: tl.tensor,
    positions: tl.tensor,
    tasks: tl.tensor,
    blocks: tl.tensor,
    out: tl.tensor,
    split_acc: tl.tensor,
    split_stats: tl.tensor,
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
    task, head = tasks + 6 * (tl.program_id(0) // (HEADS // GROUP)), (tl.program_id(0) % (HEADS // GROUP)).to(tl.int64)
    first_row, tokens, table = tl.load(task), tl.load(task + 1).to(tl.int32), blocks + tl.load(task + 2)
    splits, split, first_partial = tl.load(task + 3).to(tl.int32), tl.load(task + 4).to(tl.int32), tl.load(task + 5)
    if tokens == 0:
        return
    position = tl.load(positions + first_row).to(tl.int32)
    row, column = tl.arange(0, ROWS), tl.arange(0, PADDED)[None, :]
    token = row // GROUP
    query = (first_row + token) * HEADS + head * GROUP + row % GROUP
    valid = (token < tokens)[:, None] & (column < SIZE)
    q = tl.load(queries + query[:, None] * SIZE + column, valid, 0.0)

    begin, end = tl.maximum(0, position + 1 - window), position + tokens
    share = tl.cdiv(tl.cdiv(end - begin, splits), KEYS) * KEYS
    begin += split * share
    end = tl.minimum(end, begin + share)
    row_max = tl.full([ROWS], -1e30, tl.float32)  # finite, so that a fully masked row gives 0 and not NaN
    row_sum = tl.zeros([ROWS], tl.float32)
    acc = tl.zeros([ROWS, PADDED], tl.float32)
    keys, values = keys + head * capacity * SIZE, values + head * capacity * SIZE
    for start in range(begin, end, KEYS):  # an online softmax, in base 2
        at = (start + tl.arange(0, KEYS)).to(tl.uint32)  # unsigned, since that makes the divisions single shifts
        slot = tl.load(table + at // BLOCK, at < end, 0).to(tl.uint32) * BLOCK + at % BLOCK
        cached, written = slot.to(tl.int64)[:, None] * SIZE + column, (at < end)[:, None] & (column < SIZE)
        scores = tl.dot(q, tl.trans(tl.load(keys + cached, written, 0.0)), input_precision="ieee") * scale
        distance = (position + token).to(tl.uint32)[:, None] - at[None, :]  # it wraps around for a later key
        scores = tl.where(distance < window, scores, float("-inf"))
        new_max = tl.maximum(row_max, tl.max(scores, axis=1))
        weights, rescale = tl.exp2(scores - new_max[:, None]), tl.exp2(row_max - new_max)
        v = tl.load(values + cached, written, 0.0)
        acc = tl.dot(weights.to(v.dtype), v, acc * rescale[:, None], input_precision="ieee")
        row_max, row_sum = new_max, row_sum * rescale + tl.sum(weights, axis=1)

    if splits == 1:
        tl.store(out + query[:, None] * SIZE + column, acc / tl.maximum(row_sum, 1.0)[:, None], valid)
    else:
        part = (first_partial + token * splits) * HEADS + head * GROUP + row % GROUP
        tl.store(split_acc + part[:, None] * SIZE + column, acc, valid)
        tl.store(split_stats + 2 * part, row_max, token < tokens)
        tl.store(split_stats + 2 * part + 1, row_sum, token < tokens)


@triton.jit(do_not_specialize=["tokens"])
def _combine(
    acc: tl.tensor,
    stats: tl.tensor,
    merges: tl.tensor,
    out: tl.tensor,
    tokens: tl.tensor,
    SIZE: tl.constexpr,
    PADDED: tl.constexpr,
    SPLITS: tl.constexpr,
) -> None:
    head, heads, split, column = tl.program_id(1), tl.num_programs(1), tl.arange(0, SPLITS), tl.arange(0, PADDED)
    for token in range(tl.program_id(0), tokens, tl.num_programs(0)):
        first, splits = tl.load(merges + 2 * token), tl.load(merges + 2 * token + 1)
        if splits > 1:
            part, used = (first + split) * heads + head, split < splits
            row_max = tl.load(stats + 2 * part, used, float("-inf"))
            rescale = tl.exp2(row_max - tl.max(row_max))
            parts = tl.load(acc + part[:, None] * SIZE + column[None, :], used[:, None] & (column < SIZE)[None, :], 0.0)
            row_sum = tl.sum(tl.load(stats + 2 * part + 1, used, 0.0) * rescale)
            merged = tl.sum(parts * rescale[:, None], axis=0) / row_sum
            tl.store(out + (token * heads + head) * SIZE + column, merged, column < SIZE)
