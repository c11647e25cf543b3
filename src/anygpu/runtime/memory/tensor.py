"""Tensors in a device's memory."""

import math
import sys
from collections.abc import Sequence
from typing import Any, Literal, TypeAlias

import numpy as np
from numpy.typing import ArrayLike

from anygpu import limits
from anygpu.backends.base import Buffer, Memory, Span
from anygpu.errors import InputError, OutOfMemoryError, host_memory
from anygpu.ir.dtypes import Array, DType, native
from anygpu.runtime.queue import Queue, as_bytes, mapped, timeline_of

MemoryName: TypeAlias = Literal["device", "upload", "readback"]

_MEMORIES = {"device": Memory.DEVICE, "upload": Memory.UPLOAD, "readback": Memory.READBACK}

# Kernels move up to this many bytes at once, counted from a tensor's start.
TENSOR_ALIGNMENT = 16


class HostBuffer:
    """The memory of a tensor on the CPU device."""

    def __init__(self, size: int) -> None:
        if size > sys.maxsize:
            raise OutOfMemoryError(f"out of memory on the host: {size:,} bytes are needed at once")
        self.size = size
        with host_memory():
            self.mapped: Array | None = np.empty(size, np.uint8)


class _Mapping:
    """The base of an array over a buffer, which keeps the buffer from being freed."""

    def __init__(self, buffer: Buffer) -> None:
        self._buffer = buffer
        self.__array_interface__ = mapped(buffer).__array_interface__


def dense_strides(shape: Sequence[int]) -> tuple[int, ...]:
    return tuple([math.prod(shape[axis:]) for axis in range(1, len(shape) + 1)])


def layout(
    shape: Sequence[int], strides: Sequence[int] | None
) -> tuple[tuple[int, ...], tuple[int, ...]]:
    sizes = tuple(map(int, shape))
    if len(sizes) > limits.MOST_NUMPY_RANK:
        raise InputError(f"a tensor has at most {limits.MOST_NUMPY_RANK} axes, not {len(sizes)}")
    steps = dense_strides(sizes) if strides is None else tuple(map(int, strides))
    if min(sizes, default=0) < 0:
        raise InputError(f"{list(sizes)} is not a shape")
    if len(steps) != len(sizes) or min(steps, default=0) < 0:
        raise InputError(f"{list(steps)} are not strides for the shape {list(sizes)}")
    return sizes, steps


def meet(a: Span, b: Span) -> bool:
    end = min(a.offset + a.size, b.offset + b.size)
    return a.buffer is b.buffer and max(a.offset, b.offset) < end


