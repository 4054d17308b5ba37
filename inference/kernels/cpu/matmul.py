"""The matrix product that both the linear layers and attention use.

Its right operand is stored as panels. A panel has LANES columns, and is read in order, one 64-byte line at a time.
A line holds one row in float32, or two neighbouring rows interleaved in bfloat16, as the BF16 dot product needs them.
"""

from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic
from numpy import ndarray

from inference.kernels.cpu.memory import LINE_BYTES
from inference.kernels.cpu.simd import FLOATS, LANES, WORDS, BFloat, broadcast, call, constant, multiply_add
from inference.kernels.cpu.target import HAS_AVX512, inlined, inner

PANELS = 4  # in one product
COLUMNS = PANELS * LANES
# A tile is the part of the output that stays in registers. On x86 it fills three quarters of the vector registers.
TILE_ROWS = 6
TILE_PANELS = PANELS if HAS_AVX512 else 1

_INDEX, _INT32 = ir.IntType(64), ir.IntType(32)
_PAIRS = ir.VectorType(BFloat(), 2 * LANES)


@inner
def multiply(x: ndarray, right: ndarray, starts: ndarray, depth: int, out: ndarray, add: bool, ahead: int) -> None:
    """Sets out[:, :COLUMNS] to x @ some panels of `right`, or adds the product to it.

    starts: [segments, PANELS], the panels' flat indexes in `right`. Each segment takes the next `depth` columns of x.
    While it computes, it prefetches the memory that lies `ahead` elements further on, at an even pace.
    """
    multiply_some(x, right, starts, depth, out, add, ahead, np.int64(PANELS))


