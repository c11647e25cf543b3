"""Writes a graph as Python source, line by line, and runs each line to learn its type and shape.

Every decision comes from a string of bytes, and a zero is always the plainest choice. So any bytes
give a valid graph, and Hypothesis shrinks a graph by shrinking them.
"""

import itertools
import math
import random
from typing import NamedTuple

import numpy as np

import anygpu
from anygpu.compiler.emit import ExpressionWriter, SymbolNames
from anygpu.ir import dtypes, sizes
from anygpu.ir.graph import walk
from tests.differential.operands import MAGNITUDES, Operands

IMPORTS = """\
from math import inf

from anygpu import ops
from anygpu.ops.resampling import resample
from anygpu.ops.sorting import suppress_sorted
"""
FLOATS = ("float32", "float16", "bfloat16", "float64")
INTEGERS = ("int32", "int8", "uint8", "int64", "uint32", "int16", "uint16", "uint64")
NUMBERS = (*FLOATS, *INTEGERS)
ALL = (*NUMBERS, "bool")

_SIZES = (2, 3, 4, 8, 5, 1, 16, 7, 4, 8, 12, 1, 17, 24, 32, 3, 33, 64, 6, 16, 65, 130, 256, 257)
_LONG_SIZES = (1000, 1025, 4100, 16500, 40000)
_SCALABLE = ("grid", "normal", "weights")
_USUAL_ELEMENTS = 4096
_MOST_ELEMENTS = 1 << 18
_MOST_MULTIPLICATIONS = 1 << 25


class Unfit(Exception):
    """A step does not fit the values at hand, and is left out."""


class Term(NamedTuple):
    name: str
    value: anygpu.Value

    def __str__(self):
        return self.name

    __repr__ = __str__

    @property
    def shape(self):
        return self.value.shape

    @property
    def rank(self):
        return self.value.rank

    @property
    def dtype(self):
        return self.value.dtype.name

    def length(self, axis):
        """As source."""
        size = self.shape[axis]
        return str(size) if isinstance(size, int) else f"{self}.shape[{axis}]"


def _can_name(size):
    return isinstance(size, int | sizes.Symbol)


