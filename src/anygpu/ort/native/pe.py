"""The plug-in library as a PE32+ DLL, for Windows."""

import struct
from typing import NamedTuple

from anygpu.ort.native.machine_code import SLOT, SLOT_BYTES, Processor, assemble
from anygpu.ort.native.records import PackedStruct, joined, string_table

_DOS_HEADER = PackedStruct("60s e_magic; I e_lfanew")
_FILE_HEADER = PackedStruct(
    "4s Signature; H Machine NumberOfSections; I TimeDateStamp PointerToSymbolTable "
    "NumberOfSymbols; H SizeOfOptionalHeader Characteristics"
)
_OPTIONAL_HEADER = PackedStruct(
    "H Magic; B MajorLinkerVersion MinorLinkerVersion; I SizeOfCode SizeOfInitializedData "
    "SizeOfUninitializedData AddressOfEntryPoint BaseOfCode; Q ImageBase; I SectionAlignment "
    "FileAlignment; H MajorOperatingSystemVersion MinorOperatingSystemVersion MajorImageVersion "
    "MinorImageVersion MajorSubsystemVersion MinorSubsystemVersion; I Win32VersionValue "
    "SizeOfImage SizeOfHeaders CheckSum; H Subsystem DllCharacteristics; Q SizeOfStackReserve "
    "SizeOfStackCommit SizeOfHeapReserve SizeOfHeapCommit; I LoaderFlags NumberOfRvaAndSizes"
)
_DATA_DIRECTORY = PackedStruct("I VirtualAddress Size")
_SECTION_HEADER = PackedStruct(
    "8s Name; I VirtualSize VirtualAddress SizeOfRawData PointerToRawData PointerToRelocations "
    "PointerToLinenumbers; H NumberOfRelocations NumberOfLinenumbers; I Characteristics"
)
_EXPORT_DIRECTORY = PackedStruct(
    "I Characteristics TimeDateStamp; H MajorVersion MinorVersion; I Name Base NumberOfFunctions "
    "NumberOfNames AddressOfFunctions AddressOfNames AddressOfNameOrdinals"
)
_RELOCATION_BLOCK = PackedStruct("I VirtualAddress SizeOfBlock; H FirstEntry SecondEntry")

_DOS_SIGNATURE, _NT_SIGNATURE, _PE32_PLUS = b"MZ", b"PE\0\0", 0x20B
_MACHINE = {Processor.X64: 0x8664, Processor.ARM64: 0xAA64}
_FILE_EXECUTABLE_IMAGE, _FILE_LARGE_ADDRESS_AWARE, _FILE_DLL = 0x2, 0x20, 0x2000
_HIGH_ENTROPY_VA, _DYNAMIC_BASE, _NX_COMPAT = 0x20, 0x40, 0x100
_SUBSYSTEM_WINDOWS_GUI = 2
_WINDOWS_8_MAJOR, _WINDOWS_8_MINOR = 6, 2  # the oldest version that an Arm64 image may ask for
_DIRECTORY_EXPORT, _DIRECTORY_BASERELOC, _DIRECTORIES = 0, 5, 16
_SCN_CODE, _SCN_INITIALIZED_DATA, _SCN_DISCARDABLE = 0x20, 0x40, 0x2000000
_SCN_EXECUTE, _SCN_READ, _SCN_WRITE = 0x20000000, 0x40000000, 0x80000000
_SCN_CONSTANTS = _SCN_INITIALIZED_DATA | _SCN_READ
_FIRST_ORDINAL = 1
_USUAL_DLL_BASE = 0x180000000

# Each section takes one page in memory and one block in the file.
_PAGE, _BLOCK = 0x1000, 0x200
_HEADER_BYTES = 2 * _BLOCK
_CODE_AT, _EXPORTS_AT, _SLOT_AT, _RELOCATIONS_AT, _END = range(_PAGE, 6 * _PAGE, _PAGE)
_NAME = "anygpu_provider.dll"


class _Section(NamedTuple):
    name: bytes
    address: int
    flags: int
    data: bytes


