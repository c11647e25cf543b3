"""Finds the problems that differ only in which tensors they have, so that one lowering serves all.

A model's layers are mostly alike, and generating a kernel's source takes far longer than this.
"""

from collections.abc import Hashable, Sequence
from dataclasses import replace

from anygpu.ir.graph import CONSTANT, INPUT, Value, walk
from anygpu.ir.sizes import Size
from anygpu.kernels.codegen.overflow import has_plain_epilogue
from anygpu.kernels.problem import (
    PACK,
    PLAIN_VIEWS,
    STATUS,
    Assertion,
    Launch,
    Problem,
    Slot,
    Stored,
)


def _attributes(value: Value) -> Hashable:
    """Without the names of inputs and outputs, which no kernel sees."""
    if value.op in (INPUT, CONSTANT):
        return None
    if value.op is PACK:
        return tuple(value.attrs["order"])
    # As numbers, -0.0 equals 0.0.
    return tuple((k, x.hex() if isinstance(x, float) else x) for k, x in value.attrs.items())


class Structure:
    """`key` holds all that kernels can see of some problems, with their values as numbers."""

    def __init__(self, problems: Sequence[Problem]) -> None:
        self._values: dict[Value, int] = {}
        self._tensors: dict[Stored, int] = {}
        self.key = tuple(map(self._problem, problems))

    def _number(self, value: Value) -> int:
        return self._values.setdefault(value, len(self._values))

    def _tensor(self, x: Stored | None) -> Hashable:
        if x is None:
            return None
        number = self._tensors.setdefault(x, len(self._tensors))
        return number, x.dtype, x.shape, x.strides, x.offset, x.narrowed

    def _problem(self, problem: Problem) -> Hashable:
        def is_operand(value: Value) -> bool:
            return problem.source(value) is not None and value.op not in PLAIN_VIEWS

        def described(value: Value) -> Hashable:
            tensor = problem.stored.get(value)
            inputs = None if is_operand(value) else tuple(map(self._number, value.inputs))
            # The graph has one value for all the small constants that are equal.
            inlined = value if value.op is CONSTANT and tensor is None else None
            form = value.dtype, value.shape, value.source, problem.orders[value]
            operation = value.op, _attributes(value), inputs, inlined
            return self._number(value), operation, form, self._tensor(tensor)

        values = tuple(map(described, walk([problem.root], stop=is_operand)))
        path = tuple(map(self._number, (problem.anchor, *problem.path)))
        is_plain = problem.target.narrowed and has_plain_epilogue(problem)
        return values, path, self._tensor(problem.target), is_plain

    def adapted(self, launches: Sequence[Launch], original: "Structure") -> list[Launch]:
        """The launches for an `original` with the same key, on this one's tensors."""
        if original is self:
            return list(launches)
        values = dict(zip(original._values, self._values, strict=True))
        tensors = {STATUS: STATUS, **dict(zip(original._tensors, self._tensors, strict=True))}

        def slot(old: Slot) -> Slot:
            if old.tensor not in tensors:  # the kernel's own scratch
                tensors[old.tensor] = replace(old.tensor)
            return Slot(tensors[old.tensor], old.written)

        def parameter(old: Size | Assertion) -> Size | Assertion:
            if isinstance(old, Assertion):
                return old._replace(value=values.get(old.value, old.value))
            return old

        return [
            replace(
                launch,
                slots=tuple(map(slot, launch.slots)),
                parameters=tuple(map(parameter, launch.parameters)),
            )
            for launch in launches
        ]
