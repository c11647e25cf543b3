"""Buffers that are cut from SlangPy's, and host arrays that stand in for mapped memory."""

import collections
import contextlib
import weakref
from collections.abc import Callable
from typing import Any, NamedTuple, Protocol

import numpy as np
import slangpy as spy
from numpy.typing import NDArray

from anygpu.backends import gaps
from anygpu.backends.limit import MemoryLimit
from anygpu.backends.slangpy.device import Access, reason
from anygpu.errors import DeviceLostError, OutOfMemoryError, TooLarge


class Binder(Protocol):
    def unbind(self) -> None:
        """Drop every reference to SlangPy's objects."""


class Block(gaps.Gaps):
    """One of SlangPy's buffers. It has no views, so a kernel is always bound to all of one."""

    def __init__(self, native: spy.Buffer) -> None:
        super().__init__(native.size)
        self.native = native
        self.binders: weakref.WeakSet[Binder] = weakref.WeakSet()

    def release(self) -> None:
        """Cached recordings outlive their buffers, and must not keep the memory."""
        for binder in list(self.binders):
            binder.unbind()
        vars(self).pop("native", None)


class DeviceBuffer:
    mapped: NDArray[np.uint8] | None = None

    def __init__(self, block: Block, offset: int, size: int) -> None:
        self.block, self.offset, self.size = block, offset, size


class HostBuffer:
    """SlangPy maps nothing. Kernels work on a twin, which a submission brings up to date."""

    def __init__(self, size: int) -> None:
        self.size = size
        try:
            self.array = np.zeros(size, np.uint8)
        except (MemoryError, ValueError):
            raise OutOfMemoryError(f"out of memory: the host cannot give {size:,} bytes") from None
        self.mapped: NDArray[np.uint8] | None = self.array
        self.twin: DeviceBuffer | None = None


class Mirror(NamedTuple):
    """The binding of a range of a host buffer."""

    block: Block
    host: weakref.ref[HostBuffer]
    start: int
    end: int


class Allocator:
    """Only the queue touches a block, in order, so a range can be handed out again at once."""

    def __init__(
        self, access: Access, largest: int, limit: MemoryLimit, make_room: Callable[[], None]
    ) -> None:
        self._access, self._largest, self._limit = access, largest, limit
        self._make_room = make_room
        # Twins lie apart, since a copy within one block takes a detour.
        self._buffers: list[Block] = []
        self._twins: list[Block] = []
        self._watched: dict[int, tuple[weakref.ref[Any], list[Block], Block, int, int]] = {}
        # The collector appends from anywhere. A callback in Python would swallow a Ctrl-C.
        self._dead: collections.deque[weakref.ref[Any]] = collections.deque()
        self._live: weakref.WeakSet[Block] = weakref.WeakSet()
        self._wrapped: weakref.WeakValueDictionary[int, Block] = weakref.WeakValueDictionary()
        access.on_close(self._release)

    def _held(self) -> int:
        return sum(block.size for block in (*self._buffers, *self._twins))

    def allocated(self) -> int:
        with contextlib.suppress(DeviceLostError), self._access():
            self.collect()
        return self._held()

    def trim(self) -> None:
        """Free the spare blocks too."""
        with self._access():
            self.collect()
            for blocks in (self._buffers, self._twins):
                for block in [block for block in blocks if block.is_unused()]:
                    blocks.remove(block)
                    block.release()

    def allocate(self, size: int) -> DeviceBuffer:
        return self._cut(self._buffers, size)

    def twin(self, host: HostBuffer) -> DeviceBuffer:
        if host.twin is None:
            with self._access():
                host.twin = host.twin or self._cut(self._twins, host.size)
        return host.twin

    def wrap(self, native: spy.Buffer) -> DeviceBuffer:
        if native.size > self._largest:
            raise TooLarge(self._too_large(native.size))
        with self._access():
            block = self._wrapped.setdefault(id(native), Block(native))
            self._live.add(block)
        return DeviceBuffer(block, 0, native.size)

    def apart(self, size: int) -> DeviceBuffer:
        """A buffer that shares its block with no other."""
        return DeviceBuffer(self._block(gaps.aligned(size)), 0, size)

    def _too_large(self, size: int) -> str:
        return f"a buffer of {size:,} bytes is too large: this device binds {self._largest:,}"

    def _block(self, size: int) -> Block:
        with self._access() as device:
            try:
                # D3D12 gives a buffer one state, so even what is only read is bound as writable.
                native = device.create_buffer(size=size, usage=spy.BufferUsage.unordered_access)
            except RuntimeError as error:
                if isinstance(self._access.error_of(error), DeviceLostError):
                    raise
                raise OutOfMemoryError(
                    f"out of memory: the device cannot give {size:,} bytes ({reason(error)})"
                ) from None
            self._live.add(block := Block(native))
            return block

    def _cut(self, blocks: list[Block], size: int) -> DeviceBuffer:
        size = gaps.aligned(size)
        if size > self._largest:
            raise TooLarge(self._too_large(size))
        with contextlib.suppress(OutOfMemoryError):
            return self._try_cut(blocks, size, exact=False)
        self._make_room()
        self.trim()
        return self._try_cut(blocks, size, exact=True)

    def _try_cut(self, blocks: list[Block], size: int, exact: bool) -> DeviceBuffer:
        with self._access():
            self.collect()
            for block in blocks:
                if (offset := block.take(size)) is not None:
                    break
            else:
                alike = sum(each.size for each in blocks)
                block = self._block(self._limit.block_size(size, alike, self._held(), exact=exact))
                blocks.append(block)
                offset = block.take(size) or 0
            buffer = DeviceBuffer(block, offset, size)
            watch = weakref.ref(buffer, self._dead.append)
            self._watched[id(watch)] = watch, blocks, block, offset, size
            return buffer

    def collect(self) -> None:
        """The caller has access."""
        while self._dead:
            if (watched := self._watched.pop(id(self._dead.popleft()), None)) is None:
                continue  # Ctrl-C came before it was noted
            _, blocks, block, offset, size = watched
            block.give_back(offset, offset + size)
            spare = len(blocks) == 1 and block.size <= gaps.SMALLEST_BLOCK
            if block.is_unused() and not spare:
                blocks.remove(block)
                block.release()

    def _release(self) -> None:
        for block in list(self._live):
            block.release()
