"""`Session`: a model on a device."""

import contextlib
import functools
import warnings
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from anygpu.backends.base import Shader
from anygpu.errors import FallbackWarning, UnsupportedError
from anygpu.ir.graph import Value
from anygpu.ir.sizes import Bindings
from anygpu.kernels.custom.metacommand import Metacommand
from anygpu.onnx.model import Model, Source, TensorInfo
from anygpu.onnx.registry import custom_operators
from anygpu.onnx.tasks import describe, tasks_of
from anygpu.onnx.trace import Surroundings, as_array, is_implemented
from anygpu.runtime import choice
from anygpu.runtime.device import Device, options_of
from anygpu.runtime.gpu_program import GpuProgram
from anygpu.runtime.profile import DispatchTime, profile
from anygpu.runtime.program import Data, Program
from anygpu.runtime.rehearsal import Rehearsal
from anygpu.runtime.tune import tune
from anygpu.session import provider
from anygpu.session.feeds import Feeds
from anygpu.session.flow import Flow, Settings
from anygpu.session.report import Fallback, Log, Report

_NODES_IN_A_WARNING = 3

Runner = Callable[[dict[Any, Any], Log], list[Any]]


def _open(spec: str | Device, fallback: bool) -> tuple[Device, str | None]:
    """The device and, if it is the CPU for want of a GPU, the reason."""
    if isinstance(spec, Device):
        return spec, None
    try:
        adapter = choice.choose(spec)
    except choice.NoGpu as reason:
        if not fallback:
            raise UnsupportedError(f"there is no GPU, and fallback is off: {reason}") from None
        return Device("cpu"), f"there is no GPU: {reason}"
    return Device("cpu" if adapter is None else adapter.info.id), None


