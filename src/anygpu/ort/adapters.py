"""Which of our devices DirectML's option `device_id` means."""

import warnings
from typing import NamedTuple

from anygpu.backends.adapter_matching import vulkan_matches
from anygpu.backends.crashes import Avoided
from anygpu.backends.dxgi import DisplayAdapter, display_adapters
from anygpu.backends.vulkan.adapter import Adapter, adapters
from anygpu.errors import DeviceError, FallbackWarning
from anygpu.runtime.device.choice import NoGpu, choose
from anygpu.runtime.device.opening import Wishes


class AdapterChoice(NamedTuple):
    name: str
    device: str
    is_software: bool
    spare: str | None = None  # the same GPU through another API

    def __str__(self) -> str:
        if self.is_software:
            return f"{self.name} (a software adapter)"
        return f"{self.name} ({self.device})"


def _vulkan_adapters() -> list[Adapter]:
    try:
        return adapters()
    except Avoided as reason:
        warnings.warn(f"{reason}, so it is left out", FallbackWarning, stacklevel=1)
        return []
    except DeviceError:
        return []


def _in_dxgi_order(displays: list[DisplayAdapter], found: list[Adapter]) -> list[AdapterChoice]:
    choices = []
    for index, vulkan in enumerate(vulkan_matches(displays, found)):
        display, direct3d = displays[index], f"d3d12:{index}"
        if vulkan is None:
            choices.append(AdapterChoice(display.name, direct3d, display.is_software))
        else:
            is_software = display.is_software or vulkan.info.kind == "software"
            choices.append(AdapterChoice(display.name, vulkan.info.id, is_software, spare=direct3d))
    return choices


def in_directml_order() -> list[AdapterChoice]:
    found = _vulkan_adapters()
    return _in_dxgi_order(display_adapters(), found) or [
        AdapterChoice(each.info.name, each.info.id, is_software=False)
        for each in found
        if each.info.kind != "software"
    ]


def _working(chosen: AdapterChoice, wished: Wishes | None) -> str:
    if chosen.spare is not None:
        try:
            choose(chosen.device, wished)
        except NoGpu:  # for want of shaders, which whoever opens the device will say
            pass
        except DeviceError as error:
            message = f"{error}, so {chosen.spare} runs in its place"
            warnings.warn(message, FallbackWarning, stacklevel=3)
            return chosen.spare
    return chosen.device


def device_for(device_id: int, wished: Wishes | None = None) -> str | None:
    """The id of the device, such as "vulkan:1", or None for 0 on a machine without a GPU."""
    choices = in_directml_order()
    if device_id == 0 and all(choice.is_software for choice in choices):
        return None
    exists = 0 <= device_id < len(choices)
    if exists and not choices[device_id].is_software:
        return _working(choices[device_id], wished)
    problem = "cannot be used" if exists else "is out of range"
    have = ", ".join(f"{index}: {choice}" for index, choice in enumerate(choices)) or "no GPU"
    raise DeviceError(f"device_id {device_id} {problem}; this machine has {have}")
