"""The graphs between a texture's texels and a model's tensors, which fuse with the model's own."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from anygpu import ops
from anygpu.errors import InputError
from anygpu.graphics.formats import decoded, encoded, reordered
from anygpu.graphics.texture import Texture
from anygpu.images import colour, intake, outlet
from anygpu.images.convention import Axes, Convention, Dimension
from anygpu.images.format import ImageFormat
from anygpu.images.placement import place
from anygpu.ir import dtypes
from anygpu.ir.dtypes import Array, DType
from anygpu.ir.graph import Value


def pair_convention(
    what: str, dtype: DType | None, shape: Sequence[Dimension] | None
) -> Convention:
    """Two channels are no colours, but such as motion vectors. They pass as they are."""
    if shape is not None and len(shape) in (3, 4) and dtype in dtypes.FLOATS:
        for axes in (Axes.of(shape, False), Axes.of(shape, True)):
            if axes.channels == 2:
                unchanged = (False, 0, 1, np.zeros(2), np.ones(2), ImageFormat(), ())
                return Convention(axes, np.dtype(dtype), "rg", *unchanged)
    raise InputError(
        f"a texture of two channels needs floats with an axis of 2 channels, "
        f"but {what} is {dtype}{list(shape or ())}"
    )


def _taken(levels: Value, positions: Array, axis: int) -> Value:
    first, count = int(positions[0]), len(positions)
    if np.array_equal(positions, np.arange(first, first + count)):
        return levels if count == levels.shape[axis] else ops.narrow(levels, axis, first, count)
    return ops.gather(levels, levels.graph.constant(positions), axis)


def to_tensor(texels: Value, texture: Texture, convention: Convention) -> Value:
    """Resized and normalised, as a picture would be."""
    format, placement = texture._format, place((texture.width, texture.height), convention)
    tables, (rows,), (columns,) = intake.placing([placement], convention)
    is_grey = len(format.letters) == 1
    if is_grey:
        tables["least_alpha"] = np.full(1, 255, np.float32)
    wanted = "".join("rgba"[place] for place in intake.loaded_channels(convention))
    wanted = "r" if is_grey and convention.count == 1 else wanted

    texels = _taken(_taken(ops.reshape(texels, (1, *texels.shape)), rows, 1), columns, 2)
    levels = decoded(reordered(texels, format.letters, wanted), format)
    if texture.gamma == "linear" and not convention.linear:
        levels = colour.to_srgb(levels)
    convention = replace(convention, linear=convention.linear and texture.gamma == "srgb")
    constants = {name: texels.graph.constant(table) for name, table in tables.items()}
    return intake.from_levels(levels, convention, constants, format.is_bounded)


def to_texels(
    what: str, x: Value, texture: Texture, convention: Convention, may_skip_alpha: bool
) -> Value:
    """With `may_skip_alpha`, three channels that already lie in the texture's order stay three.

    Each element of `x` is then one of the result, so the kernel that computes it can store it.
    """
    format, levels = texture._format, outlet.to_levels(x, convention)
    batch, height, width, _ = levels.shape
    if (batch, height, width) != (1, texture.height, texture.width):
        pictures = "a picture" if batch == 1 else f"{batch} pictures"
        raise InputError(f"{what} is {pictures} of {width}×{height}, which does not fill {texture}")
    if len(format.letters) == 1 < convention.count:
        raise InputError(f"{what} has {convention.count} channels, which do not fit {texture}")
    if texture.gamma is not None and convention.linear != (texture.gamma == "linear"):
        levels = colour.to_srgb(levels) if convention.linear else colour.to_linear(levels)
    if not (may_skip_alpha and format.letters == f"{convention.channels}a"):
        levels = outlet.picked(levels, convention, format.letters)
    return ops.reshape(encoded(levels, format), levels.shape[1:])
