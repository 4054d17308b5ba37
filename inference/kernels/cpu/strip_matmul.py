"""The matrix product on one strip (see `strips`), with a loop for each format.

Each record is unpacked into registers once, and then multiplied by every token in turn, while the tokens' sums stay in
the L1 cache. So one token and a whole prompt run the same instructions, and each token gets the same result.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from inference.kernels.cpu import integers
from inference.kernels.cpu.integers import FLOAT, INT8, INT16, INT32, WIDTH, filled
from inference.kernels.cpu.matmul import COLUMNS, forbid_unrolling
from inference.kernels.cpu.matmul import LINE_BYTES as CACHE_LINE
from inference.kernels.cpu.simd import LANES, call
from inference.kernels.cpu.strips import FORMATS, LINE_BYTES, QUADS, STRIP, Format
from inference.kernels.cpu.target import HAS_FLOAT16
from inference.kernels.quantized import GROUP

VECTORS = 2 if WIDTH == 16 else 1  # of outputs at once. Their unpacked codes fill half of x86's vector registers
PREFETCH_BYTES = 4096  # how far ahead

_INDEX = ir.IntType(64)


@intrinsic
def multiply_strip(typing: Any, x: Any, records: Any, sums: Any, numbers: Any) -> Any:
    """Adds the product of a strip and x, which has at least one row, to `sums`, whose rows have COLUMNS floats.

    records: x as `integers.round_group` writes it, with all the rows of a group together.
    numbers: the strip's address and format, its groups, and the columns of `sums` for its first and last LANES outputs.
    """

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        x, records, sums = (context.make_array(signature.args[i])(context, builder, arguments[i]) for i in range(3))
        address, number, groups, *columns = cgutils.unpack_tuple(builder, arguments[3])
        rows, row_bytes = builder.extract_value(x.shape, 0), builder.extract_value(x.strides, 0)
        for kind in _formats(builder, number):
            with _each_record(builder, kind, address, groups) as (group, header, record):
                _prefetch(builder, record, kind.record_bytes)
                if kind.has_supers:
                    with builder.if_then(builder.icmp_signed("==", record, _plus(builder, header, kind.header_bytes))):
                        _prefetch(builder, header, kind.header_bytes)
                with cgutils.for_range(builder, _INDEX(STRIP // (VECTORS * WIDTH))) as part:
                    firsts = [_plus(builder, _INDEX(at * WIDTH), part.index, VECTORS * WIDTH) for at in range(VECTORS)]
                    readers = [_Reader(builder, kind, header, record, first, WIDTH) for first in firsts]
                    targets = [
                        _plus(builder, _address(builder, sums), _column(builder, each, columns), 4) for each in firsts
                    ]
                    if kind.floats:
                        inputs = _plus(builder, _address(builder, x), group, 4 * GROUP)
                        _emit_floats(builder, readers, inputs, row_bytes, rows, targets)
                    else:
                        inputs = _plus(
                            builder, _address(builder, records), builder.mul(group, rows), integers.RECORD_BYTES
                        )
                        _emit_integers(builder, kind, readers, inputs, rows, targets)

    return types.void(x, records, sums, types.UniTuple(types.intp, 5)), emit


@intrinsic
def read_output(typing: Any, row: Any, numbers: Any) -> Any:
    """Writes one output's weights to `row`. numbers: the strip's address, format and groups, and the output in it."""

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        row = _address(builder, context.make_array(signature.args[0])(context, builder, arguments[0]))
        address, number, groups, output = cgutils.unpack_tuple(builder, arguments[1])
        for kind in _formats(builder, number):
            with _each_record(builder, kind, address, groups) as (group, header, record):
                reader, target = (
                    _Reader(builder, kind, header, record, output, 1),
                    _plus(builder, row, group, 4 * GROUP),
                )
                if kind.floats:
                    with cgutils.for_range(builder, _INDEX(GROUP)) as column:
                        _store(builder, reader.weights(column.index), _plus(builder, target, column.index, 4))
                    continue
                scales, minimums = reader.factors()
                for at, quad in enumerate(reader.quads()):
                    codes = builder.uitofp(builder.bitcast(quad, ir.VectorType(INT8, 4)), ir.VectorType(FLOAT, 4))
                    scale = _broadcast(builder, scales[4 * at // kind.group], 4)
                    if minimums:
                        weights = builder.fsub(builder.fmul(codes, scale), _broadcast(builder, minimums[0], 4))
                    else:
                        weights = builder.fmul(builder.fsub(codes, filled(FLOAT, 4, 2 ** (kind.bits - 1))), scale)
                    _store(builder, weights, _plus(builder, target, 16 * at))

    return types.void(row, types.UniTuple(types.intp, 4)), emit


def _emit_integers(
    builder: Any, kind: Format, readers: list["_Reader"], inputs: Any, rows: Any, targets: list[Any]
) -> None:
    """A row's integer products are scaled during the next row's turn, so that no instruction waits long for them."""
    quads, per_scale = [reader.quads() for reader in readers], kind.group // 4
    factors = [reader.factors(2.0 ** (kind.bits - 8), 1 / integers.ZERO) for reader in readers]  # see `integers.dot`
    sum_fields = [integers.SUM] if kind.group == GROUP else [integers.HALF_SUMS, integers.HALF_SUMS + 4]
    products = [[cgutils.alloca_once(builder, ir.VectorType(INT32, WIDTH)) for _ in sum_fields] for _ in readers]

    def field(row: Any, element: Any, offset: int) -> Any:
        address = _plus(builder, _plus(builder, inputs, offset), row, integers.RECORD_BYTES)
        return _broadcast(builder, _load(builder, element, 1, address), WIDTH)

    def multiply(row: Any) -> None:
        x_quads = [field(row, INT32, 4 * at) for at in range(QUADS)]
        for codes, places in zip(quads, products, strict=True):
            for at, place in enumerate(places):
                part = slice(at * per_scale, (at + 1) * per_scale)
                builder.store(integers.dot(builder, codes[part], x_quads[part], kind.bits), place)

    def accumulate(row: Any) -> None:
        x_scale, x_sums = field(row, FLOAT, integers.SCALE), [field(row, FLOAT, offset) for offset in sum_fields]
        for (scales, minimums), places, target in zip(factors, products, targets, strict=True):
            address = _plus(builder, target, row, 4 * COLUMNS)
            total = _load(builder, FLOAT, WIDTH, address)
            for at, place in enumerate(places):
                product = builder.sitofp(builder.load(place), total.type)
                if minimums:
                    product = builder.fmul(product, x_scale)
                    total = _multiply_add(builder, minimums[at], x_sums[at], total)
                else:
                    product = _multiply_add(builder, product, x_scale, x_sums[at])
                total = _multiply_add(builder, product, scales[at], total)
            _store(builder, total, address)

    last = _plus(builder, rows, -1)
    multiply(_INDEX(0))
    with cgutils.for_range(builder, last) as row:
        accumulate(row.index)
        multiply(_plus(builder, row.index, 1))
    forbid_unrolling(builder, row)
    accumulate(last)


def _emit_floats(
    builder: Any, readers: list["_Reader"], inputs: Any, row_bytes: Any, rows: Any, targets: list[Any]
) -> None:
    with cgutils.for_range(builder, _INDEX(GROUP // QUADS)) as part:  # as many registers as the quads take
        columns = [_plus(builder, _INDEX(at), part.index, QUADS) for at in range(QUADS)]
        weights = [[reader.weights(column) for column in columns] for reader in readers]
        with cgutils.for_range(builder, rows) as row:
            start = builder.add(inputs, builder.mul(row.index, row_bytes))
            x = [_broadcast(builder, _load(builder, FLOAT, 1, _plus(builder, start, at, 4)), WIDTH) for at in columns]
            for vectors, target in zip(weights, targets, strict=True):
                place = _plus(builder, target, row.index, 4 * COLUMNS)
                total = _load(builder, FLOAT, WIDTH, place)
                for value, vector in zip(x, vectors, strict=True):
                    total = _multiply_add(builder, value, vector, total)
                _store(builder, total, place)
        forbid_unrolling(builder, row)
    forbid_unrolling(builder, part)


class _Reader:
    """Emits the code that unpacks a record, for `width` outputs from the strip's output `first` on."""

    def __init__(self, builder: Any, kind: Format, header: Any, record: Any, first: Any, width: int) -> None:
        self._builder, self._kind, self._header, self._record = builder, kind, header, record
        self._first, self._width = first, width

    def quads(self) -> list[Any]:
        """The codes of each quad, with a byte for each code."""
        builder, bits = self._builder, self._kind.bits
        lines = [self._load(INT32, self._record, line * LINE_BYTES) for line in range(bits)]
        if bits == 8:
            return lines
        quads, high_bits = [self._field(lines[at % 4], at // 4 * 4, 4, 0) for at in range(QUADS)], bits - 4
        for at in range(QUADS if high_bits else 0):
            line, start = divmod(at * high_bits, 8)
            quads[at] = builder.or_(quads[at], self._field(lines[4 + line], start, high_bits, 4))
        return quads

    def factors(self, for_scales: float = 1, for_minimums: float = 1) -> tuple[list[Any], list[Any]]:
        """The scales of the record's groups, and their minimums, each multiplied by a power of two."""
        builder, kind, factors = self._builder, self._kind, []
        start, scales = kind.bits * LINE_BYTES, GROUP // kind.group
        for at in range(kind.factors):
            power = filled(FLOAT, self._width, for_scales if at < scales else for_minimums)
            if kind.has_supers:
                multiples = builder.sitofp(self._load(INT8, self._record, start + at * STRIP), self._floats)
                supers = builder.fmul(self._halves(self._header, at // scales * 2 * STRIP), power)
                factors.append(builder.fmul(multiples, supers))
            else:
                factors.append(builder.fmul(self._halves(self._record, start + at * 2 * STRIP), power))
        return factors[:scales], factors[scales:]

    def weights(self, column: Any) -> Any:
        """The unquantized weights for one of the record's inputs."""
        start = _plus(self._builder, self._record, column, STRIP * self._kind.bits // 8)
        if self._kind.floats == torch.float32:
            return self._load(FLOAT, start, 0)
        if self._kind.floats == torch.float16:
            return self._halves(start, 0)
        return self._builder.bitcast(self._high_words(start, 0), self._floats)

    @property
    def _floats(self) -> Any:
        return ir.VectorType(FLOAT, self._width)

    def _load(self, element: Any, base: Any, offset: int) -> Any:
        size = {INT8: 1, INT16: 2}.get(element, 4)
        address = _plus(self._builder, _plus(self._builder, base, offset), self._first, size)
        return _load(self._builder, element, self._width, address)

    def _field(self, line: Any, start: int, bits: int, to: int) -> Any:
        """Moves these bits of each byte to begin at bit `to`, and clears the others."""
        shift = self._builder.lshr if start > to else self._builder.shl
        moved = shift(line, filled(INT32, self._width, abs(start - to)))
        return self._builder.and_(moved, filled(INT32, self._width, ((2**bits - 1) << to) * 0x01010101))

    def _high_words(self, base: Any, offset: int) -> Any:
        words = self._builder.zext(self._load(INT16, base, offset), ir.VectorType(INT32, self._width))
        return self._builder.shl(words, filled(INT32, self._width, 16))

    def _halves(self, base: Any, offset: int) -> Any:
        builder, width = self._builder, self._width
        if HAS_FLOAT16:
            halves = builder.bitcast(self._load(INT16, base, offset), ir.VectorType(ir.HalfType(), width))
            return builder.fpext(halves, self._floats)
        # LLVM would call a library that Numba lacks. So move the fields into place, and correct the exponent's bias.
        moved = builder.ashr(self._high_words(base, offset), filled(INT32, width, 3))
        fields = builder.and_(moved, filled(INT32, width, ~0x70000000))
        return builder.fmul(builder.bitcast(fields, self._floats), filled(FLOAT, width, 2.0**112))


def _formats(builder: Any, number: Any) -> Iterator[Format]:
    """Yields each format inside the branch that runs if it is the one with this number."""
    for index, kind in enumerate(FORMATS):
        with builder.if_then(builder.icmp_signed("==", number, _INDEX(index))):
            yield kind


@contextmanager
def _each_record(builder: Any, kind: Format, strip: Any, groups: Any) -> Iterator[tuple[Any, Any, Any]]:
    """A loop that gives the group's number, and the addresses of its header and its record."""
    with cgutils.for_range(builder, groups) as loop:
        headers = builder.udiv(loop.index, _INDEX(kind.records_per_header))
        header = _plus(builder, strip, headers, kind.header_bytes + kind.records_per_header * kind.record_bytes)
        earlier = builder.urem(loop.index, _INDEX(kind.records_per_header))
        yield loop.index, header, _plus(builder, _plus(builder, header, kind.header_bytes), earlier, kind.record_bytes)
    forbid_unrolling(builder, loop)


def _prefetch(builder: Any, start: Any, size: int) -> None:
    """The next strip follows this one in memory, and so does the next matrix."""
    for offset in range(PREFETCH_BYTES, PREFETCH_BYTES + size, CACHE_LINE):
        wanted = builder.inttoptr(_plus(builder, start, offset), cgutils.voidptr_t)
        call(builder, "llvm.prefetch.p0", ir.VoidType(), wanted, INT32(0), INT32(3), INT32(1))


def _column(builder: Any, output: Any, columns: list[Any]) -> Any:
    half = builder.select(builder.icmp_signed("<", output, _INDEX(LANES)), *columns)
    return builder.add(half, builder.urem(output, _INDEX(LANES)))


def _address(builder: Any, array: Any) -> Any:
    return builder.ptrtoint(array.data, _INDEX)


def _plus(builder: Any, base: Any, count: Any, size: int = 1) -> Any:
    return builder.add(base, builder.mul(_INDEX(count) if isinstance(count, int) else count, _INDEX(size)))


def _load(builder: Any, element: Any, lanes: int, address: Any) -> Any:
    return builder.load(builder.inttoptr(address, ir.VectorType(element, lanes).as_pointer()), align=1)


def _store(builder: Any, value: Any, address: Any) -> None:
    builder.store(value, builder.inttoptr(address, value.type.as_pointer()), align=1)


def _broadcast(builder: Any, single: Any, lanes: int) -> Any:
    return builder.shuffle_vector(single, single, ir.VectorType(INT32, lanes)(None))


def _multiply_add(builder: Any, left: Any, right: Any, addend: Any) -> Any:
    return call(builder, f"llvm.fmuladd.v{WIDTH}f32", addend.type, left, right, addend)
