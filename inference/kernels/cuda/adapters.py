"""Adds LoRA adapters to a product's result, in two launches whose grids do not depend on which adapters a step has."""

import numpy as np
import torch
import triton
import triton.language as tl
from numpy import ndarray
from torch import Tensor

from inference.kernels import adapters
from inference.kernels.adapters import MOST_RANK, Segments

BAND_ROWS = 16
LEAST_LANES = 16  # programs that share out the bands. Each loops over its own, so that few start only to end
SPLIT_TOKENS = 256  # a step up to this size has too few bands to fill the GPU, so their inputs are split as well
SPLIT_INPUTS, MOST_SPLITS = 512, 8
RANKS, DEPTH, OUTPUTS = (tl.constexpr(size) for size in (32, 128, 128))  # that a program takes at once
_ADDRESS, _RANK, _START, _WIDTH, _COLUMNS, _ROWS, _MOST_RANK = map(
    tl.constexpr,
    (adapters.ADDRESS, adapters.RANK, adapters.START, adapters.WIDTH, adapters.TABLE_COLUMNS, BAND_ROWS, MOST_RANK),
)


def pack(segments: Segments, count: int, dtype: torch.dtype) -> tuple[ndarray, Tensor]:
    """Returns a table of `count` rows and the weights, both on the host. A segment has `down`, and then `up.T`."""
    table, blocks, size = np.zeros((count, adapters.TABLE_COLUMNS), np.int64), list[Tensor](), 0
    for number, outputs, (down, up) in segments:
        table[number] = size * dtype.itemsize, len(down), outputs.start, len(outputs)
        own = down.numel() + up.numel()
        blocks += down.flatten().to(dtype), up.T.flatten().to(dtype), torch.zeros(-own % 8, dtype=dtype)
        size += own + len(blocks[-1])
    return table, torch.cat(blocks)


def to_device(table: ndarray, weights: Tensor, device: torch.device) -> tuple[Tensor, Tensor]:
    placed, weights = table.copy(), weights.to(device)
    placed[:, adapters.ADDRESS] += weights.data_ptr()
    return torch.from_numpy(placed).to(device), weights


def adapt(
    inputs: Tensor,
    out: Tensor,
    bands: Tensor,
    segments: range,
    widest: int,
    dtype: torch.dtype,
    row_scales: Tensor | None = None,
) -> None:
    """`bands` is from `band_rows`, and `dtype` is that of the adapters' weights.

    With `row_scales`, the product is one in FP8, whose caller will multiply `out` by them.
    """
    tokens, width = inputs.shape
    splits = min(MOST_SPLITS, triton.cdiv(width, SPLIT_INPUTS)) if tokens <= SPLIT_TOKENS else 1
    lanes = min(tokens, max(LEAST_LANES, triton.cdiv(tokens, BAND_ROWS)))
    low = torch.empty(tokens, len(segments), splits, MOST_RANK, dtype=torch.float32, device=inputs.device)
    shape = width, len(segments), splits, getattr(tl, str(dtype).removeprefix("torch."))
    _shrink[splits, len(segments), lanes](inputs, low, bands, segments.start, *shape)
    grid = triton.cdiv(widest, OUTPUTS.value), len(segments), lanes
    _expand[grid](low, out, row_scales, bands, segments.start, out.stride(0), *shape)


