"""Keeps implicit layers, such as games' overlays and screen recorders, out of our instances.

Each such layer's manifest must name a variable that turns it off, and those are what we set. Every
loader obeys them. `VK_LOADER_LAYERS_DISABLE` needs version 1.3.234, takes exceptions only from
1.3.262, and is ignored in an elevated process.
"""

import contextlib
import json
import os
import re
import sys
import threading
from collections.abc import Iterator
from fnmatch import fnmatchcase
from pathlib import Path

from anygpu.backends import environment
from anygpu.backends.vulkan import manifests

_KEPT = (
    # These put the GPUs in the order that the user has chosen.
    *("VK_LAYER_NV_optimus*", "VK_LAYER_MESA_device_select"),
    # Tools, which stay off unless the program is started from them.
    *("VK_LAYER_KHRONOS_*", "VK_LAYER_LUNARG_*", "VK_LAYER_RENDERDOC_*", "VK_LAYER_NV_nsight*"),
    *("VK_LAYER_NV_nomad*", "VK_LAYER_NV_GPU_Trace*", "VK_LAYER_NV_ngfx*"),
    "VK_LAYER_NV_shader_debugger*",
)
# This one removes GPUs from the list. On Linux, a variable has it choose between AMD's drivers.
_SWITCHABLE = "VK_LAYER_AMD_switchable_graphics_64"
_SWITCHABLE_OFF, _SWITCHABLE_CHOICE = "DISABLE_LAYER_AMD_SWITCHABLE_GRAPHICS_1", "AMD_VULKAN_ICD"
_ASKED_FOR = ("VK_INSTANCE_LAYERS", "VK_LOADER_LAYERS_ENABLE", "VK_LOADER_LAYERS_ALLOW")

_lock = threading.RLock()


def _switches_in(manifest: Path) -> list[tuple[str, str]]:
    """Each layer's name, and a variable that turns it off."""
    try:
        content = json.loads(manifest.read_text("utf-8-sig", errors="replace"), strict=False)
        return [
            (str(layer.get("name")), variable)
            for layer in content.get("layers") or [content["layer"]]
            for variable in layer.get("disable_environment", {})
            if re.fullmatch(r"[^=\0]+", variable) and variable.isprintable()
        ]
    except (OSError, ValueError, LookupError, TypeError, AttributeError):
        return []  # the loader passes over a damaged one too


def _kept() -> list[str]:
    asked = ",".join(environment.get(variable) or "" for variable in _ASKED_FOR)
    patterns = [*_KEPT, *re.split(f"[,{os.pathsep}]", asked.replace("~all~", "*"))]
    if environment.get(_SWITCHABLE_CHOICE):
        patterns.append(_SWITCHABLE)
    return [pattern.lower() for pattern in patterns]


def _switches() -> set[str]:
    found = [x for manifest in manifests.of_implicit_layers() for x in _switches_in(manifest)]
    if sys.platform == "win32":  # where its manifest is registered with the driver
        found.append((_SWITCHABLE, _SWITCHABLE_OFF))
    kept = _kept()
    spared = {x for name, x in found if any(fnmatchcase(name.lower(), each) for each in kept)}
    return {variable for _, variable in found} - spared


@contextlib.contextmanager
def kept_out() -> Iterator[None]:
    """For the creation of an instance, which is when the loader settles its layers."""
    with _lock, environment.defining(_switches()):
        yield
