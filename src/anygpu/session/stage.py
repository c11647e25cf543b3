"""A stage: the part of a model that runs as one program, for inputs that pass its guards."""

import random
from collections.abc import Collection, Mapping, Sequence
from typing import Any

from anygpu.ir.graph import Source, Value
from anygpu.ir.sizes import Symbol, evaluate
from anygpu.onnx import host
from anygpu.onnx.tasks import Key
from anygpu.onnx.trace import Dimensions, Surroundings, Tracer, as_array
from anygpu.ops.known import LARGEST, is_foldable
from anygpu.runtime.device import Device
from anygpu.runtime.program import Mismatch, Outcome
from anygpu.session.caches import Cache, Caches
from anygpu.session.report import Log

_seeds = random.Random()  # not the global one, whose stream belongs to the application


def _is_small(value: Value) -> bool:
    """Such a value is probably a shape or a condition, which the host will want."""
    return (value.graph.guards.example(value.size) or 0) <= LARGEST


class Stage:
    def __init__(
        self,
        tracer: Tracer,
        around: Surroundings,
        results: Sequence[Key],
        on_host: Collection[Key],
        state: Mapping[Key, Key],
        device: Device,
        options: Mapping[str, Any],
    ) -> None:
        """`results` are what the model gives, and `on_host` what the host is sure to read.

        `state` has the input that each carried result becomes in the next run.
        """
        tasks = [*(task for task, _ in tracer.outside), *tracer.deferred]
        self.carried = list(dict.fromkeys([*results, *(k for task in tasks for k in task.reads)]))

        constants = dict(around.constants)
        dimensions: dict[Key, Dimensions] = dict(around.dimensions)
        sizes = set(around.sizes)
        computed: dict[Key, Value] = {}
        for key in self.carried:
            value = tracer.values.get(key)
            if value is None or tracer.inputs.get(value) is key:
                continue
            if value.source is Source.CONSTANTS and key not in results:
                constants[key] = host.array_of(value)
                continue
            computed[key], dimensions[key] = value, value.shape
            if value.source is Source.SIZES and is_foldable(value):
                sizes.add(key)
        self.after = Surroundings(constants, dimensions, sizes)

        self.inputs = {value.attrs["name"]: key for value, key in tracer.inputs.items()}
        self.outputs = {str(number): key for number, key in enumerate(computed)}
        self.known, self._seed, self._device = tracer.known, tracer.seed, device
        outputs = {name: computed[key] for name, key in self.outputs.items()}

        names = {key: name for name, key in self.inputs.items()}
        self.carries: dict[str, str] = {
            name: names[state[key]] for name, key in self.outputs.items() if state.get(key) in names
        }
        self._caches, aliases = None, {}
        if self.carries and device.capabilities is not None:
            fp16 = options.get("precision") == "fp16"
            self._caches = Caches(tracer.graph, outputs, self.carries, fp16)
            outputs = self._caches.outputs
            aliases = {name: growth.source for name, growth in self._caches.growths.items()}
        self._kept = tuple(
            name
            for name, key in self.outputs.items()
            if name not in aliases
            and key not in on_host
            and (key in state or not _is_small(computed[key]))
        )
        self.program = device.compile(tracer.graph, outputs, aliases=aliases, **options)

    def sizes(self, data: Mapping[Key, Any]) -> dict[Symbol, int]:
        """Those that no input's shape gives. Raises Mismatch if a known input differs."""
        known: dict[Symbol, int] = {}
        for each in self.known:
            if not each.bind(as_array(data[each.key]), known):
                raise Mismatch("an input that the stage relies on has changed")
        if self._seed is not None:
            known[self._seed] = _seeds.getrandbits(31)
        return known

    def run(self, data: dict[Key, Any], log: Log) -> None:
        """Add its outputs to `data`. Raises Mismatch, before any work, if it does not apply."""
        inputs, known = {name: data[key] for name, key in self.inputs.items()}, self.sizes(data)
        if self._caches is not None:
            inputs, known = self._caches.reserve(self._device, inputs, known)
        outcome = self.program.execute(inputs, {}, self._kept, known)
        if log.watch is not None:
            log.watch(self.program, inputs, known)
        self.pass_on(outcome, data, log)
        if self._caches is not None:
            for name, growth in self._caches.growths.items():
                length = evaluate(growth.after, known)
                data[self.outputs[name]] = Cache(inputs[growth.source], growth, length)

    def pass_on(self, outcome: Outcome, data: dict[Key, Any], log: Log) -> None:
        log.dispatches.append(outcome.dispatches)
        log.shaders.add(outcome.shaders)
        for name, result in outcome.outputs.items():
            data[self.outputs[name]] = result
