"""A vector of 16 floats for Numba code, in LLVM IR. Only the conversion with AVX-512 BF16 is specific to x86."""

import math
import operator
from collections.abc import Callable
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic, models, overload, register_model

from inference.kernels.cpu.target import HAS_BFLOAT16

LANES = 16
LOG2_E = math.log2(math.e)
EXP_RANGE = 90.0  # keeps exp2 far from subnormal float32 numbers, which some processors compute slowly

FLOATS = ir.VectorType(ir.FloatType(), LANES)
WORDS = ir.VectorType(ir.IntType(32), LANES)
_HALVES = ir.VectorType(ir.IntType(16), LANES)


class BFloat(ir.Type):
    def _to_string(self) -> str:
        return "bfloat"


class VectorType(types.Type):
    def __init__(self) -> None:
        super().__init__(name=f"float32x{LANES}")


vector = VectorType()


@register_model(VectorType)
class _VectorModel(models.PrimitiveModel):
    def __init__(self, manager: Any, numba_type: Any) -> None:
        super().__init__(manager, numba_type, FLOATS)


def constant(kind: Any, value: float) -> Any:
    return ir.Constant(kind, [value] * LANES)


def call(builder: Any, name: str, returns: Any, *arguments: Any, **flags: Any) -> Any:
    kind = ir.FunctionType(returns, [argument.type for argument in arguments])
    return builder.call(cgutils.get_or_insert_function(builder.module, kind, name), arguments, **flags)


def broadcast(builder: Any, value: Any) -> Any:
    first = builder.insert_element(ir.VectorType(value.type, LANES)(None), value, ir.IntType(32)(0))
    return builder.shuffle_vector(first, first, WORDS(None))


def multiply_add(builder: Any, left: Any, right: Any, addend: Any) -> Any:
    return call(builder, "llvm.fmuladd.v16f32", FLOATS, left, right, addend)


def _address(context: Any, builder: Any, array_type: Any, array: Any, index: Any) -> Any:
    is_pointer = isinstance(array_type, types.CPointer)
    element = builder.gep(
        array if is_pointer else context.make_array(array_type)(context, builder, array).data, [index]
    )
    return builder.bitcast(element, (_HALVES if array_type.dtype == types.int16 else FLOATS).as_pointer())


@intrinsic
def floats_at(typing: Any, address: Any) -> Any:
    """A pointer that can be indexed, and passed to `load` and `store`, like an array."""

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return builder.inttoptr(arguments[0], FLOATS.element.as_pointer())

    return types.CPointer(types.float32)(types.intp), emit


