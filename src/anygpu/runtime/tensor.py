"""Tensors in a device's memory."""

import math
from collections.abc import Sequence

import numpy as np

from anygpu.backends.base import Buffer, Memory, Span
from anygpu.errors import InputError
from anygpu.ir.dtypes import Array, DType
from anygpu.runtime.queue import Queue, as_bytes, mapped


class HostBuffer:
    """The memory of a tensor on the CPU device."""

    def __init__(self, size: int) -> None:
        self.size = size
        self.mapped: Array | None = np.empty(size, np.uint8)


def _dense_strides(shape: Sequence[int]) -> tuple[int, ...]:
    return tuple(math.prod(shape[axis + 1 :]) for axis in range(len(shape)))


class Tensor:
    """Elements in a buffer. `Device.tensor` and `Device.empty` make one; strides count elements."""

    def __init__(
        self,
        queue: Queue | None,
        buffer: Buffer,
        dtype: DType,
        shape: tuple[int, ...],
        strides: tuple[int, ...] | None = None,
        offset: int = 0,
    ) -> None:
        self._queue, self._buffer = queue, buffer
        self.dtype, self.shape, self.offset = dtype, shape, offset
        self.strides = _dense_strides(shape) if strides is None else strides
        self._dense = offset == 0 and self.strides == _dense_strides(shape)

    def __repr__(self) -> str:
        return f"<Tensor {self.dtype}{list(self.shape)}>"

    def _span(self) -> Span:
        """From the buffer's start to the end of the last element."""
        last = sum(
            (size - 1) * stride for size, stride in zip(self.shape, self.strides, strict=True)
        )
        end = 0 if 0 in self.shape else self.offset + last + 1
        return Span(self._buffer, 0, end * self.dtype.itemsize)

    def view(
        self, shape: Sequence[int], strides: Sequence[int] | None = None, offset: int = 0
    ) -> "Tensor":
        """Another tensor on the same memory, from `offset` elements after this one's start."""
        shape = tuple(map(int, shape))
        steps = _dense_strides(shape) if strides is None else tuple(map(int, strides))
        if len(steps) != len(shape) or min(offset, 0, *shape, *steps) < 0:
            raise InputError(f"shape {shape}, strides {steps} and offset {offset} make no view")
        view = Tensor(self._queue, self._buffer, self.dtype, shape, steps, self.offset + offset)
        if view._span().size > self._span().size:
            raise InputError(f"the view of shape {shape} reaches beyond the end of {self}")
        return view

    def overlaps(self, other: "Tensor") -> bool:
        """Whether the ranges of memory that the two lie in meet."""
        starts = (x.offset * x.dtype.itemsize for x in (self, other))
        return self._buffer is other._buffer and max(starts) < min(
            self._span().size, other._span().size
        )

    def _over(self, data: Array) -> Array:
        """The elements, given the bytes of the span."""
        strides = [stride * self.dtype.itemsize for stride in self.strides]
        if 0 in self.shape:
            return np.empty(self.shape, self.dtype)
        return np.ndarray(self.shape, self.dtype, data, self.offset * self.dtype.itemsize, strides)

    def numpy(self) -> Array:
        """A copy of the elements, after all submitted work has ended."""
        if self._queue is None:
            return self._over(mapped(self._buffer)).copy()
        return np.asarray(self._over(self._queue.download(self._span())), order="C")


def empty(queue: Queue | None, shape: tuple[int, ...], dtype: DType) -> Tensor:
    size = math.prod(shape) * dtype.itemsize
    buffer = HostBuffer(size) if queue is None else queue.backend.allocate(size, Memory.DEVICE)
    return Tensor(queue, buffer, dtype, shape)


def from_array(queue: Queue | None, array: Array) -> Tensor:
    tensor = empty(queue, array.shape, array.dtype)
    if queue is None:
        mapped(tensor._buffer)[:] = as_bytes(array)
    else:
        queue.upload([(as_bytes(array), tensor._span())])
    return tensor
