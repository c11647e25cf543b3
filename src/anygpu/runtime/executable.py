"""A plan whose pipelines are ready, and the numbers that it needs for given sizes."""

import struct
from collections.abc import Hashable, Iterable, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from anygpu.backends.base import ALIGNMENT, Backend, Dispatch, Pipeline, Span
from anygpu.compiler.plan import Area, Plan, Step
from anygpu.errors import UnsupportedError
from anygpu.ir import sizes
from anygpu.ir.dtypes import Array
from anygpu.ir.sizes import Bindings, Size
from anygpu.kernels.codegen.builder import GRID_WIDTH
from anygpu.kernels.problem import Check
from anygpu.runtime.queue import with_headroom
from anygpu.runtime.replay import Levels

# Kernels index with 32-bit integers, and count a little past the end of a tensor.
MOST_ELEMENTS = 2**31 - 2**16
_MOST_GROUPS = 65535  # along an axis

Grid = tuple[int, int, int]
Key = tuple[Area, Hashable]


class Ready(NamedTuple):
    step: Step
    pipeline: Pipeline
    level: int
    offset: int  # of its block in the parameter buffer
    layout: struct.Struct


class Numbers(NamedTuple):
    """A step's sizes in one run."""

    grid: Grid
    parameters: tuple[int, ...]
    ranges: tuple[int, ...]  # the offset and the size of each slot in turn


def _grid(groups: int, symbolic: bool) -> Grid:
    # Spare workgroups leave at once, and they let one recording serve many sizes.
    groups = with_headroom(groups) if symbolic else groups
    return min(groups, GRID_WIDTH), -(-groups // GRID_WIDTH), 1


def _exact_grid(groups: Sequence[int], kernel: str) -> Grid:
    if not all(0 <= count <= _MOST_GROUPS for count in groups):
        raise UnsupportedError(
            f"{kernel} needs {list(groups)} workgroups, but an axis has 0 to {_MOST_GROUPS:,}"
        )
    x, y, z = groups if all(groups) else (0, 0, 0)
    return x, y, z


def check_counts(counts: Iterable[int]) -> None:
    if (largest := max(counts, default=0)) > MOST_ELEMENTS:
        raise UnsupportedError(
            f"a tensor of {largest:,} elements is too large: the limit is {MOST_ELEMENTS:,}"
        )


class Executable:
    def __init__(self, plan: Plan, backend: Backend) -> None:
        steps = [(step, level) for level, steps in enumerate(plan.levels) for step in steps]
        pipelines = backend.pipelines([step.launch.shader for step, _ in steps])
        self._backend = backend
        self.first_broken = plan.guards.checker()
        self.dispatches = tuple(step.info for step, _ in steps)
        self.shaders = frozenset(step.launch.shader for step, _ in steps)
        self.checks: list[Check] = []  # a failed one writes its number, from 1, to the status word
        self.steps: list[Ready] = []
        self.parameter_bytes = 0
        self.read: set[Key] = set()  # the areas that kernels read

        needed: list[Size] = [plan.scratch]
        counts: dict[Size, None] = {}
        for (step, level), pipeline in zip(steps, pipelines, strict=True):
            launch = step.launch
            layout = struct.Struct(f"<{len(launch.slots)}Q{len(launch.parameters)}i")
            self.steps.append(Ready(step, pipeline, level, self.parameter_bytes, layout))
            self.parameter_bytes += -(-layout.size // ALIGNMENT) * ALIGNMENT
            needed += launch.groups if isinstance(launch.groups, tuple) else [launch.groups]
            needed += [*map(self._as_size, launch.parameters)]
            for slot, region in zip(launch.slots, step.regions, strict=True):
                needed += [region.offset, region.size]
                counts[sizes.product(slot.tensor.shape)] = None
                if not slot.written:
                    self.read.add((region.area, region.key))
        self._evaluate = sizes.evaluator(needed)
        self._counts = sizes.evaluator(list(counts))

    def _as_size(self, parameter: Size | Check) -> Size:
        if not isinstance(parameter, Check):
            return parameter
        self.checks.append(parameter)
        return len(self.checks)

    def numbers(self, bindings: Bindings) -> tuple[int, list[Numbers]]:
        """The bytes of scratch memory, and each step's numbers."""
        check_counts(self._counts(bindings))
        values = self._evaluate(bindings)
        result, at = [], 1
        for ready in self.steps:
            launch = ready.step.launch
            if isinstance(launch.groups, tuple):
                grid, at = _exact_grid(values[at : at + 3], ready.step.info.kernel), at + 3
            else:
                grid, at = _grid(values[at], not isinstance(launch.groups, int)), at + 1
            middle = at + len(launch.parameters)
            end = middle + 2 * len(launch.slots)
            result.append(Numbers(grid, values[at:middle], values[middle:end]))
            at = end
        return values[0], result

    def encode(
        self, numbers: Sequence[Numbers], spans: Mapping[Key, Span], place: Span
    ) -> tuple[Levels, Array]:
        """The dispatches of a run, and the parameters that they expect at `place`."""
        parameters = np.zeros(self.parameter_bytes, np.uint8)
        levels: Levels = []
        level = None
        for ready, (grid, values, ranges) in zip(self.steps, numbers, strict=True):
            if not grid[0]:
                continue
            if ready.level != level:
                levels.append([])
                level = ready.level
            bindings, references = [], []
            for i, region in enumerate(ready.step.regions):
                span = spans[region.area, region.key]
                if region.area is Area.SCRATCH:
                    span = Span(span.buffer, span.offset + ranges[2 * i], ranges[2 * i + 1])
                binding, reference = self._backend.locate(span)
                references.append(reference)
                if binding is not None:
                    bindings.append(binding)
            try:
                ready.layout.pack_into(parameters.data, ready.offset, *references, *values)
            except struct.error:
                raise UnsupportedError(f"the sizes {values} do not all fit in 32 bits") from None
            block = Span(place.buffer, place.offset + ready.offset, ready.layout.size)
            levels[-1].append(
                Dispatch(ready.pipeline, grid, block, tuple(bindings), ready.step.info.kernel)
            )
        return levels, parameters
