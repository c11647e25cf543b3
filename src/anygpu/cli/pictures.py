"""Read and write image files, as people really save them."""

from dataclasses import dataclass
from pathlib import Path
from typing import IO

import numpy as np
from PIL import Image, ImageOps, UnidentifiedImageError

from anygpu.cli import console
from anygpu.errors import InputError

_FORMATS_WITH_ALPHA = {"PNG", "WEBP", "TIFF", "AVIF"}
_LOSSY_QUALITY = 95


@dataclass(frozen=True)
class Picture:
    """An upright image. Its mode is RGB, L, or F (0 to 255) for grey of more than 8 bits."""

    path: Path
    image: Image.Image
    alpha: Image.Image | None = None
    colour_profile: bytes | None = None


def read_picture(path: Path) -> Picture:
    try:
        with Image.open(path) as opened:
            image = ImageOps.exif_transpose(opened)
    except UnidentifiedImageError as error:
        raise InputError(f"cannot read {path}: it is not an image, .npy or .npz file") from error
    # Pillow's decoders report damage with errors of many types.
    except Exception as error:
        raise InputError(f"cannot read {path}: {console.reason(error)}") from error

    if image.mode.startswith("I") or image.mode == "F":
        # Pillow's own conversion would clip these instead of scaling them.
        white = 1 if image.mode == "F" else 65535
        return Picture(path, Image.fromarray(np.asarray(image, np.float32) * (255 / white)))
    # A grey or CMYK profile does not describe the pixels once they are RGB.
    profile = image.info.get("icc_profile") if image.mode in ("RGB", "RGBA", "P") else None
    if image.has_transparency_data:
        image = image.convert("RGBA")
        return Picture(path, image.convert("RGB"), image.getchannel("A"), profile)
    return Picture(path, image.convert("RGB"), None, profile)


def writable_format(path: Path) -> str | None:
    """Return Pillow's name for the format that a file's suffix asks for, if it can write it."""
    name = Image.registered_extensions().get(path.suffix.lower())
    return name if name in Image.SAVE else None


def write_picture(file: IO[bytes], picture: Picture) -> None:
    name = writable_format(picture.path)
    image = picture.image
    if picture.alpha is not None and name in _FORMATS_WITH_ALPHA:
        image = image.copy()
        image.putalpha(picture.alpha)
    elif picture.alpha is not None:
        console.note(f"{picture.path} is written without the input's transparency; .png keeps it")
    options = {"quality": _LOSSY_QUALITY} if name in ("JPEG", "WEBP", "AVIF") else {}
    image.save(file, name, icc_profile=picture.colour_profile, **options)
