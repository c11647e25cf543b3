"""Arithmetic, comparisons and elementary functions."""

import functools
import math
from collections.abc import Callable

import torch

from anygpu import ops
from anygpu.ir import dtypes
from anygpu.ir.dtypes import DType
from anygpu.ir.graph import Value
from anygpu.torch.dtypes import THEIRS
from anygpu.torch.lowerings.operands import (
    Operand,
    as_value,
    demand,
    floating,
    graph_of,
    is_nan,
    promote,
)
from anygpu.torch.lowerings.promotion import exact, numeric, pointwise, same_names
from anygpu.torch.lowerings.registry import aten, lowering, prims

for _name in "sqrt exp expm1 log log1p sin cos tan asin acos atan atan2 erf".split():  # noqa: SIM905
    pointwise(*same_names(_name), types=floating)(getattr(ops, _name))
for _name in ("sinh", "cosh", "tanh", "asinh", "acosh", "atanh"):
    pointwise(*same_names(_name), types=floating)(getattr(ops, _name))
for _name in ("bitwise_and", "bitwise_or", "bitwise_xor", "maximum", "minimum"):
    pointwise(*same_names(_name), types=exact)(getattr(ops, _name))

pointwise(*same_names("mul"))(ops.multiply)
pointwise(*same_names("neg"))(ops.negative)
pointwise(*same_names("abs"))(ops.absolute)
pointwise(*same_names("fmod"))(ops.fmod)
pointwise(*same_names("remainder"))(ops.mod)
pointwise(*same_names("bitwise_not"), types=exact)(ops.invert)
pointwise(aten.bitwise_left_shift, aten.__lshift__, prims.shift_left)(ops.shift_left)
pointwise(aten.bitwise_right_shift, aten.__rshift__, prims.shift_right_arithmetic)(ops.shift_right)
pointwise(aten.clamp)(ops.clip)
pointwise(aten.clamp_min, types=exact)(ops.maximum)
pointwise(aten.clamp_max, types=exact)(ops.minimum)


def _comparable(dtype: DType) -> DType:
    return dtypes.uint8 if dtype == dtypes.bool_ else dtype


_COMPARISONS: dict[str, Callable[..., Value]] = {
    "eq": ops.equal,
    "ne": ops.not_equal,
    "lt": ops.less,
    "le": ops.less_equal,
    "gt": ops.greater,
    "ge": ops.greater_equal,
}
for _name, _function in _COMPARISONS.items():
    pointwise(*same_names(_name), types=_comparable)(_function)

for _op, _function in {
    aten.logical_and: ops.bitwise_and,
    aten.logical_or: ops.bitwise_or,
    aten.logical_xor: ops.bitwise_xor,
    aten.logical_not: ops.invert,
}.items():
    pointwise(_op, types=lambda _: dtypes.bool_)(_function)


def _times(x: Value, factor: Value | None) -> Value:
    return x if factor is None else x * factor


def _split_alpha(function: Callable[..., Value]) -> Callable[..., Value]:
    """`alpha` is positional beside a number, but takes no part in type promotion."""

    def lower(a: Operand, b: Operand, alpha: Operand | None = None) -> Value:
        graph, dtype = graph_of(a, b), numeric(promote(a, b))
        return function(*(None if x is None else as_value(graph, x, dtype) for x in (a, b, alpha)))

    return lower


for _ops, _rule in (
    ((aten.add, prims.add), lambda a, b, alpha: a + _times(b, alpha)),
    ((aten.sub, prims.sub), lambda a, b, alpha: a - _times(b, alpha)),
    ((aten.rsub,), lambda a, b, alpha: b - _times(a, alpha)),
):
    lowering(*_ops, varying=True)(_split_alpha(_rule))


@pointwise(aten.addcmul)
def addcmul(x: Value, a: Value, b: Value, *, value: Value | None = None) -> Value:
    return x + _times(a, value) * b


@pointwise(aten.addcdiv, types=floating)
def addcdiv(x: Value, a: Value, b: Value, *, value: Value | None = None) -> Value:
    return x + _times(a, value) / b


