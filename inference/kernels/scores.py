"""Computes logprobs from logits, in plain torch, without ever waiting for the device.

A row's distribution is the one that `inference.kernels.draws` samples from with the same settings.
"""

from collections.abc import Callable
from functools import cache

import numpy as np
import torch
from numpy import ndarray
from torch import Tensor

from inference.kernels.draws import kept_weights
from inference.kernels.transfers import upload


def unchanged(vocabulary: int) -> tuple[float, ...]:
    """The settings that leave a row's distribution as its logits give it."""
    return 1, vocabulary, 1, 0


def least_kept(logits: Tensor, settings: ndarray) -> Tensor:
    """Each row's smallest logit that top-k, top-p and min-p keep."""
    return logits.masked_fill(kept_weights(logits, settings) == 0, torch.inf).amin(dim=1)


def score(
    logits: Tensor,
    settings: ndarray,
    tokens: Tensor,
    top: int,
    find_least: Callable[[Tensor, ndarray], Tensor] = least_kept,
) -> list[Tensor]:
    """Returns flat tensors: each token's logprob, and then the logprobs and the ids of each row's `top` likeliest.

    `settings` are as for `draws.draw`, but no temperature is 0. A row's token counts as kept, so that rounding at the
    cutoff cannot give a token that was drawn a probability of 0. NO_TOKEN harmlessly reads the last column.
    """
    rows, (temperature, top_k, top_p, min_p) = _indexes(len(logits), logits.device), settings.T
    if ((top_k < logits.shape[1]) | (top_p < 1) | (min_p > 0)).any():
        least = torch.minimum(find_least(logits, settings), logits[rows, tokens])
        logits = logits.masked_fill(logits < least[:, None], -torch.inf)
    if (temperature != 1).any():
        divisors = upload(np.ascontiguousarray(settings[:, :1]), logits.device)
        logits = (logits - logits.amax(dim=1, keepdim=True)).div_(divisors)
    logprobs = logits.log_softmax(dim=1)
    likeliest = logprobs.topk(top, dim=1) if top else ()
    return [logprobs[rows, tokens], *(each.flatten() for each in likeliest)]


@cache
def _indexes(count: int, device: torch.device) -> Tensor:
    return torch.arange(count, device=device)
