"""One decoded picture, from a file, a Pillow image, an array or a video frame."""

import numbers
import os
import sys
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

import numpy as np

from anygpu import files
from anygpu.errors import InputError
from anygpu.images.video import PACKED, VideoFrame
from anygpu.ir.dtypes import Array

if TYPE_CHECKING:
    from PIL import Image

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


def is_pillow(given: object) -> bool:
    """Pillow is imported only by those who use it."""
    module = sys.modules.get("PIL.Image")
    return module is not None and isinstance(given, module.Image)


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


def picture_of(given: Any) -> Picture:
    if isinstance(given, Picture):
        return given
    if isinstance(given, VideoFrame):
        order = PACKED.get(given.format, _ORDERS[1])
        return Picture(given._pixels, order, None, given._chroma, given._to_rgb)
    if is_pixels(given):
        picture = of_array(given)
    elif is_picture(given):
        picture = _decode(given)
    else:
        is_array = isinstance(given, np.ndarray)
        kind = f"{given.dtype}{list(given.shape)}" if is_array else type(given).__name__
        raise InputError(
            "a picture is a path, a Pillow image, a VideoFrame or a uint8 array of "
            f"[height, width] or [height, width, channels], but got {kind}"
        )
    if 0 in picture.size:
        raise InputError(f"a picture cannot be {picture.size[0]}×{picture.size[1]}")
    return picture


def size_of(given: Any) -> tuple[int, int]:
    """The width and the height of a picture, or those two numbers themselves."""
    if not isinstance(given, tuple):
        return picture_of(given).size
    if len(given) != 2 or not all(isinstance(x, numbers.Integral) and int(x) > 0 for x in given):
        raise InputError(f"a picture's size is (width, height), not {given!r}")
    return int(given[0]), int(given[1])


def _decode(source: Any) -> Picture:
    from PIL import Image, UnidentifiedImageError

    name = (getattr(source, "filename", "") or "an image") if is_pillow(source) else source
    try:
        if is_pillow(source):
            return _of_pillow(source)
        with Image.open(source) as image:
            return _of_pillow(image)
    except UnidentifiedImageError as error:
        raise InputError(f"cannot read {name}: it is not an image") from error
    except MemoryError:
        raise
    except Exception as error:  # Pillow's decoders report damage with errors of many types
        raise InputError(f"cannot read {name}: {files.reason(error)}") from error


def _of_pillow(image: "Image.Image") -> Picture:
    from PIL import ExifTags, ImageOps

    image.load()  # which itself turns a TIFF upright, and finds the EXIF at the end of a PNG
    if image.getexif().get(ExifTags.Base.Orientation, 1) != 1:
        image = ImageOps.exif_transpose(image)
    if image.mode.startswith("I") or image.mode == "F":
        return _of_deep_grey(image)

    # A grey or CMYK profile does not describe the pixels once they are RGB.
    profile = image.info.get("icc_profile") if image.mode in ("RGB", "RGBA", "P") else None
    mode = "L" if image.mode in ("1", "L", "LA", "La") else "RGB"
    mode += "A" * image.has_transparency_data
    return of_array(np.asarray(image if image.mode == mode else image.convert(mode)), profile)


def _of_deep_grey(image: "Image.Image") -> Picture:
    """Pillow's own conversion would clip these instead of scaling them."""
    values = np.asarray(image, np.float32)
    levels = (values * 255 if image.mode == "F" else values / 257).clip(0, 255)
    if isinstance(clear := image.info.get("transparency"), int):
        return of_array(np.dstack([levels, np.float32(255) * (values != clear)]))
    return of_array(levels)
