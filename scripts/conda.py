"""Install packages of conda-forge with micromamba."""

import os
import shutil
import sys
from pathlib import Path

from environment import require


def create(prefix: Path, packages: list[str], need: str, *options: str, advice: str = "") -> None:
    """Make an environment in `prefix`. `need` says what the tests want it for."""
    micromamba = shutil.which("micromamba") or os.environ.get("MAMBA_EXE")
    if not micromamba:
        sys.exit(
            f"The tests need {need}, which micromamba installs.\n"
            "Put micromamba on PATH and run this again. To get it, see\n"
            "https://mamba.readthedocs.io/en/latest/installation/micromamba-installation.html"
        )
    print(f"Installing {', '.join(packages)} in {prefix}", flush=True)
    options += ("--yes", "--quiet", "--override-channels", "--channel", "conda-forge")
    require(micromamba, "create", *options, "--prefix", prefix, *packages, advice=advice)
