"""Compiles a shader for each API, with the options that SlangPy gives Slang."""

import ctypes
import functools
import importlib.util
import sys
from pathlib import Path

import pytest

from anygpu.backends import slang
from anygpu.errors import CompileError


def _translate(shader, target, format, *options, profile=None):
    modules = slang.modules_for(shader, target, pins_waves=profile == "sm_6_6")
    return slang.translate(modules, format, "-loop-inversion", *options, profile=profile)


def to_metal(shader):
    return _translate(shader, "metal", slang.Format.METAL).decode()


def to_cuda(shader):
    return _translate(shader, "cuda", slang.Format.CUDA).decode()


def to_hlsl(shader):
    return _translate(shader, "d3d12", slang.Format.HLSL, profile="sm_6_6").decode()


@functools.cache
def _nvrtc():
    """NVIDIA's wheel has it in no folder that the loader searches."""
    folders = importlib.util.find_spec("nvidia").submodule_search_locations
    names = "*nvrtc*.dll" if sys.platform == "win32" else "libnvrtc*.so.*"
    paths = [x for folder in folders for x in Path(folder).rglob(names) if ".alt." not in x.name]
    ctypes.CDLL(str(max(x for x in paths if "builtins" in x.name)))
    return str(max(x for x in paths if "builtins" not in x.name))


def to_ptx(shader):
    return _translate(shader, "cuda", slang.Format.PTX, "-nvrtc-path", _nvrtc()).decode()


@functools.cache
def dxc_library(name):
    """Slang does not look for Microsoft's compiler and validator beside itself."""
    return ctypes.CDLL(str(slang.library_path().with_name(name)))


def to_dxil(shader, model, format=slang.Format.DXIL):
    for name in ("dxil.dll", "dxcompiler.dll"):
        dxc_library(name)
    return _translate(shader, "d3d12", format, profile=model)


def assert_all_pass(shaders, check):
    """Goes on after a fault, so that one run shows them all."""
    faults = []
    for shader, test in shaders.items():
        try:
            check(shader)
        except (CompileError, AssertionError) as error:
            start = max(str(error).find("error"), 0)
            faults.append(f"{test}: {str(error)[start : start + 500]}")
    print(f"{len(shaders) - len(faults)} of {len(shaders)} shaders pass")
    if faults or not shaders:
        pytest.fail("\n".join(faults), pytrace=False)
