"""`Session`: a model on a device."""

import contextlib
import functools
import threading
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

from anygpu import activity
from anygpu.activity import Callback, Progress
from anygpu.backends.precompiled import Location
from anygpu.background import Background, Pending
from anygpu.errors import AssumptionWarning, FallbackWarning, InputError, UnsupportedError
from anygpu.images.picture import size_of
from anygpu.images.placement import Placement, place
from anygpu.ir.graph import Value
from anygpu.ir.sizes import Bindings
from anygpu.kernels.custom.metacommand import Metacommand
from anygpu.onnx.description import ModelInfo, TensorInfo
from anygpu.onnx.model import Model, Source
from anygpu.onnx.registry import custom_operators
from anygpu.onnx.tasks import Key, describe, tasks_of
from anygpu.onnx.trace import as_array, is_implemented
from anygpu.runtime import choice, opening
from anygpu.runtime.device import Device, options_of
from anygpu.runtime.fence import FailedCheck
from anygpu.runtime.gpu_program import GpuProgram
from anygpu.runtime.profile import DispatchTime, profile
from anygpu.runtime.program import Data, Mismatch, Program
from anygpu.runtime.rehearsal import Rehearsal
from anygpu.runtime.tune import tune
from anygpu.session import executors, npu, samples
from anygpu.session.binding import Binding, Outputs, snapshot
from anygpu.session.caches import Cache
from anygpu.session.destinations import NOWHERE, Destinations, as_tensor, destinations_of
from anygpu.session.executors import Executor, Job
from anygpu.session.feeds import Feeds
from anygpu.session.flow import Settings
from anygpu.session.image_inputs import Pictures
from anygpu.session.imaging import Formats, Imaging
from anygpu.session.report import Fallback, Log, Report, ShaderCount, explain
from anygpu.session.state import Held, Shortcut, State, copied
from anygpu.session.steady import Steady, is_steady


def _open(
    spec: str | Device, fallback: bool, shaders: Location | None
) -> tuple[Device, str | None]:
    """The device and, if it is the CPU for want of a GPU, the reason."""
    if isinstance(spec, Device):
        if shaders is not None:
            raise InputError("the device is open already, so give `shaders` to `Device`")
        return spec, None
    try:
        adapter = choice.choose(spec, opening.wishes(shaders=shaders))
    except choice.NoGpu as reason:
        if not fallback:
            raise UnsupportedError(f"there is no GPU, and fallback is off: {reason}") from None
        return Device("cpu"), f"there is no GPU: {reason}"
    return Device("cpu" if adapter is None else adapter.info.id, shaders=shaders), None


def _counter(progress: Callback | None) -> Progress:
    if progress is not None and not callable(progress):
        raise InputError(f"progress must be a function of (done, total), not {progress!r}")
    return Progress(progress)


def _cancelled_by(cancel: threading.Event) -> contextlib.AbstractContextManager[None]:
    if not hasattr(cancel, "is_set"):
        raise InputError(f"cancel must be a threading.Event, not {cancel!r}")
    return activity.cancelled_by(cancel.is_set)


