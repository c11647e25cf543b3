"""Losses that compare a prediction with its target, element by element."""

from anygpu import ops
from anygpu.errors import UnsupportedError
from anygpu.ir import dtypes
from anygpu.ir.graph import Value
from anygpu.ops.indexing import wrap_index
from anygpu.torch.lowerings.operands import floating, promote
from anygpu.torch.lowerings.registry import aten, lowering

NONE, MEAN, SUM = range(3)

_LEAST_LOG = -100  # at which binary cross-entropy cuts its logarithms off
_LEAST_VARIANCE = 1e-12  # by which its gradient divides


def reduced(losses: Value, reduction: int) -> Value:
    if reduction == NONE:
        return losses
    return ops.reduce_mean(losses) if reduction == MEAN else ops.reduce_sum(losses)


def required(x: Value, holds: Value, fault: str) -> Value:
    """`x`, from a run that fails with this message unless the condition holds everywhere."""
    return x + ops.cast(wrap_index(ops.cast(~holds, dtypes.int32), 1, fault), x.dtype)


def _reals(*operands: Value) -> list[Value]:
    dtype = promote(*operands)
    if dtype not in dtypes.FLOATS:
        raise UnsupportedError(f"losses are not defined on {dtype}")
    return [ops.cast(x, floating(dtype)) for x in operands]


def _chained(slopes: Value, grad: Value, x: Value, reduction: int) -> Value:
    grad = ops.cast(grad, slopes.dtype)
    return slopes * (grad / x.size if reduction == MEAN else grad)


def _weighted(x: Value, weight: Value | None) -> Value:
    return x if weight is None else x * ops.cast(weight, x.dtype)


@lowering(aten.mse_loss)
def mse(x: Value, target: Value, reduction: int = MEAN) -> Value:
    return reduced(ops.squared_difference(*_reals(x, target)), reduction)


@lowering(aten.mse_loss_backward)
def mse_backward(grad: Value, x: Value, target: Value, reduction: int) -> Value:
    return _chained(2 * ops.subtract(*_reals(x, target)), grad, x, reduction)


@lowering(aten.smooth_l1_loss)
def smooth_l1(x: Value, target: Value, reduction: int = MEAN, beta: float = 1) -> Value:
    if beta < 0:
        raise UnsupportedError(f"its beta {beta} is negative")
    error = ops.absolute(ops.subtract(*_reals(x, target)))
    return reduced(ops.where(error < beta, 0.5 * error**2 / beta, error - 0.5 * beta), reduction)


@lowering(aten.smooth_l1_loss_backward)
def smooth_l1_backward(grad: Value, x: Value, target: Value, reduction: int, beta: float) -> Value:
    error = ops.subtract(*_reals(x, target))
    slopes = ops.where(ops.absolute(error) < beta, error / beta, ops.sign(error))
    return _chained(slopes, grad, x, reduction)


@lowering(aten.huber_loss)
def huber(x: Value, target: Value, reduction: int = MEAN, delta: float = 1) -> Value:
    if delta <= 0:
        raise UnsupportedError(f"its delta {delta} is not positive")
    error = ops.absolute(ops.subtract(*_reals(x, target)))
    near = ops.minimum(error, delta)
    return reduced(near * (error - 0.5 * near), reduction)


@lowering(aten.huber_loss_backward)
def huber_backward(grad: Value, x: Value, target: Value, reduction: int, delta: float) -> Value:
    return _chained(ops.clip(ops.subtract(*_reals(x, target)), -delta, delta), grad, x, reduction)


@lowering(aten.soft_margin_loss)
def soft_margin(x: Value, target: Value, reduction: int = MEAN) -> Value:
    return reduced(ops.softplus(-ops.multiply(*_reals(x, target))), reduction)


@lowering(aten.soft_margin_loss_backward)
def soft_margin_backward(grad: Value, x: Value, target: Value, reduction: int) -> Value:
    x, target = _reals(x, target)
    return _chained(-target * ops.sigmoid(-target * x), grad, x, reduction)


@lowering(aten.binary_cross_entropy)
def cross_entropy(
    x: Value, target: Value, weight: Value | None = None, reduction: int = MEAN
) -> Value:
    if x.dtype != target.dtype:
        raise UnsupportedError(f"it compares {x.dtype} with {target.dtype}")
    x, target = _reals(x, target)
    yes, no = (ops.maximum(each, _LEAST_LOG) for each in (ops.log(x), ops.log1p(-x)))
    valid = (ops.minimum(x, target) >= 0) & (ops.maximum(x, target) <= 1)
    fault = "binary_cross_entropy: all elements of input and target should be between 0 and 1"
    losses = required((target - 1) * no - target * yes, valid, fault)
    return reduced(_weighted(losses, weight), reduction)


@lowering(aten.binary_cross_entropy_backward)
def cross_entropy_backward(
    grad: Value, x: Value, target: Value, weight: Value | None = None, reduction: int = MEAN
) -> Value:
    x, target = _reals(x, target)
    slopes = (x - target) / ops.maximum((1 - x) * x, _LEAST_VARIANCE)
    return _chained(_weighted(slopes, weight), grad, x, reduction)


@lowering(aten.binary_cross_entropy_with_logits)
def cross_entropy_with_logits(
    x: Value,
    target: Value,
    weight: Value | None = None,
    positive_weight: Value | None = None,
    reduction: int = MEAN,
) -> Value:
    x, target = _reals(x, target)
    surprise = ops.softplus(-x)
    if positive_weight is not None:
        surprise = surprise * ((ops.cast(positive_weight, x.dtype) - 1) * target + 1)
    return reduced(_weighted((1 - target) * x + surprise, weight), reduction)
