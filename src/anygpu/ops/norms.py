"""Softmax and the normalisations."""

from typing import Any

import numpy as np

from anygpu.errors import InputError
from anygpu.ir import dtypes
from anygpu.ir.dtypes import Array
from anygpu.ir.graph import Kind, Op, Value
from anygpu.ops import elementwise, views
from anygpu.ops._checks import Axes, axes_of, common_type
from anygpu.ops.reductions import reduce_max, reduce_mean, reduce_sum


def _softmax(x: Array, axes: tuple[int, ...], log: bool) -> Any:
    shifted = x - x.max(axes, keepdims=True, initial=-np.inf)
    total = np.exp(shifted).sum(axes, np.float64, keepdims=True)
    return shifted - np.log(total) if log else np.exp(shifted) / total


def _decompose_softmax(x: Value, axes: tuple[int, ...], log: bool) -> Value:
    shifted = x - reduce_max(x, axes, keepdims=True)
    total = reduce_sum(elementwise.exp(shifted), axes, keepdims=True)
    return shifted - elementwise.log(total) if log else elementwise.exp(shifted) / total


def _normalize(x: Array, axes: tuple[int, ...], epsilon: float, center: bool) -> Any:
    if x.size == 0:
        return x
    wide = x.astype(np.float64)
    wide = wide - wide.mean(axes, keepdims=True) if center else wide
    return wide / np.sqrt((wide * wide).mean(axes, keepdims=True) + epsilon)


def _decompose_normalize(x: Value, axes: tuple[int, ...], epsilon: float, center: bool) -> Value:
    x = x - reduce_mean(x, axes, keepdims=True) if center else x
    return x / elementwise.sqrt(reduce_mean(x * x, axes, keepdims=True) + epsilon)


SOFTMAX = Op("softmax", Kind.KERNEL, _softmax, _decompose_softmax)
NORMALIZE = Op("normalize", Kind.KERNEL, _normalize, _decompose_normalize)


def softmax(x: Value, axes: Axes = -1, *, log: bool = False) -> Value:
    """With `log`, its logarithm, which does not underflow."""
    dtype = common_type("softmax", [x], dtypes.FLOATS)
    return x.graph.add(SOFTMAX, [x], dtype, x.shape, axes=axes_of(axes, x.rank), log=log)


def normalize(
    x: Value, axes: Axes = -1, *, epsilon: float = 1e-5, center: bool = True, rescale: bool = True
) -> Value:
    """Over `axes`, `center` subtracts the mean, and `rescale` then makes the mean square 1."""
    dtype = common_type("normalize", [x], dtypes.FLOATS)
    if not rescale:
        return x - reduce_mean(x, axes, keepdims=True) if center else x
    attrs = {"axes": axes_of(axes, x.rank), "epsilon": epsilon, "center": center}
    return x.graph.add(NORMALIZE, [x], dtype, x.shape, **attrs)


def _affine(x: Value, scale: Value | None, bias: Value | None) -> Value:
    x = x if scale is None else x * scale
    return x if bias is None else x + bias


def per_channel(vector: Value, like: Value) -> Value:
    """A vector, shaped to broadcast along axis 1 of `like`."""
    return views.reshape(vector, (-1,) + (1,) * (like.rank - 2))


def layer_norm(
    x: Value,
    scale: Value | None = None,
    bias: Value | None = None,
    *,
    axes: Axes = -1,
    epsilon: float = 1e-5,
) -> Value:
    """`normalize`, times `scale`, plus `bias`. Those broadcast."""
    return _affine(normalize(x, axes, epsilon=epsilon), scale, bias)


def rms_norm(
    x: Value, scale: Value | None = None, *, axes: Axes = -1, epsilon: float = 1e-5
) -> Value:
    """`normalize` without centring, times `scale`."""
    return _affine(normalize(x, axes, epsilon=epsilon, center=False), scale, None)


