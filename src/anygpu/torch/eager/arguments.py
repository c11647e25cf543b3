"""The arguments of an eager call: as the key of its plan, and as the inputs of its trace.

Both number the tensors of the device, and the numbers that may vary, in the order that they come.
"""

import enum
import itertools
import operator
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import SymInt, Tensor

from anygpu.errors import UnsupportedError
from anygpu.ir.sizes import Size
from anygpu.runtime.memory.tensor import TENSOR_ALIGNMENT
from anygpu.torch.dtypes import ours
from anygpu.torch.lowerings.registry import OpLowering
from anygpu.torch.runtime import memory
from anygpu.torch.tracing.trace import CallTrace, Layout, Number

_NUMBERS = {bool: torch.bool, int: torch.int64, float: torch.float64}
_PLAIN = {Tensor, torch.nn.Parameter}
_dtype, _is_cpu = operator.attrgetter("dtype"), operator.attrgetter("is_cpu")
_default_dtype = torch.get_default_dtype


class Role(enum.Enum):
    """What the numbers of an argument are to a plan."""

    SETTING = enum.auto()
    OPERAND = enum.auto()  # it may vary from call to call
    SIZE = enum.auto()


_SETTING, _OPERAND, _SIZE = Role
_SETTINGS = itertools.repeat(_SETTING)


class TensorKey(NamedTuple):
    """Keys hold plain tuples of this form, which are quicker to make."""

    dtype: torch.dtype
    shape: Sequence[int]
    strides: Sequence[int]
    offset: int


def role_of(argument: torch.Argument, lowering: OpLowering) -> Role:
    if lowering.varies(argument.name):
        return _OPERAND
    kind: Any = argument.real_type  # which prints as Python's own type
    is_size = "SymInt" in kind.str() or argument.name in lowering.sizes
    return _SIZE if is_size else _SETTING


def describe(tensors: Sequence[Tensor]) -> list[object]:
    """Flat, since a tuple for each would cost as much again to make, hash and collect."""
    return [
        *map(_dtype, tensors),
        *map(Tensor.size, tensors),
        *map(Tensor.stride, tensors),
        *[offset % TENSOR_ALIGNMENT for offset in map(Tensor.storage_offset, tensors)],
    ]


class Arguments:
    """What a call's plan depends on, as `key`, and what it does not.

    In the key, a tensor is a `TensorKey`, and a size is a pair that ends in `SymInt`.
    """

    __slots__ = ("generator", "key", "numbers", "tensors")

    def __init__(self) -> None:
        self.key: list[Any] = [_default_dtype()]
        self.tensors: list[Tensor] = []
        self.numbers: list[Any] = []
        self.generator: torch.Generator | None = None

    def add_column(self, items: Sequence[Any], role: Role) -> None:
        """Like `add`, but quicker over a long list of tensors."""
        if set(map(type, items)) <= _PLAIN and not any(map(_is_cpu, items)):
            self.key += describe(items)
            self.tensors += items
        else:
            self.add(items, itertools.repeat(role))

    def add(self, items: Iterable[Any], roles: Iterable[Role]) -> None:
        key = self.key
        for x, role in zip(items, roles):  # noqa: B905, since a keyword costs as much as an item
            kind = type(x)
            if kind in _PLAIN or (kind not in _NUMBERS and isinstance(x, Tensor)):
                if x.is_cpu or x.is_meta:
                    key.append((x.dtype, x.dim(), x.is_cpu))
                    self.numbers.append(x.item() if x.is_cpu and not x.dim() else None)
                else:
                    key.append(
                        (x.dtype, x.size(), x.stride(), x.storage_offset() % TENSOR_ALIGNMENT)
                    )
                    self.tensors.append(x)
            elif kind in _NUMBERS:
                if role is _OPERAND:
                    key.append(kind)
                    self.numbers.append(x)
                else:  # with its type, since 1, 1.0 and True are equal
                    key.append((x, SymInt if role is _SIZE and kind is int else kind))
            elif kind is list or kind is tuple:
                key.append(len(x))
                self.add(x, itertools.repeat(role) if role is _SIZE else _SETTINGS)
            elif kind is not torch.dtype and isinstance(x, torch._C.Generator):
                self.generator = x
                key.append((None, type(None)))
            else:
                key.append((x, kind))


class ArgumentTracer:
    def __init__(self, lowering: OpLowering, symbolic: Mapping[int, Size] = {}) -> None:
        """`symbolic` has the sizes that are not to be taken as they are."""
        self.trace, self.layouts = CallTrace(), list[Layout]()
        self._lowering, self._numbers, self._symbolic = lowering, itertools.count(), symbolic

    def _number(self, dtype: torch.dtype, is_tensor: bool) -> Number:
        return Number(self.trace, next(self._numbers), ours(dtype), is_tensor)

    def traced(self, x: Any, role: Role = _SETTING) -> Any:
        """The next argument, as a lowering takes it."""
        if isinstance(x, Tensor) and memory.is_ours(x):
            self.layouts.append(Layout.of(x))
            return self.trace.tensor(self.layouts[-1], [self._symbolic.get(n, n) for n in x.size()])
        if isinstance(x, Tensor):
            return self._lowering.host_tensor(self._number(x.dtype, True))
        if role is _OPERAND and type(x) in _NUMBERS:
            return self._number(_NUMBERS[type(x)], False)
        if role is _SIZE and type(x) is int:
            return self._symbolic.get(x, x)
        if isinstance(x, complex):
            raise UnsupportedError("kernels have no complex numbers")
        if isinstance(x, list | tuple):
            return [self.traced(item, role if role is _SIZE else _SETTING) for item in x]
        return x
