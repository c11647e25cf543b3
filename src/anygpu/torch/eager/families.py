"""Which eager calls share a program, and which of their sizes that program takes as fixed.

Calls are of one family if they differ only in their sizes, and the same sizes are equal in each.
So the arguments that PyTorch finds to fit each other in one call also do in the others.

A kernel is faster for knowing the sizes that belong to a model, such as a layer's width, and a new
length must not cost a program. Nothing says which is which, so that is told from the part that a
size plays in the call's graph.
"""

import math
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

from torch import SymInt

from anygpu.compiler.passes.orders import Orders
from anygpu.ir import sizes
from anygpu.ir.graph import Value, walk
from anygpu.ir.sizes import Size, Symbol
from anygpu.ops import attend, convolution, matrix, norms, views
from anygpu.torch.eager.arguments import TensorKey

_LARGEST_FIXED = 4  # a size up to this is more often a matter of structure than of data
_LARGEST_SYMBOLIC = 2**31 - 1  # a larger one stands for "to the end"
_FACTOR, _TILE = 8, 64  # kernels gain from knowing that a size is a multiple of up to so much

_WINDOWED = (convolution.CONV, views.WINDOWS)
_TILED = (matrix.MATMUL, attend.ATTENTION, *_WINDOWED)


class Pattern:
    """A call's key with its sizes taken out: `sizes` has each once, and `key` their numbers."""

    def __init__(self, call: Iterable[Any]) -> None:
        self._numbers: dict[int, int] = {}
        self.key = tuple(map(self._item, call))
        self.sizes = [*self._numbers]

    def _size(self, size: int) -> object:
        if not _LARGEST_FIXED < size <= _LARGEST_SYMBOLIC:
            return size
        return (self._numbers.setdefault(size, len(self._numbers)),)

    def _item(self, item: Any) -> object:
        if type(item) is not tuple:
            return item
        if len(item) == len(TensorKey._fields):
            dtype, shape, strides, _ = item
            ranks = map(sorted({0, *strides}).index, strides)
            return dtype, *map(self._size, shape), *ranks
        return (self._size(item[0]), SymInt) if item[1] is SymInt else item


class Sizing(NamedTuple):
    """How a program takes each size of a pattern: as it is, or as a multiple of a symbol."""

    fixed: tuple[int, ...]  # 0 for a symbolic one
    factors: tuple[int, ...]
    octaves: tuple[int, ...] = ()  # passes look at how large the operands of products are

    def symbolic(self, given: Sequence[int]) -> tuple[dict[int, Size], dict[Symbol, int]]:
        """What stands for each size that is not fixed, and the symbols' values."""
        found, examples = {}, {}
        for number, (size, factor) in enumerate(zip(given, self.factors, strict=True)):
            if not self.fixed[number]:
                symbol = Symbol(symbol_name(number))
                found[size], examples[symbol] = symbol * factor, size // factor
        return found, examples

    def bindings(self, given: Sequence[int]) -> dict[str, int]:
        triples = enumerate(zip(given, self.factors, self.fixed, strict=True))
        return {symbol_name(i): size // by for i, (size, by, is_fixed) in triples if not is_fixed}


def symbol_name(number: int) -> str:
    return f"s{number}"


def any_size(given: Sequence[int]) -> Sizing:
    return Sizing((0,) * len(given), (1,) * len(given))


def as_given(given: Sequence[int]) -> Sizing:
    return Sizing(tuple(given), (1,) * len(given))


def _of_the_model(value: Value, orders: Orders) -> Iterator[Size]:
    if value.op is matrix.MATMUL:
        yield value.shape[-1]
        yield from (x.shape[orders[x][-1]] for x in value.inputs)
    elif value.op is attend.ATTENTION:
        yield from (size for x in value.inputs[:3] for size in (*x.shape[-3:-2], x.shape[-1]))
    elif value.op in (norms.SOFTMAX, norms.NORMALIZE):
        yield from (value.shape[axis] for axis in value.attrs["axes"])
    elif value.op in _WINDOWED:  # they divide many indices
        yield from (size for x in value.inputs for size in x.shape)


class Needs(NamedTuple):
    """What a family's kernels gain from knowing."""

    fixed: frozenset[str]  # the names of symbols
    is_tiled: bool

    @classmethod
    def of(cls, roots: Sequence[Value]) -> "Needs":
        values, orders = walk(roots), Orders()
        wanted = {size for value in values for size in _of_the_model(value, orders)}
        names = frozenset(symbol.name for size in wanted for symbol in sizes.symbols_of(size))
        return cls(names, any(x.op in _TILED for x in values))

    def sizing(self, given: Sequence[int], *, is_general: bool = False) -> Sizing:
        fixed = tuple(
            size * (not is_general and symbol_name(number) in self.fixed)
            for number, size in enumerate(given)
        )
        if not self.is_tiled:
            return Sizing(fixed, tuple([math.gcd(size, _FACTOR) for size in given]))
        factors = tuple(next(n for n in (_TILE, _FACTOR, 1) if size % n == 0) for size in given)
        return Sizing(fixed, factors, tuple(map(int.bit_length, given)))
