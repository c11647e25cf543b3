"""Machine learning on whatever GPU the user has."""

import importlib
from typing import TYPE_CHECKING, Any

from anygpu.errors import (
    CompileError,
    DeviceError,
    DeviceLostError,
    Error,
    FallbackWarning,
    InputError,
    ModelError,
    OutOfMemoryError,
    UnsupportedError,
)

if TYPE_CHECKING:
    from anygpu import ops
    from anygpu.backends.base import DeviceInfo
    from anygpu.ir.graph import Graph, Value
    from anygpu.onnx.model import TensorInfo
    from anygpu.runtime.choice import devices
    from anygpu.runtime.device import Device
    from anygpu.runtime.program import Program
    from anygpu.runtime.tensor import Tensor
    from anygpu.session.report import Report
    from anygpu.session.session import Session

__version__ = "0.1.0"

__all__ = [
    "CompileError",
    "Device",
    "DeviceError",
    "DeviceInfo",
    "DeviceLostError",
    "Error",
    "FallbackWarning",
    "Graph",
    "InputError",
    "ModelError",
    "OutOfMemoryError",
    "Program",
    "Report",
    "Session",
    "Tensor",
    "TensorInfo",
    "UnsupportedError",
    "Value",
    "devices",
    "ops",
]

# Imported when first used, since NumPy and ONNX take most of a second.
_MODULES = {
    "Device": "runtime.device",
    "DeviceInfo": "backends.base",
    "Graph": "ir.graph",
    "Program": "runtime.program",
    "Report": "session.report",
    "Session": "session.session",
    "Tensor": "runtime.tensor",
    "TensorInfo": "onnx.model",
    "Value": "ir.graph",
    "devices": "runtime.choice",
}

if not TYPE_CHECKING:

    def __getattr__(name: str) -> Any:
        if name == "ops":
            return importlib.import_module("anygpu.ops")
        if name not in _MODULES:
            raise AttributeError(f"module 'anygpu' has no attribute {name!r}")
        globals()[name] = getattr(importlib.import_module(f"anygpu.{_MODULES[name]}"), name)
        return globals()[name]

    def __dir__() -> list[str]:
        return __all__
