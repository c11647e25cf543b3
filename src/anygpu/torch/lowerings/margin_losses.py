"""Hinge losses between the scores of the right classes and those of the others."""

from typing import Any

from torch import Tensor

from anygpu import ops
from anygpu.errors import UnsupportedError
from anygpu.ir import dtypes
from anygpu.ir.graph import Value
from anygpu.ops.creation import positions
from anygpu.ops.indexing import take, take_along
from anygpu.torch.lowerings.elementwise_losses import MEAN, NONE, reduced, required
from anygpu.torch.lowerings.operands import checked_index, filled, wide
from anygpu.torch.lowerings.registry import aten, lowering


def _rows(x: Value) -> Value:
    """As [samples, classes]."""
    return ops.reshape(x, (1,) * (2 - x.rank) + x.shape)


def _per_score(grad: Value, scores: Value, reduction: int) -> Value:
    """The gradient of each sample's sum over its classes."""
    samples, classes = scores.shape
    grad = ops.reshape(wide(grad), (samples if reduction == NONE else 1, 1))
    return grad / (scores.size if reduction == MEAN else classes)


def _like_scores(grad: Tensor, x: Tensor, *_: Any) -> Tensor:
    return x.new_empty(x.shape)


def _hinges(
    scores: Value, target: Value, margin: float, weights: Value | None
) -> tuple[Value, Value, Value]:
    """By how much each wrong class is too near, which class is right, and its weight."""
    right = checked_index(ops.reshape(target, (scores.shape[0], 1)), scores.shape[1])
    is_right = ops.equal(positions(scores, 1), right)
    excess = margin - take_along(scores, right, 1) + scores
    weight = filled(scores, 1, ()) if weights is None else take(wide(weights), right, 0)
    return ops.where(~is_right & (excess > 0), excess, 0), is_right, weight


def _margin_like(x: Tensor, target: Tensor, *settings: Any) -> Tensor:
    """PyTorch's meta kernel refuses a target with no axes, and squeezes by the scores."""
    losses: Tensor = aten.multi_margin_loss(x, target if target.dim() else target[None], *settings)
    is_reduced = len(settings) < 4 or settings[3] != NONE
    return losses.new_empty(() if is_reduced else target.shape)


@lowering(aten.multi_margin_loss.default, results=_margin_like)
def multi_margin(
    x: Value,
    target: Value,
    power: float = 1,
    margin: float = 1,
    weights: Value | None = None,
    reduction: int = MEAN,
) -> Value:
    excess, _, weight = _hinges(_rows(wide(x)), target, margin, weights)
    losses = ops.reduce_mean(excess**power * weight, 1)
    return reduced(ops.reshape(losses, target.shape), reduction)


@lowering(aten.multi_margin_loss_backward.default, results=_like_scores)
def multi_margin_backward(
    grad: Value,
    x: Value,
    target: Value,
    power: float,
    margin: float,
    weights: Value | None = None,
    reduction: int = MEAN,
) -> Value:
    scores = _rows(wide(x))
    excess, is_right, weight = _hinges(scores, target, margin, weights)
    slopes = ops.sign(excess) if power == 1 else 2 * excess
    slopes = ops.where(is_right, -ops.reduce_sum(slopes, 1, keepdims=True), slopes)
    return ops.reshape(slopes * weight * _per_score(grad, scores, reduction), x.shape)


def _labels(scores: Value, target: Value) -> Value:
    """How often each class is listed before its sample's first -1."""
    if target.dtype != dtypes.int64:
        raise UnsupportedError(f"its target is {target.dtype}")
    target, classes = _rows(target), scores.shape[1]
    valid = (target >= -1) & (target < classes)
    target = required(ops.cast(target, dtypes.int32), valid, "a target class is out of range")
    end = ops.reduce_min(ops.where(target < 0, positions(target, 1), classes), 1, keepdims=True)
    listed = ops.cast(positions(target, 1) < end, scores.dtype)
    index = ops.clip(target, 0, classes - 1)
    return ops.scatter_elements(filled(scores, 0), index, listed, 1, reduction="add")


def _pairs(scores: Value, labels: Value) -> tuple[Value, Value]:
    """For each right and wrong class: by how much they are too near, and how often that counts."""
    excess = 1 - scores[:, :, None] + scores[:, None, :]
    counts = ops.where((excess > 0) & (labels[:, None, :] <= 0), labels[:, :, None], 0)
    return ops.where(counts > 0, excess, 0), counts


def _multilabel_results(x: Tensor, target: Tensor, reduction: int) -> tuple[Tensor, Tensor]:
    """PyTorch's meta kernel gives a lone sample's loss an axis, and its real ones do not."""
    loss, is_target = aten.multilabel_margin_loss_forward(x, target, reduction)
    return loss if x.dim() > 1 else loss.reshape(()), is_target


@lowering(aten.multilabel_margin_loss_forward.default, results=_multilabel_results)
def multilabel_margin(x: Value, target: Value, reduction: int) -> tuple[Value, Value]:
    scores = _rows(wide(x))
    labels = _labels(scores, target)
    losses = ops.reduce_sum(ops.multiply(*_pairs(scores, labels)), (1, 2)) / scores.shape[1]
    losses = ops.reshape(losses, x.shape[:-1])
    return reduced(losses, reduction), ops.reshape(labels > 0, target.shape)


@lowering(aten.multilabel_margin_loss_backward.default, results=_like_scores)
def multilabel_margin_backward(
    grad: Value, x: Value, target: Value, reduction: int, is_target: Value
) -> Value:
    scores = _rows(wide(x))
    _, counts = _pairs(scores, _labels(scores, target))
    slopes = ops.reduce_sum(counts - ops.move_axis(counts, 1, 2), 1)
    return ops.reshape(slopes * _per_score(grad, scores, reduction), x.shape)
