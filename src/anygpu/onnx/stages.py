"""Imports a model as the blocks and stages of a module.

A stage is traced when a run first needs it, so it sees real sizes, also those that were read back
or that the host made. It keeps their forms as examples, from which it can be traced again.
"""

import contextlib
import inspect
from collections.abc import Callable, Collection, Hashable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
import onnx_ir

from anygpu.compiler.emit import ExpressionWriter, SymbolNames, signature_of
from anygpu.compiler.passes.append import append_in_place
from anygpu.compiler.weights import is_public
from anygpu.errors import ModelError, UnsupportedError
from anygpu.ir.dtypes import Array
from anygpu.ir.graph import Graph, Source, Value
from anygpu.ir.sizes import Size, Symbol
from anygpu.module import module
from anygpu.module.expressions import Expressions
from anygpu.module.module import Block, Example, Growth, HostCall, Key, Literal, Rename, Stage
from anygpu.onnx import formatting, host
from anygpu.onnx.agenda import Agenda
from anygpu.onnx.conversion import Conversion
from anygpu.onnx.formatting import Formatter
from anygpu.onnx.loops import loop_of
from anygpu.onnx.model import Model, weight_array
from anygpu.onnx.nodes import decoded
from anygpu.onnx.registry import Custom, Entry
from anygpu.onnx.scores import needs_float32
from anygpu.onnx.support import LOOPS
from anygpu.onnx.tasks import Operand, Task, describe, renames, tasks_of
from anygpu.onnx.trace import OWN_DOMAIN, Dimensions, Surroundings, Tracer
from anygpu.ops.known import LARGEST, is_foldable
from anygpu.runtime.memory.tensor import Tensor

_Watch = Callable[[Tracer], None]


class Keys:
    """The key of each of the front end's operands, which is the same in every process."""

    def __init__(self, model: Model) -> None:
        graph = model.ir.graph
        self._numbers = model.numbers
        self.operands: dict[Key, Operand] = {
            f"{x.name}": x for x in (*graph.inputs, *graph.outputs)
        }
        self._keys = {x: key for key, x in self.operands.items()}

    def value(self, key: Key) -> onnx_ir.Value:
        """A new one, unless the key is already another's."""
        value = self.operands.setdefault(key, onnx_ir.Value(name=key[0]))
        self._keys.setdefault(value, key)
        assert isinstance(value, onnx_ir.Value)
        return value

    def of(self, operand: Operand) -> Key:
        if operand not in self._keys:
            if isinstance(operand, onnx_ir.Value):
                key = ("", self._numbers[operand])
            else:
                key = (f"of {self.of(operand[0].outputs[0])}", operand[1])
            self._keys[operand], self.operands[key] = key, operand
        return self._keys[operand]


@dataclass(frozen=True)
class Frontend:
    keys: Keys
    opsets: Mapping[str, int]
    operators: Custom
    obstacle: Callable[[Value], str | None]
    refuses: str | None  # the name of a device that may not fall back on the CPU
    precision: str


def precision_for(tasks: Iterable[Task], precision: str) -> str:
    nodes = (task.node for task in tasks if task.node is not None)
    return "model" if precision == "fp16" and any(map(needs_float32, nodes)) else precision


class HostNode(NamedTuple):
    """A node that follows a stage: with how the host formats it, or why the device cannot."""

    task: Task
    reason: Formatter | str


class Compilable(NamedTuple):
    graph: Graph
    outputs: Mapping[str, Value]
    aliases: Mapping[str, str]
    names: SymbolNames
    growths: dict[str, Growth]
    lengths: Expressions


def _placeholder(example: Example) -> Any:
    if example.dtype is None:
        return {} if example.is_text else []
    return np.broadcast_to(np.zeros((), example.dtype), example.shape)


