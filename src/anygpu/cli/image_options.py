"""The options that say how a model wants its pictures."""

import enum
import math
from dataclasses import replace
from typing import TYPE_CHECKING, Annotated, Any

import typer

from anygpu.errors import InputError

if TYPE_CHECKING:
    from anygpu import ImageFormat


class FitName(enum.Enum):
    STRETCH = "stretch"
    CROP = "crop"
    LETTERBOX = "letterbox"
    TILE = "tile"


def _option(name: str, metavar: str, help: str) -> Any:
    return typer.Option(name, metavar=metavar, help=help)


Range = Annotated[
    str | None,
    _option(
        "--range",
        "LOW..HIGH",
        "The model's values for black and white: 0..1, 0..255 or -1..1. "
        "By default, what its metadata says, or else 0..1.",
    ),
]
Mean = Annotated[str | None, _option("--mean", "A,B,C", "Taken off each channel, in that range.")]
Std = Annotated[str | None, _option("--std", "A,B,C", "What each channel is then divided by.")]
Channels = Annotated[str | None, _option("--channels", "ORDER", "rgb, bgr, rgba, bgra or grey.")]
Size = Annotated[
    str | None,
    _option("--resize", "WxH", "The size of the input, or of a tile, if the model leaves it open."),
]
Multiple = Annotated[int, _option("--multiple", "N", "What open sides must be a multiple of.")]
Fit = Annotated[FitName, _option("--fit", "HOW", "stretch, crop, letterbox or tile.")]
OutputRange = Annotated[
    str | None,
    _option(
        "--output-range",
        "LOW..HIGH",
        "An output's values for black and white. By default, what the model's last nodes show, "
        "or else the input's.",
    ),
]
OutputMean = Annotated[str | None, _option("--output-mean", "A,B,C", "An output's own mean.")]
OutputStd = Annotated[str | None, _option("--output-std", "A,B,C", "An output's own deviation.")]
OutputChannels = Annotated[
    str | None, _option("--output-channels", "ORDER", "An output's own order of channels.")
]


def _numbers(option: str, text: str, separator: str, example: str) -> list[float]:
    try:
        numbers = [float(part) for part in text.lower().split(separator)]
    except ValueError:
        numbers = [math.nan]
    is_pair = separator != ","
    if not all(map(math.isfinite, numbers)) or (is_pair and len(numbers) != 2):
        raise InputError(f"{option} must be like {example}, not {text!r}")
    return numbers


def _levels(prefix: str, range: str | None, mean: str | None, std: str | None) -> dict[str, Any]:
    given: dict[str, Any] = {}
    if range is not None:
        option = f"{prefix}range"
        low, high = given["range"] = tuple(_numbers(option, range, "..", "0..1 or -1..1"))
        if low >= high:
            raise InputError(f"{option} must be like 0..1, with the lower first, not {range!r}")
    for name, text in {"mean": mean, "std": std}.items():
        if text is not None:
            given[name] = _numbers(prefix + name, text, ",", "0.5 or 0.485,0.456,0.406")
    return given


def output_arguments(
    images: "ImageFormat",
    range: str | None,
    mean: str | None,
    std: str | None,
    channels: str | None,
) -> dict[str, Any]:
    """For `Session`. A range, a mean or a deviation replaces all three of the input's."""
    given = _levels("--output-", range, mean, std)
    given = {"range": None, "mean": 0, "std": 1, **given} if given else {}
    if channels is not None:
        given["channels"] = channels
    return {"output_images": replace(images, **given)} if given else {}


def format_of(
    range: str | None,
    mean: str | None,
    std: str | None,
    channels: str | None,
    size: str | None,
    multiple: int,
    fit: FitName,
) -> "ImageFormat":
    from anygpu import ImageFormat

    given: dict[str, Any] = {"channels": channels, "multiple": multiple, "fit": fit.value}
    given |= _levels("--", range, mean, std)
    if size is not None:
        given["size"] = tuple(map(round, _numbers("--resize", size, "x", "640x480")))
    return ImageFormat(**given)
