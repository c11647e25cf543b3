"""Sub-allocates buffers from blocks, since drivers allow few allocations and make them slowly."""

import collections
import contextlib
import ctypes
import itertools
import threading
import weakref
from collections.abc import Mapping

import numpy as np
from numpy.typing import NDArray

from anygpu.backends import gaps
from anygpu.backends.base import ALIGNMENT, PARAMETER_BYTES, Feature, Memory
from anygpu.backends.limit import MemoryLimit
from anygpu.backends.vulkan import constants as c
from anygpu.backends.vulkan import heaps
from anygpu.backends.vulkan import structures as s
from anygpu.backends.vulkan.device import LogicalDevice
from anygpu.backends.vulkan.functions import create
from anygpu.backends.vulkan.pinned import PinnedBlock
from anygpu.errors import OutOfMemoryError


def tensor_usage(device: LogicalDevice) -> dict[str, int]:
    """What a buffer must have been created for, to hold tensors."""
    usage = {
        "STORAGE_BUFFER": c.BUFFER_USAGE_STORAGE_BUFFER_BIT,
        "TRANSFER_SRC": c.BUFFER_USAGE_TRANSFER_SRC_BIT,
        "TRANSFER_DST": c.BUFFER_USAGE_TRANSFER_DST_BIT,
    }
    if Feature.DEVICE_ADDRESSES in device.features:
        usage["SHADER_DEVICE_ADDRESS"] = c.BUFFER_USAGE_SHADER_DEVICE_ADDRESS_BIT
    return usage


def _address_of(device: LogicalDevice, buffer: int) -> int:
    query = s.BufferDeviceAddressInfo(buffer=buffer)
    address = device.vk.GetBufferDeviceAddress(device.handle, ctypes.byref(query))
    return ctypes.c_int64(address).value  # RADV's have the top bit set


class ForeignBlock:
    """An application's VkBuffer. `owner` is whatever keeps that alive."""

    mapped = None

    def __init__(self, device: LogicalDevice, handle: int, size: int, owner: object) -> None:
        self.handle, self.extent, self.owner = handle, size, owner
        addressed = Feature.DEVICE_ADDRESSES in device.features
        self.address = _address_of(device, handle) if addressed else 0


class Block(gaps.Gaps):
    """One allocation, with one VkBuffer over all of it."""

    def __init__(
        self, device: LogicalDevice, size: int, memory: Memory, held: Mapping[int, int]
    ) -> None:
        super().__init__(size)
        self._device = device
        self.extent = size + ALIGNMENT  # how far a descriptor may reach
        self.address = self._memory = self.heap = 0
        self.mapped: NDArray[np.uint8] | None = None

        addressed = Feature.DEVICE_ADDRESSES in device.features
        usage = c.BUFFER_USAGE_UNIFORM_BUFFER_BIT | sum(tensor_usage(device).values())
        # Parameters are bound as a window of fixed size, which must not pass the buffer's end.
        info = s.BufferCreateInfo(size=size + PARAMETER_BYTES, usage=usage)
        self.handle = device.create("Buffer", info)
        try:
            self._bind(memory, addressed, held)
        except BaseException:
            self.destroy()
            raise

    def _allocate(self, size: int, index: int, addressed: bool) -> None:
        device = self._device
        flags = s.MemoryAllocateFlagsInfo(flags=c.MEMORY_ALLOCATE_DEVICE_ADDRESS_BIT * addressed)
        info = s.MemoryAllocateInfo(pNext=flags, allocationSize=size, memoryTypeIndex=index)
        self._memory = create(device.vk.AllocateMemory, device.handle, info)
        self.heap = device.adapter.memory_types[index].heapIndex

    def _bind(self, memory: Memory, addressed: bool, held: Mapping[int, int]) -> None:
        device, vk = self._device, self._device.vk
        needs = s.MemoryRequirements()
        vk.GetBufferMemoryRequirements(device.handle, self.handle, ctypes.byref(needs))
        types = heaps.types_with_room(
            device.adapter, memory, needs.memoryTypeBits, needs.size, held
        )
        for index in types[:-1]:
            with contextlib.suppress(OutOfMemoryError):
                self._allocate(needs.size, index, addressed)
                break
        else:
            self._allocate(needs.size, types[-1], addressed)
        vk.BindBufferMemory(device.handle, self.handle, self._memory, 0)

        if addressed:
            self.address = _address_of(device, self.handle)
        if memory is not Memory.DEVICE:
            pointer = ctypes.c_void_p()
            vk.MapMemory(device.handle, self._memory, 0, self.size, 0, ctypes.byref(pointer))
            host = (ctypes.c_uint8 * self.size).from_address(pointer.value or 0)
            self.mapped = np.frombuffer(memoryview(host), np.uint8)

    def destroy(self) -> None:
        self._device.destroy("Buffer", self.handle)
        self._device.vk.FreeMemory(self._device.handle, self._memory, None)


