"""Imports as much of a model as can run in one go, for inputs like the ones at hand.

What cannot be imported yet is left for later stages: nodes that the device cannot take, loops,
nodes that need the elements of a value that this stage computes, and all that depends on these.
"""

from collections.abc import Callable, Collection, Hashable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx_ir

import anygpu.onnx.operators  # noqa: F401 (fills the registry)
from anygpu.errors import InputError, ModelError, UnsupportedError
from anygpu.ir import dtypes
from anygpu.ir.dtypes import Array
from anygpu.ir.graph import Graph, Source, Value, walk
from anygpu.ir.sizes import Size, Symbol
from anygpu.onnx import host
from anygpu.onnx.registry import OPERATORS, Custom, import_node
from anygpu.onnx.tasks import Key, Task, describe, renames, tasks_of
from anygpu.onnx.weights import weight_constant
from anygpu.ops.known import LARGEST
from anygpu.runtime.tensor import Tensor

LOOPS = {("", "Loop"), ("", "Scan")}
_IF = ("", "If")

# For each axis: an integer to fix it, None for a symbol of its own, or a label that shares one.
Dimensions = Sequence[Hashable]


def as_array(data: Any) -> Any:
    return data.numpy() if isinstance(data, Tensor) else data


def is_implemented(node: onnx_ir.Node) -> bool:
    name = (node.domain, node.op_type)
    return name in OPERATORS or name in LOOPS or name == _IF


@dataclass(frozen=True)
class Known:
    """An input whose elements the graph relies on. Sizes among them are symbols; the rest fixed."""

    key: Key
    example: Array
    symbols: Mapping[int, Symbol]  # by position

    def bind(self, array: Array, bindings: dict[Symbol, int]) -> bool:
        if (array.dtype, array.shape) != (self.example.dtype, self.example.shape):
            return False
        if not self.symbols:
            return array.tobytes() == self.example.tobytes()
        pairs = zip(array.ravel().tolist(), self.example.ravel().tolist(), strict=True)
        for position, (item, example) in enumerate(pairs):
            if position in self.symbols and _is_size(item):
                bindings[self.symbols[position]] = item
            elif item != example:
                return False
        return True


def _is_size(number: int) -> bool:
    return 0 <= number < 2**31 - 1


@dataclass(frozen=True)
class Surroundings:
    """What earlier stages, or the caller, tell this one about the values that it gets."""

    constants: Mapping[Key, Array]
    dimensions: Mapping[Key, Dimensions]
    sizes: Collection[Key]  # computed from sizes alone, so better known than loaded


