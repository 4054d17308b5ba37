"""Applies penalties and biases as `inference.kernels.penalties` defines them.

The kernels check no index, so every token must be within the vocabulary.
"""

import numpy as np
from numpy import ndarray

from inference.kernels.cpu.target import brief_entry
from inference.kernels.penalties import Bias, Penalty


def penalize(logits: ndarray, penalties: list[Penalty]) -> None:
    scratch = np.empty(logits.shape[1], np.float32)
    for row, tokens, counts, repetition, frequency, presence, _ in penalties:
        _penalize_row(logits[row], tokens, counts, float(repetition), float(frequency), float(presence), scratch)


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
    logits: ndarray,
    tokens: ndarray,
    counts: ndarray,
    repetition: float,
    frequency: float,
    presence: float,
    seen: ndarray,
) -> None:
    """It works on a copy in `seen`, where the arithmetic is vectorized and has no branch to mispredict."""
    for at in range(len(tokens)):
        seen[at] = logits[np.uint32(tokens[at])]
    factor = np.float32(repetition)
    for at in range(len(tokens)):
        subtracted = np.float32(presence + frequency * counts[at]) if counts[at] else np.float32(0)
        seen[at] = (seen[at] / factor if seen[at] > 0 else seen[at] * factor) - subtracted
    for at in range(len(tokens)):
        logits[np.uint32(tokens[at])] = seen[at]


@brief_entry
def _add_to_row(logits: ndarray, tokens: ndarray, values: ndarray) -> None:
    for at in range(len(tokens)):
        logits[np.uint32(tokens[at])] += values[at]
