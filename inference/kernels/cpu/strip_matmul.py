"""The matrix product on one strip (see `strips`), with a loop for each format.

Each record is unpacked into registers once, and then multiplied by every token in turn, while the tokens' sums stay in
the L1 cache. So one token and a whole prompt run the same instructions, and each token gets the same result.
"""

from ast import literal_eval
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from inference.kernels.cpu import integers
from inference.kernels.cpu.integers import FLOAT, INT8, INT16, INT32, WIDTH, ZERO, filled
from inference.kernels.cpu.matmul import COLUMNS, forbid_unrolling
from inference.kernels.cpu.memory import LINE_BYTES as CACHE_LINE
from inference.kernels.cpu.simd import call
from inference.kernels.cpu.strips import FACTOR_BYTES, LINE_BYTES, QUADS, STRIP, Format
from inference.kernels.cpu.target import HAS_FLOAT16, compile_callable
from inference.kernels.quantized import GROUP, LEVELS

VECTORS = 2 if WIDTH == 16 else 1  # of outputs at once. Their unpacked codes fill half of x86's vector registers
PREFETCH_BYTES = 4096  # how far ahead
# A code is unpacked to its level divided by this. That makes FP4's levels whole, and FP8's a shift away from float16.
LEVEL_UNITS = {"fp4": 0.5, "fp8": 256.0}

_INDEX = ir.IntType(64)


@cache
def compile_product(kind: Format) -> Any:
    """Its function adds the product of a strip and at least one row of inputs to sums, whose rows have COLUMNS floats.

    It takes the strip's address, groups and period; the address of the inputs as floats, and the bytes of such a row;
    that of their records from `integers.round_group`, with a group's rows together; the rows; and the sums' address.
    """
    request = repr(("product", *kind))

    def product(strip: int, groups: int, period: int, x: int, stride: int, records: int, rows: int, sums: int) -> None:
        _emit(request, (strip, groups, period, x, stride, records, rows, sums))

    return compile_callable(product, (types.intp,) * 8, kind)


@cache
def compile_reader(kind: Format) -> Any:
    """Its function writes the weights of one of a strip's outputs, as floats, to the address `row`."""
    request = repr(("reader", *kind))

    def reader(strip: int, groups: int, period: int, output: int, row: int) -> None:
        _emit(request, (strip, groups, period, output, row))

    return compile_callable(reader, (types.intp,) * 5, kind)


@intrinsic(prefer_literal=True)
def _emit(typing: Any, request: Any, numbers: Any) -> Any:
    """`request` names the function and the format. It is a string, which Numba can both cache and pass as a literal."""
    name, *fields = literal_eval(request.literal_value)

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        emitter = _emit_product if name == "product" else _emit_reader
        emitter(builder, Format(*fields), *cgutils.unpack_tuple(builder, arguments[1]))

    return types.void(request, numbers), emit


