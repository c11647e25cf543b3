"""The arguments of an eager call: as the key of its plan, and as the inputs of its trace.

Both number the tensors of the device, and the numbers that may vary, in the order that they come.
"""

import itertools
import operator
from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch import Tensor

from anygpu.errors import UnsupportedError
from anygpu.runtime.memory.tensor import TENSOR_ALIGNMENT
from anygpu.torch.dtypes import ours
from anygpu.torch.lowerings.registry import OpLowering
from anygpu.torch.runtime import memory
from anygpu.torch.tracing.trace import CallTrace, Layout, Number

_NUMBERS = {bool: torch.bool, int: torch.int64, float: torch.float64}
_NEVER = itertools.repeat(False)
_PLAIN = {Tensor, torch.nn.Parameter}
_dtype, _is_cpu = operator.attrgetter("dtype"), operator.attrgetter("is_cpu")


def describe(tensors: Sequence[Tensor]) -> list[object]:
    """Flat, since a tuple for each would cost as much again to make, hash and collect."""
    return [
        *map(_dtype, tensors),
        *map(Tensor.size, tensors),
        *map(Tensor.stride, tensors),
        *[offset % TENSOR_ALIGNMENT for offset in map(Tensor.storage_offset, tensors)],
    ]


class Arguments:
    """What a call's plan depends on, as `key`, and what it does not."""

    __slots__ = ("generator", "key", "numbers", "tensors")

    def __init__(self) -> None:
        self.key: list[object] = [torch.get_default_dtype()]
        self.tensors: list[Tensor] = []
        self.numbers: list[Any] = []
        self.generator: torch.Generator | None = None

    def add_column(self, items: Sequence[Any], varies: bool) -> None:
        """Like `add`, but quicker over a long list of tensors."""
        if set(map(type, items)) <= _PLAIN and not any(map(_is_cpu, items)):
            self.key += describe(items)
            self.tensors += items
        else:
            self.add(items, itertools.repeat(varies))

    def add(self, items: Iterable[Any], varying: Iterable[bool]) -> None:
        key = self.key
        for x, varies in zip(items, varying, strict=False):
            kind = type(x)
            if kind is list or kind is tuple:
                key.append(len(x))
                self.add(x, _NEVER)
            elif kind in _NUMBERS:
                key.append(kind if varies else (x, kind))  # since 1, 1.0 and True are equal
                if varies:
                    self.numbers.append(x)
            elif isinstance(x, Tensor):
                if x.is_cpu or x.is_meta:
                    key.append((x.dtype, x.dim(), x.is_cpu))
                    self.numbers.append(x.item() if x.is_cpu and not x.dim() else None)
                else:
                    offset = x.storage_offset() % TENSOR_ALIGNMENT
                    key.append((x.dtype, x.shape, x.stride(), offset))
                    self.tensors.append(x)
            elif isinstance(x, torch._C.Generator):
                self.generator = x
                key.append((None, type(None)))
            else:
                key.append((x, kind))


class ArgumentTracer:
    def __init__(self, lowering: OpLowering) -> None:
        self.trace, self.layouts = CallTrace(), list[Layout]()
        self._lowering, self._numbers = lowering, itertools.count()

    def _number(self, dtype: torch.dtype, is_tensor: bool) -> Number:
        return Number(self.trace, next(self._numbers), ours(dtype), is_tensor)

    def traced(self, x: Any, varies: bool = False) -> Any:
        """The next argument, as a lowering takes it."""
        if isinstance(x, Tensor) and memory.is_ours(x):
            self.layouts.append(Layout.of(x))
            return self.trace.tensor(self.layouts[-1], x.shape)
        if isinstance(x, Tensor):
            return self._lowering.host_tensor(self._number(x.dtype, True))
        if varies and type(x) in _NUMBERS:
            return self._number(_NUMBERS[type(x)], False)
        if isinstance(x, complex):
            raise UnsupportedError("kernels have no complex numbers")
        return [self.traced(item) for item in x] if isinstance(x, list | tuple) else x
