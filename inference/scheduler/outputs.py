"""Keeps sampled tokens until they are turned into output, which costs far less for a run of tokens than for each."""

import time
from collections.abc import Iterable
from operator import attrgetter

import numpy as np
from numpy import ndarray

from inference.interface.errors import SequenceError
from inference.interface.output import EngineOutput, Gaps
from inference.scheduler.sequence import Sequence
from inference.scheduler.state import ACCEPTED_AT, COLUMNS, DUE, ENDINGS, KNOWN, LAST_TOKEN, NO_SLOT, PENDING, RECENT
from inference.scheduler.table import MOST_RECENT, SequenceTable, slots_of
from inference.text.endings import Endings

_error_of = attrgetter("error")
_ONE_TOKEN = np.zeros(COLUMNS, np.int64)  # what accepting a token adds to a sequence's state
_ONE_TOKEN[[KNOWN, RECENT, PENDING]] = 1, 1, -1


class OutputBuffer:
    """A sequence is *read* when its processor gets its new tokens, and the output is *released* when it may leave.

    At first, every token is read and released in its own step. After `hold`, only a token that may end its sequence is
    read at once, and only a choice's first and last output is released at once. The rest waits for a flush.
    """

    def __init__(self, table: SequenceTable) -> None:
        self._table = table
        self._endings: Endings | None = None
        self._held: dict[Sequence, EngineOutput] = {}
        self._released: list[EngineOutput] = []
        self._gaps: list[ndarray] = []  # for each step, the nanoseconds since each of its sequences' previous token

    def hold(self, endings: Endings) -> None:
        """Call it before any sequence starts."""
        self._endings = endings

    def watch(self, sequence: Sequence) -> None:
        """Call it when a sequence gets a slot."""
        if self._endings and not sequence.state[ENDINGS]:
            sequence.state[ENDINGS] = self._endings.classes_that_end(sequence.params)

    def store(self, sequences: list[Sequence], tokens: ndarray, scores: ndarray | None) -> list[Sequence]:
        """Takes a step's tokens. Returns the sequences that must be read now, and those that have an error."""
        table, slots, due = self._table, slots_of(sequences), []
        is_usual = slots != NO_SLOT
        if any(map(_error_of, sequences)):
            is_usual &= [not each.error for each in sequences]
        rows = is_usual.nonzero()[0]
        if len(rows) < len(sequences):
            for row in (~is_usual).nonzero()[0].tolist():
                if (sequence := sequences[row]).pending:  # otherwise it has been removed
                    if not sequence.error:
                        sequence.accept_without_slot(int(tokens[row]), None if scores is None else scores[row])
                    due.append(sequence)
            slots, tokens, scores = slots[rows], tokens[rows], None if scores is None else scores[rows]
        state = table.state.take(slots, axis=0)
        table.recent[slots, state[:, RECENT]] = tokens
        if scores is not None:
            width = min(scores.shape[1], table.recent_scores.shape[2])
            table.recent_scores[slots, state[:, RECENT], :width] = scores[:, :width]
        state += _ONE_TOKEN
        state[:, LAST_TOKEN] = tokens
        if self._endings:
            now, before = time.monotonic_ns(), state[:, ACCEPTED_AT]
            self._gaps.append(now - before[before > 0])
            before[:] = now
            is_due = (state[:, KNOWN] >= state[:, DUE]) | (self._endings.classify(tokens) & state[:, ENDINGS] > 0)
            rows = rows[is_due]
            self._endings.learn(tokens[is_due].tolist())
        table.state[slots] = state
        return due + [sequences[row] for row in rows.tolist()]

    def read(self, sequence: Sequence) -> None:
        """It may finish the sequence, or give it an `error`."""
        sequence.collect()
        if not sequence.unread:
            return
        processor, tokens, scores = sequence.processor, sequence.unread, sequence.unread_scores
        sequence.unread, sequence.unread_scores = [], b""
        try:
            output = processor.extend(tokens, scores)
        except SequenceError as error:
            sequence.error = error
            return
        # If a choice crashes engines at some token, the tokens that were held before it are lost each time. A resumed
        # one therefore holds none of its first, or it would crash one engine for each of them before it got the blame.
        stored = len(processor.choice.pieces)
        held_from = stored + MOST_RECENT if stored else 1
        wait = 1 if processor.pieces < held_from else min(MOST_RECENT, processor.tokens_until_due)
        sequence.state[DUE] = sequence.state[KNOWN] + wait
        if output.checks:  # If a check fails, the output before the checked piece is still stored.
            self.release([sequence])
        if (held := self._held.setdefault(sequence, output)) is not output:
            held.extend(output)
        if output.position < held_from or output.finish_reason or output.checks or not self._endings:
            self._released.append(self._held.pop(sequence))

    def held(self, sequence: Sequence) -> EngineOutput | None:
        return self._held.get(sequence)

    def release(self, sequences: Iterable[Sequence] | None = None) -> None:
        """Releases what has been read of these sequences, or else of all."""
        held = self._held
        self._released += [held.pop(each) for each in (list(held) if sequences is None else sequences) if each in held]

    def forget(self, sequence: Sequence) -> None:
        self._held.pop(sequence, None)

    def take_released(self) -> list[EngineOutput]:
        released, self._released = self._released, []
        return released

    def take_gaps(self) -> Gaps:
        gaps, self._gaps = self._gaps, []
        nanoseconds, counts = np.unique(np.concatenate(gaps) if gaps else np.zeros(0), return_counts=True)
        return list(zip((nanoseconds / 1e9).tolist(), counts.tolist(), strict=True))
