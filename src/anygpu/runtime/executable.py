"""A plan whose pipelines are ready, and the numbers that it needs for given sizes.

Hundreds of dispatches share a few dozen sizes and addresses. A run computes each of those once,
into a table, and every word of the parameter buffer is a copy of one word of that table.
"""

import itertools
import math
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from typing import NamedTuple, TypeVar

import numpy as np

from anygpu.backends import pacing
from anygpu.backends.base import ALIGNMENT, Backend, Dispatch, Feature, Pipeline, Shader, Span
from anygpu.compiler.plan import Area, Plan, Region, Step
from anygpu.errors import TooLarge, UnsupportedError
from anygpu.ir import sizes
from anygpu.ir.dtypes import Array
from anygpu.ir.evaluator import evaluator
from anygpu.ir.sizes import Bindings, Size
from anygpu.kernels.codegen.builder import GRID_WIDTH, wrapped
from anygpu.kernels.problem import Check
from anygpu.runtime.counts import Counts
from anygpu.runtime.queue import with_headroom
from anygpu.runtime.recent import Recent
from anygpu.runtime.replay import Levels

_MOST_GROUPS = 65535  # along an axis
_WORD = 4
_MOST_PATCHES = 32

T = TypeVar("T")
Grid = tuple[int, int, int]
Key = tuple[Area, Hashable]

SCRATCH: Key = (Area.SCRATCH, None)
STATUS: Key = (Area.STATUS, None)


class Ready(NamedTuple):
    step: Step
    pipeline: Pipeline
    level: int
    offset: int  # of its block in the parameter buffer
    size: int
    entries: tuple[int, ...]  # where the table has each slot's reference


class Numbers(NamedTuple):
    """A plan's sizes in one run."""

    scratch: int  # bytes
    groups: tuple[int, ...]  # each distinct symbolic count of workgroups, as it is launched
    values: Array  # the start of the table: parameters, then offsets in scratch
    extents: tuple[int, ...]  # the bytes at each of those offsets
    submissions: int  # roughly how many its cost fills, or 0 if not even one
    bindings: Bindings


class Located(NamedTuple):
    """Memory that many runs share, such as the weights."""

    references: Array  # the end of the table
    bindings: frozenset[tuple[int, object]]  # by entry


class Table(NamedTuple):
    words: Array
    bindings: tuple[frozenset[tuple[int, object]], tuple[tuple[int, object], ...]]


def _numbered(things: Iterable[T], start: int = 0) -> dict[T, int]:
    return {thing: number for number, thing in enumerate(dict.fromkeys(things), start)}


def _evaluator(*parts: Sequence[Size]) -> Callable[[Bindings], list[tuple[int, ...]]]:
    """Evaluates several lists of sizes in one go, so that what they share is computed once."""
    evaluate = evaluator([size for part in parts for size in part])
    ends = list(itertools.accumulate(map(len, parts), initial=0))
    slices = list(itertools.starmap(slice, itertools.pairwise(ends)))
    return lambda bindings: [*map(evaluate(bindings).__getitem__, slices)]


def _exact_grid(groups: Sequence[int], kernel: str) -> Grid:
    if not all(0 <= count <= _MOST_GROUPS for count in groups):
        raise UnsupportedError(
            f"{kernel} needs {list(groups)} workgroups, but an axis has 0 to {_MOST_GROUPS:,}"
        )
    x, y, z = groups if all(groups) else (0, 0, 0)
    return x, y, z


