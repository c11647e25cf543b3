"""Lends callers the memory that large outputs are downloaded to, so that they need no copy."""

import ctypes
import weakref
from typing import Any

from anygpu.backends import forks
from anygpu.backends.base import Backend, Buffer, Recording
from anygpu.lru import LruCache
from anygpu.runtime.queue import mapped

# A loop holds one result while it asks for the next. Whoever keeps more gets copies.
_MOST_BUFFERS = 2
_MOST_DOWNLOADS = 16


class Loan:
    def __init__(self, buffer: Buffer) -> None:
        self.buffer = buffer
        self.downloads: LruCache[Recording] = LruCache(_MOST_DOWNLOADS)
        self._borrower: weakref.ref[Any] | None = None

    @property
    def is_out(self) -> bool:
        return self._borrower is not None and self._borrower() is not None

    def lend(self) -> Any:
        """The buffer's bytes. They are out while this object or any array over it lives."""
        memory = (ctypes.c_uint8 * self.buffer.size).from_buffer(mapped(self.buffer).data)
        self._borrower = weakref.ref(memory)
        return memory


class Loans:
    """For one thread at a time."""

    def __init__(self, backend: Backend, size: int) -> None:
        self._backend, self._size = backend, size
        self._loans: list[Loan] = []
        self._forks = forks.count
        self._was_asked = self._is_refused = False

    def available(self) -> Loan | None:
        """None the first time, since pinning costs more than one copy does."""
        if self._forks != forks.count:  # a write may since have moved a page from under the device
            self._loans, self._forks = [], forks.count
        if free := next((loan for loan in self._loans if not loan.is_out), None):
            return free
        was_asked, self._was_asked = self._was_asked, True
        if not was_asked or self._is_refused or len(self._loans) == _MOST_BUFFERS:
            return None
        if (buffer := self._backend.pin(self._size)) is None:
            self._is_refused = True
            return None
        self._loans.append(Loan(buffer))
        return self._loans[-1]
