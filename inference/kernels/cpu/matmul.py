"""The one matrix product, under both the linear layers and attention.

Its right side is made of panels. A panel has LANES columns, and is read straight through, a 64-byte line at a time.
A line holds one float32 for each column, or two bfloat16 that belong to neighbouring inputs.
"""

from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic
from numpy import ndarray

from inference.kernels.cpu.simd import FLOATS, LANES, WORDS, BFloat, broadcast, call, constant, multiply_add
from inference.kernels.cpu.target import HAS_AVX512, inner

PANELS = 4  # in one product
COLUMNS = PANELS * LANES
LINE_BYTES = 64
# A tile's sums fill three quarters of the processor's vector registers.
TILE_ROWS = 6
TILE_PANELS = PANELS if HAS_AVX512 else 1

_INDEX, _INT32 = ir.IntType(64), ir.IntType(32)
_PAIRS = ir.VectorType(BFloat(), 2 * LANES)


@inner
def multiply(x: ndarray, right: ndarray, starts: ndarray, depth: int, out: ndarray, add: bool, ahead: int) -> None:
    """Sets out[:, :COLUMNS] to x @ some panels, or adds that.

    starts: [segments, PANELS], flat indexes into `right`. Each segment takes the next `depth` columns of x.
    Meanwhile the memory that lies `ahead` elements further on is fetched, at an even pace.
    """
    rows, panel_bytes = len(x), depth * LANES * right.itemsize
    tiles = -(-rows // TILE_ROWS)
    for panel in range(0, PANELS, TILE_PANELS):
        for tile in range(tiles):
            row, end = tile * rows // tiles, (tile + 1) * rows // tiles
            fetch = ahead * right.itemsize + tile * panel_bytes // tiles
            _tile(x, right, starts, out, add, row, end - row, panel, depth, fetch, LINE_BYTES // tiles)


@intrinsic
def _tile(
    typing: Any,
    x: Any,
    right: Any,
    starts: Any,
    out: Any,
    add: Any,
    row: Any,
    rows: Any,
    panel: Any,
    depth: Any,
    fetch: Any,
    fetch_step: Any,
) -> Any:
    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        arrays = [context.make_array(signature.args[i])(context, builder, arguments[i]) for i in range(4)]
        add, row, rows, *rest = arguments[4:]
        for count in range(1, TILE_ROWS + 1):
            with builder.if_then(builder.icmp_signed("==", rows, _INDEX(count))):
                _emit_tile(builder, arrays, add, [builder.add(row, _INDEX(r)) for r in range(count)], *rest)

    return types.void(x, right, starts, out, types.boolean, *[types.intp] * 6), emit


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
        _forbid_unrolling(builder, line)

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
    """Adds each row's inputs times each panel's line to their sum."""
    if inputs[0].type.pointee != ir.FloatType():
        for address, row_sums in zip(inputs, sums, strict=True):
            pair = broadcast(builder, builder.load(builder.bitcast(address, _INT32.as_pointer()), align=2))
            for line, total in zip(lines, row_sums, strict=True):
                factors = builder.bitcast(pair, _PAIRS), builder.bitcast(line, _PAIRS)
                dot = call(builder, "llvm.x86.avx512bf16.dpbf16ps.512", FLOATS, builder.load(total), *factors)
                builder.store(dot, total)
        return
    for half in range(per_line):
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


def _forbid_unrolling(builder: Any, loop: Any) -> None:
    """Unrolled, the sums no longer fit in the registers, and the product takes twice as long."""
    module = builder.module
    hint = module.add_metadata(["llvm.loop.unroll.disable"])
    identity = ir.MDValue(module, [], name=str(len(module.metadata)))
    identity.operands = (identity, hint)
    _, latch = loop.index.incomings[-1]
    latch.terminator.set_metadata("llvm.loop", identity)


def _row(builder: Any, array: Any, row: Any) -> Any:
    return cgutils.pointer_add(builder, array.data, builder.mul(row, builder.extract_value(array.strides, 0)))
