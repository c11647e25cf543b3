"""The trigonometric and hyperbolic functions that are not primitives.

Each is spelled so that it does not cancel near zero or near the ends of its domain.
"""

import math

from anygpu.ir.graph import Value
from anygpu.ops.elementwise import (
    absolute,
    atan2,
    cos,
    exp,
    expm1,
    log,
    log1p,
    sign,
    sin,
    sqrt,
    where,
)

_LARGE = 2.0**28  # from here on, x² + 1 is x² even in float64
_STEEP = 64  # from here on, exp(-x) is nothing beside exp(x)


def tan(x: Value) -> Value:
    return sin(x) / cos(x)


def asin(x: Value) -> Value:
    return atan2(x, sqrt((1 - x) * (1 + x)))


def acos(x: Value) -> Value:
    return atan2(sqrt((1 - x) * (1 + x)), x)


def atan(x: Value) -> Value:
    return atan2(x, 1)


def _half_exp(x: Value) -> Value:
    """exp(|x|) / 2, which is finite a little further than exp(|x|) is."""
    return exp(absolute(x) - 1) * (math.e / 2)


def sinh(x: Value) -> Value:
    return where(absolute(x) > _STEEP, sign(x) * _half_exp(x), 0.5 * (expm1(x) - expm1(-x)))


def cosh(x: Value) -> Value:
    return where(absolute(x) > _STEEP, _half_exp(x), 0.5 * (exp(x) + exp(-x)))


def asinh(x: Value) -> Value:
    size = absolute(x)
    moderate = log1p(size + x * x / (1 + sqrt(1 + x * x)))
    result = where(size > _LARGE, log(size) + math.log(2), moderate)
    return where(x < 0, -result, result)


def acosh(x: Value) -> Value:
    return where(x > _LARGE, log(x) + math.log(2), log1p(x - 1 + sqrt(x - 1) * sqrt(x + 1)))


def atanh(x: Value) -> Value:
    return 0.5 * (log1p(x) - log1p(-x))
