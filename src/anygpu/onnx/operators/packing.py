"""Codes of a few bits packed into words, and GGUF's blocks of them."""

from collections.abc import Callable

from anygpu import ops
from anygpu.errors import ModelError
from anygpu.ir import dtypes, sizes
from anygpu.ir.dtypes import DType
from anygpu.ir.graph import Value
from anygpu.ir.sizes import Size
from anygpu.onnx import host
from anygpu.onnx.registry import choose, operator
from anygpu.ops import views
from anygpu.ops.indexing import take
from anygpu.ops.quantization import bit_fields, unpack_bits


def _code(bits: int | None, radix: int | None, group_size: int | None) -> tuple[int, int, int]:
    """The radix, the codes in a group, and the bits that a group takes."""
    if bits is not None and radix is None and group_size is None and 1 <= bits <= 8:
        return 2**bits, 1, bits
    if (
        bits is None
        and radix
        and group_size
        and radix > 1
        and 1 < radix ** min(group_size, 64) < 2**63
    ):
        return radix, group_size, (radix**group_size - 1).bit_length()
    raise ModelError("it needs either valid bits, or a valid radix and group_size")


def _join(digits: Value, radix: int, count: int, dtype: DType) -> Value:
    """Each run of `count` digits along the last axis as one number, the lowest digit first."""
    groups = sizes.ceil_divide(digits.shape[-1], count)
    digits = ops.pad(ops.cast(digits, dtype), [(0, groups * count - digits.shape[-1])])
    powers = digits.graph.table([radix**i for i in range(count)], dtype)
    return ops.reduce_sum(ops.reshape(digits, (*digits.shape[:-1], groups, count)) * powers, -1)


def _digits(numbers: Value, radix: int, count: int) -> Value:
    powers = numbers.graph.table([radix**i for i in range(count)], numbers.dtype)
    digits = ops.fmod(numbers[..., None] / powers, radix)
    return ops.reshape(digits, (*numbers.shape[:-1], numbers.shape[-1] * count))


@operator("Pack")
def pack(
    x: Value,
    *,
    axis: int = -1,
    bits: int | None = None,
    group_size: int | None = None,
    output_type: int = 2,
    radix: int | None = None,
) -> Value:
    (radix, count, width), dtype = _code(bits, radix, group_size), host.dtype_of(output_type)
    wide = dtypes.uint32 if width <= 32 else dtypes.uint64
    stream = _digits(_join(ops.move_axis(x, axis, -1), radix, count, wide), 2, width)
    words = _join(stream, 2, 8 * dtype.itemsize, dtypes.uint32)
    return ops.move_axis(ops.cast(words, dtype), -1, axis)


@operator("Unpack")
def unpack(
    x: Value,
    count: Value,
    *,
    axis: int = -1,
    bits: int | None = None,
    group_size: int | None = None,
    radix: int | None = None,
) -> Value:
    (radix, each, width), length = _code(bits, radix, group_size), host.size_of(count)
    stream = unpack_bits(ops.move_axis(x, axis, -1), 1)
    stream = ops.narrow(stream, -1, 0, sizes.ceil_divide(length, each) * width)
    codes = _digits(
        _join(stream, 2, width, dtypes.uint32 if width <= 32 else dtypes.uint64), radix, each
    )
    return ops.move_axis(ops.cast(ops.narrow(codes, -1, 0, length), dtypes.uint8), -1, axis)


# Each decoder maps (blocks, bytes) to (blocks, elements), in float32.


def _floats(x: Value) -> Value:
    return ops.cast(x, dtypes.float32)


def _half(blocks: Value, at: int) -> Value:
    low, high = (ops.cast(blocks[:, i, None], dtypes.uint16) for i in (at, at + 1))
    return _floats(ops.bitcast(low | ops.shift_left(high, 8), dtypes.float16))


