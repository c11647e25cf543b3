"""What a kernel asks of a device, as its SPIR-V says, which can be made for any API's."""

import enum
import math
import struct
from collections.abc import Collection, Iterator, Sequence

from anygpu.backends.base import Capabilities, Shader
from anygpu.errors import CompileError, UnsupportedError


class _Op(enum.IntEnum):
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
    VARIABLE = 59


_HEADER_WORDS = 5
_LOCAL_SIZE = 17
_WORKGROUP = 4
_FLOAT_WIDTHS = {1: 32, 9: 16, 10: 64}  # by the capabilities Shader, Float16 and Float64
_IEEE_CAPABILITY, _IEEE_MODE = 4466, 4461  # both are called SignedZeroInfNanPreserve
# Slang gathers plain globals into a buffer of this name, which nothing would be bound to.
_IMPLICIT_UNIFORMS = b"globalParams"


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


def capabilities(code: bytes) -> list[int]:
    return [x[0] for op, x in _instructions(code) if op == _Op.CAPABILITY]


def _encoded(op: _Op, *operands: int) -> bytes:
    return struct.pack(f"<HH{len(operands)}I", op, 1 + len(operands), *operands)


def keeping_ieee(code: bytes, widths: Collection[int]) -> bytes:
    """Forbids a driver to assume that floats of these widths are never NaN, infinite or -0.

    NVIDIA's, for one, would turn `a < b ? b : a` into a maximum that drops a NaN.
    """
    start = end = 4 * _HEADER_WORDS
    used = []
    for op, x in _instructions(code):
        end += 4 * (1 + len(x))
        if op == _Op.CAPABILITY and _FLOAT_WIDTHS.get(x[0], 0) in widths:
            used.append(_FLOAT_WIDTHS[x[0]])
        elif op == _Op.ENTRY_POINT and used:
            modes = (_encoded(_Op.EXECUTION_MODE, x[1], _IEEE_MODE, width) for width in used)
            capability = _encoded(_Op.CAPABILITY, _IEEE_CAPABILITY)
            return b"".join([code[:start], capability, code[start:end], *modes, code[end:]])
    return code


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
