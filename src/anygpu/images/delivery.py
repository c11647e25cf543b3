"""Hands an output's bytes over as the caller wants them: arrays, images, files or video frames."""

import os
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from anygpu import files
from anygpu.errors import InputError
from anygpu.images.decoding import Timing
from anygpu.images.outlet import Packing
from anygpu.images.video import PACKED, VideoFrame
from anygpu.ir.dtypes import Array

if TYPE_CHECKING:
    from PIL import Image

_FORMATS_WITH_ALPHA = {"PNG", "WEBP", "TIFF", "AVIF"}
_ICONS = {"ICO", "ICNS"}  # Pillow would resize these
_LOSSY_FORMATS = {"JPEG", "WEBP", "AVIF"}
_LOSSY_QUALITY = 95
_FORMATS_WITH_PAGES = {"TIFF", "PDF"}
_FORMATS_WITH_FRAMES = {"GIF", "PNG", "WEBP", "AVIF"}


def writable_format(path: Path) -> str | None:
    """Pillow's name for the format that a file's suffix asks for, if it can write it."""
    from PIL import Image

    name = Image.registered_extensions().get(path.suffix.lower())
    return name if name in Image.SAVE and name not in _ICONS else None


def holds_several(path: Path, animated: bool = False) -> bool:
    name = writable_format(path)
    return name in _FORMATS_WITH_PAGES or (animated and name in _FORMATS_WITH_FRAMES)


def is_path(destination: Any) -> bool:
    """The words for destinations have no suffix."""
    is_named = isinstance(destination, str | os.PathLike)
    return is_named and bool(os.path.splitext(destination)[1])


def paths_in(destination: Any) -> list[Path]:
    targets = destination if isinstance(destination, list | tuple) else [destination]
    return [Path(target) for target in targets if is_path(target)]


def _packing(what: str, target: Any) -> Packing:
    if isinstance(target, VideoFrame):
        if not target._pixels.flags.writeable:
            raise InputError(f"{what} cannot be written to {target}, whose data is read-only")
        return Packing.of(target)
    if isinstance(target, str | os.PathLike) and writable_format(Path(target)):
        return Packing(checked=True)
    raise InputError(
        f"{what} can go to 'array', 'tensor', 'image', 'pixels', a Tensor, a VideoFrame or "
        f"the path of an image file, but not to {target!r}"
    )


def packing_for(what: str, destination: Any) -> Packing:
    """Raises InputError if it is no destination for pictures."""
    if isinstance(destination, str) and destination in ("image", "pixels"):
        return Packing(checked=destination == "image")
    targets = (
        destination if isinstance(destination, list | tuple) and destination else [destination]
    )
    packings = {_packing(what, target) for target in targets}
    if len(packings) > 1:
        raise InputError(f"{what} can go to a list of paths, or of frames with one format")
    return packings.pop()


def deliver(
    what: str,
    pictures: Sequence[Mapping[str, Array]],
    destination: Any,
    profiles: Sequence[bytes | None],
    as_list: bool,
    warn: Callable[[str], None],
) -> Any:
    """A picture has planes of [height, width, depth]: `pixels`, and perhaps `chroma` or `alpha`."""
    count = len(pictures)
    profiles = profiles if len(profiles) == count else [None] * count
    if isinstance(destination, str) and destination in ("image", "pixels"):
        results = [
            _image(picture, profile) if destination == "image" else _pixels(picture)
            for picture, profile in zip(pictures, profiles, strict=True)
        ]
        return results if as_list or count != 1 else results[0]

    if is_path(destination) and count > 1 and holds_several(Path(destination)):
        save([*map(_image, pictures, profiles)], Path(destination), warn)
        return destination
    targets = destination if isinstance(destination, list | tuple) else [destination]
    if len(targets) != count:
        raise InputError(f"{what} has {count} pictures, but {len(targets)} places were given")
    for target, picture, profile in zip(targets, pictures, profiles, strict=True):
        if isinstance(target, VideoFrame):
            _fill(what, target, picture)
        else:
            save([_image(picture, profile)], Path(target), warn)
    return destination


def _pixels(planes: Mapping[str, Array]) -> Array:
    pixels = planes["pixels"]
    if "alpha" in planes:
        return np.concatenate([pixels, planes["alpha"]], axis=2)
    return pixels[..., 0] if pixels.shape[2] == 1 else pixels


def _image(planes: Mapping[str, Array], profile: bytes | None) -> "Image.Image":
    from PIL import Image

    image = Image.fromarray(_pixels(planes))
    if profile is not None and image.mode.startswith("RGB"):
        image.info["icc_profile"] = profile
    return image


def _fill(what: str, frame: VideoFrame, planes: Mapping[str, Array]) -> None:
    height, width, _ = planes["pixels"].shape
    if (width, height) != (frame.width, frame.height):
        raise InputError(f"{what} is {width}×{height}, and does not fit {frame}")
    frame._pixels[...] = planes["pixels"]
    if frame._chroma is not None:
        frame._chroma[...] = planes["chroma"]
    elif "alpha" in planes and (place := PACKED[frame.format][3]) is not None:
        frame._pixels[..., place] = planes["alpha"][..., 0]


def save(
    images: Sequence["Image.Image"],
    path: Path,
    warn: Callable[[str], None],
    timings: Sequence[Timing] = (),
) -> None:
    """Several are the pages of one file or, with `timings`, its frames."""
    name = writable_format(path)
    if name not in _FORMATS_WITH_ALPHA:
        clear = (x for x in images if x.has_transparency_data)
        if any(x.getchannel("A").getextrema() != (255, 255) for x in clear):
            warn(f"{path} is written without its transparency; .png keeps it")
        images = [x.convert(x.mode[:-1]) if x.has_transparency_data else x for x in images]
    first, *others = images
    options: dict[str, Any] = {"quality": _LOSSY_QUALITY} if name in _LOSSY_FORMATS else {}
    if others:
        options |= {"save_all": True, "append_images": others}
    if others and timings:
        options["duration"] = [round(x.milliseconds) for x in timings]
        if timings[0].loops is not None or name != "GIF":  # which plays once by saying nothing
            options["loop"] = 1 if timings[0].loops is None else timings[0].loops
    if not others or name != "TIFF":  # there, each page has its own
        options["icc_profile"] = first.info.get("icc_profile")
    with files.replacing(path) as file:
        first.save(file, name, **options)
