"""Reductions and running sums."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch

from anygpu import ops
from anygpu.ir import dtypes
from anygpu.ir.graph import Value
from anygpu.torch.dtypes import ours
from anygpu.torch.lowerings.operands import (
    Dims,
    axes,
    count,
    demand,
    filled,
    is_nan,
    wide,
    with_axis,
)
from anygpu.torch.lowerings.registry import aten, lowering, prims


def summable(x: Value, dtype: torch.dtype | None) -> Value:
    """Integers add up in 64 bits, unless the caller has named a type."""
    if dtype is not None:
        x = ops.cast(x, ours(dtype))
        return ops.cast(x, dtypes.int32) if x.dtype == dtypes.bool_ else wide(x)
    return wide(x) if x.dtype in dtypes.FLOATS else ops.cast(x, dtypes.int64)


def _accumulating(reduce: Callable[..., Value]) -> Callable[..., Value]:
    def lower(
        x: Value, dims: Dims = None, keepdim: bool = False, *, dtype: torch.dtype | None = None
    ) -> Value:
        return reduce(summable(x, dtype), axes(x, dims), keepdims=keepdim)

    return lower


lowering(aten.sum)(_accumulating(ops.reduce_sum))
lowering(aten.mean)(_accumulating(ops.reduce_mean))
lowering(aten.prod)(_accumulating(ops.reduce_prod))


@lowering(prims.sum)
def primitive_sum(x: Value, dims: Sequence[int], *, output_dtype: object = None) -> Value:
    return ops.reduce_sum(summable(x, None), dims)


@lowering(prims.prod)
def primitive_prod(x: Value, dims: Sequence[int], *, output_dtype: object = None) -> Value:
    return ops.reduce_prod(summable(x, None), dims)


@lowering(aten.nansum)
def nansum(
    x: Value, dims: Dims = None, keepdim: bool = False, *, dtype: torch.dtype | None = None
) -> Value:
    return _accumulating(ops.reduce_sum)(ops.where(is_nan(x), 0, x), dims, keepdim, dtype=dtype)


@lowering(aten.count_nonzero)
def count_nonzero(x: Value, dims: Dims = None) -> Value:
    return ops.reduce_sum(ops.cast(ops.cast(x, dtypes.bool_), dtypes.int32), axes(x, dims))


@lowering(aten.hash_tensor)
def hash_tensor(x: Value, dims: Dims = None, *, keepdim: bool = False, mode: int = 0) -> Value:
    """The exclusive or of the elements in 64 bits, as the parity of each bit's sum."""
    demand(mode == 0, "its mode is unknown")
    words = ops.cast(x, dtypes.float64 if x.dtype in dtypes.FLOATS else dtypes.int64)
    places = ops.iota(x.graph, 64, dtypes.uint64)
    bits = ops.shift_right(ops.bitcast(words, dtypes.uint64)[..., None], places) & 1
    parities = ops.reduce_sum(bits, axes(x, dims), keepdims=keepdim) & 1
    return ops.reduce_sum(ops.shift_left(parities, places), -1)


def _extreme(reduce: Callable[..., Value]) -> Callable[..., Value]:
    def lower(x: Value, dims: Dims = None, keepdim: bool = False) -> Value:
        x.graph.guards.require_at_most(1, count(x, axes(x, dims)), "the reduction is empty")
        return reduce(x, axes(x, dims), keepdims=keepdim)

    return lower


lowering(aten.amax, aten.max.default, prims.amax)(_extreme(ops.reduce_max))
lowering(aten.amin, aten.min.default, prims.amin)(_extreme(ops.reduce_min))


@lowering(aten.aminmax)
def aminmax(x: Value, *, dim: int | None = None, keepdim: bool = False) -> tuple[Value, Value]:
    return _extreme(ops.reduce_min)(x, dim, keepdim), _extreme(ops.reduce_max)(x, dim, keepdim)


def _of_truths(reduce: Callable[..., Value]) -> Callable[..., Value]:
    def lower(x: Value, dims: Dims = None, keepdim: bool = False) -> Value:
        over = () if dims == [] else axes(x, dims)
        return reduce(ops.cast(x, dtypes.bool_), over, keepdims=keepdim)

    return lower


