"""Divides a step's attention among programs. A program is one key head of one query tile.

A small batch has too few tiles to fill a GPU, and one long sequence would keep a large batch waiting. So, as in
Flash-Decoding, a tile's keys can be split among several programs, whose partial softmaxes are then merged.
"""

from dataclasses import dataclass

import numpy as np
from numpy import ndarray

from inference.scheduler.metadata import BatchMetadata

PROGRAMS_PER_MULTIPROCESSOR = 4  # for tiles of one token. Tall tiles aim at half as many
MAX_SPLITS = 64
LEAST_SHARE = 112  # keys, for one program of a split tile
SHARE_PER_TOKEN = 16  # more keys for each token of a tile, since each has partial results to merge
MERGED_AT_ONCE = 64  # tokens

_NO_TASKS, _NO_MERGES = np.zeros((0, 6), np.int64), np.zeros((0, 3), np.int64)


@dataclass(frozen=True)
class Tiling:
    target: int  # splitting aims at this many tasks. A task has a program for each key head
    tokens: int  # in a tall tile
    window: int | None

    @property
    def few_talls(self) -> int:
        """More tall tiles than this fill the GPU, and merging their splits would take longer than it saves."""
        return self.target // 4

    def most_partials(self, has_talls: bool) -> int:
        # Rounding at most doubles the tasks of the tiles that are split.
        return 2 * self.target + has_talls * 4 * self.few_talls * self.tokens

    def most_rows(self, tokens: int, sequences: int, has_talls: bool) -> tuple[int, int, int]:
        """The room for the arrays of a Schedule. Padding takes time, so a step of many short prompts may not fit."""
        talls = max(tokens // self.tokens + min(sequences, 8 + tokens // 32), 3 * self.few_talls)
        return min(tokens, sequences) + self.target, has_talls * talls, tokens + MERGED_AT_ONCE

    def divide(self, metadata: BatchMetadata) -> tuple[ndarray, ndarray, ndarray]:
        """Returns the arrays of a Schedule. `metadata` has one query tile for each span, with the decodes first."""
        row, length, table = metadata.query_tiles.T
        table, count = table + len(metadata.blocks) * bool(self.window), np.count_nonzero(length == 1)
        singles, merges = self._split(metadata, row[:count], length[:count], table[:count], self.target, 0)
        if count == len(row):
            return singles, _NO_TASKS, merges
        span, index = _expand(-(-length[count:] // self.tokens))
        span, skipped = span + count, index * self.tokens
        tiles = row[span] + skipped, np.minimum(length[span] - skipped, self.tokens), table[span]
        target = 2 * self.few_talls if len(span) <= self.few_talls else 1
        talls, more = self._split(metadata, *tiles, target, 2 * self.target)
        return singles, talls[::-1], np.concatenate((merges, more))  # a prompt's last tiles take longest, so go first

    def _split(
        self, metadata: BatchMetadata, row: ndarray, length: ndarray, table: ndarray, target: int, base: int
    ) -> tuple[ndarray, ndarray]:
        """Returns the tiles' tasks and merges. Their partial results start at the index `base`."""
        keys = metadata.positions[row] + length
        keys = np.minimum(keys, self.window + length - 1) if self.window else keys
        share = max(LEAST_SHARE + SHARE_PER_TOKEN * int(length.max(initial=0)), -(-int(keys.sum()) // target))
        splits = np.minimum(np.maximum((keys + share // 2) // share, 1), MAX_SPLITS)
        if splits.sum() == len(splits):
            return np.array((row, length, table, splits, splits - 1, splits - 1)).T, _NO_MERGES
        merged = length * (splits > 1)
        first = base + (merged * splits).cumsum() - merged * splits
        tile, split = _expand(splits)
        tasks = np.array((row[tile], length[tile], table[tile], splits[tile], split, first[tile] + split))
        tile, token = _expand(merged)
        return tasks.T, np.array((row[tile] + token, first[tile] + token * splits[tile], splits[tile])).T


def _expand(counts: ndarray) -> tuple[ndarray, ndarray]:
    """Repeats each index `counts[index]` times. Returns the indices, and each one's number among its repeats."""
    index = np.arange(len(counts)).repeat(counts)
    return index, np.arange(len(index)) - (counts.cumsum() - counts)[index]
