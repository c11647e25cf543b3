"""A device that exists only as capabilities. It plans programs, and keeps their shaders."""

import dataclasses
import functools
import itertools
from collections.abc import Collection, Hashable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from anygpu.backends.base import (
    Capabilities,
    Command,
    DeviceInfo,
    Dispatch,
    Pipeline,
    Recording,
    Refusal,
    Shader,
)
from anygpu.backends.idle import IdleBackend
from anygpu.compiler.compilation import Compilation
from anygpu.compiler.emit import ExpressionWriter, SymbolNames
from anygpu.compiler.lower import Choice, Lowering, for_any_size
from anygpu.compiler.options import Options
from anygpu.compiler.vetting import Target
from anygpu.ir.graph import Graph, Value
from anygpu.kernels.problem import Launch, Problem
from anygpu.kernels.registry import Candidate, Implementation, Variant
from anygpu.module.expressions import Bindings, Conditions
from anygpu.module.function import Files
from anygpu.runtime.device.calibration import Arithmetic
from anygpu.runtime.device.device import Device
from anygpu.runtime.device.self_test import self_test
from anygpu.runtime.device.trust import Trust
from anygpu.runtime.memory.tensor import Tensor
from anygpu.runtime.plans import Owner
from anygpu.runtime.program import Data, NumpyProgram, Outcome, Program
from anygpu.runtime.queue import Queue

_INFO = DeviceInfo("planner", "", "planner", "", "vulkan", "other", "", 0, ())
_CORES = (1, 8, 40, 132)
_CORES_FOR_SPEED = (16, 132)


class _Backend(IdleBackend):
    """It keeps the shaders that it is given, and so is its own set of precompiled ones."""

    def __init__(self, capabilities: Capabilities) -> None:
        super().__init__(_INFO, capabilities)
        self.sources: dict[str, None] = {}
        self.kernels: set[str] = set()
        self.precompiled = self

    def __contains__(self, shader: Shader) -> bool:
        return shader.source in self.sources

    def pipelines(self, shaders: Sequence[Shader]) -> list[Pipeline | Refusal]:
        self.sources |= dict.fromkeys(shader.source for shader in shaders)
        return super().pipelines(shaders)

    def record(self, commands: Sequence[Command]) -> Recording:
        self.kernels |= {command.label for command in commands if isinstance(command, Dispatch)}
        return super().record(commands)


class Planner(Device):
    """Each run plans its programs, and gives zeros unless it `computes`.

    With `seeks_speed`, the best kernels join the `sources`. A kernel for any size joins them
    only where none of them would serve, which keeps their number small.
    """

    def __init__(self, capabilities: Capabilities) -> None:
        self._backend = _Backend(capabilities)
        self._planning = Queue(self._backend)
        self._attach((self._planning, Trust(self._planning)))
        self.sources, self.kernels = self._backend.sources, self._backend.kernels
        self.metacommands: set[Implementation] = set()  # that the shaders rely on
        self.variants: set[Variant] = set()  # of those, which are tested one by one
        self.random = np.random.default_rng(0)
        self.seeks_speed = self.computes = self.has_integer_products = False
        self.programs = 0  # that have been compiled
        self.planned: set[Program] = set()  # which are not planned again until this is cleared

    def become(self, capabilities: Capabilities) -> None:
        """For programs that are compiled from now on."""
        self.capabilities = self._backend.capabilities = capabilities
        self.variants.clear()

    def trusts(self, metacommand: Implementation) -> bool:
        self.metacommands.add(metacommand)
        return True

    def _identity(self) -> None:
        return None

    def _compilation(
        self,
        graph: Graph,
        outputs: Mapping[str, Value],
        aliases: Mapping[str, str],
        options: Options,
        files: Files | None = None,
        names: SymbolNames | None = None,
    ) -> Compilation:
        target = Target(self._backend, self._planning.vetting, self.trusts)
        compilation = Compilation(target, graph, outputs, aliases, options, files, names)
        self._reference = NumpyProgram(graph, outputs, aliases, compilation.names)
        return compilation

    def _program(self, compilation: Compilation, owner: Owner | None = None) -> Any:
        self.programs += 1
        return _OfflineProgram(self, compilation, self._reference)

    def add_tests(self) -> None:
        """The shaders with which a device checks and measures itself and its meta-commands."""
        usual = self._backend.capabilities
        for cores in _CORES:
            self._backend.capabilities = dataclasses.replace(usual, cores=cores)
            self_test(self._planning)
            for metacommand in self.metacommands:
                Trust(self._planning).fault(metacommand)
        self._backend.capabilities = usual
        for variant in self.variants:
            Trust(self._planning).fault(*variant)
        Arithmetic(self._planning)


