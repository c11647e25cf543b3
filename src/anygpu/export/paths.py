"""The sizes for which tracing a block takes one course: to a stage, or to the model's refusal."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from anygpu.errors import Error, InputError, ModelError, TooLarge
from anygpu.export.forms import Form
from anygpu.export.points import Axis, Points, joined
from anygpu.ir import sizes
from anygpu.ir.dtypes import Array
from anygpu.ir.guards import Condition
from anygpu.ir.sizes import Size, Symbol
from anygpu.module.module import Key
from anygpu.onnx.stages import BlockImporter, ImportedStage
from anygpu.onnx.trace import Tracer
from anygpu.runtime.memory.tensor import HostBuffer, Tensor

_MOST_REPAIRED = 2048
_LAST_TESTS = 4  # such as those that a broadcast makes before it fails


class NeedsData(Error):
    """Compiled code would depend on elements that are no sizes and no conditions."""


class _Example(Tensor):
    """It has elements only if the tracer asks for them."""

    def __init__(self, name: str, form: Form, example: dict[Symbol, int]) -> None:
        shape = tuple(sizes.evaluate(size, example) for size in form.shape)
        super().__init__(None, HostBuffer(0), "device", form.dtype, shape)
        self._name, self._form, self._example = name, form, example

    def numpy(self) -> Array:
        if self._form.elements is None:
            raise NeedsData(f"the elements of {self._name}, which is {self.dtype}{[*self.shape]}")
        elements = self._form.elements()
        for axis in (x for size in elements for x in sizes.symbols_of(size) if isinstance(x, Axis)):
            self._example.setdefault(axis, axis.typical)
        numbers = [sizes.evaluate(size, self._example) for size in elements]
        return np.array(numbers, np.int64).astype(self.dtype).reshape(self.shape)


class Path:
    """It has either a stage that has been `imported`, or the `refusal`."""

    def __init__(
        self, importer: BlockImporter, forms: Mapping[Key, Form], example: dict[Symbol, int]
    ) -> None:
        operands, tracers = importer.frontend.keys.operands, list[Tracer]()
        data: dict[Key, Any] = {
            key: _Example(repr(getattr(operands[key], "name", "a value")), form, example)
            for key, form in forms.items()
        }
        self.imported: ImportedStage | None = None
        self.refusal: Error | None = None
        try:
            self.imported = importer.trace(data, (), tracers.append)
        except (InputError, ModelError) as error:
            self.refusal = error
        self.taken: list[Points] = []
        self.bindings: dict[Symbol, Size] = {}
        self._conditions: list[Condition] = []
        self._note(tracers[-1], {operands[key]: form for key, form in forms.items()})

    def _bind(self, own: Size, given: Size) -> None:
        if isinstance(own, Symbol):
            own = self.bindings.setdefault(own, given)
        if own != given:
            self._conditions.append(Condition(own - given, "=="))

    def _note(self, tracer: Tracer, forms: Mapping[Any, Form]) -> None:
        self.inputs = {value: forms[operand] for value, operand in tracer.inputs.items()}
        for value, form in self.inputs.items():
            for own, given in zip(value.shape, form.shape, strict=True):
                self._bind(own, given)
        for operand, array, symbols in tracer.known:
            elements = forms[operand].elements
            assert elements is not None
            for position, given in enumerate(elements()):
                self._bind(symbols.get(position, int(array.flat[position])), given)
                self._conditions += [Condition(given, ">=")] * (position in symbols)
        if tracer.seed is not None:
            self.bindings[tracer.seed] = 0

        guards = tracer.graph.guards
        self._conditions += guards.conditions
        self._culprits = [x for x in self._conditions[-_LAST_TESTS:] if x.relation == "!="]
        if isinstance(self.refusal, TooLarge):  # which follows from the examples, and no guard
            self._conditions += [Condition(x - guards.examples[x], ">=") for x in self.bindings]
        elif self.refusal and (violated := guards.violated):
            is_equality = violated.relation == "=="
            opposite = violated.difference if is_equality else -violated.difference - 1
            self._conditions.append(Condition(opposite, "!=" if is_equality else ">="))
            self._culprits = [*self._culprits, self._conditions[-1]] * is_equality

    def _axes_in(self, size: Size) -> list[Axis]:
        given = (self.bindings.get(x, x) for x in sizes.symbols_of(size))
        found = {x for each in given for x in sizes.symbols_of(each) if isinstance(x, Axis)}
        return sorted(found, key=lambda axis: axis.serial)

    def requirements(self) -> list[tuple[Condition, list[Axis]]]:
        """The equalities that the model asks for, each with its axes."""
        equal = (x for x in self._conditions if x.relation == "==" and x.message)
        return [(x, self._axes_in(x.difference)) for x in equal]

    def assumptions(self) -> list[str]:
        return [f"{x.difference} {x.relation} 0" for x in self._conditions if not x.message]

    def take(self, points: Points, fixed: set[Symbol]) -> tuple[Points, list[Points]]:
        """Gives the points that go another way, and those that it refuses with an axis mended.

        Few drawn points meet a requirement such as `total == past + length` by themselves.
        """
        points = points.drawing(
            [*self.bindings.values(), *(x.difference for x in self._conditions)]
        )
        bound = points.bound(self.bindings)
        holds = bound.holds(self._conditions)
        if holds.any():
            self.taken.append(bound[holds].sampled(len(points) if self.imported else 1))
        refused = points[holds & (self.imported is None)].sampled(_MOST_REPAIRED)
        mended = [
            self._solved(refused, x.difference, axis)
            for x in (self._culprits if len(refused) else ())
            for axis in self._axes_in(x.difference)
            if axis not in fixed
        ]
        return points[~holds], [joined(mended).sampled(_MOST_REPAIRED)] if mended else []

    def _solved(self, points: Points, difference: Size, axis: Axis) -> Points:
        """Where the difference is linear in the axis, this makes it 0."""

        def moved(column: Array) -> Points:
            return Points(points.columns | {axis: column}, len(points))

        old = points.columns[axis]
        at, beyond = (moved(x).bound(self.bindings).values([difference])[0] for x in (old, old + 1))
        new = old - at // np.where(beyond == at, 1, beyond - at)
        return moved(new)[(beyond != at) & (new != old) & (axis.low <= new) & (new <= axis.high)]
