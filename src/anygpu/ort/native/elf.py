"""The plug-in library as a 64-bit ELF shared object, for Linux."""

import struct

from anygpu.ort.native.machine_code import FUNCTION_BYTES, SLOT, SLOT_BYTES, Processor, assemble
from anygpu.ort.native.records import PackedStruct, joined, string_table

_HEADER = PackedStruct(
    "4s magic; B ei_class ei_data ei_version ei_osabi; Q ei_pad; H e_type e_machine; I e_version;"
    "Q e_entry e_phoff e_shoff; I e_flags;"
    "H e_ehsize e_phentsize e_phnum e_shentsize e_shnum e_shstrndx"
)
_SEGMENT = PackedStruct("I p_type p_flags; Q p_offset p_vaddr p_paddr p_filesz p_memsz p_align")
_SYMBOL = PackedStruct("I st_name; B st_info st_other; H st_shndx; Q st_value st_size")
_DYNAMIC = PackedStruct("Q d_tag d_val")
_HASH = PackedStruct("I nbucket nchain bucket")

_MAGIC = b"\x7fELF"
_ELFCLASS64, _ELFDATA2LSB, _EV_CURRENT, _ET_DYN = 2, 1, 1, 3
_EM = {Processor.X64: 62, Processor.ARM64: 183}
_PT_LOAD, _PT_DYNAMIC, _PT_GNU_STACK = 1, 2, 0x6474E551
_PF_X, _PF_W, _PF_R = 1, 2, 4
_DT_NULL, _DT_HASH, _DT_STRTAB, _DT_SYMTAB, _DT_STRSZ, _DT_SYMENT = 0, 4, 5, 6, 10, 11
_STB_GLOBAL, _BINDING_SHIFT = 1, 4
_STT_OBJECT, _STT_FUNC = 1, 2
_STN_UNDEF = 0
# There are no sections. A loader only asks that a symbol is neither undefined nor absolute.
_SOME_SECTION = 1

# Offsets in the file. Those before the slot's are also addresses.
_SYMBOLS_AT, _HASH_AT, _STRINGS_AT, _CODE_AT = 0x140, 0x1C0, 0x200, 0x280
_SLOT_AT, _DYNAMIC_AT = 0x300, 0x310
# What is writable is mapped this much further on, to be on a page of its own on any kernel.
_LARGEST_PAGE = 0x10000


def _segment(kind: int, flags: int, offset: int, size: int, alignment: int) -> bytes:
    address = offset + _LARGEST_PAGE if offset >= _SLOT_AT else offset
    return _SEGMENT(
        p_type=kind,
        p_flags=flags,
        p_offset=offset,
        p_vaddr=address,
        p_filesz=size,
        p_memsz=size,
        p_align=alignment,
    )


def _symbol(name: int, kind: int, address: int, size: int) -> bytes:
    info = _STB_GLOBAL << _BINDING_SHIFT | kind
    return _SYMBOL(
        st_name=name, st_info=info, st_shndx=_SOME_SECTION, st_value=address, st_size=size
    )


def _hash_table(symbols: int) -> bytes:
    """With one bucket, every name leads to the same chain, from the last symbol to the first."""
    chain = [_STN_UNDEF, *range(symbols - 1)]
    head = _HASH(nbucket=1, nchain=symbols, bucket=symbols - 1)
    return head + struct.pack(f"<{symbols}I", *chain)


def _headers(processor: Processor, dynamic_size: int) -> bytes:
    data_size = _DYNAMIC_AT + dynamic_size - _SLOT_AT
    segments = [
        _segment(_PT_LOAD, _PF_R | _PF_X, 0, _SLOT_AT, _LARGEST_PAGE),
        _segment(_PT_LOAD, _PF_R | _PF_W, _SLOT_AT, data_size, _LARGEST_PAGE),
        _segment(_PT_DYNAMIC, _PF_R | _PF_W, _DYNAMIC_AT, dynamic_size, _DYNAMIC.size),
        # Without this, the loader would make every thread's stack executable.
        _SEGMENT(p_type=_PT_GNU_STACK, p_flags=_PF_R | _PF_W),
    ]
    header = _HEADER(
        magic=_MAGIC,
        ei_class=_ELFCLASS64,
        ei_data=_ELFDATA2LSB,
        ei_version=_EV_CURRENT,
        e_type=_ET_DYN,
        e_machine=_EM[processor],
        e_version=_EV_CURRENT,
        e_phoff=_HEADER.size,
        e_ehsize=_HEADER.size,
        e_phentsize=_SEGMENT.size,
        e_phnum=len(segments),
    )
    return header + b"".join(segments)


def image(processor: Processor) -> bytes:
    slot = _SLOT_AT + _LARGEST_PAGE
    text, functions = assemble(processor, _CODE_AT, slot)
    strings, names = string_table(["", *functions, SLOT], start=0)
    symbols = [
        _SYMBOL(),
        *(_symbol(names[name], _STT_FUNC, at, FUNCTION_BYTES) for name, at in functions.items()),
        _symbol(names[SLOT], _STT_OBJECT, slot, SLOT_BYTES),
    ]
    entries = {
        _DT_HASH: _HASH_AT,
        _DT_STRTAB: _STRINGS_AT,
        _DT_STRSZ: len(strings),
        _DT_SYMTAB: _SYMBOLS_AT,
        _DT_SYMENT: _SYMBOL.size,
        _DT_NULL: 0,
    }
    dynamic = b"".join(_DYNAMIC(d_tag=tag, d_val=value) for tag, value in entries.items())
    return joined(
        {
            0: _headers(processor, len(dynamic)),
            _SYMBOLS_AT: b"".join(symbols),
            _HASH_AT: _hash_table(len(symbols)),
            _STRINGS_AT: strings,
            _CODE_AT: text,
            _SLOT_AT: bytes(SLOT_BYTES),
            _DYNAMIC_AT: dynamic,
        }
    )
