"""Lightning takes an accelerator of ours, but its automatic choices come from lists of names."""

from collections.abc import Callable
from typing import Any

import torch

from anygpu.errors import InputError
from anygpu.torch.patches.wrapping import around
from anygpu.torch.runtime import context, module

_MIXED = ("16-mixed", "bf16-mixed")


class _Accelerator:
    """Trainer and Fabric each have a base class for it."""

    def setup_device(self, device: torch.device) -> None:
        module.set_device(device)

    def teardown(self) -> None:
        module.empty_cache()

    def get_device_stats(self, device: torch.device) -> dict[str, int]:
        return module.memory_stats(device)

    @staticmethod
    def parse_devices(devices: Any) -> list[int]:
        if devices not in (1, -1, "1", "-1", "0,", [0]):
            raise InputError(f"a process has one anygpu device, so devices={devices!r} is too many")
        return [0]

    @staticmethod
    def get_parallel_devices(devices: Any) -> list[torch.device]:
        return [context.torch_device()]

    auto_device_count = staticmethod(module.device_count)
    is_available = staticmethod(module.is_available)

    @staticmethod
    def name() -> str:
        return context.NAME


def _automatic(usual: Callable[[], str]) -> str:
    name = usual()
    return context.NAME if context.has_gpu() and (name == "cpu" or context.is_meant(name)) else name


def _initialise(usual: Callable[..., None], connector: Any) -> None:
    if context.is_meant(connector._accelerator_flag):
        connector._accelerator_flag = context.NAME
    usual(connector)


def install(theirs: Any) -> None:
    is_trainer = hasattr(theirs, "_AcceleratorConnector")
    connector = theirs._AcceleratorConnector if is_trainer else theirs._Connector
    registry = theirs.AcceleratorRegistry if is_trainer else theirs.ACCELERATOR_REGISTRY
    ours = type("AnyGpuAccelerator", (_Accelerator, theirs.Accelerator), {"__module__": __name__})
    registry.register(context.NAME, ours, description="anygpu", override=True)
    mixed = theirs.MixedPrecision

    def any_gpu(usual: Callable[[], str]) -> str:
        has_own = theirs.CUDAAccelerator.is_available() or theirs.MPSAccelerator.is_available()
        return usual() if has_own or not context.has_gpu() else context.NAME

    def strategy(usual: Callable[..., Any], own: Any) -> Any:
        found = usual(own)
        is_single = isinstance(own.accelerator, ours) and type(found) is theirs.SingleDeviceStrategy
        return theirs.SingleDeviceStrategy(context.torch_device()) if is_single else found

    def precision(usual: Callable[..., Any], own: Any) -> Any:
        name = own._precision_flag if is_trainer else own._precision_input
        is_given = own._precision_plugin_flag if is_trainer else own._precision_instance
        if isinstance(own.accelerator, ours) and name in _MIXED and not is_given:
            return mixed(name, context.NAME)
        return usual(own)

    for name, choose in (("auto_accelerator", _automatic), ("gpu_accelerator_backend", any_gpu)):
        around(connector, f"_choose_{name}", choose)
        setattr(connector, f"_choose_{name}", staticmethod(getattr(connector, f"_choose_{name}")))
    around(connector, "_set_parallel_devices_and_init_accelerator", _initialise)
    around(connector, "_choose_strategy", strategy)
    around(connector, "_check_and_init_precision", precision)
