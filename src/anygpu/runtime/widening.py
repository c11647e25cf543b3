"""Learns which of a program's values float16 cannot hold, and remembers them on disk."""

import functools
import json
import threading
from collections.abc import Mapping

import numpy as np

from anygpu.backends import cache
from anygpu.compiler.optimise import Optimised, Options
from anygpu.compiler.passes.delicate import delicate
from anygpu.compiler.passes.magnitudes import typical
from anygpu.compiler.passes.precision import as_large_as
from anygpu.ir import dtypes
from anygpu.ir.dtypes import Array
from anygpu.ir.graph import CONSTANT, Value, walk
from anygpu.runtime.tuned import kernels_version

_FOLDER = "overflows"
_SMALL_INPUT = 2.0**-6  # and so many times smaller than any before it
_PROBES = (0, 3, 5, 2, 6, 1, 4)  # sevenths of an input


def _is_small(array: Array, below: float) -> bool:
    """One look is enough for most. That comes first, since every run pays for it."""
    count = array.size
    return count > 0 and not any(abs(array.item(count * at // 7)) >= below for at in _PROBES)


class Widening:
    """`optimised` keeps in float32 what has overflowed, or small inputs would make vanish."""

    def __init__(self, optimised: Optimised, options: Options) -> None:
        self._start, self._options, self._lock = optimised, options, threading.Lock()
        self._wide: set[Value] = set()
        self._overflowed: list[int] = []  # places in `_order`, in the order of their discovery
        self.optimised, self.has_outgrown_an_output = optimised, False
        self._inputs: dict[str, float] = {}
        if optimised.has_float16 and (cache.directory() / _FOLDER).exists():
            for place in json.loads(cache.load(_FOLDER, self._key) or b"[]"):
                self._note(place)
            self._apply()

    @functools.cached_property
    def _order(self) -> list[Value]:
        return walk(self._start.copies.values())

    @functools.cached_property
    def _key(self) -> str:
        """Other weights of one architecture are told apart by a sample, and need be no more."""

        def described(value: Value) -> object:
            size = typical(value.attrs["array"]) if value.op is CONSTANT else None
            fixed = [x if isinstance(x, int) else None for x in value.shape]
            return value.op.name, value.dtype.char, fixed, size

        graph = [described(value) for value in self._order]
        return cache.key_of(graph, self._options.precision, kernels_version())

    def _note(self, place: int) -> None:
        """Each further overflow is taken to reach twice as far, so that the repeats are few."""
        if place < 0:
            self.has_outgrown_an_output = True
        else:
            layers = 2 ** len(self._overflowed) - 1
            self._wide |= as_large_as(self._order[place], self._order[place:], layers)
        self._overflowed.append(place)

    def _apply(self) -> None:
        self.optimised = self.optimised.widened(self._wide)

    def learn_from_overflow(self, value: Value) -> bool:
        """False if it lies in the caller's memory, whose type is not ours to change."""
        start = self._start
        is_ours = value not in start.unwidenable and any(x.root is value for x in start.groups)
        with self._lock:
            if not (value in self._wide if is_ours else self.has_outgrown_an_output):
                self._note(self._order.index(value) if is_ours else -1)
                cache.store(_FOLDER, self._key, json.dumps(self._overflowed).encode())
                self._apply()
        return is_ours

    def small_inputs(self, inputs: Mapping[str, object]) -> dict[str, float]:
        """The float32 arrays that are far smaller than those before them."""
        found = {}
        for name, x in inputs.items():
            if isinstance(x, np.ndarray) and x.dtype == dtypes.float32:
                below = self._inputs.get(name, 1) * _SMALL_INPUT
                if _is_small(x, below) and 0 < (size := max(x.max(), -x.min())) < below:
                    found[name] = float(size)
        return found

    def learn_from_inputs(self, sizes: Mapping[str, float]) -> None:
        with self._lock:
            self._inputs = {**self._inputs, **sizes}
            self._wide |= delicate(self._order, self._inputs)
            self._apply()
