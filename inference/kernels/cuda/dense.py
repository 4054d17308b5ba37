"""Products with unquantized matrices, and with FP8 ones that have a scale for each row.

cuBLAS takes the linear layers, and a Triton kernel the experts.
"""

from dataclasses import dataclass
from typing import NamedTuple

import torch
import torch.nn.functional as F
import triton
import triton.language as tl
from torch import Tensor

from inference.kernels.cuda.card import Card
from inference.kernels.cuda.routing import Router
from inference.kernels.quantized import QuantizedMatrix


@dataclass(frozen=True)
class DenseProduct:
    weight: Tensor
    bias: Tensor | None

    def multiply(self, inputs: Tensor, dtype: torch.dtype) -> Tensor:
        if dtype == inputs.dtype or self.bias is not None or inputs.is_cpu:
            return F.linear(inputs, self.weight, self.bias).to(dtype)
        return torch.mm(inputs, self.weight.T, out_dtype=dtype)

    def look_up(self, rows: Tensor) -> Tensor:
        return F.embedding(rows, self.weight)


class Fp8Product:
    """It takes FP8 inputs, and its caller applies `row_scales`. Unit scales get cuBLAS's quickest kernels."""

    def __init__(self, matrix: QuantizedMatrix) -> None:
        self._weight, self._one = matrix.codes.view(torch.float8_e4m3fn), matrix.scales.new_ones(())
        self.row_scales = matrix.scales[:, 0].contiguous()

    def multiply(self, inputs: Tensor, dtype: torch.dtype) -> Tensor:
        return torch._scaled_mm(inputs, self._weight.T, self._one, self._one, out_dtype=dtype, use_fast_accum=True)

    def look_up(self, rows: Tensor) -> Tensor:
        raise TypeError("embeddings are never packed for FP8 inputs")


class Tile(NamedTuple):
    tokens: int
    outputs: int
    depth_bytes: int
    warps: int
    stages: int


def choose_tile(tokens: float, card: Card) -> Tile:
    """`tokens` is what an expert can expect. These were the quickest on an H200, for Qwen3-30B-A3B."""
    if tokens <= 8:
        return Tile(16, 64, 256, 4, 4)
    if tokens <= 32:
        return Tile(32, 128, 256, 4, 3)
    return Tile(128, 256, 128, 8, 4) if card.is_large else Tile(64, 128, 128, 4, 3)


class DenseExperts:
    def __init__(self, weight: Tensor, bias: Tensor | None, experts: int, router: Router, card: Card) -> None:
        self._weight, self._bias, self._experts, self._router, self._card = weight, bias, experts, router, card

    def multiply(self, inputs: Tensor, chosen: Tensor, is_routed: bool) -> Tensor:
        tile, outputs = choose_tile(chosen.numel() / self._experts, self._card), len(self._weight) // self._experts
        routes = self._router.route(chosen, self._experts, tile.tokens, is_routed)
        out = inputs.new_empty(*chosen.shape, outputs)
        sizes = outputs, inputs.shape[2], chosen.shape[1] // inputs.shape[1]
        shape = *sizes, tile.tokens, tile.outputs, tile.depth_bytes // inputs.itemsize
        stages = min(tile.stages, self._card.shared_bytes // ((tile.tokens + tile.outputs) * tile.depth_bytes))
        _project[triton.cdiv(outputs, tile.outputs), len(routes.experts)](
            inputs,
            self._weight,
            self._bias,
            out,
            *routes,
            chosen.numel(),
            *shape,
            num_warps=tile.warps,
            num_stages=stages,
        )
        return out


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
) -> None:
    """A program computes some outputs of one block of Routes. REPEATS pairs in a row share an input."""
    block = tl.program_id(1)
    if block * TOKENS >= tl.load(used):
        return
    output, column = tl.program_id(0) * OUTPUTS + tl.arange(0, OUTPUTS), tl.arange(0, DEPTH)
    row = tl.load(experts + block).to(tl.int64) * HEIGHT + output % HEIGHT
    pair = tl.load(pairs + block * TOKENS + tl.arange(0, TOKENS)).to(tl.int64)[:, None]
    left = inputs + pair // REPEATS * WIDTH + column[None, :]
    right = weight + row[None, :] * WIDTH + column[:, None]
    total = tl.zeros([TOKENS, OUTPUTS], tl.float32)
    for start in range(0, WIDTH, DEPTH):
        inside = column < (DEPTH if WIDTH % DEPTH == 0 else WIDTH - start)
        values = tl.load(left + start, (pair < count) & inside[None, :], 0.0)
        total = tl.dot(values, tl.load(right + start, inside[:, None], 0.0), total, "ieee")
    if bias is not None:
        total += tl.load(bias + row)[None, :]
    tl.store(out + pair * HEIGHT + output[None, :], total, (pair < count) & (output < HEIGHT)[None, :])
