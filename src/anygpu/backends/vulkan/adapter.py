"""Physical devices, and what each one offers."""

import contextlib
import ctypes
import os
import uuid
from collections.abc import Callable, Collection
from typing import Any, NamedTuple

from anygpu.backends import crashes, quirks
from anygpu.backends.base import Capabilities, DeviceInfo, Feature, MatrixShape
from anygpu.backends.vulkan import constants as c
from anygpu.backends.vulkan import structures as s
from anygpu.backends.vulkan.declare import array, chain, strings
from anygpu.backends.vulkan.flags import (
    DOT_PRODUCT,
    FLAGS,
    FULL_SUBGROUPS,
    IN_UNIFORMS,
    NEEDS,
    SIZE_CONTROL,
    feature_chain,
    requirements,
)
from anygpu.backends.vulkan.float_controls import float_controls
from anygpu.backends.vulkan.functions import create, listed
from anygpu.backends.vulkan.instance import Instance, shared_instance
from anygpu.errors import DeviceError

# The most buffers that a kernel takes. More would only make fused kernels too large.
_MOST_BUFFERS = 24

SHARE_OF_WAVES = 4  # to hide its waits, a SIMD needs one in so many of those that it can hold

_MEMORY_BUDGET = "VK_EXT_memory_budget"
_HOST_MEMORY = "VK_EXT_external_memory_host"
_PORTABILITY_SUBSET = "VK_KHR_portability_subset"
_GLOBAL_PRIORITY = ("VK_KHR_global_priority", "VK_EXT_global_priority")

_PROPERTY_STRUCTURES = {
    SIZE_CONTROL: s.PhysicalDeviceSubgroupSizeControlProperties,
    DOT_PRODUCT: s.PhysicalDeviceShaderIntegerDotProductProperties,
    "VK_KHR_maintenance4": s.PhysicalDeviceMaintenance4Properties,
    "VK_NV_shader_sm_builtins": s.PhysicalDeviceShaderSMBuiltinsPropertiesNV,
    "VK_AMD_shader_core_properties": s.PhysicalDeviceShaderCorePropertiesAMD,
}


def _member(structures: Collection[Any], name: str) -> Any:
    """The field `name` of whichever structure has it, or 0."""
    return next((getattr(item, name) for item in structures if hasattr(item, name)), 0)


class Adopted(NamedTuple):
    """An application's logical device."""

    device: int
    queue: int  # or 0 for the first of its family
    queue_family: int | None  # or None for the first that has both graphics and compute
    enables: Callable[[str], bool]  # a feature flag that the adapter offers
    has_newest_version: bool = False  # whether its instance asked for Vulkan 1.3, if there is that


