"""A group of nodes that ONNX Runtime has fused into one, and that a `Session` runs."""

import functools
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import onnx

from anygpu import activity
from anygpu.errors import InputError
from anygpu.lru import LruCache
from anygpu.onnx.files import Packed
from anygpu.ort.capi import graphs, values
from anygpu.ort.capi.api import api
from anygpu.ort.capi.termination import ActiveRuns
from anygpu.ort.provider import compiled, memory, whole_run
from anygpu.ort.provider.buffers import Buffers
from anygpu.ort.provider.caches import SharedCaches, is_genais
from anygpu.ort.provider.files import WeightFiles, model_path
from anygpu.ort.provider.options import ProviderOptions
from anygpu.ort.provider.weights import Weights
from anygpu.ort.provider.whole_run import WholeRun
from anygpu.ort.tally import TALLY
from anygpu.runtime.device.device import Device
from anygpu.runtime.gpu_program import GpuProgram
from anygpu.runtime.memory.tensor import as_array
from anygpu.session.session import NumpySession, Session, StrictSession

_MOST_SHORTCUTS = 256


def _is_on_host(value: int, address: int) -> bool:
    return address < memory.FIRST_ADDRESS and values.is_on_host(value)


class _OneProgram(NamedTuple):
    """All that a run of the session came to, and so can be submitted without waiting for it."""

    program: GpuProgram
    sources: dict[str, str]  # the model's name for each of the program's inputs
    results: list[str]  # the program's name for each of the model's outputs


def _one_program(session: Session, inputs: dict[str, Any]) -> _OneProgram | None:
    """None unless the last run was one program that serves all inputs of these shapes."""
    loaded = session._supervisor.runner().stage
    if loaded is None or not isinstance(loaded.program, GpuProgram):
        return None
    stage, computed = loaded.stage, {key: name for name, key in loaded.stage.outputs.items()}
    if stage.known or stage.seed or not computed.keys() >= session._names.keys():
        return None
    sources = {name: f"{key}" for name, key in stage.inputs.items()}
    try:
        loaded.program.output_shapes({name: inputs[x].shape for name, x in sources.items()})
    except InputError:  # the last run was another thread's
        return None
    return _OneProgram(loaded.program, sources, [computed[name] for name in session._names])


@dataclass
class _Opener:
    """Apart from its group, so that the caches can keep it without making a cycle."""

    weights: Mapping[str, Any]
    device: Device
    options: ProviderOptions

    def __call__(self, model: onnx.ModelProto) -> Session:
        precision, metacommands = self.options.precision, self.options.metacommands
        return StrictSession(self._packed(model), self.device, precision, metacommands=metacommands)

    def on_host(self, model: onnx.ModelProto) -> Session:
        return NumpySession(self._packed(model))

    def _packed(self, model: onnx.ModelProto) -> Any:
        return Packed(model.SerializeToString(), self.weights)


