"""Lets `torch.Generator`, `Event` and `Stream` take our device, for which they would call C++.

PyTorch's classes cannot be changed, so the public name of each goes to one that stands for it.
"""

from collections.abc import Callable
from typing import Any, Self

import torch

from anygpu.torch.runtime import context, streams


class DeviceGenerator(torch._C.Generator):
    """One of the CPU that names our device. Operators draw their keys from it."""

    def __new__(cls) -> Self:
        return super().__new__(cls)

    @property
    def device(self) -> torch.device:  # type: ignore[override]
        return context.torch_device()

    def clone_state(self) -> "DeviceGenerator":
        clone = DeviceGenerator()
        clone.set_state(self.get_state())
        return clone

    def __reduce__(self) -> tuple[Any, ...]:
        return DeviceGenerator, (), super().__reduce__()[2]


def _stand_in(usual: Any, ours: Callable[..., object], default: str) -> type:
    """`ours` takes the arguments other than the device."""

    class StandsForUsual(type(usual)):  # type: ignore[misc]
        def __instancecheck__(cls, instance: object) -> bool:
            return type.__instancecheck__(usual if cls is stand_in else cls, instance)

        def __subclasscheck__(cls, subclass: type) -> bool:
            return type.__subclasscheck__(usual if cls is stand_in else cls, subclass)

        def __call__(cls, /, *args: Any, **kwargs: Any) -> Any:
            if cls is not stand_in:
                return super().__call__(*args, **kwargs)
            device = (args[0] if args else kwargs.get("device")) or default
            if "stream_id" in kwargs or len(args) > 1 or not context.is_meant(device):
                return usual(*args, **kwargs)
            context.check_index(torch.device(device).index)
            return ours(**{name: x for name, x in kwargs.items() if name != "device"})

    names = {"__doc__": usual.__doc__, "__module__": "torch"}
    stand_in = StandsForUsual(usual.__name__, (usual,), names)
    return stand_in


def install() -> None:
    vars(torch).update(
        Generator=_stand_in(torch._C.Generator, DeviceGenerator, "cpu"),
        Event=_stand_in(torch._C.Event, streams.Event, context.NAME),
        Stream=_stand_in(torch._C.Stream, streams.Stream, context.NAME),
    )
