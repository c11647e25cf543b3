"""Turns a shader's Metal or CUDA into a library, with g++ and a stand-in for each one's own."""

import ctypes
import re
import subprocess
import tempfile
from pathlib import Path

from anygpu.backends import slang, spirv
from anygpu.errors import CompileError, DeviceError
from tests.targets import compilers
from tests.targets.profiles import PROFILES

_OPTIONS = ["-std=c++17", "-w", "-fwrapv", "-fno-strict-aliasing", "-fsigned-char"]
_FAULTS = {1: "an index is out of bounds", 2: "threads wait for others that never come"}

# SlangPy passes the address of the parameters, and then the address and the size of each buffer.
_CALL_CUDA = """
decltype(SLANG_globalParams) SLANG_globalParams;
void emulation::call_kernel()
{
    char* globals = (char*)&SLANG_globalParams;
    __builtin_memcpy(globals, &bindings[0].data, 8);
    __builtin_memcpy(globals + 8, &bindings[1], sizeof(SLANG_globalParams) - 8);
    run();
}
"""


def _swizzle(match):
    return f".swizzle<{', '.join(str('xyzw'.index(axis)) for axis in match[1])}>()"


def _from_metal(code):
    entry = re.search(r"\[\[kernel\]\] void run\((.*)\)\n", code)
    arguments = ", ".join(re.findall(r"\[\[(.+?)\]\]", entry[1]))
    code = re.sub(r"\[\[.+?\]\]|#include .*|using namespace metal;", "", code)
    code = re.sub(r"(?m)^ *threadgroup ", "static ", code)
    code = re.sub(r"\.([xyzw]{2,4})\b", _swizzle, code)
    return f"{code}\nvoid emulation::call_kernel() {{ run({arguments}); }}"


def _from_cuda(code):
    code = code[code.rindex("#endif") + len("#endif") :]  # which ends Slang's prelude
    return (
        re.sub(r"(?s:__device__ inline \w+ anygpu_.*?\n *\})|#define run .*", "", code) + _CALL_CUDA
    )


def _compile(code, target, *options):
    if target == "metal":
        options += ("-fsingle-precision-constant",)  # Metal has no double
    header = Path(__file__).with_name(f"{target}.h")
    command = ["g++", *_OPTIONS, "-include", header, *options, "-x", "c++", "-"]
    result = subprocess.run(command, input=code, capture_output=True, text=True)
    if result.returncode:
        raise CompileError(result.stderr)


def check_types(metal):
    """Slang itself accepts much that no compiler of Metal would."""
    _compile(_from_metal(metal), "metal", "-fsyntax-only")


def _group(shader, capabilities):
    if shader.custom is None:
        return int(re.search(r"(?m)^#define THREADS (\d+)$", shader.source)[1]), 1, 1
    most = [capabilities.threads] * 3
    return spirv.checked_group(shader, slang.to_spirv(shader.source), capabilities, most)


class Kernel:
    def __init__(self, shader, target):
        self._shape = _group(shader, PROFILES[target])
        if target == "metal":
            code = _from_metal(compilers.to_metal(shader))
        else:
            code = _from_cuda(compilers.to_cuda(shader))
        with tempfile.TemporaryDirectory() as folder:
            path = Path(folder, "kernel.so")
            _compile(code, target, "-shared", "-fPIC", "-fno-gnu-unique", "-o", path)
            self._library = ctypes.CDLL(str(path))
        self._waits = bool(re.search("threadgroup_barrier|__syncthreads|__shfl", code))

    def __call__(self, grid, arrays):
        """The first array holds the parameters."""
        words = [word for array in arrays for word in (array.ctypes.data, array.size)]
        fault = self._library.dispatch(
            (ctypes.c_uint * 3)(*grid),
            (ctypes.c_uint * 3)(*self._shape),
            (ctypes.c_size_t * len(words))(*words),
            self._waits,
        )
        if fault:
            raise DeviceError(_FAULTS[fault])
