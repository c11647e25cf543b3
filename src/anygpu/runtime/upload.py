"""Copies bytes to the device in chunks: threads fill one staging buffer while another is read."""

import collections
import contextlib
from collections.abc import Callable

from anygpu.backends.base import Backend, Buffer, Command, Copy, Memory, Span
from anygpu.copying import copy_all
from anygpu.errors import OutOfMemoryError
from anygpu.ir.dtypes import Array

_LARGEST_CHUNK, _USUAL_CHUNK, _SMALLEST_CHUNK = 64 << 20, 8 << 20, 64 << 10
_FEWEST_CHUNKS = 16  # of a large upload, since pinning memory takes as long as filling it often


def staging_buffer(backend: Backend, size: int, memory: Memory) -> Buffer:
    """As much of `size` as there is room for."""
    while size > _SMALLEST_CHUNK:
        with contextlib.suppress(OutOfMemoryError):
            return backend.allocate(size, memory)
        size //= 4
    return backend.allocate(size, memory)


class Upload:
    """Of about `total` bytes. `after_chunk` is called once all that was added is submitted."""

    def __init__(
        self, backend: Backend, total: int, after_chunk: Callable[[], None] | None = None
    ) -> None:
        self._backend, self._after_chunk = backend, after_chunk
        self._size = min(max(total // _FEWEST_CHUNKS, _USUAL_CHUNK), _LARGEST_CHUNK, total)
        self._in_flight: collections.deque[tuple[Buffer, int]] = collections.deque()
        self._staging: Buffer | None = None
        self._used = 0
        self._pairs: list[tuple[Array, Array]] = []
        self._copies: list[Command] = []
        self._is_idle = False

    def _next_staging(self) -> Buffer:
        if len(self._in_flight) < 2:
            try:
                return staging_buffer(self._backend, self._size, Memory.UPLOAD)
            except OutOfMemoryError:
                if not self._in_flight:
                    raise
        buffer, ticket = self._in_flight.popleft()
        self._backend.wait(ticket)
        return buffer

    def add(self, data: Array, target: Span) -> None:
        """The bytes must stay as they are until `finish`."""
        buffer, offset, _ = target
        if self._backend.is_unified and buffer.mapped is not None:
            if not self._is_idle:  # earlier work may still use the memory
                self._wait_for_all()
            self._pairs.append((buffer.mapped[offset : offset + data.size], data))
            return
        while data.size:
            if self._staging is not None and self._used == self._staging.size:
                self._submit()
            staging = self._staging = self._staging or self._next_staging()
            used, count = self._used, min(data.size, staging.size - self._used)
            assert staging.mapped is not None
            self._pairs.append((staging.mapped[used : used + count], data[:count]))
            self._copies.append(Copy(Span(staging, used, count), Span(buffer, offset, count)))
            data, offset, self._used = data[count:], offset + count, used + count

    def _wait_for_all(self) -> None:
        self._backend.wait(self._backend.submit(self._backend.record([])))
        self._is_idle = True

    def _submit(self) -> None:
        copy_all(self._pairs)
        if self._staging is not None:
            ticket = self._backend.submit(self._backend.record(self._copies))
            self._in_flight.append((self._staging, ticket))
        self._staging, self._used, self._pairs, self._copies = None, 0, [], []
        if self._after_chunk is not None:
            self._after_chunk()

    def finish(self) -> None:
        self._submit()
        if self._after_chunk is not None:
            self._wait_for_all()
        elif self._in_flight:
            self._backend.wait(self._in_flight[-1][1])
