"""Compiles a graph to a function, and extends that with a plan for each new range of sizes."""

import dataclasses
from collections.abc import Mapping
from typing import NamedTuple

from anygpu.backends.base import Pipeline, Refusal, Shader
from anygpu.compiler.emit import SymbolNames, plan_of, signature_of
from anygpu.compiler.lower import Layouts, Lowering
from anygpu.compiler.optimise import optimise
from anygpu.compiler.options import Options
from anygpu.compiler.schedule import Area, Schedule
from anygpu.compiler.vetting import Target
from anygpu.compiler.weights import Weights
from anygpu.compiler.widening import Widening
from anygpu.errors import UnsupportedError
from anygpu.ir import sizes
from anygpu.ir.graph import Graph, Value
from anygpu.ir.sizes import Size
from anygpu.kernels.problem import Stored
from anygpu.module.expressions import Bindings
from anygpu.module.function import Files, Function
from anygpu.module.plan import Layout, Plan, stride_symbol

# Sizes are parameters, so that a few pipelines pack all of a model's weights.
_FOR_PACKERS = Options(metacommands=False, specialised=False, hinted=False, guards_float16=False)


class Planned(NamedTuple):
    plan: Plan
    pipelines: Mapping[Shader, Pipeline]
    schedule: Schedule


class Compilation:
    """For one thread at a time. `function` has no plans, and is replaced when values are widened.

    Constants that lie in `files` are left there. `names` has the symbols that are named already.
    """

    def __init__(
        self,
        target: Target,
        graph: Graph,
        outputs: Mapping[str, Value],
        aliases: Mapping[str, str],
        options: Options,
        files: Files | None = None,
        names: SymbolNames | None = None,
    ) -> None:
        target.backend.check()
        if target.backend.precompiled is not None:
            options = dataclasses.replace(options, hinted=False)
        self.target, self.options, self.names = target, options, names or SymbolNames()
        self.signature = signature_of(graph, outputs, aliases, self.names)
        self._arguments = [
            *((Area.INPUT, name, x.shape) for name, x in graph.inputs.items()),
            *((Area.OUTPUT, name, x.shape) for name, x in outputs.items() if name not in aliases),
        ]
        overwritten = {name: graph.inputs[source] for name, source in aliases.items()}
        capabilities = target.backend.capabilities
        optimised = optimise(outputs, overwritten, capabilities, options, target.trusts)
        self.widening = Widening(optimised, options)
        self.weights = Weights(files, lambda packings: _packers(target, packings))
        self._describe()

    def _describe(self) -> None:
        widening, weights = self.widening, self.weights
        weights.describe(optimised := widening.optimised)
        self.optimised, self.function = (
            optimised,
            Function(self.signature, weights.weights, weights.packers),
        )
        self.function.overflows = tuple(widening.overflowed)
        self.refresh()

    def refresh(self) -> None:
        """Take up what `widening` has learnt. This may read the weights."""
        if self.optimised is not self.widening.optimised:
            self._describe()
        self.function.has_outgrown_an_output = self.widening.has_outgrown_an_output
        if self.options.precision == "fp16":
            self.function.smallest = self.widening.smallest

    def _stored(self, layouts: tuple[Layout, ...]) -> Layouts:
        found = {}
        for argument, dtype, factors in layouts:
            area, name, shape = self._arguments[argument]
            declared = self.signature.inputs if area is Area.INPUT else self.signature.outputs
            numbers: list[Size] = [
                self.names.symbol(stride_symbol(argument, axis)) * factor if factor else 1
                for axis, factor in enumerate(factors)
            ]
            *strides, offset = numbers or (*sizes.dense_strides(shape), 0)
            narrowed = dtype != declared[name].dtype
            found[area, name] = Stored(dtype, shape, tuple(strides), offset, narrowed)
        return found

    def lowering(
        self, bindings: Bindings, layouts: tuple[Layout, ...] = (), tuned: Mapping[str, str] = {}
    ) -> Lowering:
        """`tuned` has the name of a kernel for each signature of a problem."""
        backend = self.target.backend
        device = backend.capabilities, self.options, self.target.trusts
        arguments = self.names.resolved(bindings), self._stored(layouts)
        return Lowering(self.optimised, *device, *arguments, tuned, backend.precompiled)

    def emit(self, schedule: Schedule, layouts: tuple[Layout, ...] = ()) -> Plan:
        naming = self.names, self.weights.keys, self.widening.number_of
        return plan_of(schedule, self.signature, layouts, *naming)

    def plan(self, lowering: Lowering, layouts: tuple[Layout, ...] = ()) -> Planned:
        """With the kernels that the device has nothing against."""
        schedule, pipelines = self.target.vetting.schedule(lowering, self.target.wrong)
        return Planned(self.emit(schedule, layouts), pipelines, schedule)


def _packer(target: Target, packing: Value) -> Function | None:
    try:
        compilation = Compilation(target, packing.graph, {"packed": packing}, {}, _FOR_PACKERS)
        lowering = compilation.lowering({})
        compilation.function.plans = (compilation.emit(lowering.schedule(lowering.levels())),)
    except UnsupportedError:
        return None
    function = compilation.function
    return function if all(x.table is not None for x in function.weights.values()) else None


def _packers(target: Target, packings: Mapping[str, Value]) -> dict[str, Function | None]:
    """Their pipelines are built together, which tells whether the driver refuses any."""
    packers = {name: _packer(target, packing) for name, packing in packings.items()}
    shaders = {name: x.plans[0].shaders.items for name, x in packers.items() if x is not None}
    distinct = list({shader: None for listed in shaders.values() for shader in listed})
    built = zip(distinct, target.backend.pipelines(distinct) if distinct else (), strict=True)
    refused = {shader for shader, pipeline in built if isinstance(pipeline, Refusal)}
    return packers | {name: None for name, own in shaders.items() if not refused.isdisjoint(own)}
