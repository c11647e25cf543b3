"""Tests each meta-command before a device first uses it: that it is right, and that it is faster.

Some drivers advertise matrix instructions that they get wrong, and some emulate them. A verdict is
cached on disk for the device, its driver and this version of the kernels; that on a user's
meta-command lasts as long as the object.
"""

import fnmatch
import functools
import operator
import threading
import warnings
import weakref
from collections.abc import Callable, Collection, Mapping

import numpy as np

from anygpu import activity, threads
from anygpu.backends import cache
from anygpu.compiler.options import Options
from anygpu.compiler.tuned import kernels_version
from anygpu.compiler.vetting import Target
from anygpu.errors import (
    CompileError,
    DeviceError,
    DeviceLostError,
    FallbackWarning,
    InputError,
    MissingShader,
    OutOfMemoryError,
    UnsupportedError,
)
from anygpu.ir.dtypes import FLOATS, Array
from anygpu.ir.graph import Graph, Value
from anygpu.kernels.registry import Implementation, Sample, Variant
from anygpu.runtime.compiling import compiled
from anygpu.runtime.fence import FailedCheck
from anygpu.runtime.gpu_program import GpuProgram
from anygpu.runtime.program import NumpyProgram
from anygpu.runtime.queue import Queue

TOLERANCE = 1e-2  # of the largest result; rounding in float16 stays far below it
_HEATS, _REPEATS = 3, 4  # the two take turns, so that a rising clock favours neither
_WRONG, _SLOWER = "wrong results", "it is slower than the portable kernels"


def random_input(value: Value, generator: "np.random.Generator") -> Array:
    shape = tuple(map(value.graph.guards.fix, value.shape))
    if value.dtype in FLOATS:
        return generator.standard_normal(shape).astype(value.dtype)
    return generator.integers(-128, 128, shape).astype(value.dtype)


class _Sample:
    """A sample with its inputs, for a meta-command to compute."""

    def __init__(self, queue: Queue, metacommand: Implementation, sample: Sample) -> None:
        self._queue, self._metacommand, self._graph = queue, metacommand, Graph()
        self._outputs = {str(i): value for i, value in enumerate(sample(self._graph))}
        generator = np.random.default_rng(0)
        self._inputs = {name: random_input(x, generator) for name, x in self._graph.inputs.items()}

    def _program(self, options: Options) -> GpuProgram:
        trusts = functools.partial(operator.is_, self._metacommand)
        return compiled(self._queue, self._graph, self._outputs, options, trusts)

    def _agree(self, results: Mapping[str, object], expected: Mapping[str, object]) -> bool:
        pairs = ([np.asarray(x[k], np.float64) for x in (results, expected)] for k in expected)
        return all(np.abs(x - right).max() <= TOLERANCE * np.abs(right).max() for x, right in pairs)

    def fault(self, variant: str | None) -> str:
        tried = self._metacommand
        prefer, custom = variant and f"{tried.name} {variant}", (tried,) * tried.custom
        program = self._program(Options(prefer=prefer, custom=custom))
        results, dispatches, *_ = program.execute(self._inputs, {}, (), {})
        if tried.custom and not any(dispatch.metacommand for dispatch in dispatches):
            raise InputError(f"the meta-command {tried.name} does not apply to its sample")
        expected = NumpyProgram(self._graph, self._outputs, {}).run(self._inputs)
        return "" if self._agree(results, expected) else _WRONG

    def race(self) -> str:
        programs = [self._program(Options(metacommands=x)) for x in (True, False)]
        if not self._agree(*(program.run(self._inputs) for program in programs)):
            return _WRONG
        heats = [[x.time(self._inputs, _REPEATS) for x in programs] for _ in range(_HEATS)]
        own, portable = np.min(heats, axis=0)
        return "" if own < portable else _SLOWER


