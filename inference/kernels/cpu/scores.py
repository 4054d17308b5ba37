"""Computes logprobs as `inference.kernels.scores` defines them, but writes only those that are wanted."""

import numpy as np
import torch
from numpy import ndarray
from torch import Tensor

from inference.kernels.cpu.draws import compute_weights, kept_from, measure
from inference.kernels.cpu.memory import round_up
from inference.kernels.cpu.simd import LANES, load, reduce_max
from inference.kernels.cpu.target import entry, inner, reordered
from inference.kernels.cpu.thread_pool import TASK, ThreadState, next_exclusive_task, shared_pool

SUMMED_AT_ONCE = 1024  # A longer sum in float32 would lose the many tiny weights beside the largest.


def score(logits: Tensor, settings: ndarray, tokens: Tensor, top: int) -> list[Tensor]:
    pool, (rows, vocabulary) = shared_pool(), logits.shape
    found = np.empty(rows * (1 + 2 * top), np.float32)
    own, (values, ids) = found[:rows], found[rows:].reshape(2, rows, top)
    weights = np.empty((pool.threads, round_up(vocabulary, LANES)), np.float32)
    inputs = np.ascontiguousarray(logits.numpy()), settings, settings.view(np.int32), tokens.numpy()
    pool.run(_score_rows, 1, *inputs, weights, weights.view(np.int32), own, values, ids)
    return [torch.from_numpy(found)]


@reordered
def _has_overflowed(logits: ndarray) -> bool:
    found = np.int32(0)
    for token in range(len(logits)):
        found |= np.int32(not logits[token] < np.float32(np.inf))
    return found != 0


@inner
def _find_likeliest(logits: ndarray, values: ndarray, ids: ndarray) -> None:
    """Writes the largest logits, in descending order, and their tokens."""
    top, count = len(values), 0
    for start in range(0, len(logits), LANES):
        is_whole = start + LANES <= len(logits)
        if count == top and is_whole and reduce_max(load(logits, start)) <= values[top - 1]:
            continue
        for token in range(start, min(start + LANES, len(logits))):
            if count < top or logits[token] > values[top - 1]:
                count = min(count + 1, top)
                at = count - 1
                while at and values[at - 1] < logits[token]:
                    values[at], ids[at] = values[at - 1], ids[at - 1]
                    at -= 1
                values[at], ids[at] = logits[token], token


@entry
def _score_rows(
    thread: ThreadState,
    logits: ndarray,
    settings: ndarray,
    setting_bits: ndarray,
    tokens: ndarray,
    floats: ndarray,
    words: ndarray,
    own: ndarray,
    values: ndarray,
    ids: ndarray,
) -> None:
    weights, bits, by_count = floats[thread.number], words[thread.number], np.bool_(False)
    while next_exclusive_task(thread, len(logits)):
        row = thread.state[TASK]
        temperature, top_k, top_p, _ = settings[row]
        token = max(0, tokens[row])
        if _has_overflowed(logits[row]):
            own[row] = np.nan
            for at in range(values.shape[1]):
                values[row, at], ids[row, at] = np.nan, at
            continue
        largest = compute_weights(logits[row], temperature, weights)
        cutoff = kept_from(weights, bits, top_k, top_p, logits.shape[1])
        cutoff, mass = np.int64(min(max(cutoff, setting_bits[row, 3]), bits[token])), 0.0
        for start in range(0, len(weights), SUMMED_AT_ONCE):
            end = start + SUMMED_AT_ONCE
            mass += measure(weights[start:end], bits[start:end], cutoff, by_count)
        own[row] = (np.float64(logits[row, token]) - largest) / temperature - np.log(mass)
        if values.shape[1]:
            _find_likeliest(logits[row], values[row], ids[row])
        for at in range(values.shape[1]):
            logprob = (np.float64(values[row, at]) - largest) / temperature - np.log(mass)
            values[row, at] = logprob if bits[np.int64(ids[row, at])] >= cutoff else -np.inf
