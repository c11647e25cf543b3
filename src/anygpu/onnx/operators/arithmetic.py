"""Element-wise arithmetic, comparisons, logic and casts."""

import functools
from collections.abc import Callable

from anygpu import ops
from anygpu.errors import ModelError
from anygpu.ir import dtypes
from anygpu.ir.graph import Value
from anygpu.onnx import host
from anygpu.onnx.registry import choose, operator
from anygpu.onnx.stepwise import rounded_stepwise
from anygpu.ops.elementwise import in_floats

_UNARY: dict[str, Callable[[Value], Value]] = {
    "Abs": ops.absolute,
    "Acos": ops.acos,
    "Acosh": ops.acosh,
    "Asin": ops.asin,
    "Asinh": ops.asinh,
    "Atan": ops.atan,
    "Atanh": ops.atanh,
    "BitwiseNot": ops.invert,
    "Ceil": ops.ceil,
    "Cos": ops.cos,
    "Cosh": ops.cosh,
    "Exp": ops.exp,
    "Expm1": ops.expm1,
    "Floor": ops.floor,
    "IsNaN": ops.is_nan,
    "Log": ops.log,
    "Log1p": ops.log1p,
    "Neg": ops.negative,
    "Not": ops.invert,
    "Reciprocal": ops.reciprocal,
    "Round": ops.rint,
    "Sign": ops.sign,
    "Sin": ops.sin,
    "Sinh": ops.sinh,
    "Sqrt": ops.sqrt,
    "Tan": ops.tan,
    "Tanh": ops.tanh,
}
_BINARY: dict[str, Callable[[Value, Value], Value]] = {
    "Add": ops.add,
    "And": ops.bitwise_and,
    "BitwiseAnd": ops.bitwise_and,
    "BitwiseOr": ops.bitwise_or,
    "BitwiseXor": ops.bitwise_xor,
    "Div": ops.divide,
    "Equal": ops.equal,
    "Greater": ops.greater,
    "GreaterOrEqual": ops.greater_equal,
    "Less": ops.less,
    "LessOrEqual": ops.less_equal,
    "Mul": ops.multiply,
    "Or": ops.bitwise_or,
    "Sub": ops.subtract,
    "Xor": ops.bitwise_xor,
}


def _unary(function: Callable[[Value], Value]) -> Callable[[Value], Value]:
    return lambda x: function(x)


def _binary(function: Callable[[Value, Value], Value]) -> Callable[[Value, Value], Value]:
    return lambda a, b: function(a, b)


# The wrappers have the exact signatures that the registry checks a node against.
for _name, _one in _UNARY.items():
    operator(_name)(_unary(_one))
for _name, _two in _BINARY.items():
    operator(_name)(_binary(_two))


@operator("Erf")
def erf(x: Value) -> Value:
    return in_floats(ops.erf, x)


@operator("Pow")
def power(x: Value, exponent: Value) -> Value:
    number = host.constant_of(exponent)
    if number is not None and (x.dtype in dtypes.FLOATS or number in range(5)):
        return ops.reshape(x, (1,) * (exponent.rank - x.rank) + x.shape) ** number
    if x.dtype == exponent.dtype or not {x.dtype, exponent.dtype} & dtypes.FLOATS:
        return x ** ops.cast(exponent, x.dtype)
    wide = dtypes.widened(x.dtype) if x.dtype in dtypes.FLOATS else dtypes.float32
    result = ops.cast(ops.cast(x, wide) ** ops.cast(exponent, wide), x.dtype)
    if x.dtype in dtypes.FLOATS:
        return result
    # A power in floats may fall just short of the integer that it should be.
    whole = ops.equal(ops.floor(exponent), exponent)
    return ops.where(whole, x ** ops.cast(exponent, x.dtype), result)


@operator("Mod")
def mod(a: Value, b: Value, *, fmod: int = 0) -> Value:
    return ops.fmod(a, b) if fmod else ops.mod(a, b)


@operator("BitShift")
def bit_shift(x: Value, count: Value, *, direction: str) -> Value:
    bits = 8 * x.dtype.itemsize
    in_range = (count >= 0) & (count < bits)
    shift = choose("direction", direction, {"LEFT": ops.shift_left, "RIGHT": ops.shift_right})
    keeps_sign = direction == "RIGHT" and x.dtype in dtypes.SIGNED
    return ops.where(in_range, shift(x, count), shift(x, bits - 1) if keeps_sign else 0)


@operator("Max")
def maximum(first: Value, *rest: Value) -> Value:
    return functools.reduce(ops.maximum, rest, first)


@operator("Min")
def minimum(first: Value, *rest: Value) -> Value:
    return functools.reduce(ops.minimum, rest, first)


@operator("Sum")
def total(first: Value, *rest: Value) -> Value:
    return functools.reduce(ops.add, rest, first)


@operator("Mean")
def mean(first: Value, *rest: Value) -> Value:
    return ops.average(first, *rest)


@operator("Clip")
def clip_by_attributes(x: Value, *, min: float | None = None, max: float | None = None) -> Value:
    return ops.clip(x, min, max)


@operator("Clip", since=11)
def clip(x: Value, low: Value | None = None, high: Value | None = None) -> Value:
    return ops.clip(x, *(None if end is None else ops.reshape(end, ()) for end in (low, high)))


@operator("IsInf")
def is_inf(x: Value, *, detect_negative: int = 1, detect_positive: int = 1) -> Value:
    return ops.is_inf(x, positive=bool(detect_positive), negative=bool(detect_negative))


@operator("Where")
def where(condition: Value, a: Value, b: Value) -> Value:
    return ops.where(condition, a, b)


# `saturate` and `round_mode` concern only 8-bit floats, which `dtype_of` refuses.
@operator("Cast", since=6)
def cast(x: Value, *, to: int, saturate: int = 1, round_mode: str = "up") -> Value:
    dtype = host.dtype_of(to)
    return ops.cast(rounded_stepwise(x) if dtype in dtypes.INTEGERS else x, dtype)


@operator("CastLike")
def cast_like(x: Value, like: Value, *, saturate: int = 1, round_mode: str = "up") -> Value:
    return ops.cast(x, like.dtype)


@operator("BitCast")
def bit_cast(x: Value, *, to: int) -> Value:
    dtype = host.dtype_of(to)
    if dtype.itemsize != x.dtype.itemsize:
        raise ModelError(f"{x.dtype} and {dtype} differ in width")
    if dtypes.bool_ in (dtype, x.dtype):
        return ops.cast(x, dtype)
    return ops.bitcast(x, dtype)