def _exports(addresses: dict[str, int]) -> bytes:
    names = sorted(addresses)  # the loader bisects them
    pointers, ordinals = struct.Struct(f"<{len(names)}I"), struct.Struct(f"<{len(names)}H")
    functions_at = _EXPORTS_AT + _EXPORT_DIRECTORY.size
    names_at = functions_at + pointers.size
    ordinals_at = names_at + pointers.size
    strings, places = string_table([_NAME, *names], start=ordinals_at + ordinals.size)
    directory = _EXPORT_DIRECTORY(
        Name=places[_NAME],
        Base=_FIRST_ORDINAL,
        NumberOfFunctions=len(names),
        NumberOfNames=len(names),
        AddressOfFunctions=functions_at,
        AddressOfNames=names_at,
        AddressOfNameOrdinals=ordinals_at,
    )
    return (
        directory
        + pointers.pack(*(addresses[name] for name in names))
        + pointers.pack(*(places[name] for name in names))
        + ordinals.pack(*range(len(names)))
        + strings
    )


def _optional_header(sections: int, directories: dict[int, _Section]) -> bytes:
    header = _OPTIONAL_HEADER(
        Magic=_PE32_PLUS,
        SizeOfCode=_BLOCK,
        SizeOfInitializedData=(sections - 1) * _BLOCK,
        BaseOfCode=_CODE_AT,
        ImageBase=_USUAL_DLL_BASE,
        SectionAlignment=_PAGE,
        FileAlignment=_BLOCK,
        MajorOperatingSystemVersion=_WINDOWS_8_MAJOR,
        MinorOperatingSystemVersion=_WINDOWS_8_MINOR,
        MajorSubsystemVersion=_WINDOWS_8_MAJOR,
        MinorSubsystemVersion=_WINDOWS_8_MINOR,
        SizeOfImage=_END,
        SizeOfHeaders=_HEADER_BYTES,
        Subsystem=_SUBSYSTEM_WINDOWS_GUI,
        DllCharacteristics=_HIGH_ENTROPY_VA | _DYNAMIC_BASE | _NX_COMPAT,
        NumberOfRvaAndSizes=_DIRECTORIES,
    )
    entries = [_DATA_DIRECTORY()] * _DIRECTORIES
    for index, section in directories.items():
        entries[index] = _DATA_DIRECTORY(VirtualAddress=section.address, Size=len(section.data))
    return header + b"".join(entries)


def _file(processor: Processor, sections: list[_Section], optional_header: bytes) -> bytes:
    headers = _DOS_HEADER(e_magic=_DOS_SIGNATURE, e_lfanew=_DOS_HEADER.size)
    headers += _FILE_HEADER(
        Signature=_NT_SIGNATURE,
        Machine=_MACHINE[processor],
        NumberOfSections=len(sections),
        SizeOfOptionalHeader=len(optional_header),
        Characteristics=_FILE_EXECUTABLE_IMAGE | _FILE_LARGE_ADDRESS_AWARE | _FILE_DLL,
    )
    headers += optional_header
    blocks = {}
    for index, section in enumerate(sections):
        offset = _HEADER_BYTES + index * _BLOCK
        blocks[offset] = section.data.ljust(_BLOCK, b"\0")
        headers += _SECTION_HEADER(
            Name=section.name,
            VirtualSize=len(section.data),
            VirtualAddress=section.address,
            SizeOfRawData=_BLOCK,
            PointerToRawData=offset,
            Characteristics=section.flags,
        )
    return joined({0: headers, **blocks})


def image(processor: Processor) -> bytes:
    text, functions = assemble(processor, _CODE_AT, _SLOT_AT)
    code = _Section(b".text", _CODE_AT, _SCN_CODE | _SCN_READ | _SCN_EXECUTE, text)
    table = _exports(functions | {SLOT: _SLOT_AT})
    exports = _Section(b".rdata", _EXPORTS_AT, _SCN_CONSTANTS, table)
    slot = _Section(b".data", _SLOT_AT, _SCN_CONSTANTS | _SCN_WRITE, bytes(SLOT_BYTES))
    # Nothing needs relocating, but a policy of mandatory ASLR may refuse an image with no table.
    padding = _RELOCATION_BLOCK(VirtualAddress=_CODE_AT, SizeOfBlock=_RELOCATION_BLOCK.size)
    relocations = _Section(b".reloc", _RELOCATIONS_AT, _SCN_CONSTANTS | _SCN_DISCARDABLE, padding)

    sections = [code, exports, slot, relocations]
    directories = {_DIRECTORY_EXPORT: exports, _DIRECTORY_BASERELOC: relocations}
    return _file(processor, sections, _optional_header(len(sections), directories))
