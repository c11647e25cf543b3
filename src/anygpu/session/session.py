"""`Session`: a model on a device."""

import contextlib
import copy
import functools
import os
import threading
import warnings
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

from anygpu import activity, files
from anygpu.activity import Callback, Progress
from anygpu.backends.precompiled import Location
from anygpu.background import Background, Pending
from anygpu.errors import AssumptionWarning, FallbackWarning, InputError, OutOfMemoryError
from anygpu.images.delivery import paths_in
from anygpu.images.format import ImageFormat
from anygpu.images.imaging import Formats, Imaging
from anygpu.images.inputs import Pictures
from anygpu.images.jobs import Job
from anygpu.images.picture import size_of
from anygpu.images.placement import Placement, place
from anygpu.ir.graph import Value
from anygpu.kernels.custom.metacommand import Metacommand
from anygpu.module.interface import ModelInfo, TensorInfo
from anygpu.onnx.files import Packed, Source
from anygpu.onnx.loading import LoadedModel
from anygpu.onnx.registry import custom_operators
from anygpu.runtime.device.device import Device, options_of
from anygpu.runtime.fence import FailedCheck
from anygpu.runtime.plans import waiting_for_the_best
from anygpu.session import pickling, samples, stateful
from anygpu.session.binding import Binding, Outputs
from anygpu.session.destinations import NOWHERE, Destinations, destinations_of
from anygpu.session.feeds import Feeds
from anygpu.session.interpreter import Settings
from anygpu.session.ranges import Coverage
from anygpu.session.recovery import Supervisor, Wanted
from anygpu.session.report import Log, Report, ShaderCount, explain
from anygpu.session.runner import Loaded, Request
from anygpu.session.snapshots import anchored, snapshot_input
from anygpu.session.state import State

if TYPE_CHECKING:
    from anygpu.runtime.profiling.profile import DispatchTime


def _counter(progress: Callback | None) -> Progress:
    if progress is not None and not callable(progress):
        raise InputError(f"progress must be a function of (done, total), not {progress!r}")
    return Progress(progress)


def cancelled_by(cancel: threading.Event) -> contextlib.AbstractContextManager[None]:
    if not hasattr(cancel, "is_set"):
        raise InputError(f"cancel must be a threading.Event, not {cancel!r}")
    return activity.cancelled_by(cancel.is_set)


