"""Element types. They are NumPy's, with bfloat16 from ml_dtypes."""

from typing import Any

import ml_dtypes
import numpy as np
from numpy.typing import ArrayLike, DTypeLike, NDArray

from anygpu.errors import InputError, UnsupportedError

DType = np.dtype[Any]
Array = NDArray[Any]

bool_: DType = np.dtype(np.bool_)
int8: DType = np.dtype(np.int8)
int16: DType = np.dtype(np.int16)
int32: DType = np.dtype(np.int32)
int64: DType = np.dtype(np.int64)
uint8: DType = np.dtype(np.uint8)
uint16: DType = np.dtype(np.uint16)
uint32: DType = np.dtype(np.uint32)
uint64: DType = np.dtype(np.uint64)
bfloat16: DType = np.dtype(ml_dtypes.bfloat16)
float16: DType = np.dtype(np.float16)
float32: DType = np.dtype(np.float32)
float64: DType = np.dtype(np.float64)

FLOATS = frozenset({bfloat16, float16, float32, float64})
SIGNED = frozenset({int8, int16, int32, int64})
UNSIGNED = frozenset({uint8, uint16, uint32, uint64})
INTEGERS = SIGNED | UNSIGNED
NUMBERS = FLOATS | INTEGERS
ALL = NUMBERS | {bool_}


def as_dtype(dtype: DTypeLike) -> DType:
    try:
        result = np.dtype(dtype)
    except TypeError:
        raise InputError(f"{dtype!r} is not an element type") from None
    if result not in ALL:
        raise UnsupportedError(f"tensors of type {result} are not supported")
    return result


def is_added(dtype: DType) -> bool:
    """Whether it is one that ml_dtypes adds to NumPy, such as bfloat16 or int4."""
    return dtype.type.__module__ == ml_dtypes.__name__


def refuse_masked(data: object, what: str) -> None:
    """NumPy would silently hand over whatever lies under a mask."""
    if isinstance(data, list | tuple) and data and not isinstance(data[0], int | float):
        for item in data:
            refuse_masked(item, what)
    elif hasattr(type(data), "mask") and isinstance(data, np.ndarray) and np.ma.is_masked(data):
        raise InputError(f"{what} has masked elements; give them values with its `filled` method")


def native(data: ArrayLike, dtype: DTypeLike | None = None) -> Array:
    """As a plain array in this machine's byte order."""
    if type(data) is not np.ndarray:
        refuse_masked(data, "an array")
    array = np.asarray(data, dtype)
    return array if array.dtype.isnative else array.astype(array.dtype.newbyteorder("="))


def widened(dtype: DType) -> DType:
    """The type that arithmetic runs in: 16-bit floats compute in float32."""
    return float32 if dtype in (float16, bfloat16) else dtype


def lowest(dtype: DType) -> float:
    """The identity of `maximum`."""
    return -np.inf if dtype in FLOATS else 0 if dtype == bool_ else int(np.iinfo(dtype).min)


def highest(dtype: DType) -> float:
    """The identity of `minimum`."""
    return np.inf if dtype in FLOATS else 1 if dtype == bool_ else int(np.iinfo(dtype).max)
