"""A stage: the part of a model that runs as one program, for inputs that pass its guards."""

import random
from collections.abc import Collection, Mapping, Sequence
from typing import Any

from anygpu.ir.graph import Source, Value
from anygpu.ir.sizes import Symbol
from anygpu.onnx import host
from anygpu.onnx.tasks import Key
from anygpu.onnx.trace import Dimensions, Surroundings, Tracer, as_array
from anygpu.ops.known import LARGEST, is_foldable
from anygpu.runtime.device import Device
from anygpu.runtime.program import Mismatch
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
        device: Device,
        options: Mapping[str, Any],
    ) -> None:
        """`results` are what the model gives, and `on_host` what the host is sure to read."""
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

        self._inputs = {value.attrs["name"]: key for value, key in tracer.inputs.items()}
        self._outputs = {str(number): key for number, key in enumerate(computed)}
        self._kept = tuple(
            name
            for name, key in self._outputs.items()
            if key not in on_host and not _is_small(computed[key])
        )
        self._known, self._seed = tracer.known, tracer.seed
        outputs = {name: computed[key] for name, key in self._outputs.items()}
        self.program = device.compile(tracer.graph, outputs, **options)

    def arguments(self, data: Mapping[Key, Any]) -> tuple[dict[str, Any], dict[Symbol, int]]:
        """The program's inputs and further sizes. Raises Mismatch if a known input differs."""
        known: dict[Symbol, int] = {}
        for each in self._known:
            if not each.bind(as_array(data[each.key]), known):
                raise Mismatch("an input that the stage relies on has changed")
        if self._seed is not None:
            known[self._seed] = _seeds.getrandbits(31)
        return {name: data[key] for name, key in self._inputs.items()}, known

    def run(self, data: dict[Key, Any], log: Log) -> None:
        """Add its outputs to `data`. Raises Mismatch, before any work, if it does not apply."""
        inputs, known = self.arguments(data)
        outcome = self.program.execute(inputs, {}, self._kept, known)
        if log.watch is not None:
            log.watch(self.program, inputs, known)
        log.dispatches.append(outcome.dispatches)
        log.shaders.add(outcome.shaders)
        for name, result in outcome.outputs.items():
            data[self._outputs[name]] = result
