"""Applies penalties and biases to rows of logits, in plain torch, without ever waiting for the device."""

from typing import NamedTuple

import numpy as np
import torch
from numpy import ndarray
from torch import Tensor

from inference.kernels.transfers import fill_in, upload

EMPTY = -1


class Penalties(NamedTuple):
    """What to penalize in some rows of logits.

    `seen` has the entries of each slot. An entry is a token and how often the output has it, and no two entries of a
    slot have the same token. A step first counts a sequence's newest token, and gives it the last entry. If an earlier
    entry has that token, the last is left EMPTY. So the host knows the number of entries without asking the device.
    """

    seen: Tensor  # int32 [slots, width, 2], which stays on the device from step to step
    # int64 [rows, 5]: the row of logits, the slot, its number of entries, whether the last is yet to be counted, and
    # the token for that one, which may be a placeholder as in BatchMetadata.
    rows: ndarray
    factors: ndarray  # float64 [rows, 3]: the repetition, frequency and presence penalties


class Bias(NamedTuple):
    """Values to add to the logits of distinct tokens."""

    tokens: Tensor  # int32
    values: Tensor  # float32


def penalize(logits: Tensor, penalties: Penalties, drawn: Tensor | None) -> None:
    """`drawn` has the previous step's tokens."""
    seen, width = penalties.seen, int(penalties.rows[:, 2].max())
    rows, slots, sizes, is_new, newest = upload(penalties.rows, logits.device).split(1, dim=1)
    newest = newest.clamp(min=0) if drawn is None else fill_in(newest, drawn)
    at, (tokens, counts) = torch.arange(width, device=logits.device), seen[slots[:, 0], :width].long().unbind(2)
    tokens = tokens.masked_fill(at >= sizes - is_new, EMPTY)
    is_counted = (tokens == newest) & (is_new > 0)
    is_added = (at == sizes - 1) & (is_new > 0) & ~is_counted.any(dim=1, keepdim=True)
    tokens, counts = torch.where(is_added, newest, tokens), torch.where(is_added, 1, counts + is_counted)
    seen[slots[:, 0], :width] = torch.stack((tokens, counts), dim=2).int()

    # An empty entry repeats the first, which is never empty, so both write the same logit.
    tokens, counts = (torch.where(tokens == EMPTY, each[:, :1], each) for each in (tokens, counts))
    repetition, frequency, presence = upload(penalties.factors, logits.device).split(1, dim=1)
    values, repetition = logits[rows, tokens], repetition.float()
    subtracted = (presence + frequency * counts).float() * (counts > 0)
    logits[rows, tokens] = torch.where(values > 0, values / repetition, values * repetition) - subtracted


def add_biases(logits: Tensor, biases: dict[int, Bias]) -> None:
    """`biases` are by row."""
    if not biases:
        return
    rows = _repeat(list(biases), [len(bias.tokens) for bias in biases.values()], logits.device)
    tokens = torch.cat([bias.tokens for bias in biases.values()]).long()
    logits[rows, tokens] += torch.cat([bias.values for bias in biases.values()])


def _repeat(values: list[int], times: list[int], device: torch.device) -> Tensor:
    on_device = upload(np.array([values, times]), device)
    return on_device[0].repeat_interleave(on_device[1], output_size=sum(times))  # without the size, it would wait