lowering(aten.any)(_of_truths(ops.reduce_max))
lowering(aten.all)(_of_truths(ops.reduce_min))


def ordered(x: Value) -> Value:
    return ops.cast(x, dtypes.uint8) if x.dtype == dtypes.bool_ else x


def _place(find: Callable[..., Value]) -> Callable[..., Value]:
    def lower(x: Value, dim: int | None = None, keepdim: bool = False) -> Value:
        if not x.rank:
            return ops.full(x.graph, (), 0, dtypes.int64)
        return find(ordered(x), axes(x, dim), keepdims=keepdim)

    return lower


lowering(aten.argmax)(_place(ops.argmax))
lowering(aten.argmin)(_place(ops.argmin))


@lowering(aten.max.dim)
def max_along(x: Value, dim: int, keepdim: bool = False) -> tuple[Value, Value]:
    return _extreme(ops.reduce_max)(x, dim, keepdim), _place(ops.argmax)(x, dim, keepdim)


@lowering(aten.min.dim)
def min_along(x: Value, dim: int, keepdim: bool = False) -> tuple[Value, Value]:
    return _extreme(ops.reduce_min)(x, dim, keepdim), _place(ops.argmin)(x, dim, keepdim)


@lowering(aten.var_mean.correction)
def var_mean(
    x: Value, dims: Dims = None, *, correction: float | None = None, keepdim: bool = False
) -> tuple[Value, Value]:
    x, over = wide(x), axes(x, dims)
    mean = ops.reduce_mean(x, over, keepdims=True)
    freedom = filled(x, count(x, over), ()) - (1 if correction is None else correction)
    variance = ops.reduce_sum_square(x - mean, over, keepdims=keepdim) / ops.maximum(freedom, 0)
    return variance, ops.reshape(mean, variance.shape)


@lowering(aten.var.correction)
def var(
    x: Value, dims: Dims = None, *, correction: float | None = None, keepdim: bool = False
) -> Value:
    return var_mean(x, dims, correction=correction, keepdim=keepdim)[0]


@lowering(prims.var)
def primitive_var(
    x: Value, dims: Sequence[int], correction: float | None = 1, **_: object
) -> Value:
    return var(x, dims, correction=correction)


@lowering(aten.std_mean.correction)
def std_mean(x: Value, dims: Dims = None, **options: Any) -> tuple[Value, Value]:
    variance, mean = var_mean(x, dims, **options)
    return ops.sqrt(variance), mean


@lowering(aten.std.correction)
def std(x: Value, dims: Dims = None, **options: Any) -> Value:
    return std_mean(x, dims, **options)[0]


@lowering(aten.linalg_vector_norm)
def vector_norm(
    x: Value,
    order: float = 2,
    dims: Dims = None,
    keepdim: bool = False,
    *,
    dtype: torch.dtype | None = None,
) -> Value:
    size, over = ops.absolute(summable(x, dtype)), axes(x, dims)
    if math.isinf(order):
        return (ops.reduce_max if order > 0 else ops.reduce_min)(size, over, keepdims=keepdim)
    if order == 0:
        return ops.reduce_sum(ops.cast(ops.not_equal(size, 0), size.dtype), over, keepdims=keepdim)
    return ops.reduce_sum(size**order, over, keepdims=keepdim) ** (1 / order)


@lowering(aten.logsumexp)
def logsumexp(x: Value, dims: Dims, keepdim: bool = False) -> Value:
    real = wide(x) if x.dtype in dtypes.FLOATS else ops.cast(x, dtypes.float32)
    return ops.reduce_log_sum_exp(real, axes(x, dims), keepdims=keepdim)


def _running(scan: Callable[..., Value]) -> Callable[..., Value]:
    def lower(x: Value, dim: int, *, dtype: torch.dtype | None = None) -> Value:
        return ops.reshape(scan(with_axis(summable(x, dtype)), dim), x.shape)

    return lower


lowering(aten.cumsum)(_running(ops.cumulative_sum))
lowering(aten.cumprod)(_running(ops.cumulative_prod))
