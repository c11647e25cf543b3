"""Encodes commands into command buffers that can be submitted again and again."""

import ctypes
import functools
import itertools
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple, cast

from anygpu.backends import pacing
from anygpu.backends.base import (
    PARAMETER_BYTES,
    Barrier,
    Capabilities,
    Command,
    Copy,
    Dispatch,
    Span,
    Timestamp,
)
from anygpu.backends.vulkan import constants as c
from anygpu.backends.vulkan import structures as s
from anygpu.backends.vulkan.declare import array, text
from anygpu.backends.vulkan.device import LogicalDevice
from anygpu.backends.vulkan.memory import AnyBlock, VulkanBuffer
from anygpu.backends.vulkan.pipelines import Pipelines, VulkanPipeline
from anygpu.backends.waiting import Pace
from anygpu.errors import UnsupportedError

_WORD = 4


class Window(NamedTuple):
    """The part of a block that a descriptor shows."""

    block: AnyBlock
    start: int
    size: int


class _Scope(NamedTuple):
    stages: int
    writes: int
    accesses: int


_SHADER = _Scope(
    c.PIPELINE_STAGE_COMPUTE_SHADER_BIT,
    c.ACCESS_SHADER_WRITE_BIT,
    c.ACCESS_SHADER_READ_BIT | c.ACCESS_SHADER_WRITE_BIT,
)
_ANY = _Scope(
    _SHADER.stages | c.PIPELINE_STAGE_TRANSFER_BIT,
    _SHADER.writes | c.ACCESS_TRANSFER_WRITE_BIT,
    _SHADER.accesses
    | c.ACCESS_UNIFORM_READ_BIT
    | c.ACCESS_TRANSFER_READ_BIT
    | c.ACCESS_TRANSFER_WRITE_BIT,
)
_HOST = _Scope(c.PIPELINE_STAGE_HOST_BIT, 0, c.ACCESS_HOST_READ_BIT)
# An application's own commands.
_THEIRS = _Scope(
    c.PIPELINE_STAGE_ALL_COMMANDS_BIT,
    c.ACCESS_MEMORY_WRITE_BIT,
    c.ACCESS_MEMORY_READ_BIT | c.ACCESS_MEMORY_WRITE_BIT,
)


@functools.cache
def _memory_barrier(before: _Scope, after: _Scope) -> Any:
    return ctypes.byref(s.MemoryBarrier(srcAccessMask=before.writes, dstAccessMask=after.accesses))


def place(span: Span) -> tuple[AnyBlock, int]:
    buffer = cast(VulkanBuffer, span.buffer)
    return buffer.block, buffer.offset + span.offset


def _near_copy(commands: Sequence[Command], position: int) -> bool:
    """Whether a copy lies between the barrier at `position` and the one before or after it."""
    for step in (-1, 1):
        at = position + step
        while 0 <= at < len(commands) and not isinstance(commands[at], Barrier):
            if isinstance(commands[at], Copy):
                return True
            at += step
    return False


