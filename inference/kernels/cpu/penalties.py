"""Applies penalties and biases as `inference.kernels.penalties` defines them.

The kernels check no index, so every token must be within the vocabulary.
"""

import numpy as np
from numpy import ndarray
from torch import Tensor

from inference.kernels.cpu.target import brief_entry
from inference.kernels.penalties import EMPTY, Bias, Penalties

_NO_TOKENS = np.zeros(0, np.int64)


def penalize(logits: Tensor, penalties: Penalties, drawn: Tensor | None) -> None:
    previous = _NO_TOKENS if drawn is None else drawn.numpy()
    _penalize_rows(logits.numpy(), penalties.seen.numpy(), penalties.rows, penalties.factors, previous)


def add_biases(logits: ndarray, biases: dict[int, Bias]) -> None:
    for row, bias in biases.items():
        _add_to_row(logits[row], bias.tokens.numpy(), bias.values.numpy())


@brief_entry
def _penalize_rows(logits: ndarray, seen: ndarray, rows: ndarray, factors: ndarray, drawn: ndarray) -> None:
    for number in range(len(rows)):
        row, place, size, is_new, newest = rows[number]
        own, entries = logits[row], seen[place]
        if is_new:
            token, at = max(0, drawn[-1 - newest]) if newest < 0 else newest, 0
            while at < size - 1 and entries[at, 0] != token:
                at += 1
            entries[size - 1, 0], entries[size - 1, 1] = EMPTY, 0
            entries[at, 0] = token
            entries[at, 1] += 1
        repetition, frequency, presence = np.float32(factors[number, 0]), factors[number, 1], factors[number, 2]
        for at in range(size):
            if entries[at, 0] != EMPTY:
                column, count = np.uint32(entries[at, 0]), entries[at, 1]
                subtracted = np.float32(presence + frequency * count) if count else np.float32(0)
                # Dividing or multiplying by 1 is exact, and choosing the factors leaves no branch to mispredict.
                divisor = repetition if own[column] > 0 else np.float32(1)
                factor = np.float32(1) if own[column] > 0 else repetition
                own[column] = own[column] / divisor * factor - subtracted


@brief_entry
def _add_to_row(logits: ndarray, tokens: ndarray, values: ndarray) -> None:
    for at in range(len(tokens)):
        logits[np.uint32(tokens[at])] += values[at]
