"""Running sums, products and maxima along an axis."""

from typing import Any

import numpy as np

from anygpu.ir import dtypes
from anygpu.ir.dtypes import Array
from anygpu.ir.graph import Kind, Op, Value
from anygpu.ops import views
from anygpu.ops._checks import common_type


def _cumulative(x: Array, how: str) -> Any:
    if how == "max":
        return np.maximum.accumulate(x, -1)
    wide = np.float64 if x.dtype in dtypes.FLOATS else x.dtype
    return x.cumsum(-1, wide) if how == "sum" else x.cumprod(-1, wide)


# Inclusive, along the last axis. `how` is sum, prod or max.
CUMULATIVE = Op("cumulative", Kind.KERNEL, _cumulative)


def _scan(how: str, identity: float, x: Value, axis: int, exclusive: bool, reverse: bool) -> Value:
    dtype = common_type(f"cumulative_{how}", [x], dtypes.NUMBERS)
    order = slice(None, None, -1 if reverse else 1)
    x = views.move_axis(x, axis, -1)[..., order]
    if exclusive:
        x = views.pad(x, [(1, -1)], identity)
    y = x.graph.add(CUMULATIVE, [x], dtype, x.shape, how=how)
    return views.move_axis(y[..., order], -1, axis)


def cumulative_sum(x: Value, axis: int, *, exclusive: bool = False, reverse: bool = False) -> Value:
    """`exclusive` leaves each element out of its own sum. `reverse` starts at the end."""
    return _scan("sum", 0, x, axis, exclusive, reverse)


def cumulative_prod(
    x: Value, axis: int, *, exclusive: bool = False, reverse: bool = False
) -> Value:
    return _scan("prod", 1, x, axis, exclusive, reverse)


def cumulative_max(x: Value, axis: int, *, exclusive: bool = False, reverse: bool = False) -> Value:
    return _scan("max", dtypes.lowest(x.dtype), x, axis, exclusive, reverse)
