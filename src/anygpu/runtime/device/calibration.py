"""Measures a device's speed and its cores, by which kernels are chosen and long work is cut.

It goes by the host's clock, since not every API has timestamps.
"""

import dataclasses
import math
import time
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from anygpu.backends.base import Barrier, Capabilities, Command, Copy, Memory, Span
from anygpu.compiler.options import Options
from anygpu.ir.graph import Graph
from anygpu.kernels.peak import peak
from anygpu.runtime.compiling import compiled
from anygpu.runtime.queue import Queue
from anygpu.runtime.upload import staging_buffer

_LONG_ENOUGH_SECONDS = 0.01  # to dwarf a submission and its wait
_SECONDS_A_FIGURE = 0.12  # in which an idle GPU also raises its clock
_MOST_REPEATS = 1 << 24
_GROUPS = 2048  # several for each core of the largest GPU
_COPIED_BYTES = 16 << 20
_MOST_COPIES = 256


class Speeds(NamedTuple):
    """The fields of `Capabilities` that have these names."""

    cores: int
    rate: float
    bandwidth: float

    def applied_to(self, device: Capabilities) -> Capabilities:
        cores = device.cores if device.counts_cores else self.cores
        return dataclasses.replace(device, cores=cores, rate=self.rate, bandwidth=self.bandwidth)


def _per_second(prepare: Callable[[int], Callable[[], object]], most: int) -> float:
    """The best pace of some work. `prepare` gives a function that does it so many times."""
    repeats, best, deadline = 1, 0.0, math.inf
    while time.perf_counter() < deadline:
        run = prepare(repeats)
        start = time.perf_counter()
        run()
        seconds = time.perf_counter() - start
        best = max(best, repeats / seconds)
        if seconds < _LONG_ENOUGH_SECONDS and repeats < most:
            repeats *= 4
        else:
            deadline = min(deadline, start + _SECONDS_A_FIGURE)
    return best


class Arithmetic:
    """Multiplies and adds on any number of workgroups, with one pipeline."""

    def __init__(self, queue: Queue) -> None:
        graph = Graph()
        plan = graph.input("plan", (0, "groups", "turns"))  # only its sizes matter
        _, groups, turns = plan.shape
        result = peak.calculate(graph.input("seed", (1,)), groups, turns, None)
        options = Options(metacommands=False)
        self._program = compiled(queue, graph, {"sums": result}, options)
        self.run(2, 2)

    def run(self, groups: int, turns: int) -> None:
        inputs = {"plan": np.empty((0, groups, turns), np.float32), "seed": np.ones(1, np.float32)}
        self._program.execute(inputs, {}, ["sums"], {})

    def rate(self, groups: int) -> float:
        turns = _per_second(lambda turns: lambda: self.run(groups, turns), _MOST_REPEATS)
        return turns * groups * peak.operations(None, 0)


def _bandwidth(queue: Queue) -> float:
    backend = queue.backend
    source, target = (staging_buffer(queue.backend, _COPIED_BYTES, Memory.DEVICE) for _ in range(2))
    size = min(source.size, target.size)
    copy: list[Command] = [Copy(Span(source, 0, size), Span(target, 0, size)), Barrier()]

    def prepare(repeats: int) -> Callable[[], None]:
        recording = backend.record(copy * repeats)
        return lambda: backend.wait(backend.submit(recording))

    return 2 * size * _per_second(prepare, _MOST_COPIES)


def calibrate(queue: Queue) -> Speeds:
    """One workgroup keeps one core busy, so the cores are how much faster many of them are."""
    arithmetic = Arithmetic(queue)
    rate = arithmetic.rate(_GROUPS)
    return Speeds(max(round(rate / arithmetic.rate(1)), 1), rate, _bandwidth(queue))
