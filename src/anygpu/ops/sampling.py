"""Reading images between their pixels, at coordinates that a tensor holds."""

import functools
import itertools
import operator
from collections.abc import Sequence
from typing import Any

from anygpu.errors import InputError
from anygpu.ir import dtypes, sizes
from anygpu.ir.dtypes import Array
from anygpu.ir.graph import Graph, Kind, Op, Value
from anygpu.ir.interpret import interpret
from anygpu.ir.sizes import Size
from anygpu.ops import creation, views
from anygpu.ops.elementwise import absolute, cast, clip, floor, fmod, minimum, rint, where
from anygpu.ops.filters import filter_weight
from anygpu.ops.indexing import take
from anygpu.ops.scattering import scatter_blocks

_OFFSETS = {"nearest": [0], "linear": [0, 1], "cubic": [-1, 0, 1, 2]}


def _reflect(at: Value, size: Size, about_centres: bool) -> Value:
    low, span = (0, sizes.maximum(size - 1, 1)) if about_centres else (-0.5, size)
    at = fmod(absolute(at - low), 2 * span)
    return minimum(at, 2 * span - at) + low


def _taps(
    at: Value, size: Size, mode: str, padding: str, about_centres: bool
) -> list[tuple[Value, Value]]:
    """The pixels that a coordinate reads along one axis, and their weights."""

    def fold(place: Value) -> Value:
        place = _reflect(place, size, about_centres) if padding == "reflection" else place
        return place if padding == "zeros" else clip(place, 0, size - 1)

    # The wide cubic filter is centred on the coordinate as given, and only its taps are folded.
    at = at if mode == "cubic" else fold(at)
    taps = []
    for offset in _OFFSETS[mode]:
        place = rint(at) if mode == "nearest" else floor(at) + offset
        weight = filter_weight(mode, at - place) if mode != "nearest" else 1
        place = fold(place) if mode == "cubic" else place
        inside = (place >= 0) & (place <= size - 1)
        index = cast(where(inside, place, 0), dtypes.int32)
        taps.append((index, where(inside, weight, creation.scalar(at.graph, 0, at.dtype))))
    return taps


def pixel_taps(
    x: Value,
    image: Value,
    coordinates: Sequence[Value],
    mode: str = "linear",
    padding: str = "zeros",
    *,
    about_centres: bool = False,
) -> list[tuple[Value, Value]]:
    """The pixels that each point reads, numbered through the whole batch, and their weights.

    `x` is (batch, channels, *spatial). For each point, the int32 `image` picks from the batch, and
    `coordinates` give a position in pixels on each spatial axis.
    """
    if mode not in _OFFSETS or padding not in ("zeros", "border", "reflection"):
        raise InputError(f"unknown interpolation {mode!r} or padding {padding!r}")
    spatial = x.shape[2:]
    x.graph.guards.require_at_most(1, sizes.product(spatial), "cannot sample an empty image")
    axes = zip(coordinates, spatial, strict=True)
    result = []
    for taps in itertools.product(*(_taps(*axis, mode, padding, about_centres) for axis in axes)):
        row = image
        for (index, _), size in zip(taps, spatial, strict=True):
            row = row * size + index
        result.append((row, functools.reduce(operator.mul, (weight for _, weight in taps))))
    return result


def image_grad(x: Value, taps: Sequence[tuple[Value, Value]], grad: Value) -> Value:
    """The gradient of `x`, from its `pixel_taps` and that of their sum, whose channels are last."""
    batch, channels, *spatial = x.shape
    total = creation.full(grad.graph, (batch, *spatial, channels), 0, grad.dtype)
    rows, weights = (views.stack(each) for each in zip(*taps, strict=True))
    shares = grad * weights[..., None]
    rows = views.broadcast_to(rows, shares.shape[:-1])
    return views.move_axis(scatter_blocks(total, rows, shares, "add", total.rank - 1), -1, 1)


def weighted_pixels(
    x: Value,
    image: Value,
    coordinates: Sequence[Value],
    mode: str = "linear",
    padding: str = "zeros",
    *,
    about_centres: bool = False,
) -> list[Value]:
    """The terms whose sum samples `x`, each (*points, channels) in the coordinates' type."""
    rows = views.flatten(views.move_axis(x, 1, -1), -1)
    terms = []
    for row, weight in pixel_taps(
        x, image, coordinates, mode, padding, about_centres=about_centres
    ):
        # A tap outside the image reads some other pixel, which may be infinite.
        term = cast(take(rows, row, 0), weight.dtype) * weight[..., None]
        terms.append(where(absolute(weight[..., None]) <= 0, 0, term))
    return terms


def _grid_sample(x: Value, grid: Value, mode: str, padding: str, align_corners: bool) -> Value:
    grid, coordinates = cast(grid, dtypes.widened(grid.dtype)), []
    for axis, size in enumerate(x.shape[2:]):
        unit = grid[..., x.rank - 3 - axis] + 1
        coordinates.append((unit * (size - 1) if align_corners else unit * size - 1) * 0.5)
    image = creation.positions(coordinates[0], 0)
    terms = weighted_pixels(x, image, coordinates, mode, padding, about_centres=align_corners)
    y = views.move_axis(functools.reduce(operator.add, terms), -1, 1)
    return cast(y, x.dtype)


def _on_arrays(x: Array, grid: Array, **attrs: Any) -> Array:
    graph = Graph()
    pictures = graph.input("x", x.shape, x.dtype)
    places = graph.input("grid", grid.shape, grid.dtype)
    return interpret([_grid_sample(pictures, places, **attrs)], {pictures: x, places: grid}, {})[0]


GRID_SAMPLE = Op("grid_sample", Kind.KERNEL, _on_arrays, _grid_sample)


def grid_sample(
    x: Value,
    grid: Value,
    *,
    mode: str = "linear",
    padding: str = "zeros",
    align_corners: bool = False,
) -> Value:
    """Sample (batch, channels, *spatial) at `grid`, which is (batch, *points, coordinate).

    Coordinates run from -1 to 1, and list the last spatial axis first. `mode` is nearest, linear
    or cubic; `padding` is zeros, border or reflection.
    """
    message = f"the grid {list(grid.shape)} does not fit {list(x.shape)}"
    if x.rank < 3 or grid.rank != x.rank:
        raise InputError(message)
    x.graph.guards.require_equal(grid.shape[0], x.shape[0], message)
    x.graph.guards.require_equal(grid.shape[-1], x.rank - 2, message)
    attrs = {"mode": mode, "padding": padding, "align_corners": align_corners}
    samples = _grid_sample(x, grid, mode, padding, align_corners)
    if x.dtype not in dtypes.FLOATS or grid.dtype == dtypes.float64:
        return samples
    return x.graph.add(GRID_SAMPLE, [x, grid], x.dtype, samples.shape, **attrs)
