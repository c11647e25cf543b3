"""Run a Windows Python under Wine, with anygpu installed from a wheel of this checkout.

The arguments go to that Python, as in `python scripts/windows.py -m anygpu devices`. It needs apt
and micromamba on x86-64, and keeps what it builds in .cache/windows and .cache/vkd3d.
"""

import os
import platform
import shlex
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

import conda
import drivers
import ort_tables
import system
import vkd3d
from environment import CACHE, PYTHON, ROOT, build_once, prepare, project, require

HOME = CACHE / "windows"
WINDOWS_PYTHON = HOME / "python"
WINE_PREFIX = HOME / "wine"
WINE_PROGRAMS = Path("/usr/lib/wine")
VERSION = "3.12"
# The preloader reserves the addresses that Wine needs, which a random heap could otherwise take.
DEBIAN_PACKAGES = ("wine64", "wine64-preloader", "xvfb", "libvulkan1")
CONDA_PACKAGES = [f"python={VERSION}", "ucrt", "vc14_runtime"]
# pip evaluates markers for the system it runs on, so what only Windows needs has to be named.
TOOLS = ["pip", "pytest", "colorama", "pyinstaller", "pefile", "pywin32-ctypes"]
# For the differential tests and the real models.
TESTS = ["hypothesis", "filelock", "tokenizers==0.15.2"]
# With these, the README's commands install a checkout without an index.
BUILDERS = ["hatchling", "editables"]
# Typer imports it. Later builds of it, and of tokenizers, need bcryptprimitives.dll, which Wine 8
# lacks.
PYDANTIC = "pydantic<2.7"
# Wine's own C runtime lacks functions that NumPy calls. The rest would open dialogs and wait.
DLL_OVERRIDES = "ucrtbase=n,b;mscoree,mshtml,winemenubuilder.exe,winedbg.exe="
# Wine 8 lacks this function too, and `shutil` does without it.
CUSTOMISATION = "import _winapi; del _winapi.CopyFile2"

# The first process to need Wine's desktop starts it. If that were a test's child, the desktop would
# inherit its pipes, and the test would wait for ever for them to close.
WITH_DESKTOP = """
import ctypes, subprocess, sys
ctypes.windll.user32.GetDesktopWindow()
sys.exit(subprocess.call([sys.executable, *sys.argv[1:]]))
"""


class Wine:
    def __init__(self, variables: dict[str, str]) -> None:
        # Python's own variables would lead it to this system's packages, or to the checkout's.
        inherited = {name: x for name, x in os.environ.items() if not name.startswith("PYTHON")}
        self._environment = {"WINEDEBUG": "-all", "GALLIVM_PERF": "nopt"} | inherited | variables
        self._environment |= {
            "LC_ALL": "C.UTF-8",  # or Wine cannot make a file whose name is not ASCII
            "PYTHONUNBUFFERED": "1",
            "WINEPREFIX": str(WINE_PREFIX),
            "WINEPATH": windows_path(WINDOWS_PYTHON / "Library" / "bin"),
            "WINEDLLOVERRIDES": DLL_OVERRIDES,
            # DXGI would load the system's OpenGL, whose libraries are too old for our driver.
            "WINE_D3D_CONFIG": "renderer=vulkan",
        }

    def run(self, *command: str | Path) -> int:
        # Python does not start under Wine if its output goes straight to a file.
        with subprocess.Popen(["cat"], stdin=subprocess.PIPE) as relay:
            try:
                return subprocess.run(
                    [WINE_PROGRAMS / "wine64", *command],
                    cwd=ROOT,
                    env=self._environment,
                    stdin=subprocess.DEVNULL,
                    stdout=relay.stdin,
                    stderr=relay.stdin,
                ).returncode
            finally:
                self._stop()

    def require(self, *command: str | Path) -> None:
        if self.run(*command) != 0:
            sys.exit(f"This command failed under Wine: {shlex.join(map(str, command))}")

    def _stop(self) -> None:
        """End the prefix's services, which would keep the pipe open and outlive the display."""
        for option in ("--kill", "--wait"):
            subprocess.run([WINE_PROGRAMS / "wineserver64", option], env=self._environment)


def windows_path(path: Path) -> str:
    return "Z:" + str(path).replace("/", "\\")


