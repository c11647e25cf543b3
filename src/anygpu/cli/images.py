"""Turn pictures into the tensors that a model wants, and its tensors into pictures."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from anygpu import TensorInfo
from anygpu.cli import console
from anygpu.cli.pictures import Picture
from anygpu.errors import InputError

Shape = Sequence[int | str | None]


@dataclass(frozen=True)
class PixelRange:
    """The values that stand for black and white."""

    low: float
    high: float

    @staticmethod
    def parse(text: str) -> "PixelRange":
        try:
            low, high = map(float, text.split(".."))
        except ValueError:
            low = high = math.nan
        if not -math.inf < low < high < math.inf:
            raise InputError(f"--range must be like 0..1, 0..255 or -1..1, not {text!r}")
        return PixelRange(low, high)

    def __str__(self) -> str:
        return f"{self.low:g}..{self.high:g}"


_BYTES = PixelRange(0, 255)
_UNIT = PixelRange(0, 1)
_NOMINAL_RANGES = {
    "nominalrange_0_255": _BYTES,
    "normalized_0_1": _UNIT,
    "normalized_1_1": PixelRange(-1, 1),
    "nominalrange_16_235": PixelRange(16, 235),
}


@dataclass(frozen=True)
class Layout:
    """How a tensor holds one image. A size is None where the model takes any."""

    batched: bool
    channels_last: bool
    channels: int
    height: int | None
    width: int | None

    @staticmethod
    def of(shape: Shape, prefer_channels_last: bool = False) -> "Layout | None":
        sizes = [size if isinstance(size, int) and size >= 0 else None for size in shape]
        batched = len(sizes) == 4
        if len(sizes) not in (3, 4) or 0 in sizes or (batched and sizes[0] not in (1, None)):
            return None
        for channels_last in (prefer_channels_last, not prefer_channels_last):
            first, middle, last = sizes[-3:]
            channels, height, width = (last, first, middle) if channels_last else sizes[-3:]
            if channels is not None and channels in (1, 3):
                return Layout(batched, channels_last, channels, height, width)
        return None

    def fit(self, width: int, height: int) -> tuple[int, int]:
        """Return the size to give the model, keeping proportions if only one side is fixed."""
        if self.width and self.height:
            return self.width, self.height
        scale = self.width / width if self.width else (self.height or height) / height
        return max(1, round(width * scale)), max(1, round(height * scale))


class ImageConverter:
    """Converts one run's images, in both directions, by the conventions of one model."""

    def __init__(self, metadata: Mapping[str, str], chosen_range: PixelRange | None) -> None:
        # ONNX defines these keys and values to be case-insensitive.
        lowered = {key.lower(): value.lower() for key, value in metadata.items()}
        nominal_range = _NOMINAL_RANGES.get(lowered.get("image.nominalpixelrange", ""))
        self._known_range = chosen_range or nominal_range
        self._blue_first = lowered.get("image.bitmappixelformat", "").startswith("bgr")
        self._channels_last = False
        self._pictures: list[Picture] = []

    def to_tensor(self, picture: Picture, info: TensorInfo) -> NDArray[Any]:
        dtype = np.dtype(np.float32) if info.dtype is None else info.dtype
        layout = _input_layout(info)
        if layout is None or not (dtype == np.uint8 or "float" in dtype.name):
            raise InputError(
                f"{picture.path} is an image, but input {info.name!r} takes {dtype} of shape "
                f"{info.shape}, not one image of 1 or 3 channels; give it a .npy file"
            )
        self._pictures.append(picture)
        self._channels_last = layout.channels_last

        image = picture.image.convert("F") if layout.channels == 1 else picture.image
        width, height = layout.fit(*image.size)
        if (width, height) != image.size:
            console.note(
                f"resizing {picture.path} from {image.width}×{image.height} to {width}×{height}, "
                f"which input {info.name!r} needs"
            )
            image = image.resize((width, height), Image.Resampling.BICUBIC)

        levels = np.atleast_3d(np.asarray(image, np.float32)).clip(0, 255)
        levels = np.broadcast_to(levels, (height, width, layout.channels))
        if dtype == np.uint8:
            pixels = levels.round()
        else:
            pixels = levels / 255 * (self._range.high - self._range.low) + self._range.low
        if self._blue_first:
            pixels = pixels[..., ::-1]
        if not layout.channels_last:
            pixels = pixels.transpose(2, 0, 1)
        return np.ascontiguousarray(pixels[None] if layout.batched else pixels, dtype)

    def to_picture(self, name: str, tensor: NDArray[Any], path: Path) -> Picture:
        layout = Layout.of(tensor.shape, self._channels_last)
        if layout is None or tensor.dtype.kind in "OSUc":
            raise InputError(
                f"output {name!r} is {tensor.dtype} of shape {tensor.shape}, "
                "not one image of 1 or 3 channels; write it to a .npy file"
            )
        pixels = tensor[0] if layout.batched else tensor
        if not layout.channels_last:
            pixels = pixels.transpose(1, 2, 0)
        if self._blue_first:
            pixels = pixels[..., ::-1]
        levels = self._to_bytes(name, pixels)
        image = Image.fromarray(levels[..., 0] if layout.channels == 1 else levels)
        return self._like_the_input(path, image)

    @cached_property
    def _range(self) -> PixelRange:
        """The range of floating-point images. It is a property so that only they bring the note."""
        if self._known_range is None:
            console.note(f"the model states no pixel range; assuming {_UNIT} (--range changes it)")
        return self._known_range or _UNIT

    def _to_bytes(self, name: str, pixels: NDArray[Any]) -> NDArray[np.uint8]:
        if pixels.dtype.kind in "iu":
            scale = _BYTES
        else:
            scale = _UNIT if pixels.dtype == bool else self._range
        unit = (pixels.astype(np.float32) - scale.low) / (scale.high - scale.low)
        # Models overshoot a little at sharp edges. Much more than that means a wrong range.
        if np.mean(np.abs(unit - 0.5) > 1) > 0.01:
            console.warn(f"output {name!r} goes far outside {scale} and is clipped; see --range")
        if np.isnan(unit).any():
            console.warn(f"output {name!r} has values that are not numbers; they are written black")
        levels: NDArray[np.uint8] = (np.nan_to_num(unit).clip(0, 1) * 255).round().astype(np.uint8)
        return levels

    def _like_the_input(self, path: Path, image: Image.Image) -> Picture:
        """Keep the transparency and colour profile of a lone input with the same proportions."""
        if len(self._pictures) != 1:
            return Picture(path, image)
        [source] = self._pictures
        if source.image.width * image.height != source.image.height * image.width:
            return Picture(path, image)
        alpha = source.alpha and source.alpha.resize(image.size, Image.Resampling.BICUBIC)
        return Picture(path, image, alpha, source.colour_profile if image.mode == "RGB" else None)


def _input_layout(info: TensorInfo) -> Layout | None:
    shape = (None,) * 4 if info.shape is None else info.shape
    layout = Layout.of(shape)
    if layout is None and len(shape) == 4 and not isinstance(shape[1], int):
        layout = Layout.of((shape[0], 3, *shape[2:]))
        if layout is not None:
            console.note(f"input {info.name!r} states no channels; assuming 3, as NCHW")
    return layout