@dataclasses.dataclass
class _PlanningLowering(Lowering):
    """Generating a product takes most of the time, so `built` keeps those of earlier sizes."""

    built: dict[Hashable, list[Launch]] = dataclasses.field(default_factory=dict)

    def candidates(self, problem: Problem) -> Iterator[Choice]:
        problem = problem if self.precompiled is None else for_any_size(problem)
        for implementation, name, candidate in super().candidates(problem):
            if candidate.any_size:
                key = (problem.root, name, frozenset(problem.stored))
                candidate = candidate._replace(build=functools.partial(self._once, key, candidate))
            yield implementation, name, candidate

    def _once(self, key: Hashable, candidate: Candidate) -> list[Launch]:
        if key not in self.built:
            self.built[key] = candidate.build()
        return self.built[key]


class _OfflineProgram(Program):
    def __init__(self, planner: Planner, compilation: Compilation, reference: NumpyProgram) -> None:
        super().__init__(None, compilation.signature)
        self._planner, self._compilation, self._reference = planner, compilation, reference
        self._built: dict[Hashable, list[Launch]] = {}
        self._served: list[Conditions] = []
        compilation.weights.forget_bytes()

    def execute(
        self,
        inputs: Mapping[str, Data],
        outputs: Mapping[str, Tensor],
        kept: Collection[str],
        known: Bindings,
    ) -> Outcome:
        planner, (bindings, sizes) = self._planner, self._check(inputs, outputs, known)
        if is_new := self not in planner.planned:  # and not another tile, or turn of a loop
            planner.planned.add(self)
            self._served = [self._plan(bindings)]
        if not planner.computes:
            declared = self._signature.outputs.items()
            return Outcome(
                {k: np.zeros(self._output_shape(k, sizes), x.dtype) for k, x in declared}
            )
        for others in self._rescaled(bindings) if is_new else ():  # which would take NumPy too long
            self._plan(others)
        return self._reference.execute(inputs, outputs, kept, known)

    def served(self, bindings: Bindings) -> Sequence[Conditions]:
        return self._served

    def _rescaled(self, bindings: Bindings) -> Iterator[Bindings]:
        for _ in range(2 * bool(bindings)):
            factors = self._planner.random.choice([1, 1, 4, 16, 64], len(bindings)).tolist()
            scaled = {k: x * n for (k, x), n in zip(bindings.items(), factors, strict=True)}
            if self._signature.guards.hold(scaled):
                yield scaled

    def _lower(self, bindings: Bindings, cores: int | None) -> Conditions:
        """Without `cores`, with the kernels for any size. Gives what they require."""
        planner, compilation = self._planner, self._compilation
        capabilities = dataclasses.replace(planner._backend.capabilities, cores=cores or 1)
        device = capabilities, compilation.options, lambda _: True  # it notes those chosen
        sizes = compilation.names.resolved(bindings)
        lowering = _PlanningLowering(compilation.optimised, *device, sizes, {}, built=self._built)
        if cores is None:
            lowering.precompiled, lowering.most_together = planner._backend, 1
        for launch, info, _ in itertools.chain.from_iterable(lowering.levels()):
            planner.sources[launch.shader.source] = None
            planner.kernels.add(info.kernel)
        planner.variants |= lowering.variants
        planner.metacommands |= {metacommand for metacommand, _ in lowering.variants}
        anchors = (problem.anchor for _, problem in lowering.problems)
        planner.has_integer_products |= any(anchor.attrs.get("widen") for anchor in anchors)
        return ExpressionWriter(compilation.names).conditions(lowering._guards.conditions)

    def _plan(self, bindings: Bindings) -> Conditions:
        for cores in _CORES_FOR_SPEED if self._planner.seeks_speed else ():
            self._lower(bindings, cores)
        return self._lower(bindings, None)
