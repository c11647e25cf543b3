"""Vulkan behind the backend interface."""

import dataclasses
import math
from collections.abc import Collection, Sequence
from typing import cast

from anygpu.backends import profiles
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
    Shader,
    Span,
)
from anygpu.backends.precompiled import Folder
from anygpu.backends.vulkan.adapter import Adapter
from anygpu.backends.vulkan.device import LogicalDevice
from anygpu.backends.vulkan.memory import Allocator
from anygpu.backends.vulkan.pipelines import Pipelines
from anygpu.backends.vulkan.recording import VulkanRecording, Window, place
from anygpu.backends.waiting import Waiter
from anygpu.errors import TooLarge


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
    ) -> None:
        offered = adapter.capabilities(without)
        self.capabilities = offered if profile is None else profiles.within(offered, profile)
        self.precompiled: Precompiled | None = folder
        features = tuple(sorted(map(str, self.capabilities.features)))
        self.info = dataclasses.replace(adapter.info, features=features)
        self.device = LogicalDevice(adapter, self.capabilities.features, is_low)
        polls = not is_low and self.info.kind != "software"
        self._waiter = Waiter(self.device.completed, self.device.sleep, polls=polls)
        self._allocator = Allocator(self.device)
        self._pipelines = Pipelines(self.device, self.capabilities, folder)

    def allocate(self, size: int, memory: Memory) -> Buffer:
        return self._allocator.allocate(size, memory)

    def allocated(self) -> int:
        return self._allocator.allocated()

    def locate(self, span: Span) -> tuple[object, int]:
        self.device.check_open()  # before a run writes to memory that is no longer mapped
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

    def pipelines(self, shaders: Sequence[Shader]) -> list[Pipeline]:
        return list(self._pipelines.get(shaders))

    def statistics(self, shader: Shader) -> dict[str, float]:
        return self._pipelines.statistics(shader)

    def record(self, commands: Sequence[Command]) -> Recording:
        return VulkanRecording(self.device, self._pipelines, commands)

    def record_secondary(self, commands: Sequence[Command]) -> VulkanRecording:
        """For an application's command buffers, of which any number may be in flight."""
        return VulkanRecording(self.device, self._pipelines, commands, secondary=True)

    def submit(self, recording: Recording) -> int:
        recording = cast(VulkanRecording, recording)
        ticket = self.device.submit(recording.handle)
        self._waiter.submitted(ticket, recording.pace)
        return ticket

    def completed(self) -> int:
        return self.device.completed()

    def wait(self, ticket: int, timeout: float = math.inf) -> None:
        self._waiter.wait(ticket, timeout)
        self.device.collect()

    def close(self) -> None:
        """Destroy all that we made on the device. Its work must have ended."""
        if not self.device.is_closed:
            self.device.destroy_all()
            self._allocator.destroy()
            self._pipelines.destroy()
            self.device.close()
