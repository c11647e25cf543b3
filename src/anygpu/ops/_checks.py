"""Argument handling that the operator families share."""

from collections.abc import Collection, Sequence
from typing import TypeAlias

from anygpu.errors import InputError
from anygpu.ir.dtypes import DType
from anygpu.ir.graph import Value

Axes: TypeAlias = int | Sequence[int] | None


def axis_of(axis: int, rank: int) -> int:
    if not -rank <= axis < rank:
        raise InputError(f"axis {axis} is out of range for a tensor of rank {rank}")
    return int(axis) % rank


def axes_of(axes: Axes, rank: int) -> tuple[int, ...]:
    """Sorted and not negative. None means every axis."""
    if axes is None:
        return tuple(range(rank))
    listed = axes if isinstance(axes, Sequence) else [axes]
    result = sorted(axis_of(axis, rank) for axis in listed)
    if len(set(result)) != len(result):
        raise InputError(f"axes {list(listed)} name one axis twice")
    return tuple(result)


def common_type(name: str, values: Sequence[Value], allowed: Collection[DType]) -> DType:
    dtype = values[0].dtype
    if any(value.dtype != dtype for value in values):
        types = " and ".join(str(value.dtype) for value in values)
        raise InputError(f"{name} needs operands of one type, but got {types}")
    if dtype not in allowed:
        raise InputError(f"{name} is not defined for {dtype}")
    return dtype


def one_of(what: str, name: str, known: Collection[str]) -> str:
    if name not in known:
        raise InputError(f"unknown {what} {name!r}; it may be {', '.join(known)}")
    return name


def check_gradient(grad: Value, result: Value) -> Value:
    """`grad`, which must have the type and the shape of `result`."""
    message = (
        f"the gradient is {grad.dtype}{list(grad.shape)}, "
        f"but the result is {result.dtype}{list(result.shape)}"
    )
    if (grad.dtype, grad.rank) != (result.dtype, result.rank):
        raise InputError(message)
    for own, wanted in zip(grad.shape, result.shape, strict=True):
        grad.graph.guards.require_equal(own, wanted, message)
    return grad
