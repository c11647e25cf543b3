"""Reductions over any axes."""

from typing import Any

import numpy as np

from anygpu.ir import dtypes, sizes
from anygpu.ir.dtypes import Array
from anygpu.ir.graph import Kind, Op, Value
from anygpu.ops import elementwise, views
from anygpu.ops._checks import Axes, axes_of, common_type


def _reduce(x: Array, how: str, axes: tuple[int, ...]) -> Any:
    if how == "max":
        return x.max(axes, keepdims=True, initial=dtypes.lowest(x.dtype))
    if how == "min":
        return x.min(axes, keepdims=True, initial=dtypes.highest(x.dtype))
    wide = np.float64 if x.dtype in dtypes.FLOATS else x.dtype
    if how == "prod":
        return x.prod(axes, wide, keepdims=True)
    total = x.sum(axes, wide, keepdims=True)
    return total if how == "sum" else total / np.prod([x.shape[axis] for axis in axes])


def _arg_reduce(x: Array, how: str, axes: tuple[int]) -> Any:
    return (np.argmax if how == "argmax" else np.argmin)(x, axes[0], keepdims=True)


REDUCE = Op("reduce", Kind.KERNEL, _reduce)
ARG_REDUCE = Op("arg_reduce", Kind.KERNEL, _arg_reduce)


def _of_repeats(how: str, x: Value, axes: tuple[int, ...]) -> Value | None:
    """Of integers that are the same along the axes. A mask of ones then gives a size."""
    compact, count = views.unbroadcast(x), sizes.product(x.shape[axis] for axis in axes)
    is_repeated = compact is not x and all(compact.shape[axis] == 1 for axis in axes)
    if not is_repeated or x.dtype not in (dtypes.int32, dtypes.int64):
        return None
    if how == "sum":
        return compact * count
    return compact if how in ("max", "min") and x.graph.guards.at_most(1, count) else None


def _reduction(op: Op, how: str, x: Value, axes: Axes, keepdims: bool) -> Value:
    axes = axes_of(axes, x.rank)
    if not axes:
        return x
    shape = tuple(1 if axis in axes else size for axis, size in enumerate(x.shape))
    if (known := _of_repeats(how, x, axes)) is not None:
        kept = [size for axis, size in enumerate(shape) if keepdims or axis not in axes]
        return views.broadcast_to(known if keepdims else views.squeeze(known, axes), kept)
    dtype = x.dtype if op is REDUCE else dtypes.int32
    result = x.graph.add(op, [x], dtype, shape, how=how, axes=axes)
    return result if keepdims else views.squeeze(result, axes)


def reduce_sum(x: Value, axes: Axes = None, *, keepdims: bool = False) -> Value:
    common_type("reduce_sum", [x], dtypes.NUMBERS)
    return _reduction(REDUCE, "sum", x, axes, keepdims)


def reduce_prod(x: Value, axes: Axes = None, *, keepdims: bool = False) -> Value:
    common_type("reduce_prod", [x], dtypes.NUMBERS)
    return _reduction(REDUCE, "prod", x, axes, keepdims)


def reduce_mean(x: Value, axes: Axes = None, *, keepdims: bool = False) -> Value:
    if x.dtype in dtypes.FLOATS:
        return _reduction(REDUCE, "mean", x, axes, keepdims)
    count = sizes.product(x.shape[axis] for axis in axes_of(axes, x.rank))
    return reduce_sum(x, axes, keepdims=keepdims) / count


def reduce_max(x: Value, axes: Axes = None, *, keepdims: bool = False) -> Value:
    return _reduction(REDUCE, "max", x, axes, keepdims)


def reduce_min(x: Value, axes: Axes = None, *, keepdims: bool = False) -> Value:
    return _reduction(REDUCE, "min", x, axes, keepdims)


def reduce_sum_square(x: Value, axes: Axes = None, *, keepdims: bool = False) -> Value:
    return reduce_sum(x * x, axes, keepdims=keepdims)


def reduce_l1(x: Value, axes: Axes = None, *, keepdims: bool = False) -> Value:
    return reduce_sum(elementwise.absolute(x), axes, keepdims=keepdims)


def reduce_l2(x: Value, axes: Axes = None, *, keepdims: bool = False) -> Value:
    return elementwise.in_floats(
        lambda v: elementwise.sqrt(reduce_sum_square(v, axes, keepdims=keepdims)), x
    )


def reduce_log_sum(x: Value, axes: Axes = None, *, keepdims: bool = False) -> Value:
    return elementwise.in_floats(elementwise.log, reduce_sum(x, axes, keepdims=keepdims))


def reduce_log_sum_exp(x: Value, axes: Axes = None, *, keepdims: bool = False) -> Value:
    if x.dtype not in dtypes.FLOATS:
        return elementwise.in_floats(lambda v: reduce_log_sum_exp(v, axes, keepdims=keepdims), x)
    peak = reduce_max(x, axes, keepdims=True)
    peak = elementwise.where(elementwise.absolute(peak) < np.inf, peak, 0)
    total = reduce_sum(elementwise.exp(x - peak), axes, keepdims=True)
    result = elementwise.log(total) + peak
    return result if keepdims else views.squeeze(result, axes_of(axes, x.rank))


def _arg_reduction(how: str, x: Value, axes: Axes, keepdims: bool, last: bool) -> Value:
    axes = axes_of(axes, x.rank)
    if len(axes) != 1:
        kept = [axis for axis in range(x.rank) if axis not in axes]
        shape = [*(x.shape[axis] for axis in kept), sizes.product(x.shape[axis] for axis in axes)]
        rows = views.reshape(views.transpose(x, [*kept, *axes]), shape)
        at = _arg_reduction(how, rows, -1, False, last)
        return views.expand_dims(at, axes) if keepdims else at
    (axis,) = axes
    common_type(how, [x], dtypes.NUMBERS)
    x.graph.guards.require_at_most(1, x.shape[axis], f"{how} over the empty axis {axis}")
    if last:
        backwards = views.slice_axis(x, axis, None, None, -1)
        at = (x.shape[axis] - 1) - _reduction(ARG_REDUCE, how, backwards, axis, keepdims)
    else:
        at = _reduction(ARG_REDUCE, how, x, axis, keepdims)
    return elementwise.cast(at, dtypes.int64)


def first_largest(x: Value, axis: int) -> Value:
    """`argmax` as int32, for an axis that is not empty."""
    return _reduction(ARG_REDUCE, "argmax", x, axis, False)


def argmax(x: Value, axes: Axes = None, *, keepdims: bool = False, last: bool = False) -> Value:
    """The row-major index within `axes` of the first largest element, or the `last`. NaN wins."""
    return _arg_reduction("argmax", x, axes, keepdims, last)


def argmin(x: Value, axes: Axes = None, *, keepdims: bool = False, last: bool = False) -> Value:
    """The row-major index within `axes` of the first smallest element, or the `last`. NaN wins."""
    return _arg_reduction("argmin", x, axes, keepdims, last)
