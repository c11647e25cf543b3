"""What ONNX Runtime says that it has."""

import functools
import sys
from collections.abc import Callable
from types import ModuleType
from typing import Any

from anygpu.ort.standin.choice import CPU, CUDA, DML, OURS
from anygpu.ort.standin.state import STATE, called_by_anygpu


def patch(native: Any) -> Callable[[], list[str]]:
    """Returns the function that tells which providers are really there."""
    installed: Callable[[], list[str]] = native.get_available_providers
    build: Callable[[], str] = native.get_device

    @functools.wraps(installed)
    def get_available_providers() -> list[str]:
        if called_by_anygpu():
            return installed()
        # The order is one of preference: programs take the first, or pass the whole list on.
        offered = [DML, CUDA] if STATE.settings.all else [DML]
        others = [x for x in installed() if x not in (*offered, OURS, CPU)]
        return [*offered, OURS, *others, CPU]

    @functools.wraps(build)
    def get_device() -> str:
        if called_by_anygpu():
            return build()
        if STATE.settings.all:
            return "GPU"  # which programs test for before they ask for CUDA
        return build().removesuffix("-DML") + "-DML"

    replace_everywhere(installed, get_available_providers)
    replace_everywhere(build, get_device)
    return installed


def replace_everywhere(old: object, new: object) -> None:
    """Also in the modules that have already imported it by name."""
    for module in list(sys.modules.values()):
        if issubclass(type(module), ModuleType):
            names = object.__getattribute__(module, "__dict__")  # `vars` would load a lazy module
            names.update({name: new for name, value in list(names.items()) if value is old})
