"""The devices that SlangPy can open. It says little of them, so each API is asked itself."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import itertools
import os
import platform
import sys
import uuid
from collections.abc import Collection
from typing import TYPE_CHECKING

from anygpu.backends import cache, crashes, dxgi, quirks, slang
from anygpu.backends.base import Backend, Capabilities, DeviceInfo, Feature
from anygpu.backends.slang import Target
from anygpu.backends.slangpy import cuda
from anygpu.backends.spirv import FloatModes
from anygpu.backends.vulkan import adapter as vulkan
from anygpu.backends.vulkan import layers
from anygpu.errors import DeviceError, UnsupportedError

if TYPE_CHECKING:
    import slangpy as spy

APIS: dict[Target, str] = {
    "d3d12": "d3d12",
    "metal": "metal",
    "cuda": "cuda",
    "vulkan": "slangpy-vulkan",
}

# A slot's offset has 32 bits, and counts from the start of a whole buffer.
_LARGEST_BUFFER = 2**31
_LIMITS = Capabilities(binding_range=_LARGEST_BUFFER)
_CUDA_WARP = _PREFERRED_WAVE = 32
# An integrated GPU reports none of its own, or the little that the firmware sets aside.
_MOST_INTEGRATED_MEMORY = 2**30
# Metal's recommended working set is this share of a smaller Mac's memory. Beyond that it may still
# allocate, and then fail a command buffer, on which SlangPy aborts.
_METAL_SHARE = 2 / 3

# SlangPy's names for features. It reports none for Metal, nor for bytes.
_REPORTED = {
    Feature.FLOAT16: "half",
    Feature.FLOAT64: "double",
    Feature.INT16: "int16",
    Feature.INT64: "int64",
    Feature.SUBGROUPS: "wave_ops",
}


@dataclasses.dataclass(frozen=True)
class Adapter:
    target: Target
    luid: bytes
    info: DeviceInfo
    limits: Capabilities  # with the most features that the device may have
    float_modes: FloatModes = ()  # on Vulkan

    def capabilities(self, device: spy.Device, without: Collection[Feature] = ()) -> Capabilities:
        reported = {feature.name for feature in device.features}
        if self.target == "d3d12" and "sm_6_0" not in reported:
            raise DeviceError(f"{self.info.name} lacks Direct3D 12's Shader Model 6.0")
        features = set(self.limits.features) - set(without)
        if self.target != "metal":
            features -= {feature for feature, name in _REPORTED.items() if name not in reported}
        if Feature.INT64 not in features:
            features.discard(Feature.FLOAT64)
        limits = device.info.limits
        # For Metal, SlangPy multiplies the limits of the three axes, and each is that of all.
        threads = min(limits.max_compute_threads_per_group, limits.max_compute_thread_group_size.x)
        subgroup = _wave(device) if self.target == "d3d12" else self.limits.subgroup
        return dataclasses.replace(
            self.limits,
            features=frozenset(features),
            threads=threads,
            subgroup=subgroup if Feature.SUBGROUPS in features else 0,
        )

    def open(
        self, without: Collection[Feature], is_low: bool = False, memory_limit: int | None = None
    ) -> Backend:
        if self.target == "cuda":
            cuda.require_compiler()
        _require_slangpy()
        from anygpu.backends.slangpy.backend import SlangPyBackend

        return SlangPyBackend(_device(self), without, self, is_low, memory_limit)

    def forget_device(self) -> None:
        """It has been lost, so `open` is to create another."""
        _device.cache_clear()


def pins_waves(device: spy.Device) -> bool:
    """Whether a shader can ask for a size of wave."""
    return device.info.type.name == "d3d12" and "sm_6_6" in {x.name for x in device.features}


def _wave(device: spy.Device) -> int:
    """The size that Direct3D's waves can be held to, or 0 if its driver chooses for each shader."""
    smallest, largest = device.info.limits.min_wave_size, device.info.limits.max_wave_size
    if smallest != largest and not pins_waves(device):
        return 0
    return min(max(_PREFERRED_WAVE, smallest), largest)


def _require_slangpy() -> None:
    try:
        import slangpy  # noqa: F401
    except ImportError as error:
        raise DeviceError(f"this device needs the package slangpy: {error}") from None


@functools.cache
def _device(adapter: Adapter) -> spy.Device:
    from anygpu.backends.slangpy import device

    identity = (adapter.target, adapter.info.name, adapter.info.driver)
    with layers.kept_out() if adapter.target == "vulkan" else contextlib.nullcontext():
        return device.create(adapter.target, adapter.luid, identity)


