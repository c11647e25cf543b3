"""Vulkan behind the backend interface."""

import contextlib
import dataclasses
import math
from collections.abc import Callable, Collection, Sequence
from typing import cast

from anygpu.backends import forks, profiles
from anygpu.backends.base import (
    ALIGNMENT,
    Buffer,
    Capabilities,
    Command,
    Feature,
    Memory,
    Pipeline,
    Precompiled,
    Recording,
    Refusal,
    Shader,
    Span,
    Usage,
)
from anygpu.backends.limit import MemoryLimit
from anygpu.backends.precompiled import Folder
from anygpu.backends.vulkan.adapter import Adapter
from anygpu.backends.vulkan.device import LogicalDevice
from anygpu.backends.vulkan.memory import Allocator, VulkanBuffer
from anygpu.backends.vulkan.pinned import PinnedBlock
from anygpu.backends.vulkan.pipelines import Pipelines, VulkanPipeline
from anygpu.backends.vulkan.recording import VulkanRecording, Window, place
from anygpu.backends.waiting import Waiter
from anygpu.errors import DeviceError, OutOfMemoryError, TooLarge


class VulkanBackend:
    emulates_mapping = False

    def __init__(
        self,
        adapter: Adapter,
        without: Collection[Feature] = (),
        folder: Folder | None = None,
        profile: Capabilities | None = None,
        *,
        is_low: bool = False,
        memory_limit: int | None = None,
    ) -> None:
        offered = adapter.capabilities(without)
        self.capabilities = offered if profile is None else profiles.within(offered, profile)
        self.precompiled: Precompiled | None = folder
        features = tuple(sorted(map(str, self.capabilities.features)))
        self.info = dataclasses.replace(adapter.info, features=features)
        self.device = LogicalDevice(adapter, self.capabilities.features, is_low)
        maps = Feature.MAPPED_DEVICE_MEMORY in self.capabilities.features
        self.is_unified = maps and adapter.shares_memory()
        polls = not is_low and self.info.kind != "software"
        self._waiter = Waiter(self.device.completed, self.device.sleep, polls=polls)
        self._allocator = Allocator(self.device, MemoryLimit(memory_limit))
        self._pipelines = Pipelines(self.device, self.capabilities, folder)
        self.check = self.device.check
        self.on_shortage: Callable[[], None] = lambda: None

    @property
    def is_lost(self) -> bool:
        return self.device.loss is not None

    def allocate(self, size: int, memory: Memory) -> Buffer:
        with contextlib.suppress(OutOfMemoryError):
            return self._allocator.allocate(size, memory)
        self.on_shortage()
        self.wait(self.device.accepted)
        self._allocator.trim(blocking=True)
        return self._allocator.allocate(size, memory, exact=True)

    def pin(self, size: int) -> Buffer | None:
        if not self.device.adapter.can_pin():
            return None
        try:
            block = PinnedBlock(self.device, size)
        except (DeviceError, OSError):  # the system limits what a process may pin
            self.device.check()
            return None
        self.device.when_unused(buffer := VulkanBuffer(block, 0, size), block.destroy)
        return buffer

    def trim(self) -> None:
        if not forks.has_inherited_driver and not self.device.is_closed:
            with contextlib.suppress(DeviceError):
                self._allocator.trim()

    def allocated(self) -> int:
        forks.check()
        return self._allocator.allocated()

    def locate(self, span: Span) -> tuple[object, int]:
        self.device.check()  # before a run writes to memory that is no longer mapped
        block, offset = place(span)
        if block.address:
            return None, block.address + offset
        # The window starts with the block where it can, so that new offsets need no new binding.
        reach = min(self.capabilities.binding_range, 2**31)
        start = 0 if offset + span.size <= reach else offset // ALIGNMENT * ALIGNMENT
        if offset + span.size > start + reach:
            raise TooLarge(
                f"a tensor of {span.size:,} bytes is too large: this device binds {reach:,} at most"
            )
        return Window(block, start, min(reach, block.extent - start)), offset - start

    def pipelines(self, shaders: Sequence[Shader]) -> list[Pipeline | Refusal]:
        self.device.check()
        return list(self._pipelines.get(shaders))

    def statistics(self, shader: Shader) -> dict[str, float]:
        return self._pipelines.statistics(shader)

    def usage(self, pipeline: Pipeline) -> Usage:
        return cast(VulkanPipeline, pipeline).usage

    def record(self, commands: Sequence[Command]) -> Recording:
        return VulkanRecording(self.device, self._pipelines, commands, self.capabilities)

    def record_secondary(self, commands: Sequence[Command]) -> VulkanRecording:
        """For an application's command buffers, of which any number may be in flight."""
        return VulkanRecording(self.device, self._pipelines, commands, None)

    def submit(self, recording: Recording) -> int:
        recording = cast(VulkanRecording, recording)
        ticket = self.device.submit(recording.handles)
        self._waiter.submitted(ticket, recording.pace)
        return ticket

    def completed(self) -> int:
        return self.device.completed()

    def wait(self, ticket: int, timeout: float = math.inf) -> None:
        self._waiter.wait(ticket, timeout)
        self.device.collect()

    def close(self) -> None:
        if not self.device.is_closed:
            self.device.destroy_all()
            self._allocator.destroy()
            self._pipelines.destroy()
            self.device.close()
