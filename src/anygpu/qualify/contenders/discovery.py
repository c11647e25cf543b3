"""Lists the contenders, even if a driver crashes or hangs while it is asked for its devices."""

import contextlib
import glob
import importlib
import os
import platform
import sys
from dataclasses import dataclass, field
from pathlib import Path

import anygpu
from anygpu.qualify.contenders.providers import PROVIDERS
from anygpu.qualify.isolation import Failure, Isolated
from anygpu.qualify.report.schema import Contender, Result
from anygpu.runtime.device import choice

_SECONDS_TO_LIST = 60
_DISPLAY_ADAPTERS = r"SYSTEM\CurrentControlSet\Control\Class\{4d36e968-e325-11ce-bfc1-08002be10318}"
_MOST_ADAPTERS = 64


class _Enumerator:
    def devices(self) -> list[Contender]:
        found, default = anygpu.devices(), choice.favourite()
        if default and default not in found:  # Metal, where MoltenVK offers the same GPU
            found.append(default)
        return [
            Contender(x.id, "anygpu", x.api, x.name, x.vendor, x.kind, x.driver, x == default)
            for x in found
        ]

    def providers(self) -> list[Contender]:
        try:
            runtime = importlib.import_module("onnxruntime")
        except ModuleNotFoundError:
            return []
        driver = f"ONNX Runtime {runtime.__version__}"
        return [
            Contender(
                key, "onnxruntime", key, x.title, x.vendor, "gpu" if x.on_gpu else "cpu", driver
            )
            for key, x in PROVIDERS.items()
            if x.names[0] in runtime.get_available_providers()
        ]


@dataclass
class Discovery:
    contenders: list[Contender] = field(default_factory=list)
    failures: list[Result] = field(default_factory=list)  # what could not even be listed
    variables: dict[str, str] = field(default_factory=dict)  # these keep such drivers out


def _registered_manifests() -> list[str]:
    found: list[str] = []
    if sys.platform == "win32":
        import winreg

        for number in range(_MOST_ADAPTERS):
            place = rf"{_DISPLAY_ADAPTERS}\{number:04}"
            with (
                contextlib.suppress(OSError),
                winreg.OpenKey(winreg.HKEY_LOCAL_MACHINE, place) as key,
            ):
                value = winreg.QueryValueEx(key, "VulkanDriverName")[0]
                found += [value] if isinstance(value, str) else value
    return found


def _manifests() -> list[str]:
    """The files that tell Vulkan's loader of its drivers."""
    chosen = os.environ.get("VK_DRIVER_FILES") or os.environ.get("VK_ICD_FILENAMES")
    if chosen:
        places = chosen.split(os.pathsep)
    else:
        roots = ["~/.config", "/etc/xdg", "/etc", "~/.local/share"]
        roots += (os.environ.get("XDG_DATA_DIRS") or "/usr/local/share:/usr/share").split(":")
        places = os.environ.get("VK_ADD_DRIVER_FILES", "").split(os.pathsep)
        places += [os.path.expanduser(f"{root}/vulkan/icd.d") for root in roots]
        places += _registered_manifests()
    files = [
        file
        for place in filter(None, places)
        for file in (place, *sorted(glob.glob(os.path.join(glob.escape(place), "*.json"))))
    ]
    return list(dict.fromkeys(filter(os.path.isfile, files)))


def _selecting(manifests: list[str]) -> dict[str, str]:
    return dict.fromkeys(("VK_DRIVER_FILES", "VK_ICD_FILENAMES"), os.pathsep.join(manifests))


def _devices(folder: Path, timeout: float, variables: dict[str, str]) -> list[Contender]:
    with Isolated(_Enumerator, folder, timeout, variables) as enumerator:
        return enumerator.call(_Enumerator.devices)


def _unlisted(name: str, backend: str, failure: Failure) -> Result:
    # Such a driver also takes down an application that asks for `auto`.
    contender = Contender(name, "anygpu", backend, "A driver that could not be listed")
    contender.default = True
    return Result(contender, failure.status, f"while listing devices: {failure}")


def _driver_by_driver(folder: Path, timeout: float, failure: Failure) -> Discovery:
    found, manifests, working = Discovery(), _manifests(), []
    for manifest in manifests if len(manifests) > 1 else ():
        try:
            _devices(folder, timeout, _selecting([manifest]))
            working.append(manifest)
        except Failure as own:
            found.failures.append(_unlisted(Path(manifest).name, "vulkan", own))
    if working and found.failures:
        with contextlib.suppress(Failure):
            found.contenders = _devices(folder, timeout, _selecting(working))
            found.variables = _selecting(working)
    for contender in found.contenders:
        contender.default = False
    found.failures = found.failures or [_unlisted("devices", "unknown", failure)]
    return found


def discover(folder: Path, timeout: float) -> Discovery:
    timeout = min(timeout, _SECONDS_TO_LIST)
    with Isolated(_Enumerator, folder, timeout) as enumerator:
        try:
            found = Discovery(enumerator.call(_Enumerator.devices))
        except Failure as failure:
            found = _driver_by_driver(folder, timeout, failure)
        try:
            providers = enumerator.call(_Enumerator.providers)
        except Failure as failure:
            providers = []
            contender = Contender("ort-cpu", "onnxruntime", "ort-cpu", "ONNX Runtime", kind="cpu")
            found.failures.append(Result(contender, failure.status, f"on import: {failure}"))
    name = f"NumPy definitions, {platform.machine()}"
    found.contenders += providers or [Contender("cpu", "anygpu", "numpy", name, kind="cpu")]
    return found
