"""Keeps quantised products quantised. It runs before folding, which would widen their weights.

- A float product of two dequantised tensors becomes an integer product, scaled afterwards.
- An integer product of 8-bit tensors multiplies them as int8, with its zero points corrected for
  afterwards. That is exact.
- Quantised weights of any other matmul stay as they are, and its loader dequantises them.
"""

import math
from collections.abc import Collection, Sequence
from typing import NamedTuple

import numpy as np

from anygpu.compiler.passes.algebra import MULTIPLY, SUBTRACT, with_base
from anygpu.ir import dtypes, sizes
from anygpu.ir.graph import CONSTANT, Kind, Source, Value, walk
from anygpu.ir.interpret import interpret
from anygpu.ir.rewrite import rewrite
from anygpu.ir.sizes import Index, Shape, Size
from anygpu.kernels.problem import base_of, pack
from anygpu.ops import convolution, creation, elementwise, matrix, reductions, views
from anygpu.ops.elementwise import CAST, cast, constant_number

_BYTES = (dtypes.int8, dtypes.uint8)
_SMALLEST_KEPT = 64  # elements of quantised weights that are worth keeping so


class _Operand(NamedTuple):
    """`(values - zero) * scale`. The zero point and the scale broadcast, and may be absent."""

    values: Value  # int8
    zero: Value | None
    scale: Value | None


def _position(index: Shape, shape: Shape) -> Size:
    return sizes.ravel(tuple(0 if n == 1 else i for i, n in zip(index, shape, strict=True)), shape)


def _compact(value: Value, axes: Collection[int]) -> Value | None:
    """`value` with size 1 on all but `axes`, if it is constant along those others."""
    own = tuple(Index(f"i{axis}", size) for axis, size in enumerate(value.shape))
    index: Shape = own
    x = value
    while x.op.index is not None:
        index, x = x.op.index(x, index), x.inputs[0]
    used = frozenset().union(
        *(sizes.variables_of(i) for i, n in zip(index, x.shape, strict=True) if n != 1)
    )
    kept = [size if at in used else 1 for at, size in zip(own, value.shape, strict=True)]
    if any(size != 1 and axis not in axes for axis, size in enumerate(kept)):
        return None
    if x.size == sizes.product(kept) and _position(index, x.shape) == _position(own, tuple(kept)):
        return views.reshape(x, kept)
    dropped = (size for size, left in zip(value.shape, kept, strict=True) if size != left)
    if not all(sizes.is_nonnegative(size - 1) for size in dropped):  # it may have no first element
        return None
    return views.strided(value, [0] * value.rank, [1] * value.rank, kept)


def _is_zero(value: Value) -> bool:
    return value.source is Source.CONSTANTS and not interpret([value], {}, {})[0].any()


def _range_of(value: Value) -> tuple[float, float]:
    """As far as it is plain."""
    value = base_of(value)
    if value.source is Source.CONSTANTS:
        (array,) = interpret([value], {}, {})
        return array.min(initial=0), array.max(initial=0)
    if value.op is SUBTRACT and (shift := constant_number(value.inputs[1])) is not None:
        low, high = _range_of(value.inputs[0])
        return low - shift, high - shift
    dtype = value.inputs[0].dtype if value.op is CAST else value.dtype
    return dtypes.lowest(dtype), dtypes.highest(dtype)


def _is_a_signed_byte(value: Value) -> bool:
    low, high = _range_of(value)
    return low >= -128 and high <= 127


def _widened_bytes(value: Value) -> Value | None:
    is_cast = value.op is CAST and value.dtype == dtypes.int32 and value.inputs[0].dtype in _BYTES
    return value.inputs[0] if is_cast else None


def _operand(operand: Value, axes: Collection[int]) -> _Operand | None:
    """Its zero point and scale may vary only along `axes`, which the result has too."""
    view = operand
    while view is not base_of(operand):
        if view.op is views.PAD:
            return None
        view = view.inputs[0]

    x, zero, scale = view, None, None
    if x.dtype in dtypes.FLOATS:
        x = x.inputs[0] if x.op is CAST else x
        if x.op is not MULTIPLY or x.inputs[0].op is not CAST:
            return None
        x, scale = x.inputs[0].inputs[0], _compact(with_base(operand, x.inputs[1]), axes)
        if scale is None:
            return None
    if x.op is SUBTRACT:
        x, zero = x.inputs[0], _compact(with_base(operand, x.inputs[1]), axes)
        if zero is None:
            return None
    if (values := _widened_bytes(x)) is None:
        return None

    if values.dtype == dtypes.uint8:
        values = elementwise.bitcast(values ^ 128, dtypes.int8)
        zero = creation.scalar(x.graph, -128, dtypes.int32) if zero is None else zero - 128
    if zero is not None and not _is_a_signed_byte(zero):
        return None
    return _Operand(
        with_base(operand, values), None if zero is None or _is_zero(zero) else zero, scale
    )


