"""A SlangPy device behind the backend interface."""

import contextlib
import dataclasses
import math
import weakref
from collections.abc import Callable, Collection, Sequence
from typing import cast

import slangpy as spy

from anygpu.backends import gaps
from anygpu.backends.base import (
    Buffer,
    Command,
    Feature,
    Memory,
    Pipeline,
    Precompiled,
    Recording,
    Refusal,
    Shader,
    Span,
    Usage,
)
from anygpu.backends.limit import MemoryLimit
from anygpu.backends.slangpy import adapter as adapters
from anygpu.backends.slangpy.device import Access
from anygpu.backends.slangpy.memory import Allocator, DeviceBuffer, HostBuffer, Mirror
from anygpu.backends.slangpy.pipelines import Pipelines
from anygpu.backends.slangpy.queue import Queue
from anygpu.backends.slangpy.recording import SlangPyRecording, place
from anygpu.errors import DeviceError, InputError, OutOfMemoryError


class SlangPyBackend:
    """`device` may be an application's, which it goes on using beside us."""

    emulates_mapping, is_unified = True, False
    precompiled: Precompiled | None = None

    def __init__(
        self,
        device: spy.Device,
        without: Collection[Feature] = (),
        adapter: adapters.Adapter | None = None,
        is_low: bool = False,
        memory_limit: int | None = None,
    ) -> None:
        adapter = adapter or adapters.of_device(device)
        self.capabilities = adapter.capabilities(device, without)
        features = tuple(sorted(map(str, self.capabilities.features)))
        self.info = dataclasses.replace(adapter.info, features=features)
        self._access = Access(device)
        self.on_shortage: Callable[[], None] = lambda: None
        if adapter.target == "metal" and memory_limit is None:
            memory_limit = adapter.info.memory  # since running out would abort the process
        largest, limit = self.capabilities.binding_range, MemoryLimit(memory_limit)
        self._allocator = Allocator(self._access, largest, limit, self._make_room)
        self._pipelines = Pipelines(self._access, self.capabilities, adapter.float_modes)
        polls = not is_low and self.info.kind != "software"
        self._queue = Queue(self._access, self._allocator, polls)

    @property
    def device(self) -> spy.Device:
        with self._access() as device:
            return device

    @property
    def is_lost(self) -> bool:
        return self._access.loss is not None

    def check(self) -> None:
        self._access.check()

    def _make_room(self) -> None:
        self.on_shortage()
        self.wait(self._queue.newest)

    def trim(self) -> None:
        """A finaliser may call it, in the middle of the allocator or after the device's end."""
        if not self._access.depth and self._access.device is not None:
            with contextlib.suppress(DeviceError):
                self._allocator.trim()

    def allocate(self, size: int, memory: Memory) -> Buffer:
        self._access.check()
        if 0 < self.info.memory < size:
            raise OutOfMemoryError(
                f"out of memory: {size:,} bytes are needed at once, and the device has "
                f"{self.info.memory:,}"
            )
        if memory is Memory.DEVICE:
            return self._allocator.allocate(size)
        host = HostBuffer(gaps.aligned(size))
        if memory is Memory.READBACK:  # so that a caller that can do with less hears of a shortage
            self._allocator.twin(host)
        return host

    def pin(self, size: int) -> Buffer | None:
        return None

    def allocated(self) -> int:
        return self._allocator.allocated()

    def wrap(self, buffer: spy.Buffer) -> Buffer:
        """An application's buffer, as device memory."""
        if buffer.device is not self.device:
            raise InputError("the buffer belongs to another SlangPy device")
        if buffer.desc.memory_type != spy.MemoryType.device_local:
            raise InputError(f"the buffer must be device_local, but is {buffer.desc.memory_type}")
        if not buffer.desc.usage & spy.BufferUsage.unordered_access:
            raise InputError("the buffer needs the usage unordered_access, even to be read")
        return self._allocator.wrap(buffer)

    def native(self, span: Span) -> tuple[spy.Buffer, int]:
        """SlangPy's buffer behind a span of device memory, and the span's offset in that."""
        with self._access():
            return place(self._allocator, span)

    def locate(self, span: Span) -> tuple[object, int]:
        self._access.check()
        buffer, offset, size = span
        if isinstance(buffer, DeviceBuffer):
            return buffer.block, buffer.offset + offset
        host = cast(HostBuffer, buffer)
        twin = self._allocator.twin(host)
        return Mirror(twin.block, weakref.ref(host), offset, offset + size), twin.offset + offset

    def pipelines(self, shaders: Sequence[Shader]) -> list[Pipeline | Refusal]:
        return list(self._pipelines.get(shaders))

    def statistics(self, shader: Shader) -> dict[str, float]:
        return {}

    def usage(self, pipeline: Pipeline) -> Usage:
        return Usage()

    def record(self, commands: Sequence[Command]) -> SlangPyRecording:
        return SlangPyRecording(self._access, self._allocator, commands, self.capabilities)

    def encode(
        self, commands: Sequence[Command] | SlangPyRecording, encoder: spy.CommandEncoder
    ) -> None:
        """Add commands to the caller's encoder, outside any pass. Nothing is submitted.

        Only their parameters may lie in mapped memory, and those are read now. What `record` has
        made of them is quicker to encode again.
        """
        recording = commands if isinstance(commands, SlangPyRecording) else self.record(commands)
        if recording.mirrors or recording.copied or recording.filled:
            raise InputError("commands in a SlangPy encoder cannot use upload or readback memory")
        recording.encode(encoder)

    def submit(self, recording: Recording) -> int:
        return self._queue.submit(cast(SlangPyRecording, recording))

    def completed(self) -> int:
        return self._queue.completed()

    def wait(self, ticket: int, timeout: float = math.inf) -> None:
        self._queue.waiter.wait(ticket, timeout)

    def close(self) -> None:
        """SlangPy frees its objects once nothing refers to them."""
