"""Hands a model to one of ONNX Runtime's NPU providers."""

import functools
import importlib
from typing import Any, NamedTuple

from anygpu.errors import DeviceError, InputError, UnsupportedError
from anygpu.onnx.model import Model
from anygpu.session.cpu import provider
from anygpu.session.report import Fallback

_CPU = "CPUExecutionProvider"


class _Vendor(NamedTuple):
    provider: str
    plug_in: str | None  # the module of its plug-in, if it has one
    options: dict[str, dict[str, str]]  # for each kind of its hardware, where it is built in
    advice: str


_VENDORS = (
    _Vendor(
        "OpenVINOExecutionProvider",
        "onnxruntime_ep_openvino",
        {"NPU": {"device_type": "NPU"}, "CPU": {"device_type": "CPU"}},
        "onnxruntime-ep-openvino for Intel's",
    ),
    _Vendor(
        "QNNExecutionProvider",
        "onnxruntime_qnn",
        {"NPU": {"backend_type": "htp"}, "CPU": {"backend_type": "cpu"}},
        "onnxruntime-qnn for Qualcomm's",
    ),
    _Vendor(
        "VitisAIExecutionProvider",
        None,
        {"NPU": {}},
        "onnxruntime-vitisai, from Ryzen AI Software, for AMD's",
    ),
)


@functools.cache
def _has_plug_in(module: str) -> bool:
    """Register it, unless the application has."""
    runtime = provider.onnxruntime()
    try:
        plug_in = importlib.import_module(module)
    except ImportError:
        return False
    if all(device.ep_name != plug_in.get_ep_name() for device in runtime.get_ep_devices()):
        with provider.raising(DeviceError, f"ONNX Runtime cannot load {module}"):
            runtime.register_execution_provider_library(module, plug_in.get_library_path())
    return True


def _find(kind: str) -> tuple[_Vendor, Any]:
    """A vendor, and its plug-in's device or None if the provider is built in."""
    runtime, idle = provider.onnxruntime(), []
    for vendor in _VENDORS if runtime is not None else ():
        installed = vendor.plug_in is not None and _has_plug_in(vendor.plug_in)
        for device in runtime.get_ep_devices():
            if device.ep_name == vendor.provider and device.device.type.name == kind:
                return vendor, device
        if installed:
            idle.append(vendor.provider)
        elif vendor.provider in runtime.get_available_providers() and kind in vendor.options:
            return vendor, None

    packages = "; ".join(vendor.advice for vendor in _VENDORS if vendor.provider not in idle)
    found = f"{', '.join(idle)} finds no {kind} of its own" if idle else "none is installed"
    first = "onnxruntime, and " if runtime is None else ""
    raise DeviceError(
        f"there is no NPU provider for ONNX Runtime: {found}. Install {first}the NPU's driver "
        f"and its package: {packages}"
    )


def open_session(
    model: Model, spec: str, fallback: bool
) -> tuple[provider.Provider, list[Fallback]]:
    """`npu`, or `npu:cpu` for the same provider on the processor. Also gives what it declines."""
    if spec not in ("npu", "npu:cpu"):
        raise InputError(f"unknown device {spec!r}; the NPU is 'npu'")
    kind = spec.rpartition(":")[2].upper()
    vendor, device = _find(kind)

    def configure(options: Any) -> list[Any] | None:
        options.add_session_config_entry("session.record_ep_graph_assignment_info", "1")
        if device is None:
            return [(vendor.provider, vendor.options[kind]), _CPU]
        options.add_provider_for_devices([device], {})
        return None

    session = provider.for_model(model, configure)
    if vendor.provider not in session.providers():
        raise DeviceError(f"{vendor.provider} is installed, but could not open its {kind}")
    reason = f"{vendor.provider} does not take it"
    declined = [Fallback(name, op, reason) for name, op in session.nodes_on(_CPU)]
    if declined and not fallback:
        node = declined[0]
        raise UnsupportedError(f"node {node.node!r} ({node.op}) cannot run on {spec}: {reason}")
    return session, declined
