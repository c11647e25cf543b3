"""Imports as much of a model as can run in one go, for inputs like the ones at hand.

What cannot be imported yet is left for later stages: nodes that the device cannot take, loops,
nodes that need the elements of a value that this stage computes, and all that depends on these.
Nodes on strings and maps follow the stage on the host.
"""

from collections.abc import Callable, Collection, Hashable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import onnx_ir

from anygpu.errors import InputError, ModelError, UnsupportedError
from anygpu.ir import dtypes
from anygpu.ir.dtypes import Array
from anygpu.ir.graph import Graph, Source, Value, walk
from anygpu.ir.sizes import Size, Symbol
from anygpu.module.module import is_size
from anygpu.onnx import formatting, host
from anygpu.onnx.agenda import Agenda, Round
from anygpu.onnx.batching import batched_scan
from anygpu.onnx.bounds import Bounds, check_rank
from anygpu.onnx.formatting import Formatter
from anygpu.onnx.nodes import import_node
from anygpu.onnx.registry import Custom
from anygpu.onnx.scores import winner_of
from anygpu.onnx.support import IF, LOOPS
from anygpu.onnx.tasks import Operand, Task, describe, renames, tasks_of
from anygpu.onnx.weights import weight_constant
from anygpu.ops.known import LARGEST
from anygpu.runtime.memory.tensor import Tensor, as_array

OWN_DOMAIN = "anygpu"  # of nodes that are not the model's, and whose errors say what they are
_WINNER = -1  # in place of a question's number: the key of a classifier's winning classes

# For each axis: an integer to fix it, None for a symbol of its own, or a label that shares one.
Dimensions = Sequence[Hashable]


class _Known(NamedTuple):
    """An input whose elements the graph relies on. Sizes among them are symbols; the rest fixed."""

    key: Operand
    example: Array
    symbols: Mapping[int, Symbol]  # by position


@dataclass(frozen=True)
class Surroundings:
    """What earlier stages, or the caller, tell this one about the values that it gets."""

    constants: Mapping[Operand, Array]
    dimensions: Mapping[Operand, Dimensions]
    sizes: Collection[Operand]  # computed from sizes alone, so better known than loaded


