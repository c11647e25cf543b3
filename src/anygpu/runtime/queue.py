"""What all programs on a device share: its scratch memory, its weights, and transfers."""

import contextlib
import gc
import threading
import weakref
from typing import Protocol

import numpy as np

from anygpu.backends.base import ALIGNMENT, Backend, Buffer, Command, Copy, Feature, Memory, Span
from anygpu.compiler.tuned import Tuned, kernels_version
from anygpu.compiler.vetting import Vetting
from anygpu.errors import DeviceError, OutOfMemoryError, TooLarge
from anygpu.ir.dtypes import Array
from anygpu.runtime.fence import Timeline
from anygpu.runtime.upload import Upload, staging_buffer

_STAGING_BYTES = 16 << 20


def as_bytes(array: Array) -> Array:
    return np.ascontiguousarray(array).reshape(-1).view(np.uint8)


def mapped(buffer: Buffer) -> Array:
    if buffer.mapped is None:
        raise DeviceError("the device has been closed, and its memory freed")
    return buffer.mapped


def with_headroom(size: int) -> int:
    """`size`, rounded up to three significant bits, so that similar sizes become equal."""
    step = 1 << max(size.bit_length() - 3, 0)
    return -(-size // step) * step


def for_upload(backend: Backend, size: int) -> tuple[Buffer, Buffer]:
    """Memory for the host to write, and for kernels to read: the same, or else a copy's target."""
    if Feature.MAPPED_DEVICE_MEMORY in backend.capabilities.features:
        with contextlib.suppress(OutOfMemoryError):  # other programs may have filled its heap
            return (buffer := backend.allocate(size, Memory.MAPPED_DEVICE)), buffer
    return backend.allocate(size, Memory.UPLOAD), backend.allocate(size, Memory.DEVICE)


class Scratch:
    """Work on one queue runs in order, so one buffer serves all programs that hold this."""

    def __init__(self, backend: Backend) -> None:
        self._backend = backend
        self.buffer: Buffer | None = None
        self._lock = threading.Lock()

    def at_least(self, size: int) -> Buffer:
        if (buffer := self.buffer) is not None and size <= buffer.size:
            return buffer
        self._backend.check()
        with self._lock:
            if (buffer := self.buffer) is not None and size <= buffer.size:
                return buffer
            # Only sizes that have changed once are likely to change again.
            grows = buffer is not None and buffer.size > ALIGNMENT
            self.buffer = buffer = None
            if grows:
                with contextlib.suppress(OutOfMemoryError, TooLarge):
                    buffer = self._backend.allocate(with_headroom(size), Memory.DEVICE)
            self.buffer = buffer = buffer or self._backend.allocate(size, Memory.DEVICE)
            return buffer

    def release(self) -> None:
        """The next run takes only what it needs. Work under way keeps the old buffer."""
        self.buffer = None


class Keeper(Protocol):
    def release(self) -> None:
        """Drop the memory that is kept only to make the next run quicker."""


class Queue:
    def __init__(self, backend: Backend) -> None:
        self.backend = backend
        self.timeline = Timeline(backend)
        self.tuned = Tuned(backend.info)
        self.vetting = Vetting(backend, kernels_version())
        self._scratch: weakref.ref[Scratch] | None = None
        self._keepers: weakref.WeakSet[Keeper] = weakref.WeakSet()
        self.weights: weakref.WeakValueDictionary[str, Buffer] = weakref.WeakValueDictionary()
        self._lock = threading.Lock()
        backend.on_shortage = self._make_room

    def scratch(self) -> Scratch:
        """It is freed with the last program that holds it."""
        with self._lock:
            scratch = (self._scratch and self._scratch()) or Scratch(self.backend)
            self._scratch = weakref.ref(scratch)
            self._keepers.add(scratch)
            return scratch

    def add_keeper(self, keeper: Keeper) -> None:
        with self._lock:
            self._keepers.add(keeper)

    def _make_room(self) -> None:
        with self._lock:
            keepers = list(self._keepers)
        for keeper in keepers:
            keeper.release()
        gc.collect()

    def trim(self) -> None:
        """Give back what programs that have gone have left. Finalisers may call this."""
        if scratch := self._scratch and self._scratch():
            scratch.release()
        self.backend.trim()

    def filled_by_host(self, size: int) -> Buffer:
        """Device memory, which `upload` can write without staging if the host shares it."""
        memory = Memory.MAPPED_DEVICE if self.backend.is_unified else Memory.DEVICE
        return self.backend.allocate(size, memory)

    def run(self, commands: list[Command]) -> None:
        recording = self.backend.record(commands)
        self.backend.wait(self.backend.submit(recording))

    def upload(self, data: Array, target: Span) -> None:
        upload = Upload(self.backend, data.size)
        upload.add(data, target)
        upload.finish()

    def download(self, span: Span) -> Array:
        data = np.empty(span.size, np.uint8)
        staging = staging_buffer(self.backend, min(span.size, _STAGING_BYTES), Memory.READBACK)
        for start in range(0, span.size, staging.size):
            count = min(span.size - start, staging.size)
            self.run([Copy(Span(span.buffer, span.offset + start, count), Span(staging, 0, count))])
            data[start : start + count] = mapped(staging)[:count]
        return data


_HOST_TIMELINE = Timeline(None)


def timeline_of(queue: Queue | None) -> Timeline:
    return _HOST_TIMELINE if queue is None else queue.timeline
