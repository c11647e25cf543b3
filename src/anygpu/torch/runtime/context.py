"""The one device that this process's tensors live on. It is opened on first use."""

import functools
import os
import sys
import threading
from collections.abc import Callable
from typing import NoReturn

import torch

from anygpu import errors
from anygpu.backends.base import Buffer, DeviceInfo, Span
from anygpu.errors import DeviceError, InputError
from anygpu.ir.dtypes import Array
from anygpu.runtime.device import choice
from anygpu.runtime.device.device import Device
from anygpu.runtime.memory import tensor
from anygpu.runtime.memory.pool import Pool
from anygpu.runtime.queue import mapped
from anygpu.runtime.stream import Stream

# A device type has one name for good. A program that `anygpu exec` has given its `torch_directml`
# expects PyTorch's default.
NAME = "privateuseone" if sys.modules.get("torch_directml") else "anygpu"


class OutOfMemoryError(errors.OutOfMemoryError, torch.OutOfMemoryError):
    @classmethod
    def of(cls, error: errors.OutOfMemoryError) -> "OutOfMemoryError":
        """Libraries that try a smaller batch look for these words."""
        return cls(f"The device is out of memory. ({error})")


class HostStream:
    """Stands in for the stream where there is no GPU, and every operator runs on the CPU."""

    def flush(self) -> None:
        """Work has ended by the time that it is added."""

    wait = trim = flush

    def copy(self, source: Span, target: Span) -> None:
        self.upload(self.download(source), target)

    def upload(self, data: Array, target: Span) -> None:
        mapped(target.buffer)[target.offset : target.offset + data.size] = data

    def download(self, source: Span) -> Array:
        return mapped(source.buffer)[source.offset : source.offset + source.size].copy()


class DeviceContext:
    def __init__(self, device: Device) -> None:
        self.device, self.queue = device, device._queue
        self.stream = HostStream() if self.queue is None else Stream(self.queue)
        self.pool = Pool(self._allocate, self.stream.wait)

    def _allocate(self, size: int) -> Buffer:
        try:
            return tensor.allocate(self.queue, size, "device")
        except errors.OutOfMemoryError as error:
            raise OutOfMemoryError.of(error) from None


def _no_such_index(index: int) -> None:
    raise InputError(
        f"there is no device {NAME}:{index}. A process has one GPU, {NAME}:0, "
        "which anygpu.torch.use() chooses"
    )


class _ProcessState:
    context: DeviceContext | None = None
    spec: str | Device = "auto"
    select: Callable[[int], object] = _no_such_index
    names = frozenset({NAME})
    has_driver = False  # whose threads a forked child lacks
    forked = False
    lock = threading.Lock()


def _refuse_fork(*_: object) -> NoReturn:
    raise DeviceError(
        "the anygpu device cannot be used in a process that was forked after its parent had "
        "opened or looked for the GPU; use the start method 'spawn'"
    )


def current() -> DeviceContext:
    if _ProcessState.context is None:
        with _ProcessState.lock:
            if _ProcessState.forked:
                _refuse_fork()
            if _ProcessState.context is None:
                spec = _ProcessState.spec
                _ProcessState.context = DeviceContext(
                    spec if isinstance(spec, Device) else Device(spec)
                )
    return _ProcessState.context


def is_open() -> bool:
    return _ProcessState.context is not None


def wait() -> None:
    if _ProcessState.context is not None:
        _ProcessState.context.stream.wait()


def is_forked() -> bool:
    return _ProcessState.forked


@functools.cache
def _look_up(name: str) -> DeviceInfo:
    """Cached, since an optimiser asks at each step, even on the CPU."""
    try:
        adapter = choice.choose(name)
    except (choice.NoGpu, DeviceError):
        adapter = None
    _ProcessState.has_driver |= adapter is not None
    return choice.CPU if adapter is None else adapter.info


def info() -> DeviceInfo:
    """What the device is, or would be. This does not open it."""
    chosen = _ProcessState.context.device if _ProcessState.context else _ProcessState.spec
    return chosen.info if isinstance(chosen, Device) else _look_up(choice.name_of(chosen))


def has_gpu() -> bool:
    return info() is not choice.CPU


def use(device: str | Device) -> None:
    """Choose the GPU, as a `Device` or by any name that one takes, before the first tensor."""
    if _ProcessState.forked:
        _refuse_fork()
    device = device if isinstance(device, Device) else Device(device)
    with _ProcessState.lock:
        if _ProcessState.context is None:
            _ProcessState.spec = device
            _ProcessState.has_driver |= device._queue is not None
        elif _ProcessState.context.queue is not device._queue:
            raise DeviceError(
                f"cannot use {device}: this process's tensors are on {_ProcessState.context.device}"
            )


def default_to(name: str) -> None:
    """Like `use`, but it opens nothing, and gives way to the program's own choice."""
    if _ProcessState.spec == "auto":
        _ProcessState.spec = name


def check_index(index: int | None) -> None:
    if index is not None and index > 0:
        _ProcessState.select(index)


def on_other_index(select: Callable[[int], object]) -> None:
    """Have a device's index above 0 go to `select`, which chooses a GPU by it or raises."""
    _ProcessState.select = select


def is_meant(device: object) -> bool:
    """Whether something that PyTorch takes as a device names ours. An index alone does."""
    if isinstance(device, str | torch.device):
        return str(device).partition(":")[0] in _ProcessState.names
    return type(device) is int and device >= 0


def answer_to(name: str) -> None:
    _ProcessState.names |= {name}


def torch_device() -> torch.device:
    return torch.device(NAME, 0)


def _after_fork() -> None:
    _ProcessState.lock = threading.Lock()
    here = _ProcessState.context
    if here is None:
        _ProcessState.forked |= _ProcessState.has_driver
    elif here.queue is not None:
        # Plans hold on to these two.
        vars(here.stream)["add"] = vars(here.pool)["lease"] = _refuse_fork
        _ProcessState.spec, _ProcessState.context, _ProcessState.forked = here.device, None, True


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)
