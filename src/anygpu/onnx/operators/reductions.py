"""Reductions and running totals."""

import math
from collections.abc import Callable, Sequence

from anygpu import ops
from anygpu.ir import dtypes
from anygpu.ir.graph import Value
from anygpu.onnx import host
from anygpu.onnx.registry import operator
from anygpu.ops._checks import axes_of

Reduction = Callable[[Value, Sequence[int]], Value]

_REDUCTIONS: dict[str, Reduction] = {
    "ReduceL1": ops.reduce_l1,
    "ReduceL2": ops.reduce_l2,
    "ReduceLogSum": ops.reduce_log_sum,
    "ReduceLogSumExp": ops.reduce_log_sum_exp,
    "ReduceMax": ops.reduce_max,
    "ReduceMean": ops.reduce_mean,
    "ReduceMin": ops.reduce_min,
    "ReduceProd": ops.reduce_prod,
    "ReduceSum": ops.reduce_sum,
    "ReduceSumSquare": ops.reduce_sum_square,
}


def _register(name: str, reduction: Reduction) -> None:
    def over(x: Value, axes: Sequence[int], keepdims: int) -> Value:
        axes = axes_of(axes, x.rank)
        y = reduction(x, axes)
        return ops.expand_dims(y, axes) if keepdims else y

    @operator(name)
    def by_attribute(x: Value, *, axes: tuple[int, ...] = (), keepdims: int = 1) -> Value:
        return over(x, axes or range(x.rank), keepdims)

    @operator(name, since=13 if name == "ReduceSum" else 18)
    def by_input(
        x: Value, axes: Value | None = None, *, keepdims: int = 1, noop_with_empty_axes: int = 0
    ) -> Value:
        listed = () if axes is None or axes.size == 0 else host.ints_of(axes)
        return over(x, listed if listed or noop_with_empty_axes else range(x.rank), keepdims)


for _name, _reduction in _REDUCTIONS.items():
    _register(_name, _reduction)


@operator("ArgMax")
def argmax(x: Value, *, axis: int = 0, keepdims: int = 1, select_last_index: int = 0) -> Value:
    return ops.argmax(x, axis, keepdims=bool(keepdims), last=bool(select_last_index))


@operator("ArgMin")
def argmin(x: Value, *, axis: int = 0, keepdims: int = 1, select_last_index: int = 0) -> Value:
    return ops.argmin(x, axis, keepdims=bool(keepdims), last=bool(select_last_index))


@operator("CumSum")
def cumulative_sum(x: Value, axis: Value, *, exclusive: int = 0, reverse: int = 0) -> Value:
    along = host.int_of(axis)
    return ops.cumulative_sum(x, along, exclusive=bool(exclusive), reverse=bool(reverse))


@operator("CumProd")
def cumulative_prod(x: Value, axis: Value, *, exclusive: int = 0, reverse: int = 0) -> Value:
    along = host.int_of(axis)
    return ops.cumulative_prod(x, along, exclusive=bool(exclusive), reverse=bool(reverse))


@operator("LogCumSumExp")
def log_cumulative_sum_exp(x: Value, *, axis: int = 0) -> Value:
    """Each step doubles the reach of every prefix. No one shift suits them all, as in softmax."""
    y, reach = ops.cast(ops.move_axis(x, axis, -1), dtypes.widened(x.dtype)), 1
    while not x.graph.guards.at_most(y.shape[-1], reach):
        earlier = ops.pad(y, [(reach, -reach)], -math.inf)
        gap = ops.where(ops.equal(y, earlier), 0, ops.absolute(y - earlier))
        y, reach = ops.maximum(y, earlier) + ops.log1p(ops.exp(-gap)), 2 * reach
    return ops.cast(ops.move_axis(y, -1, axis), x.dtype)