class VulkanRecording:
    """It has pools of its own, so that recording needs no lock.

    `handles` has a command buffer for each submission. A secondary recording has only one, and
    so needs no `paced` device.
    """

    def __init__(
        self,
        device: LogicalDevice,
        pipelines: Pipelines,
        commands: Sequence[Command],
        paced: Capabilities | None,
    ) -> None:
        device.check()
        secondary = paced is None
        self.pace = Pace()
        is_adopted = device.adapter.adopted is not None
        if is_adopted and pipelines.slots:
            # A descriptor shows a whole block, so the application's validation layer would take
            # independent commands for a race.
            apart = (x for x in commands if not isinstance(x, Barrier))
            commands = [each for command in apart for each in (Barrier(), command)][1:]
        parts = [list(commands)] if paced is None else pacing.submissions(commands, paced)
        self._device, self._pipelines = device, pipelines
        self._commands = [x for part in parts for x in part]  # keeps buffers and pipelines alive
        kinds = [*map(type, commands)]
        self._timestamps, self._copies = kinds.count(Timestamp), kinds.count(Copy)
        self._sets = self._descriptor_sets([x for x in commands if isinstance(x, Dispatch)])
        self.handles = self._command_buffers(len(parts), secondary)

        begin = s.CommandBufferBeginInfo(
            flags=c.COMMAND_BUFFER_USAGE_SIMULTANEOUS_USE_BIT * secondary,
            pInheritanceInfo=s.CommandBufferInheritanceInfo() if secondary else None,
        )
        positions, queries = iter(range(len(self._commands))), itertools.count()
        for handle, part in zip(self.handles, parts, strict=True):
            device.vk.BeginCommandBuffer(handle, ctypes.byref(begin))
            if handle == self.handles[0]:
                self._barrier(handle, _THEIRS if is_adopted else _ANY, _ANY)  # memory is reused
                self._reset_queries(handle)
            for position in itertools.islice(positions, len(part)):
                self._encode(handle, position, queries)
            if handle == self.handles[-1]:
                if is_adopted:
                    self._barrier(handle, _ANY, _THEIRS)
                self._barrier(handle, _ANY, _HOST)
            device.vk.EndCommandBuffer(handle)

    def _own(self, kind: str, info: Any) -> int:
        device = self._device
        handle = device.create(kind, info)
        device.when_unused(self, lambda: device.destroy(kind, handle))
        return handle

    def _command_buffers(self, count: int, secondary: bool) -> list[int]:
        device = self._device
        pool_info = s.CommandPoolCreateInfo(queueFamilyIndex=device.adapter.queue_family)
        info = s.CommandBufferAllocateInfo(
            commandPool=self._own("CommandPool", pool_info),
            level=c.COMMAND_BUFFER_LEVEL_SECONDARY * secondary,
            commandBufferCount=count,
        )
        handles = (ctypes.c_size_t * count)()
        device.vk.AllocateCommandBuffers(device.handle, ctypes.byref(info), handles)
        return list(handles)

    def _reset_queries(self, handle: int) -> None:
        if self._timestamps:
            if not self._device.adapter.timestamp_bits:
                raise UnsupportedError("this device has no timestamps")
            info = s.QueryPoolCreateInfo(
                queryType=c.QUERY_TYPE_TIMESTAMP, queryCount=self._timestamps
            )
            self._queries = self._own("QueryPool", info)
            self._device.vk.CmdResetQueryPool(handle, self._queries, 0, self._timestamps)

    def _encode(self, handle: int, position: int, queries: Iterator[int]) -> None:
        vk, command = self._device.vk, self._commands[position]
        if isinstance(command, Dispatch) and command.first_group:
            self._set_last_word(handle, command.parameters, command.first_group)
            self._dispatch(handle, command)
            self._set_last_word(handle, command.parameters, 0)
        elif isinstance(command, Dispatch):
            self._dispatch(handle, command)
        elif isinstance(command, Copy):
            (source, start), (target, offset) = place(command.source), place(command.target)
            region = s.BufferCopy(srcOffset=start, dstOffset=offset, size=command.source.size)
            vk.CmdCopyBuffer(handle, source.handle, target.handle, 1, ctypes.byref(region))
        elif isinstance(command, Barrier):
            scope = _ANY if self._copies and _near_copy(self._commands, position) else _SHADER
            self._barrier(handle, scope, scope)
        else:
            stage = c.PIPELINE_STAGE_BOTTOM_OF_PIPE_BIT
            vk.CmdWriteTimestamp(handle, stage, self._queries, next(queries))

    def _set_last_word(self, handle: int, span: Span, word: int) -> None:
        block, offset = place(span)
        self._barrier(handle, _ANY, _ANY)
        self._device.vk.CmdFillBuffer(handle, block.handle, offset + span.size - _WORD, _WORD, word)
        self._barrier(handle, _ANY, _ANY)

    def _barrier(self, handle: int, before: _Scope, after: _Scope) -> None:
        memory = _memory_barrier(before, after)
        self._device.vk.CmdPipelineBarrier(
            handle, before.stages, after.stages, 0, 1, memory, 0, None, 0, None
        )

    @staticmethod
    def _windows(dispatch: Any) -> tuple[Any, ...]:
        return ((dispatch.parameters.buffer.block, 0, PARAMETER_BYTES), *dispatch.bindings)

    def _descriptor_sets(self, dispatches: Sequence[Dispatch]) -> dict[tuple[Window, ...], Any]:
        """A set for each distinct list of windows. With device addresses there is only one."""
        device = self._device
        distinct = list(dict.fromkeys(map(self._windows, dispatches)))
        if not distinct:
            return {}
        uniform, storage = (
            c.DESCRIPTOR_TYPE_UNIFORM_BUFFER_DYNAMIC,
            c.DESCRIPTOR_TYPE_STORAGE_BUFFER,
        )
        counts = [
            s.DescriptorPoolSize(type=kind, descriptorCount=each * len(distinct))
            for kind, each in ((uniform, 1), (storage, self._pipelines.slots))
            if each
        ]
        pool_info = s.DescriptorPoolCreateInfo(
            maxSets=len(distinct), poolSizeCount=len(counts), pPoolSizes=array(counts)
        )
        info = s.DescriptorSetAllocateInfo(
            descriptorPool=self._own("DescriptorPool", pool_info),
            descriptorSetCount=len(distinct),
            pSetLayouts=array([self._pipelines.set_layout] * len(distinct), "u64"),
        )
        handles = array([0] * len(distinct), "u64")
        device.vk.AllocateDescriptorSets(device.handle, ctypes.byref(info), handles)

        writes = [
            s.WriteDescriptorSet(
                dstSet=handle,
                dstBinding=binding,
                descriptorCount=1,
                descriptorType=storage if binding else uniform,
                pBufferInfo=s.DescriptorBufferInfo(buffer=block.handle, offset=start, range=size),
            )
            for handle, windows in zip(handles, distinct, strict=True)
            for binding, (block, start, size) in enumerate(windows)
        ]
        device.vk.UpdateDescriptorSets(device.handle, len(writes), array(writes), 0, None)
        return {key: array([handle], "u64") for key, handle in zip(distinct, handles, strict=True)}

    def _dispatch(self, handle: int, dispatch: Dispatch) -> None:
        vk, instance = self._device.vk, self._device.adapter.instance
        compute, layout = c.PIPELINE_BIND_POINT_COMPUTE, self._pipelines.layout
        labelled = dispatch.label and instance.has_labels
        if labelled:
            label = s.DebugUtilsLabelEXT(pLabelName=text(dispatch.label))
            instance.vk.CmdBeginDebugUtilsLabelEXT(handle, ctypes.byref(label))
        offset = ctypes.byref(ctypes.c_uint32(place(dispatch.parameters)[1]))
        descriptors = self._sets[self._windows(dispatch)]
        vk.CmdBindPipeline(handle, compute, cast(VulkanPipeline, dispatch.pipeline).handle)
        vk.CmdBindDescriptorSets(handle, compute, layout, 0, 1, descriptors, 1, offset)
        vk.CmdDispatch(handle, *dispatch.grid)
        if labelled:
            instance.vk.CmdEndDebugUtilsLabelEXT(handle)

    def timestamps(self) -> list[float]:
        device, ticks = self._device, array([0] * self._timestamps, "u64")
        device.vk.GetQueryPoolResults(
            device.handle,
            self._queries,
            0,
            len(ticks),
            ctypes.sizeof(ticks),
            ticks,
            ctypes.sizeof(ctypes.c_uint64),
            c.QUERY_RESULT_64_BIT,
        )
        seconds = device.adapter.property("timestampPeriod") * 1e-9
        return [(tick - ticks[0]) % 2**device.adapter.timestamp_bits * seconds for tick in ticks]
