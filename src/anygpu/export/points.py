"""Many combinations of sizes at once, on which guards are evaluated as arrays."""

import functools
import itertools
import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, Literal

import numpy as np

from anygpu.compiler.emit import ExpressionWriter, SymbolNames
from anygpu.ir import sizes
from anygpu.ir.dtypes import Array
from anygpu.ir.guards import Condition
from anygpu.ir.sizes import Size, Symbol
from anygpu.module.expressions import Conditions

MOST_POINTS = 1 << 22  # of declared sizes, that are all listed
_FEWEST_POINTS, _ENOUGH_POINTS, _REPEATS = 1 << 13, 1 << 20, 4  # where sizes are drawn
_AT_ONCE = 1 << 16
_LARGEST_DRAWN = 1 << 24
_OFFSETS = itertools.cycle(range(16))


Role = Literal["batch", "length", "side", "data", "truth"]
# Stages are traced near the first value. Unless a range is declared, kernels suit up to the second.
_EXPECTED: dict[Role, tuple[int, int]] = {
    "batch": (3, 32),
    "length": (128, 2048),
    "side": (224, 2048),
    "data": (100, 2048),
    "truth": (1, 1),
}


class Axis(Symbol):
    """A size or a number that the caller or the data decides."""

    def __init__(self, name: str, role: Role, values: range | None = None, apart: int = 0) -> None:
        """Its typical value lies `apart` from others', so that they are not equal by chance."""
        super().__init__(name)
        self.role, self.is_declared = role, values is not None
        self.is_data = role in ("data", "truth")
        typical, usual = _EXPECTED[role]
        drawn = int(not self.is_data), 1 if role == "truth" else _LARGEST_DRAWN
        self.low, self.high = drawn if values is None else (values[0], values[-1])
        self.usual = self.high if self.is_declared else usual
        self.typical = min(max(typical + apart, self.low), self.high)

    @classmethod
    def of_data(cls, is_bool: bool = False) -> "Axis":
        return cls("data", "truth" if is_bool else "data", apart=next(_OFFSETS))

    def drawn(self, count: int, others: Sequence[Array], random: np.random.Generator) -> Array:
        """Mostly the values at which guards change: the ends, round numbers, and other sizes."""
        low, high = self.low, self.high
        powers = 2 ** random.integers(0, 25, count) + random.integers(-1, 2, count)
        choices = [
            low + random.integers(0, 3, count),
            low + random.integers(0, 64, count),
            random.choice([self.typical, self.usual, high], count),
            32 * random.integers(1, 65, count),
            powers,
            *(np.exp(random.random((2, count)) * np.log([[self.usual + 1], [high + 1]]))),
        ]
        if others:
            choices += [others[at] for at in random.integers(0, len(others), 2)]
        chosen = np.array(choices, np.int64)[random.integers(0, len(choices), count), range(count)]
        is_outside = (chosen < low) | (chosen > high)
        return np.where(is_outside, random.integers(low, high + 1, count), chosen)


def evaluated(conditions: Conditions, columns: Mapping[str, Array], count: int) -> Array:
    """Whether each test holds at each point, as [tests, points]."""
    holds = np.empty((len(conditions.tests), count), bool)
    for start in range(0, count, _AT_ONCE):
        part = slice(start, start + _AT_ONCE)
        given = {name: columns[name][part] for name in conditions.sizes.symbols}
        for row, test in zip(holds, conditions.each(given), strict=True):
            row[part] = test
    return holds


