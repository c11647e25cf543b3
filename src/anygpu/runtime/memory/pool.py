"""Memory for short-lived tensors, which is reused without waiting for the device."""

import bisect
import collections
import contextlib
import threading
import weakref
from collections.abc import Callable

from anygpu.backends.base import ALIGNMENT, Buffer
from anygpu.errors import OutOfMemoryError

# Sizes that never return would pile up, so the pool keeps at most twice its peak, and this.
_SLACK_BYTES = 64 << 20
_SMALLEST_SHARED = 1 << 20
_COARSEST_STEP = 2 << 20
_NEAR = 1.75  # below 2, or 16-bit tensors would take the buffers of their float32 twins


class Lease:
    """The bytes of `buffer` from `start`. They return to their pool, if any, once this is gone."""

    __slots__ = ("__weakref__", "buffer", "start", "watch")

    def __init__(self, buffer: Buffer, start: int = 0) -> None:
        self.buffer, self.start = buffer, start
        self.watch: int | None = None  # set while it belongs to a pool


class _Watch(weakref.ref[Lease]):
    """One object in place of a pair, since their number sets the garbage collector's pace."""

    __slots__ = ("buffer",)
    buffer: Buffer


def size_class(size: int) -> int:
    """At least four significant bits, which wastes an eighth at most."""
    step = min(max(1 << max(size.bit_length() - 4, 0), ALIGNMENT), _COARSEST_STEP)
    return max(-(-size // step), 1) * step


class Pool:
    """A buffer is handed out again at once, so all work on its buffers must run in order."""

    def __init__(self, allocate: Callable[[int], Buffer], wait: Callable[[], None]) -> None:
        self._allocate, self._wait = allocate, wait
        self._lock = threading.RLock()
        self._idle: dict[int, list[Buffer]] = collections.defaultdict(list)
        self._sizes: list[int] = []  # of all the buffers that there have been, in order
        self._leased: dict[int, _Watch] = {}
        # The collector appends from anywhere. A callback in Python would swallow a Ctrl-C.
        self._returned: collections.deque[object] = collections.deque()
        self._give_back = self._returned.append
        self._used = self._held = self._most_ever_used = 0
        self.most_used = self.most_held = 0

    @property
    def used(self) -> int:
        """The bytes that are leased."""
        with self._lock:
            self._collect()
            return self._used

    @property
    def held(self) -> int:
        """The bytes that are leased or idle."""
        return self._held

    def reset_peaks(self) -> None:
        self.most_used, self.most_held = self.used, self.held

    def lease(self, size: int) -> Lease:
        return self.of_class(size_class(size))

    def of_class(self, size: int) -> Lease:
        """For a result of `size_class`."""
        with self._lock:
            return self._watched(Lease(self._take(size)))

    def replace(self, lease: Lease, size: int) -> None:
        """Give `lease` another buffer. Its old one leaves the pool."""
        with self._lock:
            buffer = self._take(size_class(size))
            self.disown(lease)
            lease.buffer, lease.start = buffer, 0
            self._watched(lease)

    def disown(self, lease: Lease) -> None:
        """Let the buffer live as long as anyone refers to it, and never hand it out again."""
        with self._lock:
            if lease.watch is not None:
                buffer = self._leased.pop(lease.watch).buffer
                lease.watch = None
                self._used -= buffer.size
                self._held -= buffer.size

    def trim(self) -> None:
        """Release the idle buffers."""
        with self._lock:
            self._collect()
            self._idle.clear()
            self._held = self._used

    def _watched(self, lease: Lease) -> Lease:
        watch = _Watch(lease, self._give_back)
        watch.buffer, lease.watch = lease.buffer, id(watch)
        self._leased[lease.watch] = watch
        return lease

    def _collect(self) -> None:
        while self._returned:
            if (watch := self._leased.pop(id(self._returned.popleft()), None)) is None:
                continue  # Ctrl-C came before it was noted
            buffer = watch.buffer
            self._idle[buffer.size].append(buffer)
            self._used -= buffer.size

    def _take(self, size: int) -> Buffer:
        if self._returned:
            self._collect()
        idle = self._idle[size]
        buffer = idle.pop() if idle else self._similar(size) or self._grow(size)
        self._used += buffer.size
        if self._used > self.most_used:
            self.most_used = self._used
            self._most_ever_used = max(self._most_ever_used, self._used)
        return buffer

    def _similar(self, size: int) -> Buffer | None:
        """A slightly larger buffer. Without one, a slightly smaller one makes way for the new.

        So tensors whose lengths keep changing end up sharing the buffers of the longest.
        """
        if size < _SMALLEST_SHARED:
            return None
        sizes, idle = self._sizes, self._idle
        place = bisect.bisect(sizes, size)
        for larger in sizes[place : bisect.bisect_left(sizes, size * _NEAR)]:
            if idle[larger]:
                return idle[larger].pop()
        for smaller in sizes[bisect.bisect(sizes, size / _NEAR) : place]:
            if idle[smaller]:
                self._held -= idle[smaller].pop().size
                break
        return None

    def _grow(self, size: int) -> Buffer:
        if self._held > 2 * self._most_ever_used + _SLACK_BYTES:
            self.trim()
        buffer = None
        with contextlib.suppress(OutOfMemoryError):
            buffer = self._allocate(size)
        if buffer is None:
            self.trim()
            self._wait()
            buffer = self._allocate(size)
        if size not in self._sizes:
            bisect.insort(self._sizes, size)
        self._held += size
        self.most_held = max(self.most_held, self._held)
        return buffer