class FusedGroup:
    def __init__(
        self,
        graph: int,
        fused: int,
        device: Device,
        options: ProviderOptions,
        runs: ActiveRuns,
        weights: Weights,
    ) -> None:
        self._shortcuts: LruCache[_OneProgram] = LruCache(_MOST_SHORTCUTS)  # by the inputs' shapes
        given, outputs = (api.get_all("Node", side, fused) for side in ("Inputs", "Outputs"))
        inputs = {n: x for n, x in enumerate(given) if x and not graphs.is_constant(x)}
        self._inputs = {graphs.name_of(value): number for number, value in inputs.items()}
        self._placements = {graphs.name_of(value): memory.OutputPlacement() for value in outputs}
        self._runs = runs
        self._numbers = {name: number for number, name in enumerate(self._placements)}
        files = WeightFiles(path := model_path(graph))
        read = functools.partial(weights.read, files=files)
        self._model = graphs.model_of(graph, inputs.values(), outputs, read)
        compiled.expand(self._model)
        self._open = _Opener(files.contents, device, options)
        self._session = self._open(self._model)
        self._session._model.check_experts(path)
        caches = SharedCaches(self._model, self._open, self._open.on_host)
        self._buffers = Buffers(caches, self._numbers, is_genais(path)) if caches.pasts else None

    def __del__(self) -> None:
        """They must go before the session, which then gives its memory back."""
        self._shortcuts.clear()

    def compute(self, context: int) -> None:
        if self._open.device.is_lost:  # the run that met the loss has failed; this one starts anew
            self._shortcuts.clear()
            self._open.device = self._session.device
            if self._buffers is not None:
                self._buffers.restart(SharedCaches(self._model, self._open, self._open.on_host))
        run, found = whole_run.current.run, values.inputs_of(context, self._inputs.values())
        given = {} if run is None else run.inputs
        if self._buffers is not None and self._update_in_place(context, self._buffers, found):
            return
        inputs: dict[str, Any] = {}
        shapes = []  # of the inputs that are the caller's own arrays
        for name, (value, address) in zip(self._inputs, found, strict=True):
            if address in given:
                inputs[name] = array = given[address][0].view
                shapes.append(array.shape)
            else:
                inputs[name] = self._read(value, address)

        kept = {
            name: "tensor" for name, placement in self._placements.items() if not placement.on_host
        }
        key = tuple(shapes) if len(shapes) == len(inputs) and not kept else None
        if run is not None and (shortcut := self._shortcuts.get(key)):
            self._launch(context, run, shortcut, inputs)
            return
        with activity.cancelled_by(self._runs.canceller()):
            self._run(context, inputs, kept)
        if (
            run is not None
            and key is not None
            and (shortcut := _one_program(self._session, inputs))
        ):
            self._shortcuts.put(key, shortcut)

    def _update_in_place(self, context: int, buffers: Buffers, found: list[list[int]]) -> bool:
        named = dict(zip(self._inputs, found, strict=True))
        with activity.cancelled_by(self._runs.canceller()):
            step = buffers.run(context, named, self._read)
        if step is not None:
            self._deliver(context, step.results, step.session)
        return step is not None

    def _read(self, value: int, address: int) -> memory.Data:
        """ONNX Runtime leaves what its CPU nodes computed in the host's memory."""
        tensor = values.locate(value)
        return (
            tensor.view if _is_on_host(value, address) else memory.read(tensor, self._open.device)
        )

    def _launch(
        self, context: int, run: WholeRun, shortcut: _OneProgram, inputs: dict[str, Any]
    ) -> None:
        program, sources, results = shortcut
        plan = run.submit(program, {name: inputs[source] for name, source in sources.items()})
        places = values.outputs_of(
            context, enumerate([plan.outputs[name].shape for name in results])
        )
        for name, placement, (_, address) in zip(
            results, self._placements.values(), places, strict=True
        ):
            if plan.outputs[name].size:
                run.expect(address, name, placement)
        TALLY.runs += 1
        TALLY.dispatches += len(plan.loaded.infos)

    def _run(self, context: int, inputs: dict[str, Any], kept: dict[str, str]) -> None:
        try:
            results = self._session.run(inputs, outputs=kept or None)
        except InputError:
            if not self._forget_wrong_shapes(inputs):
                raise
            results = self._session.run(inputs, outputs=kept or None)
        self._deliver(context, results, self._session)

    def _deliver(self, context: int, results: dict[str, Any], session: Session) -> None:
        places = values.outputs_of(
            context, [(self._numbers[k], x.shape) for k, x in results.items()]
        )
        for (name, result), (value, address) in zip(results.items(), places, strict=True):
            if 0 in result.shape:
                continue
            if _is_on_host(value, address):
                values.locate(value).view[...] = as_array(result)
            else:
                memory.write(address, result, self._placements[name])
        TALLY.runs += 1
        if (log := session._last) is not None:
            TALLY.dispatches += sum(map(len, log.dispatches))

    def _forget_wrong_shapes(self, inputs: dict[str, memory.Data]) -> bool:
        """The shapes within a model are hints, which exporters get wrong and nothing checks."""
        wrong = False
        for declared in self._model.graph.input:
            type, actual = declared.type.tensor_type, inputs[declared.name].shape
            stated = [x.dim_value if x.HasField("dim_value") else None for x in type.shape.dim]
            fits = len(stated) == len(actual) and all(
                size in (None, other) for size, other in zip(stated, actual, strict=True)
            )
            if type.HasField("shape") and not fits:
                type.ClearField("shape")
                wrong = True
        if wrong:
            self._session = self._open(self._model)
        return wrong


class SearchGroup(FusedGroup):
    """One in a subgraph of `BeamSearch`, `GreedySearch` or their like.

    These run on the CPU, but have all of a subgraph's results put on the device of its logits, and
    then read them as the host's memory. So the rest of this run allocates memory that really is.
    """

    def compute(self, context: int) -> None:
        memory.thread.needs_host_blocks, self._buffers = True, None
        super().compute(context)