class Points:
    """A column for each symbol. It never changes."""

    def __init__(self, columns: Mapping[Symbol, Array], count: int) -> None:
        self.columns, self._count = dict(columns), count

    @classmethod
    def of(cls, axes: Sequence[Axis]) -> "Points":
        """All combinations of the declared axes or, if they are too many, all sizes of each."""
        declared = [x for x in axes if x.is_declared]
        ranges = [range(x.low, x.high + 1) for x in declared]
        if (count := math.prod(map(len, ranges))) <= MOST_POINTS:
            grids = np.meshgrid(*(np.arange(x.start, x.stop) for x in ranges), indexing="ij")
            parts = [cls({k: x.ravel() for k, x in zip(declared, grids, strict=True)}, count)]
        else:
            lines = (np.linspace(x[0], x[-1], min(len(x), _ENOUGH_POINTS)).round() for x in ranges)
            pairs = zip(declared, lines, strict=True)
            parts = [cls({k: x.astype(np.int64)}, len(x)) for k, x in pairs]
            parts.append(cls({}, _ENOUGH_POINTS))
        corners: dict[Symbol, Array] = {
            x: np.array([x.typical, x.low, x.usual, x.low if x.role == "batch" else x.typical])
            for x in axes
        }
        return joined([cls(corners, 4), *(x.drawing(axes) for x in parts)])

    def __len__(self) -> int:
        return self._count

    def __getitem__(self, rows: Array) -> "Points":
        rows = np.flatnonzero(rows) if rows.dtype == bool else rows
        return Points({symbol: x[rows] for symbol, x in self.columns.items()}, len(rows))

    @property
    def axes(self) -> list[Axis]:
        return [symbol for symbol in self.columns if isinstance(symbol, Axis)]

    def drawing(self, listed: Iterable[Size], repeats: bool = True) -> "Points":
        """With a column for each axis that these sizes depend on. Rows repeat to make room."""
        symbols = {x for size in listed for x in sizes.symbols_of(size)} - self.columns.keys()
        missing = sorted((x for x in symbols if isinstance(x, Axis)), key=lambda x: x.serial)
        if not missing:
            return self
        count, random = len(self), np.random.default_rng(len(self.columns))
        times = max(min(_REPEATS, _ENOUGH_POINTS // max(count, 1)), _FEWEST_POINTS // max(count, 1))
        points = self[np.arange(count).repeat(max(times, 1) if repeats else 1)]
        for axis in missing:
            others = [*points.columns.values()]
            if (axis.low, axis.high) == (0, 1):
                points.columns[axis] = random.integers(0, 2, len(points))
            else:
                points.columns[axis] = axis.drawn(len(points), others, random)
        return points

    def values(self, listed: Iterable[Size]) -> list[Array]:
        writer = ExpressionWriter(names := SymbolNames())
        places, expressions = writer.places(listed), writer.expressions()
        results = np.empty((len(places), len(self)), np.int64)
        for start in range(0, len(self), _AT_ONCE):
            part = slice(start, start + _AT_ONCE)
            given = {name: self.columns[names.symbol(name)][part] for name in expressions.symbols}
            values = expressions.evaluate_each(given)
            for row, place in zip(results, places, strict=True):
                row[part] = values[place]
        return list(results)

    def holds(self, listed: Iterable[Condition]) -> Any:
        conditions = ExpressionWriter(names := SymbolNames()).conditions(listed)
        columns = {name: self.columns[names.symbol(name)] for name in conditions.sizes.symbols}
        return evaluated(conditions, columns, len(self)).all(axis=0)

    def bound(self, bindings: Mapping[Symbol, Size]) -> "Points":
        """With further symbols, each of which stands for a size."""
        made = dict(zip(bindings, self.values(bindings.values()), strict=True))
        return Points(self.columns | made, len(self))

    def sampled(self, count: int) -> "Points":
        if len(self) <= count:
            return self
        return self[np.random.default_rng(0).choice(len(self), count, replace=False)]

    def distances(self, target: Callable[[Axis], int]) -> Array:
        distance = np.zeros(len(self), np.float32)
        for axis in self.axes:
            distance += np.abs(np.log((self.columns[axis] + np.float32(1)) / (target(axis) + 1)))
        return distance

    def most_typical(self) -> int:
        """A row. Sizes of 0 and 1 are special to many operators, and so come last."""
        special = sum(self.columns[axis] < 2 for axis in self.axes)
        return int((self.distances(lambda axis: axis.typical) + 4 * special).argmin())

    def are_usual(self) -> Array:
        within = (self.columns[axis] <= axis.usual for axis in self.axes)
        return functools.reduce(np.logical_and, within, np.ones(len(self), bool))


def joined(parts: Sequence[Points]) -> Points:
    """There is at least one. Each has the same symbols, apart from the axes that it lacks."""
    parts = [x for x in parts if len(x)] or parts[:1]
    if len(parts) == 1:
        return parts[0]
    axes = [axis for part in parts for axis in part.axes]
    parts = [part.drawing(axes, repeats=False) for part in parts]
    columns = {k: np.concatenate([x.columns[k] for x in parts]) for k in parts[0].columns}
    return Points(columns, sum(map(len, parts)))