@inlined
def multiply_some(
    x: ndarray, right: ndarray, starts: ndarray, depth: int, out: ndarray, add: bool, ahead: int, panels: int
) -> None:
    """Like `multiply`, but it leaves out the tiles that lie beyond the first `panels`."""
    rows, panel_bytes = len(x), depth * LANES * right.itemsize
    tiles = -(-rows // TILE_ROWS)
    for panel in range(0, panels, TILE_PANELS):
        for tile in range(tiles):
            row, end = tile * rows // tiles, (tile + 1) * rows // tiles
            fetch = ahead * right.itemsize + tile * panel_bytes // tiles
            _tile(x, right, starts, out, add, (row, end - row, panel, depth, fetch, LINE_BYTES // tiles))


@inner
def panel_index(row: int, column: int, shift: int) -> int:
    """The flat index of an element in a panel. `shift` is 1 for bfloat16 and 0 for float32."""
    return (((row >> shift) * LANES + column) << shift) + (row & shift)


@intrinsic
def _tile(typing: Any, x: Any, right: Any, starts: Any, out: Any, add: Any, integers: Any) -> Any:
    """Emits a loop for each possible number of rows, because a tile's registers must be known at compile time."""

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        arrays = [context.make_array(signature.args[i])(context, builder, arguments[i]) for i in range(4)]
        add, (row, rows, *rest) = arguments[4], cgutils.unpack_tuple(builder, arguments[5])
        for count in range(1, TILE_ROWS + 1):
            with builder.if_then(builder.icmp_signed("==", rows, _INDEX(count))):
                _emit_tile(builder, arrays, add, [builder.add(row, _INDEX(r)) for r in range(count)], *rest)

    return types.void(x, right, starts, out, types.boolean, types.UniTuple(types.intp, 6)), emit


def _emit_tile(
    builder: Any, arrays: list[Any], add: Any, rows: list[Any], panel: Any, depth: Any, fetch: Any, fetch_step: Any
) -> None:
    x, right, starts, out = arrays
    per_line = _INDEX(1 if right.data.type.pointee == ir.FloatType() else 2)
    panels = [builder.add(panel, _INDEX(p)) for p in range(TILE_PANELS)]
    x_rows = [_row(builder, x, row) for row in rows]
    sums = [[cgutils.alloca_once_value(builder, FLOATS(None)) for _ in panels] for _ in rows]

    with cgutils.for_range(builder, builder.extract_value(starts.shape, 0)) as segment:
        offsets = [builder.load(builder.gep(_row(builder, starts, segment.index), [p])) for p in panels]
        firsts = [builder.bitcast(builder.gep(right.data, [offset]), WORDS.as_pointer()) for offset in offsets]
        with cgutils.for_range(builder, builder.udiv(depth, per_line)) as line:
            for first in firsts:
                wanted = cgutils.pointer_add(builder, first, builder.add(fetch, builder.mul(line.index, fetch_step)))
                wanted = builder.bitcast(wanted, cgutils.voidptr_t)
                call(builder, "llvm.prefetch.p0", ir.VoidType(), wanted, _INT32(0), _INT32(2), _INT32(1))
            column = builder.add(builder.mul(segment.index, depth), builder.mul(line.index, per_line))
            lines = [builder.load(builder.gep(first, [line.index]), align=4) for first in firsts]
            _emit_line(builder, [builder.gep(x_row, [column]) for x_row in x_rows], lines, per_line.constant, sums)
        forbid_unrolling(builder, line)

    targets = [builder.bitcast(_row(builder, out, row), FLOATS.as_pointer()) for row in rows]
    with builder.if_else(add) as branches:
        for adding, branch in zip((True, False), branches, strict=True):
            with branch:
                for target, row_sums in zip(targets, sums, strict=True):
                    for p, total in zip(panels, row_sums, strict=True):
                        place, value = builder.gep(target, [p]), builder.load(total)
                        value = builder.fadd(builder.load(place, align=4), value) if adding else value
                        builder.store(value, place, align=4)


def _emit_line(builder: Any, inputs: list[Any], lines: list[Any], per_line: int, sums: list[list[Any]]) -> None:
    """Multiplies each row's inputs by each panel's line, and adds the product to their sum."""
    if inputs[0].type.pointee != ir.FloatType():  # the inputs are bfloat16 only with AVX-512 BF16
        for address, row_sums in zip(inputs, sums, strict=True):
            pair = broadcast(builder, builder.load(builder.bitcast(address, _INT32.as_pointer()), align=2))
            for line, total in zip(lines, row_sums, strict=True):
                factors = builder.bitcast(pair, _PAIRS), builder.bitcast(line, _PAIRS)
                dot = call(builder, "llvm.x86.avx512bf16.dpbf16ps.512", FLOATS, builder.load(total), *factors)
                builder.store(dot, total)
        return
    for half in range(per_line):  # on other processors, widen each half of a bfloat16 pair to float32
        if per_line == 1:
            numbers = lines
        elif half == 0:
            numbers = [builder.shl(line, constant(WORDS, 16)) for line in lines]
        else:
            numbers = [builder.and_(line, constant(WORDS, -(2**16))) for line in lines]
        for address, row_sums in zip(inputs, sums, strict=True):
            value = broadcast(builder, builder.load(builder.gep(address, [_INDEX(half)])))
            for number, total in zip(numbers, row_sums, strict=True):
                builder.store(multiply_add(builder, value, builder.bitcast(number, FLOATS), builder.load(total)), total)


def forbid_unrolling(builder: Any, loop: Any) -> None:
    """If LLVM unrolls this loop, the sums no longer fit in the registers, and the product takes twice as long."""
    module = builder.module
    hint = module.add_metadata(["llvm.loop.unroll.disable"])
    identity = ir.MDValue(module, [], name=str(len(module.metadata)))
    identity.operands = (identity, hint)
    _, latch = loop.index.incomings[-1]
    latch.terminator.set_metadata("llvm.loop", identity)


def _row(builder: Any, array: Any, row: Any) -> Any:
    return cgutils.pointer_add(builder, array.data, builder.mul(row, builder.extract_value(array.strides, 0)))
