"""What CUDA's driver says of its devices, and the compiler that Slang needs for them."""

import ctypes
import functools
import sys
from typing import NamedTuple

from anygpu.errors import DeviceError

# Of CUdevice_attribute.
_SHARED_MEMORY_PER_BLOCK, _MULTIPROCESSOR_COUNT, _INTEGRATED = 8, 16, 18


class CudaDevice(NamedTuple):
    name: str
    uuid: bytes
    luid: bytes  # as SlangPy knows it
    memory: int
    cores: int
    shared_memory: int
    is_integrated: bool
    driver: str


@functools.cache
def _driver() -> ctypes.CDLL:
    name = "nvcuda.dll" if sys.platform == "win32" else "libcuda.so.1"
    try:
        return ctypes.CDLL(name)
    except OSError:
        raise DeviceError(f"NVIDIA's driver is not installed: there is no {name}") from None


def _call(function: str, *arguments: object) -> None:
    if status := getattr(_driver(), function)(*arguments):
        name = ctypes.c_char_p(b"an unknown error")
        _driver().cuGetErrorName(status, ctypes.byref(name))
        raise DeviceError(f"CUDA's {function} failed with {(name.value or b'').decode()}")


def _number(function: str, *arguments: object) -> int:
    result = ctypes.c_int()
    _call(function, ctypes.byref(result), *arguments)
    return result.value


def _describe(index: int) -> CudaDevice:
    device = _number("cuDeviceGet", index)
    name, memory = ctypes.create_string_buffer(256), ctypes.c_size_t()
    uuid, luid = ctypes.create_string_buffer(16), ctypes.create_string_buffer(16)
    _call("cuDeviceGetName", name, len(name), device)
    _call("cuDeviceTotalMem_v2", ctypes.byref(memory), device)
    _call("cuDeviceGetUuid_v2", uuid, device)
    if sys.platform == "win32":
        _call("cuDeviceGetLuid", luid, ctypes.byref(ctypes.c_uint()), device)
    version = _number("cuDriverGetVersion")
    return CudaDevice(
        name=name.value.decode(errors="replace"),
        uuid=uuid.raw,
        luid=luid.raw if sys.platform == "win32" else uuid.raw,
        memory=memory.value,
        cores=_number("cuDeviceGetAttribute", _MULTIPROCESSOR_COUNT, device),
        shared_memory=_number("cuDeviceGetAttribute", _SHARED_MEMORY_PER_BLOCK, device),
        is_integrated=bool(_number("cuDeviceGetAttribute", _INTEGRATED, device)),
        driver=f"CUDA {version // 1000}.{version % 1000 // 10}",
    )


def devices() -> list[CudaDevice]:
    _call("cuInit", 0)
    return [_describe(index) for index in range(_number("cuDeviceGetCount"))]


def require_compiler() -> None:
    """Slang asks the loader for NVRTC by this name, which NVIDIA's wheels do not have."""
    if sys.platform == "linux":
        name = "libnvrtc.so"  # PyInstaller would bundle a library that the call itself names
        try:
            ctypes.CDLL(name)
        except OSError:
            raise DeviceError(
                "CUDA's kernels need libnvrtc.so: install the CUDA Toolkit, or add its folder "
                "lib64 to LD_LIBRARY_PATH"
            ) from None
