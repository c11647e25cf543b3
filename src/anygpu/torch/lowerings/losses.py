"""The negative log-likelihood, which cross-entropy ends in."""

from anygpu import ops
from anygpu.ir.graph import Value
from anygpu.ir.sizes import Size
from anygpu.ops.indexing import take, take_along
from anygpu.torch.lowerings.operands import checked_index, filled, wide
from anygpu.torch.lowerings.registry import aten, lowering

_NONE, _MEAN = 0, 1


def _targets(
    x: Value, target: Value, weights: Value | None, ignored: Size
) -> tuple[int, Value, Value, Value]:
    """The axis of the classes and, shaped to broadcast, each class, its weight and if it counts."""
    axis = min(x.rank - 1, 1)
    target = ops.reshape(target, (*x.shape[:axis], 1, *x.shape[axis + 1 :]))
    counts = ops.not_equal(target, filled(target, ignored, ()))
    chosen = checked_index(ops.where(counts, target, 0), x.shape[axis])
    weight = filled(wide(x), 1, ()) if weights is None else take(wide(weights), chosen, 0)
    return axis, chosen, weight, counts


@lowering(aten.nll_loss_forward, aten.nll_loss2d_forward)
def nll_loss(
    x: Value, target: Value, weights: Value | None, reduction: int, ignored: Size
) -> tuple[Value, Value]:
    axis, chosen, weight, counts = _targets(x, target, weights, ignored)
    losses = ops.where(counts, -take_along(wide(x), chosen, axis) * weight, 0)
    total = ops.reduce_sum(ops.where(counts, weight, 0))
    if reduction == _NONE:
        return ops.squeeze(losses, axis), filled(total, 0) if axis else total
    return ops.reduce_sum(losses) / (total if reduction == _MEAN else 1), total


@lowering(aten.nll_loss_backward, aten.nll_loss2d_backward)
def nll_loss_backward(
    grad: Value,
    x: Value,
    target: Value,
    weights: Value | None,
    reduction: int,
    ignored: Size,
    total: Value,
) -> Value:
    axis, chosen, weight, counts = _targets(x, target, weights, ignored)
    grad = ops.reshape(wide(grad), chosen.shape if reduction == _NONE else ())
    grad = -weight * (grad / wide(total) if reduction == _MEAN else grad)
    return ops.where(counts & ops.equal(ops.creation.positions(x, axis), chosen), grad, 0)
