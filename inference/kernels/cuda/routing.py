"""Sorts a step's tokens by expert, in one launch and with no wait for the host, so that a graph can hold it.

A *pair* is a token and one of its experts, numbered as in `chosen.flatten()`. A *block* is some pairs of one expert.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

FEW_PAIRS, MANY_PAIRS = 128, 2048  # that a program reads at once


class Routes(NamedTuple):
    pairs: Tensor  # [blocks * block size]. An expert's last block is padded with the number of all pairs
    experts: Tensor  # [blocks]
    used: Tensor  # [1]: how much of `pairs` has been written


class Router:
    def __init__(self) -> None:
        self.length: Tensor | None = None  # the step's tokens that are not padding. The others reach no expert
        self._latest: dict[int, Routes] = {}

    def route(self, chosen: Tensor, experts: int, size: int, is_routed: bool) -> Routes:
        """`size` is that of a block. With `is_routed`, `chosen` is the same as in the previous call."""
        if not is_routed:
            self._latest.clear()
        if size not in self._latest:
            pairs = chosen.numel()
            blocks = min(pairs, experts + pairs // size)
            routes = Routes(*(chosen.new_empty(count, dtype=torch.int32) for count in (blocks * size, blocks, 1)))
            at_once, warps = (FEW_PAIRS, 4) if pairs <= FEW_PAIRS else (MANY_PAIRS, 16)
            shape = chosen.shape[1], max(32, triton.next_power_of_2(experts + 1)), size, triton.next_power_of_2(size)
            _route[(experts,)](chosen, self.length, *routes, pairs, *shape, at_once, num_warps=warps)
            self._latest[size] = routes
        return self._latest[size]


@triton.jit(do_not_specialize=["count"])
def _route(
    chosen: tl.tensor,
    length: tl.tensor,
    pairs: tl.tensor,
    experts: tl.tensor,
    used: tl.tensor,
    count: tl.tensor,
    TOP: tl.constexpr,
    BINS: tl.constexpr,
    SIZE: tl.constexpr,
    PADDED: tl.constexpr,
    AT_ONCE: tl.constexpr,
) -> None:
    """A program writes one expert's blocks. It counts every expert's pairs, to know where its own start."""
    real = count if length is None else tl.load(length).to(tl.int32) * TOP
    expert, bins, counts = tl.program_id(0), tl.arange(0, BINS), tl.zeros([BINS], tl.int32)
    for start in range(0, real, AT_ONCE):
        pair = start + tl.arange(0, AT_ONCE)
        counts += tl.histogram(tl.load(chosen + pair, pair < real, BINS - 1).to(tl.int32), BINS)
    end = tl.sum(tl.where(bins < expert, tl.cdiv(counts, SIZE), 0)) * SIZE
    if tl.sum(tl.where(bins == expert, counts, 0)) > 0:
        for start in range(0, real, AT_ONCE):
            pair = start + tl.arange(0, AT_ONCE)
            is_own = tl.load(chosen + pair, pair < real, -1) == expert
            at = end + tl.cumsum(is_own.to(tl.int32), 0) - 1
            tl.store(pairs + at, pair, is_own)
            tl.store(experts + at // SIZE, expert, is_own & (at % SIZE == 0))
            end += tl.sum(is_own.to(tl.int32))
        padding = end + tl.arange(0, PADDED)
        end = tl.cdiv(end, SIZE) * SIZE
        tl.store(pairs + padding, count, padding < end)
    if expert == tl.num_programs(0) - 1:
        tl.store(used, end)
