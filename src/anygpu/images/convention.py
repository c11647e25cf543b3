"""What one input or output holds, from the caller's format, the model's metadata and its shape."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Literal, TypeVar

import numpy as np

from anygpu.errors import InputError
from anygpu.images.format import Channels, Gamma, ImageFormat
from anygpu.ir import dtypes
from anygpu.ir.dtypes import Array, DType

T = TypeVar("T")
Dimension = int | str | None
# What a format was given for: this tensor alone, each of the outputs, or the whole model.
Scope = Literal["tensor", "outputs", "model"]

_RANGES = {
    "nominalrange_0_255": (0.0, 255.0),
    "normalized_0_1": (0.0, 1.0),
    "normalized_1_1": (-1.0, 1.0),
    "nominalrange_16_235": (16.0, 235.0),
}
_PIXEL_FORMATS: dict[str, Channels] = {
    "gray8": "grey",
    "rgb8": "rgb",
    "bgr8": "bgr",
    "rgba8": "rgba",
    "bgra8": "bgra",
}
_GAMMAS: dict[str, Gamma] = {"srgb": "srgb", "linear": "linear"}
_COUNTS = {"grey": 1, "rg": 2, "rgb": 3, "bgr": 3, "rgba": 4, "bgra": 4}
_USUAL_CHANNELS = {1: "grey", 3: "rgb", 4: "rgba"}


@dataclass(frozen=True)
class Axes:
    """The sizes of an image's axes as a model declares them, and their order."""

    batched: bool
    channels_last: bool
    batch: Dimension
    channels: Dimension
    height: Dimension
    width: Dimension

    @staticmethod
    def of(shape: Sequence[Dimension], channels_last: bool) -> "Axes":
        first, middle, last = shape[-3:]
        sizes = (last, first, middle) if channels_last else (first, middle, last)
        return Axes(len(shape) == 4, channels_last, shape[0] if len(shape) == 4 else 1, *sizes)


def axes_of(
    shape: Sequence[Dimension] | None, layout: str | None, prefer_last: bool = False
) -> Axes | None:
    """None if no picture fits. Unless `layout` says, channels are the axis of 1, 3 or 4."""
    shape = (None,) * 4 if shape is None else shape
    if len(shape) not in (3, 4) or 0 in shape:
        return None
    orders = (layout == "nhwc",) if layout else (prefer_last, not prefer_last)
    candidates = [Axes.of(shape, last) for last in orders]
    counted = [axes for axes in candidates if axes.channels in _USUAL_CHANNELS]
    unstated = [axes for axes in candidates if not isinstance(axes.channels, int)]
    if counted or layout:
        return next(iter(counted or unstated), None)
    return candidates[0] if len(shape) == 4 and candidates[0] in unstated else None


def looks_like_images(dtype: DType | None, shape: Sequence[Dimension] | None) -> bool:
    """Whether to describe a tensor as an image although its model does not."""
    axes = axes_of(shape, None) if shape is not None and len(shape) == 4 else None
    if axes is None or not (dtype in dtypes.FLOATS or dtype == dtypes.uint8):
        return False
    return isinstance(axes.channels, int) and 1 not in (axes.height, axes.width)


@dataclass(frozen=True, eq=False)
class Convention:
    axes: Axes
    dtype: DType
    channels: str
    linear: bool
    low: float
    high: float
    mean: Array
    std: Array
    format: ImageFormat
    assumptions: tuple[str, ...]

    @property
    def settings(self) -> str:
        """All that a conversion's graph depends on."""
        numbers = self.low, self.high, self.mean.tolist(), self.std.tolist()
        return repr((self.axes, self.dtype, self.channels, self.linear, numbers, self.format))

    @property
    def count(self) -> int:
        return _COUNTS[self.channels]

    @property
    def scale_and_bias(self) -> tuple[Array, Array]:
        """For each channel, a value is its level times the one, plus the other."""
        scale = (self.high - self.low) / 255 / self.std
        return scale.astype(np.float32), ((self.low - self.mean) / self.std).astype(np.float32)

    @property
    def extremes(self) -> tuple[float, float]:
        """The least and the greatest value of a picture."""
        ends = (np.array([[self.low], [self.high]]) - self.mean) / self.std
        return float(ends.min()), float(ends.max())

    def for_alpha(self) -> "Convention":
        """For resizing transparency, as a grey picture in bytes."""
        return replace(
            self,
            axes=Axes(True, True, None, 1, None, None),
            dtype=dtypes.uint8,
            channels="grey",
            linear=False,
            low=0,
            high=255,
            mean=np.zeros(1),
            std=np.ones(1),
            format=replace(self.format, fill=255, filter="bicubic"),
        )


