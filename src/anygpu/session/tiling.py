"""Runs a model on a picture in parts, or on pictures in turn, and joins the results."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from anygpu.errors import InputError
from anygpu.images.convention import Convention
from anygpu.images.picture import Picture
from anygpu.images.placement import Placement, Size, fixed_sides, whole
from anygpu.images.tiles import Mosaic, Stretch, out_of_proportion, stretches
from anygpu.ir import dtypes
from anygpu.ir.dtypes import Array
from anygpu.onnx.tasks import Key
from anygpu.onnx.trace import as_array
from anygpu.session.flow import Data
from anygpu.session.image_outputs import ImageOutput

_USUAL_SIDE = 512
_SIDES = (2048, 1024, 512, 256, 128)


class Planes(dict[str, Array]):
    """The bytes of one picture: `pixels`, and perhaps `chroma` or `alpha`."""


def _is_pictures(result: Any) -> bool:
    return isinstance(result, list) and all(isinstance(item, Planes) for item in result)


def sides_to_try(picture: Picture, convention: Convention) -> Iterator[int]:
    """For a picture that is too large. Tiles cannot stand in for a size that was asked for."""
    if fixed_sides(convention) == (None, None) and convention.format.centre == 1:
        yield from (side for side in _SIDES if side < max(picture.size))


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


def tiles_of(
    picture: Picture, convention: Convention, side: int | None
) -> list[tuple[Stretch, Stretch]]:
    """Each one's rows and columns."""
    format = convention.format
    columns, rows = (
        stretches(length, chosen or side or _USUAL_SIDE, format.overlap, format.multiple)
        for length, chosen in zip(picture.size, fixed_sides(convention), strict=True)
    )
    return [(row, column) for row in rows for column in columns]


def in_tiles(
    run: Callable[[Picture, Placement], Data],
    picture: Picture,
    convention: Convention,
    side: int | None,
    outputs: Mapping[Key, ImageOutput],
) -> Data:
    format, fixed = convention.format, (convention.axes.width, convention.axes.height)
    tensors: dict[Key, Mosaic] = {}
    pictures: dict[Key, dict[str, Mosaic]] = {}
    for down, across in tiles_of(picture, convention, side):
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
