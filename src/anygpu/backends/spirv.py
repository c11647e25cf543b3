"""Reads SPIR-V, for what a kernel asks of any API's device, and amends what Slang writes."""

import enum
import math
import struct
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import TypeAlias

from anygpu.backends.base import Capabilities, Shader
from anygpu.errors import CompileError, UnsupportedError


class _Op(enum.IntEnum):
    MEMORY_MODEL = 14
    ENTRY_POINT = 15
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
    FUNCTION = 54
    VARIABLE = 59
    LOAD = 61
    STORE = 62
    CONTROL_BARRIER = 224
    MEMORY_BARRIER = 225
    MATRIX_LOAD = 4457
    MATRIX_STORE = 4458


class FloatMode(enum.Enum):
    """By their names in SPIR-V, with the numbers of the execution mode and of its capability."""

    DenormPreserve = 4459, 4464
    SignedZeroInfNanPreserve = 4461, 4466
    RoundingModeRTE = 4462, 4467


FloatModes: TypeAlias = Sequence[tuple[FloatMode, int]]  # each with a width of float
# For floats of each width, the modes that a kernel which uses them declares, and for what widths.
FloatControls: TypeAlias = Mapping[int, FloatModes]

_HEADER_WORDS, _BOUND_WORD = 5, 3
_LOCAL_SIZE = 17
_WORKGROUP = 4
_VULKAN_MEMORY_MODEL = 3
_NON_PRIVATE_POINTER = 0x20
_ACQUIRE_RELEASE, _MAKE_AVAILABLE, _MAKE_VISIBLE = 0x8, 0x2000, 0x4000
# Which operands of an access are its pointer and its flags.
_ACCESSES = {_Op.LOAD: (2, 3), _Op.STORE: (0, 2), _Op.MATRIX_LOAD: (2, 5), _Op.MATRIX_STORE: (0, 4)}
# The capabilities for narrow types in uniform and storage buffers, and in storage buffers alone.
_STORAGE_ONLY = {4434: 4433, 4449: 4448}
FLOAT_WIDTHS = {1: 32, 9: 16, 10: 64}  # by the capabilities Shader, Float16 and Float64
# Slang gathers plain globals into a buffer of this name, which nothing would be bound to.
_IMPLICIT_UNIFORMS = b"globalParams"

_Instruction: TypeAlias = tuple[int, Sequence[int]]


def _instructions(code: bytes) -> Iterator[_Instruction]:
    words, at = struct.unpack(f"<{len(code) // 4}I", code), _HEADER_WORDS
    while at < len(words):
        length = words[at] >> 16
        yield words[at] & 0xFFFF, words[at + 1 : at + length]
        at += length


def _shared_bytes(instructions: Sequence[_Instruction]) -> int:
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


def capabilities(code: bytes) -> list[int]:
    return [x[0] for op, x in _instructions(code) if op == _Op.CAPABILITY]


def _encoded(op: int, *operands: int) -> bytes:
    return struct.pack(f"<HH{len(operands)}I", op, 1 + len(operands), *operands)


def with_float_controls(code: bytes, controls: FloatControls) -> bytes:
    start = end = 4 * _HEADER_WORDS
    modes: list[tuple[FloatMode, int]] = []
    for op, x in _instructions(code):
        end += 4 * (1 + len(x))
        if op == _Op.CAPABILITY:
            modes += controls.get(FLOAT_WIDTHS.get(x[0], 0), ())
        elif op == _Op.ENTRY_POINT:
            needs = dict.fromkeys(_encoded(_Op.CAPABILITY, mode.value[1]) for mode, _ in modes)
            declared = (_encoded(_Op.EXECUTION_MODE, x[1], k.value[0], n) for k, n in modes)
            return b"".join([code[:start], *needs, code[start:end], *declared, code[end:]])
    return code