def _with_required_sizes(
    tracer: Tracer, dimensions: dict[Operand, Dimensions]
) -> dict[Operand, Dimensions]:
    """Fixes each open size that the weights allow only one value, such as the depth of a cache.

    Some kernels, such as attention's, take only fixed ones.
    """
    guards = tracer.graph.guards
    required = {x.difference for x in guards.conditions if x.message and x.relation == "=="}

    def label(size: Size, declared: Hashable) -> Hashable:
        value = guards.example(size) or 0
        is_fixed = value > 1 and not required.isdisjoint([size - value, value - size])
        return value if is_fixed else declared

    inputs = ((operand, x.shape) for x, operand in tracer.inputs.items() if operand in dimensions)
    return dimensions | {x: [*map(label, shape, dimensions[x])] for x, shape in inputs}


class BlockImporter:
    """Computes `results` by `tasks`. `state` has the input that each carried result becomes."""

    def __init__(
        self,
        frontend: Frontend,
        tasks: Sequence[Task] | Agenda,
        results: Sequence[Operand],
        on_host: Collection[Operand],
        around: Surroundings,
        state: Mapping[Operand, Operand] | None = None,
    ) -> None:
        self.agenda = tasks if isinstance(tasks, Agenda) else Agenda.of(tasks)
        precision = precision_for(self.agenda.due.values(), frontend.precision)
        self.frontend, self.around = replace(frontend, precision=precision), around
        self.results, self.on_host, self.state = results, on_host, state or {}

    def _declared(self, key: Key, shape: tuple[int, ...]) -> Dimensions:
        declared = self.around.dimensions.get(self.frontend.keys.operands[key], shape)
        return declared if len(declared) == len(shape) else shape

    def _example(self, key: Key, data: Any, earlier: Sequence[Stage]) -> Example:
        """Where nothing is declared, an axis is fixed until it has been seen to change."""
        if not isinstance(data, np.ndarray | Tensor):
            return Example(None, is_text=formatting.is_text(data))
        shape, others = data.shape, (stage.examples.get(key) for stage in earlier)
        seen = [x for x in others if x and x.dtype is not None and len(x.shape) == len(shape)]
        varying = [
            axis
            for axis, label in enumerate(self._declared(key, shape))
            if isinstance(label, int)
            and (
                label != shape[axis]
                or any(axis in x.varying or x.shape[axis] != label for x in seen)
            )
        ]
        return Example(data.dtype, shape, tuple(varying))

    def _traced(
        self, data: Mapping[Key, Any], examples: dict[Key, Example], watch: _Watch | None = None
    ) -> "ImportedStage":
        frontend, operands = self.frontend, self.frontend.keys.operands
        dimensions: dict[Operand, Dimensions] = {
            operands[key]: [
                None if n in x.varying else y for n, y in enumerate(self._declared(key, x.shape))
            ]
            for key, x in examples.items()
            if x.dtype is not None
        }
        given = {operands[key]: x for key, x in data.items()}
        while True:
            around = replace(self.around, dimensions=dimensions)
            tracer = Tracer(given, around, frontend.opsets, frontend.obstacle, frontend.operators)
            if watch is not None:
                watch(tracer)
            tracer.trace(self.agenda)
            if (fixed := _with_required_sizes(tracer, dimensions)) == dimensions:
                return ImportedStage(self, tracer, around, examples)
            dimensions = fixed

    def trace(
        self, data: Mapping[Key, Any], earlier: Sequence[Stage], watch: _Watch | None = None
    ) -> "ImportedStage":
        """`watch` gets each tracer, whose guards also tell for what sizes it has failed."""
        examples = {key: self._example(key, x, earlier) for key, x in data.items()}
        return self._traced(data, examples, watch)

    def retrace(self, stage: Stage) -> "ImportedStage":
        data = {key: _placeholder(example) for key, example in stage.examples.items()}
        return self._traced(data | {x.key: x.example.array() for x in stage.known}, stage.examples)