class Trust:
    def __init__(self, queue: Queue) -> None:
        self._queue = queue
        self._faults: weakref.WeakKeyDictionary[Implementation, str] = weakref.WeakKeyDictionary()
        self._variants: dict[Variant, str] = {}
        self._lock = threading.Lock()

    def target(self, options: Options) -> Target:
        """With the meta-commands that pass. One that is preferred by name need only be right."""
        preferred = (options.prefer or "").partition(" ")[0]

        def trusts(metacommand: Implementation) -> bool:
            is_preferred = fnmatch.fnmatchcase(metacommand.name, preferred)
            return self(metacommand) or (is_preferred and self._faults.get(metacommand) == _SLOWER)

        return Target(self._queue.backend, self._queue.vetting, trusts, self.wrong)

    def __call__(self, metacommand: Implementation) -> bool:
        with self._lock, activity.counting_pipelines(None):
            if metacommand not in self._faults:
                try:
                    fault = self._cached(functools.partial(self.fault, metacommand), metacommand)
                except MissingShader as error:  # so none of the precompiled models uses it
                    self._faults[metacommand] = str(error)
                    return False
                self._faults[metacommand] = fault
                if fault and fault != _SLOWER and not metacommand.speculative:
                    self._warn(metacommand.name, fault, "slower portable")
            return not self._faults[metacommand]

    def wrong(self, variants: Collection[Variant]) -> list[Variant]:
        """A driver may get one tiling wrong, and no other. A user's meta-command has only one."""
        variants = [(kernel, name) for kernel, name in variants if not kernel.custom]
        if not variants:
            return []

        def fault(variant: Variant) -> str:
            return self._cached(functools.partial(self.fault, *variant), *variant)

        with self._lock, activity.counting_pipelines(None):
            new = [variant for variant in variants if variant not in self._variants]
            with threads.in_parallel(fault, new) as results:
                faults = dict(zip(new, results, strict=True))
            self._variants |= faults
        for (kernel, name), found in faults.items():
            if found:
                self._warn(f"{kernel.name} {name}", found, "other")
        return [variant for variant in variants if self._variants[variant]]

    def _warn(self, name: str, fault: str, others: str) -> None:
        device = self._queue.backend.info.name
        message = (
            f"{device} fails the test of {name} ({fault}), so {others} kernels run in its place"
        )
        warnings.warn(message, FallbackWarning, stacklevel=3)

    def presumed(self, metacommand: Implementation) -> bool:
        """The verdict if there is one, and otherwise the likely one. It compiles nothing."""
        if metacommand in self._faults or metacommand.custom:
            return not self._faults.get(metacommand)
        return not cache.load("verdicts", self._key(metacommand))

    def _key(self, metacommand: Implementation, variant: str | None = None) -> str:
        return cache.key_of(self._queue.backend.info, metacommand.name, variant, kernels_version())

    def _cached(
        self, find: Callable[[], str], metacommand: Implementation, variant: str | None = None
    ) -> str:
        if metacommand.custom:
            return find()
        key = self._key(metacommand, variant)
        verdict = cache.load("verdicts", key)
        if verdict is None:
            cache.store("verdicts", key, verdict := find().encode())
        return verdict.decode()

    def fault(self, metacommand: Implementation, variant: str | None = None) -> str:
        """Test a variant, or else the meta-command as a whole. Returns what is wrong, if any."""
        assert metacommand.sample is not None
        queue, race = self._queue, metacommand.race
        try:
            # The times of a software driver are those that other programs leave it.
            if variant is None and race is not None and queue.backend.info.kind != "software":
                return _Sample(queue, metacommand, race).race()
            return _Sample(queue, metacommand, metacommand.sample).fault(variant)
        except (DeviceLostError, MissingShader, OutOfMemoryError):
            raise
        except (CompileError, DeviceError, FailedCheck, UnsupportedError) as error:
            if metacommand.custom and not isinstance(error, DeviceError | FailedCheck):
                raise
            return str(error).strip().splitlines()[0]
