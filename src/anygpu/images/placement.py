"""Where a picture goes in a model's input."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from anygpu import limits
from anygpu.errors import InputError
from anygpu.images.convention import Convention

Size = tuple[int, int]


@dataclass(frozen=True)
class Placement:
    """The part `source` of a picture fills the part `target` of a model's input.

    Sizes are (width, height), and parts are (left, top, right, bottom), all in pixels.
    """

    picture_size: Size
    input_size: Size
    source: tuple[float, float, float, float]
    target: tuple[int, int, int, int]

    def to_picture(self, coordinates: ArrayLike) -> NDArray[Any]:
        """Map points or boxes from the model's input to the picture, and keep them inside it.

        The last axis holds x and y in turn, as (x, y) and (left, top, right, bottom) do.
        """
        try:
            given = np.asarray(coordinates, np.float64)
        except (TypeError, ValueError) as error:
            raise InputError(f"coordinates must be an array of numbers: {error}") from None
        if given.ndim == 0 or given.shape[-1] % 2:
            raise InputError(f"coordinates come as x, y pairs, not in a shape {list(given.shape)}")
        source, target = (np.reshape(part, (2, 2)) for part in (self.source, self.target))
        scale = (source[1] - source[0]) / (target[1] - target[0])
        points = (given.reshape(-1, 2) - target[0]) * scale + source[0]
        mapped: NDArray[Any] = points.clip(0, self.picture_size).reshape(given.shape)
        return mapped

    def _resizes(self) -> bool:
        (left, top, right, bottom), target = self.source, self.target
        sides = target[2] - target[0], target[3] - target[1]
        return (right - left, bottom - top) != sides or bool(left % 1 or top % 1)

    def _enlarged(self, size: Size) -> "Placement":
        """The same, for an output of this size in place of the input."""
        scale = size[0] / self.input_size[0]
        left, top, right, bottom = (round(edge * scale) for edge in self.target)
        target = left, top, max(right, left + 1), max(bottom, top + 1)
        return Placement(self.picture_size, size, self.source, target)


def whole(size: Size, input_size: Size | None = None) -> Placement:
    """A picture at its own scale, at the top left."""
    return Placement(size, input_size or size, (0, 0, *size), (0, 0, *size))


def fixed_sides(convention: Convention) -> tuple[int | None, int | None]:
    """The width and the height that the model or the caller has set."""
    axes, chosen = convention.axes, convention.format.size or (None, None)
    width, height = (
        side if isinstance(side, int) else other
        for side, other in zip((axes.width, axes.height), chosen, strict=True)
    )
    return width, height


def _rounded(side: float, multiple: int, fit: str) -> int:
    """A letterbox adds to a side, and a crop takes from it."""
    steps = max(round(side), 1) / multiple
    count = {"letterbox": np.ceil, "crop": np.floor}.get(fit, np.round)(steps)
    return max(int(count), 1) * multiple


def place(size: Size, convention: Convention) -> Placement:
    """As Pillow's `resize`, `ImageOps.fit` and `ImageOps.pad` do it."""
    (width, height), format = size, convention.format
    if format.fit == "tile":  # the joined results are those of the whole picture
        return whole(size)
    wide, high = fixed_sides(convention)
    is_open = wide is None and high is None
    scale = wide / width if wide else high / height if high else format.centre
    wide = wide or _rounded(width * scale, format.multiple, format.fit)
    high = high or _rounded(height * scale, format.multiple, format.fit)
    if wide * high > limits.MOST_PIXELS:
        raise InputError(
            f"a picture would be resized to {wide}×{high}, "
            f"but the limit is {limits.MOST_PIXELS:,} pixels"
        )

    if format.fit == "crop":
        scale = max(wide / width, high / height)
        scale = max(scale, 1) if is_open else scale / format.centre
        across, down = min(wide / scale, width), min(high / scale, height)
        left, top = (width - across) / 2, (height - down) / 2
        left, top = (left // 1, top // 1) if scale == 1 else (left, top)
        source = left, top, min(left + across, width), min(top + down, height)
        return Placement(size, (wide, high), source, (0, 0, wide, high))
    if format.fit == "letterbox":
        scale = 1 if is_open else min(wide / width, high / height)
        columns, rows = (max(round(side * scale), 1) for side in size)
        x, y = round((wide - columns) / 2), round((high - rows) / 2)
        return Placement(size, (wide, high), (0, 0, *size), (x, y, x + columns, y + rows))
    return Placement(size, (wide, high), (0, 0, *size), (0, 0, wide, high))