@contextmanager
def display() -> Iterator[str]:
    """Wine has no Vulkan without one."""
    command = ["Xvfb", "-displayfd", "1", "-nolisten", "tcp", "-noreset"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as server:
        try:
            number = server.stdout.readline().strip()
            if not number:
                sys.exit("Xvfb did not start, and Wine needs a display.")
            yield f":{number}"
        finally:
            server.terminate()


@contextmanager
def alone() -> Iterator[None]:
    """Wait for any other run, since each reinstalls the wheel and ends by stopping Wine."""
    import fcntl  # which Windows lacks, where the scripts that import this one must work too

    HOME.mkdir(parents=True, exist_ok=True)
    with (HOME / "lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        yield


def build_python(requirements: list[str]) -> None:
    conda.create(WINDOWS_PYTHON, CONDA_PACKAGES, "a Python for Windows", "--platform", "win-64")
    # It is laid out for this system, and Windows could not tell it from Lib.
    shutil.rmtree(WINDOWS_PYTHON / "lib", ignore_errors=True)
    # It calls a function that Wine 8 lacks, and `platform` does without it.
    (WINDOWS_PYTHON / "DLLs" / "_wmi.pyd").unlink()
    require(
        *(PYTHON, "-m", "pip", "install", "--quiet", "--no-compile", "--no-warn-conflicts"),
        *("--only-binary=:all:", "--platform=win_amd64", f"--python-version={VERSION}"),
        *("--target", WINDOWS_PYTHON / "Lib" / "site-packages", *requirements),
    )


def install_wheel(wine: Wine) -> None:
    """Windows' own pip does it, and so checks that our requirements are met there."""
    shutil.rmtree(WINDOWS_PYTHON / "Lib" / "site-packages" / "anygpu", ignore_errors=True)
    for record in WINDOWS_PYTHON.glob("Lib/site-packages/anygpu-*.dist-info"):
        shutil.rmtree(record)
    with tempfile.TemporaryDirectory() as folder:
        require(PYTHON, "-m", "pip", "wheel", "--quiet", "--no-deps", "--wheel-dir", folder, ".")
        (wheel,) = Path(folder).iterdir()
        options = ["--quiet", "--no-index", "--no-compile", "--no-warn-script-location"]
        wanted = f"{windows_path(wheel)}[cpu]"
        wine.require(WINDOWS_PYTHON / "python.exe", "-m", "pip", "install", *options, wanted)


def build_host() -> None:
    """A program in C, for the tests of the provider's library."""
    ort_tables.bring_headers()
    compiler = [PYTHON, "-m", "ziglang", "cc", "-target", "x86_64-windows-gnu", "-O1", "-s"]
    arguments = "-I", ort_tables.HEADERS, ROOT / "tests/ort/host.c", "-o", HOME / "host.exe"
    # Zig takes over a minute to build Windows' C runtime, and keys it by the path from the working
    # directory to its own. From a temporary one, this shares it with `anygpu export --build`.
    with tempfile.TemporaryDirectory() as scratch:
        require(*compiler, *arguments, cwd=scratch)
    shutil.copy(WINDOWS_PYTHON / "ucrtbase.dll", HOME)  # or it would get Wine's


def pytest(arguments: list[str]) -> list[str]:
    # The cache would make this system's next `--last-failed` run Windows' failures.
    return ["-m", "pytest", "-p", "no:cacheprovider", *arguments]


def exporting(arguments: list[str]) -> list[list[str] | Callable[[], None]]:
    """Only Windows has the compiler of DXIL, and only this system a compiler of C."""
    making = ["-m", "tests.export.for_windows"]
    return [
        making,
        lambda: require(PYTHON, *making),
        pytest(["tests/export/test_windows.py", *arguments]),
    ]


def python(*runs: list[str] | Callable[[], None], variables: dict[str, str] | None = None) -> int:
    """Bring all that is missing, and run the Windows Python with each list of arguments.

    It runs in the root of the checkout, and goes on after a failure. A function among the runs
    is called in its turn.
    """
    if (sys.platform, platform.machine()) != ("linux", "x86_64") or not shutil.which("apt-get"):
        sys.exit("The Windows Python runs under Debian's Wine, which needs apt on x86-64 Linux.")
    system.install(DEBIAN_PACKAGES, "Wine and a display for it")
    ours = project()
    requirements = [*ours["dependencies"], *ours["optional-dependencies"]["cpu"]]
    requirements += [*TOOLS, *TESTS, *BUILDERS, PYDANTIC]
    driver = drivers.conda_driver(loader=False)
    with alone(), display() as name:
        recipe = CONDA_PACKAGES, requirements
        build_once(WINDOWS_PYTHON, recipe, lambda: build_python(requirements))
        (WINDOWS_PYTHON / "Lib" / "sitecustomize.py").write_text(CUSTOMISATION)
        wine = Wine(driver | vkd3d.VARIABLES | {"DISPLAY": name} | (variables or {}))
        # A new prefix claims to be Windows 7, which Python no longer supports.
        build_once(WINE_PREFIX, "win10", lambda: wine.require("winecfg", "-v", "win10"))
        vkd3d.install(WINE_PREFIX)
        install_wheel(wine)
        build_host()
        start = WINDOWS_PYTHON / "python.exe", "-c", WITH_DESKTOP
        codes = [x() if callable(x) else wine.run(*start, *x) for x in runs]
    return next(filter(None, codes), 0)


if __name__ == "__main__":
    prepare("test")
    sys.exit(python(sys.argv[1:]))
