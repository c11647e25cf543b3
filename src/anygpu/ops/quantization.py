"""Linear quantisation. Scales and zero points broadcast against the tensor."""

from numpy.typing import DTypeLike

from anygpu.ir import dtypes
from anygpu.ir.graph import Value
from anygpu.ops import views
from anygpu.ops._checks import common_type
from anygpu.ops.elementwise import cast, clip, divide_exact, rint, shift_right


def saturate(x: Value, zero_point: Value | None, dtype: DTypeLike) -> Value:
    """Round floats to even, add the zero point, and clamp to an integer type."""
    target, y = dtypes.as_dtype(dtype), rint(cast(x, dtypes.widened(x.dtype)))
    y = y if zero_point is None else y + cast(zero_point, y.dtype)
    # float32 cannot hold the largest int32, and would round it up and out of range.
    high = min(dtypes.highest(target), 2**31 - 128)
    return cast(clip(y, dtypes.lowest(target), high), target)


def quantize(
    x: Value, scale: Value, zero_point: Value | None = None, dtype: DTypeLike | None = None
) -> Value:
    """`x / scale + zero_point`, as `dtype`, or else as the zero point's type, or else as uint8.

    The quotient is rounded to the type of `scale` first, and then to the even integer.
    """
    wide = dtypes.widened(common_type("the scale of quantize", [scale], dtypes.FLOATS))
    quotient = cast(divide_exact(cast(x, wide), cast(scale, wide)), scale.dtype)
    if dtype is None:
        dtype = dtypes.uint8 if zero_point is None else zero_point.dtype
    return saturate(quotient, zero_point, dtype)


def centered(x: Value, zero_point: Value | None) -> Value:
    """`x - zero_point`, as int32."""
    common_type("a quantised tensor", [x], dtypes.INTEGERS)
    x = cast(x, dtypes.int32)
    return x if zero_point is None else x - cast(zero_point, dtypes.int32)


def dequantize(x: Value, scale: Value, zero_point: Value | None = None) -> Value:
    """`(x - zero_point) * scale`, in the type of `scale`."""
    wide = dtypes.widened(scale.dtype)
    return cast(cast(centered(x, zero_point), wide) * cast(scale, wide), scale.dtype)


def bit_fields(words: Value, bits: int) -> Value:
    """Split each unsigned word along a new last axis, from its lowest bits."""
    shifts = words.graph.constant(range(0, 8 * words.dtype.itemsize, bits), words.dtype)
    return shift_right(words[..., None], shifts) & ((1 << bits) - 1)


def unpack_bits(words: Value, bits: int) -> Value:
    """Lengthen the last axis by splitting each unsigned word, from its lowest bits."""
    fields = bit_fields(words, bits)
    return views.reshape(fields, (*words.shape[:-1], words.shape[-1] * fields.shape[-1]))
