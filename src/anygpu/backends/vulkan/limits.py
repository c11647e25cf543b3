"""Checks a custom kernel's SPIR-V against the device, since drivers need not, and may crash."""

import dataclasses
import math

from anygpu.backends import spirv
from anygpu.backends.base import Capabilities, Feature, Shader
from anygpu.backends.vulkan.adapter import Adapter
from anygpu.errors import UnsupportedError

# The capabilities of SPIR-V that a kernel may declare, and what each needs.
_CAPABILITIES = {
    0: None,  # Matrix
    1: None,  # Shader
    9: Feature.FLOAT16,
    10: Feature.FLOAT64,
    11: Feature.INT64,
    22: Feature.INT16,
    39: Feature.INT8,
    **dict.fromkeys((4433, 4434), Feature.INT16),  # 16-bit access
    **dict.fromkeys((4448, 4449), Feature.INT8),  # 8-bit access
    **dict.fromkeys(range(6016, 6020), Feature.INTEGER_DOT_PRODUCT),
    5347: Feature.DEVICE_ADDRESSES,
    **dict.fromkeys((5345, 5346, 6022), Feature.COOPERATIVE_MATRIX),  # with its memory model
    **dict.fromkeys((5116, 5118), Feature.BFLOAT16_MATRIX),
}
_SUBGROUP_CAPABILITIES = range(61, 69)  # in the order of VkSubgroupFeatureFlagBits
_FLOAT_ATOMICS = {5612, 5613, 5616, 6033, 6034, 6095}


def _lacking(capability: int, adapter: Adapter, device: Capabilities) -> str | None:
    if capability in _SUBGROUP_CAPABILITIES:
        bit = 1 << _SUBGROUP_CAPABILITIES.index(capability)
        offered = device.subgroup and adapter.property("subgroupSupportedOperations") & bit
        return None if offered else "a kind of subgroup operation"
    if capability not in _CAPABILITIES:
        return (
            "float atomics" if capability in _FLOAT_ATOMICS else f"SPIR-V capability {capability}"
        )
    feature = _CAPABILITIES[capability]
    implied = (feature is Feature.INT16 and Feature.FLOAT16 in device.features) or (
        feature is Feature.INT64 and {Feature.DEVICE_ADDRESSES, Feature.FLOAT64} & device.features
    )
    return None if implied or feature in device.features else feature


def fitted(shader: Shader, code: bytes, adapter: Adapter, device: Capabilities) -> Shader:
    """`shader` as the device can run it. Raises UnsupportedError if it cannot."""
    for capability in spirv.capabilities(code):
        if lack := _lacking(capability, adapter, device):
            raise UnsupportedError(
                f"the kernel {shader.custom!r} needs {lack}, which is not available on this device"
            )
    most = list(adapter.property("maxComputeWorkGroupSize"))
    group = spirv.checked_group(shader, code, device, most)
    # Vulkan pins the size of subgroups only where they tile the group's first axis.
    largest = shader.subgroup * adapter.property("maxComputeWorkgroupSubgroups")
    pinned = math.prod(group) <= largest and group[0] % shader.subgroup == 0
    return shader if pinned else dataclasses.replace(shader, subgroup=0)
