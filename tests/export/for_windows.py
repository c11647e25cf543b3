"""Makes what test_windows.py runs. The Windows Python exports, since it has DXC; ours builds."""

import shutil
import subprocess
import sys
import tempfile

from anygpu.export import build, project
from tests.export import small
from tests.export.driving import HERE, export

FOLDER = HERE.parents[1] / ".cache" / "windows" / "export"
EXAMPLES = HERE.parents[1] / "examples"


def write():
    shutil.rmtree(FOLDER, ignore_errors=True)
    FOLDER.mkdir(parents=True)
    both = "--profile=addresses", "--profile=d3d12-int64"
    models = [small.saved(FOLDER, name) for name in ("layer", "lookup", "growing", "scanning")]
    export(
        FOLDER,
        models[0],
        "--size=n=5..200",
        *both,
        "--profile=d3d12-floor",
        "--profile=d3d12-waves-32",
    )
    export(FOLDER, *models[1:], *both)
    pictures = (
        "--picture=image=rgba8",
        "--picture=upscaled=rgba8",
        "--size=height=30",
        "--size=width=45",
    )
    export(FOLDER, EXAMPLES / "upscaler.onnx", *pictures, "--profile=d3d12-floor")


def compile_programs():
    """They link to the library, as an application would."""
    library = build.library(FOLDER, "models", "win-x64")
    shutil.copy(library, FOLDER)
    shutil.copy(FOLDER.parent / "python" / "ucrtbase.dll", FOLDER)  # or they would get Wine's
    zig, common = (
        [sys.executable, "-m", "ziglang"],
        ["-target", build.TARGETS["win-x64"], "-O1", "-s"],
    )
    common += ["-I", FOLDER, library.with_suffix(".lib")]
    models = f"-DMODELS(X)={' '.join(f'X({name})' for name in project.models_in(FOLDER))}"
    driver = [*zig, "cc", HERE / "driver.c", *common, models, "-o", FOLDER / "driver.exe"]
    frame = [EXAMPLES / "export/frame_d3d12.cpp", "-DANYGPU_USING_LIBRARY", "-ld3d12", "-w"]
    with tempfile.TemporaryDirectory() as scratch:  # from which Zig finds the library's C runtime
        for command in (driver, [*zig, "c++", *frame, *common, "-o", FOLDER / "frame.exe"]):
            subprocess.run(command, check=True, cwd=scratch)


if __name__ == "__main__":
    write() if sys.platform == "win32" else compile_programs()
