"""Refuses tensors of absurd sizes as a model is imported, before anything is allocated."""

import math
from collections.abc import Collection, Iterable

from anygpu import limits
from anygpu.errors import InputError
from anygpu.ir import sizes
from anygpu.ir.graph import Value
from anygpu.ir.guards import Guards
from anygpu.ir.sizes import Shape, Symbol


def check_rank(rank: int, most: int = limits.MOST_RANK) -> None:
    if rank > most:
        raise InputError(f"a tensor would have {rank} axes, but the limit is {limits.MOST_RANK}")


def check_elements(shape: Collection[int], most: int = limits.MOST_ELEMENTS) -> None:
    """An empty tensor counts by its other axes, since strides are made of them."""
    if math.prod(filter(None, shape)) > most:
        raise InputError(
            f"a tensor of shape {list(shape)} is too large: the limit is {most:,} elements"
        )


class Bounds:
    """Looks at each distinct shape of a graph once."""

    def __init__(self, guards: Guards) -> None:
        self._guards = guards
        self._seen: set[Shape] = set()
        self._chosen: set[Symbol] = set()
        self._guarded: set[frozenset[Symbol]] = set()

    def distrust(self, symbols: Iterable[Symbol]) -> None:
        """These stand for a tensor's elements, which unlike its sizes are free to be absurd."""
        self._chosen.update(symbols)

    def check(self, value: Value) -> None:
        shape = value.shape
        if shape in self._seen:
            return
        check_rank(len(shape), limits.MOST_NUMPY_RANK)
        for size in shape:
            if not sizes.is_nonnegative(size):
                self._guards.require_at_most(0, size, f"the size {size} is negative")
        check_elements([self._guards.example(size) or 0 for size in shape])
        chosen = frozenset[Symbol]().union(*map(sizes.symbols_of, shape)) & self._chosen
        if chosen and chosen not in self._guarded:  # once, since each guard costs new sizes time
            self._guarded.add(chosen)
            self._guards.at_most(value.size, limits.MOST_ELEMENTS)
        self._seen.add(shape)
