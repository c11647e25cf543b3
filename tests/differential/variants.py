"""The ways to compile one graph. They patch the compiler, which has no switches for them."""

import contextlib
import functools
import itertools
from typing import NamedTuple
from unittest import mock

import anygpu
from anygpu.backends.base import Feature
from anygpu.compiler import lower, optimise
from anygpu.compiler.decompose import decompose
from anygpu.compiler.fold import fold
from anygpu.ir.graph import Source, walk
from anygpu.ops import views
from anygpu.ops.elementwise import constant_number
from anygpu.runtime.gpu_program import GpuProgram

MASKS = {
    "full": (),
    "bound": (Feature.DEVICE_ADDRESSES, Feature.MAPPED_DEVICE_MEMORY),
    "floor": tuple(Feature),
}
_MOST_CANDIDATES = 64
_ORIGINALS = {
    (owner, name): getattr(owner, name)
    for owner, names in (
        (optimise, ("_PASSES", "fuse")),
        (lower, ("fuse_few_rows", "is_small")),
        (lower.Lowering, ("candidates",)),
    )
    for name in names
}


@functools.cache
def opened(device, mask):
    return anygpu.Device(device, without=MASKS[mask])


@contextlib.contextmanager
def _patched(patches):
    with contextlib.ExitStack() as stack:
        for (owner, name), replacement in patches.items():
            stack.enter_context(mock.patch.object(owner, name, replacement))
        yield


def _storing_everything(fuse):
    def is_stored(value):
        if value.source is Source.CONSTANTS:
            return value.op is views.BROADCAST and constant_number(value) is None
        return bool(value.inputs)

    def unfused(outputs, stored, *others):
        return fuse(outputs, [*stored, *filter(is_stored, walk(outputs))], *others)

    return unfused


def _noting(function, notes):
    def noted(values):
        results = function(values)
        if any(new is not old for new, old in zip(results, values, strict=True)):
            notes.add(f"pass {function.__name__}")
        return results

    return noted


def _noting_few_rows(function, notes):
    def noted(placement, *others):
        result = function(placement, *others)
        if len(result.groups) < len(placement.groups):
            notes.add("pass few_rows")
        return result

    return noted


def _starting_at(candidates, pick):
    def rotated(lowering, problem):
        choices = list(itertools.islice(candidates(lowering, problem), _MOST_CANDIDATES))
        first = pick % max(len(choices), 1)
        return iter(choices[first:] + choices[:first])

    return rotated


class Variant(NamedTuple):
    """Unfused, nothing is recognised or merged, and every value and view is stored."""

    fused: bool = True
    metacommands: bool = True
    pick: int = 0  # which of its candidates each kernel takes, as the tuner might

    def __str__(self):
        fused, without = "fused" if self.fused else "unfused", "out" * (not self.metacommands)
        return f"{fused}, with{without} meta-commands"

    def in_force(self, notes):
        """While a program is compiled or planned. `notes` gains the passes that do something."""
        passes = optimise._PASSES if self.fused else (fold, decompose, fold)
        patches = {(optimise, "_PASSES"): [_noting(x, notes) for x in passes]}
        if self.fused:
            patches[lower, "fuse_few_rows"] = _noting_few_rows(lower.fuse_few_rows, notes)
        else:
            patches[optimise, "fuse"] = _storing_everything(optimise.fuse)
            patches[lower, "fuse_few_rows"] = lambda placement, *_: placement
            patches[lower, "is_small"] = lambda _: False
        if self.pick:
            candidates = _starting_at(lower.Lowering.candidates, self.pick)
            patches[lower.Lowering, "candidates"] = candidates
        return _patched(patches)

    def compile(self, device, graph, outputs, aliases, precision):
        queue, trust = device._gpu

        def trusts(metacommand):
            with _patched(_ORIGINALS):  # its verdict is kept on disk
                return trust(metacommand)

        # Without specialisation, the many small kernels of unfused graphs share their pipelines.
        options = optimise.Options(precision, self.metacommands, specialised=self.fused)
        return GpuProgram(queue, graph, outputs, aliases, options, trusts)