def _sharing_memory(listed: list[_Instruction], bound: int) -> tuple[list[_Instruction], int]:
    """Under Vulkan's memory model, a barrier orders only the accesses that are non-private, and
    shows them to other threads only if it says so. Also returns the new bound of the ids."""
    types = {x[0] for op, x in listed if op == _Op.TYPE_POINTER and x[1] == _WORKGROUP}
    body = next(at for at, (op, _) in enumerate(listed) if op == _Op.FUNCTION)
    head = listed[:body]
    shared = {x[1] for op, x in head if op == _Op.VARIABLE and x[0] in types}
    shared |= {x[1] for _, x in listed[body:] if x and x[0] in types}
    constants = {x[1]: (x[0], x[2]) for op, x in head if op == _Op.CONSTANT}
    stronger: dict[int, int] = {}  # the ids of barriers' semantics

    def amended(op: int, x: Sequence[int]) -> _Instruction:
        if op in _ACCESSES and x[_ACCESSES[_Op(op)][0]] in shared:
            at = _ACCESSES[_Op(op)][1]
            return op, [*x[:at], sum(x[at : at + 1]) | _NON_PRIVATE_POINTER, *x[at + 1 :]]
        if op in (_Op.CONTROL_BARRIER, _Op.MEMORY_BARRIER):
            kind, semantics = constants.get(x[-1], (0, 0))
            if semantics & _ACQUIRE_RELEASE and x[-1] not in stronger:
                stronger[x[-1]] = bound + len(stronger)
                semantics |= _MAKE_AVAILABLE | _MAKE_VISIBLE
                head.append((_Op.CONSTANT, [kind, stronger[x[-1]], semantics]))
            return op, [*x[:-1], stronger.get(x[-1], x[-1])]
        return op, x

    functions = [amended(*each) for each in listed[body:]]
    return head + functions, bound + len(stronger)


def _in_storage_only(listed: Iterable[_Instruction]) -> Iterator[_Instruction]:
    """Slang asks for narrow types in uniform buffers, which no kernel has and Adreno lacks."""
    for op, x in listed:
        yield op, [_STORAGE_ONLY.get(x[0], x[0])] if op == _Op.CAPABILITY else x


def amended(code: bytes) -> bytes:
    """What Slang should have written, for any device."""
    header = list(struct.unpack_from(f"<{_HEADER_WORDS}I", code))
    listed = list(_in_storage_only(_instructions(code)))
    if any(op == _Op.MEMORY_MODEL and x[1] == _VULKAN_MEMORY_MODEL for op, x in listed):
        listed, header[_BOUND_WORD] = _sharing_memory(listed, header[_BOUND_WORD])
    words = (_encoded(op, *x) for op, x in listed)
    return b"".join([struct.pack(f"<{_HEADER_WORDS}I", *header), *words])


def checked_group(
    shader: Shader, code: bytes, device: Capabilities, most: Sequence[int]
) -> Sequence[int]:
    """A custom kernel's threads along each axis, of which the device allows `most`."""
    name, instructions = f"the kernel {shader.custom!r}", list(_instructions(code))
    modes = (x for op, x in instructions if op == _Op.EXECUTION_MODE)
    group = next((x[2:] for x in modes if x[1] == _LOCAL_SIZE), ())
    if _IMPLICIT_UNIFORMS in code:
        raise CompileError(
            f"{name} has a global that nothing sets: make it `static`, `groupshared` or `uniform`"
        )
    if not group:
        raise UnsupportedError(f"{name} must have a constant number of threads")

    threads, shared = math.prod(group), _shared_bytes(instructions)
    if threads > device.threads or any(n > limit for n, limit in zip(group, most, strict=True)):
        raise UnsupportedError(
            f"{name} has groups of {list(group)} threads, and the device allows {most} along the "
            f"axes and {device.threads} in all"
        )
    if shared > device.shared_memory:
        raise UnsupportedError(
            f"{name} has {shared:,} bytes of shared memory, and the device {device.shared_memory:,}"
        )
    return group
