"""Machine learning on whatever GPU the user has."""

import importlib
import threading
from typing import TYPE_CHECKING, Any

from anygpu import ending as _ending  # noqa: F401  # it acts at exit
from anygpu.errors import (
    AssumptionWarning,
    CancelledError,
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
from anygpu.version import __version__ as __version__

if TYPE_CHECKING:
    from anygpu import ops
    from anygpu.backends.base import Capabilities, DeviceInfo
    from anygpu.images.format import ImageFormat
    from anygpu.images.placement import Placement
    from anygpu.images.video import VideoFrame
    from anygpu.ir.graph import Graph, Value
    from anygpu.kernels.custom.kernel import Kernel
    from anygpu.kernels.custom.metacommand import Metacommand
    from anygpu.language.model import Chat, LanguageModel, Reply
    from anygpu.module.interface import ModelInfo, TensorInfo
    from anygpu.runtime.commands import CommandList, CommandQueue
    from anygpu.runtime.device.choice import devices
    from anygpu.runtime.device.device import Device
    from anygpu.runtime.device.query import Support
    from anygpu.runtime.fence import Fence
    from anygpu.runtime.memory.buffer import Buffer
    from anygpu.runtime.memory.tensor import Tensor
    from anygpu.runtime.profiling.profile import DispatchTime
    from anygpu.runtime.program import Program
    from anygpu.session.binding import Binding
    from anygpu.session.report import Report
    from anygpu.session.session import Session
    from anygpu.session.state import State

__all__ = [
    "AssumptionWarning",
    "Binding",
    "Buffer",
    "CancelledError",
    "Capabilities",
    "Chat",
    "CommandList",
    "CommandQueue",
    "CompileError",
    "Device",
    "DeviceError",
    "DeviceInfo",
    "DeviceLostError",
    "DispatchTime",
    "Error",
    "FallbackWarning",
    "Fence",
    "Graph",
    "ImageFormat",
    "InputError",
    "Kernel",
    "LanguageModel",
    "Metacommand",
    "ModelError",
    "ModelInfo",
    "OutOfMemoryError",
    "Placement",
    "Program",
    "Reply",
    "Report",
    "Session",
    "State",
    "Support",
    "Tensor",
    "TensorInfo",
    "UnsupportedError",
    "Value",
    "VideoFrame",
    "devices",
    "ops",
]

# Imported when first used, since NumPy and ONNX take most of a second.
_MODULES = {
    "Binding": "session.binding",
    "Buffer": "runtime.memory.buffer",
    "Capabilities": "backends.base",
    "Chat": "language.model",
    "CommandList": "runtime.commands",
    "CommandQueue": "runtime.commands",
    "Device": "runtime.device.device",
    "DeviceInfo": "backends.base",
    "DispatchTime": "runtime.profiling.profile",
    "Fence": "runtime.fence",
    "Graph": "ir.graph",
    "ImageFormat": "images.format",
    "Kernel": "kernels.custom.kernel",
    "LanguageModel": "language.model",
    "Metacommand": "kernels.custom.metacommand",
    "ModelInfo": "module.interface",
    "Placement": "images.placement",
    "Program": "runtime.program",
    "Reply": "language.model",
    "Report": "session.report",
    "Session": "session.session",
    "State": "session.state",
    "Support": "runtime.device.query",
    "Tensor": "runtime.memory.tensor",
    "TensorInfo": "module.interface",
    "Value": "ir.graph",
    "VideoFrame": "images.video",
    "devices": "runtime.device.choice",
}

# Python fails threads that enter a package at different modules, and so wait for each other.
# Not for `ops`, which our own modules ask for while they are imported.
_importing = threading.RLock()

if not TYPE_CHECKING:

    def __getattr__(name: str) -> Any:
        if name == "ops":
            return importlib.import_module("anygpu.ops")
        if name not in _MODULES:
            raise AttributeError(f"module 'anygpu' has no attribute {name!r}")
        with _importing:
            globals()[name] = getattr(importlib.import_module(f"anygpu.{_MODULES[name]}"), name)
        return globals()[name]

    def __dir__() -> list[str]:
        return __all__
