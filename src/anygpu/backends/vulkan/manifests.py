"""The files from which Vulkan's loader learns of drivers and layers. Nothing is loaded here."""

import contextlib
import itertools
import os
import sys
from collections.abc import Iterable
from pathlib import Path

from anygpu.backends import environment

_IMPLICIT_LAYERS_KEY = r"SOFTWARE\Khronos\Vulkan\ImplicitLayers"


def _listed(*variables: str) -> list[str]:
    return [x for name in variables for x in (environment.get(name) or "").split(os.pathsep) if x]


def _standard_folders(kind: str) -> list[str]:
    if sys.platform == "win32":
        return []
    home = os.path.expanduser("~")
    roots = [
        *(_listed("XDG_CONFIG_HOME") or [f"{home}/.config"]),
        *(_listed("XDG_CONFIG_DIRS") or ["/etc/xdg"]),
        *("/usr/local/etc", "/etc"),
        *(_listed("XDG_DATA_HOME") or [f"{home}/.local/share"]),
        *(_listed("XDG_DATA_DIRS") or ["/usr/local/share", "/usr/share"]),
    ]
    return [f"{root}/vulkan/{kind}.d" for root in roots]


def _registered_layers() -> list[str]:
    """Those that applications install. A driver's own are registered with its device."""
    found: list[str] = []
    if sys.platform == "win32":
        import winreg

        for hive in (winreg.HKEY_LOCAL_MACHINE, winreg.HKEY_CURRENT_USER):
            with contextlib.suppress(OSError), winreg.OpenKey(hive, _IMPLICIT_LAYERS_KEY) as key:
                for index in itertools.count():
                    found.append(winreg.EnumValue(key, index)[0])
    return found


def _files(places: Iterable[str]) -> list[Path]:
    found = []
    for place in map(Path, places):
        with contextlib.suppress(OSError):
            found += [place] if place.suffix == ".json" else sorted(place.glob("*.json"))
    return found


def of_implicit_layers() -> list[Path]:
    """For any version of the loader, so there may be more than this one reads."""
    named = _listed("VK_IMPLICIT_LAYER_PATH", "VK_ADD_IMPLICIT_LAYER_PATH")
    return _files([*named, *_standard_folders("implicit_layer"), *_registered_layers()])


def of_drivers() -> list[Path]:
    """Without those in Windows' registry."""
    named = _listed("VK_DRIVER_FILES", "VK_ICD_FILENAMES", "VK_ADD_DRIVER_FILES")
    return _files([*named, *_standard_folders("icd")])
