"""One decoded picture, from a file, a Pillow image, an array or a video frame."""

import numbers
import os
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from anygpu import files
from anygpu.errors import InputError
from anygpu.images import decoding
from anygpu.images.decoding import Timing, is_pillow
from anygpu.images.video import PACKED, VideoFrame
from anygpu.ir.dtypes import Array

KINDS = (
    "a path, a Pillow image, a VideoFrame or a uint8 array of [height, width] or "
    "[height, width, channels]"
)
# By the channels of an array: grey, grey and alpha, RGB, RGBA.
_ORDERS = {1: (0, 0, 0, None), 2: (0, 0, 0, 1), 3: PACKED["rgb"], 4: PACKED["rgba"]}


@dataclass(frozen=True)
class Picture:
    """It is upright, and a view of the caller's memory where that is possible."""

    pixels: Array  # [height, width, depth], in levels of 0 to 255; float32 if they are finer
    order: tuple[int, int, int, int | None]  # where red, green, blue and alpha lie in a pixel
    colour_profile: bytes | None = None
    chroma: Array | None = None  # of NV12, whose `pixels` are its luma
    to_rgb: Array | None = None
    file: Path | None = None  # that it was read from
    timing: Timing | None = None

    @property
    def size(self) -> tuple[int, int]:
        return self.pixels.shape[1], self.pixels.shape[0]

    @property
    def alpha(self) -> "Picture | None":
        place = self.order[3]
        return None if place is None else of_array(self.pixels[..., place])

    def part(self, left: int, top: int, right: int, bottom: int) -> "Picture":
        """`left` and `top` are even, since four pixels may share their chroma."""
        chroma = self.chroma
        if chroma is not None:
            chroma = chroma[top // 2 : -(-bottom // 2), left // 2 : -(-right // 2)]
        return replace(self, pixels=self.pixels[top:bottom, left:right], chroma=chroma)

    def copy(self) -> "Picture":
        chroma = None if self.chroma is None else self.chroma.copy()
        return replace(self, pixels=self.pixels.copy(), chroma=chroma)


def is_pixels(given: object) -> bool:
    """Whether it is an array that can be one picture."""
    if not isinstance(given, np.ndarray) or given.dtype != np.uint8:
        return False
    return given.ndim == 2 or (given.ndim == 3 and given.shape[2] in _ORDERS)


def is_picture(given: object) -> bool:
    """Arrays aside, which may as well be tensors."""
    return isinstance(given, str | os.PathLike | VideoFrame | Picture) or is_pillow(given)


def of_array(array: Array, colour_profile: bytes | None = None) -> Picture:
    pixels = array[..., None] if array.ndim == 2 else array
    return Picture(pixels, _ORDERS[pixels.shape[2]], colour_profile)


def pictures_of(given: Any, animated: bool = False) -> list[Picture]:
    """One, or each page of a file. An animation gives its first frame, unless `animated`."""
    if isinstance(given, Picture):
        return [given]
    if isinstance(given, VideoFrame):
        order = PACKED.get(given.format, _ORDERS[1])
        return [Picture(given._pixels, order, None, given._chroma, given._to_rgb)]
    if is_pixels(given):
        pictures = [of_array(given)]
    elif is_picture(given):
        pages = decoding.decode(given, animated)
        file = None if is_pillow(given) else files.resolved(given)
        pictures = [
            replace(of_array(levels, profile), file=file, timing=timing)
            for levels, profile, timing in pages
        ]
    else:
        is_array = isinstance(given, np.ndarray)
        kind = f"{given.dtype}{list(given.shape)}" if is_array else type(given).__name__
        raise InputError(f"a picture is {KINDS}, but got {kind}")
    for width, height in (picture.size for picture in pictures):
        if 0 in (width, height):
            raise InputError(f"a picture cannot be {width}×{height}")
    return pictures


def size_of(given: Any) -> tuple[int, int]:
    """The width and the height of a picture, or those two numbers themselves."""
    if not isinstance(given, tuple):
        first, *others = dict.fromkeys(picture.size for picture in pictures_of(given))
        if others:
            raise InputError(f"the pages of {given} differ in size; give one's (width, height)")
        return first
    if len(given) != 2 or not all(isinstance(x, numbers.Integral) and int(x) > 0 for x in given):
        raise InputError(f"a picture's size is (width, height), not {given!r}")
    return int(given[0]), int(given[1])
