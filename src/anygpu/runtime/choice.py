"""Lists the machine's devices, and chooses one for a name or a policy."""

import os
import platform
import re

from anygpu.backends import slang
from anygpu.backends.base import DeviceInfo
from anygpu.backends.vulkan.adapter import Adapter, adapters
from anygpu.errors import DeviceError, InputError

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
_OTHER_APIS = ("d3d12", "metal", "cuda", "slangpy-vulkan")


class NoGpu(Exception):
    """A policy found no GPU, so the CPU is what is left. The message says why."""


def devices() -> list[DeviceInfo]:
    """The GPUs and software drivers that anygpu can use on this machine."""
    try:
        return [adapter.info for adapter in adapters()]
    except DeviceError:
        return []


def _best(found: list[Adapter], kinds: tuple[str, ...]) -> Adapter | None:
    eligible = [adapter for adapter in found if adapter.info.kind in kinds]
    return min(eligible, key=lambda a: (kinds.index(a.info.kind), -a.info.memory), default=None)


def _by_policy(policy: str) -> Adapter:
    try:
        found = adapters()
    except DeviceError as error:
        raise NoGpu(str(error)) from None
    adapter = _best(found, _POLICIES[policy])
    if adapter is None:
        software = "only a software driver, which device='vulkan' would use"
        raise NoGpu(f"Vulkan offers {software if found else 'no device of version 1.2 or later'}")
    if slang.library_path() is None:
        raise NoGpu("the shader compiler is missing (the package slangpy)")
    return adapter


def name_of(spec: str) -> str:
    """The name as we spell it, with `ANYGPU_DEVICE` in place of `auto`."""
    if not isinstance(spec, str):
        raise InputError(f"a device is a Device or a name, but got {type(spec).__name__}")
    name = spec.strip().lower()
    return os.environ.get("ANYGPU_DEVICE", "").strip().lower() or name if name == "auto" else name


def is_npu(name: str) -> bool:
    return name.partition(":")[0] == "npu"


def choose(spec: str) -> Adapter | None:
    """The adapter that `spec` means, or None for the CPU. Raises NoGpu if a policy finds none."""
    name = name_of(spec)
    if is_npu(name):
        raise DeviceError("an NPU takes only whole models: give 'npu' to a Session")
    if name == "cpu":
        return None
    if name in _POLICIES:
        return _by_policy(name)
    if name.partition(":")[0] in _OTHER_APIS:
        raise DeviceError(f"the device {name!r} is not available: anygpu has only a Vulkan backend")
    if not re.fullmatch(r"vulkan(:\d+)?", name):
        known = ", ".join([*_POLICIES, "cpu", "npu", "vulkan", "vulkan:N"])
        raise InputError(f"unknown device {name!r}; expected one of {known}")

    found = adapters()
    named = [adapter for adapter in found if name in ("vulkan", adapter.info.id)]
    adapter = _best(named, (*_POLICIES["auto"], "software"))
    if adapter is None:
        have = ", ".join(f"{a.info.id} ({a.info.name})" for a in found) or "no Vulkan 1.2 device"
        raise DeviceError(f"there is no device {name!r}; this machine has {have}")
    return adapter
