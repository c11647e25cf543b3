"""Runs a model on a planner, at more and more sizes, until no new shader turns up."""

import itertools
import warnings
from collections.abc import Mapping
from typing import Any, NamedTuple

from anygpu.backends import precompiled, slang
from anygpu.backends.profiles import PROFILES, variants
from anygpu.errors import InputError, ModelError, OutOfMemoryError, UnsupportedError
from anygpu.precompile import uses
from anygpu.precompile.planner import Planner
from anygpu.precompile.uses import Use
from anygpu.session.samples import Shapes
from anygpu.session.session import StrictSession

# Random sizes in a row that must need nothing new, for arrays and for each other form.
_QUIET, _QUIET_FOR_PICTURES = 12, 3
_MOST_TRIES = 300
# In all inputs together.
_MOST_ELEMENTS, _MOST_FOR_PICTURES, _MOST_TO_COMPUTE = 2**26, 2**22, 2**19
# Integer products are also compiled without these, so a device need not pass their tests.
_OPTIONAL = ("cooperative_integer_product", "dot_product")


class Task(NamedTuple):
    model: str
    profile: str
    options: Mapping[str, Any]  # of the session
    sizes: Shapes | None = None  # that are known to be used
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
        self._is_open = any(
            x.shape is None or not all(isinstance(size, int) for size in x.shape)
            for x in self._inputs
        )
        self._works: Shapes | None = None

    def _run(self, use: Use, shapes: Shapes, seeks_speed: bool) -> bool:
        """Whether the model takes these sizes."""
        planner, session = self._planner, self._session
        planner.seeks_speed = seeks_speed
        planner.planned.clear()
        most = _MOST_TO_COMPUTE if planner.computes else _MOST_ELEMENTS
        try:
            count = uses.elements(self._inputs, shapes)
            limit = most if use == Use() else min(most, _MOST_FOR_PICTURES)
            if count > limit and shapes is not self._works and self._works is not None:
                return False
            inputs = use.inputs(self._inputs, shapes, planner.computes, planner.random)
            session.run(inputs, outputs=uses.destinations(use, self._images))
        except (InputError, ModelError, UnsupportedError, OutOfMemoryError, MemoryError) as error:
            self._refusal = self._refusal or str(error)
            return bool(planner.planned)
        return True

    def _at(self, batch: int, size: int, step: int = 0) -> Shapes:
        return uses.shapes_at(self._inputs, batch, itertools.count(size, step).__next__)

    def _start(self) -> None:
        """Find sizes that work, and whether later stages depend on the values of earlier ones."""
        planner = self._planner
        for batch, size in (*uses.USUAL, *uses.EDGES):
            sizes = itertools.repeat(size).__next__
            shapes = uses.shapes_at(self._inputs, batch, sizes, self._task.sizes)
            if self._run(Use(), shapes, True):
                self._works, report = shapes, self._session.report()
                is_whole = not report.fallbacks and not self._refusal
                planner.computes = len(planner.planned) > 1 or not is_whole
                return
            refusal, self._refusal = self._refusal, ""
        raise InputError(f"{self._task.model}: {refusal}. --size can give sizes that it takes")

    def _sweep(self, use: Use) -> int:
        """Returns the number of sizes that the model took."""
        assert self._works is not None
        is_main, planner = use == Use(), self._planner
        before = planner.programs
        if not self._run(use, self._works, True) or (planner.programs == before and not is_main):
            return 0  # it comes to the same programs as an earlier use
        fixed: list[tuple[Shapes, bool]] = []
        if self._is_open:
            fixed += [(self._at(*point), is_main) for point in uses.USUAL]
            fixed += [(self._at(*point, int(point[1] > 1)), False) for point in uses.EDGES]
            fixed += [(shapes, False) for shapes in uses.lopsided(self._inputs)]
        taken = sum(self._run(use, *each) for each in fixed)
        quiet, enough = 0, _QUIET if is_main and self._is_open else _QUIET_FOR_PICTURES
        for _ in range(_MOST_TRIES):
            before = len(planner.sources)
            shapes = uses.random_shapes(self._inputs, planner.random)
            if self._run(use, shapes if self._is_open else self._works, False):
                taken, quiet = taken + 1, (quiet + 1) * (len(planner.sources) == before)
            if quiet == enough:
                break
        return taken

    def run(self) -> list[str]:
        """Returns what the user should know."""
        self._start()
        wanted = self._task.pictures
        takes = wanted and any(x.kind == "image" for x in self._inputs)
        taken = [self._sweep(use) for use in uses.uses_of(takes, wanted and bool(self._images))]
        notes = []
        if self._is_open and taken[0] < _QUIET:
            notes.append(
                f"it took few of the sizes that were tried ({self._refusal}), so others may lack "
                "shaders; --size adds them"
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