def _emit_product(builder: Any, kind: Format, *numbers: Any) -> None:
    strip, groups, period, floats, row_bytes, records, rows, sums = numbers
    with (
        _each_record(builder, kind, strip, groups, period) as (group, header, record),
        cgutils.for_range(builder, _INDEX(STRIP // (VECTORS * WIDTH))) as part,
    ):
        firsts = [_plus(builder, _INDEX(at * WIDTH), part.index, VECTORS * WIDTH) for at in range(VECTORS)]
        readers = [_Reader(builder, kind, header, record, first, WIDTH) for first in firsts]
        targets = [_plus(builder, sums, first, 4) for first in firsts]
        if kind.takes_floats:
            _emit_floats(builder, readers, _plus(builder, floats, group, 4 * GROUP), row_bytes, rows, targets)
        else:
            inputs = _plus(builder, records, builder.mul(group, rows), integers.RECORD_BYTES)
            _emit_integers(builder, kind, readers, inputs, rows, targets)


def _emit_reader(builder: Any, kind: Format, strip: Any, groups: Any, period: Any, output: Any, row: Any) -> None:
    with _each_record(builder, kind, strip, groups, period) as (group, header, record):
        reader, target = _Reader(builder, kind, header, record, output, 1), _plus(builder, row, group, 4 * GROUP)
        scales, minimums = reader.factors()
        if kind.takes_floats:
            with cgutils.for_range(builder, _INDEX(GROUP)) as column:
                _store(builder, reader.weights(column.index, scales), _plus(builder, target, column.index, 4))
        for at, quad in enumerate(() if kind.takes_floats else reader.quads()):
            codes = builder.uitofp(builder.bitcast(quad, ir.VectorType(INT8, 4)), ir.VectorType(FLOAT, 4))
            own = 4 * at // kind.group
            scale = _broadcast(builder, scales[own], 4)
            if minimums:
                weights = builder.fsub(builder.fmul(codes, scale), _broadcast(builder, minimums[own], 4))
            else:
                weights = builder.fmul(builder.fsub(codes, filled(FLOAT, 4, 2 ** (reader.bits - 1))), scale)
            _store(builder, weights, _plus(builder, target, 16 * at))


def _emit_integers(
    builder: Any, kind: Format, readers: list["_Reader"], inputs: Any, rows: Any, targets: list[Any]
) -> None:
    """A row's integer products are scaled during the next row's turn, so that no instruction waits long for them."""
    quads, per_scale = [reader.quads() for reader in readers], kind.group // 4
    bits = readers[0].bits
    factors = [reader.factors(2.0 ** (bits - 8), 1 / ZERO) for reader in readers]  # see `integers.dot`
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
                builder.store(integers.dot(builder, codes[part], x_quads[part], bits), place)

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
    scales = [reader.factors()[0] for reader in readers]
    with cgutils.for_range(builder, _INDEX(GROUP // QUADS)) as part:  # as many registers as the quads take
        columns = [_plus(builder, _INDEX(at), part.index, QUADS) for at in range(QUADS)]
        weights = [[each.weights(at, own) for at in columns] for each, own in zip(readers, scales, strict=True)]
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
        self.bits = 8 if kind.levels else kind.bits  # of the codes that `quads` gives
        self._unit = LEVEL_UNITS.get(kind.levels or "", 1.0)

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
        if self._kind.levels:
            table = [int(level / self._unit) + ZERO for level in LEVELS[self._kind.levels].tolist()]
            return [integers.translate(builder, quad, table) for quad in quads]
        return quads

    def factors(self, for_scales: float = 1, for_minimums: float = 1) -> tuple[list[Any], list[Any]]:
        """The scales of the record's groups, and their minimums, each multiplied by a power of two."""
        builder, kind, factors, scales = self._builder, self._kind, [], GROUP // self._kind.group
        for at in range(kind.factors):
            power = filled(FLOAT, self._width, for_scales * self._unit if at < scales else for_minimums)
            start = kind.bits * LINE_BYTES + at * STRIP * FACTOR_BYTES[str(kind.storage)]
            if kind.storage == "super":
                multiples = builder.sitofp(self._load(INT8, self._record, start), self._floats)
                supers = self._from_halves(self._load(INT16, self._header, at // scales * 2 * STRIP))
                factors.append(builder.fmul(multiples, builder.fmul(supers, power)))
            elif kind.storage == "float":
                factors.append(builder.fmul(self._load(FLOAT, self._header, at * 4 * STRIP), power))
            elif kind.storage == "exponent":
                powers = builder.bitcast(self._shifted(self._load(INT8, self._record, start), 23), self._floats)
                factors.append(builder.fmul(powers, power))
            else:
                factors.append(builder.fmul(self._from_halves(self._load(INT16, self._record, start)), power))
        return factors[:scales], factors[scales:]

    def weights(self, column: Any, scales: list[Any]) -> Any:
        """The weights for one of the record's inputs, in a format that takes floats."""
        builder, levels = self._builder, self._kind.levels
        start = _plus(builder, self._record, column, STRIP * self._kind.bits // 8)
        if levels == "fp8":  # extend the sign, and put a zero before the exponent
            halves = builder.sext(self._load(INT8, start, 0), ir.VectorType(INT16, self._width))
            halves = builder.shl(halves, filled(INT16, self._width, 7))
            values = self._from_halves(builder.and_(halves, filled(INT16, self._width, ~0x4000)))
            is_first = builder.icmp_signed("<", column, _INDEX(self._kind.group))
            return builder.fmul(values, builder.select(is_first, scales[0], scales[-1]))
        if levels == "float32":
            return self._load(FLOAT, start, 0)
        if levels == "float16":
            return self._from_halves(self._load(INT16, start, 0))
        return builder.bitcast(self._shifted(self._load(INT16, start, 0), 16), self._floats)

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

    def _shifted(self, integers: Any, bits: int) -> Any:
        words = self._builder.zext(integers, ir.VectorType(INT32, self._width))
        return self._builder.shl(words, filled(INT32, self._width, bits))

    def _from_halves(self, halves: Any) -> Any:
        builder, width = self._builder, self._width
        if HAS_FLOAT16:
            return builder.fpext(builder.bitcast(halves, ir.VectorType(ir.HalfType(), width)), self._floats)
        # LLVM would call a library that Numba lacks. So move the fields into place, and correct the exponent's bias.
        moved = builder.ashr(self._shifted(halves, 16), filled(INT32, width, 3))
        fields = builder.and_(moved, filled(INT32, width, ~0x70000000))
        return builder.fmul(builder.bitcast(fields, self._floats), filled(FLOAT, width, 2.0**112))


@contextmanager
def _each_record(builder: Any, kind: Format, strip: Any, groups: Any, period: Any) -> Iterator[tuple[Any, Any, Any]]:
    """A loop that gives the group's number, and the addresses of its header and its record."""
    period = period if kind.header_bytes else groups
    period_bytes = _plus(builder, _INDEX(kind.header_bytes), period, kind.record_bytes)
    with cgutils.for_range(builder, builder.udiv(groups, period)) as outer:
        header = builder.add(strip, builder.mul(outer.index, period_bytes))
        _prefetch(builder, header, kind.header_bytes)
        with cgutils.for_range(builder, period) as loop:
            record = _plus(builder, _plus(builder, header, kind.header_bytes), loop.index, kind.record_bytes)
            _prefetch(builder, record, kind.record_bytes)
            yield builder.add(builder.mul(outer.index, period), loop.index), header, record
        forbid_unrolling(builder, loop)
    forbid_unrolling(builder, outer)


def _prefetch(builder: Any, start: Any, size: int) -> None:
    """The next strip follows this one in memory, and so does the next matrix."""
    for offset in range(PREFETCH_BYTES, PREFETCH_BYTES + size, CACHE_LINE):
        wanted = builder.inttoptr(_plus(builder, start, offset), cgutils.voidptr_t)
        call(builder, "llvm.prefetch.p0", ir.VoidType(), wanted, INT32(0), INT32(3), INT32(1))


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
