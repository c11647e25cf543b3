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


def vulkan_matches(
    displays: Sequence[DisplayAdapter], found: Sequence[Adapter]
) -> list[Adapter | None]:
    found = sorted(found, key=_is_second_choice)
    luids = {display.luid for display in displays}
    spare = [each for each in found if _luid(each) not in luids]
    matched = []
    for display in displays:
        candidates = [each for each in found if _luid(each) == display.luid]
        candidates += [each for each in spare if _pci(each) == display.pci]
        matched.append(match := next(iter(candidates), None))
        spare = [each for each in spare if each is not match]  # two of one model pair up in order
    return matched
