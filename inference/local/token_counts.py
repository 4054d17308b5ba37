"""Keeps on the device, from step to step, the tokens that each running sequence's penalties apply to."""

import numpy as np
import torch
from numpy import ndarray
from torch import Tensor

from inference.kernels.penalties import Penalties
from inference.kernels.transfers import upload
from inference.scheduler.sequence import Sequence
from inference.scheduler.state import SLOT, START_NUMBER, lengths, newest_tokens

SPARE_ENTRIES = 256  # beyond those that are needed when the table grows

# For each slot: the START_NUMBER of its sequence, the length up to which that is counted, and its number of entries.
_START_NUMBER, _LENGTH, _SIZE = range(3)


class TokenCounts:
    """Only a sequence's own tokens determine its counts, so they are made anew whenever they do not fit the step."""

    def __init__(self) -> None:
        self._seen: Tensor | None = None
        self._shape = 0, 0  # its slots, and the entries of each
        self._counted = np.zeros((0, 3), np.int64)

    def forget(self) -> None:
        """Call it after a step that broke off, which may or may not have counted its tokens."""
        self._counted[:] = 0

    def for_step(
        self, logits: Tensor, rows: ndarray, sequences: list[Sequence], state: ndarray, factors: ndarray
    ) -> Penalties | None:
        """The penalties of these rows of the step. `state` and `factors` have an entry for each of `rows`."""
        slots, length = state[:, SLOT], lengths(state)
        if (missing := slots.max() + 1 - len(self._counted)) > 0:
            self._counted = np.pad(self._counted, ((0, max(missing, len(self._counted))), (0, 0)))
        counted, new_entries = self._counted.take(slots, axis=0), {}
        is_stale = (counted[:, _START_NUMBER] != state[:, START_NUMBER]) | (counted[:, _LENGTH] != length - 1)
        for at in is_stale.nonzero()[0].tolist():
            sequence = sequences[rows[at]]
            # The step itself counts the newest token of the output, which may still be on the device.
            end = max(sequence.prompt_length, length[at] - 1)
            new_entries[slots[at]] = entries = _count(sequence, end, logits.shape[1])
            counted[at] = state[at, START_NUMBER], end, len(entries)
        is_new = length - counted[:, _LENGTH]
        counted[:, _LENGTH] = length
        counted[:, _SIZE] += is_new
        seen = self._with_room(int(counted[:, _SIZE].max()), logits)
        for slot, entries in new_entries.items():
            upload(entries, seen.device, seen[slot])
        self._counted[slots] = counted
        table = np.array((rows, slots, counted[:, _SIZE], is_new, newest_tokens(state))).T.copy()
        if new_entries:  # Without a repetition penalty, a sequence has no entry until its output has a token.
            table, factors = table[counted[:, _SIZE] > 0], factors[counted[:, _SIZE] > 0]
        return Penalties(seen, table, factors) if len(table) else None

    def _with_room(self, entries: int, logits: Tensor) -> Tensor:
        before, (slots, width) = self._seen, self._shape
        if before is not None and len(self._counted) <= slots and entries <= width:
            return before
        shape = len(self._counted), width if entries <= width else max(entries + SPARE_ENTRIES, width * 3 // 2)
        self._seen, self._shape = torch.zeros((*shape, 2), dtype=torch.int32, device=logits.device), shape
        if before is not None:
            self._seen[:slots, :width] = before
        return self._seen


def _count(sequence: Sequence, end: int, vocabulary: int) -> ndarray:
    """The entries for the sequence's tokens before `end`."""
    start = 0 if sequence.params.repetition_penalty != 1 else sequence.prompt_length  # the others ignore the prompt
    known = np.array(sequence.tokens[start:], np.int32)
    require_logits_for(known, vocabulary)
    tokens, indexes = np.unique(known[: end - start], return_inverse=True)
    counts = np.bincount(indexes[sequence.prompt_length - start :], minlength=len(tokens))
    return np.stack((tokens, counts), axis=1).astype(np.int32)


def require_logits_for(tokens: ndarray, vocabulary: int) -> None:
    if len(tokens) and (tokens.min() < 0 or tokens.max() >= vocabulary):
        raise ValueError("a token is outside the vocabulary")  # kernels check no index
