"""Softmax and the normalisations, with their gradients."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from anygpu import ops
from anygpu.ir import sizes
from anygpu.ir.graph import Value
from anygpu.ir.sizes import Size
from anygpu.ops.norms import moments
from anygpu.torch.lowerings.operands import Operand, axes, count, filled, wide, with_axis
from anygpu.torch.lowerings.registry import aten, composite, lowering
from anygpu.torch.tracing.trace import trace_of

Gradients = tuple[Value | None, ...]


@lowering(aten._softmax)
def softmax(x: Value, dim: int, half_to_float: bool = False, *, log: bool = False) -> Value:
    return ops.reshape(ops.softmax(with_axis(wide(x)), dim, log=log), x.shape)


@lowering(aten._log_softmax)
def log_softmax(x: Value, dim: int, half_to_float: bool) -> Value:
    return softmax(x, dim, log=True)


@lowering(aten._softmax_backward_data)
def softmax_backward(grad: Value, y: Value, dim: int, input_dtype: object) -> Value:
    grad, y = wide(grad), wide(y)
    return y * (grad - ops.reduce_sum(grad * y, axes(y, dim), keepdims=True))


@lowering(aten._log_softmax_backward_data)
def log_softmax_backward(grad: Value, y: Value, dim: int, input_dtype: object) -> Value:
    grad, y = wide(grad), wide(y)
    return grad - ops.exp(y) * ops.reduce_sum(grad, axes(y, dim), keepdims=True)


def _masked(gradients: Sequence[Value], wanted: Sequence[bool]) -> Gradients:
    return tuple(x if asked else None for x, asked in zip(gradients, wanted, strict=True))


def _affine(x: Value, scale: Value | None, bias: Value | None = None) -> Value:
    x = x if scale is None else x * ops.cast(scale, x.dtype)
    return x if bias is None else x + ops.cast(bias, x.dtype)


def _through_normal(grad: Value, normal: Value, inverse: Value, over: Sequence[int]) -> Value:
    """The gradient of `x`, from that of `normal = (x - mean) * inverse`."""
    if count(grad, over) == 1:  # a fused multiply-add would leave the product's rounding error
        return grad * 0
    mean, slope = (ops.reduce_mean(v, over, keepdims=True) for v in (grad, grad * normal))
    return (grad - mean - normal * slope) * inverse


def _in_rows(x: Tensor, *rest: Any) -> tuple[Any, ...]:
    """The result always lies in rows, and only a copy transposes at the pace of memory."""
    return x.contiguous(), *rest


@lowering(aten.native_layer_norm, prepare=_in_rows)
def layer_norm(
    x: Value, shape: Sequence[Size], scale: Value | None, bias: Value | None, epsilon: float
) -> tuple[Value, Value, Value]:
    over = range(x.rank - len(shape), x.rank)
    mean, variance = moments(x, over)
    y = _affine(ops.normalize(wide(x), over, epsilon=epsilon), scale, bias)
    return y, mean, 1 / ops.sqrt(variance + epsilon)


@lowering(aten.native_layer_norm_backward)
def layer_norm_backward(
    grad: Value,
    x: Value,
    shape: Sequence[Size],
    mean: Value,
    inverse: Value,
    scale: Value | None,
    bias: Value | None,
    wanted: Sequence[bool],
) -> Gradients:
    outer, grad = x.rank - len(shape), wide(grad)
    mean, inverse = (
        ops.reshape(wide(v), x.shape[:outer] + (1,) * len(shape)) for v in (mean, inverse)
    )
    normal = (wide(x) - mean) * inverse
    of_x = _through_normal(_affine(grad, scale), normal, inverse, range(outer, x.rank))
    of_scale, of_bias = (ops.reduce_sum(v, range(outer)) for v in (grad * normal, grad))
    return _masked((of_x, of_scale, of_bias), wanted)


def _grouped(x: Value, groups: int) -> Value:
    return ops.reshape(x, (x.shape[0], groups, x.shape[1] // groups, sizes.product(x.shape[2:])))


@lowering(aten.native_group_norm)
def group_norm(
    x: Value, scale: Value | None, bias: Value | None, *settings: Any
) -> tuple[Value, Value, Value]:
    *_, groups, epsilon = settings
    rows = _grouped(wide(x), groups)
    mean, variance = moments(rows, (2, 3))
    inverse = 1 / ops.sqrt(variance + epsilon)
    normal = ops.reshape((rows - mean) * inverse, x.shape)
    y = _affine(normal, _per_channel(scale, x), _per_channel(bias, x))
    return y, ops.squeeze(mean, (2, 3)), ops.squeeze(inverse, (2, 3))


@lowering(aten.native_group_norm_backward)
def group_norm_backward(
    grad: Value, x: Value, mean: Value, inverse: Value, scale: Value | None, *settings: Any
) -> Gradients:
    *_, groups, wanted = settings
    grad, (mean, inverse) = wide(grad), (wide(v)[..., None, None] for v in (mean, inverse))
    normal = (_grouped(wide(x), groups) - mean) * inverse
    scaled = _grouped(_affine(grad, _per_channel(scale, x)), groups)
    of_x = ops.reshape(_through_normal(scaled, normal, inverse, (2, 3)), x.shape)
    products = (grad * ops.reshape(normal, x.shape), grad)
    return _masked((of_x, *(ops.reduce_sum(v, _but_channels(x)) for v in products)), wanted)


def _but_channels(x: Value) -> list[int]:
    return [0, *range(2, x.rank)]


def _per_channel(vector: Value | None, x: Value) -> Value | None:
    return None if vector is None else _spread(vector, x)


def _spread(vector: Value, x: Value) -> Value:
    return ops.reshape(vector, (x.shape[1], *(1,) * (x.rank - 2)))


@lowering(aten._native_batch_norm_legit_functional, varying=["momentum"])
def batch_norm(
    x: Value,
    scale: Value | None,
    bias: Value | None,
    running_mean: Value | None,
    running_variance: Value | None,
    training: bool,
    momentum: Operand,
    epsilon: float,
) -> tuple[Value, Value, Value, Value | None, Value | None]:
    """The result, the mean and the inverse deviation that it used, and the running statistics."""
    real, over = wide(x), _but_channels(x)
    if training:
        mean, variance = (ops.squeeze(v, over) for v in moments(x, over))
        share, samples = filled(mean, momentum, ()), filled(mean, count(x, over), ())
        running_mean, running_variance = (
            None if old is None else ops.cast(old, new.dtype) * (1 - share) + new * share
            for old, new in (
                (running_mean, mean),
                (running_variance, variance * (samples / (samples - 1))),
            )
        )
    else:
        assert running_mean is not None and running_variance is not None
        mean, variance = (ops.cast(v, real.dtype) for v in (running_mean, running_variance))
    inverse = 1 / ops.sqrt(variance + epsilon)
    factor = _affine(inverse, scale)
    shift = _affine(-mean * factor, None, bias)
    y = real * _spread(factor, x) + _spread(shift, x)
    return y, mean, inverse, running_mean, running_variance


@lowering(aten.native_batch_norm, aten._native_batch_norm_legit.default, varying=["momentum"])
def batch_norm_in_place(x: Value, scale: Value | None, bias: Value | None, *rest: Any) -> Any:
    results = batch_norm(x, scale, bias, *rest)
    for old, new in zip(rest[:2], results[3:], strict=True):
        if new is not None and new is not old:
            trace_of(x).overwrite(old, new)
    return results[:3]


@lowering(aten._native_batch_norm_legit.no_stats)
def batch_norm_without_statistics(
    x: Value, scale: Value | None, bias: Value | None, *rest: Any
) -> Any:
    return batch_norm(x, scale, bias, None, None, *rest)[:3]


@lowering(aten._native_batch_norm_legit_no_training)
def batch_norm_for_inference(*args: Any) -> Any:
    x, scale, bias, mean, variance, momentum, epsilon = args
    return batch_norm(x, scale, bias, mean, variance, False, momentum, epsilon)[:3]


@composite(aten._batch_norm_with_update.default)
def batch_norm_with_update(x: Tensor, *rest: Any) -> tuple[Tensor, ...]:
    """The last result is memory that cuDNN would reserve."""
    return *aten.native_batch_norm(x, *rest[:4], True, *rest[4:]), x.new_empty(0, dtype=torch.uint8)


@composite(aten.batch_norm_backward)
def batch_norm_backward_with_reserve(*args: Any) -> Any:
    return aten.native_batch_norm_backward(*args[:-1])


@lowering(aten.native_batch_norm_backward)
def batch_norm_backward(
    grad: Value,
    x: Value,
    scale: Value | None,
    running_mean: Value,
    running_variance: Value,
    mean: Value,
    inverse: Value,
    training: bool,
    epsilon: float,
    wanted: Sequence[bool],
) -> Gradients:
    grad, over = wide(grad), _but_channels(x)
    if not training:
        mean, inverse = running_mean, 1 / ops.sqrt(wide(running_variance) + epsilon)
    mean, inverse = (ops.cast(v, grad.dtype) for v in (mean, inverse))
    centred, factors = wide(x) - _spread(mean, x), (inverse, _affine(inverse, scale))
    inverse, factor = (_spread(each, x) for each in factors)
    of_x, *sums = ops.gradients.affine_norm_grads(grad, centred, inverse, factor, over, training)
    of_scale, of_bias = (ops.reshape(each, mean.shape) for each in sums)
    return _masked((of_x, of_scale, of_bias), wanted)
