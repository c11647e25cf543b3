"""Which of Vulkan's devices is the same GPU as each of Windows' display adapters."""

from collections.abc import Sequence

from anygpu.backends import quirks
from anygpu.backends.dxgi import DisplayAdapter
from anygpu.backends.vulkan.adapter import Adapter


def _luid(adapter: Adapter) -> bytes | None:
    return bytes(adapter.property("deviceLUID")) if adapter.property("deviceLUIDValid") else None


def _pci(adapter: Adapter) -> tuple[int, int]:
    return adapter.property("vendorID"), adapter.property("deviceID")


def _is_second_choice(adapter: Adapter) -> bool:
    return quirks.of(adapter.property("vendorID"), adapter.property("driverID")).second_choice


def vulkan_twins(
    displays: Sequence[DisplayAdapter], found: Sequence[Adapter]
) -> list[Adapter | None]:
    found = sorted(found, key=_is_second_choice)
    luids = {display.luid for display in displays}
    spare = [each for each in found if _luid(each) not in luids]
    twins = []
    for display in displays:
        matches = [each for each in found if _luid(each) == display.luid]
        matches += [each for each in spare if _pci(each) == display.pci]
        twins.append(twin := next(iter(matches), None))
        spare = [each for each in spare if each is not twin]  # two of one model pair up in order
    return twins
