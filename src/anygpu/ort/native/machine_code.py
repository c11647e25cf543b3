"""The two functions that the plug-in library consists of, for each processor."""

import enum
import struct
from typing import NamedTuple

CREATE = "CreateEpFactories"
RELEASE = "ReleaseEpFactory"
SLOT = "anygpu_create_factories"  # the pointer that CREATE jumps through
SLOT_BYTES = 8
FUNCTION_BYTES = 16

_X64_JMP_RIP_RELATIVE = b"\xff\x25"
_X64_XOR_EAX_EAX = b"\x31\xc0"
_X64_RET = b"\xc3"
_X64_INT3 = b"\xcc"

_ARM_INSTRUCTION_BYTES = 4
_ARM_LDR_X16_LITERAL = 0x58000010
_ARM_LITERAL_SHIFT = 5
_ARM_BR_X16 = 0xD61F0200
_ARM_MOV_X0_ZERO = 0xD2800000
_ARM_RET = 0xD65F03C0
_ARM_BRK = 0xD4200000


class Processor(enum.Enum):
    X64 = enum.auto()
    ARM64 = enum.auto()


class Code(NamedTuple):
    text: bytes
    functions: dict[str, int]  # the address of each


def _x64(distance: int) -> tuple[bytes, bytes]:
    jump = struct.Struct("<2si")
    create = jump.pack(_X64_JMP_RIP_RELATIVE, distance - jump.size)
    release = _X64_XOR_EAX_EAX + _X64_RET
    return create.ljust(FUNCTION_BYTES, _X64_INT3), release.ljust(FUNCTION_BYTES, _X64_INT3)


def _arm64(distance: int) -> tuple[bytes, bytes]:
    load = _ARM_LDR_X16_LITERAL | (distance // _ARM_INSTRUCTION_BYTES) << _ARM_LITERAL_SHIFT
    function = struct.Struct("<4I")
    return (
        function.pack(load, _ARM_BR_X16, _ARM_BRK, _ARM_BRK),
        function.pack(_ARM_MOV_X0_ZERO, _ARM_RET, _ARM_BRK, _ARM_BRK),
    )


def assemble(processor: Processor, address: int, slot: int) -> Code:
    """Code for `address`, with the slot after it. Both may move, so long as they move together.

    A jump leaves the arguments where they are, so one sequence serves every calling convention.
    """
    create, release = (_x64 if processor is Processor.X64 else _arm64)(slot - address)
    return Code(create + release, {CREATE: address, RELEASE: address + len(create)})
