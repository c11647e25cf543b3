"""Adds the provider to ONNX Runtime."""

import importlib
import threading

from anygpu.errors import UnsupportedError
from anygpu.ort.capi.api import NAME, VERSION, release_of
from anygpu.ort.loader import library_path

_OLDEST = (1, VERSION)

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

    if not any(device.ep_name == NAME for device in runtime.capi._pybind_state.get_ep_devices()):
        runtime.register_execution_provider_library(NAME, library_path())
