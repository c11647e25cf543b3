"""Builds the provider's library for every system, so that one wheel serves them all."""

import os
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


def build(folder: Path, output: Path, *options: str) -> None:
    zig = Path(find_spec("ziglang").origin).parent
    # Windows' C runtime would take a minute to build, and is not needed.
    freestanding = ["-nostdlib", "-ffreestanding", "-fno-stack-protector", "-lkernel32"]
    freestanding += ["-isystem", zig / "lib/libc/include/any-windows-any"]

    def one(name: str) -> None:
        own = freestanding if name.endswith(".dll") else []
        command = [zig / "zig", "cc", "-target", TARGETS[name], *OPTIONS, *options, *own]
        with tempfile.TemporaryDirectory(dir=output) as scratch:
            caches = dict.fromkeys(("ZIG_GLOBAL_CACHE_DIR", "ZIG_LOCAL_CACHE_DIR"), scratch)
            command += [folder / "loader.c", "-o", made := Path(scratch, name)]
            subprocess.run(command, env=os.environ | caches, check=True)
            made.replace(output / name)

    with ThreadPoolExecutor() as pool:
        list(pool.map(one, TARGETS))


class Hook(BuildHookInterface):
    def initialize(self, version: str, build_data: dict) -> None:
        folder = Path(self.root, FOLDER)
        if version == "editable":  # the library then lies apart from its Python
            prefix = ",".join(f"'\\x{x:x}'" for x in os.fsencode(sys.prefix))
            build(folder, folder, f"-DEDITABLE_PREFIX={prefix}")
            return
        self._output = tempfile.TemporaryDirectory()
        build(folder, output := Path(self._output.name))
        inside = FOLDER.removeprefix("src/")
        build_data["force_include"] |= {str(output / x): f"{inside}/{x}" for x in TARGETS}
