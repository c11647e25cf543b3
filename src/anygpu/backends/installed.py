"""What tells one installation of the graphics drivers from another, without loading any."""

import contextlib
import itertools
import os
import sys
from pathlib import Path

from anygpu.backends.vulkan import manifests

_DISPLAY_CLASS = r"SYSTEM\CurrentControlSet\Control\Class\{4d36e968-e325-11ce-bfc1-08002be10318}"
_NVIDIA_MODULE = Path("/sys/module/nvidia/version")


def _versions() -> list[object]:
    found: list[object] = []
    if sys.platform == "win32":
        import winreg

        machine = winreg.HKEY_LOCAL_MACHINE
        with contextlib.suppress(OSError), winreg.OpenKey(machine, _DISPLAY_CLASS) as adapters:
            for index in itertools.count():
                name = winreg.EnumKey(adapters, index)
                with contextlib.suppress(OSError), winreg.OpenKey(adapters, name) as adapter:
                    found.append(winreg.QueryValueEx(adapter, "DriverVersion")[0])
    else:
        found.append(os.uname().release)
        with contextlib.suppress(OSError):
            found.append(_NVIDIA_MODULE.read_bytes())
    return found


def drivers() -> list[object]:
    """It changes with an update, with the layers that are installed, and with Vulkan's settings."""
    found = _versions()
    for manifest in (*manifests.of_drivers(), *manifests.of_implicit_layers()):
        with contextlib.suppress(OSError):
            found.append((str(manifest), manifest.stat().st_mtime_ns))
    return [*found, sorted(x for x in os.environ.items() if x[0].startswith("VK_"))]
