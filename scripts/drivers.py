"""Bring software Vulkan drivers. Each function returns the variables that select its driver."""

import os
import shutil
import sys
from collections.abc import Iterable
from pathlib import Path

import conda
import system
from environment import CACHE, build_once

DEBIAN_DRIVER = ("libvulkan1", "mesa-vulkan-drivers")
DEBIAN_VALIDATION = ("vulkan-validationlayers",)
CONDA_DRIVER = "mesa-lavapipe=26.2"
CONDA_LOADER = "libvulkan-loader"


def any_driver() -> dict[str, str]:
    """Bring whichever driver is easier to get on this machine."""
    if shutil.which("apt-get") and (os.geteuid() == 0 or not shutil.which("micromamba")):
        return debian_driver(validation=False)
    return conda_driver(loader=True)


def debian_driver(*, validation: bool) -> dict[str, str]:
    """Install the distribution's Mesa with apt, and the validation layer if asked."""
    packages = DEBIAN_DRIVER + (DEBIAN_VALIDATION if validation else ())
    if not shutil.which("apt-get"):
        sys.exit("Debian's Vulkan driver needs apt, which this machine does not have.")
    system.install(packages, "a Vulkan driver")
    return _select(Path("/usr/share/vulkan/icd.d").glob("lvp_icd*.json"))


def conda_driver(*, loader: bool) -> dict[str, str]:
    """Install conda-forge's newer Mesa in .cache, and a Vulkan loader if the system may lack it."""
    packages = [CONDA_DRIVER, CONDA_LOADER] if loader else [CONDA_DRIVER]
    prefix = CACHE / ("lavapipe-and-loader" if loader else "lavapipe")
    advice = "Without this driver, the tests need one for the machine's own GPU."
    need = "conda-forge's software Vulkan driver"
    build_once(prefix, packages, lambda: conda.create(prefix, packages, need, advice=advice))

    variables = _select(prefix.rglob("lvp_icd*.json"))
    if loader:
        name, folder = {
            "win32": ("PATH", "Library/bin"),
            "darwin": ("DYLD_FALLBACK_LIBRARY_PATH", "lib"),
        }.get(sys.platform, ("LD_LIBRARY_PATH", "lib"))
        variables[name] = os.pathsep.join(filter(None, [str(prefix / folder), os.getenv(name)]))
    return variables


def swiftshader() -> dict[str, str]:
    """Chromium's driver shares no code with Mesa's, and has no 8-, 16- or 64-bit types."""
    system.install(["libvulkan1", "chromium-common"], "SwiftShader")
    return _select(Path("/usr/lib/chromium").glob("vk_swiftshader_icd.json"))


def with_subgroups_of(lanes: int) -> dict[str, str]:
    """For lavapipe. Its matrices crash at other widths than 8, and at 16 so does a 64-bit `or`."""
    without = "cooperative-matrix" if lanes < 16 else "cooperative-matrix,int64"
    return {"LP_NATIVE_VECTOR_WIDTH": str(32 * lanes), "ANYGPU_WITHOUT": without}


def _select(manifests: Iterable[Path]) -> dict[str, str]:
    files = os.pathsep.join(sorted(map(str, manifests)))
    if not files:
        sys.exit("The software Vulkan driver was installed, but its manifest is missing.")
    # Older loaders know only the first name; in newer ones the second overrides it.
    return {"VK_ICD_FILENAMES": files, "VK_DRIVER_FILES": files}
