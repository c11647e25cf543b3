"""Quantised operators. Integer products are exact, in int32."""

from collections.abc import Sequence

from anygpu import ops
from anygpu.errors import InputError
from anygpu.ir import dtypes
from anygpu.ir.graph import Value
from anygpu.onnx import host
from anygpu.onnx.operators.convolution import Convolving
from anygpu.onnx.registry import grouped, operator
from anygpu.ops._checks import axis_of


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
def dynamic_quantize(x: Value) -> Sequence[Value | None]:
    return ops.dynamic_quantize(x)


@operator("MatMulInteger")
def matmul_integer(
    a: Value, b: Value, a_zero: Value | None = None, b_zero: Value | None = None
) -> Value:
    return ops.matmul_integer(a, b, a_zero, b_zero)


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
    operands = ops.Quantized(a, a_scale, a_zero), ops.Quantized(b, b_scale, b_zero)
    return ops.quantized_matmul(*operands, y_scale, y_zero)


@operator("ConvInteger")
@grouped
def conv_integer(
    x: Value, w: Value, x_zero: Value | None = None, w_zero: Value | None = None, *, how: Convolving
) -> Value:
    w, geometry = how.fit(x, w)
    return ops.conv_integer(x, w, x_zero, w_zero, **geometry)


@operator("QLinearConv")
@operator("QLinearConv", domain="com.microsoft")
@grouped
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
    how: Convolving,
    channels_last: int = 0,
) -> Value:
    x = ops.move_axis(x, -1, 1) if channels_last else x
    w, geometry = how.fit(x, w)
    operands = ops.Quantized(x, x_scale, x_zero), ops.Quantized(w, w_scale, w_zero)
    y = ops.quantized_conv(*operands, y_scale, y_zero, bias, **geometry)
    return ops.move_axis(y, 1, -1) if channels_last else y