@triton.jit
def _read_band(bands: tl.tensor, band: tl.tensor, segment: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """Its rows, and its adapter's entry for the segment."""
    own = bands + (1 + band) * (1 + _ROWS)
    return tl.load(own + 1 + tl.arange(0, _ROWS)), tl.load(own).to(tl.pointer_type(tl.int64)) + segment * _COLUMNS


@triton.jit(do_not_specialize=["first"])
def _shrink(
    inputs: tl.tensor,
    low: tl.tensor,
    bands: tl.tensor,
    first: tl.tensor,
    INPUTS: tl.constexpr,
    SEGMENTS: tl.constexpr,
    SPLITS: tl.constexpr,
    DTYPE: tl.constexpr,
) -> None:
    """A program multiplies one split of the inputs by one segment's `down`, for some of the bands."""
    split, segment = tl.program_id(0), tl.program_id(1)
    PER_SPLIT: tl.constexpr = (INPUTS + SPLITS * DEPTH - 1) // (SPLITS * DEPTH) * DEPTH
    for band in range(tl.program_id(2), tl.load(bands).to(tl.int32), tl.num_programs(2)):
        rows, entry = _read_band(bands, band, first + segment)
        rank = tl.load(entry + _RANK).to(tl.int32)
        down = tl.multiple_of(tl.load(entry + _ADDRESS).to(tl.pointer_type(DTYPE)), 16)
        is_row = (rows >= 0)[:, None]
        for first_rank in range(0, rank, RANKS):
            ranks, total = (first_rank + tl.arange(0, RANKS))[None, :], tl.zeros([_ROWS, RANKS], tl.float32)
            for start in range(0, PER_SPLIT, DEPTH):
                column = split * PER_SPLIT + start + tl.arange(0, DEPTH)
                x = tl.load(inputs + rows[:, None] * INPUTS + column[None, :], is_row & (column < INPUTS)[None, :], 0.0)
                right = tl.load(
                    down + ranks * INPUTS + column[:, None], (ranks < rank) & (column < INPUTS)[:, None], 0.0
                )
                total = tl.dot(x.to(DTYPE), right, total, "ieee")
            tl.store(low + ((rows[:, None] * SEGMENTS + segment) * SPLITS + split) * _MOST_RANK + ranks, total, is_row)


@triton.jit(do_not_specialize=["first"])
def _expand(
    low: tl.tensor,
    out: tl.tensor,
    row_scales: tl.tensor,
    bands: tl.tensor,
    first: tl.tensor,
    HEIGHT: tl.constexpr,
    INPUTS: tl.constexpr,
    SEGMENTS: tl.constexpr,
    SPLITS: tl.constexpr,
    DTYPE: tl.constexpr,
) -> None:
    """A program adds to some outputs of one segment, for some of the bands."""
    segment, output = tl.program_id(1), (tl.program_id(0) * OUTPUTS + tl.arange(0, OUTPUTS))[None, :]
    for band in range(tl.program_id(2), tl.load(bands).to(tl.int32), tl.num_programs(2)):
        rows, entry = _read_band(bands, band, first + segment)
        rank, width = tl.load(entry + _RANK).to(tl.int32), tl.load(entry + _WIDTH).to(tl.int32)
        if tl.program_id(0) * OUTPUTS < width:  # a segment that the adapter leaves alone has no width
            up = tl.load(entry + _ADDRESS).to(tl.pointer_type(DTYPE)) + rank * INPUTS
            is_row, total = (rows >= 0)[:, None], tl.zeros([_ROWS, OUTPUTS], tl.float32)
            for first_rank in range(0, rank, RANKS):
                ranks, left = first_rank + tl.arange(0, RANKS), tl.zeros([_ROWS, RANKS], tl.float32)
                for split in tl.static_range(SPLITS):
                    part = ((rows[:, None] * SEGMENTS + segment) * SPLITS + split) * _MOST_RANK
                    left += tl.load(low + part + ranks[None, :], is_row, 0.0)
                right = tl.load(up + ranks[:, None] * width + output, (ranks < rank)[:, None] & (output < width), 0.0)
                total = tl.dot(left.to(DTYPE), right, total, "ieee")
            column = tl.load(entry + _START) + output
            if row_scales is not None:
                total /= tl.load(row_scales + column, output < width, 1.0)
            target, inside = out + rows[:, None] * HEIGHT + column, is_row & (output < width)
            tl.store(target, tl.load(target, inside, 0.0).to(tl.float32) + total, inside)
