"""The Vulkan flags and extensions that stand behind each of our features."""

from collections.abc import Collection
from typing import Any

from anygpu.backends.base import Feature
from anygpu.backends.vulkan import structures as s
from anygpu.backends.vulkan.declare import chain

TIMELINE = "timelineSemaphore"

SIZE_CONTROL = "VK_EXT_subgroup_size_control"
_COOPERATIVE_MATRIX = "VK_KHR_cooperative_matrix"
_BFLOAT16 = "VK_KHR_shader_bfloat16"
DOT_PRODUCT = "VK_KHR_shader_integer_dot_product"
_STATISTICS = "VK_KHR_pipeline_executable_properties"

# The structure of feature flags that each extension adds.
FEATURE_STRUCTURES = {
    SIZE_CONTROL: s.PhysicalDeviceSubgroupSizeControlFeatures,
    _COOPERATIVE_MATRIX: s.PhysicalDeviceCooperativeMatrixFeaturesKHR,
    _BFLOAT16: s.PhysicalDeviceShaderBfloat16FeaturesKHR,
    DOT_PRODUCT: s.PhysicalDeviceShaderIntegerDotProductFeatures,
    _STATISTICS: s.PhysicalDevicePipelineExecutablePropertiesFeaturesKHR,
}

_STORAGE_16 = ("shaderInt16", "storageBuffer16BitAccess")
FULL_SUBGROUPS = ("subgroupSizeControl", "computeFullSubgroups")

IN_UNIFORMS = {
    Feature.INT8: "uniformAndStorageBuffer8BitAccess",
    Feature.INT16: "uniformAndStorageBuffer16BitAccess",
    Feature.FLOAT16: "uniformAndStorageBuffer16BitAccess",
}

# The Vulkan flags behind each of our features.
FLAGS = {
    Feature.FLOAT16: ("shaderFloat16", *_STORAGE_16),
    Feature.FLOAT64: ("shaderFloat64", "shaderInt64"),
    Feature.INT8: ("shaderInt8", "storageBuffer8BitAccess"),
    Feature.INT16: _STORAGE_16,
    Feature.INT64: ("shaderInt64",),
    Feature.INTEGER_DOT_PRODUCT: ("shaderIntegerDotProduct",),
    Feature.SUBGROUPS: FULL_SUBGROUPS,
    Feature.DEVICE_ADDRESSES: ("bufferDeviceAddress", "shaderInt64"),
    Feature.COOPERATIVE_MATRIX: (
        "cooperativeMatrix",
        "vulkanMemoryModel",
        "vulkanMemoryModelDeviceScope",
    ),
    Feature.BFLOAT16_MATRIX: ("shaderBFloat16Type", "shaderBFloat16CooperativeMatrix"),
}
NEEDS = {
    Feature.BFLOAT16_MATRIX: {Feature.COOPERATIVE_MATRIX, Feature.FLOAT16, Feature.SUBGROUPS},
    Feature.COOPERATIVE_MATRIX: {Feature.FLOAT16, Feature.SUBGROUPS},
    Feature.DEVICE_ADDRESSES: {Feature.INT64},
    Feature.FLOAT64: {Feature.INT64},
}


def feature_chain(extensions: Collection[str]) -> tuple[Any, list[Any]]:
    """The head of a chain of feature structures, and the structures that hold the flags."""
    head = s.PhysicalDeviceFeatures2()
    links = [s.PhysicalDeviceVulkan11Features(), s.PhysicalDeviceVulkan12Features()]
    links += [kind() for name, kind in FEATURE_STRUCTURES.items() if name in extensions]
    return chain(head, *links), [head.features, *links]


def requirements(features: Collection[Feature], *more: str) -> tuple[set[str], list[str]]:
    """The flags and the extensions to enable for these features, and for `more` flags."""
    flags = {TIMELINE, *more}.union(*(FLAGS.get(feature, ()) for feature in features))
    structures = FEATURE_STRUCTURES.items()
    return flags, [name for name, kind in structures if any(hasattr(kind, x) for x in flags)]
