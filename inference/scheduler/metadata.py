from collections.abc import Iterator
from itertools import pairwise
from typing import NamedTuple

import numpy as np
from numpy import ndarray

from inference.scheduler.blocks import BLOCK_SIZE, blocks_for
from inference.scheduler.scheduler import Span


class BatchMetadata(NamedTuple):
    """A plan as arrays of int64. Its tokens are packed end to end, a row each. Spans of one token come first."""

    tokens: ndarray  # -1 - i stands for the token that the step before draws from its logits' row i
    positions: ndarray
    slots: ndarray  # where their keys and values go: block * BLOCK_SIZE + offset
    sampled: ndarray  # the rows whose logits are wanted, in the plan's order: to sample from, then to score with
    query_tiles: ndarray  # [pieces, 3], for neighbouring tokens of one span: first row, tokens, start in `blocks`
    blocks: ndarray  # each span's blocks up to its last token


def build_metadata(plan: list[Span], tile_tokens: int | None) -> BatchMetadata:
    """Spans are cut into pieces at the positions that are multiples of `piece_tokens`."""
    tokens: list[int] = []
    positions: list[int] = []
    slots: list[int] = []
    query_tiles: list[tuple[int, int, int]] = []
    blocks: list[int] = []
    last_rows = {}
    for span in sorted(plan, key=lambda span: span.tokens > 1):
        sequence, own = span.sequence, range(span.start, span.end)
        query_tiles += (
            (len(tokens) + start - span.start, end - start, len(blocks)) for start, end in _cut(own, tile_tokens)
        )
        tokens += sequence.tokens[span.start : span.end]
        if span.end > len(sequence.tokens):
            tokens.append(-1 - sequence.pending_row)
        positions += own
        slots += (sequence.blocks[at // BLOCK_SIZE] * BLOCK_SIZE + at % BLOCK_SIZE for at in own)
        blocks += sequence.blocks[: blocks_for(span.end)]
        last_rows[sequence] = len(tokens) - 1
    sampled = [last_rows[span.sequence] for span in plan if span.samples]
    sampled += (last_rows[span.sequence] + at + 1 - span.end for span in plan for at in span.scored)
    return BatchMetadata(
        *(np.array(each, np.int64) for each in (tokens, positions, slots, sampled, query_tiles, blocks))
    )


def _cut(positions: range, size: int | None) -> Iterator[tuple[int, int]]:
    cuts = range(positions.start + size - positions.start % size, positions.stop, size) if size else ()
    return pairwise([positions.start, *cuts, positions.stop])
