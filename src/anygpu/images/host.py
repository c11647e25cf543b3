"""Resizing for models that run on the CPU, where Pillow is the fast way."""

from dataclasses import replace

import numpy as np

from anygpu.images.picture import Picture
from anygpu.images.placement import Placement
from anygpu.images.video import PACKED

# Pillow would multiply RGBA's colours by its alpha. CMYK is four channels that it leaves apart.
_MODES = {1: "L", 3: "RGB", 4: "CMYK"}


def resized(picture: Picture, placement: Placement, filter: str) -> tuple[Picture, Placement]:
    """The same input, with nothing left to resize if Pillow has a mode for the pixels."""
    from PIL import Image

    depth = picture.pixels.shape[2]
    if not placement._resizes() or depth not in _MODES or picture.pixels.dtype != np.uint8:
        return picture, placement
    pixels = np.ascontiguousarray(picture.pixels)
    image = Image.frombytes(_MODES[depth], picture.size, pixels.data)
    if picture.chroma is not None and picture.to_rgb is not None:
        covered = (0, 0, image.width / 2, image.height / 2)
        chroma = [
            Image.fromarray(plane).resize(image.size, Image.Resampling.NEAREST, covered)
            for plane in np.moveaxis(picture.chroma, 2, 0)
        ]
        matrix = tuple(picture.to_rgb.ravel().tolist())
        image = Image.merge("RGB", [image, *chroma]).convert("RGB", matrix)
        picture = Picture(pixels, PACKED["rgb"])

    left, top, right, bottom = placement.target
    size = right - left, bottom - top
    # Across first, as on a GPU. Pillow itself may go either way, which clips other overshoots.
    (x0, y0, x1, y1), how = placement.source, Image.Resampling[filter.upper()]
    image = image.resize((size[0], image.height), how, (x0, 0, x1, image.height))
    image = image.resize(size, how, (0, y0, size[0], y1))
    result = replace(picture, pixels=np.asarray(image).reshape(size[1], size[0], -1))
    return result, replace(placement, picture_size=size, source=(0, 0, *size))
