"""Which of our devices DirectML's option `device_id` means."""

from typing import NamedTuple

from anygpu.backends.vulkan.adapter import adapters
from anygpu.errors import DeviceError
from anygpu.ort.dxgi import DisplayAdapter, display_adapters


class _Gpu(NamedTuple):
    id: str
    name: str
    luid: bytes | None
    pci: tuple[int, int]


class _Choice(NamedTuple):
    name: str
    device: str | None
    is_software: bool = False

    def __str__(self) -> str:
        lack = "a software adapter" if self.is_software else "no usable Vulkan driver"
        return f"{self.name} ({self.device or lack})"


def _gpus() -> list[_Gpu]:
    try:
        found = adapters()
    except DeviceError:
        return []
    return [
        _Gpu(
            each.info.id,
            each.info.name,
            bytes(each.property("deviceLUID")) if each.property("deviceLUIDValid") else None,
            (each.property("vendorID"), each.property("deviceID")),
        )
        for each in found
        if each.info.kind != "software"
    ]


def _matched(displays: list[DisplayAdapter], gpus: list[_Gpu]) -> list[_Choice]:
    luids = {display.luid for display in displays}
    spare = [gpu for gpu in gpus if gpu.luid not in luids]
    choices = []
    for display in displays:
        gpu = next((each for each in gpus if each.luid == display.luid), None)
        if gpu is None and (gpu := next((g for g in spare if g.pci == display.pci), None)):
            spare.remove(gpu)  # so that two cards of one model are paired in order
        device = gpu.id if gpu and not display.is_software else None
        choices.append(_Choice(display.name, device, display.is_software))
    return choices


def device_for(device_id: int) -> str | None:
    """The id of the device, such as "vulkan:1", or None for 0 where we have no GPU to use."""
    gpus = _gpus()
    if not gpus and device_id == 0:
        return None
    choices = _matched(display_adapters(), gpus) or [_Choice(gpu.name, gpu.id) for gpu in gpus]
    exists = 0 <= device_id < len(choices)
    if exists and choices[device_id].device:
        return choices[device_id].device
    problem = "cannot be used" if exists else "is out of range"
    have = ", ".join(f"{index}: {choice}" for index, choice in enumerate(choices)) or "no GPU"
    raise DeviceError(f"device_id {device_id} {problem}; this machine has {have}")
