"""Reroutes what PyTorch does with a bare storage, for which it would need an allocator."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, UntypedStorage

from anygpu.torch import context, memory

_PRIORITY = 5  # before the CPU's, and PyTorch's own for this kind of device
_LOCATIONS = (context.NAME, "privateuseone")  # the second is in files of torch-directml


def _host_bytes(storage: UntypedStorage) -> Tensor:
    return torch.empty(0, dtype=torch.uint8, device="cpu").set_(storage)


def _tag(storage: Any) -> str | None:
    return str(context.torch_device()) if memory.is_ours(storage) else None


def _restore(storage: Any, location: str) -> UntypedStorage | None:
    if location.partition(":")[0] not in _LOCATIONS:
        return None
    return _host_bytes(storage).to(context.torch_device()).untyped_storage()


def _clone(storage: UntypedStorage) -> UntypedStorage:
    return memory.as_bytes(storage).clone().untyped_storage()


def _cpu(storage: UntypedStorage) -> UntypedStorage:
    return memory.as_bytes(storage).cpu().untyped_storage()


def _write_file(storage: Any, *args: Any) -> Any:
    host: Any = _cpu(storage)
    return host._write_file(*args)


def _set_from_file(storage: UntypedStorage, *args: Any) -> UntypedStorage:
    host: Any = UntypedStorage(storage.nbytes(), device="cpu")
    host._set_from_file(*args)
    memory.as_bytes(storage).copy_(_host_bytes(host))
    return storage


def _copy(storage: UntypedStorage, source: UntypedStorage, *_: Any, **__: Any) -> UntypedStorage:
    target, given = (
        (memory.as_bytes if memory.is_ours(x) else _host_bytes)(x) for x in (storage, source)
    )
    target.copy_(given)
    return storage


def _reroute(name: str, ours: Callable[..., Any]) -> None:
    usual = getattr(UntypedStorage, name)

    def method(*args: Any, **kwargs: Any) -> Any:
        is_ours = any(isinstance(x, UntypedStorage) and memory.is_ours(x) for x in args[:2])
        return (ours if is_ours else usual)(*args, **kwargs)

    setattr(UntypedStorage, name, method)


def install() -> None:
    torch.serialization.register_package(_PRIORITY, _tag, _restore)
    for function in (_clone, _cpu):
        _reroute(function.__name__.removeprefix("_"), function)
    for function in (_write_file, _set_from_file):
        _reroute(function.__name__, function)
    _reroute("copy_", _copy)
