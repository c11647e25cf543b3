"""Memory that the caller lays out."""

import operator
from collections.abc import Sequence

from numpy.typing import DTypeLike

from anygpu.backends.base import Span
from anygpu.errors import InputError
from anygpu.ir.dtypes import as_dtype
from anygpu.runtime.memory.tensor import TENSOR_ALIGNMENT, MemoryName, Tensor, layout
from anygpu.runtime.queue import Queue


class Buffer:
    """`size` bytes of one kind of `memory`, freed once no tensor, list or submission uses them.

    `Device.buffer` makes one. An offset into it counts bytes, and is a multiple of 16.
    """

    def __init__(self, queue: Queue | None, span: Span, memory: MemoryName) -> None:
        self._queue, self._span = queue, span
        self.size, self.memory = span.size, memory

    def __repr__(self) -> str:
        return f"<Buffer of {self.size:,} bytes in {self.memory} memory>"

    def view(self, offset: int, size: int) -> "Buffer":
        """A range of this buffer."""
        offset, size = operator.index(offset), operator.index(size)
        if offset % TENSOR_ALIGNMENT:
            raise InputError(f"the offset {offset} is not a multiple of {TENSOR_ALIGNMENT} bytes")
        if not 0 <= offset <= offset + size <= self.size:
            raise InputError(f"{size:,} bytes at offset {offset:,} do not lie within {self}")
        span = Span(self._span.buffer, self._span.offset + offset, size)
        return Buffer(self._queue, span, self.memory)

    def tensor(
        self,
        shape: Sequence[int],
        dtype: DTypeLike = "float32",
        *,
        offset: int = 0,
        strides: Sequence[int] | None = None,
    ) -> Tensor:
        """A tensor that starts at `offset`. `strides` count elements, and default to row-major."""
        memory, start, _ = self.view(offset, 0)._span
        tensor = Tensor(
            self._queue, memory, self.memory, as_dtype(dtype), *layout(shape, strides), start
        )
        self.view(offset, tensor._range().size)
        return tensor
