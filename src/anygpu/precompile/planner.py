"""A device that exists only as capabilities. It plans programs, and keeps their shaders."""

import dataclasses
import functools
import itertools
from collections.abc import Collection, Hashable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from anygpu.backends.base import (
    Buffer,
    Capabilities,
    Command,
    DeviceInfo,
    Dispatch,
    Memory,
    Pipeline,
    Recording,
    Refusal,
    Shader,
)
from anygpu.backends.idle import IdleBackend
from anygpu.compiler.lower import Choice, Layouts, Lowering
from anygpu.compiler.plan import Weight
from anygpu.ir.graph import Graph, Value
from anygpu.ir.sizes import Bindings, Symbol
from anygpu.kernels.problem import Launch, Problem
from anygpu.kernels.registry import Candidate, Implementation, Variant
from anygpu.runtime.calibration import Arithmetic
from anygpu.runtime.device import Device, options_of
from anygpu.runtime.gpu_program import GpuProgram
from anygpu.runtime.program import Data, NumpyProgram, Outcome, Program
from anygpu.runtime.queue import Queue
from anygpu.runtime.self_test import self_test
from anygpu.runtime.tensor import Tensor
from anygpu.runtime.trust import Trust

_INFO = DeviceInfo("planner", "", "planner", "", "vulkan", "other", "", 0, ())
# With one core no product is split, and kernels that are not split apply at every size.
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


class _Queue(Queue):
    def resident(self, weights: Collection[Weight]) -> dict[Weight, Buffer]:
        return dict.fromkeys(weights, self.backend.allocate(0, Memory.DEVICE))


class Planner(Device):
    """Each run plans its programs, and gives zeros unless it `computes`.

    With `seeks_speed`, the best kernels join the `sources`. Otherwise one joins them only where
    none of them would serve, which keeps their number small.
    """

    def __init__(self, capabilities: Capabilities) -> None:
        self._backend = _Backend(capabilities)
        self._planning = _Queue(self._backend)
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

    def compile(self, graph: Graph, outputs: Mapping[str, Value], **options: Any) -> Program:
        aliases = options.pop("aliases", None) or {}
        chosen = options_of(options.get("precision", "model"), options.get("metacommands", True))
        program = _Program(self._planning, graph, outputs, aliases, chosen, self.trusts)
        program.planner, program.reference = self, NumpyProgram(graph, outputs, aliases)
        program.built, program._trusts = {}, lambda _: True  # kernels are noted once chosen
        self.programs += 1
        return program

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
class _Lowering(Lowering):
    """Generating a product takes most of the time, so `built` keeps those of earlier sizes."""

    built: dict[Hashable, list[Launch]] = dataclasses.field(default_factory=dict)

    def candidates(self, problem: Problem) -> Iterator[Choice]:
        for implementation, name, candidate in super().candidates(problem):
            if candidate.any_size:
                key = (problem.root, name, frozenset(problem.stored))
                candidate = candidate._replace(build=functools.partial(self._once, key, candidate))
            yield implementation, name, candidate

    def _once(self, key: Hashable, candidate: Candidate) -> list[Launch]:
        if key not in self.built:
            self.built[key] = candidate.build()
        return self.built[key]


class _Program(GpuProgram):
    planner: Planner
    reference: NumpyProgram
    built: dict[Hashable, list[Launch]]

    def execute(
        self,
        inputs: Mapping[str, Data],
        outputs: Mapping[str, Tensor],
        kept: Collection[str],
        known: Bindings,
    ) -> Outcome:
        planner, bindings = self.planner, self._bind(inputs, outputs, known)
        layouts = self._layouts(inputs, outputs, bindings)
        if is_new := self not in planner.planned:  # and not another tile, or turn of a loop
            planner.planned.add(self)
            self._plan(bindings, layouts)
        if not planner.computes:
            shapes = {name: self._output_shape(name, bindings) for name in self._outputs}
            return Outcome({k: np.zeros(shapes[k], x) for k, (x, _) in self._outputs.items()})
        for others in self._rescaled(bindings) if is_new else ():  # which would take NumPy too long
            self._plan(others, layouts)
        return self.reference.execute(inputs, outputs, kept, known)

    def _rescaled(self, bindings: dict[Symbol, int]) -> Iterator[dict[Symbol, int]]:
        for _ in range(2 * bool(bindings)):
            factors = self.planner.random.choice([1, 1, 4, 16, 64], len(bindings)).tolist()
            scaled = {k: x * n for (k, x), n in zip(bindings.items(), factors, strict=True)}
            if self._first_broken(scaled) is None:
                yield scaled

    def _plan(self, bindings: Bindings, layouts: Layouts) -> None:
        planner = self.planner
        rounds: list[tuple[int, dict[str, Any]]] = []
        cautious = {"precompiled": planner._backend, "most_together": 1}
        if planner.seeks_speed:
            rounds = [*((cores, {}) for cores in _CORES_FOR_SPEED), (1, cautious)]
        for cores, settings in rounds or [(int(planner.random.choice(_CORES)), cautious)]:
            capabilities = dataclasses.replace(self._backend.capabilities, cores=cores)
            device = (capabilities, self._options, self._trusts, bindings, layouts)
            lowering = _Lowering(self._optimised, self._weights, *device, **settings)
            lowering.built = self.built
            for launch, info, _ in itertools.chain.from_iterable(lowering.schedule()):
                planner.sources[launch.shader.source] = None
                planner.kernels.add(info.kernel)
            planner.variants |= lowering.variants
            planner.metacommands |= {metacommand for metacommand, _ in lowering.variants}
        anchors = (problem.anchor for _, problem in lowering.problems)
        planner.has_integer_products |= any(anchor.attrs.get("widen") for anchor in anchors)
