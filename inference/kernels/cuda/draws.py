"""Samples a token from each row of logits, as `inference.kernels.draws` defines it, but in one launch with no sort.

A program takes the token with the highest score. If top-p excludes it, the program tries again among the likelier ones.
That ends at the highest score of the tokens that are kept, and usually needs one round.
"""

from typing import NamedTuple

import numpy as np
import torch
import triton
import triton.language as tl
from numpy import ndarray
from torch import Tensor

from inference.kernels import draws, scores
from inference.kernels.transfers import upload

MOST_AT_ONCE, WARPS = 8192, 32  # logits

_FIRST, _SECOND, _THIRD = map(tl.constexpr, draws.MIX_FACTORS)
_NOISE_BITS, _NO_TOKEN, _INFINITY = map(tl.constexpr, (draws.NOISE_BITS, draws.NO_TOKEN, float("inf")))


class Weighing(NamedTuple):
    row: tl.tensor  # points to the logits
    largest: tl.tensor
    factor: tl.tensor  # log2(e) / temperature


def draw(logits: Tensor, settings: ndarray, keys: ndarray) -> Tensor:
    (rows, vocabulary), tokens = logits.shape, logits.new_empty(len(logits), dtype=torch.int64)
    words = upload(np.concatenate((settings.view(np.int32), keys[:, None].view(np.int32)), axis=1), logits.device)
    if rows:
        at_once = min(MOST_AT_ONCE, triton.next_power_of_2(vocabulary))
        _draw[(rows,)](logits.contiguous(), words, tokens, vocabulary, at_once, num_warps=WARPS)
    return tokens


def score(logits: Tensor, settings: ndarray, tokens: Tensor, top: int) -> list[Tensor]:
    return scores.score(logits, settings, tokens, top, least_kept)


def least_kept(logits: Tensor, settings: ndarray) -> Tensor:
    """As `scores.least_kept`, with no sort."""
    (rows, vocabulary), found = logits.shape, logits.new_empty(len(logits))
    at_once, on_device = min(MOST_AT_ONCE, triton.next_power_of_2(vocabulary)), upload(settings, logits.device)
    _least_kept[(rows,)](logits.contiguous(), on_device, found, vocabulary, at_once, num_warps=WARPS)
    return found


@triton.jit
def _least_kept(
    logits: tl.tensor, settings: tl.tensor, found: tl.tensor, SIZE: tl.constexpr, AT_ONCE: tl.constexpr
) -> None:
    row, own = logits + tl.program_id(0).to(tl.int64) * SIZE, settings + 4 * tl.program_id(0)
    temperature, top_k, top_p, min_p = tl.load(own), tl.load(own + 1), tl.load(own + 2), tl.load(own + 3)
    largest, _ = _largest(row, SIZE, AT_ONCE)
    weighing, least = Weighing(row, largest, 1.4426950408889634 / temperature), tl.zeros([], tl.float32)
    if top_k < SIZE:
        least = _kth_weight(weighing, top_k, SIZE, AT_ONCE)
    if top_p < 1:
        kept_mass = top_p * _mass_from(weighing, least, SIZE, AT_ONCE)
        low, high = least.to(tl.int32, bitcast=True), tl.full([], 0x3F800000, tl.int32)
        while low < high:
            middle = low + (high - low + 1) // 2
            is_enough = _mass_from(weighing, middle.to(tl.float32, bitcast=True), SIZE, AT_ONCE) >= kept_mass
            low, high = tl.where(is_enough, middle, low), tl.where(is_enough, high, middle - 1)
        least = low.to(tl.float32, bitcast=True)
    least, smallest = tl.maximum(least, min_p), tl.full([AT_ONCE], _INFINITY, tl.float32)
    for start in range(0, SIZE, AT_ONCE):
        token = start + tl.arange(0, AT_ONCE)
        value = tl.load(row + token, token < SIZE, _INFINITY)
        smallest = tl.minimum(smallest, tl.where(_weights(weighing, token, SIZE) >= least, value, _INFINITY))
    tl.store(found + tl.program_id(0), tl.min(smallest))


@triton.jit
def _draw(logits: tl.tensor, words: tl.tensor, tokens: tl.tensor, SIZE: tl.constexpr, AT_ONCE: tl.constexpr) -> None:
    row, own = logits + tl.program_id(0).to(tl.int64) * SIZE, words + 6 * tl.program_id(0)
    temperature, top_k = tl.load(own).to(tl.float32, bitcast=True), tl.load(own + 1).to(tl.float32, bitcast=True)
    top_p, min_p = tl.load(own + 2).to(tl.float32, bitcast=True), tl.load(own + 3).to(tl.float32, bitcast=True)
    largest, picked = _largest(row, SIZE, AT_ONCE)
    if tl.abs(largest) == _INFINITY:
        picked = tl.full([], _NO_TOKEN, tl.int32)
    elif temperature > 0:
        weighing = Weighing(row, largest, 1.4426950408889634 / temperature)
        least = tl.zeros([], tl.float32)
        if top_k < SIZE:
            least = _kth_weight(weighing, top_k, SIZE, AT_ONCE)
        kept_mass = top_p
        if top_p < 1:
            kept_mass *= _mass_from(weighing, least, SIZE, AT_ONCE)
        least, is_kept = tl.maximum(least, min_p), tl.zeros([], tl.int1)
        while not is_kept:
            picked, weight = _best_from(weighing, least, own + 4, SIZE, AT_ONCE)
            least = (weight.to(tl.int32, bitcast=True) + 1).to(tl.float32, bitcast=True)  # the next float
            is_kept = (top_p >= 1) | (least > 1)
            if not is_kept:
                is_kept = _mass_from(weighing, least, SIZE, AT_ONCE) < kept_mass
    tl.store(tokens + tl.program_id(0), picked)


