"""A session's options for the provider: ours, and DirectML's."""

import os
import warnings
from collections.abc import Mapping
from typing import NamedTuple, TypeVar

from anygpu.errors import InputError
from anygpu.ort import adapters
from anygpu.runtime.device import opening

T = TypeVar("T")

_PRECISIONS = {"model": "model", "fp16": "fp16"}
_PREFERENCES = {
    "default": "auto",
    "high_performance": "high-performance",
    "minimum_power": "min-power",
}
_FILTERS = {"gpu": True, "any": True, "npu": False}
_SWITCHES = {"true": True, "1": True, "false": False, "0": False}
KNOWN = (
    *("device", "precision", "shaders", "priority"),
    *("device_id", "performance_preference", "device_filter", "disable_metacommands"),
)


class ProviderOptions(NamedTuple):
    device: str
    precision: str
    metacommands: bool
    shaders: str | None
    priority: str | None


def _choice(given: Mapping[str, str], name: str, default: str, meanings: Mapping[str, T]) -> T:
    word = given.get(name, "").strip().lower() or default
    if word not in meanings:
        raise InputError(f"the option {name} is {given[name]!r}, which is none of {list(meanings)}")
    return meanings[word]


def _device(given: Mapping[str, str], wished: opening.Wishes) -> str:
    """Programs name adapter 0 as a matter of course, so the user's variable goes before theirs."""
    policy = _choice(given, "performance_preference", "default", _PREFERENCES)
    if not _choice(given, "device_filter", "gpu", _FILTERS):
        raise InputError("device_filter is 'npu', but the provider runs only on GPUs")
    index = given.get("device_id", "").strip()
    if index and not (index.isascii() and index.isdigit()):
        raise InputError(f"the option device_id must be a whole number, but is {index!r}")
    if given.get("device") or os.environ.get("ANYGPU_DEVICE"):
        return given.get("device") or "auto"
    return (adapters.device_for(int(index), wished) if index else None) or policy


def options_of(given: Mapping[str, str]) -> ProviderOptions:
    if unknown := sorted(name for name in given if name not in KNOWN):
        message = f"anygpu's provider ignores the unknown options {unknown}; it has {list(KNOWN)}"
        warnings.warn(message, stacklevel=1)
    precision = _choice(given, "precision", "model", _PRECISIONS)
    disabled = _choice(given, "disable_metacommands", "false", _SWITCHES)
    shaders, priority = given.get("shaders") or None, given.get("priority", "").strip() or None
    device = _device(given, opening.wishes((), shaders, priority))
    return ProviderOptions(device, precision, not disabled, shaders, priority)
