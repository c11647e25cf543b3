"""`Session`: a model on a device."""

import contextlib
import functools
import warnings
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from typing import Any

from anygpu.backends.base import Shader
from anygpu.errors import FallbackWarning, InputError, UnsupportedError
from anygpu.ir.graph import Value
from anygpu.ir.sizes import Bindings
from anygpu.kernels.custom.metacommand import Metacommand
from anygpu.onnx.description import TensorInfo
from anygpu.onnx.model import Model, Source
from anygpu.onnx.registry import custom_operators
from anygpu.onnx.tasks import Key, describe, tasks_of
from anygpu.onnx.trace import Surroundings, as_array, is_implemented
from anygpu.runtime import choice
from anygpu.runtime.device import Device, options_of
from anygpu.runtime.gpu_program import GpuProgram
from anygpu.runtime.profile import DispatchTime, profile
from anygpu.runtime.program import Data, Mismatch, Program
from anygpu.runtime.rehearsal import Rehearsal
from anygpu.runtime.tune import tune
from anygpu.session import provider
from anygpu.session.caches import Cache
from anygpu.session.feeds import Feeds
from anygpu.session.flow import Flow, Settings
from anygpu.session.report import Fallback, Log, Report
from anygpu.session.stage import Stage
from anygpu.session.state import Held, Shortcut, State, copied
from anygpu.session.steady import Steady, is_steady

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
        self._results: list[tuple[str, Key]] = [
            (x.name or "", x) for x in self._model.ir.graph.outputs
        ]
        self._flows: dict[Hashable, Flow] = {}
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

    def run(self, inputs: Mapping[str, Any], state: State | None = None) -> dict[str, Any]:
        """The outputs by name, in the model's order. The first run, and only it, compiles.

        `state` keeps the outputs that it carries, and supplies the inputs that they become.
        """
        if state is None:
            outputs, _, log = self._run(self._feeds(inputs), {})
        else:
            self._acquire(state, inputs)
            try:
                outputs, log = self._repeat(inputs, state) or self._carry(inputs, state)
            finally:
                state._lock.release()
        self._log = log
        self._shaders |= log.shaders
        if log.fallbacks and not self._warned:
            self._warn(self._explain(list(log.fallbacks)))
        return outputs

    def _acquire(self, state: State, inputs: Mapping[str, Any]) -> None:
        if not isinstance(state, State):
            raise InputError(f"state must be an anygpu.State, but is {type(state).__name__}")
        self._feeds.check_kind(inputs)
        state._acquire()

    def _run(
        self, data: dict[Key, Any], carried: Mapping[Key, Key]
    ) -> tuple[dict[str, Any], Stage | None, Log]:
        """Carried outputs may be tensors. Also gives the stage, if one made up the whole run."""
        log, stage = Log(self.device.info.id), None
        if self.device.info is choice.CPU:
            results = self._run_on_cpu(data, log, self._no_gpu)
        else:
            try:
                flow, values = self._flow(data, carried), dict(data)
                results = flow.finish(first := flow.start(values, log), values, log)
                stage = None if first.steps or first.rest else first.stage
            except UnsupportedError as reason:
                if not self._settings.fallback:
                    raise
                results = self._run_on_cpu(data, log := Log("cpu"), str(reason))

        outputs = {}
        for (name, key), x in zip(self._results, results, strict=True):
            if x is data.get(key):  # an input that is also an output, and so the caller's own
                x = copied(x)
            outputs[name] = x if key in carried else as_array(x)
        return outputs, stage, log

    def _carry(self, inputs: Mapping[str, Any], state: State) -> tuple[dict[str, Any], Log]:
        carried = state._keys(self._model)
        data = self._feeds(state._completed(inputs, self.device))
        outputs, stage, log = self._run(data, carried)

        values = {source: outputs.pop(name) for name, source in state._carried.items()}
        taken = {*map(id, (*inputs.values(), *outputs.values()))}
        for name, value in values.items():
            # A loop may pass on, as it is, memory that the caller or another name has.
            if id(value) in taken or (isinstance(value, Cache) and value.growth.source != name):
                values[name] = copied(value)
            taken.add(id(value))

        keys = dict(zip(values, carried.values(), strict=True))
        after = {keys[name]: value for name, value in values.items()}
        returned = {name: key for name, key in self._results if key not in carried}
        if stage is not None and is_steady(stage, data, after, returned.values()):
            steady = Steady(stage, after)
            shortcut = Shortcut(self, frozenset(inputs.keys() - values.keys()), returned, steady)
            state._held = Held(self.device, functools.partial(steady.values, keys), shortcut)
        else:
            state._held = Held(self.device, values.copy)
        return outputs, log

    def _repeat(self, inputs: Mapping[str, Any], state: State) -> tuple[dict[str, Any], Log] | None:
        shortcut = state._held.shortcut
        if shortcut is None or shortcut.session is not self or inputs.keys() != shortcut.inputs:
            return None
        data, log = self._feeds.checked(inputs), Log(self.device.info.id)
        try:
            shortcut.steady.run(data, log)
        except (Mismatch, UnsupportedError):
            return None
        return {name: data[key] for name, key in shortcut.outputs.items()}, log

    def report(self) -> Report:
        """What the last run did."""
        log = self._log
        dispatches = [dispatch for stage in log.dispatches for dispatch in stage]
        shaders = frozenset[Shader]().union(*list(self._shaders))
        return Report(log.device, list(log.fallbacks), dispatches, len(shaders))

    def profile(self, inputs: Mapping[str, Any], state: State | None = None) -> list[DispatchTime]:
        """The time and the work of each dispatch of a run. `state` is left as it was."""
        times: dict[GpuProgram, list[DispatchTime]] = {}
        dispatches = []
        with self._rehearsals(inputs, state) as rehearsals:
            for program, rehearsal in rehearsals:
                if program not in times:  # a loop's body is timed once
                    times[program] = profile(rehearsal)
                dispatches += times[program]
        return dispatches

    def tune(
        self,
        inputs: Mapping[str, Any],
        progress: Callable[[int, int], None] | None = None,
        state: State | None = None,
    ) -> None:
        """Time the kernels that could serve sizes like those of `inputs`, and keep the fastest.

        The choices are cached for the device and its driver, so later sessions get them too.
        `progress` is given the rounds done and the rounds in all. `state` is left as it was.
        """
        with self._rehearsals(inputs, state) as rehearsals:
            programs = dict(rehearsals)
            tune(list(programs.values()), progress or (lambda done, total: None))
        for program in programs:
            program.forget_plans()

    @contextlib.contextmanager
    def _rehearsals(
        self, inputs: Mapping[str, Any], state: State | None
    ) -> Iterator[list[tuple[GpuProgram, Rehearsal]]]:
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

        self._acquire(state := State({}) if state is None else state, inputs)
        try:
            carried = state._keys(self._model)
            data = self._feeds(state._completed(inputs, self.device))
            self._flow(data, carried).run(data, Log(self.device.info.id, watch=watch))
            yield [(program, first[program]) for program in order]
        finally:
            state._lock.release()

    def _new_flow(self, settings: Settings, carried: Mapping[Key, Key]) -> Flow:
        outputs = [key for _, key in self._results]
        on_host = [key for key in outputs if key not in carried]
        around = Surroundings({}, self._feeds.dimensions, ())
        return Flow(settings, self._tasks, outputs, on_host, around, carried)

    def _flow(self, data: Mapping[Key, Any], carried: Mapping[Key, Key]) -> Flow:
        key = frozenset(data), frozenset(carried.items())  # a fed weight is no longer a constant
        flow = self._flows.get(key)
        return flow or self._flows.setdefault(key, self._new_flow(self._settings, carried))

    @functools.cached_property
    def _cpu(self) -> Runner:
        custom = self._settings.operators
        if not any((x.domain, x.op_type) in custom for x in self._model.ir.graph.all_nodes()):
            with contextlib.suppress(UnsupportedError):
                session = provider.for_model(self._model)
                return lambda data, log: session.run({key.name: x for key, x in data.items()})
        settings = Settings(Device("cpu"), self._model.opsets, {}, True, custom)
        flows = functools.cache(lambda fed: self._new_flow(settings, {}))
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
