"""Runs a model on a planner, once for each set of sizes that needs other shaders."""

import itertools
import warnings
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from anygpu.backends import precompiled, slang
from anygpu.backends.profiles import PROFILES, variants
from anygpu.errors import InputError, ModelError, OutOfMemoryError, UnsupportedError
from anygpu.precompile import uses
from anygpu.precompile.planner import Planner
from anygpu.precompile.uses import Use
from anygpu.session import samples
from anygpu.session.destinations import NOWHERE
from anygpu.session.ranges import MOST_REFUSALS, Coverage
from anygpu.session.samples import Ranged, Shapes
from anygpu.session.session import StrictSession

_MOST_APART = 3  # open sizes that vary by themselves; further ones follow the last of them
_RESIZINGS = 6  # pictures of other sizes than the model's, at each of the first few of those
# In all inputs together.
_MOST_ELEMENTS, _MOST_FOR_PICTURES, _MOST_TO_COMPUTE = 2**26, 2**22, 2**19
# Integer products are also compiled without these, so a device need not pass their tests.
_OPTIONAL = ("cooperative_integer_product", "dot_product")


class Task(NamedTuple):
    model: str
    profile: str
    options: Mapping[str, Any]  # of the session
    sizes: Ranged | None = None  # that are known to be used
    pictures: bool = True


class Found(NamedTuple):
    shaders: dict[str, bytes]
    kernels: set[str]
    metacommands: list[str]
    notes: list[str]


class _Search:
    def __init__(self, task: Task, planner: Planner) -> None:
        self._task, self._planner = task, planner
        self._session = session = StrictSession(task.model, planner, **task.options)
        self._inputs, self._refusal = session.inputs, ""
        self._images = [x.name for x in session.outputs if x.kind == "image"]
        self._declared = task.sizes or {}
        self._ranges = samples.ranges_in(self._declared)
        self._taken: list[Shapes] = []  # by the model; one for each set of shaders

    def _limit(self, use: Use) -> int:
        most = _MOST_TO_COMPUTE if self._planner.computes else _MOST_ELEMENTS
        return most if use == Use() else min(most, _MOST_FOR_PICTURES)

    def _run(
        self, use: Use, shapes: Shapes, seeks_speed: bool, coverage: Coverage | None = None
    ) -> bool:
        """Whether the model takes these sizes."""
        planner, session = self._planner, self._session
        planner.seeks_speed = seeks_speed
        planner.planned.clear()
        try:
            is_first = not self._taken or shapes is self._taken[0]
            if not is_first and uses.elements(self._inputs, shapes) > self._limit(use):
                return False
            inputs = use.inputs(self._inputs, shapes, planner.computes, planner.random)
            if coverage is None:
                session.run(inputs, outputs=uses.destinations(use, self._images))
            else:
                session._warm_up(NOWHERE, inputs, coverage)
                coverage.settle()
        except (InputError, ModelError, UnsupportedError, OutOfMemoryError, MemoryError) as error:
            self._refusal = self._refusal or str(error)
            return bool(planner.planned)
        return True

    def _start(self) -> None:
        """Find sizes that work, and whether later stages depend on the values of earlier ones."""
        planner, given = self._planner, samples.at(self._declared, [x[-1] for x in self._ranges])
        for batch, size in (*uses.USUAL, *((1, size) for size in uses.SIZES)):
            shapes = uses.shapes_at(self._inputs, batch, itertools.repeat(size).__next__, given)
            if self._run(Use(), shapes, True):
                is_whole = not self._session.report().fallbacks and not self._refusal
                self._taken, planner.computes = [shapes], len(planner.planned) > 1 or not is_whole
                return
            refusal, self._refusal = self._refusal, ""
        raise InputError(f"{self._task.model}: {refusal}. --size can give sizes that it takes")

    def _cover(self, declared: Ranged, batches: Sequence[int], sizes: Sequence[int]) -> bool:
        """Whether it has come to an end. `batches` and `sizes` stand for what is not declared."""
        ranges = samples.ranges_in(declared)
        apart = uses.open_sizes(self._inputs, samples.at(declared, [x[0] for x in ranges]))

        def shapes_at(point: Sequence[Any]) -> Shapes:
            batch, *others = point[len(ranges) :]
            size = itertools.chain(others, itertools.cycle(others[-1:])).__next__
            return uses.shapes_at(self._inputs, batch, size, samples.at(declared, point))

        coverage = Coverage([*ranges, batches, *[sizes] * min(apart, _MOST_APART)], shapes_at)
        coverage.drop(lambda shapes: uses.elements(self._inputs, shapes) > self._limit(Use()))
        self._run(Use(), self._taken[0], False, coverage)
        refusals = 0
        for shapes in map(shapes_at, coverage.points(largest_first=False)):
            if self._run(Use(), shapes, False, coverage):
                self._taken.append(shapes)
            elif (refusals := refusals + 1) > MOST_REFUSALS:
                return False
        return True

    def _with_pictures(self, use: Use) -> None:
        before = self._planner.programs
        if self._run(use, self._taken[0], True) and self._planner.programs > before:
            for shapes in [*self._taken[1:], *self._taken[:3] * _RESIZINGS * use.resized]:
                self._run(use, shapes, False)

    def run(self) -> list[str]:
        """Returns what the user should know."""
        self._start()
        for batch, size in uses.USUAL:
            shapes = uses.shapes_at(self._inputs, batch, itertools.repeat(size).__next__)
            if shapes not in self._taken and self._run(Use(), shapes, True):
                self._taken.append(shapes)
        is_whole = not self._ranges or self._cover(self._declared, (1, 2, 5), (1, 2, 5, 32))
        is_whole &= self._cover({}, uses.BATCHES, uses.SIZES)
        wanted = self._task.pictures
        takes = wanted and any(x.kind == "image" for x in self._inputs)
        for use in uses.uses_of(takes, wanted and bool(self._images)):
            self._with_pictures(use)
        notes = []
        if not is_whole:
            notes.append(
                f"it refused many sizes ({self._refusal}), so others may lack shaders; "
                "--size adds them"
            )
        if self._planner.computes:
            notes.append("it runs in several stages; a branch that no input took has no shaders")
        return notes


def search(task: Task) -> tuple[Planner, list[str]]:
    first, *others = variants(PROFILES[task.profile])
    planner = Planner(first)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # they would be about made-up inputs
        notes = _Search(task, planner).run()
        planner.add_tests()
        for capabilities in others if planner.has_integer_products else ():
            planner.become(capabilities)
            planner.computes, kept, planner.metacommands = False, planner.metacommands, set()
            _Search(task, planner).run()
            planner.add_tests()
            planner.metacommands |= kept
    return planner, notes


def compiled(task: Task) -> Found:
    planner, notes = search(task)
    shaders = {precompiled.key_of(source): slang.to_spirv(source) for source in planner.sources}
    needed = [x.name for x in planner.metacommands if x.name not in _OPTIONAL]
    return Found(shaders, planner.kernels, needed, notes)
