"""Measures the most that a device can move and calculate, for a profile to compare with."""

import time
from collections.abc import Callable, Collection
from typing import NamedTuple

import numpy as np

from anygpu.backends.base import MatrixShape
from anygpu.ir.graph import Graph
from anygpu.kernels.peak import peak
from anygpu.runtime.device.device import Device
from anygpu.runtime.profiling.timing import warm_up_seconds

_LONG_ENOUGH_SECONDS = 2e-3
_GROUPS_A_CORE = 8
_COPIED_BYTES = 512 << 20  # far more than any cache holds


class Ceilings(NamedTuple):
    bandwidth: float  # bytes read and written in a second, by a large copy
    rates: dict[str, float]  # operations in a second, by the type of the operands


def _shortest(device: Device, measure: Callable[[], float]) -> float:
    deadline, times = time.perf_counter() + warm_up_seconds(device.info), [measure()]
    while time.perf_counter() < deadline:
        times.append(measure())
    return min(times)


def _bandwidth(device: Device) -> float:
    assert device.capabilities is not None
    size = min(_COPIED_BYTES, device.info.memory // 16, device.capabilities.binding_range // 2)
    graph, source = Graph(), device.empty((size // 16 * 4,), "uint32")
    program = device.compile(graph, {"y": ~graph.input("x", source.shape, "uint32")})
    return 2 * size / _shortest(device, lambda: program.time({"x": source}, repeats=2))


def _rate(device: Device, shape: MatrixShape | None) -> float:
    assert device.capabilities is not None
    seed, turns = {"seed": np.ones(1, np.float32)}, 8
    groups = device.capabilities.cores * _GROUPS_A_CORE
    while True:
        graph = Graph()
        result = peak.calculate(graph.input("seed", (1,)), groups, turns, shape)
        program = device.compile(graph, {"result": result})
        if program.time(seed, repeats=1) >= _LONG_ENOUGH_SECONDS or turns > 2**16:
            break
        turns *= 4
    operations = groups * turns * peak.operations(shape, device.capabilities.subgroup)
    return operations / _shortest(device, lambda: program.time(seed, repeats=1))


def measure(device: Device, operands: Collection[str]) -> Ceilings:
    """A type that the device has no matrices for gets the rate of float32."""
    assert device.capabilities is not None
    rates = dict.fromkeys(("float32", *operands), _rate(device, None))
    for shape in dict.fromkeys(device.capabilities.matrix_shapes):
        if shape.operand in set(operands) - {"float32"} and shape.accumulator in (
            "float32",
            "int32",
        ):
            rates[shape.operand] = max(rates[shape.operand], _rate(device, shape))
    return Ceilings(_bandwidth(device), rates)