def _adapter(
    target: Target, index: int, luid: bytes, info: DeviceInfo, limits: Capabilities
) -> Adapter:
    # Our kernels rely on the size of subgroups, which SlangPy cannot pin on every API. A user's
    # need not.
    subgroup = limits.subgroup if Feature.SUBGROUPS in slang.FEATURES[target] else 0
    features = limits.features & (slang.FEATURES[target] | {Feature.SUBGROUPS})
    api, names = APIS[target], tuple(sorted(map(str, features)))
    info = dataclasses.replace(info, id=f"{api}:{index}", api=api, features=names)
    limits = dataclasses.replace(limits, features=features, subgroup=subgroup)
    return Adapter(target, luid, info, limits)


def _info(name: str, vendor: str, unique: bytes, kind: str, driver: str, memory: int) -> DeviceInfo:
    identity = str(uuid.UUID(bytes=unique.ljust(16, b"\0")))
    return DeviceInfo("", identity, name, vendor, "", kind, driver, memory, ())


def _limits(kind: str, vendor: int) -> Capabilities:
    registers, unrolls = quirks.of(vendor).registers, kind != "software"
    return dataclasses.replace(
        _LIMITS, features=frozenset(Feature), registers=registers, unrolls=unrolls
    )


def _vulkan() -> list[Adapter]:
    found = []
    for index, each in enumerate(vulkan.adapters()):
        own = each.capabilities([Feature.DEVICE_ADDRESSES, Feature.COOPERATIVE_MATRIX])
        limits = dataclasses.replace(own, binding_range=min(own.binding_range, _LARGEST_BUFFER))
        luid = each.property("deviceLUID" if each.property("deviceLUIDValid") else "deviceUUID")
        adapter = _adapter("vulkan", index, bytes(luid), each.info, limits)
        modes = dict.fromkeys(itertools.chain(*each.float_controls.values()))
        found.append(dataclasses.replace(adapter, float_modes=tuple(modes)))
    return found


@crashes.loading("CUDA")
def _cuda() -> list[Adapter]:
    found = []
    for index, each in enumerate(cuda.devices()):
        kind = "integrated" if each.is_integrated else "discrete"
        info = _info(each.name, "NVIDIA", each.uuid, kind, each.driver, each.memory)
        limits = dataclasses.replace(
            _limits(kind, quirks.Vendor.NVIDIA),
            cores=each.cores,
            counts_cores=True,
            shared_memory=each.shared_memory,
            subgroup=_CUDA_WARP,
        )
        found.append(_adapter("cuda", index, each.luid, info, limits))
    return found


@crashes.loading("Direct3D 12")
def _d3d12() -> list[Adapter]:
    """They keep DXGI's numbers, which are also DirectML's."""
    if sys.platform != "win32":
        raise DeviceError("Direct3D 12 is only on Windows")
    found = []
    for index, each in enumerate(dxgi.display_adapters()):
        is_discrete = each.own_memory > _MOST_INTEGRATED_MEMORY
        kind = "software" if each.is_software else "discrete" if is_discrete else "integrated"
        memory = each.own_memory + (0 if is_discrete else each.shared_memory)
        # A LUID changes with each boot, so it cannot name what is cached for the device.
        unique = bytes.fromhex(cache.key_of(each.pci, each.name, index))[:16]
        info = _info(each.name, quirks.vendor_name(each.pci[0]), unique, kind, each.driver, memory)
        found.append(_adapter("d3d12", index, each.luid, info, _limits(kind, each.pci[0])))
    return found


@crashes.loading("Metal")
def _metal() -> list[Adapter]:
    """SlangPy runs only on Apple's own processors, whose GPU shares the machine's memory."""
    if sys.platform != "darwin":
        raise DeviceError("Metal is only on macOS")
    _require_slangpy()
    import slangpy as spy

    memory = int(os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES") * _METAL_SHARE)
    driver, found = f"macOS {platform.mac_ver()[0]}", []
    for index, each in enumerate(spy.Device.enumerate_adapters(spy.DeviceType.metal)):
        unique = bytes.fromhex(cache.key_of(each.name, index))[:16]
        info = _info(each.name, "Apple", unique, "integrated", driver, memory)
        limits = _limits("integrated", quirks.Vendor.Apple)
        found.append(_adapter("metal", index, bytes(each.luid), info, limits))
    return found


def adapters(target: Target) -> list[Adapter]:
    """Raises DeviceError if the machine lacks the API."""
    return {"d3d12": _d3d12, "metal": _metal, "cuda": _cuda, "vulkan": _vulkan}[target]()


def of_device(device: spy.Device) -> Adapter:
    """The adapter of an application's device."""
    target = next((each for each in APIS if each == device.info.type.name), None)
    if target is None:
        raise UnsupportedError(
            f"SlangPy's {device.info.type.name} device cannot be used, only {', '.join(APIS)}"
        )
    name, luid = device.info.adapter_name, bytes(device.desc.adapter_luid or ())
    named = [each for each in adapters(target) if each.info.name == name]
    if not named:
        raise UnsupportedError(f"{name} is below what anygpu needs of a {target} device")
    return next((each for each in named if luid.startswith(each.luid)), named[0])
