"""Quantised operators. Integer products are exact, in int32."""

from anygpu import ops
from anygpu.errors import InputError
from anygpu.ir import dtypes
from anygpu.ir.graph import Value
from anygpu.onnx import host
from anygpu.onnx.operators import convolution
from anygpu.onnx.operators.convolution import Ints
from anygpu.onnx.registry import operator
from anygpu.ops._checks import axis_of
from anygpu.ops.elementwise import divide_exact
from anygpu.ops.quantization import centered, saturate


def spread(parameter: Value, x: Value, axis: int, block_size: int = 0) -> Value:
    """A scale or zero point for all of `x`, for each slice or for each block, to broadcast."""
    if parameter.rank <= 1 and x.graph.guards.equal(parameter.size, 1):
        return ops.reshape(parameter, ())
    axis = axis_of(axis, x.rank)
    if block_size:
        return ops.narrow(ops.repeat(parameter, block_size, axis), axis, 0, x.shape[axis])
    if parameter.rank != 1:
        raise InputError(f"a scale or zero point of {list(parameter.shape)} needs a block_size")
    return ops.reshape(parameter, (x.shape[axis], *(1,) * (x.rank - 1 - axis)))


def _spread_zero(zero: Value | None, x: Value, axis: int, block_size: int = 0) -> Value | None:
    return None if zero is None else spread(zero, x, axis, block_size)


def per_row(parameter: Value) -> Value:
    """A vector that belongs to the left operand of a product has an entry for each row."""
    return parameter[:, None] if parameter.rank == 1 and parameter.size != 1 else parameter


def requantize(total: Value, scale: Value, y_scale: Value, y_zero: Value) -> Value:
    """An int32 sum in units of `scale`, in the units and type of the output."""
    factor = divide_exact(scale, ops.cast(y_scale, dtypes.float32))
    return saturate(ops.cast(total, dtypes.float32) * factor, y_zero, y_zero.dtype)


@operator("QuantizeLinear")
@operator("QuantizeLinear", domain="com.microsoft")
def quantize_linear(
    x: Value,
    scale: Value,
    zero: Value | None = None,
    *,
    axis: int = 1,
    block_size: int = 0,
    output_dtype: int = 0,
    precision: int = 0,
    saturate: int = 1,  # concerns only 8-bit floats
) -> Value:
    if precision or scale.dtype not in dtypes.FLOATS:
        scale = ops.cast(scale, host.dtype_of(precision) if precision else dtypes.float32)
    scale, zero = spread(scale, x, axis, block_size), _spread_zero(zero, x, axis, block_size)
    return ops.quantize(x, scale, zero, host.dtype_of(output_dtype) if output_dtype else None)


@operator("DequantizeLinear")
@operator("DequantizeLinear", domain="com.microsoft")
def dequantize_linear(
    x: Value,
    scale: Value,
    zero: Value | None = None,
    *,
    axis: int = 1,
    block_size: int = 0,
    output_dtype: int = 0,
) -> Value:
    dtype = host.dtype_of(output_dtype) if output_dtype else scale.dtype
    scale = spread(ops.cast(scale, dtypes.widened(scale.dtype)), x, axis, block_size)
    return ops.cast(ops.dequantize(x, scale, _spread_zero(zero, x, axis, block_size)), dtype)


@operator("DynamicQuantizeLinear")
def dynamic_quantize(x: Value) -> list[Value]:
    low, high = ops.minimum(ops.reduce_min(x), 0), ops.maximum(ops.reduce_max(x), 0)
    scale = ops.where(low < high, divide_exact(high - low, 255), 1)
    zero = saturate(divide_exact(-low, scale), None, dtypes.uint8)
    return [ops.quantize(x, scale, zero), scale, zero]


@operator("MatMulInteger")
def matmul_integer(
    a: Value, b: Value, a_zero: Value | None = None, b_zero: Value | None = None
) -> Value:
    return centered(a, None if a_zero is None else per_row(a_zero)) @ centered(b, b_zero)


@operator("QLinearMatMul")
def quantized_matmul(
    a: Value,
    a_scale: Value,
    a_zero: Value,
    b: Value,
    b_scale: Value,
    b_zero: Value,
    y_scale: Value,
    y_zero: Value,
) -> Value:
    scale = ops.cast(per_row(a_scale), dtypes.float32) * ops.cast(b_scale, dtypes.float32)
    return requantize(
        matmul_integer(a, b, a_zero, b_zero), scale, per_row(y_scale), per_row(y_zero)
    )


@operator("ConvInteger")
def conv_integer(
    x: Value,
    w: Value,
    x_zero: Value | None = None,
    w_zero: Value | None = None,
    *,
    auto_pad: str = "NOTSET",
    dilations: Ints = (),
    group: int = 1,
    kernel_shape: Ints = (),
    pads: Ints = (),
    strides: Ints = (),
) -> Value:
    return convolution.conv(
        centered(x, _spread_zero(x_zero, x, 1)),
        centered(w, _spread_zero(w_zero, w, 0)),
        auto_pad=auto_pad,
        dilations=dilations,
        group=group,
        kernel_shape=kernel_shape,
        pads=pads,
        strides=strides,
    )


@operator("QLinearConv")
@operator("QLinearConv", domain="com.microsoft")
def quantized_conv(
    x: Value,
    x_scale: Value,
    x_zero: Value,
    w: Value,
    w_scale: Value,
    w_zero: Value,
    y_scale: Value,
    y_zero: Value,
    bias: Value | None = None,
    *,
    auto_pad: str = "NOTSET",
    channels_last: int = 0,
    dilations: Ints = (),
    group: int = 1,
    kernel_shape: Ints = (),
    pads: Ints = (),
    strides: Ints = (),
) -> Value:
    total = conv_integer(
        ops.move_axis(x, -1, 1) if channels_last else x,
        w,
        x_zero,
        w_zero,
        auto_pad=auto_pad,
        dilations=dilations,
        group=group,
        kernel_shape=kernel_shape,
        pads=pads,
        strides=strides,
    )
    total = total if bias is None else total + spread(bias, total, 1)
    y = requantize(total, x_scale * spread(w_scale, total, 1), y_scale, y_zero)
    return ops.move_axis(y, 1, -1) if channels_last else y
