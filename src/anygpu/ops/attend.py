"""Attention, with any element-wise change of its scores."""

import enum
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
from anygpu.ops.reductions import reduce_max, reduce_sum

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


class Result(enum.Enum):
    """What attention gives for a query. Training needs the last two."""

    MEAN = enum.auto()  # of the values, weighted by the softmax of the scores
    # The greatest score, the logarithm of the softmax's denominator, the factors' mean under that
    # softmax, and 0, over and over. All are 0 if no score is finite. They are float32, and the
    # values give only the number of columns.
    STATISTICS = enum.auto()
    SUM = enum.auto()  # of the values, weighted by the exponentials of the scores


def _statistics(scores: Array, factors: Array | int, columns: int) -> Array:
    peak = scores.max(-1, keepdims=True, initial=-np.inf)
    peak = np.where(peak == -np.inf, 0, peak)
    weights = np.exp(scores - peak)
    total = np.maximum(weights.sum(-1, keepdims=True), 1)
    mean = (weights * factors).sum(-1, keepdims=True) / total
    return np.tile(np.concatenate([peak, np.log(total), mean, 0 * total], -1), columns // 4)


def _attention(
    q: Array,
    k: Array,
    v: Array,
    *operands: Array,
    steps: tuple[Step, ...],
    zero_masked: bool,
    zero_nan: bool,
    ranged: bool = False,
    result: Result = Result.MEAN,
    factor_steps: int = 0,
) -> Any:
    def stepped(steps: Sequence[Step], part: slice, operands: Sequence[Array]) -> Array:
        products = q[..., part] @ k[..., part].swapaxes(-1, -2)
        return run_steps(steps, products, operands, lambda op, args: op.numpy(*args))

    depth = q.shape[-1] // 2 if factor_steps else q.shape[-1]
    skipped = sum(step.others for step in steps[:factor_steps])
    scores = stepped(steps[factor_steps:], slice(depth), operands[skipped:])
    if ranged:
        key = np.arange(k.shape[-2])
        scores = np.where((operands[-2] <= key) & (key < operands[-1]), scores, -np.inf)
    factors = stepped(steps[:factor_steps], slice(depth, None), operands) if factor_steps else None
    if result is Result.STATISTICS:
        return _statistics(scores, 0 if factors is None else factors, v.shape[-1])
    if result is Result.SUM:
        return (np.exp(scores) * (1 if factors is None else factors)) @ v
    peak = scores.max(-1, keepdims=True, initial=-np.inf)
    weights = np.exp(scores - peak)
    weights /= weights.sum(-1, keepdims=True)
    is_void = (zero_masked & (peak == -np.inf)) | (zero_nan & np.isnan(weights))
    return np.where(is_void, 0, weights) @ v


def scores_of(q: Value, k: Value, steps: Sequence[Step], operands: Sequence[Value]) -> Value:
    def call(op: Op, arguments: list[Value]) -> Value:
        wide = dtypes.widened(q.dtype)
        cast = [elementwise.cast(x, wide) if x.dtype in dtypes.FLOATS else x for x in arguments]
        return elementwise.apply(op, wide, cast)

    return run_steps(steps, matmul(q, swap_last(k)), operands, call)


def masked_softmax(scores: Value) -> Value:
    """Softmax, but 0 for a row with no finite score."""
    masked = elementwise.equal(reduce_max(scores, -1, keepdims=True), -math.inf)
    return elementwise.where(masked, 0, softmax(scores))


def _decompose(
    q: Value,
    k: Value,
    v: Value,
    *operands: Value,
    steps: tuple[Step, ...],
    zero_masked: bool,
    zero_nan: bool,
    result: Result = Result.MEAN,
    factor_steps: int = 0,
) -> Value:
    factors = None
    if factor_steps:
        (q, second_q), (k, second_k) = (views.split(x, [q.shape[-1] // 2] * 2, -1) for x in (q, k))
        factors = scores_of(second_q, second_k, steps[:factor_steps], operands)
    skipped = sum(step.others for step in steps[:factor_steps])
    scores = scores_of(q, k, steps[factor_steps:], operands[skipped:])
    if result is Result.STATISTICS:
        peak = reduce_max(scores, -1, keepdims=True)
        peak = elementwise.where(elementwise.equal(peak, -math.inf), 0, peak)
        weights = elementwise.exp(scores - peak)
        total = elementwise.maximum(reduce_sum(weights, -1, keepdims=True), 1)
        mean = reduce_sum(weights * (0 if factors is None else factors), -1, keepdims=True) / total
        four = [peak, elementwise.log(total), mean, total * 0]
        return views.concat(four * (q.graph.guards.fix(v.shape[-1]) // 4), -1)
    if result is Result.SUM:
        weights = elementwise.exp(scores) * (1 if factors is None else factors)
    else:
        weights = masked_softmax(scores) if zero_masked and not zero_nan else softmax(scores)
    if zero_nan:
        weights = elementwise.where(elementwise.is_nan(weights), 0, weights)
    return matmul(elementwise.cast(weights, v.dtype), v)


# Its inputs are the queries, keys and values, and then the steps' operands. If it is `ranged`, two
# more follow: each query's first key, and the one after its last. All have the scores' shape.
#
# A sum or statistics may have `factor_steps`. Then only the first half of the depth gives the
# scores. The second gives products, which so many of the first steps turn into factors.
ATTENTION = Op("attention", Kind.KERNEL, _attention, _decompose)
FACTOR_DEPTH = 32  # each such half is a multiple of this


def attention_with_steps(
    q: Value,
    k: Value,
    v: Value,
    steps: Sequence[Step],
    operands: Sequence[Value],
    *,
    zero_masked: bool,
    zero_nan: bool = False,
    **training: Any,
) -> Value:
    """`softmax(steps(q @ kᵀ)) @ v`. A row with no finite score is 0 if `zero_masked`, else NaN.

    With `zero_nan`, a row is 0 for whatever reason its weights are NaN.
    """
    dtype = common_type("attention", [q, k, v], dtypes.FLOATS)
    message = f"queries {list(q.shape)}, keys {list(k.shape)} and values {list(v.shape)} do not fit"
    if min(q.rank, k.rank, v.rank) < 2:
        raise InputError(message)
    q.graph.guards.require_equal(q.shape[-1], k.shape[-1], message)
    q.graph.guards.require_equal(k.shape[-2], v.shape[-2], message)
    q, k, v = broadcast_batch(q, k, v)
    operands = [views.broadcast_to(x, (*q.shape[:-1], k.shape[-2])) for x in operands]
    shape = (*q.shape[:-1], v.shape[-1])
    attrs = {"steps": tuple(steps), "zero_masked": zero_masked, "zero_nan": zero_nan}
    if training.get("result") is Result.STATISTICS:
        dtype = dtypes.widened(dtype)
    return q.graph.add(ATTENTION, [q, k, v, *operands], dtype, shape, **attrs, **training)


def share_heads(x: Value, heads: sizes.Size) -> Value:
    """Repeat each head of grouped keys or values, as a view."""
    if x.rank < 3 or x.shape[-3] in (1, heads):
        return x
    own = x.shape[-3]
    x.graph.guards.require_equal(heads % own, 0, f"{heads} heads cannot share {own} of keys")
    shared = views.repeat(x, heads // own, -3)
    return views.reshape(shared, (*x.shape[:-3], heads, *x.shape[-2:]))


def default_scale(depth: int) -> float:
    """With no depth every score is 0, whatever the scale."""
    return 1 / math.sqrt(depth or 1)


def score_steps(
    q: Value, masks: Sequence[Value], scale: float | None, softcap: float
) -> tuple[list[Step], list[Value]]:
    """The steps that scale, cap and mask the scores, and their operands."""

    def number(value: float) -> Value:
        return creation.scalar(q.graph, value, dtypes.widened(q.dtype))

    scale = default_scale(q.graph.guards.fix(q.shape[-1])) if scale is None else scale
    multiply = Step(elementwise.multiply.op, 0, 1)
    steps, operands = [multiply], [number(scale / softcap if softcap else scale)]
    if softcap:
        steps += [Step(elementwise.tanh.op, 0, 0), multiply]
        operands.append(number(softcap))
    for mask in masks:
        if mask.dtype == dtypes.bool_:
            steps.append(Step(elementwise.WHERE, 1, 2))
            operands += [mask, number(-math.inf)]
        else:
            common_type("the mask of attention", [mask], dtypes.FLOATS)
            steps.append(Step(elementwise.add.op, 0, 1))
            operands.append(mask)
    return steps, operands


def attention(
    q: Value,
    k: Value,
    v: Value,
    *masks: Value,
    scale: float | None = None,
    causal: bool = False,
    softcap: float = 0,
) -> Value:
    """Scaled dot-product attention on (..., heads, length, depth).

    Keys and values may have fewer heads than the queries. A mask is added to the scores or, if it
    is bool, is true where a query may attend. With `causal`, the last query sees the last key.
    `softcap` bounds the scores with tanh before the masks. A query that may attend nowhere gives
    zeros.
    """
    if q.rank >= 3:
        k, v = share_heads(k, q.shape[-3]), share_heads(v, q.shape[-3])
    if causal:
        newest = creation.iota(q.graph, q.shape[-2])[:, None] + (k.shape[-2] - q.shape[-2])
        masks = (*masks, creation.iota(q.graph, k.shape[-2]) <= newest)
    return attention_with_steps(q, k, v, *score_steps(q, masks, scale, softcap), zero_masked=True)


def rotary_embedding(x: Value, cos: Value, sin: Value, *, interleaved: bool = False) -> Value:
    """Rotate pairs along the last axis, one for each entry on the last axis of `cos` and `sin`.

    A pair is two neighbours if `interleaved`, else one element from each half of the rotated part.
    """
    half, depth = cos.shape[-1], x.shape[-1]
    turned, rest = views.split(x, [2 * half, depth - 2 * half], -1)
    axis = -1 if interleaved else -2
    pairs = views.reshape(turned, (*x.shape[:-1], *((half, 2) if interleaved else (2, half))))
    signs = x.graph.table([-1, 1] if interleaved else [[-1], [1]], x.dtype)
    partners = views.slice_axis(pairs, axis, None, None, -1)
    cos, sin = views.expand_dims(cos, axis), views.expand_dims(sin, axis)
    return views.concat(
        [views.reshape(pairs * cos + partners * sin * signs, turned.shape), rest], -1
    )
