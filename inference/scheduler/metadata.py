from collections.abc import Iterator
from itertools import pairwise
from typing import NamedTuple

import numpy as np
from numpy import ndarray

from inference.scheduler.blocks import BLOCK_SIZE, blocks_for
from inference.scheduler.plan import Span


class BatchMetadata(NamedTuple):
    """A step's plan as int64 arrays. Its tokens are packed end to end, one row each, with the decodes first."""

    tokens: ndarray  # -1 - i is a placeholder for the token that the previous step samples from its row i
    positions: ndarray
    slots: ndarray  # where each token's keys and values go in the KV cache: block * BLOCK_SIZE + offset
    sampled: ndarray  # the rows that need logits, in the plan's order: for sampling, prompt logprobs, then guesses
    query_tiles: ndarray  # [tiles, 3], for each run of tokens of one span: first row, length, start in `blocks`
    blocks: ndarray  # the spans' block tables end to end, each up to the span's last token
    # The same two for layers with a window, which have blocks of their own. An entry before the window means nothing.
    window_slots: ndarray
    window_blocks: ndarray
    rope_positions: ndarray  # what the model gets as positions. With longrope, a long sequence's are past the switch


def build_metadata(plan: list[Span], tile_tokens: int | None) -> BatchMetadata:
    """Cuts spans into query tiles at the positions that are multiples of `tile_tokens`. None leaves them whole."""
    tokens: list[int] = []
    positions: list[int] = []
    slots: list[int] = []
    query_tiles: list[tuple[int, int, int]] = []
    blocks: list[int] = []
    last_rows = {}
    for span in sorted(plan, key=lambda span: span.tokens > 1):
        sequence, start, end, first = span.sequence, span.start, span.end + len(span.guess), len(tokens)
        tokens += sequence.tokens[start : span.end]
        if span.end > len(sequence.tokens):
            tokens.append(-1 - sequence.pending_row)
        last_rows[sequence] = len(tokens) - 1
        if end - start == 1:  # most spans are, and this is several times as quick
            query_tiles.append((first, 1, len(blocks)))
            positions.append(start)
            slots.append(sequence.blocks[start // BLOCK_SIZE] * BLOCK_SIZE + start % BLOCK_SIZE)
        else:
            own = range(start, end)
            query_tiles += ((first + low - start, high - low, len(blocks)) for low, high in _cut(own, tile_tokens))
            tokens += span.guess
            positions += own
            slots += [sequence.blocks[at // BLOCK_SIZE] * BLOCK_SIZE + at % BLOCK_SIZE for at in own]
        blocks += sequence.blocks[: blocks_for(end)]
    sampled = [last_rows[span.sequence] for span in plan if span.samples]
    sampled += (last_rows[span.sequence] + at + 1 - span.end for span in plan for at in span.scored)
    sampled += (last_rows[span.sequence] + 1 + at for span in plan if span.guess for at in range(len(span.guess)))
    arrays = [np.array(each, np.int64) for each in (tokens, positions, slots, sampled, query_tiles, blocks)]
    return BatchMetadata(*arrays, arrays[2], arrays[5], arrays[1])


def _cut(positions: range, size: int | None) -> Iterator[tuple[int, int]]:
    cuts = range(positions.start + size - positions.start % size, positions.stop, size) if size else ()
    return pairwise([positions.start, *cuts, positions.stop])
