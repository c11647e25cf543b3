"""Compiles a stage for a profile: a few plans for speed, and enough others to leave no size out."""

import dataclasses
import itertools
from collections.abc import Callable, Iterator, Mapping
from typing import NamedTuple

import msgspec
import numpy as np

from anygpu import activity
from anygpu.backends.base import Capabilities, DeviceInfo
from anygpu.backends.idle import IdleBackend
from anygpu.compiler.compilation import Compilation
from anygpu.compiler.lower import Choice, Lowering, for_any_size
from anygpu.compiler.options import Options
from anygpu.compiler.vetting import Target, Vetting
from anygpu.errors import TooLarge, UnsupportedError
from anygpu.export.explore import Traced
from anygpu.export.points import Axis, Points, evaluated
from anygpu.ir.dtypes import Array
from anygpu.ir.guards import Guards
from anygpu.ir.sizes import Size, Symbol
from anygpu.kernels.problem import Problem
from anygpu.kernels.registry import Implementation, Variant
from anygpu.module.function import Files, Function
from anygpu.module.plan import Plan

_INFO = DeviceInfo("export", "", "export", "", "vulkan", "other", "", 0, ())
_MOST_PLANS = 64
_SAMPLE = 4096
_MOST_USUAL_ELEMENTS = 2**24  # of an input whose sizes have not been declared
# Where speed matters most: one sample, one token of it, and the largest that has been declared.
_ANCHORS: list[Callable[[Axis], int]] = [
    lambda axis: axis.low if axis.role == "batch" else axis.typical,
    lambda axis: axis.low if axis.role in ("batch", "length") else axis.typical,
    lambda axis: axis.high if axis.is_declared else axis.typical,
]
_NEAR_ENOUGH = 0.1  # of a plan's preferences may fail, before another is made


class Planned(NamedTuple):
    function: Function
    sources: dict[str, list[Array]]  # the bytes of each of its weights, and of its packers'
    private: set[str]  # the weights that are the user's
    variants: set[Variant]  # of meta-commands
    has_float16: bool
    has_integer_products: bool


class _NeverFew(Guards):
    def is_few(self, size: Size, most: int) -> bool:
        return isinstance(size, int) and size <= most


class _ForAnySize(Lowering):
    def new_guards(self) -> Guards:
        return _NeverFew(self.bindings)

    def candidates(self, problem: Problem) -> Iterator[Choice]:
        return super().candidates(for_any_size(problem))


