"""sentence-transformers tries the devices that it knows, and then takes the CPU."""

from collections.abc import Callable
from types import ModuleType

from anygpu.torch.patches.wrapping import around_everywhere
from anygpu.torch.runtime import context


def _device_name(usual: Callable[[], str]) -> str:
    return context.NAME if (name := usual()) == "cpu" and context.has_gpu() else name


def install(module: ModuleType) -> None:
    around_everywhere(module, "get_device_name", _device_name)
