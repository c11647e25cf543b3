"""Makes "dml", and with `all` "cuda", name our provider's memory.

That memory has one set of addresses for all GPUs, so every `device_id` becomes 0.
"""

import functools
from collections.abc import Callable
from typing import Any

from anygpu.ort.factory import register
from anygpu.ort.standin.choice import OURS
from anygpu.ort.standin.state import STATE


def patch(classes: Any) -> None:
    make, device_name = classes.OrtDevice.make, classes.OrtValue.device_name

    @functools.wraps(make)
    def make_served(ort_device_name: str, device_id: int, vendor_id: int = -1) -> Any:
        if vendor_id >= 0 or not _is_served(ort_device_name):
            return make(ort_device_name, device_id, vendor_id)
        STATE.memory_name = ort_device_name
        return make("gpu", 0, _our_vendor(classes.C))

    @functools.wraps(device_name)
    def served_name(value: Any) -> str:
        name: str = device_name(value)
        return STATE.memory_name if name == "dml" else name

    classes.OrtDevice.make = staticmethod(make_served)
    classes.OrtValue.device_name = served_name
    # In ONNX Runtime 1.25 these two do not go through `make`.
    classes.IOBinding.bind_input = _binding(classes.IOBinding.bind_input)
    classes.IOBinding.bind_output = _binding(classes.IOBinding.bind_output)


def _is_served(device_type: str) -> bool:
    return device_type == "dml" or (device_type == "cuda" and STATE.settings.all)


@functools.cache
def _our_vendor(native: Any) -> int:
    register()  # a value may be made before any session
    device = next(x for x in native.get_ep_devices() if x.ep_name == OURS)
    return int(device.memory_info(native.OrtDeviceMemoryType.DEFAULT).device_vendor_id)


def _binding(bind: Callable[..., None]) -> Callable[..., None]:
    @functools.wraps(bind)
    def bind_served(
        self: Any, name: str, device_type: str = "cpu", device_id: int = 0, *rest: Any, **named: Any
    ) -> None:
        if _is_served(device_type):
            bind(self, name, "dml", 0, *rest, **named)
            STATE.memory_name = device_type
        else:
            bind(self, name, device_type, device_id, *rest, **named)

    return bind_served
