"""Compute pipelines, which all share one layout, and their disk cache."""

import ctypes
import hashlib
import struct
import threading
import weakref
from collections.abc import Sequence

from anygpu import activity, threads
from anygpu.backends import cache, slang
from anygpu.backends.base import Capabilities, Feature, Shader
from anygpu.backends.precompiled import Folder
from anygpu.backends.vulkan import constants as c
from anygpu.backends.vulkan import structures as s
from anygpu.backends.vulkan.declare import array, text
from anygpu.backends.vulkan.device import LogicalDevice
from anygpu.backends.vulkan.dialect import adapted
from anygpu.backends.vulkan.functions import listed

_CONSTANT_BYTES = 4
_SPIRV_1_6 = struct.pack("<I", 1 << 16 | 6 << 8)


class VulkanPipeline:
    def __init__(self, device: LogicalDevice, handle: int) -> None:
        self.handle = handle
        device.when_unused(self, lambda: device.destroy("Pipeline", handle))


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

    def get(self, shaders: Sequence[Shader]) -> list[VulkanPipeline]:
        with self._lock:
            found = {shader: p for shader in shaders if (p := self._live.get(shader)) is not None}
        # One shader of each source goes first, so that the driver works while Slang does.
        missing = [shader for shader in dict.fromkeys(shaders) if shader not in found]
        firsts = set({shader.source: shader for shader in missing}.values())
        missing.sort(key=lambda shader: shader not in firsts)
        if missing:
            found.update(self._load_all(missing))
            with self._lock:
                self._live.update(found)
        return [found[shader] for shader in shaders]

    def _load_all(self, shaders: Sequence[Shader]) -> dict[Shader, VulkanPipeline]:
        loaded, progress = {}, activity.pipeline_progress()
        progress.expect(len(shaders))
        with threads.in_parallel(self._load, shaders) as pipelines:
            for shader, pipeline in zip(shaders, pipelines, strict=True):
                loaded[shader] = pipeline
                progress.step()
                activity.check()
        return loaded

    def statistics(self, shader: Shader) -> dict[str, float]:
        device = self._device
        if not device.adapter.has_statistics:
            return {}
        capture = c.PIPELINE_CREATE_CAPTURE_STATISTICS_BIT
        pipeline = self._create(*self._compiled(shader), 0, capture)
        info = ctypes.byref(s.PipelineExecutableInfoKHR(pipeline=pipeline.handle))
        query = device.vk.GetPipelineExecutableStatisticsKHR
        return {
            item.name.decode(errors="replace"): struct.unpack_from(
                c.PIPELINE_EXECUTABLE_STATISTIC_FORMATS[item.format], struct.pack("Q", item.value)
            )[0]
            for item in listed(query, s.PipelineExecutableStatisticKHR, device.handle, info)
        }

    def _compiled(self, shader: Shader) -> tuple[Shader, bytes]:
        code = (self._folder and self._folder.load(shader.source)) or slang.to_spirv(shader.source)
        return adapted(shader, code, self._device.adapter, self._capabilities)

    def _load(self, shader: Shader) -> VulkanPipeline:
        """Each pipeline has a cache file of its own, so a start reads only what it needs."""
        device, adapter = self._device, self._device.adapter
        shader, code = self._compiled(shader)
        activity.check()
        driver = (
            bytes(adapter.property("pipelineCacheUUID")),
            adapter.info.uuid,
            adapter.info.driver,
        )
        key = cache.key_of(driver, adapter.pins_subgroups, shader, hashlib.sha256(code).digest())
        stored = cache.load("pipelines", key) or b""
        info = s.PipelineCacheCreateInfo(
            initialDataSize=len(stored), pInitialData=ctypes.create_string_buffer(stored)
        )
        pipeline_cache = device.create("PipelineCache", info)
        try:
            pipeline = self._create(shader, code, pipeline_cache)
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
        self, shader: Shader, code: bytes, pipeline_cache: int, flags: int = 0
    ) -> VulkanPipeline:
        device = self._device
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
        pins = bool(shader.subgroup) and device.adapter.pins_subgroups
        if shader.subgroup and not pins:  # this version promises full subgroups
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
            flags=c.PIPELINE_SHADER_STAGE_CREATE_REQUIRE_FULL_SUBGROUPS_BIT * pins,
            stage=c.SHADER_STAGE_COMPUTE_BIT,
            module=module,
            pName=text("main"),
            pSpecializationInfo=constants,
        )
        info = s.ComputePipelineCreateInfo(flags=flags, stage=stage, layout=self.layout)
        handle = ctypes.c_uint64()
        try:
            device.vk.CreateComputePipelines(
                device.handle, pipeline_cache, 1, ctypes.byref(info), None, ctypes.byref(handle)
            )
        finally:
            device.destroy("ShaderModule", module)
        return VulkanPipeline(device, handle.value)
