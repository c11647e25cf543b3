"""ONNX Runtime's tensors."""

import ctypes
import functools
import math
from typing import NamedTuple

import numpy as np
import onnx

from anygpu.ir.dtypes import Array, DType
from anygpu.ort.api import CPU, WORD, api, words
from anygpu.ort.callbacks import ffi

dtype_of = functools.cache(onnx.helper.tensor_dtype_to_np_dtype)

_Results = ctypes.c_size_t * 4
_BYTES = ffi.typeof("char *")


class Located(NamedTuple):
    """A tensor, and where it lies."""

    address: int
    dtype: DType
    shape: tuple[int, ...]

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize

    def view(self) -> Array:
        """For one in the host's memory."""
        return np.ndarray(
            self.shape, self.dtype, ffi.buffer(ffi.cast(_BYTES, self.address), self.nbytes)
        )


def _describe(value: int) -> tuple[int, int, list[int]]:
    results = _Results()
    at = ctypes.addressof(results)
    api.check(
        api.GetTensorElementTypeAndShapeDataReference(value, at, at + WORD, at + 2 * WORD)
        or api.GetTensorData(value, at + 3 * WORD)
    )
    element, shape, rank, address = results
    return address, element, words(shape, rank)


def locate(value: int) -> Located:
    address, element, shape = _describe(value)
    return Located(address, dtype_of(element), tuple(shape))


def is_on_host(value: int) -> bool:
    return bool(api.MemoryDevice_GetDeviceType(api.Value_GetMemoryDevice(value)) == CPU)


def copy_to_proto(value: int, proto: onnx.TensorProto) -> None:
    """For a tensor of numbers in the host's memory. Both pack four-bit types alike."""
    address, proto.data_type, shape = _describe(value)
    proto.dims.extend(shape)
    size = api.get(api.GetTensorSizeInBytes, value)
    proto.raw_data = ffi.buffer(ffi.cast(_BYTES, address), size)[:] if size else b""
