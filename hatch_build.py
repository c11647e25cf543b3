"""Builds the provider's library for every system, so that one wheel serves them all."""

import hashlib
import os
import shutil
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from importlib.util import find_spec
from pathlib import Path

from hatchling.builders.hooks.plugin.interface import BuildHookInterface

FOLDER = "src/anygpu/ort/loader"
TARGETS = {
    "anygpu_provider_x64.so": "x86_64-linux-gnu.2.17",
    "anygpu_provider_arm64.so": "aarch64-linux-gnu.2.17",
    "anygpu_provider_x64.dll": "x86_64-windows-gnu",
    "anygpu_provider_arm64.dll": "aarch64-windows-gnu",
}
OPTIONS = ["-shared", "-Os", "-s", "-Wall", "-Wextra", "-Werror", "-fvisibility=hidden"]


def compile_for(name: str, folder: Path) -> None:
    zig = Path(find_spec("ziglang").origin).parent
    command = [zig / "zig", "cc", "-target", TARGETS[name], *OPTIONS]
    if name.endswith(".dll"):  # Windows' C runtime would take a minute to build, and is not needed
        command += ["-nostdlib", "-ffreestanding", "-fno-stack-protector", "-lkernel32"]
        command += ["-isystem", zig / "lib/libc/include/any-windows-any"]
    with tempfile.TemporaryDirectory() as scratch:
        caches = dict.fromkeys(("ZIG_GLOBAL_CACHE_DIR", "ZIG_LOCAL_CACHE_DIR"), scratch)
        command += [folder / "loader.c", "-o", made := Path(scratch, name)]
        subprocess.run(command, env=os.environ | caches, check=True)
        (folder / name).unlink(missing_ok=True)  # a process may have it mapped
        shutil.copy(made, folder)


def build(folder: Path) -> None:
    """Unless they are there, from the same sources."""
    sources = [Path(__file__), *sorted(folder.glob("*.[ch]"))]
    stamp, state = folder / "built.cfg", hashlib.sha256(b"".join(map(Path.read_bytes, sources)))
    if not all((folder / x).exists() for x in (stamp.name, *TARGETS)) or (
        stamp.read_text() != state.hexdigest()
    ):
        with ThreadPoolExecutor() as pool:
            list(pool.map(lambda name: compile_for(name, folder), TARGETS))
        stamp.write_text(state.hexdigest())


class Hook(BuildHookInterface):
    def initialize(self, version: str, build_data: dict) -> None:
        build(folder := Path(self.root, FOLDER))
        if version == "editable":  # the library then lies apart from its Python
            (folder / "editable.cfg").write_bytes(b"home = " + os.fsencode(sys.prefix))
        else:
            build_data["artifacts"] += [f"/{FOLDER}/{name}" for name in TARGETS]
