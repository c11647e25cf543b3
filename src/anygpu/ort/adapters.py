"""Which of our devices DirectML's option `device_id` means."""

from typing import NamedTuple

from anygpu.backends.dxgi import DisplayAdapter, display_adapters
from anygpu.backends.vulkan.adapter import Adapter, adapters
from anygpu.errors import DeviceError

_DRIVER_ID_MESA_DOZEN = 23  # Vulkan on top of Direct3D 12


class Choice(NamedTuple):
    name: str
    device: str | None
    is_software: bool

    def __str__(self) -> str:
        if self.is_software:
            return f"{self.name} (a software adapter)"
        return f"{self.name} ({self.device or 'no usable Vulkan driver'})"


def _vulkan_adapters() -> list[Adapter]:
    try:
        return adapters()
    except DeviceError:
        return []


def _luid(adapter: Adapter) -> bytes | None:
    return bytes(adapter.property("deviceLUID")) if adapter.property("deviceLUIDValid") else None


def _pci(adapter: Adapter) -> tuple[int, int]:
    return adapter.property("vendorID"), adapter.property("deviceID")


def _in_dxgi_order(displays: list[DisplayAdapter], found: list[Adapter]) -> list[Choice]:
    # Dozen offers a GPU a second time, and its maker's driver is the better one.
    found = sorted(found, key=lambda each: each.property("driverID") == _DRIVER_ID_MESA_DOZEN)
    luids = {display.luid for display in displays}
    spare = [each for each in found if _luid(each) not in luids]
    choices = []
    for display in displays:
        matches = [each for each in found if _luid(each) == display.luid]
        matches += [each for each in spare if _pci(each) == display.pci]
        if not matches:
            choices.append(Choice(display.name, None, display.is_software))
            continue
        match = matches[0]
        spare = [each for each in spare if each is not match]  # two of one model pair up in order
        is_software = display.is_software or match.info.kind == "software"
        choices.append(Choice(display.name, match.info.id, is_software))
    return choices


def in_directml_order() -> list[Choice]:
    found = _vulkan_adapters()
    return _in_dxgi_order(display_adapters(), found) or [
        Choice(each.info.name, each.info.id, is_software=False)
        for each in found
        if each.info.kind != "software"
    ]


def device_for(device_id: int) -> str | None:
    """The id of the device, such as "vulkan:1", or None for 0 on a machine without a GPU."""
    choices = in_directml_order()
    if device_id == 0 and all(choice.is_software for choice in choices):
        return None
    exists = 0 <= device_id < len(choices)
    if exists and choices[device_id].device and not choices[device_id].is_software:
        return choices[device_id].device
    problem = "cannot be used" if exists else "is out of range"
    have = ", ".join(f"{index}: {choice}" for index, choice in enumerate(choices)) or "no GPU"
    raise DeviceError(f"device_id {device_id} {problem}; this machine has {have}")