class Draft:
    """`sibling` picks one of the graphs that differ in their fixed sizes and their numbers.

    Only a graph whose usual `floats` are float64 has any. An `extreme` one has operands of very
    different magnitudes.
    """

    def __init__(self, floats, runs, *, hinted, sibling, extreme=False):
        self.floats, self._sibling, self._extreme = floats, sibling, extreme
        self._operands = Operands(runs[0] if hinted else None)
        self._runs = [self._operands.bindings(lengths) for lengths in runs]
        self._names = {"g": self._operands}
        exec(IMPORTS, self._names)
        self.lines, self.terms, self.results = [], [], []
        self._bytes = iter(())

    def choose_from(self, choices):
        self._bytes = itertools.cycle(choices)

    def below(self, count):
        return next(self._bytes) % count

    def pick(self, *options):
        return options[self.below(len(options))]

    def chance(self, share):
        return next(self._bytes) >= 256 * (1 - share)

    def axis(self, x):
        return x.rank - 1 - self.below(x.rank)

    def axes(self, x):
        chosen = self.below(256)
        return tuple(a for a in range(x.rank) if chosen >> a & 1) or (x.rank - 1,)

    def dtype(self, allowed=ALL):
        if self.floats in allowed and not self.chance(0.3):
            return self.floats
        return self.pick(*(x for x in allowed if x != "float64" or x == self.floats))

    def largest(self, size):
        return max(sizes.evaluate(size, bindings) for bindings in self._runs)

    def fixed(self, *options):
        """A sibling's size has as many factors of 2, up to 16, and so mostly the same shaders."""
        size = self.pick(*options)
        if size == 1 or not self._sibling:
            return size
        steps = random.Random(1000 * size + self._sibling).randrange(3 + self._sibling // 8)
        return size + steps * min(2 * (size & -size), 16)

    def size(self, most=300):
        symbols = [x for x in self._runs[0] if self.largest(x) <= most]
        if symbols and self.chance(0.4):
            return self.pick(*symbols)
        if self.chance(0.015):
            return 0
        return self.fixed(*(x for x in _SIZES if x <= max(most, 2)))

    def shape(self, rank=None):
        rank = self.pick(2, 1, 3, 2, 4, 3, 2, 4, 1, 3, 5, 0) if rank is None else rank
        if 1 <= rank <= 2 and self.chance(0.08):
            shape = [self.fixed(*_LONG_SIZES), self.pick(1, 2, 3)][:rank]
            return shape[:: self.pick(-1, 1)]
        shape, room = [], _USUAL_ELEMENTS
        for _ in range(rank):
            shape.append(self.size(room))
            room //= max(self.largest(shape[-1]), 1)
        return shape[:: self.pick(-1, 1)]

    def let(self, code):
        name = f"v{len(self.lines)}"
        self.lines.append(f"{name} = {code}")
        exec(self.lines[-1], self._names)
        term = Term(name, self._names[name])
        if max(self.largest(x.size) for x in walk([term.value])) > _MOST_ELEMENTS or term.rank > 7:
            raise Unfit
        self.terms.append(term)
        return term

    def afford(self, result, depth):
        if self.largest(result.value.size * depth) > _MOST_MULTIPLICATIONS:
            raise Unfit
        return result

    def fresh(self, shape, dtype, kind=None, *, constant=False):
        """An input, or a constant if that is wanted and the shape is fixed."""
        if not all(map(_can_name, shape)):
            raise Unfit
        kind = kind or self.pick("grid", "normal", "normal", "grid", "positive", "grid", "special")
        if self._extreme and dtype in FLOATS and kind in _SCALABLE and self.chance(0.5):
            kind = self.pick("large", "small", *MAGNITUDES)
        shape = tuple(size if isinstance(size, int) else size.name for size in shape)
        leaf = "constant" if constant and all(isinstance(x, int) for x in shape) else "input"
        if leaf == "constant" and math.prod(shape) > _MOST_ELEMENTS:
            raise Unfit
        seed = len(self.lines) + 100 * self._sibling
        return self.let(f"g.{leaf}({shape}, {dtype!r}, {kind!r}, {seed})")

    def weights(self, shape, dtype, kind=None):
        kind = kind or self.pick("grid", "weights", "weights")
        return self.fresh(shape, dtype, kind, constant=not self.chance(0.2))

    def existing(self, fits):
        """Mostly the last step's result, and otherwise any value, which is then shared."""
        pool = self.terms if self.chance(0.25) else self.results[-1:]
        pool = [x for x in pool if fits(x)] or [x for x in self.results if fits(x)]
        return self.pick(*reversed(pool)) if pool else None

    def operand(self, allowed=ALL, ranks=range(8)):
        x = None if self.chance(0.06) else self.existing(lambda x: x.rank in ranks)
        if x is None:
            rank = None if 0 in ranks else self.pick(*ranks[:3])
            return self.fresh(self.shape(rank), self.dtype(allowed), constant=self.chance(0.1))
        return x if x.dtype in allowed else self.cast(x, self.dtype(allowed))

    def cast(self, x, dtype):
        if x.dtype in FLOATS and dtype in ("uint32", "uint64"):  # undefined below 0
            x = self.let(f"ops.absolute({x})")
        return x if x.dtype == dtype else self.let(f"ops.cast({x}, {dtype!r})")

    def broadcastable(self, shape):
        """A shape that broadcasts to `shape`."""
        ones = self.pick(0, 0, 254, self.below(256), self.below(256))
        own = [n if _can_name(n) and not ones >> a & 1 else 1 for a, n in enumerate(shape[::-1])]
        return own[: self.pick(len(own), len(own), 1)][::-1]

    def number(self, dtype):
        if dtype in FLOATS:
            other = self.pick(3, 0.1, -0.75, 1.5, 10) * (1 + self._sibling / 16)
            return self.pick(2, 0.5, 1, 0, -1, *[other] * 5)
        if dtype == "bool":
            return self.pick(True, False)
        signed = np.dtype(dtype) in dtypes.SIGNED
        return self.pick(2, 1, 0, 3, 7, 8, 100, 128 - signed, *(-1, -2, -128) * signed)

    def partner(self, x, dtype=None, *, numbers=True):
        """What can meet `x` element by element: a number, an earlier value or a new one."""
        dtype = dtype or x.dtype

        def fits(y):
            pairs = zip(x.shape[::-1], y.shape[::-1], strict=False)
            return y.dtype == dtype and all(a == b or 1 in (a, b) for a, b in pairs)

        way = self.pick("new", "number", "earlier", "earlier", "constant")
        if way == "number" and numbers:
            return self.number(dtype)
        if way == "earlier" and (pool := [y for y in self.terms if fits(y)]):
            return self.pick(*pool)
        shape = self.broadcastable(x.shape)
        if shape and x.shape[-1] == 1 and self.chance(0.4):  # so that both operands broadcast
            shape[-1] = self.size(8)
        return self.fresh(shape, dtype, constant=way == "constant")

    def indices(self, shape, x, axis):
        """Within an axis of `x`, from either end."""
        dtype = self.dtype(("int32", "int64"))
        codes = self.fresh(shape, dtype, "normal", constant=self.chance(0.4))
        return self.let(f"{self.pick('ops.mod', 'ops.fmod')}({codes}, {x.length(axis)})")

    def take_step(self, step, choices):
        """Nothing remains of a step that does not fit, or that the first run could not take."""
        graph = self._operands.graph
        lines, terms = len(self.lines), len(self.terms)
        inputs, conditions = dict(graph.inputs), dict(graph.guards.conditions)
        self.choose_from(choices)
        try:
            result = step(self)
            names = SymbolNames()
            guards = ExpressionWriter(names).conditions(graph.guards.conditions)
            if guards.hold(names.named(self._runs[0])):
                self.results.append(result)
                return
        except (Unfit, anygpu.InputError):
            pass
        del self.lines[lines:], self.terms[terms:]
        graph.inputs, graph.guards.conditions = inputs, conditions

    def inputs(self):
        return self._operands.graph.inputs
