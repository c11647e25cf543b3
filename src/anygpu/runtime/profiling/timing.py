"""Runs a plan again and again on arguments that stay on the device, to time its dispatches."""

import itertools
import time
from collections.abc import Sequence

import numpy as np

from anygpu.backends.base import Barrier, Command, DeviceInfo, Memory, Span, Timestamp
from anygpu.runtime.encoding import Invocation, encode, in_order
from anygpu.runtime.plan import WORD, Levels
from anygpu.runtime.queue import Queue

_FEWEST_RUNS = 3


def warm_up_seconds(device: DeviceInfo) -> float:
    """An idle GPU lowers its clock to a fifth, as when shaders compile, and is slow to raise it."""
    return 0 if device.kind == "software" else 1


def one_by_one(levels: Levels) -> list[Command]:
    """With a timestamp before and after each."""
    steps = itertools.chain.from_iterable(levels)
    return [Timestamp(), *(x for step in steps for x in (step, Barrier(), Timestamp()))]


class TimedRun:
    def __init__(self, queue: Queue, invocation: Invocation) -> None:
        backend = self._backend = queue.backend
        size = invocation.plan.loaded.parameter_bytes
        memory = Memory.UPLOAD if backend.emulates_mapping else Memory.DEVICE
        place = Span(backend.allocate(size, memory), 0, size)
        status = Span(backend.allocate(WORD, Memory.DEVICE), 0, WORD)
        self._levels, parameters = encode([invocation], place, [status])
        self._memory = invocation, status  # which the commands do not keep alive
        queue.upload(parameters, place)

    def _intervals(
        self, commands: Sequence[Command], seconds: float, fewest: int = _FEWEST_RUNS
    ) -> list[float]:
        """The median time between timestamps. The first runs only fill the caches."""
        backend, runs = self._backend, list[np.ndarray]()
        recording = backend.record(commands)
        deadline = time.perf_counter() + seconds
        while len(runs) < fewest or time.perf_counter() < deadline:
            backend.wait(backend.submit(recording))
            runs.append(np.diff(recording.timestamps()))
        return [float(x) for x in np.median(runs[len(runs) // 3 :], axis=0)]

    def warm_up(self) -> None:
        self.whole(warm_up_seconds(self._backend.info))

    def whole(self, seconds: float) -> float:
        """The time of a run, in which independent dispatches overlap."""
        return self._intervals([Timestamp(), *in_order(self._levels), Timestamp()], seconds)[0]

    def once(self, count: int) -> float:
        """The mean time of some runs in a row, in one submission."""
        run = [*in_order(self._levels), Barrier()]
        return self._intervals([Timestamp(), *run * count, Timestamp()], 0, 1)[0] / count

    def repeated(self, count: int = 4) -> float:
        """The time of one of a few runs in a row, which hides that of starting the first."""
        run = [*in_order(self._levels), Barrier()]
        return self._intervals([*run, Timestamp(), *run * count, Timestamp()], 0)[0] / count

    def each(self, seconds: float) -> list[float]:
        """The time of each step with its barrier. They run in order, so caches are as in a run."""
        return self._intervals(one_by_one(self._levels), seconds)
