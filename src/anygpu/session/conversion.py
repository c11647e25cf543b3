"""Work on the way into or out of a model, as a node that is traced and fused with the model's."""

import inspect
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace

import onnx_ir

from anygpu.ir.graph import Value
from anygpu.onnx.registry import Entry
from anygpu.onnx.tasks import Key, Task, renames
from anygpu.onnx.trace import OWN_DOMAIN, Dimensions
from anygpu.session.flow import Settings

Function = Callable[[Mapping[str, Value]], Sequence[Value]]


class Conversion:
    """Computes `results` from `inputs`, which are both by name."""

    def __init__(
        self, label: str, function: Function, inputs: Sequence[str], results: Sequence[str]
    ) -> None:
        self.inputs = {name: onnx_ir.Value(name=f"{label} {name}") for name in inputs}
        self.results = {name: onnx_ir.Value(name=f"{label} as {name}") for name in results}
        reads, writes = tuple(self.inputs.values()), tuple(self.results.values())
        node = onnx_ir.Node(OWN_DOMAIN, label, reads, outputs=writes, name=label)
        self.tasks = [Task(node, reads, writes)]
        self.dimensions: dict[Key, Dimensions] = {}
        self.source: onnx_ir.Value | None = None

        def call(*values: Value) -> Sequence[Value]:
            return function(dict(zip(inputs, values, strict=True)))

        self._operator = {(OWN_DOMAIN, label): Entry(call, 0, inspect.signature(call))}

    def feeding(self, target: onnx_ir.Value) -> "Conversion":
        """Make its only result an input of the model."""
        self.tasks += renames(list(self.results.values()), [target])
        self.results = dict.fromkeys(self.results, target)
        return self

    def following(self, source: onnx_ir.Value) -> "Conversion":
        """Make an output of the model its only input."""
        self.tasks[:0] = renames([source], self.inputs.values())
        self.source = source
        return self

    def added_to(self, settings: Settings) -> Settings:
        opsets = {OWN_DOMAIN: 1, **settings.opsets}
        return replace(settings, opsets=opsets, operators={**settings.operators, **self._operator})