class ImportedStage:
    """`stage` has no function yet. `importers` has the body's of each step that is a loop."""

    def __init__(
        self,
        block: BlockImporter,
        tracer: Tracer,
        around: Surroundings,
        examples: dict[Key, Example],
    ) -> None:
        left, self.frontend, key_of = tracer.rest(), block.frontend, block.frontend.keys.of
        if not (left.is_empty or tracer.outside or tracer.values or tracer.round.finished):
            raise ModelError("the model's nodes wait for each other")
        read = [x for task, _ in tracer.outside for x in task.reads]
        live = list(dict.fromkeys([*block.results, *read, *left.needed()]))
        computed = self._divide(tracer, around, live, results := set(block.results))

        self.graph, self._names = tracer.graph, SymbolNames()
        inputs = {value.attrs["name"]: x for value, x in tracer.inputs.items()}
        # A program's errors quote these names. Those of a graph's results differ from each other.
        outputs = {
            f"{x.name}" if isinstance(x, onnx_ir.Value) and x in results else f"#{n}": x
            for n, x in enumerate(computed)
        }
        self._outputs = {name: computed[x] for name, x in outputs.items()}
        signature = signature_of(self.graph, self._outputs, {}, self._names)

        self.importers: dict[int, BlockImporter] = {}
        self.host_nodes = [HostNode(*each) for each in tracer.outside]
        steps = [self._step(*each) for each in enumerate(self.host_nodes)]
        on_host = {*block.on_host}
        for number, (task, _) in enumerate(self.host_nodes):
            on_host.update(() if number in self.importers else task.reads)
        self.rest = None
        if not left.is_empty:
            self.rest = BlockImporter(
                self.frontend, left, block.results, block.on_host, self.after, block.state
            )

        names, example = {x: name for name, x in inputs.items()}, self.graph.guards.example
        # A small value is probably a shape or a condition, which the host will want.
        large = {x for x, value in computed.items() if (example(value.size) or 0) > LARGEST}
        needed = (x for x in (*read, *(() if self.rest else block.results)) if x not in computed)
        self.stage = Stage(
            examples=examples,
            known=[
                module.Known(
                    key_of(x), Literal.of(array), {n: self._names.of(y) for n, y in symbols.items()}
                )
                for x, array, symbols in tracer.known
            ],
            seed=None if tracer.seed is None else self._names.of(tracer.seed),
            inputs={name: key_of(x) for name, x in inputs.items()},
            outputs={name: key_of(x) for name, x in outputs.items()},
            signature=signature,
            kept=tuple(
                k
                for k, x in outputs.items()
                if x not in on_host and (x in block.state or x in large)
            ),
            carries={
                k: names[block.state[x]] for k, x in outputs.items() if block.state.get(x) in names
            },
            constants=dict(self._literals(x for x in needed if key_of(x) not in examples)),
            steps=steps,
            live=[*map(key_of, (*live, *(x for task, _ in tracer.outside for x in task.writes)))],
            rest=None if self.rest is None else Block([*map(key_of, block.results)]),
        )
        # Its guards would put a user's data in the cache.
        self.is_private = any(array.size > LARGEST for _, array, _ in tracer.known)

    def _divide(
        self,
        tracer: Tracer,
        around: Surroundings,
        live: Sequence[Operand],
        results: Collection[Operand],
    ) -> dict[Operand, Value]:
        """The values that the device computes. The constants among the rest are passed on."""
        found: dict[Operand, Array] = {}
        dimensions, sizes = dict(around.dimensions), {x for x in live if x in around.sizes}
        computed: dict[Operand, Value] = {}
        for operand in live:
            value = tracer.values.get(operand)
            if value is None or tracer.inputs.get(value) is operand:
                continue
            if value.source is Source.CONSTANTS and operand not in results:
                if operand not in around.constants:
                    found[operand] = host.array_of(value)
                continue
            computed[operand], dimensions[operand] = value, value.shape
            if value.source is Source.SIZES and is_foldable(value):
                sizes.add(operand)
        constants = {**around.constants, **found} if found else around.constants
        self.after = Surroundings(constants, dimensions, sizes)
        return computed

    def _step(self, number: int, step: HostNode) -> Rename | HostCall | module.Loop | module.Scan:
        (task, reason), frontend = step, self.frontend
        if task.node is None:
            return Rename(frontend.keys.of(task.reads[0]), frontend.keys.of(task.writes[0]))
        if isinstance(reason, str) and (task.node.domain, task.node.op_type) in LOOPS:
            loop, body, on_host = loop_of(task, frontend.opsets[""], frontend.keys.of)
            self.importers[number] = BlockImporter(
                frontend, tasks_of(body), body.outputs, on_host, self.after
            )
            return loop
        if isinstance(reason, str) and frontend.refuses is not None:
            raise UnsupportedError(
                f"{describe(task.node)} cannot run on {frontend.refuses}: {reason}"
            )
        return HostCall()

    def _literals(self, operands: Iterator[Operand]) -> Iterator[tuple[Key, Literal]]:
        for x in operands:
            held = self.after.constants.get(
                x, x.const_value if isinstance(x, onnx_ir.Value) else None
            )
            if held is not None and held.size <= LARGEST:
                array = self.constant(key := self.frontend.keys.of(x))
                if is_public(array) and array.dtype.kind in "biuf":
                    yield key, Literal.of(array)

    def constant(self, key: Key) -> Array:
        """A view, which shows that its memory is another's."""
        operand = self.frontend.keys.operands[key]
        if operand in self.after.constants:
            return self.after.constants[operand].view()
        assert isinstance(operand, onnx_ir.Value)
        return decoded(weight_array(operand)).view()

    @contextlib.contextmanager
    def graph_for(self, narrow: bool | None) -> Iterator[Compilable]:
        """Unless `narrow` is None, caches grow in place; if it is true, they are in float16."""
        graph, names, outputs = self.graph, self._names.copy(), self._outputs
        inputs, conditions = dict(graph.inputs), dict(graph.guards.conditions)
        try:
            growths, writer = {}, ExpressionWriter(names)
            if narrow is not None:
                outputs, appended = append_in_place(graph, outputs, self.stage.carries, narrow)
                for name, x in appended.items():
                    before = x.before
                    length = (
                        names.of(before) if isinstance(before, Symbol) else graph.guards.fix(before)
                    )
                    sizes = length, writer.place(x.after), names.of(x.capacity)
                    types = x.declared, x.computed, x.stored
                    growths[name] = Growth(x.source, x.axis, *sizes, *types, x.is_fixed)
            aliases = {name: x.source for name, x in growths.items()}
            yield Compilable(graph, outputs, aliases, names, growths, writer.expressions())
        finally:
            graph.inputs, graph.guards.conditions = inputs, conditions