AnyBlock = Block | ForeignBlock | PinnedBlock


class VulkanBuffer:
    def __init__(self, block: AnyBlock, offset: int, size: int) -> None:
        self.block, self.offset, self.size = block, offset, size
        self.address = block.address + offset
        self.mapped = None if block.mapped is None else block.mapped[offset : offset + size]


class Allocator:
    def __init__(self, device: LogicalDevice, limit: MemoryLimit) -> None:
        self._device, self._limit = device, limit
        self._largest = device.adapter.largest_buffer - PARAMETER_BYTES
        self._blocks: dict[Memory, list[Block]] = {memory: [] for memory in Memory}
        self._mapped: weakref.WeakSet[VulkanBuffer] = weakref.WeakSet()  # of an adopted device
        self._lock = threading.Lock()

    def destroy(self) -> None:
        for blocks in self._blocks.values():
            while blocks:
                blocks.pop().destroy()
        for buffer in self._mapped:
            buffer.mapped = None

    def _held(self) -> int:
        return sum(block.size for blocks in self._blocks.values() for block in blocks)

    def allocated(self) -> int:
        self._device.collect()
        with self._lock:
            return self._held()

    def allocate(self, size: int, memory: Memory, exact: bool = False) -> VulkanBuffer:
        """With `exact`, a new block has no room to spare."""
        self._device.check()
        if size > self._largest:
            raise OutOfMemoryError(
                f"out of memory: {size:,} bytes are needed at once, and the device allows "
                f"{self._largest:,}"
            )
        self._device.collect()
        size = gaps.aligned(size)
        with self._lock:
            block, offset = self._find(size, memory, exact)
        buffer = VulkanBuffer(block, offset, size)
        self._device.when_unused(buffer, lambda: self._free(memory, block, offset, size))
        if self._device.adapter.adopted and buffer.mapped is not None:
            self._mapped.add(buffer)
        return buffer

    def _find(self, size: int, memory: Memory, exact: bool) -> tuple[Block, int]:
        blocks = self._blocks[memory]
        for block in blocks:
            if (offset := block.take(size)) is not None:
                return block, offset
        alike = sum(block.size for block in blocks)
        block_size = self._limit.block_size(size, alike, self._held(), exact=exact)
        held = collections.Counter[int]()
        for block in itertools.chain.from_iterable(self._blocks.values()):
            held[block.heap] += block.size
        blocks.append(Block(self._device, block_size, memory, held))
        blocks[-1].take(size)
        return blocks[-1], 0

    def trim(self, blocking: bool = False) -> None:
        """Free the spare blocks too. A finaliser cannot block: its own thread may have the lock."""
        if blocking or not self._lock.locked():
            self._device.collect(blocking)
            with self._lock:
                for blocks in self._blocks.values():
                    for block in [block for block in blocks if block.is_unused()]:
                        blocks.remove(block)
                        block.destroy()

    def _free(self, memory: Memory, block: Block, offset: int, size: int) -> None:
        with self._lock:
            block.give_back(offset, offset + size)
            blocks = self._blocks[memory]
            spare = len(blocks) == 1 and block.size <= gaps.SMALLEST_BLOCK
            if block.is_unused() and not spare:
                blocks.remove(block)
                block.destroy()
