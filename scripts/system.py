"""Install system packages with apt."""

import os
import shutil
import subprocess
import sys
from collections.abc import Iterable

from environment import require


def can_install() -> bool:
    return bool(shutil.which("apt-get") and (os.geteuid() == 0 or shutil.which("sudo")))


def install(packages: Iterable[str], need: str) -> None:
    """Install those that are missing. `need` says what the tests want them for."""
    if missing := [package for package in packages if not _is_installed(package)]:
        advice = f"As root, run: apt-get install {' '.join(missing)}"
        if not can_install():
            sys.exit(f"The tests need {need}. {advice}")
        print(f"Installing {', '.join(missing)} with apt", flush=True)
        sudo = [] if os.geteuid() == 0 else ["sudo"]
        apt = [*sudo, "env", "DEBIAN_FRONTEND=noninteractive", "apt-get", "-qq"]
        require(*apt, "update", advice=advice)
        require(*apt, "install", "--yes", "--no-install-recommends", *missing, advice=advice)


def _is_installed(package: str) -> bool:
    query = ["dpkg-query", "--show", "--showformat=${Status}", package]
    return "ok installed" in subprocess.run(query, capture_output=True, text=True).stdout