@pointwise(aten.lerp, types=floating)
def lerp(start: Value, end: Value, weight: Value) -> Value:
    """Measured from the nearer end, so that both ends are exact."""
    near = ops.absolute(weight) < 0.5
    return ops.where(near, start + weight * (end - start), end - (end - start) * (1 - weight))


def _on_floats(function: Callable[[Value], Value]) -> Callable[[Value], Value]:
    return lambda x: function(x) if x.dtype in dtypes.FLOATS else x


pointwise(*same_names("floor"))(_on_floats(ops.floor))
pointwise(*same_names("ceil"))(_on_floats(ops.ceil))
pointwise(*same_names("trunc"))(_on_floats(ops.trunc))
pointwise(aten.round.default, prims.round)(_on_floats(ops.rint))


@pointwise(aten.floor_divide)
def floor_divide(a: Value, b: Value) -> Value:
    quotient = ops.floor_divide(a, b)
    return ops.where(ops.equal(b, 0), a / b, quotient) if a.dtype in dtypes.FLOATS else quotient


@lowering(aten.div, varying=True)
def div(a: Operand, b: Operand, *, rounding_mode: str | None = None) -> Value:
    dtype = (numeric if rounding_mode else floating)(promote(a, b))
    x, y = (as_value(graph_of(a, b), each, dtype) for each in (a, b))
    if rounding_mode == "floor":
        return floor_divide(x, y)
    if dtype not in dtypes.FLOATS:
        return x / y
    return ops.trunc(ops.elementwise.divide_exact(x, y)) if rounding_mode else x / y


pointwise(prims.div)(ops.divide)


power = pointwise(aten.pow.Tensor_Tensor, aten.pow.Scalar, prims.pow)(ops.power)


@lowering(aten.pow.Tensor_Scalar)
def pow_by_number(x: Value, exponent: float) -> Value:
    x = ops.cast(x, numeric(promote(x, exponent)))
    demand(x.dtype in dtypes.FLOATS or exponent >= 0, "integers have no negative powers")
    if x.dtype in dtypes.FLOATS and exponent in (-0.5, -1, -2):
        return 1 / x**-exponent
    return power(x, as_value(x.graph, exponent, x.dtype))


@pointwise(*same_names("reciprocal"), types=floating)
def reciprocal(x: Value) -> Value:
    return 1 / x


@pointwise(*same_names("rsqrt"), types=floating)
def rsqrt(x: Value) -> Value:
    return 1 / ops.sqrt(x)


@pointwise(*same_names("exp2"), types=floating)
def exp2(x: Value) -> Value:
    whole = ops.clip(ops.rint(x), -100, 100)  # whose power is exact
    return ops.power(2, whole) * ops.exp((x - whole) * math.log(2))


for _name, _base in (("log2", 2), ("log10", 10)):
    _scaled = functools.partial(lambda factor, x: ops.log(x) * factor, 1 / math.log(_base))
    pointwise(*same_names(_name), types=floating)(_scaled)


@pointwise(*same_names("erfc"), types=floating)
def erfc(x: Value) -> Value:
    return 2 * ops.elementwise.normal_cdf(x * -math.sqrt(2))


@pointwise(*same_names("sign", "sgn"))
def sign(x: Value) -> Value:
    """It is 0 for NaN."""
    return ops.cast(x > 0, x.dtype) - ops.cast(x < 0, x.dtype)


@pointwise(*same_names("signbit"))
def signbit(x: Value) -> Value:
    is_float = x.dtype in dtypes.FLOATS
    return (ops.bitcast(x, f"i{x.dtype.itemsize}") if is_float else x) < 0


@pointwise(aten.copysign, types=floating)
def copysign(x: Value, y: Value) -> Value:
    return ops.where(signbit(y), -ops.absolute(x), ops.absolute(x))


@pointwise(aten.isnan, types=floating)
def isnan(x: Value) -> Value:
    return ops.is_nan(x)


@pointwise(prims.isfinite, types=floating)
def isfinite(x: Value) -> Value:
    return ops.absolute(x) < math.inf


