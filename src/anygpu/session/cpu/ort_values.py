"""Moves tensors of the types that NumPy lacks, such as bfloat16, into and out of ONNX Runtime.

Its own conversion refuses most of them, and returns float8's bits as uint8.
"""

import ctypes
from typing import Any

import numpy as np
import onnx
from onnx import helper, numpy_helper

from anygpu.ir.dtypes import is_added


def is_needed_for_array(data: Any) -> bool:
    return isinstance(data, np.ndarray) and is_added(data.dtype)


def is_needed_for_type(element_type: int) -> bool:
    return bool(element_type) and is_added(helper.tensor_dtype_to_np_dtype(element_type))


def from_array(runtime: Any, array: Any) -> Any:
    if not is_needed_for_array(array):
        return runtime.OrtValue.ortvalue_from_numpy(np.asarray(array, order="C"))
    packed = numpy_helper.from_array(array)
    value = runtime.OrtValue.ortvalue_from_shape_and_type(array.shape, packed.data_type)
    if data := packed.raw_data:
        assert len(data) == value.tensor_size_in_bytes()
        ctypes.memmove(value.data_ptr(), data, len(data))
    return value


def to_array(value: Any) -> Any:
    if not is_needed_for_type(value.element_type()):
        return value.numpy()
    size = value.tensor_size_in_bytes()
    data = ctypes.string_at(value.data_ptr(), size) if size else b""
    packed = onnx.TensorProto(data_type=value.element_type(), dims=value.shape(), raw_data=data)
    return numpy_helper.to_array(packed).copy()
