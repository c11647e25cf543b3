"""Compute pipelines, which all share one layout, and their disk cache."""

import ctypes
import hashlib
import struct
import threading
import weakref
from collections.abc import Sequence

from anygpu import activity, threads
from anygpu.backends import cache, slang
from anygpu.backends.base import Capabilities, Feature, Refusal, Shader, Usage
from anygpu.backends.precompiled import Folder
from anygpu.backends.vulkan import constants as c
from anygpu.backends.vulkan import structures as s
from anygpu.backends.vulkan.declare import array, text
from anygpu.backends.vulkan.device import LogicalDevice
from anygpu.backends.vulkan.dialect import adapted
from anygpu.backends.vulkan.functions import listed
from anygpu.errors import DeviceError, DeviceLostError, OutOfMemoryError

_CONSTANT_BYTES = 4
_SPIRV_1_6 = struct.pack("<I", 1 << 16 | 6 << 8)


def _statistics(device: LogicalDevice, pipeline: int) -> dict[str, float]:
    info = ctypes.byref(s.PipelineExecutableInfoKHR(pipeline=pipeline))
    query = device.vk.GetPipelineExecutableStatisticsKHR
    return {
        item.name.decode(errors="replace"): struct.unpack_from(
            c.PIPELINE_EXECUTABLE_STATISTIC_FORMATS[item.format], struct.pack("Q", item.value)
        )[0]
        for item in listed(query, s.PipelineExecutableStatisticKHR, device.handle, info)
    }


def _usage(device: LogicalDevice, pipeline: int) -> Usage:
    figures = {name: int(x) for name, x in _statistics(device, pipeline).items()}
    quirks = device.adapter.quirks
    spills, waves = sum(figures.get(x, 0) for x in quirks.spills), figures.get(quirks.waves or "")
    return Usage(spills, waves, waves is not None and waves < device.adapter.fewest_waves)


class VulkanPipeline:
    def __init__(self, device: LogicalDevice, handle: int) -> None:
        self.handle = handle
        device.when_unused(self, lambda: device.destroy("Pipeline", handle))
        self.usage = _usage(device, handle) if device.adapter.reports_spills else Usage()


