from array import array
from operator import attrgetter
from typing import NamedTuple

import numpy as np
from numpy import ndarray

from inference.scheduler.blocks import BLOCK_SIZE
from inference.scheduler.media import IS_IMAGE, MARKS, NO_MARKS
from inference.scheduler.plan import Plan, Save, Span
from inference.scheduler.sequence import Sequence
from inference.scheduler.state import COMPUTED, ROPE_OFFSET, newest_tokens

NO_SAVE = -1


class BatchMetadata(NamedTuple):
    """A step's plan as int64 arrays. Its tokens are packed end to end, one row each, with the decodes first."""

    tokens: ndarray  # -1 - i is a placeholder for the token that the previous step samples from its row i
    positions: ndarray
    slots: ndarray  # where each token's keys and values go in the KV cache: block * BLOCK_SIZE + offset
    sampled: ndarray  # the rows that need logits, in the plan's order: for sampling, prompt logprobs, then drafts
    query_tiles: ndarray  # [tiles, 3], for each run of tokens of one span: first row, length, start in `blocks`
    blocks: ndarray  # the spans' block tables end to end, each up to the span's last token
    # The same two for layers with a window, which have blocks of their own. An entry before the window means nothing.
    window_slots: ndarray
    window_blocks: ndarray
    rope_positions: ndarray  # what the model gets as positions. With longrope, a long sequence's are past the switch
    # For recurrent layers, and otherwise empty.
    state_spans: ndarray = np.zeros((0, 3), np.int64)  # for each span: first row, length, its sequence's state slot
    saves: ndarray = np.zeros(0, np.int64)  # the slot that gets a copy of the state before each token, or NO_SAVE
    image_marks: ndarray = NO_MARKS  # [tokens, MARKS], as `media` describes them. It is empty in a step without images


_blocks_of, _window_blocks_of = attrgetter("blocks"), attrgetter("window_blocks")
_adapter_of = attrgetter("adapter.address")


def build_metadata(plan: Plan, tile_tokens: int | None, has_states: bool = False) -> BatchMetadata:
    """Cuts spans into query tiles at the positions that are multiples of `tile_tokens`. None leaves them whole."""
    sequences, state, _ = plan.decodes
    ids, positions, rope_offsets = newest_tokens(state), state[:, COMPUTED].copy(), state[:, ROPE_OFFSET]
    lengths, sampled = np.ones(len(ids), np.int64), np.arange(len(ids))
    if plan.spans:
        spans = _in_row_order(plan.spans)
        sequences = sequences + [span.sequence for span in spans]
        more = _arrays_of(spans, plan.spans, len(ids))
        joined = zip((ids, sampled, positions, lengths, rope_offsets), more, strict=True)
        ids, sampled, positions, lengths, rope_offsets = map(np.concatenate, joined)
    counts = (positions + lengths + (BLOCK_SIZE - 1)) // BLOCK_SIZE
    has_windows = bool(sequences and sequences[0].window_blocks)
    full = _join(list(map(_blocks_of, sequences)), counts)
    windowed = _join(list(map(_window_blocks_of, sequences)), counts) if has_windows else full

    first_rows, tables = lengths.cumsum() - lengths, counts.cumsum() - counts
    tiles = np.array((first_rows, lengths, tables)).T.copy()
    if len(ids) > len(lengths):
        positions = (positions - first_rows).repeat(lengths) + np.arange(len(ids))
        tables, rope_offsets = tables.repeat(lengths), rope_offsets.repeat(lengths)
        if tile_tokens:
            rows = np.union1d(first_rows, np.flatnonzero(positions % tile_tokens == 0))
            tiles = np.stack((rows, np.diff(rows, append=len(ids)), tables[rows]), axis=1)
    indices, offsets = np.divmod(positions, BLOCK_SIZE)
    indices += tables
    slots = full[indices] * BLOCK_SIZE + offsets
    window_slots = windowed[indices] * BLOCK_SIZE + offsets if has_windows else slots
    batch = BatchMetadata(ids, positions, slots, sampled, tiles, full, window_slots, windowed, positions + rope_offsets)
    return _with_states(batch, sequences, first_rows, lengths, plan.saves) if has_states else batch


def _with_states(
    batch: BatchMetadata, sequences: list[Sequence], first_rows: ndarray, lengths: ndarray, planned: list[Save]
) -> BatchMetadata:
    saves = np.full(len(batch.tokens), NO_SAVE, np.int64)
    for sequence, position, slot in planned:
        first = first_rows[sequences.index(sequence)]
        saves[first + position - batch.positions[first]] = slot
    slots = np.fromiter(map(attrgetter("state_slot"), sequences), np.int64, len(sequences))
    return batch._replace(state_spans=np.stack((first_rows, lengths, slots), axis=1), saves=saves)


def add_images(step: BatchMetadata, plan: Plan, stand_in: int) -> tuple[BatchMetadata, ndarray | None]:
    """Marks the tokens of images, and replaces them by `stand_in`. Also returns their embeddings, in row order."""
    if not any(span.sequence.media for span in plan.spans):
        return step, None
    marks, parts, first = np.zeros((len(step.tokens), MARKS), np.int64), [], len(plan.decodes.sequences)
    for span in _in_row_order(plan.spans):
        rows = slice(first, first := first + span.tokens)
        if (media := span.sequence.media) and span.start < media.end:
            parts += media.mark(span.start, marks[rows], step.rope_positions[rows])
    if not parts:
        return step, None
    step.tokens[marks[:, IS_IMAGE] > 0] = stand_in
    return step._replace(image_marks=marks), np.concatenate(parts)


def _in_row_order(spans: list[Span]) -> list[Span]:
    return sorted(spans, key=lambda span: span.tokens > 1)


def adapters_of(plan: Plan) -> ndarray:
    """The address of each token's adapter, or 0, in the order of BatchMetadata."""
    decodes = np.fromiter(map(_adapter_of, plan.decodes.sequences), np.int64)
    spans = (np.full(span.tokens, _adapter_of(span.sequence)) for span in _in_row_order(plan.spans))
    return np.concatenate((decodes, *spans))


def _arrays_of(spans: list[Span], as_planned: list[Span], first_row: int) -> list[ndarray]:
    """The spans' tokens, their rows that need logits, and each one's first position, length and RoPE offset."""
    tokens: list[int] = []
    last_rows = {}
    for sequence, start, end, _, _, _, draft in spans:
        known = sequence.tokens[start:end]
        tokens += known if len(known) == end - start else [*known, -1 - sequence.pending_row]
        last_rows[sequence] = first_row + len(tokens) - 1
        tokens += draft
    sampled = [last_rows[span.sequence] for span in as_planned if span.samples]
    sampled += (last_rows[span.sequence] + at + 1 - span.end for span in as_planned for at in span.scored)
    sampled += (last_rows[span.sequence] + 1 + at for span in as_planned for at in range(len(span.draft)))
    columns = zip(*((span.start, span.tokens, span.sequence.rope_offset) for span in spans), strict=True)
    return [np.array(each, np.int64) for each in (tokens, sampled, *columns)]


def _join(tables: list["array[int]"], counts: ndarray) -> ndarray:
    """The first `counts` blocks of each table, end to end."""
    for at in (np.fromiter(map(len, tables), np.int64, len(tables)) != counts).nonzero()[0].tolist():
        tables[at] = tables[at][: counts[at]]
    return np.frombuffer(bytearray().join(tables), np.int64)
