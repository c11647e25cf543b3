"""A short test of a device: its copies, its waits, and each feature that it has been opened with.

Meta-commands have tests of their own, in `trust.py`.
"""

import contextlib
import time
from collections.abc import Callable, Iterator, Mapping

import numpy as np

from anygpu import activity, ops
from anygpu.backends.base import Capabilities, Feature, Memory, Span
from anygpu.compiler.options import Options
from anygpu.errors import CancelledError, DeviceError
from anygpu.ir.dtypes import Array
from anygpu.ir.graph import Graph, Value
from anygpu.runtime.compiling import compiled
from anygpu.runtime.program import NumpyProgram
from anygpu.runtime.queue import Queue

OPTIONS = Options(metacommands=False, prefer="rows team256")  # which takes every shuffle
_SECONDS_FOR_A_COPY, _SECONDS_FOR_KERNELS = 10, 120  # the second include compiling
TOLERANCES = {"float32": 1e-4, "float64": 1e-13}  # results of other types must be exact
# Their products round up and down, tie, overflow and are subnormal. So is the last factor.
_HALVES = [
    (1.333, 1.667, 1 + 2**-10, 1 + 3 * 2**-10, 300, -300, 3 * 2**-12, 1024),
    (1.5, 1.999, 1.5, 1.5, 300, 300, 2**-11, 5 * 2**-24),
]


class Stalled(DeviceError):
    """The device has taken work, and never ended it."""


@contextlib.contextmanager
def _within(seconds: float) -> Iterator[None]:
    is_cancelled, deadline = activity.canceller() or bool, time.monotonic() + seconds
    try:
        with activity.cancelled_by(lambda: is_cancelled() or time.monotonic() > deadline):
            yield
    except CancelledError:
        activity.check()
        raise Stalled(f"its work did not end within {seconds} seconds") from None


def _copies(queue: Queue) -> bool:
    data = np.arange(251, dtype=np.uint8)
    span = Span(queue.backend.allocate(data.size + 1, Memory.DEVICE), 1, data.size)
    queue.upload(data, span)
    return np.array_equal(queue.download(span), data)


def sample_inputs(seed: int) -> dict[str, Array]:
    random = np.random.default_rng(seed)
    integers = random.integers(-(2**62), 2**62, 37)
    return {
        "terms": random.integers(-1, 2, (3, 1001)).astype(np.float16),
        "halves": np.array(_HALVES, np.float16),
        "scores": random.standard_normal((2, 1024), np.float32),
        "float64": random.standard_normal(37),
        **{name: integers.astype(name) for name in ("int8", "int16", "int64")},
    }


def _of_any_device(graph: Graph) -> dict[str, Value]:
    """Constants and parameters, shared memory, a barrier between kernels, narrow stores, shuffles
    and 64-bit integers. A device that lacks a feature takes the way round it."""
    terms, halves = (
        graph.input("terms", ("rows", 1001), "float16"),
        graph.input("halves", np.shape(_HALVES), "float16"),
    )
    total = ops.reduce_sum(terms)
    integers = {name: graph.input(name, (37,), name) for name in ("int8", "int16", "int64")}
    return {
        "less": terms - total,
        "above": terms > total,
        "rounded": halves[0] * halves[1],
        "shares": ops.softmax(graph.input("scores", (2, 1024))),
        **{f"{name} squared": x * x - x for name, x in integers.items()},
    }


def _of_float64(graph: Graph) -> dict[str, Value]:
    x = graph.input("float64", (37,), "float64")
    return {"squared": x * x + 1}


def samples(device: Capabilities) -> list[Callable[[Graph], dict[str, Value]]]:
    return [_of_any_device, *[_of_float64] * (Feature.FLOAT64 in device.features)]


def _agree(results: Mapping[str, object], expected: Mapping[str, object]) -> bool:
    pairs = ((np.asarray(results[name]), np.asarray(x)) for name, x in expected.items())
    return all(
        np.allclose(result, right, TOLERANCES[right.dtype.name], 0)
        if right.dtype.name in TOLERANCES
        else np.array_equal(result, right)
        for result, right in pairs
    )


def _computes(queue: Queue) -> bool:
    """It runs every kernel whatever the results, which is how a planner learns of their shaders."""
    verdicts = []
    for build in samples(queue.backend.capabilities):
        outputs = build(graph := Graph())
        program = compiled(queue, graph, outputs, OPTIONS)
        reference = NumpyProgram(graph, outputs, {})
        for seed in range(2):  # the second run would show a stale result
            inputs = {name: x for name, x in sample_inputs(seed).items() if name in graph.inputs}
            verdicts.append(_agree(program.run(inputs), reference.run(inputs)))
    return all(verdicts)


def self_test(queue: Queue) -> str:
    """What the device gets wrong, if anything."""
    with _within(_SECONDS_FOR_A_COPY):
        if not _copies(queue):
            return "a copy gave wrong bytes"
    with _within(_SECONDS_FOR_KERNELS):
        return "" if _computes(queue) else "a kernel gave wrong results"