def _planes(data: Value, bits: int, run: Size) -> Value:
    """For each run of bytes, the lowest field of every byte, then the next field, and so on."""
    runs = ops.reshape(data, (data.shape[0], data.shape[1] // run, run))
    return views.flatten(ops.move_axis(bit_fields(runs, bits), -1, -2), 1)


def _five_bits(blocks: Value, at: int) -> Value:
    top = unpack_bits(blocks[:, at : at + 4], 1)
    return _floats(_planes(blocks[:, at + 4 :], 4, 16) + 16 * top)


def _look_up(table: list[int], data: Value) -> Value:
    codes = ops.cast(_planes(data, 4, 16), dtypes.int32)
    return take(data.graph.table(table, dtypes.float32), codes, 0)


def _mxfp4(blocks: Value) -> Value:
    doubled = [0, 1, 2, 3, 4, 6, 8, 12]
    halved_scales = blocks.graph.table([2.0 ** (e - 128) for e in range(256)], dtypes.float32)
    scale = take(halved_scales, ops.cast(blocks[:, :1], dtypes.int32), 0)
    return scale * _look_up(doubled + [-each for each in doubled], blocks[:, 1:])


def _q2_k(blocks: Value) -> Value:
    fields = _floats(ops.repeat(bit_fields(blocks[:, :16], 4), 16, 1))
    codes = _floats(_planes(blocks[:, 16:80], 2, 32))
    return _half(blocks, 80) * fields[..., 0] * codes - _half(blocks, 82) * fields[..., 1]


def _scaled_by_six_bits(blocks: Value, codes: Value) -> Value:
    shared = bit_fields(blocks[:, 12:16], 4)
    scale, low = (
        ops.concat([own & 63, shared[..., i] + 16 * ops.shift_right(own, 6)], 1)
        for i, own in enumerate((blocks[:, 4:8], blocks[:, 8:12]))
    )
    scale, low = (_floats(ops.repeat(each, 32, 1)) for each in (scale, low))
    return _half(blocks, 0) * scale * _floats(codes) - _half(blocks, 2) * low


def _q5_k(blocks: Value) -> Value:
    codes = _planes(blocks[:, 48:], 4, 32) + 16 * _planes(blocks[:, 16:48], 1, 32)
    return _scaled_by_six_bits(blocks, codes)


def _q6_k(blocks: Value) -> Value:
    codes = _planes(blocks[:, :128], 4, 64) + 16 * _planes(blocks[:, 128:192], 2, 32)
    scale = _floats(ops.repeat(ops.bitcast(blocks[:, 192:208], dtypes.int8), 16, 1))
    return _half(blocks, 208) * scale * (_floats(codes) - 32)


_IQ4_LEVELS = [-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113]

# The bytes in a block, and its decoder.
_FORMATS: dict[str, tuple[int, Callable[[Value], Value]]] = {
    "gguf:q4_0": (18, lambda b: _half(b, 0) * (_floats(_planes(b[:, 2:], 4, 16)) - 8)),
    "gguf:q4_1": (20, lambda b: _half(b, 0) * _floats(_planes(b[:, 4:], 4, 16)) + _half(b, 2)),
    "gguf:q5_0": (22, lambda b: _half(b, 0) * (_five_bits(b, 2) - 16)),
    "gguf:q5_1": (24, lambda b: _half(b, 0) * _five_bits(b, 4) + _half(b, 2)),
    "gguf:q8_0": (34, lambda b: _half(b, 0) * _floats(ops.bitcast(b[:, 2:], dtypes.int8))),
    "gguf:q8_1": (36, lambda b: _half(b, 0) * _floats(ops.bitcast(b[:, 4:], dtypes.int8))),
    "gguf:iq4_nl": (18, lambda b: _half(b, 0) * _look_up(_IQ4_LEVELS, b[:, 2:])),
    "gguf:mxfp4": (17, _mxfp4),
    "gguf:q2_k": (84, _q2_k),
    "gguf:q4_k": (144, lambda b: _scaled_by_six_bits(b, _planes(b[:, 16:], 4, 32))),
    "gguf:q5_k": (176, _q5_k),
    "gguf:q6_k": (210, _q6_k),
}


@operator("DequantizePacked")
def dequantize_packed(
    x: Value, *, format: str, shape: tuple[int, ...], output_dtype: int = 1
) -> Value:
    size, decode = choose("format", format, _FORMATS)
    y = decode(ops.reshape(x, (x.size // size, size)))
    return ops.cast(ops.reshape(y, shape), host.dtype_of(output_dtype))
