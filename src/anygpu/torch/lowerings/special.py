"""What the special functions share: their types, and loops whose length depends on the element."""

from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar

from anygpu import ops
from anygpu.errors import UnsupportedError
from anygpu.ir import dtypes, sizes
from anygpu.ir.dtypes import DType
from anygpu.ir.graph import Value
from anygpu.kernels.custom.kernel import Kernel
from anygpu.torch.lowerings.operands import floating
from anygpu.torch.lowerings.promotion import pointwise

F = TypeVar("F", bound=Callable[..., Any])

_THREADS = 64  # as in the shaders
_MOST_GROUPS = 65535


def single(dtype: DType) -> DType:
    if dtype == dtypes.float64:
        raise UnsupportedError("its kernel has only the precision of float32")
    return floating(dtype)


def special(*overloads: Any) -> Callable[[F], F]:
    return pointwise(*overloads, types=single)


def shader(name: str) -> Kernel:
    return Kernel(Path(__file__).with_name(f"{name}.slang"))


def for_each(kernel: Kernel, a: Value, b: Value, **parameters: float) -> Value:
    """Run a shader of two float32 operands, in which each thread takes every `stride`th element."""
    shape = ops.views.broadcast_shape(a, b.shape)
    count = sizes.product(shape)
    groups = sizes.minimum(sizes.ceil_divide(count, _THREADS), _MOST_GROUPS)
    (result,) = kernel(
        *(ops.broadcast_to(x, shape) for x in (a, b)),
        outputs=[(shape, dtypes.float32)],
        groups=[groups],
        parameters={"count": count, "stride": groups * _THREADS, **parameters},
    )
    return result
