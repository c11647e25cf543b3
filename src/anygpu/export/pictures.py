"""The graphs between pixels of any size and a model's tensors, which fuse with the model's own.

A session makes its tables for resizing on the host. An export has no Python there, so these are
computed by the GPU, in integers, which `fp16` leaves exact.
"""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from anygpu import ops
from anygpu.errors import InputError
from anygpu.graphics import formats
from anygpu.graphics.formats import Format
from anygpu.images import colour, intake, outlet
from anygpu.images.convention import Convention
from anygpu.images.outputs import ImageOutput
from anygpu.images.placement import fixed_sides
from anygpu.ir import dtypes, sizes
from anygpu.ir.graph import Graph, Value
from anygpu.ir.sizes import Size
from anygpu.onnx.conversion import Conversion

_WITHOUT_TEXTURES = [
    Format(f"{letters}8", 0, 0, letters, dtypes.uint8) for letters in ("rgb", "bgr")
]
FORMATS = {
    x.name.replace("_unorm", ""): x
    for x in (*_WITHOUT_TEXTURES, *formats.FORMATS)
    if len(x.letters) != 2 and not x.is_depth
}


def name_of(format: Format) -> str:
    return next(name for name, x in FORMATS.items() if x == format)


class _Side(NamedTuple):
    """`length` pixels, of which `filled` show the picture's `size` at `step / scale` to each."""

    size: Size
    length: Size
    filled: Size
    step: Size
    scale: Size


def _is_equal(a: Size, b: Size) -> Size:
    return 1 - sizes.minimum(sizes.maximum(a - b, b - a), 1)


def _rounded(a: Size, b: Size) -> Size:
    """Halves go to the even number, as in Python."""
    up = (2 * a + b) // (2 * b)
    return up - up % 2 * _is_equal((2 * a + b) % (2 * b), 0)


def _sides(width: Size, height: Size, convention: Convention) -> list[_Side]:
    """As `placement.place` has them."""
    fit, multiple, (wide, high) = (
        convention.format.fit,
        convention.format.multiple,
        fixed_sides(convention),
    )
    over, under = (wide, width) if wide else (high, height) if high else (1, 1)

    def open_side(size: Size) -> Size:
        side = sizes.maximum(_rounded(size * over, under), 1)
        steps = {"letterbox": sizes.ceil_divide(side, multiple), "crop": side // multiple}
        return sizes.maximum(steps.get(fit, _rounded(side, multiple)), 1) * multiple

    is_open, lengths = not (wide or high), (wide or open_side(width), high or open_side(height))
    sides = []
    for turn in (1, -1):
        (size, other), (length, other_length) = (width, height)[::turn], lengths[::turn]
        if fit == "crop":
            scale = length * other_length
            step = sizes.minimum(size * other_length, other * length)
            sides.append(
                _Side(size, length, length, sizes.minimum(step, scale) if is_open else step, scale)
            )
            continue
        filled = length
        if fit == "letterbox":
            fitted = sizes.maximum(_rounded(size * other_length, other), 1)
            filled = size if is_open else sizes.minimum(fitted, length)
        sides.append(_Side(size, length, filled, size, filled))
    return sides


def _taps(graph: Graph, side: _Side) -> list[Value]:
    """The bilinear filter of `taps.taps_of`. Positions count in 1 / (2 * scale) of a pixel."""
    size, length, filled, step, scale = side
    count = sizes.minimum(2 * sizes.ceil_divide(sizes.maximum(size, filled), filled), size)
    places = ops.iota(graph, length, dtypes.int64) - _rounded(length - filled, 2)
    within = ops.clip(places, 0, filled - 1)
    whole_pixels = _is_equal(step, scale) * (
        (size - filled) % 2
    )  # a crop at the picture's own scale
    middle = graph.size_tensor([size - whole_pixels], (), dtypes.int64) * scale
    centres, reach = (2 * within + 1 - filled) * step + middle, 2 * sizes.maximum(step, scale)
    first = ops.clip((centres - reach + scale) / (2 * scale), 0, size - count)
    taps = 2 * (first[:, None] + ops.iota(graph, count, dtypes.int64)) + 1
    weights = ops.maximum(reach - ops.absolute(taps * scale - centres[:, None]), 0)
    total = ops.reshape(ops.reduce_sum(weights, 1), (length, 1))
    shares = ops.cast(weights, dtypes.float32) / ops.cast(total, dtypes.float32)
    inside = ops.cast(ops.equal(places, within), dtypes.float32)
    return [x[None] for x in (ops.cast(first, dtypes.int32), shares, inside)]


def to_tensor(pixels: Value, format: Format, convention: Convention) -> Value:
    (height, width, _), graph = pixels.shape, pixels.graph
    tables: dict[str, Value] = {}
    resizes = any(fixed_sides(convention)) or convention.format.multiple > 1
    if (height, width) != fixed_sides(convention)[::-1] and resizes:
        for way, side in zip(("across", "down"), _sides(width, height, convention), strict=True):
            names = (f"{table}_{way}" for table in ("first", "weights", "inside"))
            tables |= zip(names, _taps(graph, side), strict=True)
    elif convention.format.fit == "letterbox":
        tables = {
            f"inside_{way}": graph.constant([[1.0]], dtypes.float32) for way in ("across", "down")
        }

    wanted = "".join("rgba"[place] for place in intake.loaded_channels(convention))
    if "a" not in format.letters:
        tables["least_alpha"], wanted = (
            graph.constant(np.full(1, 255, np.float32)),
            wanted.replace("a", "r"),
        )
    wanted = "r" if len(format.letters) == convention.count == 1 else wanted
    levels = formats.decoded(formats.reordered(pixels[None], format.letters, wanted), format)
    return intake.from_levels(levels, convention, tables, format.is_bounded)


def before(name: str, format: Format, convention: Convention) -> Conversion:
    if convention.format.fit == "tile":
        raise InputError("an export cannot cut pictures into tiles")
    if isinstance(batch := convention.axes.batch, int) and batch != 1:
        raise InputError(
            f"input {name!r} takes {batch} pictures at once, and an export gives it one"
        )
    conversion = Conversion(
        f"image {name}",
        format.name,
        lambda x: [to_tensor(x["pixels"], format, convention)],
        ["pixels"],
        ["tensor"],
    )
    conversion.target = name
    return conversion


def after(name: str, format: Format, output: ImageOutput) -> Conversion:
    def convert(inputs: Mapping[str, Value]) -> Sequence[Value]:
        x, convention = output.as_images(inputs["tensor"])
        levels = outlet.to_levels(x, convention)
        batch, *sides, _ = levels.shape
        x.graph.guards.require_equal(batch, 1, f"{output.what} must be one picture")
        if len(format.letters) == 1 < convention.count:
            raise InputError(f"{output.what} has {convention.count} channels, and so is not grey")
        levels = colour.to_srgb(levels) if convention.linear else levels
        pixels = formats.encoded(outlet.picked(levels, convention, format.letters), format)
        return [ops.reshape(pixels, (*sides, len(format.letters)))]

    conversion = Conversion(f"picture {name}", format.name, convert, ["tensor"], ["pixels"])
    conversion.source = name
    return conversion


def repitched(graph: Graph, format: Format) -> Value:
    """Direct3D 12 copies a texture only to and from rows that are aligned."""
    source = graph.input("source", ("height", "pitch", len(format.letters)), format.dtype)
    width = graph.input("width", (0, "width"), dtypes.uint8).shape[1]
    return ops.gather(source, ops.minimum(ops.iota(graph, width), source.shape[1] - 1), 1)
