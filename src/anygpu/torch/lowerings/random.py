"""Random tensors, and dropout."""

from collections.abc import Sequence
from typing import Any

import torch

from anygpu import ops
from anygpu.errors import UnsupportedError
from anygpu.ir import dtypes
from anygpu.ir.dtypes import DType
from anygpu.ir.graph import Graph, Value
from anygpu.ir.sizes import Size
from anygpu.torch.dtypes import THEIRS
from anygpu.torch.lowerings.operands import (
    Operand,
    as_value,
    demand,
    filled,
    graph_of,
    promote,
    verified,
    wide,
)
from anygpu.torch.lowerings.registry import aten, lowering
from anygpu.torch.tracing.trace import trace_of


def unit(like: Value) -> Value:
    """Uniform in [0, 1), as float32."""
    return ops.random_uniform(trace_of(like).random_key(), like.shape)


@lowering(aten.uniform)
def uniform(x: Value, low: float = 0, high: float = 1) -> Value:
    if low > high:
        raise UnsupportedError(f"the range from {low} to {high} is empty")
    drawn = wide(ops.random_uniform(trace_of(x).random_key(), x.shape, x.dtype))
    drawn = ops.cast(drawn * (high - low) + low, x.dtype)
    return ops.where(drawn < filled(x, high, ()), drawn, low)  # which rounding can reach


@lowering(aten.normal_functional)
def normal(x: Value, mean: float = 0, deviation: float = 1) -> Value:
    if deviation < 0 or x.dtype not in dtypes.FLOATS:
        raise UnsupportedError(f"no normal distribution of {x.dtype} has the deviation {deviation}")
    drawn = ops.random_normal(trace_of(x).random_key(), x.shape, dtypes.widened(x.dtype))
    return drawn * deviation + mean


@lowering(aten.normal.Tensor_Tensor, aten.normal.Tensor_float, aten.normal.float_Tensor)
def normal_of_tensors(mean: Operand, deviation: Operand = 1) -> Value:
    demand(not isinstance(deviation, float) or deviation >= 0, "its deviation is negative")
    graph, dtype = graph_of(mean, deviation), dtypes.widened(promote(mean, deviation))
    mean, deviation = as_value(graph, mean, dtype), as_value(graph, deviation, dtype)
    drawn = mean + deviation * normal(mean + deviation)
    return verified(drawn, deviation >= 0, "normal expects all elements of std >= 0.0")


@lowering(aten.bernoulli.p, aten.bernoulli.Tensor)
def bernoulli(x: Value, chance: Operand = 0.5) -> Value:
    if isinstance(chance, float) and not 0 <= chance <= 1:
        raise UnsupportedError(f"{chance} is no probability")
    limit = as_value(x.graph, chance, dtypes.float32)
    if not isinstance(chance, float):
        limit = verified(limit, (limit >= 0) & (limit <= 1), "a probability is not from 0 to 1")
    return unit(x) < limit


@lowering(aten.bernoulli.default)
def bernoulli_of_own_chances(x: Value) -> Value:
    return bernoulli(x, x)


@lowering(aten.exponential)
def exponential(x: Value, rate: float = 1) -> Value:
    """Never 0, since samplers divide by it."""
    if rate <= 0:
        raise UnsupportedError(f"the rate {rate} is not positive")
    return ops.maximum(-ops.log1p(-unit(x)), 2.0**-24) / rate


def _past_largest(dtype: DType) -> int:
    """Of the whole numbers that `dtype` holds without a gap."""
    if dtype in dtypes.FLOATS:
        return round(2 / torch.finfo(THEIRS[dtype]).eps) + 1
    return int(dtypes.highest(dtype)) + 1


@lowering(getattr(aten.random, "from"), aten.random.default)
def integers(x: Value, low: Size = 0, high: Size | None = None) -> Value:
    """From 64 bits, so that the remainder's bias is too small to show."""
    low = x.graph.guards.fix(low)
    high = _past_largest(x.dtype) if high is None else x.graph.guards.fix(high)
    fits = x.dtype in dtypes.FLOATS or dtypes.lowest(x.dtype) <= low < high <= _past_largest(
        x.dtype
    )
    if low >= high or not fits:
        raise UnsupportedError(f"{x.dtype} has no range from {low} to {high}")
    words = ops.random.random_bits(trace_of(x).random_key(), x.shape)
    first, second = (ops.cast(word, dtypes.uint64) for word in words)
    bits = first | ops.shift_left(second, 32)
    bits = ops.fmod(bits, high - low) if high - low < 2**64 else bits
    return ops.bitcast(bits, dtypes.int64) + low


@lowering(aten.random.to)
def integers_from_zero(x: Value, high: Size) -> Value:
    return integers(x, 0, high)


def _blank(graph: Graph, dtype: DType, like: Value | Sequence[Size]) -> Value:
    return ops.full(graph, like.shape if isinstance(like, Value) else like, 0, dtype)


@lowering(aten.rand.default, aten.rand_like.default, factory=True, eager=False)
def rand(graph: Graph, dtype: DType, like: Value | Sequence[Size]) -> Value:
    return uniform(_blank(graph, dtype, like))


@lowering(aten.randn.default, aten.randn_like.default, factory=True, eager=False)
def randn(graph: Graph, dtype: DType, like: Value | Sequence[Size]) -> Value:
    return normal(_blank(graph, dtype, like))


@lowering(aten.randint.low, aten.randint.default, factory=True, eager=False)
def randint(graph: Graph, dtype: DType, *args: Any) -> Value:
    *limits, shape = args
    return integers(_blank(graph, dtype, shape), *[0, *limits][-2:])


@lowering(aten.randperm.default, aten.randperm.generator, factory=True)
def randperm(graph: Graph, dtype: DType, count: Size) -> Value:
    """Sorted by two words in turn, since equal keys would keep their order."""
    first, second = ops.random.random_bits(trace_of(graph).random_key(), [count])
    order = ops.sorting.sort_order(first)
    return ops.indexing.take(order, ops.sorting.sort_order(second), 0)


@lowering(aten.native_dropout)
def dropout(x: Value, chance: float, training: bool | None) -> tuple[Value, Value]:
    if training is False:
        return x, ops.full(x.graph, x.shape, True, dtypes.bool_)
    kept = unit(x) >= chance
    return dropout_backward(x, kept, 0 if chance == 1 else 1 / (1 - chance)), kept


@lowering(aten.native_dropout_backward)
def dropout_backward(grad: Value, kept: Value, scale: float) -> Value:
    return wide(grad) * (ops.cast(kept, dtypes.widened(grad.dtype)) * scale)
