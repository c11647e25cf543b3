"""Functions that take the bits of floats apart."""

import math

import numpy as np

from anygpu import ops
from anygpu.ir import dtypes
from anygpu.ir.graph import Value
from anygpu.torch.lowerings.operands import demand
from anygpu.torch.lowerings.pointwise import isfinite
from anygpu.torch.lowerings.promotion import exact, pointwise, same_names
from anygpu.torch.lowerings.registry import aten, lowering, prims


def _bits(x: Value) -> Value:
    demand(x.dtype in dtypes.FLOATS, "it takes floats")
    return ops.bitcast(x, f"i{x.dtype.itemsize}")


@pointwise(*same_names("nextafter"), types=exact)
def nextafter(x: Value, target: Value) -> Value:
    """On integers, since a GPU may take subnormal numbers for 0."""
    bits, goal = _bits(x), _bits(target)
    magnitude = int(dtypes.highest(bits.dtype))
    size, goal_size = bits & magnitude, goal & magnitude
    outwards = ((bits ^ goal) >= 0) & (goal_size > size)
    stepped = ops.where(outwards, bits + 1, bits - 1)
    stepped = ops.where(ops.equal(size, 0), (goal & ~magnitude) | 1, stepped)
    stepped = ops.where(ops.equal(bits, goal) | ops.equal(size | goal_size, 0), goal, stepped)
    return ops.where(ops.is_nan(x) | ops.is_nan(target), math.nan, ops.bitcast(stepped, x.dtype))


@lowering(aten.frexp.Tensor, prims.frexp)
def frexp(x: Value) -> tuple[Value, Value]:
    x = ops.cast(x, dtypes.widened(x.dtype))
    bits, info = _bits(x), np.finfo(x.dtype)
    size, fraction = bits & int(dtypes.highest(bits.dtype)), 2**info.nmant - 1
    # The bits of a subnormal number, read as an integer, are that number scaled.
    is_subnormal = size <= fraction
    normal = ops.where(is_subnormal, _bits(ops.cast(size, x.dtype)), size)
    exponent = ops.shift_right(normal, info.nmant) + info.minexp
    exponent = ops.where(is_subnormal, exponent + (info.minexp - info.nmant), exponent)
    mantissa = (bits ^ size) | (normal & fraction) | (-info.minexp << info.nmant)
    is_plain = (size > 0) & isfinite(x)
    return ops.where(is_plain, ops.bitcast(mantissa, x.dtype), x), ops.where(is_plain, exponent, 0)
