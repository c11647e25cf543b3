"""Element-wise functions that are composed from the primitives."""

import functools
import math

from anygpu.ir import dtypes
from anygpu.ir.graph import Operand, Value
from anygpu.ops import creation
from anygpu.ops._checks import common_type
from anygpu.ops.elementwise import (
    absolute,
    add,
    bitcast,
    cast,
    ceil,
    equal,
    floor,
    shift_right,
    sign,
    subtract,
    where,
)


def identity(x: Value) -> Value:
    return x


def affine(x: Value, scale: Operand = 1, bias: Operand = 0) -> Value:
    """`x * scale + bias`."""
    return x * scale + bias


def reciprocal(x: Value) -> Value:
    return 1 / x


def average(first: Value, *rest: Operand) -> Value:
    """The mean of the operands, element by element."""
    return functools.reduce(add, rest, first) / (1 + len(rest))


def squared_difference(a: Operand, b: Operand) -> Value:
    return subtract(a, b) ** 2


def trunc(x: Value) -> Value:
    """Round towards zero."""
    return where(x < 0, ceil(x), floor(x))


def round_half_away(x: Value) -> Value:
    """Round to the nearest integer. Halves go away from zero."""
    # Adding a half first would round, and carry the largest float below a half up to 1.
    whole = trunc(x)
    return where(absolute(x - whole) >= 0.5, whole + sign(x), whole)


def is_inf(x: Value, *, positive: bool = True, negative: bool = True) -> Value:
    """`positive` and `negative` say which infinities count."""
    common_type("is_inf", [x], dtypes.FLOATS)
    if positive and negative:
        return equal(absolute(x), math.inf)
    if positive or negative:
        return equal(x, math.inf if positive else -math.inf)
    return creation.full(x.graph, x.shape, False, dtypes.bool_)


def logical_and(a: Value, b: Value) -> Value:
    """For any types: all but zero is true."""
    return cast(a, dtypes.bool_) & cast(b, dtypes.bool_)


def logical_or(a: Value, b: Value) -> Value:
    """For any types: all but zero is true."""
    return cast(a, dtypes.bool_) | cast(b, dtypes.bool_)


def logical_xor(a: Value, b: Value) -> Value:
    """For any types: all but zero is true."""
    return cast(a, dtypes.bool_) ^ cast(b, dtypes.bool_)


def logical_not(x: Value) -> Value:
    """For any type: all but zero is true."""
    return ~cast(x, dtypes.bool_)


def bit_count(x: Value) -> Value:
    """How many bits of each number are set, as uint8. Negative integers are two's complement."""
    width = common_type("bit_count", [x], dtypes.NUMBERS).itemsize
    x = bitcast(x, f"uint{8 * width}")
    if width == 8:
        return bit_count(cast(x, dtypes.uint32)) + bit_count(
            cast(shift_right(x, 32), dtypes.uint32)
        )
    x = cast(x, dtypes.uint32)
    pairs = x - (shift_right(x, 1) & 0x55555555)
    nibbles = (pairs & 0x33333333) + (shift_right(pairs, 2) & 0x33333333)
    octets = (nibbles + shift_right(nibbles, 4)) & 0x0F0F0F0F
    return cast(shift_right(octets * 0x01010101, 24), dtypes.uint8)