class Tracer:
    def __init__(
        self,
        data: Mapping[Key, Any],
        around: Surroundings,
        opsets: Mapping[str, int],
        obstacle: Callable[[Value], str | None],
        custom: Custom,
    ) -> None:
        self._custom = custom
        self._data, self._around, self._opsets, self._obstacle = data, around, opsets, obstacle
        self._symbols: dict[Hashable, Symbol] = {}
        self._checked: set[Value] = set()
        self._answers: dict[Value, Value] = {}

        self.graph = Graph()
        self.values: dict[Key, Value] = {}
        self.inputs: dict[Value, Key] = {}
        self.known: list[Known] = []
        self.seed: Symbol | None = None
        self.outside: list[tuple[Task, str]] = []  # to run after the stage, and why
        self.deferred: list[Task] = []

    def trace(self, tasks: Sequence[Task]) -> None:
        stack = list(reversed(tasks))
        while stack:
            task = stack.pop()
            if not all(map(self.has, task.reads)):
                self.deferred.append(task)
                continue
            try:
                stack += reversed(self._trace(task))
            except UnsupportedError as reason:
                self.outside.append((task, str(reason)))
            except (InputError, ModelError) as error:
                if task.node is None:
                    raise
                raise type(error)(f"{describe(task.node)}: {error}") from None

    def has(self, key: Key) -> bool:
        weight = isinstance(key, onnx_ir.Value) and key.const_value is not None
        return weight or key in self.values or key in self._data or key in self._around.constants

    def value(self, key: Key) -> Value:
        if key not in self.values:
            if key in self._data:
                self.values[key] = (
                    self._know(key) if key in self._around.sizes else self._input(key)
                )
            elif key in self._around.constants:
                self.values[key] = self.graph.constant(self._around.constants[key])
            else:
                assert isinstance(key, onnx_ir.Value)
                self.values[key] = weight_constant(self.graph, key)
        return self.values[key]

    def _input(self, key: Key) -> Value:
        data = self._data[key]
        if not isinstance(data, np.ndarray | Tensor):
            raise UnsupportedError("it reads a sequence, a map or an optional value")
        name = f"{key.name}" if isinstance(key, onnx_ir.Value) else key[0].name or ""
        name += "'" * sum(other.rstrip("'") == name for other in self.graph.inputs)

        shape: list[Size] = []
        for axis, (size, label) in enumerate(
            zip(data.shape, self._around.dimensions[key], strict=True)
        ):
            if isinstance(label, int):
                shape.append(size)
                continue
            # A label is a hint: exporters give one name to sizes that differ.
            identity = (key, axis) if label is None else (label, size)
            symbol = Symbol(label if isinstance(label, str) else f"{name}[{axis}]")
            shape.append(symbol := self._symbols.setdefault(identity, symbol))
            self.graph.guards.examples[symbol] = size
        value = self.graph.input(name, shape, data.dtype)
        self.inputs[value] = key
        return value

    def _know(self, key: Key) -> Value:
        array = np.array(as_array(self._data[key]))
        symbols: dict[int, Symbol] = {}
        items: list[Size] = []
        if array.dtype in (dtypes.int32, dtypes.int64) and array.size <= LARGEST:
            for position, item in enumerate(array.ravel().tolist()):
                if _is_size(item):
                    symbols[position] = Symbol(f"n{len(self.graph.guards.examples)}")
                    self.graph.guards.examples[symbols[position]] = item
                items.append(symbols.get(position, item))
        self.known.append(Known(key, array, symbols))
        if symbols:
            return self.graph.size_tensor(items, array.shape, array.dtype)
        return self.graph.constant(array)

    def _seed(self) -> Size:
        if self.seed is None:
            self.seed = Symbol("seed")
            self.graph.guards.examples[self.seed] = 0
        return self.seed

    def _trace(self, task: Task) -> list[Task]:
        """Import one task. Returns those that take its place."""
        node = task.node
        if node is None:
            self.values[task.writes[0]] = self.value(task.reads[0])
            return []
        if (node.domain, node.op_type) in LOOPS:
            raise UnsupportedError("it is a loop")

        inputs = [None if x is None else self.value(x) for x in node.inputs]
        question = 0
        while True:
            try:
                with self.graph.origin([node.name or ""]), host.answering(self._answers):
                    return self._import(node, inputs)
            except host.NeedsValue as need:
                if need.value in self.inputs:
                    self._answers[need.value] = self._know(self.inputs[need.value])
                    continue
                while (node, question) in self._data and self._is_answered(node, question):
                    question += 1
                if (node, question) in self._data:
                    self._answers[need.value] = self._know((node, question))
                    continue
                self._defer(task, node, need.value, question)
                return []

    def _is_answered(self, node: onnx_ir.Node, question: int) -> bool:
        return any(known.key == (node, question) for known in self.known)

    def _defer(self, task: Task, node: onnx_ir.Node, needed: Value, question: int) -> None:
        """The node's inputs reach the next stage anyway; any other value is sent on as well."""
        if not any(self.values.get(key) is needed for key in task.reads):
            self._check([needed])
            self.values[node, question] = needed
            task = task._replace(reads=(*task.reads, (node, question)))
        self.deferred.append(task)

    def _import(self, node: onnx_ir.Node, inputs: list[Value | None]) -> list[Task]:
        if (node.domain, node.op_type) == _IF:
            return self._branch(node, inputs)
        results = import_node(self.graph, node, inputs, self._opsets, self._seed, self._custom)
        self._check([x for x in results if x is not None])
        self.values.update(
            (k, x) for k, x in zip(node.outputs, results, strict=True) if x is not None
        )
        return []

    def _branch(self, node: onnx_ir.Node, inputs: list[Value | None]) -> list[Task]:
        """Only the branch that is taken is imported, and the condition becomes a guard."""
        if len(inputs) != 1 or inputs[0] is None:
            raise ModelError("it needs one input, its condition")
        branch = node.attributes.get_graph(
            "then_branch" if host.int_of(inputs[0]) else "else_branch"
        )
        if branch is None or len(branch.outputs) != len(node.outputs):
            raise ModelError("a branch is missing, or has the wrong number of outputs")
        return [*tasks_of(branch), *renames(branch.outputs, node.outputs)]

    def _check(self, results: list[Value]) -> None:
        fresh = [
            x for x in walk(results, stop=self._checked.__contains__) if x not in self._checked
        ]
        for value in fresh:
            if value.source is Source.INPUTS and value.inputs and (reason := self._obstacle(value)):
                raise UnsupportedError(reason)
        self._checked.update(fresh)
