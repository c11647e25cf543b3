"""A plan on a device, and the same bound to a run's sizes. Every run of a kernel starts here."""

import itertools
import math
from collections.abc import Callable, Hashable, Mapping
from typing import NamedTuple

import numpy as np

from anygpu.backends import base, pacing
from anygpu.backends.base import (
    ALIGNMENT,
    GRID_WIDTH,
    Backend,
    Buffer,
    Feature,
    Pipeline,
    Shader,
    Span,
)
from anygpu.errors import TooLarge, UnsupportedError
from anygpu.ir.dtypes import Array, DType
from anygpu.module.expressions import Bindings
from anygpu.module.plan import Check, Dispatch, Entry, Plan, check_count
from anygpu.runtime.queue import with_headroom

WORD = 4
_MOST_GROUPS = 65535  # along an axis
_ALL_SCRATCH = -1  # in place of an entry: scratch is bound as a whole

# What a backend without device addresses binds for some entries.
Descriptors = tuple[tuple[Entry, object], ...]
# Each level's commands are independent of each other, and follow those of the level before.
Levels = list[list[base.Command]]

_serials = itertools.count()


def locate_all(backend: Backend, spans: Mapping[int, Span], table: Array) -> Descriptors:
    """Write each span's reference to its place in the table."""
    descriptors = []
    for place, span in spans.items():
        descriptor, table[place] = backend.locate(span)
        if descriptor is not None:
            descriptors.append((place, descriptor))
    return tuple(descriptors)


