"""The shared library that ONNX Runtime loads, which the package's build makes from loader.c."""

import ctypes
import functools
import sys
import sysconfig
from pathlib import Path

from anygpu.errors import UnsupportedError

# By Python's own platform, since an x64 Python may be running on an Arm64 Windows.
_ENDINGS = {
    "linux-x86_64": "x64.so",
    "linux-aarch64": "arm64.so",
    "win-amd64": "x64.dll",
    "win-arm64": "arm64.dll",
}


def library_path() -> str:
    """The provider's library, for ONNX Runtime to register in a program of any language."""
    platform, bits = sysconfig.get_platform(), sys.maxsize.bit_length() + 1
    if platform not in _ENDINGS or bits != 64:
        raise UnsupportedError(
            "the provider for ONNX Runtime needs a 64-bit Python for Linux or Windows, on x86-64 "
            f"or Arm64, and this is a {bits}-bit one for {platform}: use anygpu.Session"
        )
    path = Path(__file__).absolute().with_name(f"anygpu_provider_{_ENDINGS[platform]}")
    if not path.is_file():
        raise UnsupportedError(f"{path} is missing; installing anygpu with pip builds it")
    return str(path)


@functools.cache
def library() -> ctypes.CDLL:
    """ctypes never unloads it."""
    return ctypes.CDLL(library_path())


def returns_zero() -> int:
    """The address of native code that returns 0, whatever its arguments, until the process ends."""
    return ctypes.cast(library().ReleaseEpFactory, ctypes.c_void_p).value or 0
