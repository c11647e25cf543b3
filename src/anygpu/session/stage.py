"""A stage: the part of a model that runs as one program, for inputs that pass its guards."""

import contextlib
import functools
import random
import threading
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

import onnx_ir

from anygpu.compiler.passes.append import MISPLACED, Growth, append_in_place
from anygpu.ir.dtypes import Array
from anygpu.ir.graph import Graph, Source, Value
from anygpu.ir.sizes import Bindings, Symbol, evaluate
from anygpu.onnx import host
from anygpu.onnx.external import ExternalWeights
from anygpu.onnx.tasks import Key
from anygpu.onnx.trace import Dimensions, Surroundings, Tracer, as_array
from anygpu.ops.known import LARGEST, is_foldable
from anygpu.runtime.device import Device
from anygpu.runtime.fence import Overflow
from anygpu.runtime.gpu_program import GpuProgram
from anygpu.runtime.program import Data, Mismatch, NumpyProgram, Outcome, Program
from anygpu.runtime.tensor import Tensor
from anygpu.session.caches import Cache, Ragged, reserve
from anygpu.session.report import Log

_seeds = random.Random()  # not the global one, whose stream belongs to the application


def _is_small(value: Value) -> bool:
    """Such a value is probably a shape or a condition, which the host will want."""
    return (value.graph.guards.example(value.size) or 0) <= LARGEST


def _compile(
    device: Device,
    weights: ExternalWeights,
    graph: Graph,
    options: Mapping[str, Any],
    outputs: Mapping[str, Value],
    aliases: Mapping[str, str] | None = None,
) -> Program:
    with weights:
        program = device.compile(graph, outputs, aliases=aliases, **options)
    if isinstance(program, GpuProgram):
        program.reading_weights = weights
    return program


class Misplaced(Mismatch):
    """A run took rows to be appended that were not. It has changed nothing that is in use."""


