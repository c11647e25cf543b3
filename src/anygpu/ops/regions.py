"""Pooling over regions of interest.

A sample's place is indexed by (box, row, sample in the row, column, sample in the column).
"""

import functools
import math
import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TypeAlias

from anygpu.errors import InputError
from anygpu.ir import dtypes
from anygpu.ir.graph import Value
from anygpu.ir.sizes import Size
from anygpu.ops import creation, sampling, views
from anygpu.ops._checks import check_gradient, common_type, one_of
from anygpu.ops.activations import hardmax
from anygpu.ops.arithmetic import round_half_away
from anygpu.ops.convolution import PerAxis, per_axis
from anygpu.ops.elementwise import cast, ceil, clip, divide_exact, equal, floor, maximum, where
from anygpu.ops.indexing import checked_index, rows_at
from anygpu.ops.reductions import reduce_max, reduce_sum

Scale: TypeAlias = float | tuple[float, float]
Samples: TypeAlias = int | tuple[int, Size]

_SAMPLE_AXES = (2, 4)


def check_boxes(x: Value, boxes: Value, images: Value) -> None:
    common_type("pooling over regions", [x], dtypes.FLOATS)
    message = (
        f"boxes {list(boxes.shape)} and their images {list(images.shape)} "
        f"do not fit {list(x.shape)}"
    )
    if (x.rank, boxes.rank, images.rank) != (4, 2, 1):
        raise InputError(message)
    x.graph.guards.require_equal(boxes.shape[1], 4, message)
    x.graph.guards.require_equal(boxes.shape[0], images.shape[0], message)


def _factors(scale: Scale) -> Sequence[float]:
    return scale if isinstance(scale, Sequence) else (scale, scale)


def _edges(x: Value, boxes: Value, scale: Scale) -> list[tuple[Value, Value]]:
    """Where the boxes start and end, down and then across."""
    boxes, (down, across) = cast(boxes, dtypes.widened(x.dtype)), _factors(scale)
    return [(boxes[:, 1] * down, boxes[:, 3] * down), (boxes[:, 0] * across, boxes[:, 2] * across)]


@dataclass(frozen=True)
class Line:
    """The samples along one spatial axis. Every box has room for the most that any may need."""

    at: Value
    share: Value  # how far through its box each sample lies
    used: Value
    count: Value  # of those used in a bin

    @classmethod
    def through(
        cls,
        axis: int,
        start: Value,
        length: Value,
        bins: int,
        samples: Samples,
        offset: float = 0.5,
        align_corners: bool = False,
    ) -> "Line":
        fewest, most = samples if isinstance(samples, Sequence) else (samples, samples)
        for least in (1, fewest):
            start.graph.guards.require_at_most(least, most, f"cannot take {samples} samples")
        start, length = start[:, None, None], length[:, None, None]
        count = clip(ceil(divide_exact(length, bins)), fewest, most)
        sample = creation.iota(start.graph, most, start.dtype)
        used, count = sample < count, maximum(count, 1)
        steps = creation.iota(start.graph, bins, start.dtype)[:, None] * count + sample
        if align_corners:  # a lone sample lies in the middle
            steps, gaps = where(bins * count > 1, steps, 0.5), maximum(bins * count - 1, 1)
        else:
            steps, gaps = steps + offset, bins * count
        # One exact division keeps a sample that lies between two pixels exactly there.
        at, share = start + divide_exact(steps * length, gaps), steps / gaps
        others = (1, 2) if axis else (3, 4)
        return cls(*(views.expand_dims(each, others) for each in (at, share, used, count)))


def lines_through(
    corners: Value, size: Sequence[int], samples: Callable[[Value, int], Samples], aligned: bool
) -> list[Line]:
    """As in Detectron, where a box that is not `aligned` is at least a pixel across.

    `samples` takes the boxes' lengths along an axis, and the number of bins.
    """
    lines = []
    for axis, bins in enumerate(size):
        start = corners[:, 1 - axis]
        length = clip(corners[:, 3 - axis] - start, None if aligned else 1)
        lines.append(Line.through(axis, start, length, bins, samples(length, bins)))
    return lines


