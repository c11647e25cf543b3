"""Finds softmax(f(q @ kᵀ)) @ v, where f is any chain of pointwise operations."""

from collections.abc import Sequence
from typing import NamedTuple

from anygpu.compiler.passes.algebra import MULTIPLY, factors, is_widening, with_base
from anygpu.ir import dtypes
from anygpu.ir.graph import Kind, Value
from anygpu.ir.rewrite import origins, rewrite
from anygpu.kernels.attention.heads import DEEPEST_HEAD
from anygpu.kernels.problem import base_of
from anygpu.ops import attend, creation, elementwise, matrix, norms, views
from anygpu.ops.attend import Step
from anygpu.ops.elementwise import constant_number

_LONGEST_CHAIN = 8
_MOST_TENSORS = 3  # besides q, k, v and the result, so that the kernel binds 8 buffers at most


class _Scores(NamedTuple):
    product: Value
    steps: tuple[Step, ...]
    operands: tuple[Value, ...]


def _keeps_rows(value: Value) -> bool:
    return value.op is views.RESHAPE and value.shape[-1:] == value.inputs[0].shape[-1:]


def _scores(value: Value, depth: int = 0) -> _Scores | None:
    if value.op is matrix.MATMUL:
        return _Scores(value, (), ())
    if depth > _LONGEST_CHAIN or value.dtype not in dtypes.FLOATS:
        return None
    if _keeps_rows(value) or is_widening(value):
        return _scores(value.inputs[0], depth + 1)
    if value.op.kind is not Kind.POINTWISE or value.attrs:
        return None
    for position, x in enumerate(value.inputs):
        if found := _scores(x, depth + 1):
            others = value.inputs[:position] + value.inputs[position + 1 :]
            step = Step(value.op, position, len(others))
            return _Scores(found.product, (*found.steps, step), found.operands + others)
    return None


def _weights(value: Value) -> tuple[Value, bool] | None:
    """The softmax behind `value`, and whether its NaNs were replaced with zeros."""
    zeroed = False
    while value.op is not norms.SOFTMAX:
        if _keeps_rows(value) or (value.op is elementwise.CAST and value.dtype in dtypes.FLOATS):
            value = value.inputs[0]
        elif (
            value.op is elementwise.WHERE
            and value.inputs[0].op is elementwise.is_nan.op
            and value.inputs[0].inputs[0] is value.inputs[2]
            and constant_number(value.inputs[1]) == 0
        ):
            value, zeroed = value.inputs[2], True
        else:
            return None
        if value.dtype not in dtypes.FLOATS:
            return None
    return (value, zeroed) if value.attrs == {"axes": (value.rank - 1,), "log": False} else None


def _unscaled(operand: Value) -> tuple[Value, float]:
    """Without its scale an operand stays a view, and needs no kernel of its own."""
    base = base_of(operand)
    parts = factors(base)
    x, view = parts.single(), operand
    while view is not base and view.op is not views.PAD:
        view = view.inputs[0]
    if x is None or x.shape != base.shape or view is not base:
        return operand, 1.0
    return with_base(operand, x), parts.coefficient


def _attention(value: Value) -> Value | None:
    if value.op is not matrix.MATMUL or value.dtype not in dtypes.FLOATS - {dtypes.float64}:
        return None
    weights, v = value.inputs
    softmax = _weights(weights)
    scores = _scores(softmax[0].inputs[0]) if softmax else None
    if softmax is None or scores is None:
        return None

    (q, q_scale), (k, k_scale) = map(_unscaled, scores.product.inputs)
    if is_widening(v) and v.inputs[0].dtype == q.dtype:  # PyTorch's export of float16 does this
        v = v.inputs[0]
    depths = (q.shape[-1], v.shape[-1])
    if (
        q.dtype != v.dtype
        or q.shape[-2] != weights.shape[-2]
        or not all(isinstance(depth, int) and 0 < depth <= DEEPEST_HEAD for depth in depths)
        or sum(constant_number(x) is None for x in scores.operands) > _MOST_TENSORS
    ):
        return None

    steps, operands = scores.steps, [views.reshape(x, weights.shape) for x in scores.operands]
    if q_scale * k_scale != 1:
        steps = (Step(MULTIPLY, 0, 1), *steps)
        operands.insert(0, creation.scalar(value.graph, q_scale * k_scale, dtypes.float32))
    q, k = (views.reshape(x, (*weights.shape[:-2], *x.shape[-2:])) for x in (q, k))
    with value.graph.origin(origins(value, [*scores.product.inputs, v, *scores.operands])):
        keys = matrix.swap_last(k)
        y = attend.attention_with_steps(
            q, keys, v, steps, operands, zero_masked=softmax[1], zero_nan=softmax[1]
        )
        return elementwise.cast(y, value.dtype)


def recognise_attention(outputs: Sequence[Value]) -> list[Value]:
    return rewrite(outputs, _attention)
