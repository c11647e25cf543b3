"""Says whether a device can run an operation, and with which kernels, without compiling any."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import TypeAlias

import numpy as np
from numpy.typing import DTypeLike

from anygpu.backends.base import Capabilities
from anygpu.compiler.emit import symbolic_counts
from anygpu.compiler.options import Options
from anygpu.errors import InputError
from anygpu.ir.dtypes import Array
from anygpu.ir.graph import Graph, Value
from anygpu.kernels.registry import Implementation
from anygpu.module.plan import DispatchInfo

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
    from anygpu.compiler.lower import Lowering
    from anygpu.compiler.optimise import optimise

    optimised = optimise(outputs, {}, capabilities, options, trusts)
    lowering = Lowering(optimised, capabilities, options, trusts, {}, {})
    steps = lowering.schedule(lowering.levels()).steps
    symbolic_counts(steps)  # refuses what is too large
    return tuple(step.info for step in steps)
