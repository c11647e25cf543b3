"""Resampling along any axes.

Source coordinates are exact fractions of integers. In floats, a GPU's inexact division would move
a coordinate that lies on a pixel's edge to the wrong pixel.
"""

import functools
import math
import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from fractions import Fraction

import numpy as np

from anygpu.errors import InputError
from anygpu.ir import dtypes, sizes
from anygpu.ir.dtypes import DType
from anygpu.ir.graph import Graph, Value
from anygpu.ir.sizes import Size
from anygpu.ops import creation, views
from anygpu.ops._checks import check_gradient, common_type
from anygpu.ops.elementwise import cast, clip, rint, where
from anygpu.ops.filters import Tap, along, filter_weight, sum_taps
from anygpu.ops.indexing import take
from anygpu.ops.reductions import reduce_sum
from anygpu.ops.scattering import scatter_flat

Ratio = tuple[Size, Size]  # numerator, denominator
Offsets = tuple[float, float]  # of the input's pixels, and of the output's

_RADIUS = {"linear": 1, "cubic": 2}
_CROPPED = "tf_crop_and_resize"


def as_fraction(number: float) -> Fraction:
    """A short fraction that rounds to the same float32: 3/5 for 0.6."""
    if not math.isfinite(number):
        raise InputError(f"cannot resize by {number}")
    candidates = (Fraction(number).limit_denominator(4**digits) for digits in range(12))
    same = (each for each in candidates if np.float32(float(each)) == np.float32(number))
    return next(same, Fraction(number).limit_denominator(2**24))


@dataclass(frozen=True)
class Axis:
    """Output position `i` lies at `(step * i + start) / unit` of the input."""

    axis: int
    size: Size
    length: Size  # of the output
    step: Size
    start: Size
    unit: Size

    @classmethod
    def mapping(
        cls,
        x: Value,
        axis: int,
        length: Size,
        scale: Ratio,
        coordinates: str | Offsets,
        region: tuple[float, float],
    ) -> "Axis":
        size, (p, q) = x.shape[axis], scale
        line: tuple[Size, Size, Size]
        if not isinstance(coordinates, str):
            unit = math.lcm(*(as_fraction(offset).denominator for offset in coordinates))
            inner, outer = (int(as_fraction(offset) * unit) for offset in coordinates)
            line = unit * q, -outer * q - inner * p, unit * p
        elif coordinates == "half_pixel":
            line = 2 * q, q - p, 2 * p
        elif coordinates == "pytorch_half_pixel":
            line = (2 * q, q - p, 2 * p) if x.graph.guards.at_most(2, length) else (0, 0, 1)
        elif coordinates == "half_pixel_symmetric":
            line = 2 * q, (size - 1) * p - (length - 1) * q, 2 * p
        elif coordinates == "tf_half_pixel_for_nn":
            line = 2 * q, q, 2 * p
        elif coordinates == "asymmetric":
            line = q, 0, p
        elif coordinates == "align_corners":
            line = size - 1, 0, sizes.maximum(length - 1, 1)
        elif coordinates == _CROPPED:
            unit = math.lcm(*(as_fraction(end).denominator for end in region))
            first, last = (int(as_fraction(end) * unit) * (size - 1) for end in region)
            if x.graph.guards.at_most(2, length):
                line = last - first, first * (length - 1), unit * (length - 1)
            else:
                line = 0, first + last, 2 * unit
        else:
            raise InputError(f"unknown coordinate transformation {coordinates!r}")
        return cls(axis, size, length, *line)

    def numerators(self, graph: Graph) -> Value:
        ends = self.start, self.start + self.step * self.length
        reach = functools.reduce(sizes.maximum, (*ends, *(-end for end in ends)))
        narrow = graph.guards.at_most(reach + self.unit * (self.size + 2), 2**29)
        dtype = dtypes.int32 if narrow else dtypes.int64
        return creation.iota(graph, self.length, dtype) * self.step + self.start

    def clamp(self, index: Value) -> Value:
        return cast(clip(index, 0, self.size - 1), dtypes.int32)


def _nudge(line: Axis, rounding: str) -> Size:
    """Rounding is the floor of the doubled fraction, after adding this to its numerator."""
    nudges = {
        "floor": 0,
        "ceil": 2 * line.unit - 1,
        "round_prefer_ceil": line.unit,
        "round_prefer_floor": line.unit - 1,
    }
    if rounding not in nudges:
        raise InputError(f"unknown rounding {rounding!r}")
    return nudges[rounding]


