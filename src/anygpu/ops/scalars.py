"""Element-wise operations on single sizes, so that shape arithmetic of any type stays an integer.

A float is held as the bits of a float64. A function's name has all that defines it.
"""

import functools
import struct
from collections.abc import Callable

import numpy as np
from numpy.typing import ArrayLike

from anygpu.ir import dtypes
from anygpu.ir.dtypes import Array, DType
from anygpu.ir.sizes import Apply, Size
from anygpu.ops import elementwise

_FLOAT, _BITS = struct.Struct("<d"), struct.Struct("<q")
_OPS = {x.op.name: x.op for x in vars(elementwise).values() if isinstance(x, elementwise.Pointwise)}


def encoded(number: float, dtype: DType) -> int:
    return _BITS.unpack(_FLOAT.pack(number))[0] if dtype in dtypes.FLOATS else int(number)


def decoded(sizes: ArrayLike, dtype: DType) -> Array:
    bits = np.asarray(np.asarray(sizes, object) % 2**64, np.uint64)
    return (bits.view(np.float64) if dtype in dtypes.FLOATS else bits).astype(dtypes.widened(dtype))


@functools.cache
def scalar_function(name: str) -> Callable[[int, int], int]:
    """Of a name such as "less float32 bool". One with a single operand ignores its second."""
    operation, *types = name.split()
    source, result = map(np.dtype, types)
    op = elementwise.CAST if operation == "cast" else _OPS[operation]
    arity = 1 if op is elementwise.CAST else elementwise.arity_of(op.numpy)
    attrs = {"dtype": result} if op is elementwise.CAST else {}

    @functools.lru_cache(maxsize=1024)
    def function(*operands: int) -> int:
        with np.errstate(all="ignore"):
            number = op.numpy(*(decoded(x, source) for x in operands[:arity]), **attrs)
            return encoded(np.asarray(number).astype(dtypes.widened(result)).item(), result)

    function.__name__ = name
    return function


def is_scalar_operation(name: str) -> bool:
    return name == "cast" or name in _OPS


def applied(operation: str, source: DType, result: DType, *operands: Size) -> Size:
    function = scalar_function(f"{operation} {source.name} {result.name}")
    if all(isinstance(x, int) for x in operands):
        return function(*operands)  # type: ignore[arg-type]
    return Apply(function, *operands, nonnegative=result == dtypes.bool_)
