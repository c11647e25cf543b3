"""Lets `torch.Generator` take our device, for which PyTorch would ask a hook written in C++.

Such a generator is one of the CPU that names our device. Operators draw their keys from it.
"""

from typing import Any, Self

import torch

from anygpu.torch.runtime import context

_Usual = torch._C.Generator


class DeviceGenerator(_Usual):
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


class _StandsForUsual(type(_Usual)):  # type: ignore[misc]
    def __instancecheck__(cls, instance: object) -> bool:
        return type.__instancecheck__(_Usual if cls is Generator else cls, instance)

    def __subclasscheck__(cls, subclass: type) -> bool:
        return type.__subclasscheck__(_Usual if cls is Generator else cls, subclass)


class Generator(_Usual, metaclass=_StandsForUsual):
    __doc__ = _Usual.__doc__

    def __new__(cls, device: Any = "cpu") -> Any:
        if cls is not Generator:
            return super().__new__(cls, device)  # type: ignore[call-arg]
        if device is None or torch.device(device).type != context.NAME:
            return _Usual(device)
        context.check_index(torch.device(device).index)
        return DeviceGenerator()


def install() -> None:
    """PyTorch's class cannot be changed, so its public name goes to one that stands for it."""
    vars(torch)["Generator"] = Generator
