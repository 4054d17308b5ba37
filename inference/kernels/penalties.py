"""Applies penalties and biases to rows of logits, in plain torch, without ever waiting for the device."""

from typing import NamedTuple

import numpy as np
import torch
from numpy import ndarray
from torch import Tensor

from inference.kernels.transfers import upload


class Penalty(NamedTuple):
    """What to penalize in one row."""

    row: int
    tokens: ndarray  # int32: each token of the prompt and the output, once
    counts: ndarray  # int32: how often the output has each of them
    repetition: float
    frequency: float
    presence: float
    pending_row: int | None  # where the previous step's tokens have one more of the output, which `counts` lacks


class Bias(NamedTuple):
    """Values to add to the logits of distinct tokens."""

    tokens: Tensor  # int32
    values: Tensor  # float32


def penalize(logits: Tensor, penalties: list[Penalty], drawn: Tensor | None) -> None:
    """`drawn` has the previous step's tokens."""
    if not penalties:
        return
    device = logits.device
    # Each token has an entry in `tokens` and `counts`, and `owners` has the index of its Penalty.
    owners = _repeat(list(range(len(penalties))), [len(penalty.tokens) for penalty in penalties], device)
    tokens = upload(np.concatenate([penalty.tokens for penalty in penalties]), device).long()
    counts = upload(np.concatenate([penalty.counts for penalty in penalties]), device).long()
    if drawn is not None and any(penalty.pending_row is not None for penalty in penalties):
        owners, tokens, counts = _with_pending(owners, tokens, counts, penalties, drawn)
    rows = upload(np.array([penalty.row for penalty in penalties]), device)[owners]
    factors = np.array([(penalty.repetition, penalty.frequency, penalty.presence) for penalty in penalties], np.float64)
    repetition, frequency, presence = upload(factors, device)[owners].unbind(1)
    seen, repetition = logits[rows, tokens], repetition.float()
    subtracted = (presence + frequency * counts).float() * (counts > 0)
    logits[rows, tokens] = torch.where(seen > 0, seen / repetition, seen * repetition) - subtracted


def add_biases(logits: Tensor, biases: dict[int, Bias]) -> None:
    """`biases` are by row."""
    if not biases:
        return
    rows = _repeat(list(biases), [len(bias.tokens) for bias in biases.values()], logits.device)
    tokens = torch.cat([bias.tokens for bias in biases.values()]).long()
    logits[rows, tokens] += torch.cat([bias.values for bias in biases.values()])


def _with_pending(
    owners: Tensor, tokens: Tensor, counts: Tensor, penalties: list[Penalty], drawn: Tensor
) -> tuple[Tensor, Tensor, Tensor]:
    """Adds an entry for each pending token. If it has one already, both get the new count, and write the same logit."""
    pending = [(at, penalty.pending_row) for at, penalty in enumerate(penalties) if penalty.pending_row is not None]
    new_owners, drawn_rows = upload(np.array(pending), drawn.device).unbind(1)
    new_tokens = drawn[drawn_rows].clamp_(min=0)  # a row that could not be sampled has NO_TOKEN
    owners, tokens = torch.cat([owners, new_owners]), torch.cat([tokens, new_tokens])
    counts = torch.cat([counts, torch.zeros_like(new_tokens)])
    is_pending = tokens == tokens.new_full([len(penalties)], -1).scatter_(0, new_owners, new_tokens)[owners]
    new_counts = counts.new_ones(len(penalties)).index_add_(0, owners, counts * is_pending)
    return owners, tokens, torch.where(is_pending, new_counts[owners], counts)


def _repeat(values: list[int], times: list[int], device: torch.device) -> Tensor:
    on_device = upload(np.array([values, times]), device)
    return on_device[0].repeat_interleave(on_device[1], output_size=sum(times))  # without the size, it would wait
