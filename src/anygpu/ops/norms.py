"""Softmax and the normalisations."""

from typing import Any

import numpy as np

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
    dtype = common_type("softmax", [x], dtypes.FLOATS)
    return x.graph.add(SOFTMAX, [x], dtype, x.shape, axes=axes_of(axes, x.rank), log=log)


def normalize(x: Value, axes: Axes = -1, *, epsilon: float = 1e-5, center: bool = True) -> Value:
    """Scale to a mean square of 1 over `axes`, after subtracting the mean if `center` is set."""
    dtype = common_type("normalize", [x], dtypes.FLOATS)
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
    return _affine(normalize(x, axes, epsilon=epsilon), scale, bias)


def rms_norm(
    x: Value, scale: Value | None = None, *, axes: Axes = -1, epsilon: float = 1e-5
) -> Value:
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


def batch_norm(
    x: Value, scale: Value, bias: Value, mean: Value, variance: Value, *, epsilon: float = 1e-5
) -> Value:
    """Normalise the channels (axis 1) with given statistics."""
    wide = dtypes.widened(x.dtype)
    scale, bias, mean, variance = (
        per_channel(elementwise.cast(vector, wide), x) for vector in (scale, bias, mean, variance)
    )
    factor = scale / elementwise.sqrt(variance + epsilon)
    shift = bias - mean * factor
    return x * elementwise.cast(factor, x.dtype) + elementwise.cast(shift, x.dtype)
