"""Compiles shaders to SPIR-V and DXIL in the background, while the planning goes on."""

import contextlib
import ctypes
import functools
import sys
from collections.abc import Hashable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Self

from anygpu.backends import cache, slang
from anygpu.backends.base import Shader
from anygpu.errors import CompileError

_THREADS = 4
_SIGNATURE = slice(4, 20)  # of a container of DXIL; Direct3D 12 refuses one that is not signed
_PROBE = "RWStructuredBuffer<uint> y; [numthreads(8, 1, 1)] void run() { y[0] = 1; }"


def _dxil(shader: Shader, model: str) -> bytes:
    modules = slang.modules_for(shader, "d3d12", pins_waves=model == "sm_6_6")
    return slang.translate(modules, slang.Format.DXIL, "-loop-inversion", profile=model)


@functools.cache
def has_dxc() -> bool:
    """SlangPy's wheel for Windows has it. Elsewhere, Slang looks among the system's libraries."""
    if sys.platform == "win32" and (path := slang.library_path()):
        with contextlib.suppress(OSError):  # Slang does not look beside itself
            for name in ("dxil.dll", "dxcompiler.dll"):
                ctypes.CDLL(str(path.with_name(name)))
    try:
        return any(_dxil(Shader(_PROBE), "sm_6_0")[_SIGNATURE])
    except CompileError:
        return False


def _cached_dxil(shader: Shader, model: str) -> bytes:
    key = cache.key_of("dxil", slang.compiler_identity(), shader, model)
    if (code := cache.load("shaders", key)) is None:
        cache.store("shaders", key, code := _dxil(shader, model))
    return code


class Compiler:
    """A context manager. SPIR-V takes its constants later, and DXIL has them compiled in."""

    def __init__(self) -> None:
        self._pool = ThreadPoolExecutor(_THREADS, "anygpu-export")
        self.started: dict[Hashable, Future[bytes]] = {}

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._pool.shutdown(cancel_futures=True)

    def code(self, shader: Shader, model: str | None) -> Future[bytes]:
        """`model` is a Shader Model of Direct3D 12, or None for Vulkan."""
        key = shader.source if model is None else (shader, model)
        if key not in self.started:
            self.started[key] = (
                self._pool.submit(slang.to_spirv, shader.source)
                if model is None
                else self._pool.submit(_cached_dxil, shader, model)
            )
        return self.started[key]
