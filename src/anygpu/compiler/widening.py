"""Learns which of a program's values float16 cannot hold, and remembers them on disk."""

import functools
import json
import threading
from collections.abc import Mapping

from anygpu.backends import cache
from anygpu.compiler.optimise import Optimised
from anygpu.compiler.options import Options
from anygpu.compiler.passes.delicate import delicate
from anygpu.compiler.passes.magnitudes import typical
from anygpu.compiler.passes.precision import as_large_as
from anygpu.compiler.tuned import kernels_version
from anygpu.ir.graph import CONSTANT, Value, walk
from anygpu.module.plan import NOT_OURS

_FOLDER = "overflows"


class Widening:
    """`optimised` keeps in float32 what has overflowed, or small inputs would make vanish."""

    def __init__(self, optimised: Optimised, options: Options) -> None:
        self._start, self._options, self._lock = optimised, options, threading.Lock()
        self._wide: set[Value] = set()
        self.overflowed: list[int] = []  # places in `_order`, in the order of their discovery
        self.optimised, self.has_outgrown_an_output = optimised, False
        self.smallest: dict[str, float] = {}  # the magnitudes of inputs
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
            size = typical(value) if value.op is CONSTANT else None
            fixed = [x if isinstance(x, int) else None for x in value.shape]
            return value.op.name, value.dtype.char, fixed, size

        graph = [described(value) for value in self._order]
        return cache.key_of(graph, self._options.precision, kernels_version())

    def _note(self, place: int) -> None:
        """Each further overflow is taken to reach twice as far, so that the repeats are few."""
        if place == NOT_OURS:
            self.has_outgrown_an_output = True
        else:
            layers = 2 ** len(self.overflowed) - 1
            self._wide |= as_large_as(self._order[place], self._order[place:], layers)
        self.overflowed.append(place)

    def _apply(self) -> None:
        self.optimised = self.optimised.widened(self._wide)

    @functools.cached_property
    def _numbers(self) -> dict[Value, int]:
        ours = {x.root for x in self._start.groups}.difference(self._start.unwidenable)
        return {value: number for number, value in enumerate(self._order) if value in ours}

    def number_of(self, value: Value) -> int:
        return self._numbers.get(value, NOT_OURS)

    def learn_from_overflow(self, number: int) -> bool:
        """False if the value lies in the caller's memory, whose type is not ours to change."""
        is_ours = number != NOT_OURS
        with self._lock:
            if not (self._order[number] in self._wide if is_ours else self.has_outgrown_an_output):
                self._note(number)
                cache.store(_FOLDER, self._key, json.dumps(self.overflowed).encode())
                self._apply()
        return is_ours

    def widen_all(self) -> None:
        with self._lock:
            self._wide.update(self._order)
            self._apply()

    def learn_from_inputs(self, sizes: Mapping[str, float]) -> None:
        with self._lock:
            self.smallest = {**self.smallest, **sizes}
            self._wide |= delicate(self._order, self.smallest)
            self._apply()