class Metadata:
    """ONNX's `Image.*` properties, whose keys and values may be in any letter case."""

    def __init__(self, properties: Mapping[str, str]) -> None:
        self._properties = {key.strip().lower(): text for key, text in properties.items()}

    def get(self, key: str, meanings: Mapping[str, T], notes: list[str]) -> T | None:
        text = self._properties.get(key.lower())
        if text is not None and text.strip().lower() not in meanings:
            notes.append(f"the model's {key} is {text!r}, which is not known; ignoring it")
        return None if text is None else meanings.get(text.strip().lower())


def _channels(
    what: str, axes: Axes, format: ImageFormat, metadata: Metadata, notes: list[str]
) -> str:
    """Three channels of a `Bgra8` model are BGR, and one is grey whatever the others are."""
    stated = format.channels or metadata.get("Image.BitmapPixelFormat", _PIXEL_FORMATS, notes)
    if not isinstance(axes.channels, int):
        if stated is None:
            layout = "NHWC" if axes.channels_last else "NCHW"
            notes.append(f"{what} states no channels; assuming RGB, as {layout}")
        return stated or "rgb"
    blue_first = axes.channels > 1 and (stated or "").startswith("bgr")
    return "bgra"[: axes.channels] if blue_first else _USUAL_CHANNELS[axes.channels]


def _range(
    dtype: DType, format: ImageFormat, metadata: Metadata, notes: list[str]
) -> tuple[float, float]:
    if format.range is not None:
        return format.range
    if dtype.kind in "iu":
        return (-128, 127) if dtype == dtypes.int8 else (0, 255)
    if dtype == dtypes.bool_:
        return 0, 1
    if stated := metadata.get("Image.NominalPixelRange", _RANGES, notes):
        return stated
    # A mean or a deviation below 1 is itself for values of 0 to 1.
    if not (np.all(np.abs(format.mean) < 1) and np.all(np.abs(format.std) < 1)):
        notes.append("the model states no pixel range; assuming 0..1")
    return 0, 1


def convention_of(
    what: str, axes: Axes, dtype: DType, format: ImageFormat, metadata: Metadata, scope: Scope
) -> Convention:
    """The wider the `scope`, the less of the format has to apply."""
    strict = scope != "model"
    notes: list[str] = []
    channels = _channels(what, axes, format, metadata, notes)
    count = _COUNTS[channels]
    if scope == "tensor" and format.channels not in (None, channels):
        raise InputError(f"{what} has {count} channels, so they cannot be {format.channels!r}")
    lengths = {np.size(format.mean), np.size(format.std)}
    if strict and not lengths <= {1, count}:
        raise InputError(f"{what} has {count} channels, but its mean or std has {max(lengths)}")
    if not strict and (not lengths <= {1, count} or dtype not in dtypes.FLOATS):
        range = format.range if dtype in dtypes.FLOATS else None
        format = replace(format, mean=0, std=1, range=range)

    gamma = format.gamma or metadata.get("Image.ColorSpaceGamma", _GAMMAS, notes)
    low, high = _range(dtype, format, metadata, notes)
    mean, std = (np.broadcast_to(np.asarray(x, float), count) for x in (format.mean, format.std))
    return Convention(
        axes, dtype, channels, gamma == "linear", low, high, mean, std, format, tuple(notes)
    )
