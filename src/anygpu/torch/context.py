"""The one device that this process's tensors live on. It is opened on first use."""

import functools
import os
import threading

import torch

from anygpu.backends.base import Span
from anygpu.errors import DeviceError
from anygpu.ir.dtypes import Array
from anygpu.runtime import choice, tensor
from anygpu.runtime.device import Device
from anygpu.runtime.pool import Pool
from anygpu.runtime.queue import mapped
from anygpu.runtime.stream import Stream

NAME = "anygpu"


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


class Context:
    def __init__(self, device: Device) -> None:
        self.device, self.queue = device, device._queue
        self.stream = HostStream() if self.queue is None else Stream(self.queue)
        allocate = functools.partial(tensor.allocate, self.queue, memory="device")
        self.pool = Pool(allocate, self.stream.wait)


class _State:
    context: Context | None = None
    spec: str | Device = "auto"
    forked = False  # after it was opened
    lock = threading.Lock()


def current() -> Context:
    if _State.context is None:
        with _State.lock:
            if _State.forked:
                raise DeviceError(
                    "the anygpu device cannot be used in a process that was forked after it was "
                    "opened; use the start method 'spawn'"
                )
            if _State.context is None:
                spec = _State.spec
                _State.context = Context(spec if isinstance(spec, Device) else Device(spec))
    return _State.context


def is_open() -> bool:
    return _State.context is not None


def is_forked() -> bool:
    return _State.forked


def has_gpu() -> bool:
    """Whether the device is, or would be, something other than the CPU."""
    chosen = _State.context.device if _State.context else _State.spec
    if isinstance(chosen, Device):
        return chosen._queue is not None
    try:
        return choice.choose(chosen) is not None
    except (choice.NoGpu, DeviceError):
        return False


def use(device: str | Device) -> None:
    """Choose the GPU, as a `Device` or by any name that one takes, before the first tensor."""
    device = device if isinstance(device, Device) else Device(device)
    with _State.lock:
        if _State.context is None:
            _State.spec = device
        elif _State.context.queue is not device._queue:
            raise DeviceError(
                f"cannot use {device}: this process's tensors are on {_State.context.device}"
            )


def torch_device() -> torch.device:
    return torch.device(NAME, 0)


def _after_fork() -> None:
    _State.lock = threading.Lock()
    if _State.context is not None and _State.context.queue is not None:
        _State.context, _State.forked = None, True


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)
