"""The functions that PyTorch expects of a device, which it offers as `torch.anygpu`."""

import contextlib
from typing import TypeAlias

import torch
from torch import Tensor

from anygpu.errors import InputError
from anygpu.torch import context
from anygpu.torch.random import KEYS

Which: TypeAlias = torch.device | str | int | None


def _check(which: Which) -> None:
    given = which if which is None or isinstance(which, int) else torch.device(which).index
    if given is not None and given > 0:
        raise InputError(f"there is no device {which!r}: a process has only {context.NAME}:0")


def is_available() -> bool:
    """Whether there is a GPU. If not, the device works all the same, on the CPU."""
    return context.has_gpu()


def is_initialized() -> bool:
    return context.is_open()


def _is_in_bad_fork() -> bool:
    return context.is_forked()


def device_count() -> int:
    return 1


def current_device() -> int:
    return 0


def set_device(device: Which) -> None:
    _check(device)


class device(contextlib.nullcontext[None]):
    def __init__(self, device: Which) -> None:
        super().__init__()
        _check(device)


def get_device_name(device: Which = None) -> str:
    _check(device)
    return context.current().device.info.name


def get_amp_supported_dtype() -> list[torch.dtype]:
    return [torch.float16, torch.bfloat16]


def synchronize(device: Which = None) -> None:
    """Wait for all work, and raise an error that a kernel has found, such as a bad index."""
    _check(device)
    if context.is_open():
        context.current().stream.wait()


def empty_cache() -> None:
    """Return the memory that no tensor uses to the driver."""
    if context.is_open():
        here = context.current()
        here.stream.wait()
        here.stream.trim()
        here.pool.trim()
        if here.queue is not None:
            here.queue.backend.allocated()  # which frees what has been released


def _figure(device: Which, name: str) -> int:
    _check(device)
    return int(getattr(context.current().pool, name)) if context.is_open() else 0


def memory_allocated(device: Which = None) -> int:
    """The bytes that tensors occupy."""
    return _figure(device, "used")


def max_memory_allocated(device: Which = None) -> int:
    return _figure(device, "most_used")


def memory_reserved(device: Which = None) -> int:
    """The bytes that tensors occupy, or that are kept for later ones."""
    return _figure(device, "held")


def max_memory_reserved(device: Which = None) -> int:
    return _figure(device, "most_held")


def reset_peak_memory_stats(device: Which = None) -> None:
    _check(device)
    if context.is_open():
        context.current().pool.reset_peaks()


def manual_seed(seed: int) -> None:
    KEYS.manual_seed(seed)


def seed() -> None:
    KEYS.manual_seed(None)


manual_seed_all, seed_all = manual_seed, seed


def initial_seed() -> int:
    return KEYS.seed


def get_rng_state(device: Which = None) -> Tensor:
    _check(device)
    return KEYS.get_state()


def set_rng_state(new_state: Tensor, device: Which = None) -> None:
    _check(device)
    KEYS.set_state(new_state)