def _repeats(line: Axis, rounding: str) -> int | None:
    """How often the nearest pixels repeat, if each does so equally."""
    first, step, unit = 2 * line.start + _nudge(line, rounding), 2 * line.step, 2 * line.unit
    if isinstance(first, int) and isinstance(step, int) and isinstance(unit, int):
        repeats = 0 <= first < step and unit % step == 0
        if repeats and line.length == line.size * (unit // step):
            return unit // step
    return None


def _nearest_index(graph: Graph, line: Axis, rounding: str) -> Value:
    # A negative coordinate clamps to 0 whichever way it rounds, so truncation serves as floor.
    return line.clamp((2 * line.numerators(graph) + _nudge(line, rounding)) / (2 * line.unit))


def _nearest(x: Value, line: Axis, rounding: str) -> Value:
    if count := _repeats(line, rounding):
        return views.repeat(x, count, line.axis)
    return take(x, _nearest_index(x.graph, line, rounding), line.axis)


def _take_grad(grad: Value, line: Axis, index: Value) -> Value:
    """The gradient of `take`, where `index` stands for as many axes of `grad` as it has."""
    before, after = grad.shape[: line.axis], grad.shape[line.axis + index.rank :]
    outer, inner = sizes.product(before), sizes.product(after)
    rows = creation.iota(grad.graph, outer)[:, None] * line.size + views.reshape(
        index, [index.size]
    )
    flat = rows[..., None] * inner + creation.iota(grad.graph, inner)
    zeros = creation.full(grad.graph, (*before, line.size, *after), 0, grad.dtype)
    return scatter_flat(zeros, flat, views.reshape(grad, flat.shape), "add")


def _nearest_grad(grad: Value, line: Axis, rounding: str) -> Value:
    if count := _repeats(line, rounding):
        shape = (*grad.shape[: line.axis], line.size, count, *grad.shape[line.axis + 1 :])
        return reduce_sum(views.reshape(grad, shape), line.axis + 1)
    return _take_grad(grad, line, _nearest_index(grad.graph, line, rounding))


def _floor_and_fraction(graph: Graph, line: Axis, dtype: DType) -> tuple[Value, Value]:
    numerators = line.numerators(graph)
    return numerators // line.unit, cast(numerators % line.unit, dtype) / line.unit


@dataclass(frozen=True)
class _Filter:
    radius: int
    weight: Callable[[Value], Value]
    exclude_outside: bool
    dtype: DType

    def _weigh(self, line: Axis, index: Value, distance: Value) -> Value:
        if self.exclude_outside:
            return where((index >= 0) & (index < line.size), self.weight(distance), 0)
        return self.weight(distance)

    def taps(self, graph: Graph, line: Axis) -> list[Tap]:
        base, fraction = _floor_and_fraction(graph, line, self.dtype)
        offsets = range(1 - self.radius, 1 + self.radius)
        taps = [(line.clamp(base + k), self._weigh(line, base + k, k - fraction)) for k in offsets]
        if not self.exclude_outside:
            return taps
        total = functools.reduce(operator.add, (weight for _, weight in taps))
        return [(index, weight / total) for index, weight in taps]

    def interpolate(self, x: Value, lines: Sequence[Axis]) -> Value:
        axes = [(line.axis, self.taps(x.graph, line)) for line in lines]
        return sum_taps(x, axes, lambda taken, weights: cast(taken, self.dtype) * weights)

    def stretched_taps(self, graph: Graph, line: Axis, scale: Ratio) -> tuple[Value, Value]:
        """Widen the filter by the reduction. Its taps are an axis, so their count may vary."""
        p, q = sizes.minimum(*scale), scale[1]
        radius = sizes.ceil_divide(self.radius * q, p)
        base, fraction = _floor_and_fraction(graph, line, self.dtype)
        offsets = creation.iota(graph, 2 * radius, base.dtype) + (1 - radius)
        index = base[:, None] + offsets
        weights = self._weigh(line, index, (cast(offsets, self.dtype) - fraction[:, None]) * p / q)
        return line.clamp(index), weights / reduce_sum(weights, 1, keepdims=True)

    def stretched(self, x: Value, line: Axis, scale: Ratio) -> Value:
        index, weights = self.stretched_taps(x.graph, line, scale)
        taken = cast(take(x, index, line.axis), self.dtype)
        return reduce_sum(taken * along(weights, line.axis, x.rank), line.axis + 1)

    def stretched_grad(self, grad: Value, line: Axis, scale: Ratio) -> Value:
        index, weights = self.stretched_taps(grad.graph, line, scale)
        shares = views.expand_dims(grad, line.axis + 1) * along(weights, line.axis, grad.rank)
        return _take_grad(shares, line, index)


def _ratio(scale: float | Ratio) -> Ratio:
    if not isinstance(scale, tuple):
        if scale <= 0:
            raise InputError(f"cannot resize by {scale}")
        return as_fraction(scale).as_integer_ratio()
    p, q = scale
    if isinstance(p, int) and isinstance(q, int):
        return Fraction(p, q).as_integer_ratio() if q else (1, 1)
    if isinstance(whole := sizes.divide_exactly(p, q), int):
        return whole, 1
    return (1, whole) if isinstance(whole := sizes.divide_exactly(q, p), int) else scale


def _lines(
    x: Value,
    shape: Sequence[Size] | None,
    scales: Sequence[float | Ratio] | None,
    coordinates: str,
    offsets: Sequence[Offsets] | None,
    region: Sequence[tuple[float, float]] | None,
) -> list[tuple[Axis, Ratio]]:
    """The axes that change, and their scales."""
    given = [each for each in (shape, scales, offsets, region) if each is not None]
    count = len(given[0]) if given else 0
    if (shape is None and scales is None) or count > x.rank or set(map(len, given)) != {count}:
        raise InputError(f"cannot resize {list(x.shape)} to {shape} by {scales}")
    guards, lines = x.graph.guards, []
    for i, axis in enumerate(range(x.rank - count, x.rank)):
        size = x.shape[axis]
        p, q = _ratio(scales[i] if scales else (views.as_shape(shape or ())[i], size))
        length = views.as_shape(shape)[i] if shape else size * p // q
        ends = region[i] if region and coordinates == _CROPPED else (0, 1)
        moved = ends != (0, 1) or (offsets and sum(offsets[i]))
        if moved or not (guards.equal(p, q) and guards.equal(length, size)):
            message = f"cannot resize axis {axis} of {list(x.shape)} to {length}"
            guards.require_at_most(0, length, message)
            guards.require_at_most(sizes.minimum(length, 1), size, message)
            rule = offsets[i] if offsets else coordinates
            lines.append((Axis.mapping(x, axis, length, (p, q), rule, ends), (p, q)))
    return lines


def _filter(x: Value, mode: str, cubic_coefficient: float, exclude_outside: bool) -> _Filter:
    if mode not in _RADIUS:
        raise InputError(f"unknown interpolation {mode!r}")
    wide = dtypes.widened(x.dtype) if x.dtype in dtypes.FLOATS else dtypes.float32
    weight = functools.partial(filter_weight, mode, a=cubic_coefficient)
    return _Filter(_RADIUS[mode], weight, exclude_outside, wide)


def _fill_outside(y: Value, lines: Sequence[tuple[Axis, Ratio]], fill: float) -> Value:
    for line, _ in lines:
        at = along(line.numerators(y.graph), line.axis, y.rank)
        y = where((at >= 0) & (at <= (line.size - 1) * line.unit), y, fill)
    return y


def resize(
    x: Value,
    shape: Sequence[Size] | None = None,
    *,
    scales: Sequence[float | Ratio] | None = None,
    mode: str = "linear",
    coordinates: str = "half_pixel",
    offsets: Sequence[Offsets] | None = None,
    rounding: str = "round_prefer_floor",
    antialias: bool = False,
    cubic_coefficient: float = -0.75,
    exclude_outside: bool = False,
    region: Sequence[tuple[float, float]] | None = None,
    fill: float = 0,
) -> Value:
    """Resample the last axes to `shape`, or by `scales`, which may be (numerator, denominator).

    `mode` is nearest, linear or cubic. `coordinates` and `rounding` take the names that ONNX's
    Resize gives them. In place of `coordinates`, `offsets` may have a pair (a, b) for each axis,
    which puts output `i` at `(i - b) / scale - a`. With `tf_crop_and_resize`, `region` has each
    axis's start and end as parts of its length, and what lies outside the input is `fill`.
    """
    y, lines = x, _lines(x, shape, scales, coordinates, offsets, region)
    if mode == "nearest":
        for line, _ in lines:
            y = _nearest(y, line, rounding)
    else:
        kernel = _filter(x, mode, cubic_coefficient, exclude_outside)
        if not lines:
            return x
        if antialias:
            for line, scale in lines:
                y = kernel.stretched(y, line, scale)
        else:
            y = kernel.interpolate(x, [line for line, _ in lines])
        if x.dtype not in dtypes.FLOATS:
            y = clip(rint(y), dtypes.lowest(x.dtype), dtypes.highest(x.dtype))
        y = cast(y, x.dtype)
    return _fill_outside(y, lines, fill) if coordinates == _CROPPED else y


def resize_grad(
    grad: Value,
    x: Value,
    shape: Sequence[Size] | None = None,
    *,
    scales: Sequence[float | Ratio] | None = None,
    mode: str = "linear",
    coordinates: str = "half_pixel",
    offsets: Sequence[Offsets] | None = None,
    rounding: str = "round_prefer_floor",
    antialias: bool = False,
    cubic_coefficient: float = -0.75,
    exclude_outside: bool = False,
    region: Sequence[tuple[float, float]] | None = None,
) -> Value:
    wide = dtypes.widened(common_type("resize_grad", [x], dtypes.FLOATS))
    lines = _lines(x, shape, scales, coordinates, offsets, region)
    lengths = {line.axis: line.length for line, _ in lines}
    result = [lengths.get(axis, size) for axis, size in enumerate(x.shape)]
    grad = cast(check_gradient(grad, creation.full(x.graph, result, 0, x.dtype)), wide)
    grad = _fill_outside(grad, lines, 0) if coordinates == _CROPPED else grad
    for line, scale in lines:
        if mode == "nearest":
            grad = _nearest_grad(grad, line, rounding)
        else:
            kernel = _filter(x, mode, cubic_coefficient, exclude_outside)
            grad = kernel.stretched_grad(grad, line, scale if antialias else (1, 1))
    return cast(grad, x.dtype)
