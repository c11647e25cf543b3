"""Lists the machine's devices, and chooses one for a name or a policy."""

import os
import platform
import re
import sys
import warnings
from collections.abc import Iterator, Sequence
from typing import cast

from anygpu.backends import crashes, dxgi, forks
from anygpu.backends.adapter_matching import vulkan_matches
from anygpu.backends.base import DeviceInfo
from anygpu.backends.slangpy import adapter as slangpy
from anygpu.backends.vulkan.adapter import Adapter as VulkanAdapter
from anygpu.backends.vulkan.adapter import adapters
from anygpu.errors import DeviceError, FallbackWarning, InputError, MissingShader
from anygpu.runtime.device import opening
from anygpu.runtime.device.opening import Adapter, Wishes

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
POLICIES = {
    "auto": ("discrete", "integrated", "virtual", "other"),
    "high-performance": ("discrete", "integrated", "virtual", "other"),
    "min-power": ("integrated", "discrete", "virtual", "other"),
}
# The APIs that a policy tries on each system, in order.
_PREFERRED = {"win32": ("vulkan", "d3d12"), "darwin": ("metal", "vulkan")}
_TARGETS = {api: target for target, api in slangpy.APIS.items()}
# The name of each API in a spec, and in a message.
APIS = {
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


def _listed(api: str) -> Sequence[Adapter]:
    try:
        return _adapters(api)
    except crashes.Avoided as reason:
        warnings.warn(f"{reason}, so it is left out", FallbackWarning, stacklevel=3)
        return []
    except DeviceError:
        return []


def _preferred() -> tuple[str, ...]:
    return _PREFERRED.get(sys.platform, ("vulkan",))


def devices(api: str | None = None) -> list[DeviceInfo]:
    """The GPUs and software drivers that anygpu can use on this machine, each of them once.

    They are Vulkan's, and then the GPUs that only Direct3D 12 or Metal offers. With `api`, such as
    "cuda", they are all of that API's.
    """
    if api is not None:
        if api not in APIS:
            raise InputError(f"unknown API {api!r}; expected one of {', '.join(APIS)}")
        return [adapter.info for adapter in _listed(api)]
    found = cast(list[VulkanAdapter], _listed("vulkan"))
    others: list[DeviceInfo] = []
    if "d3d12" in _preferred():
        pairs = zip(devices("d3d12"), vulkan_matches(dxgi.display_adapters(), found), strict=False)
        others = [info for info, match in pairs if match is None and info.kind != "software"]
    elif "metal" in _preferred() and all(each.info.kind == "software" for each in found):
        others = devices("metal")
    return [adapter.info for adapter in found] + others


def _ranked(found: Sequence[Adapter], kinds: tuple[str, ...]) -> list[Adapter]:
    eligible = [adapter for adapter in found if adapter.info.kind in kinds]

    def rank(adapter: Adapter) -> tuple[int, bool, int]:
        is_second = isinstance(adapter, VulkanAdapter) and adapter.quirks.second_choice
        return kinds.index(adapter.info.kind), is_second, -adapter.info.memory

    return sorted(eligible, key=rank)


def _candidates(policy: str, reasons: list[str], faults: list[str]) -> Iterator[Adapter]:
    """The best first. An API is loaded only once those before it have nothing left to offer."""
    for api in _preferred():
        try:
            found = _adapters(api)
        except DeviceError as error:
            (faults if isinstance(error, crashes.Avoided) else reasons).append(str(error))
            continue
        eligible = _ranked(found, POLICIES[policy])
        if not eligible:
            software = f"only a software driver, which device={api!r} would use"
            none = "no device" + " of version 1.2 or later" * (api == "vulkan")
            reasons.append(f"{APIS[api]} offers {software if found else none}")
        yield from eligible


def favourite() -> DeviceInfo | None:
    """The device that `auto` tries first, whatever ANYGPU_DEVICE says. Nothing runs on it."""
    return next((adapter.info for adapter in _candidates("auto", [], [])), None)


def _by_policy(policy: str, wished: Wishes) -> Adapter:
    reasons: list[str] = []
    faults: list[str] = []
    for adapter in _candidates(policy, reasons, faults):
        if fault := opening.fault(adapter, wished):
            faults.append(fault)
            continue
        for fault in faults:
            message = f"{fault}, so {adapter.info.id} runs in its place"
            warnings.warn(message, FallbackWarning, stacklevel=4)
        return adapter
    raise NoGpu("; ".join(faults + reasons))


def _by_name(name: str, wished: Wishes) -> Adapter:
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
            f"there is no device {name!r}; this machine has {have or f'no {APIS[api]} device'}"
        )
    adapter = _ranked(named, (*POLICIES["auto"], "software"))[0]
    if fault := opening.fault(adapter, wished):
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


def choose(spec: str, wished: Wishes | None = None) -> Adapter | None:
    """The adapter that `spec` means, or None for the CPU. It has passed its self-test.

    Raises NoGpu if a policy finds none, or if there are no shaders to run.
    """
    name = name_of(spec)
    if is_npu(name):
        raise DeviceError("an NPU takes only whole models: give 'npu' to a Session")
    if name == "cpu":
        return None
    if name not in POLICIES and not re.fullmatch(rf"({'|'.join(APIS)})(:\d+)?", name):
        known = ", ".join([*POLICIES, "cpu", "npu", *APIS])
        raise InputError(f"unknown device {name!r}; expected one of {known}, or an API with :N")
    if forks.has_inherited_driver and name in POLICIES:
        raise NoGpu(forks.REASON)
    forks.check()
    try:
        return (_by_policy if name in POLICIES else _by_name)(name, wished or opening.wishes())
    except MissingShader as error:
        raise NoGpu(str(error)) from None
