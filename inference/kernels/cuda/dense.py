"""Products with unquantized matrices, and with FP8 ones that have a scale for each row.

cuBLAS takes large batches. A Triton kernel takes experts, and the few tokens of a small batch, where the time goes to
reading the weights: it starts on those while the previous kernel still runs.
"""

from typing import NamedTuple

import torch
import torch.nn.functional as F
import triton
import triton.language as tl
from torch import Tensor

from inference.kernels.cuda.card import Card, wait_for_inputs
from inference.kernels.cuda.routing import Router, Routes
from inference.kernels.quantized import QuantizedMatrix

FEW_TOKENS = 16
PREFETCH_BYTES = 2048  # of each row


class Tile(NamedTuple):
    tokens: int
    outputs: int
    depth_bytes: int
    warps: int
    stages: int


def tile_for_few(outputs: int, card: Card) -> Tile:
    return Tile(FEW_TOKENS, 32 if outputs >= 30 * card.multiprocessors else 16, 512, 4, 5)


def tile_for_experts(tokens: float, card: Card) -> Tile:
    """`tokens` is what an expert can expect."""
    if tokens <= 8:
        return Tile(16, 64, 256, 4, 4)
    if tokens <= 32:
        return Tile(32, 64, 256, 4, 4)
    return Tile(128, 128, 128, 8, 4) if card.is_large else Tile(64, 128, 128, 4, 3)


class DenseProduct:
    def __init__(self, weight: Tensor, bias: Tensor | None, card: Card) -> None:
        self._weight, self._bias, self._card = weight, bias, card

    def multiply(self, inputs: Tensor, dtype: torch.dtype) -> Tensor:
        if len(inputs) > FEW_TOKENS or not self._card.overlaps or inputs.itemsize > 2:
            return self._multiply_many(inputs, dtype)
        out = inputs.new_empty(len(inputs), len(self._weight), dtype=dtype)
        _launch(inputs, self._weight, self._bias, out, None, tile_for_few(len(self._weight), self._card), self._card)
        return out

    def look_up(self, rows: Tensor) -> Tensor:
        return F.embedding(rows, self._weight)

    def _multiply_many(self, inputs: Tensor, dtype: torch.dtype) -> Tensor:
        if dtype == inputs.dtype or self._bias is not None or inputs.is_cpu:
            return F.linear(inputs, self._weight, self._bias).to(dtype)
        return torch.mm(inputs, self._weight.T, out_dtype=dtype)


class Fp8Product(DenseProduct):
    """It takes FP8 inputs, and its caller applies `row_scales`. Unit scales get cuBLAS's quickest kernels."""

    def __init__(self, matrix: QuantizedMatrix, card: Card) -> None:
        super().__init__(matrix.codes.view(torch.float8_e4m3fn), None, card)
        self.row_scales, self._one = matrix.scales[:, 0].contiguous(), matrix.scales.new_ones(())

    def _multiply_many(self, inputs: Tensor, dtype: torch.dtype) -> Tensor:
        return torch._scaled_mm(inputs, self._weight.T, self._one, self._one, out_dtype=dtype, use_fast_accum=True)


class DenseExperts:
    def __init__(self, weight: Tensor, bias: Tensor | None, experts: int, router: Router, card: Card) -> None:
        self._weight, self._bias, self._experts, self._router, self._card = weight, bias, experts, router, card

    def multiply(self, inputs: Tensor, chosen: Tensor, is_routed: bool) -> Tensor:
        tile = tile_for_experts(chosen.numel() / self._experts, self._card)
        routes = self._router.route(chosen, self._experts, tile.tokens, is_routed)
        out = inputs.new_empty(chosen.numel(), len(self._weight) // self._experts)
        _launch(inputs.flatten(0, 1), self._weight, self._bias, out, routes, tile, self._card)
        return out.unflatten(0, chosen.shape)


def _launch(
    inputs: Tensor, weight: Tensor, bias: Tensor | None, out: Tensor, routes: Routes | None, tile: Tile, card: Card
) -> None:
    grid = triton.cdiv(out.shape[1], tile.outputs), len(routes.experts) if routes else 1
    shape = out.shape[1], weight.shape[1], len(out) // len(inputs), *tile[:2], tile.depth_bytes // weight.itemsize
    stages = min(tile.stages, card.shared_bytes // ((tile.tokens + tile.outputs) * tile.depth_bytes))
    prefetched = PREFETCH_BYTES // weight.itemsize if card.overlaps and not routes else 0
    tensors = inputs, weight, bias, out, *(routes or [None] * 3)
    _project[grid](*tensors, len(out), *shape, prefetched, num_warps=tile.warps, num_stages=stages, **card.launch)


@triton.jit(do_not_specialize=["count"])
def _project(
    inputs: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor,
    out: tl.tensor,
    pairs: tl.tensor,
    experts: tl.tensor,
    used: tl.tensor,
    count: tl.tensor,
    HEIGHT: tl.constexpr,
    WIDTH: tl.constexpr,
    REPEATS: tl.constexpr,
    TOKENS: tl.constexpr,
    OUTPUTS: tl.constexpr,
    DEPTH: tl.constexpr,
    PREFETCHED: tl.constexpr,
    OVERLAPS: tl.constexpr,
) -> None:
    """A program has some outputs of one block of Routes, or of all tokens. REPEATS rows of `out` share an input."""
    output, column = tl.program_id(0) * OUTPUTS + tl.arange(0, OUTPUTS), tl.arange(0, DEPTH)
    row, target = (output % HEIGHT).to(tl.int64), tl.program_id(1) * TOKENS + tl.arange(0, TOKENS)
    if PREFETCHED:
        lines = weight + row[:, None] * WIDTH + (tl.arange(0, 16) * (PREFETCHED // 16) % WIDTH)[None, :]
        PTX: tl.constexpr = "prefetch.global.L2 [$1]; mov.b32 $0, 0;"
        tl.inline_asm_elementwise(PTX, "=r,l", [lines.to(tl.int64)], tl.int32, is_pure=False, pack=1)
    wait_for_inputs(OVERLAPS)
    if pairs is not None:
        if tl.program_id(1) * TOKENS >= tl.load(used):
            return
        row += tl.load(experts + tl.program_id(1)).to(tl.int64) * HEIGHT
        target = tl.load(pairs + target)
    is_real = (target < count)[:, None]
    left = inputs + (target // REPEATS).to(tl.int64)[:, None] * WIDTH + column[None, :]
    right = weight + row[None, :] * WIDTH + column[:, None]
    total = tl.zeros([TOKENS, OUTPUTS], tl.float32)
    for start in range(0, WIDTH, DEPTH):
        inside = column < (DEPTH if WIDTH % DEPTH == 0 else WIDTH - start)
        values = tl.load(left + start, is_real & inside[None, :], 0.0)
        total = tl.dot(values, tl.load(right + start, inside[:, None], 0.0), total, "ieee")
    if bias is not None:
        total += tl.load(bias + row)[None, :]
    tl.store(out + target.to(tl.int64)[:, None] * HEIGHT + output[None, :], total, is_real & (output < HEIGHT)[None, :])
