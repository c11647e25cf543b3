"""The upright pixels of a file or a Pillow image."""

import sys
import threading
from typing import TYPE_CHECKING, Any

import numpy as np

from anygpu import files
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


def is_pillow(given: object) -> bool:
    """Pillow is imported only by those who use it."""
    module = sys.modules.get("PIL.Image")
    return module is not None and isinstance(given, module.Image)


def decode(source: Any) -> tuple[Array, bytes | None]:
    """Levels of 0 to 255 in grey or RGB, perhaps with alpha, and their colour profile."""
    from PIL import Image, UnidentifiedImageError

    name = (getattr(source, "filename", "") or "an image") if is_pillow(source) else source
    try:
        if is_pillow(source):
            return _levels(_upright(source))
        with Image.open(source) as image:
            return _levels(_upright(image))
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
