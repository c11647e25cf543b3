"""Run a program on another vendor's Vulkan driver: `python scripts/vendors.py GPU PROGRAM...`.

The drivers are Mesa's, on its stand-ins for the kernel's. They describe the GPU, compile for it
and give their statistics, but they execute nothing. It needs Debian on x86-64, and keeps what it
builds in .cache/vendors.
"""

import fcntl
import os
import platform
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import NamedTuple

import debian
import system
from environment import CACHE, build_once, require

HOME = CACHE / "vendors"
LIBRARIES = HOME / debian.LIBRARIES
SUITE = "trixie-backports"
PACKAGES = ("mesa-vulkan-drivers", "mesa-drm-shim", "libvulkan1", "libdrm-dev")


class Vendor(NamedTuple):
    driver: str
    shim: str
    variable: str | None  # that tells the shim which model to be
    models: tuple[str, ...]


VENDORS = {
    "amd": Vendor(
        "radeon", "amdgpu", "AMDGPU_GPU_ID", ("navi31", "gfx1201", "phoenix", "navi21", "vega10")
    ),
    "intel": Vendor("intel", "intel", "INTEL_STUB_GPU_PLATFORM", ("dg2", "bmg", "lnl", "tgl")),
    "adreno": Vendor("freedreno", "freedreno", "FD_GPU_ID", ("750",)),
    "apple": Vendor("asahi", "asahi", None, ("m1",)),
}
GPUS = [f"{name}:{model}" for name, vendor in VENDORS.items() for model in vendor.models]

# What Mesa's build system would find on Linux, and the files that Intel's shim needs.
_HAVE = """LIBDRM PTHREAD STRUCT_TIMESPEC ENDIAN_H MEMFD_CREATE LINUX_FUTEX_H SECURE_GETENV SYSCONF
    SC_PHYS_PAGES FUNC_ATTRIBUTE_VISIBILITY FUNC_ATTRIBUTE_PACKED PROGRAM_INVOCATION_NAME"""
_SETTINGS = """_GNU_SOURCE NDEBUG MESA_DEBUG=0 USE_GCC_ATOMIC_BUILTINS _FILE_OFFSET_BITS=64
    _FORTIFY_SOURCE=2"""
_SHIM_SOURCES = {
    "intel/tools": "intel_noop_drm_shim",
    "intel/dev": "intel_device_info intel_wa i915/intel_device_info",
    "drm-shim": "device drm_shim",
    "c11/impl": "threads_posix",
    "util": """anon_file futex hash_table log os_file os_misc ralloc set simple_mtx u_call_once
        u_debug u_process vma""",
}
_GENERATORS = (
    "gen_wa_helpers.py mesa_defs.json intel_wa.h intel_wa.c",
    "intel_device_info_gen_h.py intel_device_info_gen.h",
)
# The real ones would need libraries for JSON and XML, to describe a GPU that is not in Mesa's own
# table and to read the user's settings.
_STUBS = """intel_device_info_from_json driParseOptionInfo driParseConfigFiles driCheckOption
    driQueryOptionstr driDestroyOptionCache driDestroyOptionInfo"""


def _shim(name: str) -> Path:
    return LIBRARIES / f"lib{name}_noop_drm_shim.so"


def _build_intels_shim(folder: Path) -> None:
    """Debian's package leaves it out."""
    system.install(["dpkg-dev", "gcc", "libc6-dev"], "a C compiler, for Intel's driver")
    debian.unpack_source(folder / "mesa", SUITE, "mesa")
    python = sys.executable
    require(python, "-m", "pip", "install", "--quiet", "--target", folder / "python", "mako")
    source, variables = folder / "mesa" / "src", os.environ | {"PYTHONPATH": f"{folder}/python"}
    for command in map(str.split, _GENERATORS):
        subprocess.run([python, *command], cwd=source / "intel/dev", env=variables, check=True)
    (folder / "stubs.c").write_text("".join(f"long {x}() {{ return 0; }}" for x in _STUBS.split()))

    includes = [source / x for x in ("../include", ".", "intel", "intel/dev")]
    files = [f"{part}/{x}.c" for part, names in _SHIM_SOURCES.items() for x in names.split()]
    require(
        *("gcc", "-shared", "-fPIC", "-O1", "-w", "-std=gnu11", "-fvisibility=hidden"),
        *("-ffunction-sections", "-fdata-sections", "-Wl,--gc-sections,--no-undefined"),
        *(f"-DHAVE_{name}" for name in _HAVE.split()),
        *(f"-D{setting}" for setting in _SETTINGS.split()),
        *(f"-I{path}" for path in (*includes, HOME / "usr/include/libdrm")),
        *("-idirafter", HOME / "usr/include", "-o", _shim("intel")),
        *(folder / "stubs.c", *(source / x for x in files), "-lm", LIBRARIES / "libdrm.so.2"),
    )


def _build() -> None:
    debian.unpack(HOME, SUITE, PACKAGES)
    with tempfile.TemporaryDirectory() as folder:
        _build_intels_shim(Path(folder))


def become(gpu: str, program: str, *arguments: str) -> None:
    """Replace this process. The program's children get this system's libraries again."""
    if gpu not in GPUS:
        sys.exit(f"Unknown GPU {gpu!r}; expected one of {', '.join(GPUS)}.")
    if (sys.platform, platform.machine()) != ("linux", "x86_64"):
        sys.exit("The vendors' drivers need Debian on x86-64.")
    CACHE.mkdir(exist_ok=True)
    with (CACHE / "vendors.lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        build_once(HOME, (SUITE, PACKAGES), _build)

    name, model = gpu.split(":")
    vendor = VENDORS[name]
    manifest = str(HOME / f"usr/share/vulkan/icd.d/{vendor.driver}_icd.json")
    variables = os.environ | {"VK_DRIVER_FILES": manifest, "VK_ICD_FILENAMES": manifest}
    if vendor.variable:
        variables[vendor.variable] = model
    # The drivers need a newer C library than this system's, and so that one's loader.
    loader = str(LIBRARIES / "ld-linux-x86-64.so.2")
    options = ["--library-path", str(LIBRARIES), "--preload", str(_shim(vendor.shim))]
    os.execve(loader, [loader, *options, shutil.which(program) or program, *arguments], variables)


if __name__ == "__main__":
    if len(sys.argv) < 3:
        sys.exit(__doc__)
    become(*sys.argv[1:])
