"""Applies penalties as `inference.kernels.penalties` defines them, in one launch with a program for each row."""

import numpy as np
import triton
import triton.language as tl
from torch import Tensor

from inference.kernels import penalties as plain
from inference.kernels.transfers import upload

AT_ONCE = 1024  # entries

_EMPTY = tl.constexpr(plain.EMPTY)


def penalize(logits: Tensor, penalties: plain.Penalties, drawn: Tensor | None) -> None:
    seen, rows, factors = penalties
    words = upload(np.concatenate((rows, factors.view(np.int64)), axis=1), logits.device)
    previous = words if drawn is None else drawn  # without it, no row has a placeholder
    # A fused multiply-add would round differently from the other devices.
    _penalize[(len(rows),)](
        logits, seen, words, previous, logits.stride(0), seen.stride(0), AT_ONCE, enable_fp_fusion=False
    )


@triton.jit(do_not_specialize=["row_stride", "slot_stride"])
def _penalize(
    logits: tl.tensor,
    seen: tl.tensor,
    words: tl.tensor,
    drawn: tl.tensor,
    row_stride: tl.tensor,
    slot_stride: tl.tensor,
    AT_ONCE: tl.constexpr,
) -> None:
    own = words + 8 * tl.program_id(0)
    row, entries = logits + tl.load(own) * row_stride, seen + tl.load(own + 1) * slot_stride
    is_new, newest = tl.load(own + 3) != 0, tl.load(own + 4)
    earlier = (tl.load(own + 2) - tl.load(own + 3)).to(tl.int32)
    pending = tl.load(drawn + tl.maximum(-1 - newest, 0), is_new & (newest < 0), 0)
    token = tl.maximum(tl.where(newest < 0, pending, newest), 0).to(tl.int32)
    found = tl.zeros([AT_ONCE], tl.int32)
    start = tl.zeros([], tl.int32)
    while start < earlier:
        at = start + tl.arange(0, AT_ONCE)
        tokens = tl.load(entries + 2 * at, at < earlier, _EMPTY)
        is_counted = (tokens == token) & is_new
        counts = tl.load(entries + 2 * at + 1, at < earlier, 0) + is_counted.to(tl.int32)
        tl.store(entries + 2 * at + 1, counts, is_counted)
        _apply(row + tokens, counts, tokens != _EMPTY, own + 5)
        found += is_counted.to(tl.int32)
        start += AT_ONCE
    is_added = is_new & (tl.sum(found) == 0)
    tl.store(entries + 2 * earlier, tl.where(is_added, token, _EMPTY), is_new)
    tl.store(entries + 2 * earlier + 1, 1, is_new)
    _apply(row + token, tl.full([], 1, tl.int32), is_added, own + 5)


@triton.jit
def _apply(logits: tl.tensor, counts: tl.tensor, mask: tl.tensor, factors: tl.tensor) -> None:
    repetition = tl.load(factors).to(tl.float64, bitcast=True).to(tl.float32)
    frequency = tl.load(factors + 1).to(tl.float64, bitcast=True)
    presence = tl.load(factors + 2).to(tl.float64, bitcast=True)
    values = tl.load(logits, mask, 0.0)
    subtracted = tl.where(counts > 0, (presence + frequency * counts.to(tl.float64)).to(tl.float32), 0.0)
    tl.store(logits, tl.where(values > 0, tl.div_rn(values, repetition), values * repetition) - subtracted, mask)
