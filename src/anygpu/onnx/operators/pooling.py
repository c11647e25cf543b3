"""Pooling."""

from typing import TypedDict

from anygpu import ops
from anygpu.ir import sizes
from anygpu.ir.graph import Value
from anygpu.onnx import host
from anygpu.onnx.operators.convolution import Ints, Widths, explicit_padding, padding_of
from anygpu.onnx.registry import Context, operator
from anygpu.ops.convolution import per_axis


class _Window(TypedDict):
    stride: Ints | int
    padding: Widths
    dilation: Ints | int
    ceil_mode: bool


def _window(
    x: Value, kernel: Ints, auto_pad: str, pads: Ints, strides: Ints, dilations: Ints, ceil: int
) -> _Window:
    padding = padding_of(x, kernel, auto_pad, pads, strides, dilations)
    return _Window(
        stride=strides or 1, padding=padding, dilation=dilations or 1, ceil_mode=bool(ceil)
    )


def _column_major(index: Value, x: Value) -> Value:
    """Flat indices into `x` as they would be with its spatial axes reversed."""
    spatial = x.shape[2:]
    result = index - ops.fmod(index, sizes.product(spatial))
    for axis, (size, stride) in enumerate(zip(spatial, sizes.dense_strides(spatial), strict=True)):
        result = result + ops.fmod(index / stride, size) * sizes.product(spatial[:axis])
    return result


@operator("MaxPool")
def max_pool(
    x: Value,
    *,
    context: Context,
    kernel_shape: Ints,
    auto_pad: str = "NOTSET",
    ceil_mode: int = 0,
    dilations: Ints = (),
    pads: Ints = (),
    storage_order: int = 0,
    strides: Ints = (),
) -> list[Value]:
    window = _window(x, kernel_shape, auto_pad, pads, strides, dilations, ceil_mode)
    y = ops.max_pool(x, kernel_shape, **window)
    if context.outputs == 1:
        return [y]
    index = ops.max_pool_indices(x, kernel_shape, **window)
    return [y, _column_major(index, x) if storage_order else index]


@operator("AveragePool")
def average_pool(
    x: Value,
    *,
    kernel_shape: Ints,
    auto_pad: str = "NOTSET",
    ceil_mode: int = 0,
    count_include_pad: int = 0,
    dilations: Ints = (),
    pads: Ints = (),
    strides: Ints = (),
) -> Value:
    window = _window(x, kernel_shape, auto_pad, pads, strides, dilations, ceil_mode)
    return ops.average_pool(x, kernel_shape, count_padding=bool(count_include_pad), **window)


@operator("LpPool", since=2)
def lp_pool(
    x: Value,
    *,
    kernel_shape: Ints,
    auto_pad: str = "NOTSET",
    ceil_mode: int = 0,
    dilations: Ints = (),
    p: int = 2,
    pads: Ints = (),
    strides: Ints = (),
) -> Value:
    window = _window(x, kernel_shape, auto_pad, pads, strides, dilations, ceil_mode)
    return ops.lp_pool(x, kernel_shape, p, **window)


@operator("GlobalAveragePool")
def global_average_pool(x: Value) -> Value:
    return ops.reduce_mean(x, range(2, x.rank), keepdims=True)


@operator("GlobalMaxPool")
def global_max_pool(x: Value) -> Value:
    return ops.reduce_max(x, range(2, x.rank), keepdims=True)


@operator("GlobalLpPool", since=2)
def global_lp_pool(x: Value, *, p: int = 2) -> Value:
    return ops.reduce_sum(ops.absolute(x) ** p, range(2, x.rank), keepdims=True) ** (1 / p)


@operator("MaxUnpool")
def max_unpool(
    x: Value,
    indices: Value,
    output_shape: Value | None = None,
    *,
    kernel_shape: Ints,
    pads: Ints = (),
    strides: Ints = (),
) -> Value:
    n = x.rank - 2
    kernel, steps = per_axis("kernel_shape", kernel_shape, n), per_axis("strides", strides or 1, n)
    axes = zip(x.shape[2:], kernel, steps, explicit_padding(pads, n), strict=True)
    shape = (*x.shape[:2], *((size - 1) * s + k - a - b for size, k, s, (a, b) in axes))
    shape = shape if output_shape is None else host.sizes_of(output_shape)
    return ops.max_unpool(x, indices, shape)
