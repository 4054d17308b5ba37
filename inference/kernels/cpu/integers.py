"""Products of unsigned 8-bit weights and signed 8-bit activations, and the rounding that makes such activations.

This is the only part of the quantized kernels that differs by processor. `dot` has three forms:

- With VNNI, one instruction adds four products to each 32-bit lane.
- Other x86 processors add pairs of products into 16 bits, and saturate. So that they never do, `round_group` chooses
  its scale to bound the sum of each pair of activations, and not only each activation.
- The portable form computes exactly what VNNI does.
"""

from functools import reduce
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from inference.kernels.cpu.simd import call
from inference.kernels.cpu.target import HAS_AVX2, HAS_AVX512_BYTES, HAS_VNNI
from inference.kernels.quantized import GROUP

WIDTH = 16 if HAS_AVX512_BYTES else 8  # 32-bit lanes in a vector
BOUNDS_PAIRS = HAS_AVX2 and not HAS_VNNI
ZERO = 128
# The record of one token's GROUP activations has their codes, and then these floats: the scale, and the sums of the
# rounded values in the whole group and in each of its halves. The sums are multiplied by -ZERO, which makes them the
# correction for weights whose codes are too large by ZERO.
SCALE, SUM, HALF_SUMS = GROUP, GROUP + 4, GROUP + 8
RECORD_BYTES = GROUP + 16

INT8, INT16, INT32, FLOAT = ir.IntType(8), ir.IntType(16), ir.IntType(32), ir.FloatType()
_MULTIPLY_BYTES = "llvm.x86.avx512.pmaddubs.w.512" if WIDTH == 16 else "llvm.x86.avx2.pmadd.ub.sw"
_SHUFFLE_BYTES = "llvm.x86.avx512.pshuf.b.512" if WIDTH == 16 else "llvm.x86.avx2.pshuf.b"
_MULTIPLY_WORDS = "llvm.x86.avx512.pmaddw.d.512" if WIDTH == 16 else "llvm.x86.avx2.pmadd.wd"


def filled(element: Any, lanes: int, value: float) -> Any:
    return ir.Constant(ir.VectorType(element, lanes), [value] * lanes)


def dot(builder: Any, weights: list[Any], inputs: list[Any], bits: int) -> Any:
    """Each argument is a list of vectors with four bytes in a lane. Returns each lane's sum of all their products.

    The weights count as if they were shifted up to fill 8 bits, so that the code for zero is always ZERO.
    """
    words, spare = ir.VectorType(INT32, WIDTH), 8 - bits
    if not BOUNDS_PAIRS:
        totals = [words(None)] * 2  # two chains, because each instruction has to wait several cycles for the last
        for at, (weight, value) in enumerate(zip(weights, inputs, strict=True)):
            shifted = builder.shl(weight, filled(INT32, WIDTH, spare))
            totals[at % 2] = (_vnni if HAS_VNNI else _portable)(builder, totals[at % 2], shifted, value)
        return builder.add(*totals)
    as_bytes, factor = ir.VectorType(INT8, 4 * WIDTH), filled(INT16, 2 * WIDTH, 2**spare)
    pairs = ([builder.bitcast(each, as_bytes) for each in pair] for pair in zip(weights, inputs, strict=True))
    products = [call(builder, _MULTIPLY_BYTES, factor.type, *pair) for pair in pairs]
    fit = 2**spare  # each is less than 2 ** bits * 128 in magnitude, so this many add up within 16 bits
    sums = (reduce(builder.add, products[at : at + fit]) for at in range(0, len(products), fit))
    return reduce(builder.add, [call(builder, _MULTIPLY_WORDS, words, each, factor) for each in sums])