def _tasks_of(conversion: Conversion, keys: Keys) -> tuple[list[Task], Custom]:
    reads, writes = (
        tuple(map(keys.value, side.values())) for side in (conversion.inputs, conversion.results)
    )
    node = onnx_ir.Node(OWN_DOMAIN, conversion.label, reads, outputs=writes, name=conversion.label)
    tasks = [Task(node, reads, writes)]
    if conversion.source is not None:
        tasks[:0] = renames([keys.value(conversion.source)], reads)
    if conversion.target is not None:
        tasks += renames(writes, [keys.value(conversion.target)])

    def call(*values: Value) -> Sequence[Value]:
        return conversion.function(dict(zip(conversion.inputs, values, strict=True)))

    return tasks, {(OWN_DOMAIN, conversion.label): Entry(call, 0, inspect.signature(call))}


def entry(
    model: Model,
    frontend: Frontend,
    parts: Sequence[Conversion | None],
    results: Sequence[Key],
    carried: Mapping[str, str],
) -> BlockImporter:
    """For conversions and the model, which None stands for, one after the other."""
    keys, operators, tasks = frontend.keys, dict(frontend.operators), list[Task]()
    dimensions: dict[Operand, Dimensions] = {}
    for conversion in parts:
        if conversion is None:
            declared = ((x, model.infos[x].shape) for x in model.ir.graph.inputs)
            dimensions |= {x: shape for x, shape in declared if shape is not None}
            tasks += model.tasks
        else:
            own, operator = _tasks_of(conversion, keys)
            dimensions |= {keys.value(key): x for key, x in conversion.dimensions.items()}
            tasks, operators = tasks + own, {**operators, **operator}
    frontend = replace(frontend, opsets={OWN_DOMAIN: 1, **frontend.opsets}, operators=operators)
    values, on_host = (
        [*map(keys.value, results)],
        [keys.value(x) for x in results if x not in carried],
    )
    state: dict[Operand, Operand] = {keys.value(x): keys.value(y) for x, y in carried.items()}
    return BlockImporter(frontend, tasks, values, on_host, Surroundings({}, dimensions, ()), state)