class LoadedPlan:
    """With its pipelines and its weights. `explain` gives the message of a failed check."""

    def __init__(
        self,
        backend: Backend,
        plan: Plan,
        pipelines: Mapping[Shader, Pipeline],
        weights: Mapping[str, Buffer],
        explain: Callable[[Check], str] = lambda check: check.message,
    ) -> None:
        self.backend, self.plan, self._explain = backend, plan, explain
        self.pipelines = [pipelines[shader] for shader in plan.shaders.items]
        self.shaders = frozenset(plan.shaders.items)
        self.infos = tuple([dispatch.info for dispatch in plan.dispatches])
        capabilities = backend.capabilities
        is_addressed = Feature.DEVICE_ADDRESSES in capabilities.features
        self.reach = 2**63 if is_addressed else min(capabilities.binding_range, 2**31)
        self.budget, self.cores = pacing.budget(capabilities), capabilities.cores

        self.first_region = len(plan.parameters)
        self.first_weight = self.first_region + len(plan.regions)
        self.first_argument = self.first_weight + len(plan.weights)
        self.weights = [weights[key] for key in plan.weights]  # which it keeps alive
        self.table = np.zeros(self.first_argument + plan.arguments + 1, np.int64)
        spans = {n: Span(x, 0, x.size) for n, x in enumerate(self.weights, self.first_weight)}
        self.descriptors = locate_all(backend, spans, self.table)
        self.serial = next(_serials)
        self._shapes: dict[Hashable, object] = {}
        self._lay_out()

    def intern(self, shape: Hashable) -> object:
        """One object for equal shapes, which is quicker to hash and compare."""
        return self._shapes.setdefault(shape, object())

    def failure(self, status: int) -> str:
        return self._explain(self.plan.checks[status - 1])

    def _lay_out(self) -> None:
        """Note which half of which entry each word of the parameters copies."""
        self.blocks: list[tuple[Dispatch, int, int]] = []  # with its parameters' offset and size
        self.parameter_bytes = 0
        targets: list[int] = []
        sources: list[int] = []
        for dispatch in self.plan.dispatches:
            if dispatch.shader is not None:
                for entry in dispatch.slots:
                    sources += 2 * entry, 2 * entry + 1
                for entry in dispatch.parameters:
                    sources.append(2 * entry)
                start, count = self.parameter_bytes // WORD, len(sources) - len(targets)
                targets += range(start, start + count)
                self.blocks.append((dispatch, self.parameter_bytes, count * WORD))
                self.parameter_bytes += -(-count * WORD // ALIGNMENT) * ALIGNMENT
        self.targets, self.sources = np.array(targets, np.intp), np.array(sources, np.intp)


class Staged(NamedTuple):
    """Where an array lies in a submission's memory."""

    argument: int
    offset: int
    size: int
    dtype: DType
    shape: tuple[int, ...]


class Located(NamedTuple):
    """Arguments that stay where they are for many runs."""

    references: Array  # one for each argument, and the status word
    descriptors: Descriptors


class BoundPlan:
    """A plan at fixed sizes and strides, for memory at any address. It never changes.

    `GpuProgram.bind` makes one. A `Submission` runs it, and `encode` adds it to any commands.
    """

    def __init__(
        self, loaded: LoadedPlan, bindings: Bindings, fixed: Located | None = None
    ) -> None:
        plan = loaded.plan
        self.loaded, self.bindings = loaded, bindings
        self.values = values = plan.sizes.evaluate(bindings)
        at = values.__getitem__
        if plan.counts:
            largest = max(plan.counts, key=at)
            check_count(values[largest], plan.counts[largest])
        parameters = [*map(at, plan.parameters)]
        if parameters and (min(parameters) < -(2**31) or max(parameters) >= 2**31):
            parameters = [self._wrapped(*each) for each in enumerate(parameters)]
        self._table = table = loaded.table.copy()
        table[: loaded.first_weight] = (*parameters, *map(at, plan.regions))
        self._fixed: Descriptors = ()
        if fixed is not None:
            table[loaded.first_argument :], self._fixed = fixed

        self.scratch = values[plan.scratch]  # bytes
        self.rounded = tuple(map(self._launched, map(at, plan.rounded)))
        submissions = values[plan.cost] // loaded.budget
        commands = (loaded.serial, self._fixed, *map(at, plan.exact))
        self.form = commands, submissions and with_headroom(submissions)
        # Plans that agree in this, and in their descriptors, have the same commands.
        self.shape = self.form, self.rounded

        # The program fills these in, for the arguments that it was given.
        self.is_best = True  # if not, a better plan is on its way
        self.kept: dict[str, tuple[DType, tuple[int, ...]]] = {}  # new tensors for outputs
        self.inputs: dict[str, Staged] = {}  # they follow the parameters
        self.outputs: dict[str, Staged] = {}  # they follow the status word
        self.input_bytes, self.output_bytes = loaded.parameter_bytes, ALIGNMENT

    @property
    def entries(self) -> Array:
        """The parameters, and then the regions' offsets in scratch."""
        return self._table[: self.loaded.first_weight]

    @property
    def binds_all_scratch(self) -> bool:
        return self.scratch + ALIGNMENT <= self.loaded.reach

    def _wrapped(self, entry: Entry, value: int) -> int:
        word = (value + 2**31) % 2**32 - 2**31
        if word != value and entry not in self.loaded.plan.wrapping:
            raise TooLarge(f"the size {value:,} does not fit in 32 bits")
        return word

    def _launched(self, groups: int) -> int:
        """Spare workgroups leave at once, and they let one recording serve many sizes."""
        if 1 < groups <= (cores := self.loaded.cores):  # idle cores take the spare ones
            return min(1 << (groups - 1).bit_length(), with_headroom(cores))
        return min(with_headroom(groups), _MOST_GROUPS * GRID_WIDTH)

    def grids(self) -> list[tuple[int, int, int]]:
        """For each of the loaded plan's blocks. One that starts with 0 has no work to do."""
        values, grids = self.values, []
        rounded = dict(zip(self.loaded.plan.rounded, self.rounded, strict=True))
        for dispatch, _, _ in self.loaded.blocks:
            if len(places := dispatch.groups) == 1:
                count = rounded.get(places[0], values[places[0]])
                grids.append((min(count, GRID_WIDTH), -(-count // GRID_WIDTH), 1))
                continue
            x, y, z = sides = [*map(values.__getitem__, places)]
            if not 0 <= min(sides) <= max(sides) <= _MOST_GROUPS:
                needs = f"{dispatch.info.kernel} needs {sides} workgroups"
                raise UnsupportedError(f"{needs}, but an axis has 0 to {_MOST_GROUPS:,}")
            grids.append((x, y, z) if all(sides) else (0, 0, 0))
        return grids

    def parameters(
        self, arguments: Mapping[int, Span], scratch: Span, status: Span
    ) -> tuple[Array, Descriptors]:
        """The words for the loaded plan's `targets`, and what has to be bound."""
        loaded, table = self.loaded, self._table.copy()
        backend, plan, first = loaded.backend, loaded.plan, loaded.first_argument
        spans = {first + number: span for number, span in arguments.items()}
        spans[first + plan.arguments] = status
        buffer, start, _ = scratch
        whole: Descriptors = ()
        if self.binds_all_scratch:
            descriptor, reference = backend.locate(Span(buffer, start, self.scratch))
            table[loaded.first_region : loaded.first_weight] += reference
            whole = ((_ALL_SCRATCH, descriptor),)
        else:
            for entry, extent in enumerate(plan.extents, loaded.first_region):
                spans[entry] = Span(buffer, start + int(table[entry]), self.values[extent])
        descriptors = whole + locate_all(backend, spans, table)
        return table.view(np.int32)[loaded.sources], descriptors

    def encode(self, descriptors: Descriptors, parameters: Span) -> Levels:
        """The dispatches of a run, which expect their parameters in that span."""
        loaded, values, (buffer, start, _) = self.loaded, self.values, parameters
        fixed = [(loaded.first_argument + number, x) for number, x in self._fixed]
        bound = dict([*loaded.descriptors, *fixed, *descriptors])
        scratch, shaders = bound.get(_ALL_SCRATCH), loaded.plan.shaders.items
        binds = any(bound.values())
        levels: dict[int, list[base.Command]] = {}
        for (dispatch, offset, size), grid in zip(loaded.blocks, self.grids(), strict=True):
            if grid[0] and dispatch.shader is not None:
                bindings = tuple([bound.get(x, scratch) for x in dispatch.slots]) if binds else ()
                # A user's kernel numbers its workgroups by itself, so it cannot be sliced.
                most = 1 if shaders[dispatch.shader].custom else math.inf
                share = min(values[dispatch.cost] / loaded.budget, most)
                pipeline, block = (
                    loaded.pipelines[dispatch.shader],
                    Span(buffer, start + offset, size),
                )
                command = base.Dispatch(
                    pipeline, grid, block, bindings, dispatch.info.kernel, share
                )
                levels.setdefault(dispatch.level, []).append(command)
        return list(levels.values())