def group_norm(
    x: Value,
    groups: int,
    scale: Value | None = None,
    bias: Value | None = None,
    *,
    epsilon: float = 1e-5,
) -> Value:
    """Normalise each group of channels (axis 1). `scale` and `bias` have one entry a channel."""
    grouped = views.reshape(x, (x.shape[0], groups, x.shape[1] // groups, *x.shape[2:]))
    y = views.reshape(normalize(grouped, range(2, grouped.rank), epsilon=epsilon), x.shape)
    return _affine(y, *(None if v is None else per_channel(v, x) for v in (scale, bias)))


def moments(x: Value, axes: Axes) -> tuple[Value, Value]:
    """The mean and the variance, in float32 at least, with the axes kept."""
    wide = elementwise.cast(x, dtypes.widened(x.dtype))
    mean = reduce_mean(wide, axes, keepdims=True)
    return mean, reduce_mean((wide - mean) ** 2, axes, keepdims=True)


def statistic(parameter: Value, x: Value) -> Value:
    """A parameter of a batch norm, in float32 at least, shaped to broadcast against `x`."""
    if x.rank < 2 or parameter.rank not in (1, x.rank):
        raise InputError(f"a parameter of {list(parameter.shape)} does not fit {list(x.shape)}")
    parameter = elementwise.cast(parameter, dtypes.widened(x.dtype))
    return parameter if parameter.rank == x.rank else per_channel(parameter, x)


def shared_axes(parameter: Value, x: Value) -> list[int]:
    """The axes of `x` along which a parameter of a batch norm does not vary."""
    shape = statistic(parameter, x).shape
    padded = (1,) * (x.rank - len(shape)) + shape
    return [axis for axis, size in enumerate(padded) if x.graph.guards.equal(size, 1)]


def batch_norm(
    x: Value, scale: Value, bias: Value, mean: Value, variance: Value, *, epsilon: float = 1e-5
) -> Value:
    """Normalise with given statistics.

    Each parameter has one entry a channel (axis 1), or has the rank of `x` and broadcasts.
    """
    scale, bias, mean, variance = (statistic(each, x) for each in (scale, bias, mean, variance))
    factor = scale / elementwise.sqrt(variance + epsilon)
    shift = bias - mean * factor
    return x * elementwise.cast(factor, x.dtype) + elementwise.cast(shift, x.dtype)


def batch_norm_training(
    x: Value, scale: Value, bias: Value, *, epsilon: float = 1e-5
) -> tuple[Value, Value, Value]:
    """`batch_norm` by the batch's own mean and biased variance, which come second and third.

    They have the shape of `scale`, and are float32 at least.
    """
    mean, variance = (views.reshape(v, scale.shape) for v in moments(x, shared_axes(scale, x)))
    return batch_norm(x, scale, bias, mean, variance, epsilon=epsilon), mean, variance


def lp_normalize(x: Value, axes: Axes = -1, *, p: float = 2, epsilon: float = 0) -> Value:
    """Divide by the p-norm over `axes`, or by `epsilon` if that is larger. Zeros stay zeros."""
    norm = reduce_sum(elementwise.absolute(x) ** p, axes, keepdims=True) ** (1 / p)
    norm = elementwise.maximum(norm, epsilon) if epsilon else norm
    return elementwise.where(elementwise.equal(norm, 0), 0, x / norm)


def local_mean(
    x: Value, size: int, across_channels: bool, power: int, *, mirrored: bool = False
) -> Value:
    """The mean power around each element. An even window reaches further ahead, or behind."""
    if size < 1 or x.rank < (2 if across_channels else 3):
        raise InputError(f"no neighbourhood of {size} fits {list(x.shape)}")
    n, x = (1, views.move_axis(x, 1, -1)) if across_channels else (x.rank - 2, x)
    before = size // 2 if mirrored else (size - 1) // 2
    padded = views.pad(x, [(before, size - 1 - before)] * n)
    mean = reduce_mean(views.windows(padded, [size] * n, [1] * n, [1] * n) ** power, range(-n, 0))
    return views.move_axis(mean, -1, 1) if across_channels else mean


def local_response_norm(
    x: Value,
    size: int,
    *,
    alpha: float = 1e-4,
    beta: float = 0.75,
    bias: float = 1.0,
    across_channels: bool = True,
) -> Value:
    """`x / (bias + alpha * m) ** beta`, where `m` is the mean square of the neighbours.

    Those are `size` channels, or else a window of `size` on each spatial axis.
    """
    return x / (bias + alpha * local_mean(x, size, across_channels, 2)) ** beta
