"""A plan whose pipelines are ready, and the numbers that it needs for given sizes."""

import struct
from collections.abc import Hashable
from typing import NamedTuple

from anygpu.backends.base import ALIGNMENT, Backend, Pipeline
from anygpu.compiler.plan import Area, Plan, Step
from anygpu.errors import UnsupportedError
from anygpu.ir import sizes
from anygpu.ir.sizes import Bindings, Size
from anygpu.kernels.codegen.builder import GRID_WIDTH
from anygpu.kernels.problem import Check
from anygpu.runtime.queue import with_headroom

# Kernels index with 32-bit integers, and count a little past the end of a tensor.
MOST_ELEMENTS = 2**31 - 2**16

Grid = tuple[int, int, int]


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


class Executable:
    def __init__(self, plan: Plan, backend: Backend) -> None:
        steps = [(step, level) for level, steps in enumerate(plan.levels) for step in steps]
        pipelines = backend.pipelines([step.launch.shader for step, _ in steps])
        self.first_broken = plan.guards.checker()
        self.dispatches = tuple(step.info for step, _ in steps)
        self.shaders = frozenset(step.launch.shader for step, _ in steps)
        self.checks: list[Check] = []  # a failed one writes its number, from 1, to the status word
        self.steps: list[Ready] = []
        self.parameter_bytes = 0
        self.read: set[tuple[Area, Hashable]] = set()  # the areas that kernels read

        needed: list[Size] = [plan.scratch]
        counts: dict[Size, None] = {}
        for (step, level), pipeline in zip(steps, pipelines, strict=True):
            launch = step.launch
            layout = struct.Struct(f"<{len(launch.slots)}Q{len(launch.parameters)}i")
            self.steps.append(Ready(step, pipeline, level, self.parameter_bytes, layout))
            self.parameter_bytes += -(-layout.size // ALIGNMENT) * ALIGNMENT
            needed += [launch.groups, *map(self._as_size, launch.parameters)]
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
        if (largest := max(self._counts(bindings), default=0)) > MOST_ELEMENTS:
            raise UnsupportedError(
                f"a tensor of {largest:,} elements is too large: the limit is {MOST_ELEMENTS:,}"
            )
        values = self._evaluate(bindings)
        result, at = [], 1
        for ready in self.steps:
            launch = ready.step.launch
            middle = at + 1 + len(launch.parameters)
            end = middle + 2 * len(launch.slots)
            grid = _grid(values[at], not isinstance(launch.groups, int))
            result.append(Numbers(grid, values[at + 1 : middle], values[middle:end]))
            at = end
        return values[0], result
