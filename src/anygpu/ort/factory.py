"""Adds the provider to ONNX Runtime."""

import importlib
import threading

from anygpu.errors import UnsupportedError
from anygpu.ort.capi.api import VERSION, release_of

_OLDEST = (1, VERSION)
# With Microsoft's id, the provider's memory is what ONNX Runtime's Python calls "dml".
_MICROSOFT, _KHRONOS = 0x1414, 0x10000

_lock = threading.Lock()


def register() -> None:
    """Add `AnyGpuExecutionProvider` to ONNX Runtime, for sessions that name it in `providers`.

    It opens no device, and a second call does nothing.
    """
    with _lock:
        _register()


def _register() -> None:
    try:
        runtime = importlib.import_module("onnxruntime")
        version = runtime.__version__  # an uninstalled variant leaves an empty package
    except (ImportError, AttributeError) as error:
        from anygpu.ort.variants import diagnosis

        message = f"the provider needs ONNX Runtime, the extra `cpu`: {error}"
        raise UnsupportedError(". ".join(filter(None, [message, diagnosis()]))) from None
    if release_of(version) < _OLDEST:
        raise UnsupportedError(
            f"the provider needs ONNX Runtime {_OLDEST[0]}.{_OLDEST[1]} or later, and this is "
            f"{version}. Uninstall it under whichever name it has, such as "
            "onnxruntime-directml, and install onnxruntime"
        )

    from anygpu.ort.native import library
    from anygpu.ort.provider.plugin import Plugin
    from anygpu.ort.provider.provider import NAME

    if any(device.ep_name == NAME for device in runtime.get_ep_devices()):
        return
    has_directml = "DmlExecutionProvider" in runtime.capi._pybind_state.get_available_providers()
    with library.loadable(Plugin(_KHRONOS if has_directml else _MICROSOFT).entry_point) as path:
        runtime.register_execution_provider_library(NAME, path)