class _Planner:
    def __init__(self, compilation: Compilation, columns: Mapping[str, Array], count: int) -> None:
        self._compilation, self._columns, self._count = compilation, columns, count
        self.plans: list[Plan] = []
        self.variants: set[Variant] = set()
        self.has_integer_products = False
        self.volume = sum(
            (np.log1p(x.astype(np.float32)) for x in columns.values()), np.zeros(count)
        )

    def _at(self, rows: Array) -> tuple[dict[str, Array], int]:
        return {name: column[rows] for name, column in self._columns.items()}, len(rows)

    def _add(self, kind: type[Lowering], row: int) -> Plan:
        activity.check()
        compilation = self._compilation
        sizes = compilation.names.resolved({k: int(x[row]) for k, x in self._columns.items()})
        device = (
            compilation.target.backend.capabilities,
            compilation.options,
            compilation.target.trusts,
        )
        lowering = kind(compilation.optimised, *device, sizes, {})
        plan = compilation.emit(lowering.schedule(lowering.levels()))
        if kind is _ForAnySize:
            preferred = msgspec.structs.replace(plan.preferred, tests=())
            plan = msgspec.structs.replace(plan, preferred=preferred)
        self.variants |= lowering.variants
        self.has_integer_products |= any(x.anchor.attrs.get("widen") for _, x in lowering.problems)
        self.plans.append(plan)
        return plan

    def tune(self, points: Points, is_usual: Array, most: int) -> None:
        """Each plan is for an anchor or else a point, that those before it suit badly."""
        if not most or not len(usual := np.flatnonzero(is_usual)):
            return
        points = points[usual]
        distances = [points.distances(anchor) for anchor in _ANCHORS]
        anchors = [int(x.argmin()) for x in distances]
        by_volume = self.volume[usual].argsort()  # so that small sizes count as much as large ones
        volumes = self.volume[usual][by_volume]
        spread = volumes.searchsorted(np.linspace(volumes[0], volumes[-1], _SAMPLE))
        sample = np.array([*anchors, *np.unique(by_volume[spread.clip(0, len(usual) - 1)])])
        rows, distance, misses = usual[sample], distances[0][sample], np.full(len(sample), 2.0)
        while len(self.plans) < most and misses.max() > _NEAR_ENOUGH:
            wanting = np.flatnonzero(misses[: len(anchors)] > _NEAR_ENOUGH)
            worst = np.flatnonzero(misses == misses.max())
            row = rows[wanting[0] if len(wanting) else worst[distance[worst].argmin()]]
            try:
                plan = self._add(Lowering, row)
            except TooLarge:
                misses[self.volume[rows] >= self.volume[row] - 1] = 0
                continue
            serves = evaluated(plan.required, *self._at(rows)).all(axis=0)
            failed = ~evaluated(plan.preferred, *self._at(rows))
            misses = np.minimum(
                misses, np.where(serves, failed.sum(axis=0) / max(len(failed), 1), 2)
            )

    def cover(self) -> None:
        """Sizes at which a tensor is too large stay without a plan."""
        left = np.arange(self._count)
        for number in itertools.count():
            while number == len(self.plans) and len(left):
                row = left[self.volume[left].argsort()[len(left) // 4]]
                try:
                    self._add(_ForAnySize, row)
                except TooLarge:
                    left = left[self.volume[left] < self.volume[row]]
                    if not (self.plans or len(left)):
                        raise
            if not len(left):
                return
            if number == _MOST_PLANS:
                raise UnsupportedError(
                    f"its kernels need over {_MOST_PLANS} plans for these sizes; "
                    "give narrower ranges with --size"
                )
            left = left[~evaluated(self.plans[number].required, *self._at(left)).all(axis=0)]


def _are_usual(traced: Traced, compilation: Compilation) -> Array:
    points, names = traced.points, compilation.names
    is_usual = points.are_usual()
    if not all(axis.is_declared for axis in points.axes):
        for shape in {x.shape for x in compilation.signature.inputs.values()}:
            sides = (points.columns[names.symbol(x)] if isinstance(x, str) else x for x in shape)
            is_usual &= sum(np.log2(np.maximum(x, 1)) for x in sides) <= np.log2(
                _MOST_USUAL_ELEMENTS
            )
    return is_usual


def _note_sources(
    planned: Planned, function: Function, files: Files | None, computed: Callable[[str], Array]
) -> None:
    for key, weight in function.weights.items():
        if weight.table is not None:
            planned.sources[key] = [np.frombuffer(weight.table, np.uint8)]
        else:
            planned.private.add(key)
            read = [*map(files.read, weight.sources)] if files else []
            planned.sources[key] = read or [computed(key)]
    for packer in function.packers.values():
        _note_sources(planned, packer, None, computed)


def planned(
    traced: Traced,
    files: Files | None,
    capabilities: Capabilities,
    options: Options,
    tuned: int,
    is_wide: bool = False,
    trusts: Callable[[Implementation], bool] = lambda _: True,
) -> Planned:
    backend = IdleBackend(_INFO, capabilities)
    target = Target(backend, Vetting(backend, ""), trusts)
    options = dataclasses.replace(options, precision="model" if is_wide else traced.precision)
    with traced.compilable() as x:
        compilation = Compilation(target, x.graph, x.outputs, {}, options, files, x.names)
        symbols = {*x.graph.guards.examples, *(y for z in x.graph.inputs.values() for y in z.shape)}
    if is_wide:
        compilation.widening.widen_all()
        compilation.refresh()
    columns = traced.points.columns
    named = {
        compilation.names.of(x): columns[x]
        for x in symbols
        if isinstance(x, Symbol) and x in columns
    }
    planner = _Planner(compilation, named, len(traced.points))
    planner.tune(traced.points, _are_usual(traced, compilation), tuned)
    planner.cover()
    (function := compilation.function).plans = tuple(planner.plans)
    has_float16 = compilation.optimised.has_float16
    result = Planned(
        function, {}, set(), planner.variants, has_float16, planner.has_integer_products
    )
    _note_sources(result, function, files, compilation.weights.computed)
    return result
