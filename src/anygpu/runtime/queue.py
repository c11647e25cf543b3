"""What all programs on a device share: its scratch memory, its weights, and transfers."""

import hashlib
import os
import threading
import weakref
from collections.abc import Collection
from concurrent.futures import ThreadPoolExecutor

import numpy as np

from anygpu.backends.base import ALIGNMENT, Backend, Buffer, Command, Copy, Memory, Span
from anygpu.compiler.plan import Weight
from anygpu.errors import DeviceError
from anygpu.ir.dtypes import Array
from anygpu.runtime.fence import Timeline
from anygpu.runtime.tuned import Tuned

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


class Scratch:
    """Work on one queue runs in order, so one buffer serves all programs that hold this."""

    def __init__(self, backend: Backend) -> None:
        self._backend = backend
        self._buffer = backend.allocate(0, Memory.DEVICE)
        self._lock = threading.Lock()

    def at_least(self, size: int) -> Buffer:
        buffer = self._buffer
        if buffer.size < size:
            with self._lock:
                if self._buffer.size < size:
                    # Only sizes that have changed once are likely to change again.
                    grows = self._buffer.size > ALIGNMENT
                    size = with_headroom(size) if grows else size
                    self._buffer = self._backend.allocate(size, Memory.DEVICE)
                buffer = self._buffer
        return buffer


class Queue:
    def __init__(self, backend: Backend) -> None:
        self.backend = backend
        self.timeline = Timeline(backend)
        self.tuned = Tuned(backend.info)
        self._scratch: weakref.ref[Scratch] | None = None
        self._weights: weakref.WeakValueDictionary[bytes, Buffer] = weakref.WeakValueDictionary()
        self._lock = threading.Lock()

    def scratch(self) -> Scratch:
        """It is freed with the last program that holds it."""
        with self._lock:
            scratch = (self._scratch and self._scratch()) or Scratch(self.backend)
            self._scratch = weakref.ref(scratch)
            return scratch

    def run(self, commands: list[Command]) -> None:
        recording = self.backend.record(commands)
        self.backend.wait(self.backend.submit(recording))

    def upload(self, transfers: Collection[tuple[Array, Span]]) -> None:
        """Copy bytes to the device, through staging memory of a bounded size."""
        total = sum(data.size for data, _ in transfers)
        staging = self.backend.allocate(min(total, _STAGING_BYTES), Memory.UPLOAD)
        copies: list[Command] = []
        used = 0
        for data, (buffer, offset, _) in transfers:
            while data.size:
                count = min(data.size, staging.size - used)
                mapped(staging)[used : used + count] = data[:count]
                copies.append(Copy(Span(staging, used, count), Span(buffer, offset, count)))
                data, offset, used = data[count:], offset + count, used + count
                if used == staging.size:
                    self.run(copies)
                    copies, used = [], 0
        if copies:
            self.run(copies)

    def download(self, span: Span) -> Array:
        data = np.empty(span.size, np.uint8)
        staging = self.backend.allocate(min(span.size, _STAGING_BYTES), Memory.READBACK)
        for start in range(0, span.size, staging.size):
            count = min(span.size - start, staging.size)
            self.run([Copy(Span(span.buffer, span.offset + start, count), Span(staging, 0, count))])
            data[start : start + count] = mapped(staging)[:count]
        return data

    def resident(self, weights: Collection[Weight]) -> dict[Weight, Buffer]:
        """Upload weights. Equal ones share memory, also between programs."""

        def packed(weight: Weight) -> tuple[Array, bytes]:
            ordered = weight.array.transpose(weight.order)
            data = as_bytes(ordered.astype(weight.dtype, order="C", copy=False))
            return data, hashlib.sha256(data.data).digest()

        buffers: dict[Weight, Buffer] = {}
        fresh: dict[bytes, Buffer] = {}
        pending: list[tuple[Array, Span]] = []
        with ThreadPoolExecutor(min(os.cpu_count() or 1, 8)) as pool:
            for weight, (data, digest) in zip(weights, pool.map(packed, weights), strict=True):
                buffer = fresh.get(digest) or self._weights.get(digest)
                if buffer is None:
                    buffer = fresh[digest] = self.backend.allocate(data.size, Memory.DEVICE)
                    pending.append((data, Span(buffer, 0, data.size)))
                buffers[weight] = buffer
                if sum(span.size for _, span in pending) >= _STAGING_BYTES:
                    self.upload(pending)
                    pending = []
        self.upload(pending)
        self._weights.update(fresh)  # only now may another thread rely on them
        return buffers


_HOST_TIMELINE = Timeline(None)


def timeline_of(queue: Queue | None) -> Timeline:
    return _HOST_TIMELINE if queue is None else queue.timeline
