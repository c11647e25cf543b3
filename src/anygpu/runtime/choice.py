"""Lists the machine's devices, and chooses one for a name or a policy."""

import contextlib
import os
import platform
import re
import sys
import warnings
from collections.abc import Collection, Sequence

from anygpu.backends import slang
from anygpu.backends.base import DeviceInfo, Feature
from anygpu.backends.slangpy import adapter as slangpy
from anygpu.backends.vulkan.adapter import adapters
from anygpu.errors import DeviceError, FallbackWarning, InputError
from anygpu.runtime import opening
from anygpu.runtime.opening import Adapter

CPU = DeviceInfo(
    id="cpu",
    uuid="",
    name=f"{platform.machine()} processor",
    vendor="",
    api="cpu",
    kind="cpu",
    driver="",
    memory=0,
    features=(),
)

# The kinds of device that each policy takes, best first. A software rasteriser is slower than
# the CPU provider, so none takes that.
_POLICIES = {
    "auto": ("discrete", "integrated", "virtual", "other"),
    "high-performance": ("discrete", "integrated", "virtual", "other"),
    "min-power": ("integrated", "discrete", "virtual", "other"),
}
# The APIs that a policy tries on each system, in order.
_PREFERRED = {"win32": ("vulkan", "d3d12"), "darwin": ("metal", "vulkan")}
_TARGETS = {api: target for target, api in slangpy.APIS.items()}
_TITLES = {
    "vulkan": "Vulkan",
    "d3d12": "Direct3D 12",
    "metal": "Metal",
    "cuda": "CUDA",
    "slangpy-vulkan": "Vulkan",
}


class NoGpu(Exception):
    """A policy found no GPU, so the CPU is what is left. The message says why."""


def _adapters(api: str) -> Sequence[Adapter]:
    return adapters() if api == "vulkan" else slangpy.adapters(_TARGETS[api])


def _preferred() -> tuple[str, ...]:
    return _PREFERRED.get(sys.platform, ("vulkan",))


def devices() -> list[DeviceInfo]:
    """The GPUs and software drivers that anygpu can use on this machine, once for each API.

    Each `vulkan:N` can also be opened as `slangpy-vulkan:N`, which is not listed.
    """
    found: list[DeviceInfo] = []
    for api in (*_preferred(), "cuda"):
        with contextlib.suppress(DeviceError):
            found += [adapter.info for adapter in _adapters(api)]
    return found


def _ranked(found: Sequence[Adapter], kinds: tuple[str, ...]) -> list[Adapter]:
    eligible = [adapter for adapter in found if adapter.info.kind in kinds]
    return sorted(eligible, key=lambda a: (kinds.index(a.info.kind), -a.info.memory))


def _by_policy(policy: str, without: frozenset[Feature]) -> Adapter:
    reasons, faults = [], []
    for api in _preferred():
        try:
            found = _adapters(api)
        except DeviceError as error:
            reasons.append(str(error))
            continue
        eligible = _ranked(found, _POLICIES[policy])
        if not eligible:
            software = f"only a software driver, which device={api!r} would use"
            none = "no device" + " of version 1.2 or later" * (api == "vulkan")
            reasons.append(f"{_TITLES[api]} offers {software if found else none}")
        elif slang.library_path() is None:
            raise NoGpu("the shader compiler is missing (the package slangpy)")
        for adapter in eligible:
            if fault := opening.fault(adapter, without):
                faults.append(fault)
                continue
            for fault in faults:
                message = f"{fault}, so {adapter.info.id} runs in its place"
                warnings.warn(message, FallbackWarning, stacklevel=4)
            return adapter
    raise NoGpu("; ".join(faults + reasons))


def _by_name(name: str, without: frozenset[Feature]) -> Adapter:
    api = name.partition(":")[0]
    try:
        found = _adapters(api)
    except DeviceError as error:
        if api == "vulkan":
            raise
        raise DeviceError(f"the device {name!r} is not available: {error}") from None
    named = [adapter for adapter in found if name in (api, adapter.info.id)]
    if not named:
        have = ", ".join(f"{a.info.id} ({a.info.name})" for a in found)
        raise DeviceError(
            f"there is no device {name!r}; this machine has {have or f'no {_TITLES[api]} device'}"
        )
    adapter = _ranked(named, (*_POLICIES["auto"], "software"))[0]
    if fault := opening.fault(adapter, without):
        raise DeviceError(fault)
    return adapter


def name_of(spec: str) -> str:
    """The name as we spell it, with `ANYGPU_DEVICE` in place of `auto`."""
    if not isinstance(spec, str):
        raise InputError(f"a device is a Device or a name, but got {type(spec).__name__}")
    name = spec.strip().lower()
    return os.environ.get("ANYGPU_DEVICE", "").strip().lower() or name if name == "auto" else name


def is_npu(name: str) -> bool:
    return name.partition(":")[0] == "npu"


def choose(spec: str, without: Collection[str] = ()) -> Adapter | None:
    """The adapter that `spec` means, or None for the CPU. Raises NoGpu if a policy finds none.

    It has passed its self-test, with the features `without` left unused.
    """
    name = name_of(spec)
    if is_npu(name):
        raise DeviceError("an NPU takes only whole models: give 'npu' to a Session")
    if name == "cpu":
        return None
    if name in _POLICIES:
        return _by_policy(name, opening.masked(without))
    if not re.fullmatch(rf"({'|'.join(_TITLES)})(:\d+)?", name):
        known = ", ".join([*_POLICIES, "cpu", "npu", *_TITLES])
        raise InputError(f"unknown device {name!r}; expected one of {known}, or an API with :N")
    return _by_name(name, opening.masked(without))