class Adapter:
    def __init__(
        self, instance: Instance, handle: int, index: int, adopted: Adopted | None = None
    ) -> None:
        self.instance, self.handle, self.adopted = instance, handle, adopted
        vk = instance.vk
        offered = listed(vk.EnumerateDeviceExtensionProperties, s.ExtensionProperties, handle, None)
        self._extensions = {item.extensionName.decode() for item in offered}

        head = s.PhysicalDeviceProperties2()
        links = [
            s.PhysicalDeviceVulkan11Properties(),
            s.PhysicalDeviceDriverProperties(),
            s.PhysicalDeviceFloatControlsProperties(),
        ]
        links += [kind() for name, kind in _PROPERTY_STRUCTURES.items() if name in self._extensions]
        vk.GetPhysicalDeviceProperties2(handle, ctypes.byref(chain(head, *links)))
        self._properties = [head.properties, head.properties.limits, *links]

        head, self._flags = feature_chain(self._extensions)
        vk.GetPhysicalDeviceFeatures2(handle, ctypes.byref(head))

        memory = s.PhysicalDeviceMemoryProperties()
        vk.GetPhysicalDeviceMemoryProperties(handle, ctypes.byref(memory))
        self.memory_types = list(memory.memoryTypes[: memory.memoryTypeCount])
        self.memory_heaps = list(memory.memoryHeaps[: memory.memoryHeapCount])

        self.queue_family, self.timestamp_bits, self.has_graphics = self._queue_family()
        self.quirks = quirks.of(self.property("vendorID"), self.property("driverID"))
        self.has_statistics = self.has("pipelineExecutableInfo")
        self.reports_spills = self.has_statistics and bool(self.quirks.spills)
        self.fewest_waves: int = self.property("wavefrontsPerSimd") // SHARE_OF_WAVES
        self.controls_subgroups = all(map(self.has, FULL_SUBGROUPS))
        pinnable = self.property("requiredSubgroupSizeStages") & c.SHADER_STAGE_COMPUTE_BIT
        self.pins_subgroups = self.controls_subgroups and bool(pinnable)
        self.float_controls = float_controls(self.property, self.quirks.keeps_subnormals)
        limits = self.property("maxMemoryAllocationSize"), self.property("maxBufferSize")
        self.largest_buffer: int = min(filter(None, limits))
        self.info = self._describe(index)

    def _queue_family(self) -> tuple[int | None, int, bool]:
        """Its number, if one computes, the bits in its timestamps, and whether it draws too."""
        query = self.instance.vk.GetPhysicalDeviceQueueFamilyProperties
        families = listed(query, s.QueueFamilyProperties, self.handle)
        computing = [i for i, item in enumerate(families) if item.queueFlags & c.QUEUE_COMPUTE_BIT]
        drawing = [i for i in computing if families[i].queueFlags & c.QUEUE_GRAPHICS_BIT]
        if self.adopted is None:
            # NVIDIA gives a queue without graphics twice the shared memory on each core.
            fitting = sorted(computing, key=drawing.__contains__)
        elif self.adopted.queue_family is None:
            fitting = drawing
        else:
            fitting = [i for i in computing if i == self.adopted.queue_family]
        if not fitting:
            return None, 0, False
        return fitting[0], families[fitting[0]].timestampValidBits, fitting[0] in drawing

    def has(self, flag: str) -> bool:
        offered = bool(_member(self._flags, flag))
        return offered and (self.adopted is None or self.adopted.enables(flag))

    def property(self, name: str) -> Any:
        return _member(self._properties, name)

    def _describe(self, index: int) -> DeviceInfo:
        local = [h.size for h in self.memory_heaps if h.flags & c.MEMORY_HEAP_DEVICE_LOCAL_BIT]
        whole = sum(heap.size for heap in self.memory_heaps)
        driver = b"%s %s" % (self.property("driverName"), self.property("driverInfo"))
        return DeviceInfo(
            id="vulkan:adopted" if self.adopted else f"vulkan:{index}",
            uuid=str(uuid.UUID(bytes=bytes(self.property("deviceUUID")))),
            name=self.property("deviceName").decode(errors="replace"),
            vendor=quirks.vendor_name(self.property("vendorID")),
            api="vulkan",
            kind=self._kind(),
            driver=driver.decode(errors="replace").strip(),
            memory=whole if self.shares_memory() else max(local, default=0),
            features=tuple(sorted(map(str, self.features()))),
        )

    def _kind(self) -> str:
        return c.PHYSICAL_DEVICE_TYPES.get(self.property("deviceType"), "other")

    def shares_memory(self) -> bool:
        """Whether its heaps are all the host's memory, though it may call a small one its own."""
        return self._kind() in ("integrated", "software")

    def can_pin(self) -> bool:
        return _HOST_MEMORY in self._extensions and not self.adopted

    def budgets(self) -> list[int] | None:
        """The bytes that this process can still take from each heap, if the driver says."""
        if _MEMORY_BUDGET not in self._extensions:
            return None
        budget = s.PhysicalDeviceMemoryBudgetPropertiesEXT()
        head = chain(s.PhysicalDeviceMemoryProperties2(), budget)
        self.instance.vk.GetPhysicalDeviceMemoryProperties2(self.handle, ctypes.byref(head))
        return [most - used for most, used in zip(budget.heapBudget, budget.heapUsage, strict=True)]

    def _subgroup(self) -> int:
        """The size that subgroups can be held to, all full, or 0 if there is none."""
        needed = c.SUBGROUP_FEATURE_BASIC_BIT | c.SUBGROUP_FEATURE_SHUFFLE_BIT
        stages = self.property("subgroupSupportedStages")
        if self.property("subgroupSupportedOperations") & needed != needed:
            return 0
        smallest, largest = self.property("minSubgroupSize"), self.property("maxSubgroupSize")
        # A device with one size needs no pinning, and SPIR-V 1.6 promises full subgroups.
        is_new = self.property("apiVersion") >= c.API_VERSION_1_3
        may = self.adopted is not None and self.adopted.has_newest_version
        are_full = self.controls_subgroups or (may and is_new)
        is_known = self.pins_subgroups or smallest == largest
        if not (are_full and is_known and stages & c.SHADER_STAGE_COMPUTE_BIT):
            return 0
        return int(min(max(self.quirks.subgroup, smallest), largest))

    def _has_mapped_device_memory(self) -> bool:
        """Without a resizable BAR it is a window of 256 MiB, which the driver itself needs."""
        wanted = (
            c.MEMORY_PROPERTY_DEVICE_LOCAL_BIT
            | c.MEMORY_PROPERTY_HOST_VISIBLE_BIT
            | c.MEMORY_PROPERTY_HOST_COHERENT_BIT
        )
        return self.shares_memory() or any(
            kind.propertyFlags & wanted == wanted and self.memory_heaps[kind.heapIndex].size > 2**29
            for kind in self.memory_types
        )

    def features(self, without: Collection[Feature] = ()) -> frozenset[Feature]:
        have = {feature for feature, flags in FLAGS.items() if all(map(self.has, flags))}
        have.discard(Feature.SUBGROUPS)
        if self._subgroup():
            have.add(Feature.SUBGROUPS)
        accelerated = self.property("integerDotProduct4x8BitPackedSignedAccelerated")
        if not accelerated and self._kind() != "software":  # an emulated one is slower than none
            have.discard(Feature.INTEGER_DOT_PRODUCT)
        if self._has_mapped_device_memory():
            have.add(Feature.MAPPED_DEVICE_MEMORY)
        have -= {*without, *self.quirks.without}
        return frozenset(feature for feature in have if NEEDS.get(feature, set()) <= have)

    def _matrix_shapes(self, features: Collection[Feature]) -> tuple[MatrixShape, ...]:
        function = self.instance.vk.GetPhysicalDeviceCooperativeMatrixPropertiesKHR
        types = dict(c.COMPONENT_TYPES)
        if Feature.BFLOAT16_MATRIX in features:
            types[c.COMPONENT_TYPE_BFLOAT16_KHR] = "bfloat16"
        return tuple(
            MatrixShape(p.MSize, p.NSize, p.KSize, types[p.AType], types[p.CType])
            for p in listed(function, s.CooperativeMatrixPropertiesKHR, self.handle)
            if p.scope == c.SCOPE_SUBGROUP
            and not p.saturatingAccumulation
            and (p.AType, p.CType) == (p.BType, p.ResultType)
            and {p.AType, p.CType} <= types.keys()
        )

    def _registers(self) -> int:
        if self.fewest_waves:
            return int(self.property("vgprsPerSimd") // self.fewest_waves)
        return self.quirks.registers

    def _cores(self) -> int:
        """0 if the driver does not say."""
        if self._kind() == "software":
            return os.cpu_count() or 1
        units = ("shaderEngineCount", "shaderArraysPerEngineCount", "computeUnitsPerShaderArray")
        engines, arrays, per_array = map(self.property, units)
        return int(self.property("shaderSMCount") or engines * arrays * per_array)

    def capabilities(self, without: Collection[Feature]) -> Capabilities:
        features = self.features(without)
        addressed = Feature.DEVICE_ADDRESSES in features
        subgroup = self._subgroup() if Feature.SUBGROUPS in features else 0
        cores, has_matrices = self._cores(), Feature.COOPERATIVE_MATRIX in features
        return Capabilities(
            features=features,
            threads=self.property("maxComputeWorkGroupInvocations"),
            shared_memory=self.property("maxComputeSharedMemorySize"),
            buffers=_MOST_BUFFERS if addressed else Capabilities.buffers,
            binding_range=(
                self.largest_buffer if addressed else self.property("maxStorageBufferRange")
            ),
            subgroup=subgroup,
            registers=self._registers(),
            cores=cores or Capabilities.cores,
            counts_cores=bool(cores),
            unrolls=self._kind() != "software",
            matrix_shapes=self._matrix_shapes(features) if has_matrices else (),
        )

    def meets_floor(self) -> bool:
        floor = Capabilities()
        return bool(
            self.queue_family is not None
            and self.property("maxComputeWorkGroupInvocations") >= floor.threads
            and self.property("maxComputeSharedMemorySize") >= floor.shared_memory
            and self.property("maxPerStageDescriptorStorageBuffers") >= floor.buffers
        )

    def create_device(self, features: Collection[Feature], is_low: bool) -> tuple[int, bool]:
        """A logical device, and whether the driver puts its queue behind other programs'."""
        offered = [name for name in _GLOBAL_PRIORITY if name in self._extensions]
        if is_low and offered:
            with contextlib.suppress(DeviceError):  # a queue family need not have every priority
                return self._create_device(features, is_low, offered[0]), True
        return self._create_device(features, is_low, None), False

    def for_validation(self, features: Collection[Feature]) -> list[str]:
        """Older validation layers take a parameter that points to narrow elements for one."""
        return [
            flag for feature, flag in IN_UNIFORMS.items() if feature in features and self.has(flag)
        ]

    def _create_device(
        self, features: Collection[Feature], is_low: bool, global_priority: str | None
    ) -> int:
        """With only `features` enabled, so that validation catches any other."""
        statistics = ["pipelineExecutableInfo"] * self.has_statistics
        flags, extensions = requirements(features, *statistics, *self.for_validation(features))
        extensions += self._extensions & {_PORTABILITY_SUBSET, _MEMORY_BUDGET, _HOST_MEMORY}
        head, holders = feature_chain(extensions)
        for flag in flags:
            setattr(next(item for item in holders if hasattr(item, flag)), flag, True)
        queue = s.DeviceQueueCreateInfo(
            queueFamilyIndex=self.queue_family,
            queueCount=1,
            pQueuePriorities=array([0.0 if is_low else 1.0], "f32"),
        )
        if global_priority is not None:
            extensions.append(global_priority)
            low = s.DeviceQueueGlobalPriorityCreateInfo(globalPriority=c.QUEUE_GLOBAL_PRIORITY_LOW)
            chain(queue, low)
        info = s.DeviceCreateInfo(
            pNext=head,
            queueCreateInfoCount=1,
            pQueueCreateInfos=queue,
            enabledExtensionCount=len(extensions),
            ppEnabledExtensionNames=strings(extensions),
        )
        return create(self.instance.vk.CreateDevice, self.handle, info)


def physical_devices(instance: Instance) -> dict[int, bool]:
    """Each one's handle, and whether it has Vulkan 1.2."""
    found = {}
    for handle in listed(instance.vk.EnumeratePhysicalDevices, ctypes.c_void_p, instance.handle):
        basics = s.PhysicalDeviceProperties2()
        instance.vk.GetPhysicalDeviceProperties2(handle, ctypes.byref(basics))
        found[handle] = basics.properties.apiVersion >= c.API_VERSION_1_2
    return found


def adapters() -> list[Adapter]:
    """The devices that have Vulkan 1.2 and the floor. Raises DeviceError if there is no driver."""
    found: list[Adapter] = []
    with crashes.loading("Vulkan"):
        instance = shared_instance()
        for handle, is_recent in physical_devices(instance).items():
            if is_recent and (adapter := Adapter(instance, handle, len(found))).meets_floor():
                found.append(adapter)
    return found