@triton.jit
def _largest(row: tl.tensor, SIZE: tl.constexpr, AT_ONCE: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """The largest logit, and the first token that has it. A NaN counts as infinity."""
    best, tokens = tl.full([AT_ONCE], -_INFINITY, tl.float32), tl.zeros([AT_ONCE], tl.int32)
    for start in tl.range(0, SIZE, AT_ONCE, loop_unroll_factor=4):
        token = start + tl.arange(0, AT_ONCE)
        value = tl.load(row + token, token < SIZE, -_INFINITY)
        value = tl.where(value == value, value, _INFINITY)
        best, tokens = tl.maximum(best, value), tl.where(value > best, token, tokens)
    largest = tl.max(best)
    return largest, tl.min(tl.where(best == largest, tokens, SIZE))


@triton.jit
def _weights(weighing: Weighing, token: tl.tensor, SIZE: tl.constexpr) -> tl.tensor:
    """The tokens' probabilities, relative to the likeliest token's."""
    return tl.exp2((tl.load(weighing.row + token, token < SIZE, -_INFINITY) - weighing.largest) * weighing.factor)


@triton.jit
def _mass_from(weighing: Weighing, least: tl.tensor, SIZE: tl.constexpr, AT_ONCE: tl.constexpr) -> tl.tensor:
    mass = tl.zeros([AT_ONCE], tl.float32)
    for start in tl.range(0, SIZE, AT_ONCE, loop_unroll_factor=4):
        weights = _weights(weighing, start + tl.arange(0, AT_ONCE), SIZE)
        mass += tl.where(weights >= least, weights, 0.0)
    return tl.sum(mass)


@triton.jit
def _kth_weight(weighing: Weighing, k: tl.tensor, SIZE: tl.constexpr, AT_ONCE: tl.constexpr) -> tl.tensor:
    """A cutoff that keeps the k largest weights, and their ties. It bisects on bits, which sort as the weights do."""
    low, high = tl.zeros([], tl.int32), tl.full([], 0x3F800000, tl.int32)  # 0.0 and 1.0
    while low < high:
        middle = low + (high - low + 1) // 2
        counts = tl.zeros([AT_ONCE], tl.int32)
        for start in tl.range(0, SIZE, AT_ONCE, loop_unroll_factor=4):
            counts += _weights(weighing, start + tl.arange(0, AT_ONCE), SIZE).to(tl.int32, bitcast=True) >= middle
        count = tl.sum(counts)
        low, high = tl.where(count >= k, middle, low), tl.where(count > k, high, middle - (count < k))
    return low.to(tl.float32, bitcast=True)


@triton.jit
def _best_from(
    weighing: Weighing, least: tl.tensor, key: tl.tensor, SIZE: tl.constexpr, AT_ONCE: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """The token with the highest score among those of at least this weight, and its weight."""
    low, high = tl.load(key).to(tl.uint32, bitcast=True), tl.load(key + 1).to(tl.uint32, bitcast=True)
    best, tokens = tl.zeros([AT_ONCE], tl.float32), tl.zeros([AT_ONCE], tl.int32)
    best_weights = tl.zeros([AT_ONCE], tl.float32)
    for start in range(0, SIZE, AT_ONCE):
        token = start + tl.arange(0, AT_ONCE)
        weights = _weights(weighing, token, SIZE)
        mixed = _mix(_mix(_mix(token.to(tl.uint32) ^ low, _FIRST, high), _SECOND, high), _THIRD, high)
        uniform = ((mixed >> (32 - _NOISE_BITS)).to(tl.float32) + 0.5) * 2.0**-_NOISE_BITS
        scores = tl.where(weights >= least, weights / -tl.log(1 - uniform), 0.0)  # the subtraction is exact
        tokens, best_weights = tl.where(scores > best, token, tokens), tl.where(scores > best, weights, best_weights)
        best = tl.maximum(best, scores)
    picked = tl.min(tl.where(best == tl.max(best), tokens, SIZE))
    return picked, tl.max(tl.where(tokens == picked, best_weights, 0.0))


@triton.jit
def _mix(mixed: tl.tensor, FACTOR: tl.constexpr, added: tl.tensor) -> tl.tensor:
    mixed *= FACTOR
    return (mixed ^ (mixed >> 16)) + added