def _total(x: Value, axes: Sequence[int]) -> Value:
    return reductions.reduce_sum(cast(x, dtypes.int32), axes, keepdims=True)


def _matmul(value: Value, a: _Operand, b: _Operand) -> Value:
    result = value.graph.add(value.op, [a.values, b.values], dtypes.int32, value.shape, widen=True)
    if a.zero is not None:
        result = result - a.zero * _total(b.values, [-2])
    if b.zero is not None:
        rows = _total(a.values, [-1])
        result = result - b.zero * (rows if a.zero is None else rows - a.zero * a.values.shape[-1])
    return result


def _as_channels(x: Value) -> Value:
    """From an entry for each filter of the weights to one for each channel of the result."""
    return views.move_axis(x, 0, 1) if x.rank else x


def _padded_with_zero_point(x: _Operand, padding: convolution.Widths) -> Value:
    assert x.zero is not None
    if x.zero.source is Source.CONSTANTS:
        return views.pad(x.values, padding, interpret([x.zero], {}, {})[0].item())
    inside = views.pad(creation.full(x.values.graph, x.values.shape[2:], 1, np.bool_), padding)
    return elementwise.where(inside, views.pad(x.values, padding), cast(x.zero, dtypes.int8))


def _conv(value: Value, x: _Operand, w: _Operand) -> Value:
    graph, attrs, source = value.graph, {**value.attrs, "widen": True}, x.values
    if x.zero is not None and set(attrs["padding"]) != {(0, 0)}:
        source = _padded_with_zero_point(x, attrs["padding"])
        attrs["padding"] = ((0, 0),) * (value.rank - 2)

    result = graph.add(value.op, [source, w.values], dtypes.int32, value.shape, **attrs)
    if x.zero is not None:
        result = result - x.zero * _as_channels(_total(w.values, range(1, value.rank)))
    if w.zero is not None:
        groups, window = attrs["groups"], w.values.shape[1:]
        ones = creation.full(graph, (groups, *window), 1, dtypes.int8)
        shape = (value.shape[0], groups, *value.shape[2:])
        sums = graph.add(value.op, [source, ones], dtypes.int32, shape, **attrs)
        sums = sums if x.zero is None else sums - x.zero * sizes.product(window)
        result = result - _as_channels(w.zero) * views.repeat(sums, value.shape[1] // groups, 1)
    return result


def _integer_product(value: Value) -> Value | None:
    is_conv, rank = value.op is convolution.CONV, value.rank
    if not (is_conv or value.op is matrix.MATMUL) or value.inputs[0].dtype in _BYTES:
        return None
    batch = range(rank - 2)
    a = _operand(value.inputs[0], [] if is_conv else [*batch, rank - 2])
    b = _operand(value.inputs[1], [0] if is_conv else [*batch, rank - 1]) if a else None
    if a is None or b is None:
        return None
    # A product of integers wraps around as it is, but one of floats must not.
    weights = value.inputs[1]
    depth = sizes.product(weights.shape[1:]) if is_conv else weights.shape[-2]
    largest = math.prod(128 if x.zero is None else 255 for x in (a, b))
    if a.scale is not None and not value.graph.guards.at_most(depth, (2**31 - 1) // largest):
        return None
    result = _conv(value, a, b) if is_conv else _matmul(value, a, b)
    if a.scale is None or b.scale is None:
        return result
    first, second = (cast(x, dtypes.widened(x.dtype)) for x in (a.scale, b.scale))
    scale = first * (_as_channels(second) if is_conv else second)
    return cast(cast(result, scale.dtype) * scale, value.dtype)


def _quantised_weights(value: Value) -> Value | None:
    """Packing the codes keeps them, and all that follows from them, from being folded."""
    if value.op not in matrix.MATMULS or value.dtype not in dtypes.FLOATS:
        return None
    a, b, *chosen = value.inputs
    parts = walk([b]) if b.source is Source.CONSTANTS and a.source is Source.INPUTS else []
    constants = [x for x in parts if x.op is CONSTANT]
    codes = max(constants, key=lambda x: x.attrs["array"].nbytes, default=None)
    if (
        codes is None
        or codes.dtype not in dtypes.INTEGERS
        or any(x.op.kind is Kind.KERNEL for x in parts)
    ):
        return None
    if codes.attrs["array"].size <= _SMALLEST_KEPT:
        return None
    (b,) = rewrite([b], lambda x: pack(x, tuple(range(x.rank))) if x is codes else None)
    return value.graph.add(value.op, [a, b, *chosen], value.dtype, value.shape)


def keep_quantised(outputs: Sequence[Value]) -> list[Value]:
    return rewrite(outputs, _integer_product, _quantised_weights)
