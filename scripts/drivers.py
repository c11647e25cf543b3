"""Bring software Vulkan drivers. Each function returns the variables that select its driver."""

import os
import shutil
import sys
from collections.abc import Iterable
from pathlib import Path

import system
from environment import ROOT, require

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
    prefix = ROOT / ".cache" / ("lavapipe-and-loader" if loader else "lavapipe")
    stamp, state = prefix / "installed", ascii((packages, prefix))
    if not (stamp.exists() and stamp.read_text() == state):
        micromamba = shutil.which("micromamba") or os.environ.get("MAMBA_EXE")
        if not micromamba:
            sys.exit(
                "The tests need conda-forge's software Vulkan driver, which micromamba installs.\n"
                "Put micromamba on PATH and run this again. To get it, see\n"
                "https://mamba.readthedocs.io/en/latest/installation/micromamba-installation.html"
            )
        print(f"Installing {', '.join(packages)} in {prefix}", flush=True)
        shutil.rmtree(prefix, ignore_errors=True)
        options = ["--yes", "--quiet", "--override-channels", "--channel", "conda-forge"]
        advice = "Without this driver, the tests need one for the machine's own GPU."
        require(micromamba, "create", *options, "--prefix", prefix, *packages, advice=advice)
        stamp.write_text(state)

    variables = _select(prefix.rglob("lvp_icd*.json"))
    if loader:
        name, folder = {
            "win32": ("PATH", "Library/bin"),
            "darwin": ("DYLD_FALLBACK_LIBRARY_PATH", "lib"),
        }.get(sys.platform, ("LD_LIBRARY_PATH", "lib"))
        variables[name] = os.pathsep.join(filter(None, [str(prefix / folder), os.getenv(name)]))
    return variables


def _select(manifests: Iterable[Path]) -> dict[str, str]:
    files = os.pathsep.join(sorted(map(str, manifests)))
    if not files:
        sys.exit("The software Vulkan driver was installed, but its lvp_icd manifest is missing.")
    # Older loaders know only the first name; in newer ones the second overrides it.
    return {"VK_ICD_FILENAMES": files, "VK_DRIVER_FILES": files}
