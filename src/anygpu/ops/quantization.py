"""Linear quantisation. Scales and zero points broadcast against the tensor."""

from collections.abc import Sequence

from numpy.typing import DTypeLike

from anygpu.errors import InputError
from anygpu.ir import dtypes
from anygpu.ir.graph import Value
from anygpu.ops import views
from anygpu.ops._checks import common_type
from anygpu.ops.elementwise import bitcast, cast, clip, divide_exact, rint, shift_left, shift_right
from anygpu.ops.reductions import reduce_sum


def saturate(x: Value, zero_point: Value | None, dtype: DTypeLike) -> Value:
    """Round floats to even, add the zero point, and clamp to an integer type."""
    target, y = dtypes.as_dtype(dtype), rint(cast(x, dtypes.widened(x.dtype)))
    y = y if zero_point is None else y + cast(zero_point, y.dtype)
    # float32 cannot hold the largest int32, and would round it up and out of range.
    high = min(dtypes.highest(target), 2**31 - 128)
    return cast(clip(y, dtypes.lowest(target), high), target)


def _unblocked(parameter: Value, x: Value, block: Sequence[int]) -> Value:
    """A scale or zero point with an entry for each block, repeated to broadcast against `x`."""
    message = f"{list(parameter.shape)} does not fit blocks of {list(block)} in {list(x.shape)}"
    if len(block) > x.rank or min(block, default=1) < 1:
        raise InputError(message)
    for axis, size in enumerate(block, -len(block)):
        if size > 1 and parameter.rank >= -axis and parameter.shape[axis] != 1:
            count = (x.shape[axis] + size - 1) // size
            x.graph.guards.require_equal(parameter.shape[axis], count, message)
            parameter = views.narrow(views.repeat(parameter, size, axis), axis, 0, x.shape[axis])
    return parameter


def quantize(
    x: Value,
    scale: Value,
    zero_point: Value | None = None,
    dtype: DTypeLike | None = None,
    *,
    block: Sequence[int] = (),
    bits: int | None = None,
) -> Value:
    """`x / scale + zero_point`, as `dtype`, or else as the zero point's type, or else as uint8.

    The quotient is rounded to the type of `scale` first, and then to the even integer. The result
    is clamped to its type, or to fewer `bits`, ready for `pack_bits`. Given the sizes of a `block`
    on the last axes, the scale and the zero point have an entry for each block.
    """
    wide = dtypes.widened(common_type("the scale of quantize", [scale], dtypes.FLOATS))
    scale = _unblocked(scale, x, block)
    quotient = cast(divide_exact(cast(x, wide), cast(scale, wide)), scale.dtype)
    if dtype is None:
        dtype = dtypes.uint8 if zero_point is None else zero_point.dtype
    y = saturate(quotient, None if zero_point is None else _unblocked(zero_point, x, block), dtype)
    if bits is None:
        return y
    low = -(1 << bits - 1) if y.dtype in dtypes.SIGNED else 0
    return clip(y, low, low + (1 << bits) - 1)


def centered(x: Value, zero_point: Value | None) -> Value:
    """`x - zero_point`, as int32."""
    common_type("a quantised tensor", [x], dtypes.INTEGERS)
    x = cast(x, dtypes.int32)
    return x if zero_point is None else x - cast(zero_point, dtypes.int32)


def dequantize(
    x: Value, scale: Value, zero_point: Value | None = None, *, block: Sequence[int] = ()
) -> Value:
    """`(x - zero_point) * scale`, in the type of `scale`. `block` is as in `quantize`."""
    scale = _unblocked(scale, x, block)
    zero_point = None if zero_point is None else _unblocked(zero_point, x, block)
    wide = dtypes.widened(scale.dtype)
    return cast(cast(centered(x, zero_point), wide) * cast(scale, wide), scale.dtype)


def bit_fields(words: Value, bits: int) -> Value:
    """Split each unsigned word along a new last axis, from its lowest bits."""
    shifts = words.graph.table(range(0, 8 * words.dtype.itemsize, bits), words.dtype)
    return shift_right(words[..., None], shifts) & ((1 << bits) - 1)


def _fields_in(dtype: dtypes.DType, bits: int) -> int:
    if (
        dtype not in dtypes.INTEGERS
        or not 0 < bits <= 8 * dtype.itemsize
        or 8 * dtype.itemsize % bits
    ):
        raise InputError(f"{dtype} does not divide into integers of {bits} bits")
    return 8 * dtype.itemsize // bits


def unpack_bits(words: Value, bits: int) -> Value:
    """Lengthen the last axis by splitting each word, from its lowest bits.

    With 4 bits, int8 gives int4 and uint8 gives uint4, each in the type of the words.
    """
    count, fields = _fields_in(words.dtype, bits), bit_fields(words, bits)
    if words.dtype in dtypes.SIGNED:
        fields = (fields ^ (1 << bits - 1)) - (1 << bits - 1)
    return views.reshape(fields, (*words.shape[:-1], words.shape[-1] * count))


def pack_bits(x: Value, bits: int) -> Value:
    """The reverse of `unpack_bits`. It keeps the low bits, and fills a last word with zeros."""
    count = _fields_in(x.dtype, bits)
    unsigned = bitcast(x, f"uint{8 * x.dtype.itemsize}")
    fields = views.pad(unsigned & ((1 << bits) - 1), [(0, -x.shape[-1] % count)])
    fields = views.reshape(fields, (*x.shape[:-1], fields.shape[-1] // count, count))
    shifts = x.graph.table(range(0, count * bits, bits), fields.dtype)
    return bitcast(reduce_sum(shift_left(fields, shifts), -1), x.dtype)
