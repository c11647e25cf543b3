"""All that depends on who made a device. Everything else goes by capabilities and measurements.

Some known faults need no row. Matrix instructions that are emulated or slow (AMD's own drivers
before RDNA 3, the Arc A770) lose their race with the portable kernels. Wrong float16 (old Adreno
drivers) and stores that truncate fail the self-test.
"""

import enum
from dataclasses import dataclass, replace
from typing import Any

from anygpu.backends.base import Feature


class Vendor(enum.IntEnum):
    """By their PCI ids, and Khronos' for Mesa."""

    AMD = 0x1002
    Imagination = 0x1010
    Apple = 0x106B
    NVIDIA = 0x10DE
    Arm = 0x13B5
    Microsoft = 0x1414
    Broadcom = 0x14E4
    Qualcomm = 0x5143
    Intel = 0x8086
    Mesa = 0x10005


class Driver(enum.IntEnum):
    """As in VkDriverId."""

    MESA_RADV = 3
    NVIDIA_PROPRIETARY = 4
    INTEL_OPEN_SOURCE_MESA = 6
    MOLTENVK = 14
    MESA_TURNIP = 18
    MESA_DOZEN = 23
    MESA_NVK = 24
    MESA_HONEYKRISP = 26


@dataclass(frozen=True)
class Quirks:
    registers: int = 128
    subgroup: int = 32  # the size to be nearest to, where there is a choice
    full_subgroups: bool = True  # whether they are safe to ask for
    keeps_subnormals: bool = False  # of float16, without being asked; the self-test checks it
    without: frozenset[Feature] = frozenset()
    second_choice: bool = False  # where another driver offers the same GPU
    # The names of a pipeline's statistics that count its spills, and its waves on a SIMD.
    spills: tuple[str, ...] = ()
    waves: str | None = None


# A row applies to a vendor, a driver, or both.
_TABLE: list[tuple[Vendor | None, Driver | None, dict[str, Any]]] = [
    (Vendor.NVIDIA, None, {"registers": 255}),
    # Asked to keep them, it makes a product's code a quarter longer, and up to 18% slower.
    (None, Driver.NVIDIA_PROPRIETARY, {"keeps_subnormals": True}),
    # The lanes of a subgroup share one file of registers, so each has most in the narrowest.
    # That is 128, but the compiler needs a third more of them than others do.
    (Vendor.Intel, None, {"subgroup": 8, "registers": 96}),
    # ncnn found that Adreno's compilers break on unrolled cooperative matrices,
    (Vendor.Qualcomm, None, {"without": frozenset({Feature.COOPERATIVE_MATRIX})}),
    # and that Turnip's crashes on large shaders with full subgroups.
    (None, Driver.MESA_TURNIP, {"full_subgroups": False, "spills": ("STP Count",)}),
    # ggml found that shuffles go wrong.
    (Vendor.AMD, Driver.MOLTENVK, {"without": frozenset({Feature.SUBGROUPS})}),
    (None, Driver.MESA_DOZEN, {"second_choice": True}),  # Vulkan on top of Direct3D 12
    (None, Driver.MESA_NVK, {"second_choice": True}),
    (
        None,
        Driver.MESA_RADV,
        {"spills": ("Spilled VGPRs", "Spilled SGPRs"), "waves": "Subgroups per SIMD"},
    ),
    (None, Driver.INTEL_OPEN_SOURCE_MESA, {"spills": ("Spills", "Spill Count")}),
    (None, Driver.MESA_HONEYKRISP, {"spills": ("Spills",)}),
]


def of(vendor_id: int, driver_id: int = 0) -> Quirks:
    """Only Vulkan has ids for its drivers."""
    quirks = Quirks()
    for vendor, driver, changes in _TABLE:
        if vendor in (None, vendor_id) and driver in (None, driver_id):
            quirks = replace(quirks, **changes)
    return quirks


def vendor_name(vendor_id: int) -> str:
    return next((x.name for x in Vendor if x == vendor_id), f"0x{vendor_id:04x}")