@intrinsic
def integers_at(typing: Any, address: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return builder.inttoptr(arguments[0], ir.IntType(64).as_pointer())

    return types.CPointer(types.int64)(types.intp), emit


@intrinsic
def call_address(typing: Any, address: Any, values: Any) -> Any:
    """Calls a function from `target.compile_callable` with a tuple of arguments."""

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        values = cgutils.unpack_tuple(builder, arguments[1])
        kind = ir.FunctionType(ir.VoidType(), [value.type for value in values])
        builder.call(builder.inttoptr(arguments[0], kind.as_pointer()), values)

    return types.void(types.intp, values), emit


@intrinsic
def load(typing: Any, array: Any, index: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        value = builder.load(_address(context, builder, array, *arguments), align=1)
        if array.dtype == types.int16:
            value = builder.bitcast(builder.shl(builder.zext(value, WORDS), constant(WORDS, 16)), FLOATS)
        return value

    return vector(array, types.intp), emit


@intrinsic
def store(typing: Any, array: Any, index: Any, value: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        stored = arguments[2]
        if array.dtype == types.int16 and HAS_BFLOAT16:
            as_bfloat16 = call(builder, "llvm.x86.avx512bf16.cvtneps2bf16.512", ir.VectorType(BFloat(), LANES), stored)
            stored = builder.bitcast(as_bfloat16, _HALVES)
        elif array.dtype == types.int16:  # round to nearest, ties to even
            bits = builder.bitcast(stored, WORDS)
            odd = builder.and_(builder.lshr(bits, constant(WORDS, 16)), constant(WORDS, 1))
            bits = builder.add(bits, builder.add(odd, constant(WORDS, 0x7FFF)))
            stored = builder.trunc(builder.lshr(bits, constant(WORDS, 16)), _HALVES)
        builder.store(stored, _address(context, builder, array, *arguments[:2]), align=1)

    return types.void(array, types.intp, vector), emit


@intrinsic
def widen(typing: Any, value: Any) -> Any:
    """Converts one element of a float32 or bfloat16 array to float32."""

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        if value != types.int16:
            return arguments[0]
        return builder.bitcast(
            builder.shl(builder.zext(arguments[0], WORDS.element), WORDS.element(16)), FLOATS.element
        )

    return types.float32(value), emit


@intrinsic
def splat(typing: Any, value: Any) -> Any:
    return vector(types.float32), lambda context, builder, signature, arguments: broadcast(builder, arguments[0])


@intrinsic
def keep_first(typing: Any, value: Any, count: Any, other: Any) -> Any:
    """Sets the lanes from `count` on to `other`."""

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        kept = builder.icmp_signed("<", WORDS(list(range(LANES))), broadcast(builder, arguments[1]))
        return builder.select(kept, arguments[0], broadcast(builder, arguments[2]))

    return vector(vector, types.int32, types.float32), emit


@intrinsic
def lane(typing: Any, value: Any, index: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return builder.extract_element(*arguments)

    return types.float32(vector, types.intp), emit


@intrinsic
def if_equal(typing: Any, left: Any, right: Any, then: Any, otherwise: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return builder.select(builder.fcmp_ordered("==", *arguments[:2]), *arguments[2:])

    return vector(vector, vector, vector, vector), emit


@intrinsic
def reduce_sum(typing: Any, value: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        start = ir.FloatType()(-0.0)
        return call(builder, "llvm.vector.reduce.fadd.v16f32", start.type, start, *arguments, fastmath=("reassoc",))

    return types.float32(vector), emit


@intrinsic
def reduce_max(typing: Any, value: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return call(builder, "llvm.vector.reduce.fmax.v16f32", FLOATS.element, *arguments, fastmath=("nnan",))

    return types.float32(vector), emit


@intrinsic
def maximum(typing: Any, left: Any, right: Any) -> Any:
    """Gives `right` if either is NaN."""

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return builder.select(builder.fcmp_ordered(">", *arguments), *arguments)

    return vector(vector, vector), emit


@intrinsic
def exp2(typing: Any, value: Any) -> Any:
    """2 ** x, as 2 ** round(x) times a Taylor series. x must be at most EXP_RANGE. Below -EXP_RANGE it gives 0."""

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        x, rounder = arguments[0], constant(FLOATS, 1.5 * 2**23)
        rounded = builder.fadd(x, rounder)  # the addition leaves round(x) in the low bits
        r = builder.fsub(x, builder.fsub(rounded, rounder))
        series, *terms = (constant(FLOATS, math.log(2) ** k / math.factorial(k)) for k in range(6, -1, -1))
        for term in terms:
            series = multiply_add(builder, series, r, term)
        exponent = builder.shl(builder.bitcast(rounded, WORDS), constant(WORDS, 23))
        power = builder.bitcast(builder.add(builder.bitcast(series, WORDS), exponent), FLOATS)
        return builder.select(builder.fcmp_ordered("<", x, constant(FLOATS, -EXP_RANGE)), FLOATS(None), power)

    return vector(vector), emit


def _define(python_operator: Callable[..., Any], instruction: str) -> None:
    @intrinsic
    def apply(typing: Any, left: Any, right: Any) -> Any:
        def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
            return getattr(builder, instruction)(*arguments)

        return vector(vector, vector), emit

    @overload(python_operator)
    def choose(left, right):  # type: ignore[no-untyped-def]  # noqa: ANN001, ANN202 (Numba compares the signatures)
        return (lambda left, right: apply(left, right)) if left == right == vector else None


_define(operator.add, "fadd")
_define(operator.iadd, "fadd")
_define(operator.sub, "fsub")
_define(operator.mul, "fmul")
_define(operator.truediv, "fdiv")
