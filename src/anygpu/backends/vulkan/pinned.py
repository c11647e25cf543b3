"""Memory of the process's own that the device can copy to, by VK_EXT_external_memory_host."""

import ctypes
import mmap
import sys

import numpy as np

from anygpu.backends.base import Memory
from anygpu.backends.vulkan import constants as c
from anygpu.backends.vulkan import heaps
from anygpu.backends.vulkan import structures as s
from anygpu.backends.vulkan.device import LogicalDevice
from anygpu.backends.vulkan.functions import create
from anygpu.errors import DeviceError

_ALIGNMENT = 1 << 16  # the most that minImportedHostPointerAlignment may be
_HANDLE_TYPE = c.EXTERNAL_MEMORY_HANDLE_TYPE_HOST_ALLOCATION_BIT_EXT


def _pages(size: int) -> mmap.mmap:
    if sys.platform == "win32":
        return mmap.mmap(-1, size)
    return mmap.mmap(-1, size, mmap.MAP_PRIVATE)


class PinnedBlock:
    """`mapped` stays valid when the block is destroyed, and in a forked process."""

    address = 0

    def __init__(self, device: LogicalDevice, size: int) -> None:
        self._device, self._memory = device, 0
        self.extent = -(-size // _ALIGNMENT) * _ALIGNMENT
        pages = np.frombuffer(_pages(self.extent + _ALIGNMENT), np.uint8)
        self.mapped = pages[-pages.ctypes.data % _ALIGNMENT :][: self.extent]
        external = s.ExternalMemoryBufferCreateInfo(handleTypes=_HANDLE_TYPE)
        usage = c.BUFFER_USAGE_TRANSFER_DST_BIT
        info = s.BufferCreateInfo(pNext=external, size=self.extent, usage=usage)
        self.handle = device.create("Buffer", info)
        try:
            self._bind(self.mapped.ctypes.data)
        except BaseException:
            self.destroy()
            raise

    def _bind(self, pointer: int) -> None:
        vk, device = self._device.vk, self._device.handle
        needs, offered = s.MemoryRequirements(), s.MemoryHostPointerPropertiesEXT()
        vk.GetBufferMemoryRequirements(device, self.handle, ctypes.byref(needs))
        vk.GetMemoryHostPointerPropertiesEXT(device, _HANDLE_TYPE, pointer, ctypes.byref(offered))
        allowed = needs.memoryTypeBits & offered.memoryTypeBits
        types = heaps.best_of_each_heap(self._device.adapter, Memory.READBACK, allowed)
        if not types or needs.size > self.extent:
            raise DeviceError("the driver cannot copy to the host's own memory")
        pages = s.ImportMemoryHostPointerInfoEXT(handleType=_HANDLE_TYPE, pHostPointer=pointer)
        index = next(iter(types.values()))
        info = s.MemoryAllocateInfo(pNext=pages, allocationSize=self.extent, memoryTypeIndex=index)
        self._memory = create(vk.AllocateMemory, device, info)
        vk.BindBufferMemory(device, self.handle, self._memory, 0)

    def destroy(self) -> None:
        self._device.destroy("Buffer", self.handle)
        self._device.vk.FreeMemory(self._device.handle, self._memory, None)
