"""Runs a model on a picture in parts, or on pictures in turn, and joins the results."""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from anygpu.errors import InputError
from anygpu.images.convention import Convention
from anygpu.images.jobs import Data
from anygpu.images.outputs import ImageOutput
from anygpu.images.picture import Picture
from anygpu.images.placement import Placement, Size, fixed_sides, place, whole
from anygpu.images.tiles import Mosaic, Stretch, out_of_proportion, stretches
from anygpu.ir import dtypes
from anygpu.ir.dtypes import Array
from anygpu.module.module import Key
from anygpu.onnx.fields import Field
from anygpu.runtime.memory.tensor import as_array

_USUAL_SIDE = 512
_SIDES = (2048, 1024, 512, 256, 128)
_MOST_WASTE = 4  # a tile's side over that of the part which it contributes
_ALPHA_REACH = 2  # of the bicubic filter

# The outputs' fields for an axis of the input, as `locality.fields_of` gives them.
Follow = Callable[[Field], Sequence[Field | None] | None]


class Grid(NamedTuple):
    side: int  # unless the model or the format has a size
    overlap: int
    multiple: int  # of where tiles start


class Planes(dict[str, Array]):
    """The bytes of one picture: `pixels`, and perhaps `chroma` or `alpha`."""


def _is_pictures(result: Any) -> bool:
    return isinstance(result, list) and all(isinstance(item, Planes) for item in result)


def asked_grid(convention: Convention) -> Grid:
    return Grid(_USUAL_SIDE, convention.format.overlap, convention.format.multiple)


def exact_grids(picture: Picture, convention: Convention, follow: Follow) -> Iterator[Grid]:
    """Ever finer grids whose tiles give the whole picture's result. For many models, none does."""
    axes, format = convention.axes, convention.format
    is_resized = place(picture.size, convention) != whole(picture.size)
    if is_resized or fixed_sides(convention) != (None, None):
        return
    rank = 3 + axes.batched
    down = rank - 2 - axes.channels_last
    rows, columns = follow(Field(rank, down)), follow(Field(rank, down + 1))
    if rows is None or columns is None:
        return
    fields: list[Field] = []
    for y, x in zip(rows, columns, strict=True):
        if y is None or x is None or y.extra or x.extra or (y.axis + 1, y.step) != (x.axis, x.step):
            return
        fields += [y, x]
    multiple = math.lcm(format.multiple, *(x.period for x in fields))
    if any(length % multiple for length in picture.size):  # padding may depend on the remainder
        return
    reach = max(x.reach + _ALPHA_REACH * math.ceil(x.step) for x in fields)
    overlap = max(format.overlap, math.ceil(reach * 4 / 3))  # neighbours fade within a quarter
    for side in (side // multiple * multiple for side in _SIDES if side < max(picture.size)):
        if side - 2 * overlap >= max(side / _MOST_WASTE, math.lcm(multiple, 2)):
            yield Grid(side, overlap, multiple)


def _mosaic(output: ImageOutput, result: Any, given: Size, size: Size) -> Mosaic:
    """For an array. Its height and width are the axes that follow those of the tile `given`."""
    if not isinstance(result, np.ndarray) or not output.sides(result.ndim):
        raise InputError(f"{output.what} cannot be tiled, since it has no height and width")
    width, height = given
    for down, across in output.sides(result.ndim):
        rows, columns = result.shape[down], result.shape[across]
        if rows * width == columns * height or (rows % height == 0 == columns % width):
            channels = result.shape[-1 if across < result.ndim - 1 else down - 1]
            smooth = _is_smooth(result.dtype, channels if result.ndim > 2 else 1)
            return Mosaic(output.what, size, (down, across), smooth)
    raise out_of_proportion(output.what)


def _is_smooth(dtype: dtypes.DType, channels: int) -> bool:
    """Integers in one channel may be classes, whose mean is a wrong class."""
    return dtype in dtypes.FLOATS or channels in (3, 4)


def tiles_of(picture: Picture, convention: Convention, grid: Grid) -> list[tuple[Stretch, Stretch]]:
    """Each one's rows and columns."""
    columns, rows = (
        stretches(length, chosen or grid.side, grid.overlap, grid.multiple)
        for length, chosen in zip(picture.size, fixed_sides(convention), strict=True)
    )
    return [(row, column) for row in rows for column in columns]


def in_tiles(
    run: Callable[[Picture, Placement], Data],
    picture: Picture,
    convention: Convention,
    grid: Grid,
    outputs: Mapping[Key, ImageOutput],
) -> Data:
    format, fixed = convention.format, (convention.axes.width, convention.axes.height)
    tensors: dict[Key, Mosaic] = {}
    pictures: dict[Key, dict[str, Mosaic]] = {}
    for down, across in tiles_of(picture, convention, grid):
        tile = picture.part(across.start, down.start, across.end, down.end)
        width, height = (
            size if isinstance(size, int) else -(-length // format.multiple) * format.multiple
            for size, length in zip(fixed, tile.size, strict=True)
        )
        for key, result in run(tile, whole(tile.size, (width, height))).items():
            where = (down, across), (height, width)
            if _is_pictures(result) and len(result) == 1:
                held = outputs[key].convention
                assert held is not None
                for name, plane in result[0].items():
                    smooth = _is_smooth(held.dtype, held.count)
                    fresh = Mosaic(outputs[key].what, picture.size, (0, 1), smooth)
                    pictures.setdefault(key, {}).setdefault(name, fresh).add(plane, *where)
                continue
            result = as_array(result)
            if key not in tensors:
                tensors[key] = _mosaic(outputs[key], result, (width, height), picture.size)
            tensors[key].add(result, *where)

    results: Data = {key: mosaic.whole for key, mosaic in tensors.items()}
    for key, planes in pictures.items():
        results[key] = [Planes({name: mosaic.whole for name, mosaic in planes.items()})]
    return results


def joined(runs: Sequence[Data], outputs: Mapping[Key, ImageOutput]) -> Data:
    """The results of pictures that ran one at a time, as those of a batch."""
    if len(runs) == 1:
        return runs[0]
    results: Data = {}
    for key in runs[0]:
        parts = [as_array(run[key]) for run in runs]
        if isinstance(parts[0], list):
            results[key] = [item for part in parts for item in part]
            continue
        shapes = sorted({np.shape(part) for part in parts})
        if len(shapes) > 1 or shapes[0][:1] != (1,):
            raise InputError(
                f"the pictures had to run one at a time, and {outputs[key].what} has the shapes "
                f"{shapes}, which make no batch; run each by itself, or give a size"
            )
        results[key] = np.concatenate(parts)
    return results
