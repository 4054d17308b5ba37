"""A vector of 16 floats for Numba code. It is plain LLVM IR, so it compiles for any processor.

An int16 array is taken to hold bfloat16. Indexes are flat, into C-contiguous arrays, and are not checked.
"""

import operator
from collections.abc import Callable
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic, models, overload, register_model

LANES = 16

_FLOATS = ir.VectorType(ir.FloatType(), LANES)
_WORDS = ir.VectorType(ir.IntType(32), LANES)
_HALVES = ir.VectorType(ir.IntType(16), LANES)


class VectorType(types.Type):
    def __init__(self) -> None:
        super().__init__(name=f"float32x{LANES}")


vector = VectorType()


@register_model(VectorType)
class _VectorModel(models.PrimitiveModel):
    def __init__(self, manager: Any, numba_type: Any) -> None:
        super().__init__(manager, numba_type, _FLOATS)


def _all(kind: Any, value: float) -> Any:
    return ir.Constant(kind, [value] * LANES)


def _call(builder: Any, name: str, *arguments: Any, returns: Any = _FLOATS, **flags: Any) -> Any:
    kind = ir.FunctionType(returns, [argument.type for argument in arguments])
    function = cgutils.get_or_insert_function(builder.module, kind, f"llvm.{name}.v{LANES}f32")
    return builder.call(function, arguments, **flags)


def _address(context: Any, builder: Any, array_type: Any, array: Any, index: Any) -> Any:
    element = builder.gep(context.make_array(array_type)(context, builder, array).data, [index])
    return builder.bitcast(element, (_HALVES if array_type.dtype == types.int16 else _FLOATS).as_pointer())


@intrinsic
def load(typing: Any, array: Any, index: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        value = builder.load(_address(context, builder, array, *arguments), align=1)
        if array.dtype == types.int16:
            value = builder.bitcast(builder.shl(builder.zext(value, _WORDS), _all(_WORDS, 16)), _FLOATS)
        return value

    return vector(array, types.intp), emit


@intrinsic
def store(typing: Any, array: Any, index: Any, value: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        stored = arguments[2]
        if array.dtype == types.int16:  # round to nearest, ties to even
            bits = builder.bitcast(stored, _WORDS)
            odd = builder.and_(builder.lshr(bits, _all(_WORDS, 16)), _all(_WORDS, 1))
            bits = builder.add(bits, builder.add(odd, _all(_WORDS, 0x7FFF)))
            stored = builder.trunc(builder.lshr(bits, _all(_WORDS, 16)), _HALVES)
        builder.store(stored, _address(context, builder, array, *arguments[:2]), align=1)

    return types.void(array, types.intp, vector), emit


@intrinsic
def splat(typing: Any, value: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        first = builder.insert_element(_all(_FLOATS, 0.0), arguments[0], ir.IntType(32)(0))
        return builder.shuffle_vector(first, first, _all(_WORDS, 0))

    return vector(types.float32), emit


@intrinsic
def total(typing: Any, value: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        start = ir.FloatType()(-0.0)
        return _call(builder, "vector.reduce.fadd", start, arguments[0], returns=start.type, fastmath=("reassoc",))

    return types.float32(vector), emit


@intrinsic
def exp(typing: Any, value: Any) -> Any:
    """e ** x as 2 ** n * e ** r, with a Taylor series for the small r. Inputs are clamped to [-87, 87]."""

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        x = _call(builder, "minnum", _call(builder, "maxnum", arguments[0], _all(_FLOATS, -87.0)), _all(_FLOATS, 87.0))
        n = _call(builder, "rint", builder.fmul(x, _all(_FLOATS, 1.4426950408889634)))
        # ln 2 in two parts, the first short enough that its product with n is exact.
        r = _call(builder, "fmuladd", n, _all(_FLOATS, -0.693359375), x)
        r = _call(builder, "fmuladd", n, _all(_FLOATS, 2.1219444005469057e-4), r)
        series = _all(_FLOATS, 1 / 5040)
        for factorial in (720, 120, 24, 6, 2, 1, 1):
            series = _call(builder, "fmuladd", series, r, _all(_FLOATS, 1 / factorial))
        exponent = builder.shl(builder.add(builder.fptosi(n, _WORDS), _all(_WORDS, 127)), _all(_WORDS, 23))
        return builder.fmul(series, builder.bitcast(exponent, _FLOATS))

    return vector(vector), emit


def _define(python_operator: Callable[..., Any], instruction: str) -> None:
    @intrinsic
    def apply(typing: Any, left: Any, right: Any) -> Any:
        def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
            return getattr(builder, instruction)(*arguments, flags=("contract",))

        return vector(vector, vector), emit

    @overload(python_operator)
    def choose(left, right):  # type: ignore[no-untyped-def]  # noqa: ANN001, ANN202 (Numba compares the signatures)
        return (lambda left, right: apply(left, right)) if left == right == vector else None


_define(operator.add, "fadd")
_define(operator.iadd, "fadd")
_define(operator.sub, "fsub")
_define(operator.mul, "fmul")
_define(operator.truediv, "fdiv")