class Tracer:
    def __init__(
        self,
        data: Mapping[Operand, Any],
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
        self._formatted: set[Operand] = (
            set()
        )  # strings and maps that the host makes after the stage

        self.graph = Graph()
        self._bounds = Bounds(self.graph.guards)
        self.values: dict[Operand, Value] = {}
        self.inputs: dict[Value, Operand] = {}
        self.known: list[_Known] = []
        self.seed: Symbol | None = None
        # To run after the stage: how the host formats each, or why the device cannot take it.
        self.outside: list[tuple[Task, Formatter | str]] = []
        self.round = Round(Agenda.of(()))

    def rest(self) -> Agenda:
        """What is left for later stages."""
        following = dict.fromkeys(key for task, _ in self.outside for key in task.writes)
        return self.round.rest(self._data, self.values, following)

    def trace(self, agenda: Agenda) -> None:
        self.round = Round(agenda)
        for task in self.round:
            try:
                if self._format(task):
                    continue
                if all(map(self.has, task.reads)):
                    self.round.replace(self._trace(task))
                else:
                    self.round.wait(task)
            except UnsupportedError as reason:
                self.outside.append((task, str(reason)))
            except (InputError, ModelError) as error:
                if task.node is None or task.node.domain == OWN_DOMAIN:
                    raise
                raise type(error)(f"{describe(task.node)}: {error}") from None

    def _is_text(self, key: Operand) -> bool:
        if key in self._data:
            return formatting.is_text(self._data[key])
        weight = key.const_value if isinstance(key, onnx_ir.Value) else None
        return key in self._formatted if weight is None else weight.dtype == onnx_ir.DataType.STRING

    def _format(self, task: Task) -> bool:
        """Leave the task to the host, if it is the host's and all that it reads will be there."""
        node = task.node
        if node is None or (node.domain, node.op_type) in self._custom:
            return False
        if not all(key in self._formatted or self.has(key) for key in task.reads):
            return False
        formatter = formatting.formatter_of(node, any(map(self._is_text, task.reads)), self._opsets)
        if formatter is not None:
            self.outside.append((task, formatter))
            self._formatted.update(() if formatter.numeric else task.writes)
        return formatter is not None

    def has(self, key: Operand) -> bool:
        weight = isinstance(key, onnx_ir.Value) and key.const_value is not None
        return weight or key in self.values or key in self._data or key in self._around.constants

    def value(self, key: Operand) -> Value:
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

    def _input(self, key: Operand) -> Value:
        data = self._data[key]
        if not isinstance(data, np.ndarray | Tensor):
            raise UnsupportedError("it reads a sequence, a map or an optional value")
        name = f"{key.name}" if isinstance(key, onnx_ir.Value) else key[0].name or ""
        while name in self.graph.inputs:
            name += "'"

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

    def _know(self, key: Operand) -> Value:
        array = np.array(as_array(self._data[key]))
        symbols: dict[int, Symbol] = {}
        items: list[Size] = []
        if array.dtype in (dtypes.int32, dtypes.int64) and array.size <= LARGEST:
            for position, item in enumerate(array.ravel().tolist()):
                if is_size(item):
                    symbols[position] = Symbol(f"n{len(self.graph.guards.examples)}")
                    self.graph.guards.examples[symbols[position]] = item
                items.append(symbols.get(position, item))
        self.known.append(_Known(key, array, symbols))
        self._bounds.distrust(symbols.values())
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
            self._batch(task, node)
            return []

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

    def _batch(self, task: Task, node: onnx_ir.Node) -> None:
        """Import a loop whose iterations can all run at once. Any other runs after the stage."""
        results = None
        if node.op_type == "Scan" and not self._custom:
            reads = {x: self.value(x) for x in task.reads if isinstance(x, onnx_ir.Value)}
            with self.graph.origin([node.name or ""]):
                results = batched_scan(node, reads, self._opsets)
        if results is None:
            raise UnsupportedError("it is a loop")
        self._check(results)
        self.values.update(zip(node.outputs, results, strict=True))

    def _is_answered(self, node: onnx_ir.Node, question: int) -> bool:
        return any(known.key == (node, question) for known in self.known)

    def _defer(self, task: Task, node: onnx_ir.Node, needed: Value, question: int) -> None:
        """The node's inputs reach the next stage anyway; any other value is sent on as well."""
        if not any(self.values.get(key) is needed for key in task.reads):
            self._check([needed])
            self.values[node, question] = needed
            task = task._replace(reads=(*task.reads, (node, question)))
        self.round.repeat(task)

    def _import(self, node: onnx_ir.Node, inputs: list[Value | None]) -> list[Task]:
        if (node.domain, node.op_type) == IF:
            return self._branch(node, inputs)
        results = import_node(self.graph, node, inputs, self._opsets, self._seed, self._custom)
        values: dict[Operand, Value] = {
            k: x for k, x in zip(node.outputs, results, strict=True) if x is not None
        }
        labels = self._labels_for_host(node)
        if labels is not None:
            values[node, _WINNER] = winner_of(values.pop(node.outputs[0]))
        self._check(list(values.values()))
        self.values.update(values)
        if labels is not None:
            task = Task(node, ((node, _WINNER),), (node.outputs[0],))
            self.outside.append((task, Formatter(labels.take)))
            self._formatted.update(task.writes)
        return []

    def _labels_for_host(self, node: onnx_ir.Node) -> Array | None:
        """A classifier's labels, if they are strings."""
        labels = None if (node.domain, node.op_type) in self._custom else formatting.labels_of(node)
        return labels if labels is not None and formatting.is_text(labels) else None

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
        for value in results:
            check_rank(value.rank)
        for value in fresh:
            self._bounds.check(value)
        for value in fresh:
            if value.source is Source.INPUTS and value.inputs and (reason := self._obstacle(value)):
                raise UnsupportedError(reason)
        self._checked.update(fresh)
