"""`ImageFormat`: what the caller says about a model's images."""

import math
import numbers
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import Any, Literal, get_args

from anygpu.errors import InputError

Channels = Literal["rgb", "bgr", "rgba", "bgra", "grey"]
Layout = Literal["nchw", "nhwc"]
Gamma = Literal["srgb", "linear"]
Fit = Literal["stretch", "crop", "letterbox", "tile"]
Filter = Literal["nearest", "bilinear", "bicubic", "lanczos"]


@dataclass(frozen=True, kw_only=True)
class ImageFormat:
    """Describes how a model's tensor holds a picture.

    Args:
        range: The values of black and white. By default the model's `Image.NominalPixelRange`, or
            else (0, 1), or (0, 255) for uint8.
        mean: Subtracted after scaling to `range`. One number, or one for each channel of the model.
        std: The divisor after that, in the same form.
        channels: By default the model's `Image.BitmapPixelFormat`, or else by their number.
        layout: By default, the axis of size 1, 3 or 4 has the channels. The batch axis is optional.
        gamma: `"linear"` undoes sRGB's curve, after resizing. By default the model's
            `Image.ColorSpaceGamma`, or else `"srgb"`.
        size: (width, height). By default the model's, or else the picture's. If the model fixes one
            side, the other keeps the proportions.
        multiple: Open sides are rounded to a multiple of this.
        fit: What happens to a picture with other proportions.
        filter: The resampling filter.
        centre: The share of each side that `"crop"` keeps, such as ImageNet's 0.875.
        fill: The grey level, or the RGB, of a letterbox's bars.
        overlap: How many pixels a tile reaches into its neighbours.
    """

    range: tuple[float, float] | None = None
    mean: float | Sequence[float] = 0.0
    std: float | Sequence[float] = 1.0
    channels: Channels | None = None
    layout: Layout | None = None
    gamma: Gamma | None = None
    size: tuple[int, int] | None = None
    multiple: int = 1
    fit: Fit = "stretch"
    filter: Filter = "bilinear"
    centre: float = 1.0
    fill: float | Sequence[float] = 0.0
    overlap: int = 32

    def __post_init__(self) -> None:
        for name, choices in {"channels": Channels, "layout": Layout, "gamma": Gamma}.items():
            self._require_one_of(name, (*get_args(choices), None))
        self._require_one_of("fit", get_args(Fit))
        self._require_one_of("filter", get_args(Filter))

        span = _numbers(self.range)
        ordered = len(span) == 2 and span[0] < span[1]
        self._require("range", self.range is None or ordered, "(low, high), such as (0, 1)")
        sides = self.size if isinstance(self.size, Sequence) else ()
        whole = len(sides) == 2 and all(_is_count(side, 1) for side in sides)
        self._require("size", self.size is None or whole, "(width, height), in pixels")

        means, deviations, colour = map(_numbers, (self.mean, self.std, self.fill))
        each = "a number, or one for each channel"
        self._require("mean", bool(means), each)
        self._require("std", bool(deviations) and 0 not in deviations, f"{each}, and not 0")
        levels = len(colour) in (1, 3) and all(0 <= level <= 255 for level in colour)
        self._require("fill", levels, "a level of 0 to 255, or three for red, green and blue")

        share = isinstance(self.centre, numbers.Real) and 0 < self.centre <= 1
        self._require("centre", share, "above 0 and at most 1")
        self._require("centre", self.centre == 1 or self.fit == "crop", "used with fit='crop'")
        self._require("multiple", _is_count(self.multiple, 1), "a whole number above 0")
        self._require("overlap", _is_count(self.overlap, 0), "a whole number of pixels")

        for name in ("range", "mean", "std", "size", "fill"):
            if not isinstance(given := getattr(self, name), numbers.Real | None):
                object.__setattr__(self, name, tuple(given))  # the caller may change a list later

    def _require(self, name: str, holds: bool, expected: str) -> None:
        if not holds:
            given = getattr(self, name)
            raise InputError(f"an image format's {name} must be {expected}, but is {given!r}")

    def _require_one_of(self, name: str, choices: Collection[str | None]) -> None:
        listed = ", ".join(repr(choice) for choice in choices if choice)
        given = getattr(self, name)
        self._require(name, isinstance(given, str | None) and given in choices, f"one of {listed}")


def _numbers(given: Any) -> tuple[float, ...]:
    """Nothing, unless it is one finite number or several."""
    try:
        items = [given] if isinstance(given, numbers.Real) else list(given)
    except TypeError:
        return ()
    finite = all(isinstance(item, numbers.Real) and math.isfinite(item) for item in items)
    return tuple(map(float, items)) if finite else ()


def _is_count(given: object, least: int) -> bool:
    return isinstance(given, numbers.Integral) and int(given) >= least
