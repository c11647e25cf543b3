"""Arithmetic on quantised tensors. Integer products are exact, in int32."""

from typing import NamedTuple

from numpy.typing import DTypeLike

from anygpu.errors import InputError
from anygpu.ir import dtypes
from anygpu.ir.dtypes import DType
from anygpu.ir.graph import Value
from anygpu.ops import views
from anygpu.ops.convolution import Padding, PerAxis, conv
from anygpu.ops.elementwise import cast, divide_exact, maximum, minimum, where
from anygpu.ops.norms import per_channel
from anygpu.ops.pooling import average_pool
from anygpu.ops.quantization import centered, dequantize, quantize, saturate
from anygpu.ops.reductions import reduce_max, reduce_min


class Quantized(NamedTuple):
    """Integers that stand for `(values - zero_point) * scale`. `dequantize(*q)` computes that."""

    values: Value
    scale: Value
    zero_point: Value | None = None


def _result_type(x: Quantized, zero_point: Value | None) -> DType:
    return x.values.dtype if zero_point is None else zero_point.dtype


def _per_row(parameter: Value) -> Value:
    """A vector that belongs to the left operand of a product has an entry for each row."""
    return parameter[:, None] if parameter.rank == 1 and parameter.size != 1 else parameter


def requantize(
    total: Value, unit: Value, scale: Value, zero_point: Value | None, dtype: DType
) -> Value:
    """An int32 sum in units of `unit`, in the units and type of the output."""
    factor = divide_exact(unit, cast(scale, dtypes.float32))
    return saturate(cast(total, dtypes.float32) * factor, zero_point, dtype)


def dynamic_quantize(x: Value, dtype: DTypeLike = "uint8") -> Quantized:
    """To uint8 or int8, with the one scale and zero point that just cover `x` and 0."""
    target = dtypes.as_dtype(dtype)
    if target not in (dtypes.uint8, dtypes.int8):
        raise InputError(f"dynamic_quantize gives uint8 or int8, and not {target}")
    low, high = minimum(reduce_min(x), 0), maximum(reduce_max(x), 0)
    scale = where(low < high, divide_exact(high - low, 255), 1)
    zero = saturate(divide_exact(-low, scale), None, dtypes.uint8)
    if target == dtypes.int8:
        zero = cast(cast(zero, dtypes.int32) - 128, target)
    return Quantized(quantize(x, scale, zero), scale, zero)


def matmul_integer(
    a: Value, b: Value, a_zero_point: Value | None = None, b_zero_point: Value | None = None
) -> Value:
    """The int32 product. A zero point may have an entry for each row of `a` or column of `b`."""
    a_zero_point = None if a_zero_point is None else _per_row(a_zero_point)
    return centered(a, a_zero_point) @ centered(b, b_zero_point)


def _product(a: Quantized, b: Quantized) -> tuple[Value, Value]:
    unit = cast(_per_row(a.scale), dtypes.float32) * cast(b.scale, dtypes.float32)
    return matmul_integer(a.values, b.values, a.zero_point, b.zero_point), unit


def matmul_to_float(a: Quantized, b: Quantized, bias: Value | None = None) -> Value:
    """The product in the type of the scales, which may be for each row of `a` or column of `b`."""
    y = cast(dequantize(*_product(a, b)), a.scale.dtype)
    return y if bias is None else y + bias


def quantized_matmul(
    a: Quantized, b: Quantized, scale: Value, zero_point: Value | None = None
) -> Value:
    """The product, quantised by `scale` and `zero_point`, which may be for each row."""
    zero_point = None if zero_point is None else _per_row(zero_point)
    return requantize(*_product(a, b), _per_row(scale), zero_point, _result_type(a, zero_point))


def conv_integer(
    x: Value,
    weights: Value,
    x_zero_point: Value | None = None,
    weights_zero_point: Value | None = None,
    *,
    stride: PerAxis = 1,
    padding: Padding = 0,
    dilation: PerAxis = 1,
    groups: int = 1,
) -> Value:
    """`conv` in int32. The weights may have a zero point for each output channel."""
    if weights_zero_point is not None:
        weights_zero_point = views.reshape(weights_zero_point, (-1,) + (1,) * (weights.rank - 1))
    x = centered(x, None if x_zero_point is None else per_channel(x_zero_point, x))
    weights = centered(weights, weights_zero_point)
    return conv(x, weights, stride=stride, padding=padding, dilation=dilation, groups=groups)


def quantized_conv(
    x: Quantized,
    weights: Quantized,
    scale: Value,
    zero_point: Value | None = None,
    bias: Value | None = None,
    *,
    stride: PerAxis = 1,
    padding: Padding = 0,
    dilation: PerAxis = 1,
    groups: int = 1,
) -> Value:
    """`conv`, quantised by `scale` and `zero_point`.

    The weights may have a scale and a zero point for each output channel. `bias` is int32, in
    units of the product of the operands' scales.
    """
    total = conv_integer(
        x.values,
        weights.values,
        x.zero_point,
        weights.zero_point,
        stride=stride,
        padding=padding,
        dilation=dilation,
        groups=groups,
    )
    total = total if bias is None else total + per_channel(bias, total)
    unit = cast(x.scale, dtypes.float32) * cast(per_channel(weights.scale, total), dtypes.float32)
    return requantize(total, unit, scale, zero_point, _result_type(x, zero_point))


def quantized_add(
    a: Quantized, b: Quantized, scale: Value, zero_point: Value | None = None
) -> Value:
    """The sum, quantised by `scale` and `zero_point`."""
    return quantize(dequantize(*a) + dequantize(*b), scale, zero_point, _result_type(a, zero_point))


def quantized_average_pool(
    x: Quantized,
    kernel: PerAxis,
    scale: Value,
    zero_point: Value | None = None,
    *,
    stride: PerAxis | None = None,
    padding: Padding = 0,
    dilation: PerAxis = 1,
    ceil_mode: bool = False,
    count_padding: bool = False,
) -> Value:
    """`average_pool`, quantised by `scale` and `zero_point`."""
    y = average_pool(
        dequantize(*x),
        kernel,
        stride=stride,
        padding=padding,
        dilation=dilation,
        ceil_mode=ceil_mode,
        count_padding=count_padding,
    )
    return quantize(y, scale, zero_point, _result_type(x, zero_point))
