"""Freeze examples/photo_upscaler with PyInstaller, with precompiled shaders and without SlangPy.

Run it with a Python that has anygpu and its extra `test`. Arguments after `--` go to the frozen
application, which is then started.
"""

import argparse
import os
import shutil
import subprocess
import sys
import sysconfig
import tempfile
from pathlib import Path

import conda
import windows
from environment import CACHE, ROOT, build_once, require, succeeds

NAME = "photo-upscaler"
SPEC = ROOT / "examples/photo_upscaler/photo_upscaler.spec"
# What the example's worker.py gives its session.
SESSION = ["examples/upscaler.onnx", "--precision", "fp16", "--fit", "tile", "--resize", "256x256"]
CAN_FREEZE = "import tkinter; from PyInstaller.depend import bindepend as b; "
CAN_FREEZE += "assert b.get_python_library_path()"
# A windowed program gets no standard streams, as when a person starts it.
START = "import subprocess, sys; sys.exit(subprocess.call(sys.argv[1:]))"


def freezing_python() -> Path:
    """This one, or conda-forge's with this one's packages if this lacks Tk or a shared library."""
    if succeeds(sys.executable, "-c", CAN_FREEZE):
        return Path(sys.executable)
    if os.name == "nt":
        sys.exit("Freezing needs PyInstaller, and a Python that was installed with Tcl/Tk.")
    version, prefix = sysconfig.get_python_version(), CACHE / "freezer"
    packages, need = [f"python={version}", "tk"], "a Python with tkinter and a shared library"
    build_once(prefix, packages, lambda: conda.create(prefix, packages, need))
    ours = f"import site; site.addsitedir({sysconfig.get_path('purelib')!r})"
    (prefix / f"lib/python{version}/site-packages/anygpu.pth").write_text(ours)
    return prefix / "bin/python"


def pyinstaller(output: str, work: str, spec: str, shaders: str) -> list[str]:
    options = ["--noconfirm", "--log-level", "WARN", "--distpath", output, "--workpath", work]
    return ["-m", "PyInstaller", *options, spec, "--", shaders]


def start_under_wine(bundle: Path, arguments: list[str]) -> int:
    """Wine's C runtime lacks functions that NumPy calls, so the bundle borrows Microsoft's."""
    runtime = Path(shutil.copy(windows.WINDOWS_PYTHON / "ucrtbase.dll", bundle))
    try:
        program = windows.windows_path(bundle / f"{NAME}.exe")
        return windows.python(["-c", START, program, *arguments])
    finally:
        runtime.unlink()


def size_of(folder: Path) -> int:
    return sum(path.lstat().st_size for path in folder.rglob("*") if not path.is_dir())


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("--output", type=Path, help="by default dist, or dist/windows")
    parser.add_argument("--profile", action="append", default=[], help="by default, all of them")
    parser.add_argument("--shaders", type=Path, help="a folder that has been precompiled already")
    parser.add_argument("--windows", action="store_true", help="freeze for Windows, under Wine")
    parser.add_argument("arguments", nargs="*", help=argparse.SUPPRESS)
    options = parser.parse_args()
    output = (options.output or ROOT / "dist" / ("windows" * options.windows)).absolute()

    with tempfile.TemporaryDirectory() as folder:
        work, shaders = Path(folder, "work"), options.shaders or Path(folder, "shaders")
        if not options.shaders:
            profiles = [f"--profile={name}" for name in options.profile]
            require(
                sys.executable, "-m", "anygpu", "precompile", *SESSION, *profiles, "-o", shaders
            )
        paths = output, work, SPEC, shaders.absolute()
        if not options.windows:
            require(freezing_python(), *pyinstaller(*map(str, paths)))
        elif windows.python(pyinstaller(*map(windows.windows_path, paths))):
            sys.exit("PyInstaller failed under Wine.")
    print(f"{output / NAME} has {size_of(output / NAME) / 1e6:.1f} MB", flush=True)

    if not options.arguments:
        return 0
    if options.windows:
        return start_under_wine(output / NAME, options.arguments)
    return subprocess.call([output / NAME / NAME, *options.arguments])


if __name__ == "__main__":
    sys.exit(main())
