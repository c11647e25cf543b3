"""Says whether a device can run an operation, and with which kernels, without compiling any."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import TypeAlias

import numpy as np
from numpy.typing import DTypeLike

from anygpu.backends.base import Capabilities
from anygpu.compiler.lower import Lowering, weights_of
from anygpu.compiler.optimise import Options, optimise
from anygpu.compiler.plan import DispatchInfo
from anygpu.errors import InputError
from anygpu.ir.dtypes import Array
from anygpu.ir.graph import Graph, Value
from anygpu.kernels.registry import Implementation
from anygpu.runtime.counts import Counts

Operand: TypeAlias = tuple[Sequence[int], DTypeLike] | Array


@dataclass(frozen=True)
class Support:
    """True if the device can run the operation. If not, `reason` says why."""

    dispatches: tuple[DispatchInfo, ...] = ()
    reason: str | None = None

    def __bool__(self) -> bool:
        return self.reason is None


def operands_of(operands: Sequence[Operand]) -> list[Value]:
    graph = Graph()

    def value(number: int, operand: Operand) -> Value:
        if isinstance(operand, np.ndarray):
            return graph.constant(operand)
        match operand:
            case (tuple() | list() as shape, dtype) if not any(isinstance(n, str) for n in shape):
                return graph.input(f"operand {number}", shape, dtype)
        raise InputError(f"an operand is an array, or a fixed shape and a type, not {operand!r}")

    return [value(number, operand) for number, operand in enumerate(operands)]


def dispatches(
    outputs: Mapping[str, Value],
    capabilities: Capabilities,
    options: Options,
    trusts: Callable[[Implementation], bool],
) -> tuple[DispatchInfo, ...]:
    optimised = optimise(outputs, {}, capabilities, options, trusts)
    lowering = Lowering(optimised, weights_of(optimised), capabilities, options, trusts, {}, {})
    plan = lowering.plan(lowering.schedule())
    steps = [step for level in plan.levels for step in level]
    Counts(steps)  # refuses what is too large
    return tuple(step.info for step in steps)