class Pipelines:
    """Binding 0 is the parameters. Without device addresses, the slots follow it."""

    def __init__(
        self, device: LogicalDevice, capabilities: Capabilities, folder: Folder | None
    ) -> None:
        self._device, self._capabilities, self._folder = device, capabilities, folder
        self.slots = (
            0 if Feature.DEVICE_ADDRESSES in capabilities.features else capabilities.buffers
        )
        kinds = [c.DESCRIPTOR_TYPE_UNIFORM_BUFFER_DYNAMIC]
        kinds += [c.DESCRIPTOR_TYPE_STORAGE_BUFFER] * self.slots
        bindings = [
            s.DescriptorSetLayoutBinding(
                binding=i,
                descriptorType=kind,
                descriptorCount=1,
                stageFlags=c.SHADER_STAGE_COMPUTE_BIT,
            )
            for i, kind in enumerate(kinds)
        ]
        self.set_layout = device.create(
            "DescriptorSetLayout",
            s.DescriptorSetLayoutCreateInfo(bindingCount=len(bindings), pBindings=array(bindings)),
        )
        self.layout = device.create(
            "PipelineLayout",
            s.PipelineLayoutCreateInfo(
                setLayoutCount=1, pSetLayouts=array([self.set_layout], "u64")
            ),
        )
        self._live: weakref.WeakValueDictionary[Shader, VulkanPipeline] = (
            weakref.WeakValueDictionary()
        )
        self._lock = threading.Lock()

    def destroy(self) -> None:
        self._device.destroy("PipelineLayout", self.layout)
        self._device.destroy("DescriptorSetLayout", self.set_layout)

    def get(self, shaders: Sequence[Shader]) -> list[VulkanPipeline | Refusal]:
        found: dict[Shader, VulkanPipeline | Refusal]
        with self._lock:
            found = {shader: p for shader in shaders if (p := self._live.get(shader)) is not None}
        # One shader of each source goes first, so that the driver works while Slang does.
        missing = [shader for shader in dict.fromkeys(shaders) if shader not in found]
        firsts = set({shader.source: shader for shader in missing}.values())
        missing.sort(key=lambda shader: shader not in firsts)
        if missing:
            found.update(self._load_all(missing))
            with self._lock:
                self._live.update({k: x for k, x in found.items() if not isinstance(x, Refusal)})
        return [found[shader] for shader in shaders]

    def _load_all(self, shaders: Sequence[Shader]) -> dict[Shader, VulkanPipeline | Refusal]:
        loaded, progress = {}, activity.pipeline_progress()
        progress.expect(len(shaders))
        with threads.in_parallel(self._load, shaders) as pipelines:
            for shader, pipeline in zip(shaders, pipelines, strict=True):
                loaded[shader] = pipeline
                progress.step()
                activity.check()
        return loaded

    def statistics(self, shader: Shader) -> dict[str, float]:
        if not self._device.adapter.has_statistics:
            return {}
        pipeline = self._create(*self._compiled(shader), 0, captures=True)
        return _statistics(self._device, pipeline.handle)

    def _compiled(self, shader: Shader) -> tuple[Shader, bytes]:
        code = (self._folder and self._folder.load(shader.source)) or slang.to_spirv(shader.source)
        return adapted(shader, code, self._device.adapter, self._capabilities)

    def _load(self, shader: Shader) -> VulkanPipeline | Refusal:
        shader, code = self._compiled(shader)
        activity.check()
        self._device.check()
        try:
            return self._through_cache(shader, code)
        except (DeviceLostError, OutOfMemoryError):
            raise
        except (DeviceError, OSError) as error:  # on Windows, ctypes survives an access violation
            return Refusal(str(error))

    def _through_cache(self, shader: Shader, code: bytes) -> VulkanPipeline:
        """Each pipeline has a cache file of its own, so a start reads only what it needs."""
        device, adapter = self._device, self._device.adapter
        driver = (
            bytes(adapter.property("pipelineCacheUUID")),
            adapter.info.uuid,
            adapter.info.driver,
        )
        key = cache.key_of(
            driver, adapter.controls_subgroups, shader, hashlib.sha256(code).digest()
        )
        stored = cache.load("pipelines", key) or b""
        info = s.PipelineCacheCreateInfo(
            initialDataSize=len(stored), pInitialData=ctypes.create_string_buffer(stored)
        )
        pipeline_cache = device.create("PipelineCache", info)
        try:
            pipeline = self._create(shader, code, pipeline_cache, captures=adapter.reports_spills)
            if not stored:
                size = ctypes.c_size_t()
                read = device.vk.GetPipelineCacheData
                read(device.handle, pipeline_cache, ctypes.byref(size), None)
                data = ctypes.create_string_buffer(size.value)
                read(device.handle, pipeline_cache, ctypes.byref(size), data)
                cache.store("pipelines", key, data.raw[: size.value])
            return pipeline
        finally:
            device.destroy("PipelineCache", pipeline_cache)

    def _create(
        self, shader: Shader, code: bytes, pipeline_cache: int, *, captures: bool
    ) -> VulkanPipeline:
        device, adapter = self._device, self._device.adapter
        entries = [
            s.SpecializationMapEntry(constantID=i, offset=i * _CONSTANT_BYTES, size=_CONSTANT_BYTES)
            for i in range(len(shader.constants))
        ]
        constants = s.SpecializationInfo(
            mapEntryCount=len(entries),
            pMapEntries=array(entries, "SpecializationMapEntry"),
            dataSize=len(entries) * _CONSTANT_BYTES,
            pData=array(shader.constants, "i32"),
        )
        pins = shader.subgroup and adapter.pins_subgroups
        fills = shader.subgroup and adapter.controls_subgroups and adapter.quirks.full_subgroups
        if shader.subgroup and not adapter.controls_subgroups:  # this version promises full ones
            code = code[:4] + _SPIRV_1_6 + code[8:]
        pinned = s.PipelineShaderStageRequiredSubgroupSizeCreateInfo(
            requiredSubgroupSize=shader.subgroup
        )
        module = device.create(
            "ShaderModule",
            s.ShaderModuleCreateInfo(codeSize=len(code), pCode=ctypes.create_string_buffer(code)),
        )
        stage = s.PipelineShaderStageCreateInfo(
            pNext=pinned if pins else None,
            flags=c.PIPELINE_SHADER_STAGE_CREATE_REQUIRE_FULL_SUBGROUPS_BIT * bool(fills),
            stage=c.SHADER_STAGE_COMPUTE_BIT,
            module=module,
            pName=text("main"),
            pSpecializationInfo=constants,
        )
        flags = c.PIPELINE_CREATE_CAPTURE_STATISTICS_BIT * captures
        info = s.ComputePipelineCreateInfo(flags=flags, stage=stage, layout=self.layout)
        handle = ctypes.c_uint64()
        try:
            device.vk.CreateComputePipelines(
                device.handle, pipeline_cache, 1, ctypes.byref(info), None, ctypes.byref(handle)
            )
        finally:
            device.destroy("ShaderModule", module)
        return VulkanPipeline(device, handle.value)
