"""Build a Direct3D 12 for Wine that executes Shader Model 6.0, from Debian's newest vkd3d."""

import os
import re
import shutil
import struct
import tempfile
from pathlib import Path

import debian
import system
from environment import CACHE, build_once, require

HOME = CACHE / "vkd3d"
SOURCE = Path(__file__).with_suffix(".c")
# No release of Debian has one that translates our DXIL.
SUITE, PACKAGES = "sid", ("libvkd3d1", "libvkd3d-headers")
TOOLS = ("wine64-tools", "libwine-dev", "libvulkan-dev", "g++")
# Programs import the first two by their numbers.
EXPORTS = """
101 stdcall D3D12CreateDevice(ptr long ptr ptr)
102 stdcall D3D12GetDebugInterface(ptr ptr)
@ stdcall D3D12GetInterface(ptr ptr ptr)
@ stdcall D3D12SerializeRootSignature(ptr long ptr ptr)
@ stdcall D3D12SerializeVersionedRootSignature(ptr ptr ptr)
"""
# SlangPy opens nothing below this level, for which lavapipe lacks only what we do not use.
VARIABLES = {"VKD3D_CAPS_OVERRIDE": "feature_level=12.0,resource_binding_tier=3"}
VARIABLES["VKD3D_DEBUG"] = os.environ.get("VKD3D_DEBUG", "err")

_DEBIAN_12_GLIBC = 36
_C23_PREFIX = b"__isoc23_"
_SHT_DYNSYM, _SHT_GNU_VERNEED = 11, 0x6FFFFFFE
_SECTION_BYTES, _SYMBOL_BYTES, _VERSION_BYTES = 64, 24, 16


def for_older_glibc(library: Path) -> None:
    """Have it ask for `strtol` and its kin in place of their C23 forms, and for old versions."""
    elf = bytearray(library.read_bytes())
    table, count = struct.unpack_from("<40xQ12xH", elf)
    headers = [
        struct.unpack_from("<4xI16xQQII", elf, table + _SECTION_BYTES * i) for i in range(count)
    ]
    sections = {kind: rest for kind, *rest in headers}
    start, size, link, _ = sections[_SHT_DYNSYM]
    strings = headers[link][1]

    def name_at(place: int) -> tuple[int, bytes]:
        (offset,) = struct.unpack_from("<I", elf, place)
        return offset, bytes(elf[strings + offset : elf.index(0, strings + offset)])

    for symbol in range(start, start + size, _SYMBOL_BYTES):
        offset, name = name_at(symbol)
        if name.startswith(_C23_PREFIX):
            struct.pack_into("<I", elf, symbol, offset + len(_C23_PREFIX))

    needed, _, _, files = sections[_SHT_GNU_VERNEED]
    versions = {}  # the name at each place
    for _ in range(files):
        count, first, following = struct.unpack_from("<2xH4xII", elf, needed)
        for place in range(needed + first, needed + first + _VERSION_BYTES * count, _VERSION_BYTES):
            versions[place] = name_at(place + 8)[1]
        needed += following
    oldest = next(place for place, name in versions.items() if name == b"GLIBC_2.2.5")
    for place, name in versions.items():
        if (minor := re.match(rb"GLIBC_2\.(\d+)", name)) and int(minor[1]) > _DEBIAN_12_GLIBC:
            for field in (0, 8):  # the hash and the name
                elf[place + field : place + field + 4] = elf[oldest + field : oldest + field + 4]
    library.write_bytes(elf)


def build() -> None:
    system.install(TOOLS, "Wine's tools, to build its Direct3D 12")
    HOME.mkdir(parents=True)
    with tempfile.TemporaryDirectory() as name:
        root = Path(name)
        debian.unpack(root, SUITE, PACKAGES)
        libraries = [
            Path(shutil.copy(x, HOME)) for x in (root / debian.LIBRARIES).glob("libvkd3d*.so.1")
        ]
        for library in libraries:
            for_older_glibc(library)
        (root / "d3d12.spec").write_text(EXPORTS)
        require(
            *("/usr/lib/wine/winegcc", "-m64", "-shared", "-w", "-o", HOME / "d3d12.dll"),
            *(root / "d3d12.spec", SOURCE, f"-I{root}/usr/include/vkd3d", f"-L{HOME}"),
            f"-Wl,--no-as-needed,-rpath,{HOME}" + "".join(f",-l:{x.name}" for x in libraries),
        )


def install(wine_prefix: Path) -> None:
    """In place of Wine's own, which stops at Shader Model 5.1. Wine loads it despite its name."""
    build_once(HOME, (SUITE, PACKAGES, EXPORTS, SOURCE.read_text()), build)
    shutil.copy(HOME / "d3d12.dll.so", wine_prefix / "drive_c/windows/system32/d3d12.dll")
