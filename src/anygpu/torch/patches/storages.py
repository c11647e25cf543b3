"""Reroutes what PyTorch does with a bare storage, for which it would need an allocator."""

from collections.abc import Callable
from typing import Any, NoReturn

import torch
from torch import Tensor, UntypedStorage

from anygpu.errors import InputError, UnsupportedError
from anygpu.torch.runtime import context, memory

_PRIORITY = 5  # before the CPU's, and PyTorch's own for this kind of device
_LOCATIONS = ("anygpu", "privateuseone")  # the second is in files of torch-directml


def _bytes(storage: UntypedStorage) -> Tensor:
    if memory.is_ours(storage):
        return memory.as_bytes(storage)
    return torch.empty(0, dtype=torch.uint8, device=storage.device).set_(storage)


def _tag(storage: Any) -> str | None:
    return str(context.torch_device()) if memory.is_ours(storage) else None


def _restore(storage: Any, location: str) -> UntypedStorage | None:
    if location.partition(":")[0] not in _LOCATIONS and not context.is_meant(location):
        return None
    return _bytes(storage).to(context.torch_device()).untyped_storage()


def _construct(cls: type[UntypedStorage], *args: Any, **kwargs: Any) -> Any:
    device = kwargs.get("device")
    if device is None or torch.device(device).type != context.NAME:
        return torch._C.StorageBase.__new__(cls, *args, **kwargs)
    del kwargs["device"]
    if len(args) == 1 and isinstance(args[0], int) and not kwargs:
        return torch.empty(args[0], dtype=torch.uint8, device=device).untyped_storage()
    return _bytes(UntypedStorage(*args, **kwargs)).to(device).untyped_storage()


def _to(storage: UntypedStorage, *, device: Any, non_blocking: bool = False) -> UntypedStorage:
    return _bytes(storage).to(device).untyped_storage()


def _write_file(storage: Any, *args: Any) -> Any:
    return storage.cpu()._write_file(*args)


def _set_from_file(storage: UntypedStorage, *args: Any) -> UntypedStorage:
    host: Any = UntypedStorage(storage.nbytes(), device="cpu")
    host._set_from_file(*args)
    return _copy(storage, host)


def _copy(storage: UntypedStorage, source: UntypedStorage, *_: Any, **__: Any) -> UntypedStorage:
    if storage.nbytes() != source.nbytes():
        raise InputError(f"cannot copy {source.nbytes()} bytes to a storage of {storage.nbytes()}")
    _bytes(storage).copy_(_bytes(source))
    return storage


def _byteswap(storage: UntypedStorage, itemsize: int) -> None:
    elements = _bytes(storage).view(-1, itemsize)
    elements.copy_(elements.flip(1))


def _item(storage: UntypedStorage, index: int | slice) -> Any:
    if isinstance(index, slice):
        raise UnsupportedError("a storage on the anygpu device cannot be sliced; slice a tensor")
    return _bytes(storage)[index].item()


def _resize(storage: UntypedStorage, size: int) -> UntypedStorage:
    if size != storage.nbytes():
        raise UnsupportedError("a storage on the anygpu device cannot be resized; resize a tensor")
    return storage


def _share(*_: object) -> NoReturn:
    raise UnsupportedError(
        "a tensor on the anygpu device cannot be shared with another process; send its .cpu()"
    )


_METHODS: dict[str, Callable[..., Any]] = {
    "new": lambda storage: UntypedStorage(0, device=storage.device),
    "clone": lambda storage: _bytes(storage).clone().untyped_storage(),
    "cpu": lambda storage: _to(storage, device="cpu"),
    "to": _to,
    "tolist": lambda storage: _bytes(storage).tolist(),
    "copy_": _copy,
    "resize_": _resize,
    "__getitem__": _item,
    "_byteswap": _byteswap,
    "_write_file": _write_file,
    "_set_from_file": _set_from_file,
    "_share_fd_cpu_": _share,
    "_share_filename_cpu_": _share,
}


def _reroute(name: str, ours: Callable[..., Any]) -> None:
    usual = getattr(UntypedStorage, name)

    def method(*args: Any, **kwargs: Any) -> Any:
        is_ours = any(isinstance(x, UntypedStorage) and memory.is_ours(x) for x in args[:2])
        return (ours if is_ours else usual)(*args, **kwargs)

    method.__name__, method.__doc__ = name, usual.__doc__
    setattr(UntypedStorage, name, method)


def install() -> None:
    torch.serialization.register_package(_PRIORITY, _tag, _restore)
    UntypedStorage.__new__ = staticmethod(_construct)  # type: ignore[method-assign, assignment]
    for name, method in _METHODS.items():
        _reroute(name, method)