def translate(builder: Any, codes: Any, table: list[int]) -> Any:
    """Replaces each byte of a vector of 32-bit lanes, which must be less than 16, by that entry of the table."""
    lanes = 4 * codes.type.count
    as_bytes = builder.bitcast(codes, ir.VectorType(INT8, lanes))
    if HAS_AVX2 and lanes == 4 * WIDTH:
        found = call(builder, _SHUFFLE_BYTES, as_bytes.type, as_bytes.type(table * (lanes // 16)), as_bytes)
        return builder.bitcast(found, codes.type)
    choices = [filled(INT8, lanes, entry) for entry in table]
    for bit in 1, 2, 4, 8:
        is_set = builder.icmp_unsigned("!=", builder.and_(as_bytes, filled(INT8, lanes, bit)), as_bytes.type(None))
        choices = [builder.select(is_set, odd, even) for even, odd in zip(choices[::2], choices[1::2], strict=True)]
    return builder.bitcast(choices[0], codes.type)


def _vnni(builder: Any, total: Any, weights: Any, inputs: Any) -> Any:
    return call(builder, f"llvm.x86.avx512.vpdpbusd.{32 * WIDTH}", total.type, total, weights, inputs)


def _portable(builder: Any, total: Any, weights: Any, inputs: Any) -> Any:
    """It multiplies in 16 bits, where one product fits: the even bytes first, and then the odd ones."""
    weights, inputs = (builder.bitcast(each, ir.VectorType(INT16, 2 * WIDTH)) for each in (weights, inputs))
    byte, half = filled(INT16, 2 * WIDTH, 8), filled(INT32, WIDTH, 16)
    for weight, value in (builder.shl(weights, byte), builder.shl(inputs, byte)), (weights, inputs):
        products = builder.bitcast(builder.mul(builder.lshr(weight, byte), builder.ashr(value, byte)), total.type)
        total = builder.add(total, builder.ashr(products, half))
        total = builder.add(total, builder.ashr(builder.shl(products, half), half))
    return total


@intrinsic
def round_group(typing: Any, low: Any, high: Any, records: Any, offset: Any) -> Any:
    """Rounds two vectors, or GROUP floats, to a record. If one of them is not finite, neither is the record's scale."""

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        target = context.make_array(signature.args[2])(context, builder, arguments[2]).data
        floats, words = ir.VectorType(FLOAT, GROUP), ir.VectorType(INT32, GROUP)
        x = builder.shuffle_vector(*arguments[:2], words(list(range(GROUP))))

        def select(vector: Any, lanes: list[int]) -> Any:
            return builder.shuffle_vector(vector, vector, ir.Constant(ir.VectorType(INT32, len(lanes)), lanes))

        def magnitude(vector: Any) -> Any:  # as an integer, which orders NaN above every number
            return builder.and_(builder.bitcast(vector, words), filled(INT32, GROUP, 2**31 - 1))

        def put(value: Any, at: int) -> None:
            place = cgutils.pointer_add(builder, target, builder.add(arguments[3], arguments[3].type(at)))
            builder.store(value, builder.bitcast(place, value.type.as_pointer()), align=4)

        sizes = magnitude(x)
        if BOUNDS_PAIRS:  # after rounding, a pair's sum is then at most 128 in magnitude
            of_pairs = magnitude(builder.fadd(x, select(x, [lane ^ 1 for lane in range(GROUP)])))
            sizes = builder.select(builder.icmp_signed(">", of_pairs, sizes), of_pairs, sizes)
        largest = builder.bitcast(call(builder, f"llvm.vector.reduce.smax.v{GROUP}i32", INT32, sizes), FLOAT)
        scale = builder.fmul(largest, FLOAT(1 / 127))
        inverse = builder.select(
            builder.fcmp_ordered(">", scale, FLOAT(1e-30)), builder.fdiv(FLOAT(1), scale), FLOAT(0)
        )
        scaled = builder.fmul(x, select(builder.insert_element(floats(None), inverse, INT32(0)), [0] * GROUP))
        rounder = filled(FLOAT, GROUP, 1.5 * 2**23)  # adding it leaves the nearest integer in the low bits
        codes = builder.trunc(builder.bitcast(builder.fadd(scaled, rounder), words), ir.VectorType(INT8, GROUP))
        put(codes, 0)
        # Unsigned bytes are summed in one instruction, so each code is first raised by 128.
        raised = builder.zext(builder.xor(codes, filled(INT8, GROUP, -128)), words)
        halves = (select(raised, list(range(start, start + GROUP // 2))) for start in (0, GROUP // 2))
        sums = (call(builder, f"llvm.vector.reduce.add.v{GROUP // 2}i32", INT32, half) for half in halves)
        low, high = (builder.mul(builder.sub(each, INT32(128 * GROUP // 2)), INT32(-ZERO)) for each in sums)
        factors = ir.VectorType(INT32, 4)([1, 0, 0, 0])
        for at, total in enumerate((builder.add(low, high), low, high), 1):
            factors = builder.insert_element(factors, total, INT32(at))
        scales = select(builder.insert_element(floats(None), scale, INT32(0)), [0] * 4)
        put(builder.fmul(builder.sitofp(factors, scales.type), scales), SCALE)

    return types.void(low, high, records, types.intp), emit
