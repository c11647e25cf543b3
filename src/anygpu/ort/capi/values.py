"""ONNX Runtime's tensors.

A run through the provider costs what these functions do, so they take many tensors at once and
call little else.
"""

import ctypes
import functools
import math
from collections.abc import Iterable

import numpy as np
import onnx
from onnx import TensorProto

from anygpu.errors import UnsupportedError
from anygpu.ir.dtypes import Array, DType
from anygpu.ort.capi.api import CPU, WORD, api, array_of_words, words
from anygpu.ort.capi.callbacks import ffi

_Results = ctypes.c_size_t * 5
_BYTES = ffi.typeof("char *")
_MOST_REMEMBERED = 1024  # a program's addresses and shapes mostly recur

# ONNX's element types, by ONNX Runtime's numbers. Each numbered them as it gained them, so a number
# that is not listed here cannot be assumed to mean the same in both.
ONNX_TYPES: dict[int, int] = {
    **{number: number for number in range(TensorProto.FLOAT4E2M1 + 1)},
    24: TensorProto.UINT2,
    25: TensorProto.INT2,
    26: TensorProto.FLOAT8E8M0,
}
_ELEMENTS_IN_A_BYTE: dict[int, int] = {
    **dict.fromkeys((TensorProto.UINT4, TensorProto.INT4, TensorProto.FLOAT4E2M1), 2),
    **dict.fromkeys((TensorProto.UINT2, TensorProto.INT2), 4),
}


class TensorRef:
    """A tensor, and where it lies. One of a packed type is seen as its bytes."""

    def __init__(self, address: int, element: int, *shape: int) -> None:
        """`element` is ONNX Runtime's number for the type."""
        if element not in ONNX_TYPES:
            raise UnsupportedError(f"ONNX Runtime's element type {element} is not supported")
        self.onnx_type, self.dims = ONNX_TYPES[element], shape
        if packed := _ELEMENTS_IN_A_BYTE.get(self.onnx_type):
            element, shape = TensorProto.UINT8, (-(-math.prod(shape) // packed),)
        self.address, self.element, self.shape = address, element, shape
        self.dtype: DType = onnx.helper.tensor_dtype_to_np_dtype(ONNX_TYPES[element])
        self.nbytes = math.prod(shape) * self.dtype.itemsize

    @functools.cached_property
    def view(self) -> Array:
        """For one in the host's memory. It neither owns that memory nor touches it."""
        memory = ffi.buffer(ffi.cast(_BYTES, self.address), self.nbytes)
        return np.ndarray(self.shape, self.dtype, memory)


tensor_ref = functools.lru_cache(_MOST_REMEMBERED)(TensorRef)


def copies(sources: Iterable[int], targets: Iterable[int]) -> list[tuple[TensorRef, int]]:
    """Each source, and its target's address."""
    pairs, at = [], ctypes.addressof(out := _Results())
    for source, target in zip(sources, targets, strict=True):
        if status := (
            api.GetTensorElementTypeAndShapeDataReference(source, at, at + WORD, at + 2 * WORD)
            or api.GetTensorData(source, at + 3 * WORD)
            or api.GetTensorData(target, at + 4 * WORD)
        ):
            api.check(status)
        element, sizes, rank, address, destination = out[:]
        pairs.append((tensor_ref(address, element, *words(sizes, rank)), destination))
    return pairs


def locate(value: int) -> TensorRef:
    return copies([value], [value])[0][0]


def inputs_of(context: int, numbers: Iterable[int]) -> list[list[int]]:
    """A node's inputs, each with its address."""
    inputs, at = [], ctypes.addressof(out := _Results())
    for number in numbers:
        status = api.KernelContext_GetInput(context, number, at)
        if status := status or api.GetTensorData(out[0], at + WORD):
            api.check(status)
        inputs.append(out[:2])
    return inputs


def outputs_of(context: int, shapes: Iterable[tuple[int, tuple[int, ...]]]) -> list[list[int]]:
    """A node's outputs of these numbers and shapes, which this allocates, with their addresses."""
    outputs, at = [], ctypes.addressof(out := _Results())
    for number, shape in shapes:
        sizes = array_of_words(len(shape))(*shape)
        status = api.KernelContext_GetOutput(context, number, sizes, len(shape), at)
        if status := status or api.GetTensorData(out[0], at + WORD):
            api.check(status)
        outputs.append(out[:2])
    return outputs


def is_on_host(value: int) -> bool:
    return bool(api.MemoryDevice_GetDeviceType(api.Value_GetMemoryDevice(value)) == CPU)


def copy_to_proto(value: int, proto: onnx.TensorProto) -> None:
    """For a tensor of numbers in the host's memory. Both pack narrow types alike."""
    tensor = locate(value)
    proto.data_type = tensor.onnx_type
    proto.dims.extend(tensor.dims)
    proto.raw_data = tensor.view.tobytes() if tensor.nbytes else b""