class Stage:
    def __init__(
        self,
        tracer: Tracer,
        around: Surroundings,
        results: Sequence[Key],
        needed: Sequence[Key],
        on_host: Collection[Key],
        state: Mapping[Key, Key],
        device: Device,
        options: Mapping[str, Any],
        weights: ExternalWeights,
    ) -> None:
        """`results` are what the model gives, and `needed` what later stages read.

        `on_host` is what the host is sure to read. `state` has the input that each carried
        result becomes in the next run.
        """
        read = (key for task, _ in tracer.outside for key in task.reads)
        self.carried, given = list(dict.fromkeys([*results, *read, *needed])), set(results)

        found: dict[Key, Array] = {}
        dimensions: dict[Key, Dimensions] = dict(around.dimensions)
        sizes = {key for key in self.carried if key in around.sizes}
        computed: dict[Key, Value] = {}
        for key in self.carried:
            value = tracer.values.get(key)
            if value is None or tracer.inputs.get(value) is key:
                continue
            if value.source is Source.CONSTANTS and key not in given:
                if key not in around.constants:
                    found[key] = host.array_of(value)
                continue
            computed[key], dimensions[key] = value, value.shape
            if value.source is Source.SIZES and is_foldable(value):
                sizes.add(key)
        constants = {**around.constants, **found} if found else around.constants
        self.after = Surroundings(constants, dimensions, sizes)

        self.inputs = {value.attrs["name"]: key for value, key in tracer.inputs.items()}
        # A program's errors quote these names. Those of a graph's results differ from each other.
        self.outputs = {
            f"{key.name}" if isinstance(key, onnx_ir.Value) and key in given else f"#{n}": key
            for n, key in enumerate(computed)
        }
        self.known, self.seed, self._device = tracer.known, tracer.seed, device
        outputs = {name: computed[key] for name, key in self.outputs.items()}

        names = {key: name for name, key in self.inputs.items()}
        self.carries: dict[str, str] = {
            name: names[state[key]] for name, key in self.outputs.items() if state.get(key) in names
        }
        self._kept = tuple(
            name
            for name, key in self.outputs.items()
            if key not in on_host and (key in state or not _is_small(computed[key]))
        )
        self._growths: dict[str, Growth] = {}
        self._copying: Callable[[], Program] | None = None  # for when rows are not appended
        self._compile = functools.partial(_compile, device, weights, tracer.graph, options)
        if not self.carries or self._device.capabilities is None:
            self.program = self._compile(outputs)
            return
        self._graph, self._results = tracer.graph, outputs
        self._declared = NumpyProgram(tracer.graph, {}, {})  # checks inputs as the model has them
        self._lock = threading.Lock()
        self._grow_in_place(narrow=options.get("precision") == "fp16")
        if isinstance(self.program, GpuProgram) and self.program.has_outgrown_an_output:
            self._grow_in_place(narrow=False)

    def _grow_in_place(self, narrow: bool) -> None:
        """With `narrow`, caches of float32 are stored in float16."""
        graph = self._graph
        inputs, conditions = dict(graph.inputs), dict(graph.guards.conditions)
        try:
            growing, growths = append_in_place(graph, self._results, self.carries, narrow)
            program = self._compile(growing, aliases={k: x.source for k, x in growths.items()})
        finally:
            graph.inputs, graph.guards.conditions = inputs, conditions
        self._growing = self.program, self._growths = program, growths
        self._is_narrow = narrow
        if MISPLACED in growing:
            self._copying = functools.cache(functools.partial(self._compile, self._results))

    def sizes(self, data: Mapping[Key, Any]) -> dict[Symbol, int]:
        """Those that no input's shape gives. Raises Mismatch if a known input differs."""
        known: dict[Symbol, int] = {}
        for each in self.known:
            if not each.bind(as_array(data[each.key]), known):
                raise Mismatch("an input that the stage relies on has changed")
        if self.seed is not None:
            known[self.seed] = _seeds.getrandbits(31)
        return known

    def run(self, data: dict[Key, Any], log: Log) -> None:
        """Add its outputs to `data`. Raises Mismatch, before any work, if it does not apply."""
        inputs, known = {name: data[key] for name, key in self.inputs.items()}, self.sizes(data)
        if not self._growths:
            self._execute(self.program, inputs, known, self._kept, data, log)
            return
        bindings = self._declared._bind(inputs, {}, known)
        if self._copying is None:
            self._grow(inputs, bindings, data, log)
            return
        # Once rows have gone elsewhere than to the end, they will again.
        if not any(isinstance(inputs[x.source], Ragged) for x in self._growths.values()):
            with contextlib.suppress(Misplaced):
                self._grow(inputs, bindings, data, log)
                return
        self._execute(self._copying(), inputs, known, self._kept, data, log)
        for key in (self.outputs[name] for name in self._growths if name in self._kept):
            data[key] = Ragged(data[key])

    def _grow(
        self, inputs: Mapping[str, Data], bindings: Bindings, data: dict[Key, Any], log: Log
    ) -> None:
        """A run writes only beyond the caches' ends, so one that overflows can be repeated."""
        while True:
            program, growths = self._growing
            kept = [name for name in self._kept if name not in growths]
            try:
                wholes = reserve(self._device, growths.values(), inputs, bindings)
                self._execute(program, {**inputs, **wholes}, bindings, kept, data, log)
                break
            except Overflow as overflow:
                assert isinstance(program, GpuProgram)
                if overflow.value is not None and program.widens(overflow):
                    continue
                with self._lock:  # a cache itself has overflowed
                    if program is self.program:
                        if not self._is_narrow:
                            raise
                        self._grow_in_place(narrow=False)
        for name, growth in growths.items():
            length = evaluate(growth.after, bindings)
            data[self.outputs[name]] = Cache(wholes[growth.source], growth, length)

    def _execute(
        self,
        program: Program,
        inputs: Mapping[str, Data],
        known: Bindings,
        kept: Collection[str],
        data: dict[Key, Any],
        log: Log,
    ) -> None:
        targets: dict[str, Tensor] = {}
        if log.targets:
            wanted = {name: log.targets[x] for name, x in self.outputs.items() if x in log.targets}
            targets = {name: tensor for name, tensor in wanted.items() if tensor is not None}
            kept = [name for name in dict.fromkeys([*kept, *wanted]) if name not in targets]
        self.pass_on(program.execute(inputs, targets, kept, known), data, log)
        if log.watch is not None:
            log.watch(program, inputs, known)

    def pass_on(self, outcome: Outcome, data: dict[Key, Any], log: Log) -> None:
        if outcome.outputs.pop(MISPLACED, False):
            raise Misplaced("a cache was written elsewhere than at its end")
        log.dispatches.append(outcome.dispatches)
        log.shaders.add(outcome.shaders)
        for name, result in outcome.outputs.items():
            data[self.outputs[name]] = result
