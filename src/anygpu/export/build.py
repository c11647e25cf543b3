"""Builds an export's shared library with Zig's C compiler, for any system on any system."""

import importlib.util
import subprocess
import sys
import tempfile
from collections.abc import Collection
from pathlib import Path

from anygpu import files
from anygpu.errors import CompileError, InputError
from anygpu.export import project

# By the names that .NET has for them.
TARGETS = {
    "win-x64": "x86_64-windows-gnu",
    "win-arm64": "aarch64-windows-gnu",
    "linux-x64": "x86_64-linux-gnu.2.17",
    "linux-arm64": "aarch64-linux-gnu.2.17",
}
_OPTIONS = ["-std=c11", "-shared", "-O2", "-s", "-fvisibility=hidden", "-DANYGPU_BUILDING_LIBRARY"]


def check(targets: Collection[str]) -> None:
    if unknown := [target for target in targets if target not in TARGETS]:
        raise InputError(f"--build takes one of {', '.join(TARGETS)}, not {unknown[0]!r}")
    if targets and importlib.util.find_spec("ziglang") is None:
        raise InputError("--build needs the package ziglang, which anygpu's extra `export` brings")


def library(folder: Path, name: str, target: str) -> Path:
    """It has all the models in the folder. For Windows, an import library lies beside it."""
    is_windows = target.startswith("win")
    sources = [*(f"{x}.c" for x in project.models_in(folder)), *project.runtime_sources()]
    names = [f"{name}.dll", f"{name}.lib"] if is_windows else [f"lib{name}.so"]
    with tempfile.TemporaryDirectory() as scratch:
        made = [Path(scratch, x) for x in names]
        linking = [f"-Wl,--out-implib,{made[1]}"] if is_windows else [f"-Wl,-soname,{names[0]}"]
        command = [
            sys.executable,
            "-m",
            "ziglang",
            "cc",
            "-target",
            TARGETS[target],
            *_OPTIONS,
            *linking,
        ]
        command += ["-o", f"{made[0]}", *(f"{folder.absolute() / x}" for x in sources)]
        result = subprocess.run(
            command, capture_output=True, text=True, errors="replace", cwd=scratch
        )
        if result.returncode:
            raise CompileError(f"cannot build for {target}: {result.stderr.strip()[-2000:]}")
        (folder / target).mkdir(exist_ok=True)
        for path in made:
            with files.replacing(folder / target / path.name) as file:
                file.write(path.read_bytes())
    return folder / target / names[0]
