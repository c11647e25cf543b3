"""Copies between an application's images and our buffers, in its command buffer."""

import ctypes
from typing import Any

from anygpu.backends.base import Span
from anygpu.backends.vulkan import constants as c
from anygpu.backends.vulkan import structures as s
from anygpu.backends.vulkan.device import LogicalDevice
from anygpu.backends.vulkan.recording import place
from anygpu.errors import UnsupportedError

_SOURCE, _TARGET = c.IMAGE_LAYOUT_TRANSFER_SRC_OPTIMAL, c.IMAGE_LAYOUT_TRANSFER_DST_OPTIMAL
_ANY_ACCESS = c.ACCESS_MEMORY_READ_BIT | c.ACCESS_MEMORY_WRITE_BIT
_ALL, _TRANSFER = c.PIPELINE_STAGE_ALL_COMMANDS_BIT, c.PIPELINE_STAGE_TRANSFER_BIT


class Image:
    """The first level and layer of a VkImage. Each copy returns it to the layout that it found.

    `layouts` are those in which it is read and written.
    """

    def __init__(
        self,
        device: LogicalDevice,
        handle: int,
        size: tuple[int, int],
        is_depth: bool,
        layouts: tuple[int, int],
    ) -> None:
        self._device, self._handle, self._size = device, handle, size
        if is_depth and not device.adapter.has_graphics:
            raise UnsupportedError("a depth image needs a queue of a family that has graphics")
        self._aspect = c.IMAGE_ASPECT_DEPTH_BIT if is_depth else c.IMAGE_ASPECT_COLOR_BIT
        read, written = layouts
        self._reading = self._barriers(read, _SOURCE, read, c.ACCESS_TRANSFER_READ_BIT)
        discarded = c.IMAGE_LAYOUT_UNDEFINED  # all of it is replaced, and it may never have had one
        self._writing = self._barriers(discarded, _TARGET, written, c.ACCESS_TRANSFER_WRITE_BIT)

    def _barriers(self, before: int, during: int, after: int, access: int) -> list[tuple[Any, ...]]:
        """The arguments of the two around a copy. They wait for, and hold up, everything."""
        entering = s.ImageMemoryBarrier(srcAccessMask=c.ACCESS_MEMORY_WRITE_BIT)
        entering.dstAccessMask, entering.oldLayout, entering.newLayout = access, before, during
        leaving = s.ImageMemoryBarrier(srcAccessMask=access & c.ACCESS_TRANSFER_WRITE_BIT)
        leaving.dstAccessMask, leaving.oldLayout, leaving.newLayout = _ANY_ACCESS, during, after
        for barrier in (entering, leaving):
            barrier.srcQueueFamilyIndex = barrier.dstQueueFamilyIndex = c.QUEUE_FAMILY_IGNORED
            barrier.image, barrier.aspectMask = self._handle, self._aspect
            barrier.levelCount = barrier.layerCount = 1
        return [
            (source, target, 0, 0, None, 0, None, 1, ctypes.byref(barrier))
            for source, target, barrier in ((_ALL, _TRANSFER, entering), (_TRANSFER, _ALL, leaving))
        ]

    def _region(self, span: Span) -> tuple[int, Any]:
        block, offset = place(span)
        region = s.BufferImageCopy()
        region.bufferOffset, region.aspectMask, region.layerCount = offset, self._aspect, 1
        region.width, region.height, region.depth = *self._size, 1
        return block.handle, ctypes.byref(region)

    def read(self, commands: int, target: Span) -> None:
        """Its rows follow each other in `target` with no gaps."""
        vk, (buffer, region) = self._device.vk, self._region(target)
        vk.CmdPipelineBarrier(commands, *self._reading[0])
        vk.CmdCopyImageToBuffer(commands, self._handle, _SOURCE, buffer, 1, region)
        vk.CmdPipelineBarrier(commands, *self._reading[1])

    def write(self, commands: int, source: Span) -> None:
        vk, (buffer, region) = self._device.vk, self._region(source)
        vk.CmdPipelineBarrier(commands, *self._writing[0])
        vk.CmdCopyBufferToImage(commands, buffer, self._handle, _TARGET, 1, region)
        vk.CmdPipelineBarrier(commands, *self._writing[1])