class Session:
    """Runs an ONNX model. Any number of threads may call `run` at once.

    `model` is a path, bytes or an `onnx.ModelProto`, and `device` a `Device` or its name. With
    `precision="fp16"`, a float32 model is stored and multiplied in float16 where that is safe.
    What the device cannot take runs on the CPU with one warning, or raises `UnsupportedError` if
    `fallback` is false. `metacommands=False` allows only the portable kernels, and a list adds the
    caller's own.

    `operators` implements ONNX operators for this session, by names like `com.example::Scale`. Each
    function takes the node's inputs as values and its attributes as keyword-only parameters.
    """

    def __init__(
        self,
        model: Source,
        device: str | Device = "auto",
        precision: str = "model",
        fallback: bool = True,
        metacommands: bool | Sequence[Metacommand] = True,
        *,
        operators: Mapping[str, Callable[..., Value | Sequence[Value]]] | None = None,
    ) -> None:
        options_of(precision, metacommands)
        custom = custom_operators(operators or {})
        self._model = Model(model)
        self.device, self._no_gpu = _open(device, fallback)
        self.inputs: tuple[TensorInfo, ...] = self._model.inputs
        self.outputs: tuple[TensorInfo, ...] = self._model.outputs
        self.metadata: dict[str, str] = self._model.metadata

        options = {"precision": precision, "metacommands": metacommands}
        self._settings = Settings(self.device, self._model.opsets, options, fallback, custom)
        self._tasks = tasks_of(self._model.ir.graph)
        self._feeds = Feeds(self._model)
        self._flows: dict[frozenset[Any], Flow] = {}
        self._shaders: set[frozenset[Shader]] = set()
        self._log = Log(self.device.info.id)
        self._warned = False

        if self._no_gpu:
            self._warn(f"running on the CPU, because {self._no_gpu}")
        elif not fallback and self.device.info is not choice.CPU:
            for node, _, _ in self._tasks:
                if node is None or (node.domain, node.op_type) in custom:
                    continue
                if not is_implemented(node):
                    where = f"{describe(node)} cannot run on {self.device.info.id}"
                    raise UnsupportedError(f"{where}: the operator is not implemented")

    def run(self, inputs: Mapping[str, Any]) -> dict[str, Any]:
        """The outputs by name, in the model's order. The first run, and only it, compiles."""
        data = self._feeds(inputs)
        log = Log(self.device.info.id)
        if self.device.info is choice.CPU:
            results = self._run_on_cpu(data, log, self._no_gpu)
        else:
            try:
                results = self._flow(data).run(dict(data), log)
            except UnsupportedError as reason:
                if not self._settings.fallback:
                    raise
                results = self._run_on_cpu(data, log := Log("cpu"), str(reason))

        self._log = log
        self._shaders |= log.shaders
        if log.fallbacks and not self._warned:
            self._warn(self._explain(list(log.fallbacks)))
        return {
            # An input that is also an output must not come back as the caller's own array.
            info.name: np.array(x) if x is data.get(key) and info.dtype else as_array(x)
            for info, key, x in zip(
                self.outputs, self._model.ir.graph.outputs, results, strict=True
            )
        }

    def report(self) -> Report:
        """What the last run did."""
        log = self._log
        dispatches = [dispatch for stage in log.dispatches for dispatch in stage]
        shaders = frozenset[Shader]().union(*list(self._shaders))
        return Report(log.device, list(log.fallbacks), dispatches, len(shaders))

    def profile(self, inputs: Mapping[str, Any]) -> list[DispatchTime]:
        """The time and the work of each dispatch of a run on `inputs`."""
        times: dict[GpuProgram, list[DispatchTime]] = {}
        dispatches = []
        for program, rehearsal in self._rehearsals(inputs):
            if program not in times:  # a loop's body is timed once
                times[program] = profile(rehearsal)
            dispatches += times[program]
        return dispatches

    def tune(
        self, inputs: Mapping[str, Any], progress: Callable[[int, int], None] | None = None
    ) -> None:
        """Time the kernels that could serve sizes like those of `inputs`, and keep the fastest.

        The choices are cached for the device and its driver, so later sessions get them too.
        `progress` is given the rounds done and the rounds in all.
        """
        programs = dict(self._rehearsals(inputs))
        tune(list(programs.values()), progress or (lambda done, total: None))
        for program in programs:
            program.forget_plans()

    def _rehearsals(self, inputs: Mapping[str, Any]) -> list[tuple[GpuProgram, Rehearsal]]:
        """The programs of a run in their order, each with the arguments of its first turn."""
        if self.device.info is choice.CPU:
            reason = self._no_gpu or "the session's device is the CPU"
            raise UnsupportedError(f"only a GPU's kernels can be timed, and {reason}")
        order: list[GpuProgram] = []
        first: dict[GpuProgram, Rehearsal] = {}

        def watch(program: Program, arguments: Mapping[str, Data], known: Bindings) -> None:
            assert isinstance(program, GpuProgram)
            order.append(program)
            if program not in first:
                first[program] = program.rehearsal(arguments, known)

        data = self._feeds(inputs)
        self._flow(data).run(data, Log(self.device.info.id, watch=watch))
        return [(program, first[program]) for program in order]

    def _new_flow(self, settings: Settings) -> Flow:
        outputs = list(self._model.ir.graph.outputs)
        around = Surroundings({}, self._feeds.dimensions, ())
        return Flow(settings, self._tasks, outputs, outputs, around)

    def _flow(self, data: Mapping[Any, Any]) -> Flow:
        fed = frozenset(data)  # a fed weight is no longer a constant
        return self._flows.get(fed) or self._flows.setdefault(fed, self._new_flow(self._settings))

    @functools.cached_property
    def _cpu(self) -> Runner:
        custom = self._settings.operators
        if not any((x.domain, x.op_type) in custom for x in self._model.ir.graph.all_nodes()):
            with contextlib.suppress(UnsupportedError):
                session = provider.for_model(self._model)
                return lambda data, log: session.run({key.name: x for key, x in data.items()})
        settings = Settings(Device("cpu"), self._model.opsets, {}, True, custom)
        flows = functools.cache(lambda fed: self._new_flow(settings))
        return lambda data, log: flows(frozenset(data)).run(data, log)

    def _run_on_cpu(self, data: Mapping[Any, Any], log: Log, reason: str | None) -> list[Any]:
        results = self._cpu({key: as_array(x) for key, x in data.items()}, Log("cpu"))
        if reason is not None:
            nodes = (node for node, _, _ in self._tasks if node is not None)
            log.fallbacks = dict.fromkeys(Fallback(x.name or "", x.op_type, reason) for x in nodes)
        return results

    @staticmethod
    def _explain(fallbacks: list[Fallback]) -> str:
        by_reason: dict[str, list[Fallback]] = {}
        for fallback in fallbacks:
            by_reason.setdefault(fallback.reason, []).append(fallback)
        causes = [
            f"{', '.join(list(dict.fromkeys(x.op for x in nodes))[:_NODES_IN_A_WARNING])}: {reason}"
            for reason, nodes in list(by_reason.items())[:_NODES_IN_A_WARNING]
        ]
        count = (
            f"{len(fallbacks)} nodes run"
            if len(fallbacks) > 1
            else f"node {fallbacks[0].node!r} runs"
        )
        return f"{count} on the CPU ({'; '.join(causes)}). Session.report() has the details."

    def _warn(self, message: str) -> None:
        self._warned = True
        warnings.warn(message, FallbackWarning, stacklevel=3)
