"""Samples a token from each row of logits, as `inference.kernels.draws` defines it, but without sorting."""

from typing import Any

import numpy as np
from numpy import ndarray

from inference.kernels.cpu.memory import round_up
from inference.kernels.cpu.simd import LANES, LOG2_E, exp2, load, maximum, reduce_max, splat, store
from inference.kernels.cpu.target import entry, inner, reordered
from inference.kernels.cpu.thread_pool import TASK, ThreadState, next_exclusive_task, shared_pool
from inference.kernels.draws import MIX_FACTORS, NO_TOKEN, NOISE_BITS

ONE_BITS = 0x3F800000  # the bits of 1.0; positive floats sort in the same order as their bits


def draw(logits: ndarray, settings: ndarray, keys: ndarray) -> ndarray:
    tokens = np.array([row.argmax() for row in logits], np.int64)  # NumPy's is vectorized, and torch's is not
    tokens[~np.isfinite(logits[np.arange(len(logits)), tokens])] = NO_TOKEN  # argmax takes a NaN for the largest
    if settings[:, 0].any():
        pool = shared_pool()
        scratch = np.empty((pool.threads, 2, round_up(logits.shape[1], LANES)), np.float32)
        pool.run(_draw_rows, 1, np.ascontiguousarray(logits), settings, keys, scratch, scratch.view(np.int32), tokens)
    return tokens


@inner
def compute_weights(logits: ndarray, temperature: float, weights: ndarray) -> np.float32:
    """Writes each token's probability relative to the likeliest token's. Returns that token's logit."""
    for token in range(len(logits)):
        weights[token] = logits[token]
    for token in range(len(logits), len(weights)):
        weights[token] = -np.inf
    top = splat(-np.inf)
    for at in range(0, len(weights), LANES):
        top = maximum(load(weights, at), top)
    largest = reduce_max(top)
    top, factor = splat(largest), splat(LOG2_E / temperature)
    for at in range(0, len(weights), LANES):
        store(weights, at, exp2((load(weights, at) - top) * factor))
    return largest


@reordered
def measure(weights: ndarray, bits: ndarray, cutoff: int, by_count: bool) -> np.float32:
    """Counts, or sums, the weights whose bits are at least `cutoff`."""
    found, least = np.float32(0), np.int32(cutoff)
    for token in range(len(weights)):
        share = np.float32(1) if by_count else weights[token]
        found += share if bits[token] >= least else np.float32(0)
    return found


@inner
def _cutoff(weights: ndarray, bits: ndarray, low: int, wanted: np.float32, by_count: bool) -> int:
    """Bisects for the highest cutoff, from `low` up, that keeps the wanted count (top-k) or mass (top-p)."""
    high = ONE_BITS
    while low < high:
        middle = (low + high + 1) // 2
        if measure(weights, bits, middle, by_count) >= wanted:
            low = middle
        else:
            high = middle - 1
    return low


@inner
def kept_from(weights: ndarray, bits: ndarray, top_k: np.float32, top_p: np.float32, vocabulary: int) -> Any:
    """The bits of the smallest weight that top-k and top-p keep."""
    cutoff, by_mass = np.int64(0), np.bool_(False)
    if top_k < vocabulary:
        cutoff = _cutoff(weights, bits, cutoff, top_k, not by_mass)
    if top_p < 1:
        cutoff = _cutoff(weights, bits, cutoff, top_p * measure(weights, bits, cutoff, by_mass), by_mass)
    return cutoff


@inner
def _uniform(token: int, key: int) -> np.float32:
    mixed = np.uint32(token) ^ np.uint32(key)
    for factor in MIX_FACTORS:
        mixed = np.uint32(mixed * np.uint32(factor))
        mixed = np.uint32(mixed ^ (mixed >> np.uint32(16)))
        mixed = np.uint32(mixed + np.uint32(key >> 32))
    return (np.float32(np.int32(mixed >> np.uint32(32 - NOISE_BITS))) + np.float32(0.5)) * np.float32(2.0**-NOISE_BITS)


@inner
def _pick(weights: ndarray, bits: ndarray, cutoff: int, min_p: float, key: int, bounds: ndarray, picked: int) -> int:
    """The kept token with the highest score. `picked` is the likeliest one, which is always kept."""
    # -log(1 - u) is at least u, so weight / u bounds a token's score, and few tokens need the logarithm.
    for token in range(len(weights)):
        bounds[token] = weights[token] / _uniform(token, key)
    best = 0.0
    for start in range(0, len(weights), LANES):
        if reduce_max(load(bounds, start)) > best:
            for token in range(start, start + LANES):
                if bounds[token] > best and bits[token] >= cutoff and weights[token] >= min_p:
                    score = weights[token] / -np.log1p(-np.float64(_uniform(token, key)))
                    if score > best:
                        picked, best = token, score
    return picked


@entry
def _draw_rows(
    thread: ThreadState,
    logits: ndarray,
    settings: ndarray,
    keys: ndarray,
    floats: ndarray,
    words: ndarray,
    tokens: ndarray,
) -> None:
    weights, bits = floats[thread.number, 0], words[thread.number, 0]
    while next_exclusive_task(thread, len(logits)):
        row = thread.state[TASK]
        temperature, top_k, top_p, min_p = settings[row]
        if temperature == 0 or tokens[row] == NO_TOKEN:
            continue
        compute_weights(logits[row], temperature, weights)
        cutoff = kept_from(weights, bits, top_k, top_p, logits.shape[1])
        tokens[row] = _pick(weights, bits, cutoff, min_p, keys[row], floats[thread.number, 1], tokens[row])
