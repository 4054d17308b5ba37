"""Applies penalties and biases as `inference.kernels.penalties` defines them, in one pass over each row's entries.

The kernels check no index, so every token must be within the vocabulary.
"""

import numpy as np
from numpy import ndarray

from inference.kernels.cpu.target import brief_entry
from inference.kernels.penalties import Bias, Penalty


def penalize(logits: ndarray, penalties: list[Penalty]) -> None:
    for row, tokens, counts, repetition, frequency, presence, _ in penalties:
        _penalize_row(logits[row], tokens, counts, float(repetition), float(frequency), float(presence))


def add_biases(logits: ndarray, biases: dict[int, Bias]) -> None:
    for row, bias in biases.items():
        _add_to_row(logits[row], bias.tokens.numpy(), bias.values.numpy())


@brief_entry
def count(tokens: ndarray, counts: ndarray, distinct: int, token: int) -> int:
    """Counts a token in the first `distinct` entries, or else in the next one. Returns how many are now in use."""
    at = 0
    while at < distinct and tokens[at] != token:
        at += 1
    tokens[at] = token
    counts[at] += 1
    return max(distinct, at + 1)


@brief_entry
def _penalize_row(
    logits: ndarray, tokens: ndarray, counts: ndarray, repetition: float, frequency: float, presence: float
) -> None:
    factor, one = np.float32(repetition), np.float32(1)
    for at in range(len(tokens)):
        seen = logits[tokens[at]]
        # Signs are random, so a branch on one would be mispredicted half of the time. One of these terms is zero.
        penalized = np.maximum(seen, np.float32(0)) / factor + np.minimum(seen, np.float32(0)) * factor
        logits[tokens[at]] = penalized - np.float32(presence + frequency * counts[at]) * min(
            one, np.float32(counts[at])
        )


@brief_entry
def _add_to_row(logits: ndarray, tokens: ndarray, values: ndarray) -> None:
    for at in range(len(tokens)):
        logits[tokens[at]] += values[at]
