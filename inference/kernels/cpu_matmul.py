"""A matrix product for float32 models, and for processors without bfloat16 instructions.

The arithmetic is float32. Weights that are exactly bfloat16, as most checkpoints' are, stay so in memory: decoding is
bound by reading them. They are packed in panels of LANES outputs, [panels, inputs, LANES], and read straight through.
"""

from typing import Any

import numpy as np
import torch
from llvmlite import ir
from numba import prange, types
from numba.core import cgutils
from numba.extending import intrinsic
from numpy import ndarray
from torch import Tensor

from inference.kernels.cpu_loops import compiled_parallel
from inference.kernels.simd import LANES

HALF = LANES // 2
TILE_ROWS = 6  # their 12 half-vectors of sums, two of weights, an input and a mask fill AVX2's 16 registers
BLOCK_ROWS = 10 * TILE_ROWS  # this many rows of input stay in the level-2 cache while the panels go by
PREFETCH_BYTES = 2048

_INT32 = ir.IntType(32)
_FLOATS = ir.VectorType(ir.FloatType(), HALF)
_WORDS = ir.VectorType(_INT32, HALF)


class PanelLinear:
    def __init__(self, weight: Tensor, bias: Tensor | None, threads: int) -> None:
        self._panels = _pack(weight)
        self._outputs = len(weight)
        self._bias = None if bias is None else bias.float()
        self._threads = threads

    def __call__(self, rows: Tensor) -> Tensor:
        sums = np.empty((len(rows), len(self._panels) * LANES), np.float32)
        _multiply(rows.float().contiguous().numpy(), self._panels, sums, self._threads)
        out = torch.from_numpy(np.ascontiguousarray(sums[:, : self._outputs]))
        return (out if self._bias is None else out.add_(self._bias)).to(rows.dtype)


def _pack(weight: Tensor) -> ndarray:
    """weight: [outputs, inputs]. In bfloat16, each 32-bit word holds outputs i and i + HALF of its panel."""
    short = weight.bfloat16()
    exact = torch.equal(short.to(weight.dtype), weight)
    padded = torch.nn.functional.pad(short if exact else weight, (0, 0, 0, -len(weight) % LANES))
    halves = padded.unflatten(0, (-1, 2, HALF))
    if exact:
        return halves.permute(0, 3, 2, 1).contiguous().flatten(2).view(torch.int16).numpy()
    return halves.permute(0, 3, 1, 2).contiguous().flatten(2).numpy()


def _tile(rows: int) -> Any:
    """out[row : row + rows, a panel's columns] = x[row : row + rows] @ the panel, with the sums held in registers."""

    @intrinsic
    def tile(typing: Any, x: Any, panels: Any, out: Any, row: Any, panel: Any) -> Any:
        def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
            x, weights, out = (context.make_array(signature.args[i])(context, builder, arguments[i]) for i in range(3))
            row, panel = arguments[3:]
            index = row.type
            inputs, outputs = builder.extract_value(x.shape, 1), builder.extract_value(out.shape, 1)

            def rows_of(array: Any, width: Any) -> list[Any]:
                return [builder.gep(array.data, [builder.mul(builder.add(row, index(r)), width)]) for r in range(rows)]

            x_rows = rows_of(x, inputs)
            sums = [[cgutils.alloca_once_value(builder, _FLOATS(None)) for _ in range(2)] for _ in range(rows)]
            start = builder.gep(weights.data, [builder.mul(builder.mul(panel, inputs), index(LANES))])
            with cgutils.for_range(builder, inputs) as loop:
                halves = _load_weights(builder, builder.gep(start, [builder.mul(loop.index, index(LANES))]))
                for x_row, row_sums in zip(x_rows, sums, strict=True):
                    first = builder.insert_element(
                        _FLOATS(None), builder.load(builder.gep(x_row, [loop.index])), _INT32(0)
                    )
                    value = builder.shuffle_vector(first, first, _WORDS(None))
                    for half, total in zip(halves, row_sums, strict=True):
                        product = builder.fmul(value, half, flags=("contract",))
                        builder.store(builder.fadd(builder.load(total), product, flags=("contract",)), total)
            for out_row, row_sums in zip(rows_of(out, outputs), sums, strict=True):
                target = builder.bitcast(builder.gep(out_row, [builder.mul(panel, index(LANES))]), _FLOATS.as_pointer())
                for half, total in enumerate(row_sums):
                    builder.store(builder.load(total), builder.gep(target, [index(half)]), align=4)

        return types.void(x, panels, out, types.intp, types.intp), emit

    return tile


def _load_weights(builder: Any, address: Any) -> list[Any]:
    byte = builder.bitcast(address, cgutils.voidptr_t)
    kind = ir.FunctionType(ir.VoidType(), [byte.type, _INT32, _INT32, _INT32])
    prefetch = cgutils.get_or_insert_function(builder.module, kind, "llvm.prefetch.p0")
    builder.call(prefetch, [builder.gep(byte, [_INT32(PREFETCH_BYTES)]), _INT32(0), _INT32(3), _INT32(1)])
    if address.type.pointee == ir.FloatType():
        vectors = builder.bitcast(address, _FLOATS.as_pointer())
        return [builder.load(builder.gep(vectors, [_INT32(half)]), align=4) for half in range(2)]
    words = builder.load(builder.bitcast(address, _WORDS.as_pointer()), align=2)
    halves = builder.shl(words, _WORDS([16] * HALF)), builder.and_(words, _WORDS([-(2**16)] * HALF))
    return [builder.bitcast(half, _FLOATS) for half in halves]


_tile_1, _tile_2, _tile_3, _tile_4, _tile_5, _tile_6 = map(_tile, range(1, TILE_ROWS + 1))


@compiled_parallel
def _multiply(x: ndarray, panels: ndarray, out: ndarray, threads: int) -> None:
    """x: float32 [rows, inputs]; out: float32 [rows, panels * LANES]. A row's result never depends on the others."""
    for thread in prange(threads):
        share = np.int64(thread) * len(panels)
        for block in range(0, len(x), BLOCK_ROWS):
            end = min(block + BLOCK_ROWS, len(x))
            for panel in range(share // threads, (share + len(panels)) // threads):
                for row in range(block, end, TILE_ROWS):
                    left = end - row
                    if left >= 6:
                        _tile_6(x, panels, out, row, panel)
                    elif left == 5:
                        _tile_5(x, panels, out, row, panel)
                    elif left == 4:
                        _tile_4(x, panels, out, row, panel)
                    elif left == 3:
                        _tile_3(x, panels, out, row, panel)
                    elif left == 2:
                        _tile_2(x, panels, out, row, panel)
                    else:
                        _tile_1(x, panels, out, row, panel)