class Executable:
    def __init__(self, backend: Backend, plan: Plan, pipelines: Mapping[Shader, Pipeline]) -> None:
        steps = [step for level in plan.levels for step in level]
        self._counts = Counts(steps)
        self._backend, self._cores = backend, backend.capabilities.cores
        addressed = Feature.DEVICE_ADDRESSES in backend.capabilities.features
        self._reach = 2**63 if addressed else min(backend.capabilities.binding_range, 2**31)
        self._budget = pacing.budget(backend.capabilities)
        self.first_broken = plan.guards.checker()
        self._costs = {step.cost for step in steps}
        self.dispatches = tuple(step.info for step in steps)
        self.shaders = frozenset(step.launch.shader for step in steps)

        # A failed check writes its number, from 1, to the status word.
        checks = (x for step in steps for x in step.launch.parameters if isinstance(x, Check))
        self._checks = _numbered(checks, 1)
        self.checks = list(self._checks)

        slots = [x for step in steps for x in zip(step.launch.slots, step.regions, strict=True)]
        self.read: set[Key] = {(r.area, r.key) for slot, r in slots if not slot.written}
        self._parameters = _numbered(x for step in steps for x in self._parameters_of(step))
        self._must_fit = {
            x for step in steps for x in self._parameters_of(step) if x not in step.launch.wrapping
        }
        first = len(self._parameters)
        self._shelves = _numbered((r for _, r in slots if r.area is Area.SCRATCH), first)
        self._scratch_entries = slice(first, first := first + len(self._shelves))
        others = ((r.area, r.key) for _, r in slots if r.area is not Area.SCRATCH)
        self._entries: dict[Key, int] = _numbered(others, first)

        grids = [step.launch.groups for step in steps]
        self._loose = _numbered(x for x in grids if isinstance(x, sizes.Expr))
        exact = (x for grid in grids if isinstance(grid, tuple) for x in grid)
        self._exact = _numbered(exact, len(self._loose))
        self._evaluate = _evaluator(
            [plan.scratch, sizes.total(step.cost for step in steps)],
            list(self._loose),
            list(self._exact),
            [*self._parameters, *(region.offset for region in self._shelves)],
            [region.size for region in self._shelves],
            self._counts.symbolic,
        )
        self._lay_out(plan, pipelines)
        self._patches: Recent[tuple[Array, Array]] = Recent(_MOST_PATCHES)

    def _parameters_of(self, step: Step) -> list[Size]:
        return [self._checks[x] if isinstance(x, Check) else x for x in step.launch.parameters]

    def _entry(self, region: Region) -> int:
        if region.area is Area.SCRATCH:
            return self._shelves[region]
        return self._entries[region.area, region.key]

    def _lay_out(self, plan: Plan, pipelines: Mapping[Shader, Pipeline]) -> None:
        """Note which word of the table each word of the parameter buffer copies."""
        self.steps: list[Ready] = []
        self.parameter_bytes = 0
        targets: list[int] = []
        sources: list[int] = []
        steps = [(step, level) for level, steps in enumerate(plan.levels) for step in steps]
        for step, level in steps:
            if step.launch.groups == 0:
                continue
            pipeline, entries = pipelines[step.launch.shader], tuple(map(self._entry, step.regions))
            words = [2 * entry + half for entry in entries for half in (0, 1)]
            words += [2 * self._parameters[x] for x in self._parameters_of(step)]
            start, size = self.parameter_bytes, len(words) * _WORD
            self.steps.append(Ready(step, pipeline, level, start, size, entries))
            sources += words
            targets += range(start // _WORD, (start + size) // _WORD)
            self.parameter_bytes += -(-size // ALIGNMENT) * ALIGNMENT
        self._targets, self._sources = np.array(targets, np.intp), np.array(sources, np.intp)

    def _launched(self, groups: int) -> int:
        """Spare workgroups leave at once, and they let one recording serve many sizes."""
        if 1 < groups <= self._cores:  # idle cores take the spare ones, so more cost nothing
            return min(1 << (groups - 1).bit_length(), with_headroom(self._cores))
        return min(with_headroom(groups), _MOST_GROUPS * GRID_WIDTH)

    def numbers(self, bindings: Bindings) -> Numbers:
        (scratch, cost), loose, exact, values, extents, counts = self._evaluate(bindings)
        self._counts.check(counts)
        parameters = values[: len(self._parameters)]
        if parameters and (min(parameters) < -(2**31) or max(parameters) >= 2**31):
            values = (*map(self._word, self._parameters, parameters), *values[len(parameters) :])
        groups = (*map(self._launched, loose), *exact)
        submissions = cost // self._budget and with_headroom(cost // self._budget)
        return Numbers(scratch, groups, np.array(values, np.int64), extents, submissions, bindings)

    def _word(self, parameter: Size, value: int) -> int:
        word = wrapped(value)
        if word != value and parameter in self._must_fit:
            raise TooLarge(f"the size {value:,} does not fit in 32 bits")
        return word

    def grid(self, step: Step, numbers: Numbers) -> Grid:
        groups = step.launch.groups
        if isinstance(groups, tuple):
            return _exact_grid([numbers.groups[self._exact[x]] for x in groups], step.info.kernel)
        count = groups if isinstance(groups, int) else numbers.groups[self._loose[groups]]
        return min(count, GRID_WIDTH), -(-count // GRID_WIDTH), 1

    def locate(self, spans: Mapping[Key, Span]) -> Located:
        table = np.zeros(self._scratch_entries.stop + len(self._entries), np.int64)
        bindings = self._enter(table, spans)
        return Located(table[self._scratch_entries.stop :], frozenset(bindings))

    def _enter(self, table: Array, spans: Mapping[Key, Span]) -> list[tuple[int, object]]:
        bindings = []
        for key, span in spans.items():
            if (entry := self._entries.get(key)) is not None:
                binding, table[entry] = self._backend.locate(span)
                if binding is not None:
                    bindings.append((entry, binding))
        return bindings

    def table(
        self, numbers: Numbers, fixed: Located, scratch: Span, spans: Mapping[Key, Span]
    ) -> Table:
        """`spans` has all the memory that is neither `fixed` nor scratch."""
        table = np.concatenate((numbers.values, fixed.references))
        bindings = self._enter(table, spans)
        buffer, start, _ = scratch
        if numbers.scratch + ALIGNMENT <= self._reach:
            binding, reference = self._backend.locate(Span(buffer, start, numbers.scratch))
            table[self._scratch_entries] += reference
            bindings.append((-1, binding))
        else:
            for entry, size in zip(self._shelves.values(), numbers.extents, strict=True):
                span = Span(buffer, start + int(table[entry]), size)
                binding, table[entry] = self._backend.locate(span)
                bindings.append((entry, binding))
        return Table(table.view(np.int32), (fixed.bindings, tuple(bindings)))

    def parameters(self, table: Table) -> Array:
        """The bytes of the parameter buffer."""
        words = np.zeros(self.parameter_bytes // _WORD, np.int32)
        words[self._targets] = table.words[self._sources]
        return words.view(np.uint8)

    def patch(self, words: Array, old: Table, new: Table) -> None:
        """Rewrite only what differs, since the words may lie across the bus."""
        changed = old.words != new.words
        if (patch := self._patches.get(key := changed.tobytes())) is None:
            stale = changed[self._sources]
            patch = self._patches.put(key, (self._targets[stale], self._sources[stale]))
        words[patch[0]] = new.words[patch[1]]

    def words_of(self, keys: Sequence[Key], symbols: Sequence[Size]) -> tuple[Array, Array]:
        """The words of the parameter buffer that hold these references and then these symbols.

        Also gives the word that each copies, in a list of them as int64.
        """
        entries = [*map(self._entries.get, keys), *map(self._parameters.get, symbols)]
        places = np.full(self._scratch_entries.stop + len(self._entries), -1, np.intp)
        for place, entry in enumerate(entries):
            if entry is not None:
                places[entry] = place
        found = places[self._sources // 2]
        return self._targets[found >= 0], (2 * found + self._sources % 2)[found >= 0]

    def levels(self, numbers: Numbers, table: Table, place: Span) -> Levels:
        """The dispatches of a run, which expect their parameters at `place`."""
        bound = dict([*table.bindings[0], *table.bindings[1]])
        levels: dict[int, list[Dispatch]] = {}
        known: dict[sizes.Expr, int] = {}
        shares = {x: sizes.evaluate(x, numbers.bindings, known) / self._budget for x in self._costs}
        for step, pipeline, level, offset, size, entries in self.steps:
            if (grid := self.grid(step, numbers))[0]:
                # A slot without a binding of its own lies in scratch, which is bound as a whole.
                found = (bound.get(entry, bound.get(-1)) for entry in entries)
                bindings = tuple(binding for binding in found if binding is not None)
                block = Span(place.buffer, place.offset + offset, size)
                # A user's kernel numbers its workgroups by itself, so it cannot be sliced.
                share = min(shares[step.cost], 1 if step.launch.shader.custom else math.inf)
                dispatch = Dispatch(pipeline, grid, block, bindings, step.info.kernel, share)
                levels.setdefault(level, []).append(dispatch)
        return [[*level] for level in levels.values()]

    def encode(
        self, numbers: Numbers, spans: Mapping[Key, Span], place: Span
    ) -> tuple[Levels, Array]:
        """The dispatches of a run on `spans`, and the parameters that they expect at `place`."""
        table = self.table(numbers, self.locate(spans), spans[SCRATCH], {})
        return self.levels(numbers, table, place), self.parameters(table)
