"""Picks one token for each row of logits. A row's result never depends on the other rows."""

import hashlib
from collections import defaultdict

import numpy as np
import torch
from numpy import ndarray
from torch import Tensor

from inference.interface.errors import SequenceError
from inference.kernels import draws
from inference.kernels.cpu import draws as cpu_draws
from inference.kernels.transfers import upload
from inference.scheduler.sequence import Sequence

GREEDY_BELOW = 1e-5  # dividing by a smaller temperature can overflow

Entries = dict[tuple[int, int], float]  # by row and token


def sample(logits: Tensor, sequences: list[Sequence]) -> Tensor:
    """logits: float32 [sequences, vocabulary], changed in place. The tokens stay on its device."""
    _penalize_repeats(logits, sequences)
    _add_biases(logits, sequences)
    _forbid(logits, sequences)
    settings = np.array([_settings(sequence, logits.shape[1]) for sequence in sequences], np.float32).reshape(-1, 4)
    keys = np.array([_key(sequence) for sequence in sequences], np.int64)
    if logits.is_cpu:
        return torch.from_numpy(cpu_draws.draw(logits.numpy(), settings, keys))
    return draws.draw(logits, settings, keys)


def _penalize_repeats(logits: Tensor, sequences: list[Sequence]) -> None:
    entries = {
        (row, token): sequence.params.repetition_penalty
        for row, sequence in enumerate(sequences)
        if sequence.params.repetition_penalty != 1
        for token in set(sequence.tokens)
    }
    if entries:
        where, penalty = _sparse(entries, logits)
        seen = logits[where]
        logits[where] = torch.where(seen > 0, seen / penalty, seen * penalty)


def _add_biases(logits: Tensor, sequences: list[Sequence]) -> None:
    entries: Entries = defaultdict(float)
    for row, sequence in enumerate(sequences):
        params = sequence.params
        for token, bias in params.logit_bias.items():
            entries[row, token] += bias
        if params.frequency_penalty or params.presence_penalty:
            for token, count in sequence.output_counts.items():
                entries[row, token] -= params.presence_penalty + params.frequency_penalty * count
    if entries:
        where, biases = _sparse(entries, logits)
        logits[where] += biases


def _forbid(logits: Tensor, sequences: list[Sequence]) -> None:
    masks = {}
    for row, sequence in enumerate(sequences):
        if (allowed := _allowed(sequence, logits.shape[1])) is not None:
            masks[row] = ~allowed
    if masks:
        rows = upload(np.array(list(masks)), logits.device)
        logits[rows] = logits[rows].masked_fill_(upload(np.stack(list(masks.values())), logits.device), -torch.inf)


def _allowed(sequence: Sequence, vocabulary: int) -> ndarray | None:
    try:
        allowed = sequence.constraint.allowed() if sequence.constraint else None
    except SequenceError as error:
        sequence.failure = error
        return None
    if sequence.length - sequence.prompt_length >= sequence.params.min_tokens:
        return allowed
    unending = np.ones(vocabulary, bool) if allowed is None else allowed.copy()
    unending[[token for token in sequence.end_tokens if token < vocabulary]] = False
    return unending if unending.any() else allowed


def _settings(sequence: Sequence, vocabulary: int) -> tuple[float, float, float, float]:
    params = sequence.params
    temperature = params.temperature if params.temperature >= GREEDY_BELOW else 0
    return temperature, params.top_k if 0 < params.top_k < vocabulary else vocabulary, params.top_p, params.min_p


def _key(sequence: Sequence) -> int:
    """A draw's randomness depends only on the seed, the choice and the position."""
    name = f"{sequence.params.seed}/{sequence.choice}/{sequence.length - sequence.prompt_length}".encode()
    return int.from_bytes(hashlib.blake2b(name, digest_size=8).digest()) >> 1


def _sparse(entries: Entries, logits: Tensor) -> tuple[tuple[Tensor, ...], Tensor]:
    index = upload(np.array(list(entries), np.int64), logits.device)
    return index.unbind(1), upload(np.array(list(entries.values()), np.float32), logits.device)
