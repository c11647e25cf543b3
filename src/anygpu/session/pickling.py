"""A session as plain data, which opens on another machine and in any later release."""

import dataclasses
from collections.abc import Mapping
from typing import Any

from anygpu.errors import InputError, ModelError
from anygpu.images.format import ImageFormat
from anygpu.images.imaging import Formats
from anygpu.onnx.files import ModelFiles, Packed
from anygpu.runtime.device.device import Device
from anygpu.session.recovery import Wanted

_VERSION = 1
_FORMATS = ("images", "output_images")  # the earliest pickles lack the second


def _plain(images: Formats) -> list[tuple[str | None, dict[str, Any]]] | None:
    """A format without a name is for all pictures."""
    if images is None:
        return None
    named = [(None, images)] if isinstance(images, ImageFormat) else images.items()
    return [(name, dataclasses.asdict(format)) for name, format in named]


def _formats(plain: list[tuple[Any, dict[str, Any]]] | None) -> Formats:
    if plain is None:
        return None
    named = {name: ImageFormat(**fields) for name, fields in plain}
    return named.get(None, named)


def dump(model: ModelFiles, device: Wanted, options: Mapping[str, Any]) -> dict[str, Any]:
    if isinstance(device, Device):
        if device._arguments is None:
            raise InputError(f"the session cannot be pickled: {device} belongs to an application")
        device = device._arguments
    packed = model.packed()
    return {
        "version": _VERSION,
        "model": packed.model,
        "weights": dict(packed.weights),
        "device": dict(device),
        "options": {**options, **{name: _plain(options[name]) for name in _FORMATS}},
    }


def load(state: Mapping[str, Any]) -> tuple[Packed, Wanted, dict[str, Any]]:
    if state["version"] > _VERSION:
        raise ModelError(
            f"the session was pickled in format {state['version']}, and this anygpu reads up to "
            f"{_VERSION}; upgrade it"
        )
    options = state["options"] | {name: _formats(state["options"].get(name)) for name in _FORMATS}
    return Packed(state["model"], state["weights"]), state["device"], options
