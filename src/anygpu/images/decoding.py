"""The upright pixels of a file or a Pillow image."""

import contextlib
import io
import os
import sys
import threading
from collections.abc import Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from anygpu import files, limits
from anygpu.errors import InputError
from anygpu.ir.dtypes import Array

if TYPE_CHECKING:
    from PIL import Image

# What makes each of EXIF's orientations upright.
_TURNS = {
    2: "FLIP_LEFT_RIGHT",
    3: "ROTATE_180",
    4: "FLIP_TOP_BOTTOM",
    5: "TRANSPOSE",
    6: "ROTATE_270",
    7: "TRANSVERSE",
    8: "ROTATE_90",
}
# Threads that share an image must not read its file at once. One lock would stall all the others.
_LOCKS = [threading.Lock() for _ in range(251)]
# The further frames of other formats are previews, gain maps or layers, as in a phone's JPEG.
_PAGED_FORMATS = {"TIFF", "DCX"}
_ANIMATED_FORMATS = {"GIF", "PNG", "WEBP", "AVIF", "FLI"}
_SUBFILE_TYPE, _THUMBNAIL_OR_MASK = 254, 0b101  # a tag of TIFF's


@dataclass(frozen=True)
class ReadFile:
    """A file's bytes at the time of a call, to be decoded later."""

    path: str
    contents: bytes

    def __fspath__(self) -> str:
        return self.path


class Timing(NamedTuple):
    """Of a frame of an animation."""

    milliseconds: float
    loops: int | None


class Page(NamedTuple):
    levels: Array  # of 0 to 255 in grey or RGB, perhaps with alpha
    colour_profile: bytes | None
    timing: Timing | None = None


def is_pillow(given: object) -> bool:
    """Pillow is imported only by those who use it, and another thread may be in the middle."""
    return isinstance(given, getattr(sys.modules.get("PIL.Image"), "Image", ()))


def decode(source: Any, animated: bool = False) -> list[Page]:
    """A file's pages and, if `animated`, its frames. A Pillow image is the one that it is at."""
    from PIL import Image

    if is_pillow(source):
        with _reading(getattr(source, "filename", "") or "an image"):
            return [Page(*_levels(_upright(source)))]
    file = io.BytesIO(source.contents) if isinstance(source, ReadFile) else source
    with _reading(os.fspath(source)), Image.open(file) as image:
        pages, pixels = [], 0
        is_animation = animated and image.format in _ANIMATED_FORMATS
        for _ in _seek_each(image, is_animation):
            if (pixels := pixels + image.width * image.height) > limits.MOST_PIXELS:
                raise InputError(f"its pages have more than {limits.MOST_PIXELS:,} pixels")
            page = Page(*_levels(_upright(image)))
            if is_animation and "duration" in image.info:
                page = page._replace(timing=Timing(image.info["duration"], image.info.get("loop")))
            pages.append(page)
        return pages


def has_several(path: os.PathLike[str]) -> bool:
    """Whether a file has several pages or frames. Damage is left for `decode` to report."""
    from PIL import Image

    with contextlib.suppress(InputError), _reading(""), Image.open(path) as image:
        return any(_seek_each(image, image.format in _ANIMATED_FORMATS))
    return False


def _seek_each(image: Any, is_animation: bool) -> Iterator[int]:
    """Turn to each page, and give its number."""
    yield 0
    if is_animation or image.format in _PAGED_FORMATS:
        for number in range(1, getattr(image, "n_frames", 1)):
            image.seek(number)
            if not getattr(image, "tag_v2", {}).get(_SUBFILE_TYPE, 0) & _THUMBNAIL_OR_MASK:
                yield number


@contextlib.contextmanager
def _reading(name: str) -> Iterator[None]:
    from PIL import UnidentifiedImageError

    try:
        yield
    except UnidentifiedImageError as error:
        raise InputError(f"cannot read {name}: it is not an image") from error
    except MemoryError:
        raise
    except Exception as error:  # Pillow's decoders report damage with errors of many types
        raise InputError(f"cannot read {name}: {files.reason(error)}") from error


def _load(image: Any) -> None:
    if getattr(image, "tile", None) and image.fp is None:
        raise InputError("it was closed before its pixels were read")
    if image.format != "TIFF":
        image.load()
        return
    # Pillow maps a file that has a name into memory, which scrambles a TIFF that lies on its side.
    name, image.filename = image.filename, ""
    try:
        image.load()
    finally:
        image.filename = name


def _upright(image: "Image.Image") -> "Image.Image":
    from PIL import ExifTags, Image

    with _LOCKS[id(image) % len(_LOCKS)]:
        _load(image)  # which itself turns a TIFF upright, and finds the EXIF at the end of a PNG
        try:
            turn = _TURNS.get(image.getexif().get(ExifTags.Base.Orientation, 1))
        except Exception:  # viewers too show a picture whose EXIF is damaged as it lies
            turn = None
    # `ImageOps.exif_transpose` also writes the EXIF anew, and so fails on any damaged tag.
    return image if turn is None else image.transpose(Image.Transpose[turn])


def _levels(image: "Image.Image") -> tuple[Array, bytes | None]:
    if image.mode.startswith("I") or image.mode == "F":
        return _deep_grey(image), None

    # A grey or CMYK profile does not describe the pixels once they are RGB.
    profile = image.info.get("icc_profile") if image.mode in ("RGB", "RGBA", "P") else None
    mode = "L" if image.mode in ("1", "L", "LA", "La") else "RGB"
    mode += "A" * image.has_transparency_data
    return np.asarray(image if image.mode == mode else image.convert(mode)), profile


def _deep_grey(image: "Image.Image") -> Array:
    """Pillow's own conversion would clip these instead of scaling them."""
    values, white = np.asarray(image, np.float32), 1 if image.mode == "F" else 65535
    least, most = values.min(initial=np.inf), values.max(initial=-np.inf)
    # Floats and 32-bit integers do not say what white is. A 16-bit PGM opens as the latter.
    may_be_bytes = image.mode == "I" and image.format not in ("PPM", "PNG") and 0 < most <= 255
    overshoots = not (-white / 2 <= least and most <= white * 1.5)
    if overshoots or may_be_bytes:
        raise InputError(
            f"its values span {least:g}..{most:g}, where black to white would be 0..{white}; "
            "scale it to that, or convert it to 8 bits"
        )
    levels: Array = (values * (255 / white)).clip(0, 255)
    if isinstance(clear := image.info.get("transparency"), int):
        return np.dstack([levels, np.float32(255) * (values != clear)])
    return levels