class Session:
    """Runs an ONNX model. Any number of threads may call `run` at once.

    `model` is a path, bytes or an `onnx.ModelProto`, and `device` a `Device` or its name. With
    `precision="fp16"`, a float32 model is stored and multiplied in float16 where that is safe.
    What the device cannot take runs on the CPU with one warning, or raises `UnsupportedError` if
    `fallback` is false. `metacommands=False` allows only the portable kernels, and a list adds the
    caller's own.

    `operators` implements ONNX operators for this session, by names like `com.example::Scale`. Each
    function takes the node's inputs as values and its attributes as keyword-only parameters.

    `images` says how the model's tensors hold pictures: one `ImageFormat`, or one for each name.
    `sizes` fixes named dimensions of the inputs, and `batch` their first. `shaders` is a folder
    from `anygpu precompile`.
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
        images: Formats = None,
        sizes: Mapping[str, int] | None = None,
        batch: int | None = None,
        shaders: Location | None = None,
    ) -> None:
        options_of(precision, metacommands)
        custom = custom_operators(operators or {})
        self._model = Model(model, sizes, batch)
        self._imaging = Imaging(self._model, images)
        self.info: ModelInfo = self._model.info
        self.inputs: tuple[TensorInfo, ...] = (*map(self._imaging.described, self._model.inputs),)
        self.outputs: tuple[TensorInfo, ...] = (*map(self._imaging.described, self._model.outputs),)
        self.metadata: dict[str, str] = self._model.metadata

        name = device.info.id if isinstance(device, Device) else choice.name_of(device)
        self.device, self._no_gpu = _open(
            "cpu" if choice.is_npu(name) else device, fallback, shaders
        )
        self._where = name if choice.is_npu(name) else self.device.info.id
        options = {"precision": precision, "metacommands": metacommands}
        self._settings = Settings(self.device, self._model.opsets, options, fallback, custom)
        self._tasks = tasks_of(self._model.ir.graph)
        self._feeds = Feeds(self._model, self._imaging.inputs)
        self._results = {x.name or "": x for x in self._model.ir.graph.outputs}
        self._background = Background()
        self._shaders = ShaderCount()
        self._log = Log(self._where)
        self._warned = False
        self._assumed: set[str] = set()

        self._executor: Executor | None = None  # unless all runs on the CPU
        if choice.is_npu(name):
            handed = npu.open_session(self._model, name, fallback)
            self._executor = executors.Whole(self._model, self._settings, *handed)
        elif self._no_gpu:
            self._warn(f"running on the CPU, because {self._no_gpu}")
        elif self.device.info is not choice.CPU:
            self._executor = executors.Flows(self._model, self._settings, self._tasks)
            if not fallback:
                self._check_operators()

    def _check_operators(self) -> None:
        for node, _, _ in self._tasks:
            if node is None or (node.domain, node.op_type) in self._settings.operators:
                continue
            if not is_implemented(node):
                where = f"{describe(node)} cannot run on {self._where}"
                raise UnsupportedError(f"{where}: the operator is not implemented")

    def run(
        self,
        inputs: Mapping[str, Any],
        state: State | None = None,
        *,
        outputs: Mapping[str, Any] | None = None,
        progress: Callback | None = None,
        cancel: threading.Event | None = None,
    ) -> dict[str, Any]:
        """The outputs by name, in the model's order. The first run, and only it, compiles.

        An input is an array, a `Tensor`, or a picture or a list of them. `state` keeps the outputs
        that it carries, and supplies the inputs that they become.

        `outputs` names those that should not come as arrays. "tensor" leaves one on the device,
        and "image" and "pixels" make it a Pillow image or a uint8 array. It can also be written to
        a `Tensor`, a `VideoFrame` or a path.

        `progress` is given the tiles or pictures that are done, and their number. Once `cancel` is
        set, the run soon raises CancelledError.
        """
        if cancel is not None:
            with _cancelled_by(cancel):
                return self.run(inputs, state, outputs=outputs, progress=progress)
        wanted = NOWHERE if outputs is None else destinations_of(outputs, self._results)
        counter = None if progress is None else _counter(progress)
        if state is None:
            results, log = self._run(self._feeds(inputs), {}, wanted, counter)
        else:
            self._acquire(state, inputs)
            try:
                repeated = None if outputs else self._repeat(inputs, state)
                results, log = repeated or self._carry(inputs, state, wanted)
            finally:
                state._lock.release()
        self._log = log
        self._shaders.add(log)
        if log.fallbacks and not self._warned:
            self._warn(f"{explain(list(log.fallbacks))}. Session.report() has the details.")
        if log.assumptions:
            self._say_assumptions(log)
        if counter is not None:
            counter.finish()
        return results

    def run_async(
        self,
        inputs: Mapping[str, Any],
        state: State | None = None,
        *,
        outputs: Mapping[str, Any] | None = None,
        progress: Callback | None = None,
        cancel: threading.Event | None = None,
    ) -> Pending[Outputs]:
        """`run` in the background, as a `concurrent.futures.Future` that can also be awaited.

        Runs are made in the order of these calls. Arrays and frames may be reused at once.
        """
        self._feeds.check_kind(inputs)
        copies = {name: snapshot(given) for name, given in inputs.items()}
        wanted = dict(outputs) if isinstance(outputs, Mapping) else outputs
        return self._background.start(
            lambda: self.run(copies, state, outputs=wanted, progress=progress, cancel=cancel)
        )

    def prepare(
        self,
        sizes: samples.Sizes | Sequence[samples.Sizes] | None = None,
        *,
        outputs: Mapping[str, str] | None = None,
        progress: Callback | None = None,
        cancel: threading.Event | None = None,
    ) -> None:
        """Do now what the first run with such sizes would: import, compile and upload.

        `sizes` gives the sizes that the model leaves open, or is a list of such. A dimension's
        name takes a number, and an input's its shape or, for pictures, (width, height). `outputs`
        has the words that `run` will get. `progress` is given the steps done and those known of.
        """
        rounds = samples.rounds_of(sizes, self.inputs)
        wanted, counter = samples.destinations(outputs, self._results), _counter(progress)
        counter.expect(len(rounds))
        with _cancelled_by(cancel or threading.Event()), activity.counting_pipelines(counter):
            for inputs in rounds:
                with contextlib.suppress(FailedCheck):  # the values are made up
                    self._shaders.add(self._run(self._feeds(inputs()), {}, wanted)[1])
                counter.step()

    def prepare_async(
        self,
        sizes: samples.Sizes | Sequence[samples.Sizes] | None = None,
        *,
        outputs: Mapping[str, str] | None = None,
        progress: Callback | None = None,
        cancel: threading.Event | None = None,
    ) -> Pending[None]:
        """`prepare` in the background. Later calls of `run_async` follow it."""
        return self._background.start(
            lambda: self.prepare(sizes, outputs=outputs, progress=progress, cancel=cancel)
        )

    def bind(
        self,
        inputs: Mapping[str, Any] | None = None,
        state: State | None = None,
        *,
        outputs: Mapping[str, Any] | None = None,
    ) -> Binding:
        """Keep some or all of the arguments of `run`, with the arrays uploaded once."""
        if outputs is not None:
            destinations_of(outputs, self._results)
        binding = Binding(self, state, outputs)
        if inputs is not None:
            self._feeds.check_kind(inputs)
            for name, value in inputs.items():
                binding[name] = value
        return binding

    def preprocess(self, inputs: Mapping[str, Any]) -> dict[str, Any]:
        """Some or all of the inputs as the model would see them: pictures become arrays."""
        self._feeds.check_kind(inputs)
        executor, log, arrays = self._executor or self._cpu, Log(self._where), {}
        for name, given in inputs.items():
            arrays[name] = data = self._feeds.one(name, given)
            if isinstance(data, Pictures):
                job = self._imaging.converted(executor, Job({self._feeds.key(name): data}, {}), log)
                (arrays[name],) = executor.convert(job.before[0], job.data, log).values()
        self._say_assumptions(log)
        return arrays

    def placement(self, picture: Any, input: str | None = None) -> Placement:
        """Where a picture, or one of a size (width, height), goes in an image input."""
        names = [info.name for info in self.inputs if info.kind == "image"]
        names = names or [info.name for info in self.inputs]
        if input is None and len(names) != 1:
            raise InputError(f"say which input the picture is for, among {names}")
        feeder = self._imaging.inputs[self._feeds.key(input or names[0])].feeder
        return place(size_of(picture), feeder.convention)

    def _acquire(self, state: State, inputs: Mapping[str, Any]) -> None:
        if not isinstance(state, State):
            raise InputError(f"state must be an anygpu.State, but is {type(state).__name__}")
        self._feeds.check_kind(inputs)
        state._acquire()

    def _run(
        self,
        data: dict[Key, Any],
        carried: Mapping[Key, Key],
        wanted: Destinations,
        progress: Progress | None = None,
    ) -> tuple[dict[str, Any], Log]:
        """Carried outputs may be tensors."""
        job, log = Job(data, carried), Log(self._where, wanted.tensors, progress=progress)
        if self._executor is None:
            results = self._run_on_cpu(job, wanted, log, self._no_gpu)
        else:
            try:
                results = self._execute(self._executor, job, wanted, log)
            except UnsupportedError as reason:
                if not self._settings.fallback:
                    raise
                if progress is not None:
                    progress.total = progress.done
                log = Log("cpu", progress=progress)
                results = self._run_on_cpu(job, wanted, log, str(reason))

        outputs = {}
        for name, key in self._results.items():
            x = results[key]
            if x is data.get(key):  # an input that is also an output, and so the caller's own
                x = copied(x)
            if key in wanted.tensors:
                outputs[name] = as_tensor(name, x, wanted.tensors[key], self.device)
            else:
                outputs[name] = x if key in carried else as_array(x)
        return outputs, log

    def _execute(
        self, executor: Executor, job: Job, wanted: Destinations, log: Log
    ) -> dict[Key, Any]:
        if wanted.pictures or Pictures in map(type, job.data.values()):
            results = self._imaging.run(executor, job, wanted.pictures, log)
            log.stage = None  # its inputs and outputs are not the model's
            return results
        return executor.run(job, log)

    @functools.cached_property
    def _cpu(self) -> Executor:
        return executors.on_cpu(self._model, self._settings, self._tasks)

    def _run_on_cpu(
        self, job: Job, wanted: Destinations, log: Log, reason: str | None
    ) -> dict[Key, Any]:
        arrays = Job({key: as_array(x) for key, x in job.data.items()}, {})
        inner = Log("cpu", assumptions=log.assumptions, progress=log.progress)
        results = self._execute(self._cpu, arrays, wanted, inner)
        if reason is not None:
            nodes = (node for node, _, _ in self._tasks if node is not None)
            log.fallbacks = dict.fromkeys(Fallback(x.name or "", x.op_type, reason) for x in nodes)
        return results

    def _carry(
        self, inputs: Mapping[str, Any], state: State, wanted: Destinations
    ) -> tuple[dict[str, Any], Log]:
        carried = state._keys(self._model)
        for name in state._carried:
            if (key := self._results[name]) in wanted.tensors or key in wanted.pictures:
                raise InputError(f"the state carries output {name!r}, so it can go nowhere else")
        data = self._feeds(state._completed(inputs, self.device))
        outputs, log = self._run(data, carried, wanted)

        values = {source: outputs.pop(name) for name, source in state._carried.items()}
        taken = {*map(id, (*inputs.values(), *outputs.values()))}
        for name, value in values.items():
            # A loop may pass on, as it is, memory that the caller or another name has.
            if id(value) in taken or (isinstance(value, Cache) and value.growth.source != name):
                values[name] = copied(value)
            taken.add(id(value))

        keys = dict(zip(values, carried.values(), strict=True))
        after = {keys[name]: value for name, value in values.items()}
        returned = {name: key for name, key in self._results.items() if key not in carried}
        stage = log.stage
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
        data, log = self._feeds.checked(inputs), Log(self._where)
        if Pictures in map(type, data.values()):
            return None
        try:
            shortcut.steady.run(data, log)
        except (Mismatch, UnsupportedError):
            return None
        return {name: data[key] for name, key in shortcut.outputs.items()}, log

    def report(self) -> Report:
        """What the last run did."""
        log = self._log
        dispatches = [dispatch for stage in log.dispatches for dispatch in stage]
        return Report(log.device, list(log.fallbacks), dispatches, len(self._shaders))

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
        if not isinstance(self._executor, executors.Flows):
            reason = self._no_gpu or f"the session's device is the {self._where[:3].upper()}"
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
            log = Log(self._where, watch=watch)
            self._execute(self._executor, Job(data, carried), NOWHERE, log)
            yield [(program, first[program]) for program in order]
        finally:
            state._lock.release()

    def _say_assumptions(self, log: Log) -> None:
        for message in log.assumptions:
            if message not in self._assumed:
                self._assumed.add(message)
                warnings.warn(message, AssumptionWarning, stacklevel=3)

    def _warn(self, message: str) -> None:
        self._warned = True
        warnings.warn(message, FallbackWarning, stacklevel=3)
