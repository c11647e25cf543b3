"""The ways to compile one graph. They patch the compiler, which has no switches for them."""

import contextlib
import functools
import hashlib
from typing import NamedTuple
from unittest import mock

from anygpu.compiler import lower, optimise
from anygpu.compiler.compilation import Compilation
from anygpu.compiler.options import Options
from anygpu.compiler.passes.decompose import decompose
from anygpu.compiler.passes.fold import fold
from anygpu.compiler.passes.orders import row_major
from anygpu.compiler.vetting import Target
from anygpu.ir.graph import Source
from anygpu.ir.rewrite import rewrite
from anygpu.kernels.problem import pack
from anygpu.ops import views
from anygpu.runtime.gpu_program import GpuProgram
from anygpu.runtime.plans import Owner
from tests.differential.storing import ConstantFiles

_ORIGINALS = {
    (owner, name): getattr(owner, name)
    for owner, names in (
        (optimise, ("_passes",)),
        (lower, ("fuse_few_rows", "is_small")),
        (lower.Lowering, ("candidates",)),
    )
    for name in names
}


@contextlib.contextmanager
def _patched(patches):
    with contextlib.ExitStack() as stack:
        for (owner, name), replacement in patches.items():
            stack.enter_context(mock.patch.object(owner, name, replacement))
        yield


def _stored(value):
    if value.source is Source.CONSTANTS or not value.inputs or value.op is views.BROADCAST:
        return None
    return pack(value, row_major(value.rank))


def _store_everything(outputs):
    return rewrite(outputs, _stored)


def _noting(function, notes):
    def noted(values):
        results = function(values)
        if any(new is not old for new, old in zip(results, values, strict=True)):
            notes.add(f"pass {getattr(function, 'func', function).__name__}")
        return results

    return noted


def _noting_few_rows(function, notes):
    def noted(placement, *others):
        result = function(placement, *others)
        if len(result.groups) < len(placement.groups):
            notes.add("pass few_rows")
        return result

    return noted


def _shuffled(candidates, pick):
    def shuffled(lowering, problem):
        choices = list(candidates(lowering, problem))
        own = [choice for choice in choices if choice[0] is choices[0][0]]
        return iter(
            sorted(own, key=lambda choice: hashlib.md5(f"{pick}{choice[1]}".encode()).digest())
        )

    return shuffled


class _Remembering(Compilation):
    """It keeps the schedule of each plan."""

    @functools.cached_property
    def schedules(self):
        return {}

    def plan(self, *arguments):
        planned = super().plan(*arguments)
        self.schedules[planned.plan] = planned.schedule
        return planned


class Variant(NamedTuple):
    """Unfused, nothing is recognised or merged, and all but broadcasts are stored."""

    fused: bool = True
    metacommands: bool = True
    # Unless it is 0, this seeds each kernel's choice among the tuner's candidates, and fixed sizes
    # are parameters. Graphs that differ only in their sizes then mostly share their pipelines.
    pick: int = 0

    def __str__(self):
        fused, without = "fused" if self.fused else "unfused", "out" * (not self.metacommands)
        return f"{fused}, with{without} meta-commands"

    def in_force(self, notes):
        """While a program is compiled or planned. `notes` gains the passes that do something."""
        patches = {}
        if self.fused:
            passes = optimise._passes
            patches[optimise, "_passes"] = lambda fp16: [_noting(x, notes) for x in passes(fp16)]
            patches[lower, "fuse_few_rows"] = _noting_few_rows(lower.fuse_few_rows, notes)
        else:
            patches[optimise, "_passes"] = lambda _: (fold, decompose, fold, _store_everything)
            patches[lower, "fuse_few_rows"] = lambda placement, *_: placement
            patches[lower, "is_small"] = lambda _: False
        if self.pick:
            candidates = _shuffled(lower.Lowering.candidates, self.pick)
            patches[lower.Lowering, "candidates"] = candidates
        return _patched(patches)

    def compile(self, device, graph, outputs, aliases, precision):
        queue, trust = device._gpu

        def trusts(metacommand):
            with _patched(_ORIGINALS):  # its verdict is kept on disk
                return trust(metacommand)

        options = Options(precision, self.metacommands, specialised=not self.pick)
        files = ConstantFiles() if self.fused else None  # so that the GPU packs the weights
        target = Target(queue.backend, queue.vetting, trusts)
        compilation = _Remembering(target, graph, outputs, aliases, options, files)
        return GpuProgram.of(queue, compilation, Owner(files))