@pointwise(aten.isinf, types=floating)
def isinf(x: Value) -> Value:
    return ops.equal(ops.absolute(x), math.inf)


@lowering(aten.where.self, prims.where, varying=True)
def where(condition: Operand, a: Operand, b: Operand) -> Value:
    graph, dtype = graph_of(condition, a, b), promote(a, b)
    test = as_value(graph, condition, dtypes.bool_)
    return ops.where(test, as_value(graph, a, dtype), as_value(graph, b, dtype))


@lowering(aten.masked_fill, varying=True)
def masked_fill(x: Value, mask: Value, value: Operand) -> Value:
    return ops.where(as_value(x.graph, mask, dtypes.bool_), as_value(x.graph, value, x.dtype), x)


@pointwise(aten.isposinf, types=floating)
def isposinf(x: Value) -> Value:
    return ops.equal(x, math.inf)


@pointwise(aten.isneginf, types=floating)
def isneginf(x: Value) -> Value:
    return ops.equal(x, -math.inf)


@lowering(aten.nan_to_num)
def nan_to_num(
    x: Value, nan: float | None = None, high: float | None = None, low: float | None = None
) -> Value:
    if x.dtype not in dtypes.FLOATS:
        return x
    largest = torch.finfo(THEIRS[x.dtype]).max
    y = ops.where(isposinf(x), largest if high is None else high, x)
    y = ops.where(isneginf(x), -largest if low is None else low, y)
    return ops.where(ops.is_nan(x), nan or 0, y)


@pointwise(*same_names("fmax"), types=exact)
def fmax(a: Value, b: Value) -> Value:
    return ops.where(is_nan(a), b, ops.where(is_nan(b), a, ops.maximum(a, b)))


@pointwise(*same_names("fmin"), types=exact)
def fmin(a: Value, b: Value) -> Value:
    return ops.where(is_nan(a), b, ops.where(is_nan(b), a, ops.minimum(a, b)))


@pointwise(aten.frac)
def frac(x: Value) -> Value:
    return x - ops.trunc(x)


@pointwise(aten.angle, types=floating)
def angle(x: Value) -> Value:
    return ops.where(ops.is_nan(x), x, ops.cast(x < 0, x.dtype) * math.pi)


@pointwise(*same_names("hypot"), types=floating)
def hypot(a: Value, b: Value) -> Value:
    """Scaled by the larger, whose square might overflow."""
    a, b = ops.absolute(a), ops.absolute(b)
    large, small = ops.maximum(a, b), ops.minimum(a, b)
    # GPUs divide through a reciprocal, which is 0 for the largest floats.
    ratio = ops.where(ops.equal(small, 0), 0, ops.elementwise.divide_exact(small, large))
    return ops.where(isposinf(a) | isposinf(b), math.inf, large * ops.sqrt(1 + ratio * ratio))


def _log_of_sum(a: Value, b: Value, log_base: float) -> Value:
    gap = ops.where(ops.equal(a, b), 0, ops.absolute(a - b))  # equal infinities have none
    return ops.maximum(a, b) + ops.log1p(ops.exp(gap * -log_base)) * (1 / log_base)


@pointwise(aten.logaddexp, types=floating)
def logaddexp(a: Value, b: Value) -> Value:
    return _log_of_sum(a, b, 1)


@pointwise(aten.logaddexp2, types=floating)
def logaddexp2(a: Value, b: Value) -> Value:
    return _log_of_sum(a, b, math.log(2))


@lowering(aten.round.decimals)
def round_to_decimals(x: Value, *, decimals: int) -> Value:
    demand(x.dtype in dtypes.FLOATS, "it takes floats")
    x, factor = ops.cast(x, floating(x.dtype)), 10.0 ** abs(decimals)
    if decimals < 0:
        return ops.rint(ops.elementwise.divide_exact(x, factor)) * factor
    return ops.elementwise.divide_exact(ops.rint(x * factor), factor)


@pointwise(prims.cbrt, types=floating)
def cbrt(x: Value) -> Value:
    return copysign(ops.absolute(x) ** (1 / 3), x)
