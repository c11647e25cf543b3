"""Runs a program again and again on arguments that stay on the device, to time its dispatches."""

import time
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from anygpu.backends.base import Barrier, Command, DeviceInfo, Memory, Span, Timestamp
from anygpu.compiler.lower import Lowering
from anygpu.compiler.plan import Area
from anygpu.ir.dtypes import Array
from anygpu.runtime.executable import Executable, Key
from anygpu.runtime.queue import Queue
from anygpu.runtime.replay import in_order
from anygpu.runtime.tensor import Tensor
from anygpu.runtime.vetting import WrongVariants

_FEWEST_RUNS = 3


def warm_up_seconds(device: DeviceInfo) -> float:
    """An idle GPU lowers its clock to a fifth, as when shaders compile, and is slow to raise it."""
    return 0 if device.kind == "software" else 1


class Rehearsal(NamedTuple):
    queue: Queue
    lowering: Callable[[Mapping[str, str]], Lowering]  # given a kernel's name for each signature
    spans: Mapping[Key, Span]  # of the weights and the arguments
    outputs: Mapping[str, Tensor]
    wrong: WrongVariants


class Take:
    """One choice of kernels, ready to run. `steps` are those that have work to do."""

    def __init__(self, rehearsal: Rehearsal, choices: Mapping[str, str]) -> None:
        queue, self._backend = rehearsal.queue, rehearsal.queue.backend
        self.lowering = rehearsal.lowering(choices)
        executable = Executable(self._backend, *queue.vetting.plan(self.lowering, rehearsal.wrong))
        numbers = executable.numbers(self.lowering.bindings)
        self._spans = {
            **rehearsal.spans,
            (Area.SCRATCH, None): Span(queue.scratch().at_least(numbers.scratch), 0, 0),
            (Area.STATUS, None): self._allocate(4, Memory.DEVICE),
        }
        memory = Memory.UPLOAD if self._backend.emulates_mapping else Memory.DEVICE
        place = self._allocate(executable.parameter_bytes, memory)
        self._levels, parameters = executable.encode(numbers, self._spans, place)
        queue.upload([(parameters, place)])
        self.steps = [x.step for x in executable.steps if executable.grid(x.step, numbers)[0]]

    def _allocate(self, size: int, memory: Memory) -> Span:
        return Span(self._backend.allocate(size, memory), 0, size)

    def _intervals(self, commands: Sequence[Command], seconds: float) -> list[float]:
        """The median time between timestamps. The first runs only fill the caches."""
        backend, runs = self._backend, list[Array]()
        recording = backend.record(commands)
        deadline = time.perf_counter() + seconds
        while len(runs) < _FEWEST_RUNS or time.perf_counter() < deadline:
            backend.wait(backend.submit(recording))
            runs.append(np.diff(recording.timestamps()))
        return [float(x) for x in np.median(runs[len(runs) // 3 :], axis=0)]

    def warm_up(self) -> None:
        self.whole(warm_up_seconds(self._backend.info))

    def whole(self, seconds: float) -> float:
        """The time of a run, in which independent dispatches overlap."""
        return self._intervals([Timestamp(), *in_order(self._levels), Timestamp()], seconds)[0]

    def repeated(self, count: int = 4) -> float:
        """The time of one of a few runs in a row, which hides that of starting the first."""
        run = [*in_order(self._levels), Barrier()]
        return self._intervals([*run, Timestamp(), *run * count, Timestamp()], 0)[0] / count

    def each(self, seconds: float) -> list[float]:
        """The time of each step with its barrier. They run in order, so caches are as in a run."""
        steps = [
            x for level in self._levels for step in level for x in (step, Barrier(), Timestamp())
        ]
        return self._intervals([Timestamp(), *steps], seconds)
