"""Checks a custom kernel's SPIR-V against the device, since drivers need not, and may crash."""

import dataclasses
import enum
import math
import struct
from collections.abc import Iterator, Sequence

from anygpu.backends.base import Capabilities, Feature, Shader
from anygpu.backends.vulkan.adapter import Adapter
from anygpu.errors import CompileError, UnsupportedError


class _Op(enum.IntEnum):
    EXECUTION_MODE = 16
    CAPABILITY = 17
    TYPE_BOOL = 20
    TYPE_INT = 21
    TYPE_FLOAT = 22
    TYPE_VECTOR = 23
    TYPE_MATRIX = 24
    TYPE_ARRAY = 28
    TYPE_STRUCT = 30
    TYPE_POINTER = 32
    CONSTANT = 43
    VARIABLE = 59


_HEADER_WORDS = 5
_LOCAL_SIZE = 17
_WORKGROUP = 4
# Slang gathers plain globals into a buffer of this name, which nothing would be bound to.
_IMPLICIT_UNIFORMS = b"globalParams"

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
    5347: Feature.DEVICE_ADDRESSES,
    **dict.fromkeys((5345, 5346, 6022), Feature.COOPERATIVE_MATRIX),  # with its memory model
}
_SUBGROUP_CAPABILITIES = range(61, 69)  # in the order of VkSubgroupFeatureFlagBits
_FLOAT_ATOMICS = {5612, 5613, 5616, 6033, 6034, 6095}


def _instructions(code: bytes) -> Iterator[tuple[int, Sequence[int]]]:
    words, at = struct.unpack(f"<{len(code) // 4}I", code), _HEADER_WORDS
    while at < len(words):
        length = words[at] >> 16
        yield words[at] & 0xFFFF, words[at + 1 : at + length]
        at += length


def _shared_bytes(instructions: Sequence[tuple[int, Sequence[int]]]) -> int:
    sizes: dict[int, int] = {}  # of types, and of what pointers point at
    constants: dict[int, int] = {}
    total = 0
    for op, x in instructions:
        if op == _Op.CONSTANT:
            constants[x[1]] = x[2]
        elif op in (_Op.TYPE_BOOL, _Op.TYPE_INT, _Op.TYPE_FLOAT):
            sizes[x[0]] = 4 if op == _Op.TYPE_BOOL else x[1] // 8
        elif op in (_Op.TYPE_VECTOR, _Op.TYPE_MATRIX, _Op.TYPE_ARRAY):
            count = constants.get(x[2], 1) if op == _Op.TYPE_ARRAY else x[2]
            sizes[x[0]] = sizes.get(x[1], 0) * count
        elif op == _Op.TYPE_STRUCT:
            sizes[x[0]] = sum(sizes.get(member, 0) for member in x[1:])
        elif op == _Op.TYPE_POINTER:
            sizes[x[0]] = sizes.get(x[2], 0)
        elif op == _Op.VARIABLE and x[2] == _WORKGROUP:
            total += sizes[x[0]]
    return total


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
    name, instructions = f"the kernel {shader.custom!r}", list(_instructions(code))
    group: Sequence[int] = ()
    for op, x in instructions:
        if op == _Op.CAPABILITY and (lack := _lacking(x[0], adapter, device)):
            raise UnsupportedError(f"{name} needs {lack}, which is not available on this device")
        if op == _Op.EXECUTION_MODE and x[1] == _LOCAL_SIZE:
            group = x[2:]
    if _IMPLICIT_UNIFORMS in code:
        raise CompileError(
            f"{name} has a global that nothing sets: make it `static`, `groupshared` or `uniform`"
        )
    if not group:
        raise UnsupportedError(f"{name} must have a constant number of threads")

    threads, shared = math.prod(group), _shared_bytes(instructions)
    most = list(adapter.property("maxComputeWorkGroupSize"))
    if threads > device.threads or any(n > limit for n, limit in zip(group, most, strict=True)):
        raise UnsupportedError(
            f"{name} has groups of {list(group)} threads, and the device allows {most} along the "
            f"axes and {device.threads} in all"
        )
    if shared > device.shared_memory:
        raise UnsupportedError(
            f"{name} has {shared:,} bytes of shared memory, and the device {device.shared_memory:,}"
        )
    # Vulkan pins the size of subgroups only where they tile the group's first axis.
    largest = shader.subgroup * adapter.property("maxComputeWorkgroupSubgroups")
    pinned = threads <= largest and group[0] % shader.subgroup == 0
    return shader if pinned else dataclasses.replace(shader, subgroup=0)