class Grid:
    """The samples of all boxes. Their values have a last axis of channels."""

    def __init__(
        self, x: Value, images: Value, lines: Sequence[Line], mode: str = "linear"
    ) -> None:
        self.x, self.lines = x, lines
        self.mode = one_of("interpolation", mode, ("linear", "nearest"))
        self.image = views.expand_dims(checked_index(images, x.shape[0]), (1, 2, 3, 4))
        self.places = [line.at if mode == "linear" else ceil(line.at - 0.5) for line in lines]
        down, across = (
            (line.at >= -1) & (line.at <= size)
            for line, size in zip(lines, x.shape[2:], strict=True)
        )
        self.inside = (down & across)[..., None]
        self.used = (lines[0].used & lines[1].used)[..., None]
        self.count = (lines[0].count * lines[1].count)[..., None]

    def terms(self, places: Sequence[Value] = ()) -> list[Value]:
        """The weighted pixels, whose sum is the value of each sample."""
        return sampling.weighted_pixels(
            self.x, self.image, places or self.places, self.mode, "border"
        )

    def values(self, places: Sequence[Value] = ()) -> Value:
        return functools.reduce(operator.add, self.terms(places))

    def pool(self, values: Value, reduction: str, fill: float = 0) -> Value:
        values = where(self.inside, values, fill)
        if one_of("reduction", reduction, ("mean", "max")) == "mean":
            y = reduce_sum(where(self.used, values, 0), _SAMPLE_AXES, keepdims=True) / self.count
        else:
            y = reduce_max(where(self.used, values, -math.inf), _SAMPLE_AXES, keepdims=True)
            y = where(self.used[:, :, :1, :, :1], y, 0)
        return cast(views.move_axis(views.squeeze(y, _SAMPLE_AXES), -1, 1), self.x.dtype)

    def pool_grad(self, grad: Value, reduction: str, fill: float) -> Value:
        values = self.values()
        grad = cast(check_gradient(grad, self.pool(values, reduction)), values.dtype)
        grad = views.expand_dims(views.move_axis(grad, 1, -1), _SAMPLE_AXES)
        if reduction == "mean":
            return where(self.inside & self.used, grad / self.count, 0)
        first = hardmax(where(self.used, where(self.inside, values, fill), -math.inf), _SAMPLE_AXES)
        return where(self.inside & self.used & (first > 0), grad, 0)

    def image_grad(self, grad: Value) -> Value:
        taps = sampling.pixel_taps(self.x, self.image, self.places, self.mode, "border")
        return sampling.image_grad(self.x, taps, grad)

    def edges_grad(self, grad: Value, axis: int) -> tuple[Value, Value]:
        """For where the boxes start and end along an axis."""
        if self.mode == "nearest":
            zeros = creation.full(grad.graph, grad.shape[:1], 0, grad.dtype)
            return zeros, zeros
        before, after = list(self.places), list(self.places)
        before[axis] = floor(self.places[axis])
        after[axis] = before[axis] + 1
        pull = reduce_sum(grad * (self.values(after) - self.values(before)), -1)
        share, axes = self.lines[axis].share, (1, 2, 3, 4)
        return reduce_sum(pull * (1 - share), axes), reduce_sum(pull * share, axes)


def _grid(
    x: Value,
    boxes: Value,
    images: Value,
    size: PerAxis,
    scale: Scale,
    samples: Samples,
    mode: str,
    offsets: tuple[float, float],
    align_corners: bool,
) -> Grid:
    check_boxes(x, boxes, images)
    bins = per_axis("size", size, 2)
    lines = [
        Line.through(
            i, start - offsets[0], end - start, bins[i], samples, -offsets[1], align_corners
        )
        for i, (start, end) in enumerate(_edges(x, boxes, scale))
    ]
    return Grid(x, images, lines, mode)


def roi_align(
    x: Value,
    boxes: Value,
    images: Value,
    size: PerAxis,
    *,
    scale: Scale = 1,
    samples: Samples = 2,
    mode: str = "linear",
    reduction: str = "mean",
    offsets: tuple[float, float] = (0.5, -0.5),
    align_corners: bool = False,
    fill: float = 0,
) -> Value:
    """Resample each box of the image that `images` names to (channels, *size).

    A box is (left, top, right, bottom), times `scale`, which may be (down, across). Each output is
    the mean or max of `samples` linear or nearest samples an axis. Given (fewest, most), it takes
    one for each pixel that it covers, within those bounds, at the cost of the most. `offsets` are
    as in `resize`. `align_corners` stretches the samples to the box's corners. A sample more than
    a pixel outside the image is `fill`.
    """
    grid = _grid(x, boxes, images, size, scale, samples, mode, offsets, align_corners)
    return grid.pool(grid.values(), reduction, fill)


def roi_align_grad(
    grad: Value,
    x: Value,
    boxes: Value,
    images: Value,
    size: PerAxis,
    *,
    scale: Scale = 1,
    samples: Samples = 2,
    mode: str = "linear",
    reduction: str = "mean",
    offsets: tuple[float, float] = (0.5, -0.5),
    align_corners: bool = False,
    fill: float = 0,
) -> tuple[Value, Value]:
    """The gradients of `x` and of the boxes."""
    grid = _grid(x, boxes, images, size, scale, samples, mode, offsets, align_corners)
    grad, (down, across) = grid.pool_grad(grad, reduction, fill), _factors(scale)
    (top, bottom), (left, right) = grid.edges_grad(grad, 0), grid.edges_grad(grad, 1)
    edges = views.stack([left * across, top * down, right * across, bottom * down], 1)
    return cast(grid.image_grad(grad), x.dtype), cast(edges, boxes.dtype)


def roi_pool(x: Value, boxes: Value, images: Value, size: PerAxis, *, scale: Scale = 1) -> Value:
    """Divide each box of the image that `images` names into `size` bins, and take their maxima.

    A box is (left, top, right, bottom), times `scale` and rounded, and includes its last pixels.
    An empty bin is 0.
    """
    check_boxes(x, boxes, images)
    y = rows_at(x, images)
    for edges, bins in zip(_edges(x, boxes, scale), per_axis("size", size, 2), strict=True):
        start, end = (cast(round_half_away(edge), dtypes.int32)[:, None, None] for edge in edges)
        length = maximum(end - start + 1, 1)
        first = creation.iota(x.graph, bins)[:, None] * length
        at = creation.iota(x.graph, y.shape[2]) - start
        within = (at >= first / bins) & (at * bins < first + length)
        lines = views.move_axis(y, 2, -1)[..., None, :]
        y = reduce_max(where(within[:, None, None], lines, -math.inf), -1)
    return where(equal(y, -math.inf), 0, y)