class Tensor:
    """Elements in a buffer, with `dtype`, `shape`, `strides` (in elements) and `memory`.

    `Device.tensor`, `Device.empty` and `Buffer.tensor` make one.
    """

    def __init__(
        self,
        queue: Queue | None,
        buffer: Buffer,
        memory: MemoryName,
        dtype: DType,
        shape: tuple[int, ...],
        strides: tuple[int, ...] | None = None,
        first_byte: int = 0,
        stored: DType | None = None,
    ) -> None:
        # A state may hold float32 values in float16. Kernels convert as they load and store.
        self._stored = dtype if stored is None else stored
        self._queue, self._buffer, self._first_byte = queue, buffer, first_byte
        self.memory, self.dtype, self.shape = memory, dtype, shape
        dense = dense_strides(shape)
        self.strides = dense if strides is None else strides
        # A kernel is given the boundary before the first element, and the elements from there.
        self._offset = first_byte % TENSOR_ALIGNMENT // self._stored.itemsize
        self._contiguous = self.strides == dense
        self._dense = self._contiguous and self._offset == 0 and self._stored == dtype

    def __repr__(self) -> str:
        return f"<Tensor {self.dtype}{list(self.shape)}>"

    @property
    def _is_lost(self) -> bool:
        return self._queue is not None and self._queue.backend.is_lost

    def _range(self) -> Span:
        """From the first element to the end of the last."""
        last = sum(
            (size - 1) * stride for size, stride in zip(self.shape, self.strides, strict=True)
        )
        count = 0 if 0 in self.shape else last + 1
        return Span(self._buffer, self._first_byte, count * self._stored.itemsize)

    def _span(self) -> Span:
        """What a kernel is given."""
        before = self._offset * self._stored.itemsize
        return Span(self._buffer, self._first_byte - before, before + self._range().size)

    def _repeats_elements(self) -> bool:
        """Whether the axes fail to nest, so that two indices may mean one element."""
        if self._contiguous or 0 in self.shape:
            return False
        reach = 0
        for stride, size in sorted(zip(self.strides, self.shape, strict=True)):
            if size > 1 and stride <= reach:
                return True
            reach += (size - 1) * stride
        return False

    def view(
        self, shape: Sequence[int], strides: Sequence[int] | None = None, offset: int = 0
    ) -> "Tensor":
        """Another tensor on the same memory, from `offset` elements after this one's start."""
        skipped = int(offset) * self._stored.itemsize
        view = Tensor(
            self._queue,
            self._buffer,
            self.memory,
            self.dtype,
            *layout(shape, strides),
            self._first_byte + skipped,
            self._stored,
        )
        if not 0 <= skipped <= self._range().size - view._range().size:
            raise InputError(
                f"a view of shape {list(view.shape)} at offset {offset} does not lie within {self}"
            )
        return view

    def _over(self, data: Array, start: int = 0) -> Array:
        if 0 in self.shape:
            return np.empty(self.shape, self._stored)
        strides = [stride * self._stored.itemsize for stride in self.strides]
        return np.ndarray(self.shape, self._stored, data, start, strides)

    def _host(self) -> Array:
        if self._queue is not None:
            self._queue.backend.check()
        return self._over(np.asarray(_Mapping(self._buffer)), self._first_byte)

    def mapped(self) -> Array:
        """An array on the tensor's own upload or read-back memory. Using it waits for nothing."""
        if self.memory == "device":
            raise InputError(f"{self} is in device memory; only upload and readback are mapped")
        return self._host()

    def numpy(self) -> Array:
        """A copy of the elements, after all submitted work has ended."""
        timeline_of(self._queue).finish()
        if self._queue is None or self.memory != "device":
            return self._host().copy()
        return np.asarray(self._over(self._queue.download(self._range())), self.dtype, order="C")

    def write(self, array: ArrayLike) -> None:
        """Set the elements from an array of the same type and shape, after all submitted work."""
        data = native(array)
        if (data.dtype, data.shape) != (self.dtype, self.shape):
            raise InputError(f"cannot write {data.dtype}{list(data.shape)} to {self}")
        if self._repeats_elements():
            raise InputError(f"cannot write to {self}: with strides {self.strides}, elements meet")
        timeline_of(self._queue).finish()
        self._fill(data)

    def _fill(self, data: Array) -> None:
        if self._queue is None or self.memory != "device":
            self._host()[...] = data
        elif self._contiguous:
            self._queue.upload(as_bytes(data.astype(self._stored, copy=False)), self._range())
        else:
            whole = self._queue.download(self._range())
            self._over(whole)[...] = data
            self._queue.upload(whole, self._range())


def allocate(queue: Queue | None, size: int, memory: MemoryName) -> Buffer:
    if memory not in _MEMORIES:
        raise InputError(f"memory must be one of {list(_MEMORIES)}, but is {memory!r}")
    return HostBuffer(size) if queue is None else queue.backend.allocate(size, _MEMORIES[memory])


def empty(
    queue: Queue | None, shape: tuple[int, ...], dtype: DType, memory: MemoryName = "device"
) -> Tensor:
    buffer = allocate(queue, math.prod(shape) * dtype.itemsize, memory)
    return Tensor(queue, buffer, memory, dtype, shape)


def as_array(data: Any) -> Any:
    """A tensor's elements, or any other value as it is."""
    return data.numpy() if isinstance(data, Tensor) else data
