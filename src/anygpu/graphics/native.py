"""Records into a Vulkan command buffer: our kernels are one secondary buffer, between copies."""

import ctypes
import functools
import operator
import weakref
from collections.abc import Sequence
from typing import Any, cast

import numpy as np

from anygpu.backends.base import Buffer, Memory, Span
from anygpu.backends.vulkan.adapter import Adapter, Adopted, physical_devices
from anygpu.backends.vulkan.backend import VulkanBackend
from anygpu.backends.vulkan.flags import TIMELINE
from anygpu.backends.vulkan.instance import Instance
from anygpu.backends.vulkan.memory import ForeignBlock, VulkanBuffer
from anygpu.errors import InputError, UnsupportedError
from anygpu.graphics.recorder import Recorder, Transfer
from anygpu.runtime.device import opening
from anygpu.runtime.encoding import Invocation, encode, in_order, parameter_bytes
from anygpu.runtime.memory.tensor import TENSOR_ALIGNMENT
from anygpu.runtime.queue import Queue, mapped


def handle_of(what: str, given: Any) -> int:
    try:
        handle = operator.index(given.value if isinstance(given, ctypes._SimpleCData) else given)
    except TypeError:
        handle = 0
    if not 0 < handle < 2**64:
        raise InputError(f"{what} must be a Vulkan handle, as an integer, but is {given!r}")
    return handle


def adapter_of(instance: Instance, handle: int, adopted: Adopted | None = None) -> Adapter:
    is_recent = physical_devices(instance).get(handle)
    if is_recent is None:
        raise InputError(f"the physical device {handle:#x} is not one of this instance's")
    if not is_recent:
        raise UnsupportedError("the physical device lacks Vulkan 1.2")
    adapter = Adapter(instance, handle, 0, adopted)
    if adopted is not None and adapter.queue_family is None:
        raise InputError(f"{adapter.info.name} has no compute family {adopted.queue_family}")
    if not adapter.meets_floor():
        raise UnsupportedError(f"{adapter.info.name} is below what anygpu needs of a device")
    if not adapter.has(TIMELINE):
        raise UnsupportedError(f"the device must be created with the feature {TIMELINE}")
    return adapter


class NativeRecorder:
    def __init__(self, backend: VulkanBackend, queue: Queue, runs: Sequence[Invocation]) -> None:
        size = parameter_bytes(runs)
        parameters = Span(backend.allocate(size, Memory.DEVICE), 0, size)
        self._readback = backend.allocate(TENSOR_ALIGNMENT, Memory.READBACK)
        self._status = mapped(self._readback).view(np.uint32)
        self._status[0] = 0
        levels, data = encode(
            runs, parameters, [Span(self._readback, 0, self._status.itemsize)] * len(runs)
        )
        queue.upload(data, parameters)
        self._device, self._runs = backend.device, runs  # which keeps their memory alive
        self._recording = backend.record_secondary(in_order(levels))
        self._secondary = ctypes.byref(ctypes.c_void_p(self._recording.handles[0]))

    def record(self, target: Any, reads: Sequence[Transfer], writes: Sequence[Transfer]) -> None:
        commands = handle_of("the command buffer", target)
        self.run(commands, reads)
        self.deliver(commands, writes)

    def run(self, commands: int, reads: Sequence[Transfer]) -> None:
        for texture, texels, _ in reads:
            texture._image.read(commands, texels)
        self._device.vk.CmdExecuteCommands(commands, 1, self._secondary)

    def deliver(self, commands: int, writes: Sequence[Transfer]) -> None:
        for texture, texels, _ in writes:
            texture._image.write(commands, texels)

    def status(self) -> int:
        return int(self._status[0])


class NativeApi:
    def __init__(self, adapter: Adapter, wished: opening.Wishes) -> None:
        open = functools.partial(opening.on_vulkan, adapter, wished)
        self.gpu = opening.adopted(adapter.info, wished, open)
        self.backend = cast(VulkanBackend, self.gpu[0].backend)
        self._wrapped: weakref.WeakValueDictionary[tuple[int, int], VulkanBuffer]
        self._wrapped = weakref.WeakValueDictionary()

    def wrap(self, handle: int, size: int, owner: object = None) -> Buffer:
        """One object for one buffer, since overlaps are looked for only within an object."""
        fresh = VulkanBuffer(ForeignBlock(self.backend.device, handle, size, owner), 0, size)
        known = self._wrapped.setdefault((handle, size), fresh)
        known.block, known.address = fresh.block, fresh.address  # drivers reuse handles
        return known

    def staging(self, row: int, height: int) -> tuple[Span, int]:
        return Span(self.backend.allocate(row * height, Memory.DEVICE), 0, row * height), row

    def recorder(self, runs: Sequence[Invocation]) -> Recorder:
        return NativeRecorder(self.backend, self.gpu[0], runs)

    def close(self) -> None:
        self.backend.close()
