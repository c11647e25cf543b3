"""Checks each meta-command against the portable kernels before a device first uses it.

Some drivers advertise matrix instructions that they get wrong. A verdict is cached on disk for the
device, its driver and this version of the kernels; that on a user's meta-command lasts as long as
the object.
"""

import threading
import warnings
import weakref

import numpy as np

from anygpu import activity
from anygpu.backends import cache
from anygpu.compiler.optimise import Options
from anygpu.errors import (
    CompileError,
    DeviceError,
    DeviceLostError,
    FallbackWarning,
    InputError,
    MissingShader,
    OutOfMemoryError,
)
from anygpu.ir.dtypes import FLOATS, Array
from anygpu.ir.graph import Graph, Value
from anygpu.kernels.registry import Implementation
from anygpu.runtime.fence import FailedCheck
from anygpu.runtime.gpu_program import GpuProgram
from anygpu.runtime.queue import Queue
from anygpu.runtime.tuned import kernels_version

_TOLERANCE = 1e-2  # of the largest result; rounding in float16 stays far below it


def _random(value: Value, generator: np.random.Generator) -> Array:
    shape = tuple(map(value.graph.guards.fix, value.shape))
    if value.dtype in FLOATS:
        return generator.standard_normal(shape).astype(value.dtype)
    return generator.integers(-128, 128, shape).astype(value.dtype)


class Trust:
    def __init__(self, queue: Queue) -> None:
        self._queue = queue
        self._verdicts: weakref.WeakKeyDictionary[Implementation, bool]
        self._verdicts = weakref.WeakKeyDictionary()
        self._lock = threading.Lock()

    def __call__(self, metacommand: Implementation) -> bool:
        with self._lock, activity.counting_pipelines(None):
            if metacommand not in self._verdicts:
                try:
                    fault = self._cached_fault(metacommand)
                except MissingShader:  # so none of the precompiled models uses it
                    return self._verdicts.setdefault(metacommand, False)
                self._verdicts[metacommand] = not fault
                if fault and not metacommand.speculative:
                    message = (
                        f"{self._queue.backend.info.name} fails the test of {metacommand.name} "
                        f"({fault}), so slower portable kernels run in its place"
                    )
                    warnings.warn(message, FallbackWarning, stacklevel=2)
            return self._verdicts[metacommand]

    def presumed(self, metacommand: Implementation) -> bool:
        """The verdict if there is one, and otherwise the likely one. It compiles nothing."""
        if metacommand in self._verdicts or metacommand.custom:
            return self._verdicts.get(metacommand, True)
        return not cache.load("verdicts", self._key(metacommand))

    def _key(self, metacommand: Implementation) -> str:
        return cache.key_of(self._queue.backend.info, metacommand.name, kernels_version())

    def _cached_fault(self, metacommand: Implementation) -> str:
        if metacommand.custom:
            return self.fault(metacommand)
        key = self._key(metacommand)
        verdict = cache.load("verdicts", key)
        if verdict is None:
            verdict = self.fault(metacommand).encode()
            cache.store("verdicts", key, verdict)
        return verdict.decode()

    def fault(self, metacommand: Implementation) -> str:
        """Run its test. Returns what is wrong, if anything."""
        assert metacommand.sample is not None
        graph = Graph()
        outputs = {str(i): value for i, value in enumerate(metacommand.sample(graph))}
        generator = np.random.default_rng(0)
        inputs = {name: _random(value, generator) for name, value in graph.inputs.items()}

        def run(options: Options) -> list[Array]:
            program = GpuProgram(
                self._queue, graph, outputs, {}, options, lambda m: m is metacommand
            )
            results, dispatches, *_ = program.execute(inputs, {}, (), {})
            if options.custom and not any(dispatch.metacommand for dispatch in dispatches):
                raise InputError(
                    f"the meta-command {metacommand.name} does not apply to its sample"
                )
            return [np.asarray(result, np.float64) for result in results.values()]

        custom = (metacommand,) if metacommand.custom else ()
        expected = run(Options(metacommands=False))
        try:
            results = run(Options(prefer=f"{metacommand.name} *", custom=custom))
        except (DeviceLostError, OutOfMemoryError):
            raise
        except (CompileError, DeviceError, FailedCheck) as error:
            if metacommand.custom and isinstance(error, CompileError):
                raise
            return str(error).strip().splitlines()[0]
        for result, right in zip(results, expected, strict=True):
            if not np.abs(result - right).max() <= _TOLERANCE * np.abs(right).max():
                return "wrong results"
        return ""
