"""Functions of a vector of floats. Each gives NaN for NaN, so that damaged weights show in the logits."""

from typing import Any

from inference.kernels.cpu.simd import EXP_RANGE, LOG2_E, exp2, maximum, splat
from inference.kernels.cpu.target import inlined


@inlined
def exp_minus(x: Any) -> Any:
    """e ** -x, which stops growing at 2 ** EXP_RANGE."""
    return exp2(splat(0) - maximum(x * splat(LOG2_E), splat(-EXP_RANGE))) + (x - x)


@inlined
def times_sigmoid(factor: Any, x: Any) -> Any:
    return factor / (splat(1) + exp_minus(x))


@inlined
def tanh(x: Any) -> Any:
    return times_sigmoid(splat(2), x + x) - splat(1)


@inlined
def gelu_tanh(x: Any) -> Any:
    return times_sigmoid(x, x * (splat(1.5957691216057308) + splat(0.07135481627260025) * x * x))


@inlined
def gelu(x: Any) -> Any:
    """It takes the normal distribution's tail from Abramowitz and Stegun's formula 26.2.17, which is within 1e-7."""
    size = maximum(x, splat(0) - x)
    t = splat(1) / (splat(1) + splat(0.2316419) * size)
    series = splat(1.781477937) + t * (splat(-1.821255978) + t * splat(1.330274429))
    series = t * (splat(0.319381530) + t * (splat(-0.356563782) + t * series))
    return maximum(splat(0), x) - size * series * exp2(x * x * splat(-LOG2_E / 2)) * splat(0.3989422804)
