"""Checks and times cases, and sets each beside the least time that the device's ceilings allow."""

import functools
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np

import anygpu
from anygpu.compiler.work import work_of
from anygpu.runtime.gpu_program import GpuProgram
from anygpu.runtime.profiling import ceilings
from benchmarks.cliffs.draw import Draw
from benchmarks.cliffs.families import FAMILIES
from benchmarks.cliffs.workers import measured
from benchmarks.models import TOLERANCE

_HEATS, _MOST_REPEATS = 3, 200
_SECONDS_OF_A_HEAT = 5e-3  # with shorter ones the GPU is mostly idle, and lowers its clock


class Result(NamedTuple):
    case: str  # a family and a number, such as norm:7
    description: str
    fault: str = ""  # why it was refused, or how it is wrong
    kernels: tuple[str, ...] = ()
    operations: int = 0
    bytes: int = 0
    multiplied: str = ""  # the type whose rate bounds it
    seconds: float = math.nan
    least_seconds: float = math.nan

    @property
    def family(self) -> str:
        return self.case.partition(":")[0]

    @property
    def share(self) -> float:
        """Of its ceiling. Operands that stay in a cache can take it beyond 1."""
        return self.least_seconds / self.seconds


class _Loaded(NamedTuple):
    result: Result
    program: GpuProgram | None = None
    inputs: Mapping[str, anygpu.Tensor] = {}


def _error(result: object, expected: object) -> float:
    ours, right = (np.asarray(x).astype(np.float64) for x in (result, expected))
    return float(np.linalg.norm(ours - right) / (np.linalg.norm(right) or 1))


def _load(name: str, case: str, most: int) -> Callable[[], Result]:
    loaded = _checked(anygpu.Device(name), case, most)
    return functools.partial(_timed, loaded)


def _timed(loaded: _Loaded) -> Result:
    if loaded.program is None:
        return loaded.result
    return loaded.result._replace(seconds=_seconds(loaded.program, loaded.inputs))


def _checked(device: anygpu.Device, case: str, most: int) -> _Loaded:
    draw = Draw(case, most)
    outputs = {"y": FAMILIES[case.partition(":")[0]](draw)}
    result = Result(case, " ".join(draw.words))
    try:
        program = device.compile(draw.graph, outputs)
        assert isinstance(program, GpuProgram)
        outcome = program.execute(draw.inputs, {}, (), {})
    except anygpu.Error as error:
        return _Loaded(result._replace(fault=str(error)))
    expected = anygpu.Device("cpu").compile(draw.graph, outputs).run(draw.inputs)["y"]
    if not (off := _error(outcome.outputs["y"], expected)) <= TOLERANCE:
        return _Loaded(result._replace(fault=f"its relative error is {off:.2g}"))
    problems = program._plans.compilation().lowering({}).problems
    result = result._replace(
        kernels=tuple(dispatch.kernel for dispatch in outcome.dispatches),
        operations=round(draw.needed * sum(work_of(*each).operations for each in problems)),
        multiplied=draw.multiplied,
        bytes=draw.bytes + np.asarray(expected).nbytes,
    )
    inputs = {name: device.tensor(x) for name, x in draw.inputs.items()}
    return _Loaded(result, program, inputs)


def _seconds(program: anygpu.Program, inputs: Mapping[str, anygpu.Tensor]) -> float:
    repeats = min(math.ceil(_SECONDS_OF_A_HEAT / program.time(inputs, 1)), _MOST_REPEATS)
    return min(program.time(inputs, repeats) for _ in range(_HEATS))


def _dispatch_seconds(device: anygpu.Device) -> float:
    graph = anygpu.Graph()
    program = device.compile(graph, {"y": -graph.input("x", (1,))})
    return _seconds(program, {"x": device.tensor(np.ones(1, np.float32))})


def sweep(
    device: anygpu.Device, cases: Sequence[str], most: int, processes: int, deadline: float
) -> Iterator[Result]:
    """A case's least time is one dispatch, and its arithmetic or its operands' bytes.

    Its type's rate counts, whichever kernel it gets. A second pass is not allowed for.
    """
    limits, dispatch = ceilings.measure(device, ["float16", "int8"]), _dispatch_seconds(device)
    rates = limits.rates | {"bfloat16": limits.rates["float16"]}
    load = functools.partial(_load, device.info.id, most=most)
    for result in measured(load, cases, processes, deadline):
        if not result.fault:
            rate = rates[result.multiplied]
            work = max(result.operations / rate, result.bytes / limits.bandwidth)
            result = result._replace(least_seconds=dispatch + work)
        yield result
