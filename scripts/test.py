"""Set anygpu up in .venv, bring the driver and the programs that are absent, and run the tests.

Arguments other than those below go to pytest, which runs in the root of the checkout.
"""

import argparse
import os
import platform
import shutil
import subprocess
import sys
from pathlib import Path

import drivers
import system
from environment import PYTHON, ROOT, prepare

HAS_NO_DEVICE = 3
BROWSERS = ("chromium", "chromium-browser", "google-chrome")
TWO_WORKERS = ["-n", "2", "--dist", "worksteal"]
PROBE = f"import sys, anygpu; sys.exit(0 if anygpu.devices() else {HAS_NO_DEVICE})"


def pytest(arguments: list[str], variables: dict[str, str]) -> int:
    command = [PYTHON, "-m", "pytest", *arguments]
    # Mesa's software driver spends more time optimising the tests' shaders than running them.
    environment = {"GALLIVM_PERF": "nopt"} | os.environ | variables
    return subprocess.run(command, cwd=ROOT, env=environment).returncode


def bring_browser() -> None:
    """Only the tests of `qualify`'s page need it, so the others run even if it cannot be had."""
    if any(map(shutil.which, BROWSERS)):
        return
    if system.can_install():
        system.install(["chromium", "fonts-dejavu-core"], "Chromium")
    else:
        print("Chromium is not on PATH, so tests/qualify/test_page.py will fail.", flush=True)


def bring_emulator() -> None:
    """OpenVINO's plug-in takes only Intel's processors, so on others its test emulates one."""
    info = Path("/proc/cpuinfo")
    is_other = platform.machine() == "x86_64" and info.exists() and "Intel" not in info.read_text()
    if is_other and not shutil.which("qemu-x86_64") and system.can_install():
        system.install(["qemu-user"], "QEMU")


def on_this_machines_driver(arguments: list[str]) -> int:
    has_none = subprocess.run([PYTHON, "-c", PROBE], cwd=ROOT).returncode == HAS_NO_DEVICE
    return pytest(arguments, drivers.any_driver() if has_none else {})


def on_both_software_drivers(arguments: list[str]) -> int:
    """Only the newer driver has cooperative matrices; the older one runs the portable kernels."""
    debian = drivers.debian_driver(validation=True) | {"ANYGPU_VALIDATE": "1"}
    conda = drivers.conda_driver(loader=False)

    print("All tests, on conda-forge's driver", flush=True)
    first = pytest([*TWO_WORKERS, *arguments], conda)
    print("Kernels and runtime, on Debian's driver with the validation layer", flush=True)
    second = pytest([*TWO_WORKERS, "tests/kernels", "tests/runtime", *arguments], debian)
    return first or second


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument(
        "--all-drivers",
        action="store_true",
        help="test on Debian's and conda-forge's software drivers, as CI does (needs apt and "
        "micromamba)",
    )
    options, arguments = parser.parse_known_args()
    prepare("test")
    bring_browser()
    bring_emulator()
    if options.all_drivers:
        return on_both_software_drivers(arguments)
    return on_this_machines_driver(arguments)


if __name__ == "__main__":
    sys.exit(main())
