from array import array
from typing import NamedTuple

import numpy as np
from numpy import ndarray

from inference.scheduler.blocks import BLOCK_SIZE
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
    spans: list[int] = []  # for each: its first row, its length, its start in `blocks`, and its first position
    blocks, window_blocks = array("q"), array("q")
    last_rows = {}
    decodes = [span for span in plan if span.end - span.start == 1 and not span.guess]
    others = [span for span in plan if span.tokens > 1] if len(decodes) < len(plan) else []
    for sequence, start, end, _, _, _, guess in decodes + others:
        first = len(tokens)
        tokens += sequence.tokens[start:end]
        if len(tokens) - first < end - start:
            tokens.append(-1 - sequence.pending_row)
        last_rows[sequence] = len(tokens) - 1
        if guess:
            tokens += guess
            end += len(guess)
        spans += first, end - start, len(blocks), start
        count = (end + BLOCK_SIZE - 1) // BLOCK_SIZE
        blocks.extend(sequence.blocks[:count])
        if sequence.window_blocks:
            window_blocks.extend(sequence.window_blocks[:count])
    sampled = [last_rows[span.sequence] for span in plan if span.samples]
    sampled += (last_rows[span.sequence] + at + 1 - span.end for span in plan if span.scored for at in span.scored)
    sampled += (last_rows[span.sequence] + 1 + at for span in others for at in range(len(span.guess)))

    columns = np.array(spans, np.int64).reshape(-1, 4)
    first_rows, lengths, tables, positions = columns.T.copy()
    tiles = columns[:, :3].copy()
    if others:
        positions = (positions - first_rows).repeat(lengths) + np.arange(len(tokens))
        tables = tables.repeat(lengths)
        if tile_tokens:
            rows = np.union1d(first_rows, np.flatnonzero(positions % tile_tokens == 0))
            tiles = np.stack((rows, np.diff(rows, append=len(tokens)), tables[rows]), axis=1)
    indices, offsets = np.divmod(positions, BLOCK_SIZE)
    indices += tables
    full = np.frombuffer(blocks, np.int64)
    slots = full[indices] * BLOCK_SIZE + offsets
    windowed = np.frombuffer(window_blocks, np.int64) if window_blocks else full
    window_slots = windowed[indices] * BLOCK_SIZE + offsets if window_blocks else slots
    rope_offsets = [sequence.rope_offset for sequence in last_rows]
    rope_positions = positions + np.repeat(rope_offsets, lengths) if any(rope_offsets) else positions
    ids, wanted = np.array(tokens, np.int64), np.array(sampled, np.int64)
    return BatchMetadata(ids, positions, slots, wanted, tiles, full, window_slots, windowed, rope_positions)
