"""Samples a token from each row of logits, in plain torch, without ever waiting for the device.

This is the Gumbel-max trick: divide each kept token's probability by an exponential variate, and take the largest.
Unlike a search of the cumulative distribution, its result almost never changes with a rounding difference.
The variate is a hash of the token and the row's key, so it is the same on every device and in every batch.
"""

import numpy as np
import torch
from numpy import ndarray
from torch import Tensor

from inference.kernels.transfers import upload

MIX_FACTORS = (0x2C9277B5, 0x5F356495, 0x6C8E9CF5)  # odd, and small enough that no product overflows 63 bits
NOISE_BITS = 23
NO_TOKEN = -1  # the result for a row that has a NaN, or whose largest logit is infinite


def draw(logits: Tensor, settings: ndarray, keys: ndarray) -> Tensor:
    """settings: float32 [rows, 4], of temperature (0: greedy), top-k, top-p and min-p. keys: 63 bits for each row."""
    largest, tokens = logits.max(dim=1)
    drawing = np.flatnonzero(settings[:, 0])
    if len(drawing):
        rows = upload(drawing, logits.device)
        weights = kept_weights(logits[rows], settings[drawing])
        variates = _uniform(logits.shape[1], upload(keys[drawing, None], logits.device)).neg_().log1p_().neg_()
        tokens[rows] = weights.div_(variates).argmax(dim=1)
    return tokens.masked_fill_(~largest.isfinite(), NO_TOKEN)


def kept_weights(logits: Tensor, settings: ndarray) -> Tensor:
    """Each token's probability relative to the likeliest token's, or 0 if top-k, top-p or min-p excludes it."""
    temperature, top_k, top_p, min_p = upload(settings, logits.device).split(1, dim=1)
    weights = (logits - logits.amax(dim=1, keepdim=True)).div_(temperature).exp_()
    cutoff = min_p
    if (settings[:, 1] < logits.shape[1]).any() or (settings[:, 2] < 1).any():
        ranked = weights.sort(dim=1, descending=True).values
        mass = ranked.masked_fill_(ranked < ranked.gather(1, top_k.long() - 1), 0).cumsum(dim=1)
        below_top_p = (mass < top_p * mass[:, -1:]).sum(dim=1, keepdim=True)
        cutoff = torch.maximum(cutoff, ranked.gather(1, torch.where(top_p < 1, below_top_p, top_k.long() - 1)))
    return weights.masked_fill_(weights < cutoff, 0)


def _uniform(vocabulary: int, keys: Tensor) -> Tensor:
    mixed = torch.arange(vocabulary, device=keys.device) ^ (keys & 0xFFFFFFFF)
    for factor in MIX_FACTORS:
        mixed.mul_(factor).bitwise_and_(0xFFFFFFFF)
        mixed.bitwise_xor_(mixed >> 16).add_(keys >> 32).bitwise_and_(0xFFFFFFFF)
    return (mixed >> (32 - NOISE_BITS)).float().add_(0.5).mul_(2.0**-NOISE_BITS)
