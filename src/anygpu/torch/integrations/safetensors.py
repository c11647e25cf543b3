"""safetensors parses a device's name in Rust, from a fixed list. Ours loads through the CPU."""

from collections.abc import Callable
from types import ModuleType
from typing import Any

from anygpu.torch.patches.wrapping import around_everywhere
from anygpu.torch.runtime import context


class _Moving:
    """A file or a slice of a tensor, whose tensors arrive on the device."""

    def __init__(self, on_cpu: Any) -> None:
        self._on_cpu = on_cpu

    def __getattr__(self, name: str) -> Any:
        return getattr(self._on_cpu, name)

    def __enter__(self) -> "_Moving":
        return _Moving(self._on_cpu.__enter__())

    def __exit__(self, *error: object) -> Any:
        return self._on_cpu.__exit__(*error)

    def __getitem__(self, index: object) -> Any:
        return self._on_cpu[index].to(context.NAME)

    def get_tensor(self, name: str) -> Any:
        return self._on_cpu.get_tensor(name).to(context.NAME)

    def get_tensors(self) -> dict[str, Any]:
        return {name: self.get_tensor(name) for name in self._on_cpu.offset_keys()}

    def get_slice(self, name: str) -> "_Moving":
        return _Moving(self._on_cpu.get_slice(name))


def _open(
    usual: Callable[..., Any], filename: Any, framework: str, device: Any = "cpu", **options: Any
) -> Any:
    if context.is_meant(device):
        return _Moving(usual(filename, framework, "cpu", **options))
    return usual(filename, framework, device, **options)


def install(module: ModuleType) -> None:
    around_everywhere(module, "safe_open", _open)
