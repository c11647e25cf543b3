"""Pooling."""

from dataclasses import dataclass
from typing import TypedDict

from anygpu import ops
from anygpu.ir import sizes
from anygpu.ir.graph import Value
from anygpu.onnx import host
from anygpu.onnx.operators.convolution import Ints, Sliding, Widths, explicit_padding
from anygpu.onnx.registry import Context, grouped, operator
from anygpu.ops.convolution import per_axis


class _Window(TypedDict):
    kernel: Ints
    stride: Ints | int
    padding: Widths
    dilation: Ints | int
    ceil_mode: bool


@dataclass(frozen=True, kw_only=True)
class Pooling(Sliding):
    """The attributes of every kind of pool."""

    kernel_shape: Ints
    ceil_mode: int = 0

    def window(self, x: Value) -> _Window:
        return _Window(
            kernel=self.kernel_shape,
            stride=self.strides or 1,
            padding=self.padding(x, self.kernel_shape),
            dilation=self.dilations or 1,
            ceil_mode=bool(self.ceil_mode),
        )


def _column_major(index: Value, x: Value) -> Value:
    """Flat indices into `x` as they would be with its spatial axes reversed."""
    spatial = x.shape[2:]
    result = index - ops.fmod(index, sizes.product(spatial))
    for axis, (size, stride) in enumerate(zip(spatial, sizes.dense_strides(spatial), strict=True)):
        result = result + ops.fmod(index / stride, size) * sizes.product(spatial[:axis])
    return result


@operator("MaxPool")
@grouped
def max_pool(x: Value, *, context: Context, how: Pooling, storage_order: int = 0) -> list[Value]:
    window = how.window(x)
    y = ops.max_pool(x, **window)
    if context.outputs == 1:
        return [y]
    index = ops.max_pool_indices(x, **window)
    return [y, _column_major(index, x) if storage_order else index]


@operator("AveragePool")
@grouped
def average_pool(x: Value, *, how: Pooling, count_include_pad: int = 0) -> Value:
    return ops.average_pool(x, count_padding=bool(count_include_pad), **how.window(x))


@operator("LpPool", since=2)
@grouped
def lp_pool(x: Value, *, how: Pooling, p: int = 2) -> Value:
    return ops.lp_pool(x, p=p, **how.window(x))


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
