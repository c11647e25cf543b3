"""Attention, with any element-wise change of its scores."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

import numpy as np

from anygpu.errors import InputError
from anygpu.ir import dtypes, sizes
from anygpu.ir.dtypes import Array
from anygpu.ir.graph import Kind, Op, Value
from anygpu.ops import creation, elementwise, views
from anygpu.ops._checks import common_type
from anygpu.ops.matrix import broadcast_batch, matmul, swap_last
from anygpu.ops.norms import softmax
from anygpu.ops.reductions import reduce_max

T = TypeVar("T")


@dataclass(frozen=True)
class Step:
    """A pointwise operation on the scores: a scale, a bias, a mask, a cap."""

    op: Op
    position: int  # of the scores among its operands
    others: int  # how many more operands it takes from the attention's inputs


def run_steps(
    steps: Sequence[Step], scores: T, operands: Sequence[T], call: Callable[[Op, list[T]], T]
) -> T:
    for step in steps:
        arguments, operands = list(operands[: step.others]), operands[step.others :]
        arguments.insert(step.position, scores)
        scores = call(step.op, arguments)
    return scores


def _attention(
    q: Array, k: Array, v: Array, *operands: Array, steps: tuple[Step, ...], zero_masked: bool
) -> Any:
    scores = run_steps(steps, q @ k.swapaxes(-1, -2), operands, lambda op, args: op.numpy(*args))
    peak = scores.max(-1, keepdims=True, initial=-np.inf)
    weights = np.exp(scores - peak)
    weights /= weights.sum(-1, keepdims=True)
    return (np.where(peak == -np.inf, 0, weights) if zero_masked else weights) @ v


def _decompose(
    q: Value, k: Value, v: Value, *operands: Value, steps: tuple[Step, ...], zero_masked: bool
) -> Value:
    def call(op: Op, arguments: list[Value]) -> Value:
        wide = dtypes.widened(q.dtype)
        cast = [elementwise.cast(x, wide) if x.dtype in dtypes.FLOATS else x for x in arguments]
        return elementwise.apply(op, wide, cast)

    scores = run_steps(steps, matmul(q, swap_last(k)), operands, call)
    weights = softmax(scores)
    if zero_masked:
        masked = elementwise.equal(reduce_max(scores, -1, keepdims=True), -math.inf)
        weights = elementwise.where(masked, 0, weights)
    return matmul(elementwise.cast(weights, v.dtype), v)


ATTENTION = Op("attention", Kind.KERNEL, _attention, _decompose)


def attention_with_steps(
    q: Value,
    k: Value,
    v: Value,
    steps: Sequence[Step],
    operands: Sequence[Value],
    *,
    zero_masked: bool,
) -> Value:
    """`softmax(steps(q @ kᵀ)) @ v`. A row with no finite score is 0 if `zero_masked`, else NaN."""
    dtype = common_type("attention", [q, k, v], dtypes.FLOATS)
    message = f"queries {list(q.shape)}, keys {list(k.shape)} and values {list(v.shape)} do not fit"
    if min(q.rank, k.rank, v.rank) < 2:
        raise InputError(message)
    q.graph.guards.require_equal(q.shape[-1], k.shape[-1], message)
    q.graph.guards.require_equal(k.shape[-2], v.shape[-2], message)
    q, k, v = broadcast_batch(q, k, v)
    operands = [views.broadcast_to(x, (*q.shape[:-1], k.shape[-2])) for x in operands]
    shape = (*q.shape[:-1], v.shape[-1])
    attrs = {"steps": tuple(steps), "zero_masked": zero_masked}
    return q.graph.add(ATTENTION, [q, k, v, *operands], dtype, shape, **attrs)


def _share_heads(x: Value, heads: sizes.Size) -> Value:
    """Repeat each head of grouped keys or values, as a view."""
    if x.rank < 3 or x.shape[-3] in (1, heads):
        return x
    *batch, own, length, depth = x.shape
    repeated = views.broadcast_to(x[..., None, :, :], (*batch, own, heads // own, length, depth))
    return views.reshape(repeated, (*batch, heads, length, depth))


def attention(
    q: Value,
    k: Value,
    v: Value,
    mask: Value | None = None,
    *,
    scale: float | None = None,
    causal: bool = False,
) -> Value:
    """Scaled dot-product attention on (..., heads, length, depth).

    Keys and values may have fewer heads than the queries. `mask` is added to the scores or, if it
    is bool, is true where a query may attend. With `causal`, the last query sees the last key. A
    query that may attend nowhere gives zeros.
    """
    graph, wide = q.graph, dtypes.widened(q.dtype)
    if q.rank >= 3:
        k, v = _share_heads(k, q.shape[-3]), _share_heads(v, q.shape[-3])
    scale = 1 / math.sqrt(graph.guards.fix(q.shape[-1])) if scale is None else scale
    steps, operands = [Step(elementwise.multiply.op, 0, 1)], [creation.scalar(graph, scale, wide)]
    masks = [] if mask is None else [mask]
    if causal:
        newest = creation.iota(graph, q.shape[-2])[:, None] + (k.shape[-2] - q.shape[-2])
        masks.append(creation.iota(graph, k.shape[-2]) <= newest)
    for each in masks:
        if each.dtype == dtypes.bool_:
            steps.append(Step(elementwise.WHERE, 1, 2))
            operands += [each, creation.scalar(graph, -math.inf, wide)]
        else:
            common_type("the mask of attention", [each], dtypes.FLOATS)
            steps.append(Step(elementwise.add.op, 0, 1))
            operands.append(each)
    return attention_with_steps(q, k, v, steps, operands, zero_masked=True)