class Session:
    """Runs an ONNX model. It is thread-safe, can be pickled, and is a context manager.

    Args:
        model: A path, an `hf://` address, bytes or an `onnx.ModelProto`.
        device: A `Device`, a name that `Device` takes, or `"npu"`.
        precision: `"model"`, or `"fp16"` to run a float32 model in float16 where that is safe.
        fallback: Whether to use the CPU, with a warning, for what the device cannot run, and when
            the device is lost or out of memory. If false, those raise errors.
        metacommands: False allows only the portable kernels. A list adds your own.
        operators: Functions that implement ONNX operators, by names like `com.example::Scale`.
            Each takes a node's inputs as values, and its attributes as keyword-only parameters.
        images: One `ImageFormat` for all pictures, or one for each input or output name.
        output_images: An `ImageFormat` for the outputs alone.
        sizes: Fixed values for named dimensions, such as `{"height": 640}`.
        batch: A fixed size for the open batch axes: those marked `DATA_BATCH`, or else the first.
        shaders: A folder from `anygpu precompile`.

    Attributes:
        info: The model's `ModelInfo`.
        inputs: A `TensorInfo` for each required input.
        outputs: A `TensorInfo` for each output.
        metadata: The model's own keys and values.
    """

    _is_strict = False
    _uses_onnxruntime = True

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
        output_images: ImageFormat | None = None,
        sizes: Mapping[str, int] | None = None,
        batch: int | None = None,
        shaders: Location | None = None,
    ) -> None:
        if not isinstance(device, Device):
            wanted: Wanted = {"spec": device, "shaders": shaders and os.path.abspath(shaders)}
        elif shaders is None:
            wanted = device
        else:
            raise InputError("the device is open already, so give `shaders` to `Device`")
        self._load(
            model,
            wanted,
            precision=precision,
            fallback=fallback,
            metacommands=metacommands,
            operators=operators,
            images=images,
            output_images=output_images,
            sizes=sizes,
            batch=batch,
        )
        if reason := self._supervisor.runner().why_cpu:
            self._warn("cpu", f"running on the CPU, because {reason}")

    def _load(self, source: "Source | Packed", device: Wanted, **options: Any) -> None:
        """All but opening the device."""
        before = set(vars(self))
        options = {k: dict(x) if isinstance(x, Mapping) else x for k, x in options.items()}
        options["metacommands"] = copy.copy(options["metacommands"])
        compiling = options_of(options["precision"], options["metacommands"])
        operators = custom_operators(options["operators"]) if options["operators"] else {}
        model = LoadedModel(source, options["sizes"], options["batch"])
        imaging = Imaging(model, options["images"], options["output_images"], operators)
        interface, fallback = model.interface, options["fallback"]
        self.info: ModelInfo = interface.info
        required = (interface.inputs[name] for name in interface.required)
        self.inputs: tuple[TensorInfo, ...] = (*map(imaging.described, required),)
        self.outputs: tuple[TensorInfo, ...] = (*map(imaging.described, interface.outputs),)
        self.metadata: dict[str, str] = dict(interface.metadata)

        self._model, self._names = model, dict.fromkeys(info.name for info in interface.outputs)
        settings = Settings(model, compiling, fallback, operators, self._uses_onnxruntime)
        self._loaded = Loaded(settings, imaging, Background())
        self._supervisor = Supervisor(self._loaded, device, fallback and not self._is_strict)
        self._wanted, self._options = device, options
        self._feeds = Feeds(interface, imaging.inputs)
        self._background = Background()
        self._unwritten: list[Path] = []  # the destinations of runs in the background
        self._shaders = ShaderCount()
        self._last: Log | None = None
        self._warned: set[str] = set()  # of fallbacks from each device, and of each assumption
        self._own = {"_own", *vars(self)} - before

    def __getstate__(self) -> dict[str, Any]:
        """The model with its weights, the arguments, and whatever a subclass has added."""
        state = pickling.dump(self._model.files, self._wanted, self._options)
        return state | {"attributes": {k: x for k, x in vars(self).items() if k not in self._own}}

    def __setstate__(self, state: dict[str, Any]) -> None:
        """The device opens on first use: a pool's worker cannot report an error before its task."""
        model, device, options = pickling.load(state)
        self._load(model, device, **options)
        vars(self).update(state["attributes"])

    @property
    def device(self) -> Device:
        """The device in use. It changes after a device is lost."""
        return self._supervisor.device()

    def close(self) -> None:
        """Wait for the runs in the background, and give the device's memory back.

        Later runs raise InputError. Tensors and states keep their values.
        """
        self._background.close()
        self._loaded.compiling.close()
        self._supervisor.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def run(
        self,
        inputs: Mapping[str, Any],
        state: State | None = None,
        *,
        outputs: Mapping[str, Any] | None = None,
        progress: Callback | None = None,
        cancel: threading.Event | None = None,
    ) -> dict[str, Any]:
        """Run the model, and return its outputs by name, in the model's order.

        Args:
            inputs: An array, a `Tensor`, a picture or a list of pictures for each input.
            state: Supplies the inputs that it carries, and keeps the matching outputs.
            outputs: Destinations for outputs that should not be arrays: `"tensor"` (it stays on the
                device), `"image"` (Pillow), `"pixels"` (uint8), a `Tensor`, `VideoFrame` or path.
            progress: Called with the number of finished tiles or pictures, and their total.
            cancel: Once this event is set, the run raises `CancelledError`.
        """
        if cancel is not None:
            with cancelled_by(cancel):
                return self.run(inputs, state, outputs=outputs, progress=progress)
        wanted = NOWHERE if outputs is None else destinations_of(outputs, self._names)
        counter = None if progress is None else _counter(progress)
        supervisor, feeds = self._supervisor, self._feeds
        try:
            if state is None:
                _, (results, log) = supervisor.run(Request(feeds(inputs), {}, wanted, counter))
            else:
                results, log = stateful.run(supervisor, feeds, inputs, state, wanted)
        except MemoryError as error:
            raise OutOfMemoryError(f"out of memory on the host: {error}") from None
        self._note(log)
        if counter is not None:
            counter.finish()
        return results

    def _note(self, log: Log) -> None:
        log.stage, log.targets, log.queued = None, NOWHERE.tensors, None  # which would keep memory
        self._last = log
        if not log.shaders <= self._shaders.counted:
            self._shaders.add(log)
        if log.fallbacks and log.device not in self._warned:
            details = "Session.report() has the details"
            self._warn(log.device, f"{explain(list(log.fallbacks))}. {details}.", depth=4)
        if log.assumptions:
            self._say_assumptions(log, depth=5)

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

        Runs are made in the order of these calls. Arrays, frames and files may be reused at once.
        """
        self._feeds.check_kind(inputs)
        unwritten = {*self._unwritten}
        copies = {k: snapshot_input(self._feeds, k, x, unwritten) for k, x in inputs.items()}
        wanted = anchored(outputs)
        destinations = wanted.values() if isinstance(wanted, dict) else ()
        paths = [files.resolved(path) for x in destinations for path in paths_in(x)]
        future = self._background.start(
            lambda: self.run(copies, state, outputs=wanted, progress=progress, cancel=cancel)
        )
        if paths:
            self._unwritten += paths
            future.add_done_callback(lambda _: [*map(self._unwritten.remove, paths)])
        return future

    def prepare(
        self,
        sizes: samples.Sizes | Sequence[samples.Sizes] | None = None,
        *,
        outputs: Mapping[str, str] | None = None,
        progress: Callback | None = None,
        cancel: threading.Event | None = None,
    ) -> None:
        """Import, compile and upload now, so that the first run at these sizes is fast.

        Args:
            sizes: A number for each open dimension, or a shape for an input, or (width, height) for
                a picture. A `range` in place of a number prepares each size in it. Can be a list.
            outputs: The kinds of destination that `run` will get, such as `"image"`.
            progress: Called with the number of finished steps, and the total known so far.
            cancel: Once this event is set, the call raises `CancelledError`.
        """
        rounds = samples.rounds_of(sizes, self.inputs)
        wanted, counter = samples.destinations(outputs, self._names), _counter(progress)
        counter.expect(len(rounds))
        with cancelled_by(cancel or threading.Event()), activity.counting_pipelines(counter):
            for each in rounds:
                each.run(functools.partial(self._warm_up, wanted))
                counter.step()

    def _warm_up(self, wanted: Destinations, inputs: dict[str, Any], coverage: Coverage) -> None:
        request = Request(self._feeds(inputs), {}, wanted, watch=coverage.watch(inputs))
        with waiting_for_the_best(), contextlib.suppress(FailedCheck):  # the values are made up
            _, (_, log) = self._supervisor.run(request)
            self._shaders.add(log)

    def prepare_async(
        self,
        sizes: samples.Sizes | Sequence[samples.Sizes] | None = None,
        *,
        outputs: Mapping[str, str] | None = None,
        progress: Callback | None = None,
        cancel: threading.Event | None = None,
    ) -> Pending[None]:
        """`prepare` in the background. Later calls of `run_async` follow it."""
        sizes, outputs = copy.deepcopy(sizes), copy.copy(outputs)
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
            destinations_of(outputs, self._names)
        binding = Binding(self, state, outputs)
        if inputs is not None:
            self._feeds.check_kind(inputs)
            for name, value in inputs.items():
                binding[name] = value
        return binding

    def preprocess(self, inputs: Mapping[str, Any]) -> dict[str, Any]:
        """Some or all of the inputs as the model would see them: pictures become arrays."""
        self._feeds.check_kind(inputs)
        runner, arrays = self._supervisor.runner(), {}
        executor, log = runner.interpreter or runner.cpu, Log(runner.where)
        for name, given in inputs.items():
            arrays[name] = data = self._feeds.one(name, given)
            if isinstance(data, Pictures):
                job = self._loaded.imaging.converted(executor, Job({name: data}, {}), log)
                (arrays[name],) = executor.convert(job.before[0], job.data, log).values()
        self._say_assumptions(log)
        return arrays

    def placement(self, picture: Any, input: str | None = None) -> Placement:
        """Where a picture, or one of a size (width, height), goes in an image input."""
        names = [info.name for info in self.inputs if info.kind == "image"]
        names = names or [info.name for info in self.inputs]
        if input is None and len(names) != 1:
            raise InputError(f"say which input the picture is for, among {names}")
        self._feeds.check_known([name := input or names[0]])
        feeder = self._loaded.imaging.inputs[name].feeder
        return place(size_of(picture), feeder.convention)

    def report(self) -> Report:
        """What the last run did."""
        log = self._last or Log(self._supervisor.where())
        dispatches = [dispatch for stage in log.dispatches for dispatch in stage]
        return Report(log.device, list(log.fallbacks), dispatches, len(self._shaders))

    def profile(
        self, inputs: Mapping[str, Any], state: State | None = None
    ) -> "list[DispatchTime]":
        """The time and the work of each dispatch of a run. `state` is left as it was."""
        from anygpu.session.profiling import captures, profile_all

        with stateful.lock_of(state := State({}) if state is None else state, self._feeds, inputs):
            return profile_all(captures(self._supervisor.runner(), self._feeds, inputs, state))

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
        from anygpu.session.profiling import captures, tune_all

        with stateful.lock_of(state := State({}) if state is None else state, self._feeds, inputs):
            run = captures(self._supervisor.runner(), self._feeds, inputs, state)
            tune_all(run, progress or (lambda done, total: None))

    def _say_assumptions(self, log: Log, depth: int = 4) -> None:
        for message in log.assumptions:
            self._warn(message, message, AssumptionWarning, depth)

    def _warn(
        self, topic: str, message: str, kind: type[Warning] = FallbackWarning, depth: int = 3
    ) -> None:
        if topic not in self._warned:
            self._warned.add(topic)
            warnings.warn(message, kind, stacklevel=depth)


class StrictSession(Session):
    """For front ends, which must see it when the device is lost or out of memory."""

    _is_strict = True


class NumpySession(Session):
    """For a few integers that the host needs, in a process that may not import ONNX Runtime."""

    _uses_onnxruntime = False

    def __init__(self, model: Any) -> None:
        super().__init__(model, "cpu")
