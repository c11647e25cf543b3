"""Covers ranges of sizes exactly, with one run for each set of sizes that share their plans."""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from anygpu.errors import InputError
from anygpu.ir.dtypes import Array
from anygpu.module.expressions import Bindings, Conditions
from anygpu.module.function import Signature
from anygpu.runtime.program import Data, Program, bind_symbols

MOST_COMBINATIONS = 1 << 24
MOST_REFUSALS = 256  # of sizes that no earlier run has shown to be invalid
_AT_ONCE = 1 << 16

# The shape of each input, from a size for each range. It must also take arrays of sizes.
ShapesAt = Callable[[Sequence[Any]], Mapping[str, tuple[Any, ...]]]


class _Seen(NamedTuple):
    """A program that a run came to."""

    signature: Signature
    plan: Sequence[Conditions]
    bindings: Bindings
    fed: dict[str, str]  # the model's name for each of its inputs that the caller gave


def _settles(run: Sequence[_Seen], shapes: Mapping[str, tuple[Any, ...]]) -> Any:
    """Where the same plans serve, or the model is sure to refuse the sizes."""
    same, refused = np.True_, np.False_
    for signature, plan, bindings, fed in run:
        symbols: dict[str, Any] = {}
        for name, given in fed.items():
            for size, actual in zip(signature.inputs[name].shape, shapes[given], strict=True):
                expected = symbols.setdefault(size, actual) if isinstance(size, str) else size
                same = same & (actual == expected)
        symbols = {**bindings, **symbols}
        for number, holds in enumerate(signature.guards.each(symbols)):
            refused = refused | (same & ~holds & (number in signature.refusals))
            same = same & holds
        for holds in (x for conditions in plan for x in conditions.each(symbols)):
            same = same & holds
    return same | refused


class Coverage:
    """The combinations of sizes that no run has stood for yet. Give each run `watch`."""

    def __init__(self, ranges: Sequence[Sequence[int]], shapes_at: ShapesAt) -> None:
        if (count := math.prod(map(len, ranges))) > MOST_COMBINATIONS:
            raise InputError(
                f"the ranges have {count:,} combinations of sizes, and the limit is "
                f"{MOST_COMBINATIONS:,}; give them a step, or narrow them"
            )
        self._ranges, self._shapes_at = [np.sort(x) for x in ranges], shapes_at
        self._left = np.arange(count, dtype=np.int32)
        self._run: list[_Seen] = []

    def _sizes(self, numbers: Array) -> list[Array]:
        places = np.unravel_index(numbers, [*map(len, self._ranges)]) if self._ranges else ()
        return [sizes[at] for sizes, at in zip(self._ranges, places, strict=True)]

    def drop(self, where: Callable[[Mapping[str, tuple[Any, ...]]], Any]) -> None:
        """`where` is given the inputs' shapes, with arrays for sizes."""
        parts = np.split(self._left, range(_AT_ONCE, len(self._left), _AT_ONCE))
        found = ((x, where(self._shapes_at(self._sizes(x)))) for x in parts)
        self._left = np.concatenate([x[~np.broadcast_to(gone, x.shape)] for x, gone in found])

    def watch(self, inputs: Mapping[str, Any]) -> Callable[[Program, Any, Bindings], None]:
        """For a run on these inputs of the model."""
        names, seen = {id(x): name for name, x in inputs.items()}, set[Program]()

        def watch(program: Program, given: Mapping[str, Data], known: Bindings) -> None:
            if program not in seen:
                seen.add(program)
                bindings = bind_symbols(program._signature.inputs, given, known)
                fed = {name: names[id(x)] for name, x in given.items() if id(x) in names}
                self._run.append(_Seen(program._signature, program.served(bindings), bindings, fed))

        return watch

    def settle(self) -> None:
        """Drop what the run that has just been watched stands for."""
        run, self._run = self._run, []
        self.drop(lambda shapes: _settles(run, shapes))

    def points(self, largest_first: bool) -> Iterator[list[int]]:
        """A size for each range, until none is left."""
        while len(self._left):
            at, self._run = -1 if largest_first else 0, []
            point, self._left = self._left[at], np.delete(self._left, at)
            yield [*map(int, self._sizes(point))]
