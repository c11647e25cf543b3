"""A model on one open device, with all the memory that it holds there."""

import functools
import sys
import threading
import weakref
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from anygpu.activity import Progress
from anygpu.background import Background
from anygpu.errors import UnsupportedError
from anygpu.images.imaging import Imaging
from anygpu.images.inputs import Pictures
from anygpu.images.jobs import Job
from anygpu.module.module import Key
from anygpu.runtime.device import choice
from anygpu.runtime.device.device import Device
from anygpu.runtime.memory.tensor import Tensor, as_array
from anygpu.session.destinations import Destinations, as_tensor
from anygpu.session.interpreter import Interpreter, Settings
from anygpu.session.report import Fallback, Log, Watch, listed
from anygpu.session.stages import LoadedStage
from anygpu.session.state import State, copied

Result = tuple[dict[str, Any], Log]


class Loaded(NamedTuple):
    """What each of a session's runners starts from."""

    settings: Settings
    imaging: Imaging
    compiling: Background  # makes the plans that runs do not wait for


class Request(NamedTuple):
    data: dict[Key, Any]
    carried: Mapping[str, str]  # such outputs may come as tensors
    wanted: Destinations
    progress: Progress | None = None
    watch: Watch | None = None


class Runner:
    """`where` is the device's name, or an NPU's. `why_cpu` is the reason, if a GPU was wanted."""

    def __init__(
        self, loaded: Loaded, device: Device, where: str | None = None, why_cpu: str | None = None
    ) -> None:
        self.settings, self._imaging, compiling = loaded
        self.device, self.why_cpu, self.where = device, why_cpu, where or device.info.id
        self.gpu = None if device._queue is None else device._queue.backend
        self._names = [info.name for info in self.settings.model.interface.outputs]
        self._states: weakref.WeakSet[State] = weakref.WeakSet()
        self._lock = threading.Lock()
        self.stage: LoadedStage | None = None  # if one made up the whole of the last run

        self.interpreter: Interpreter | None = None  # unless all runs on the CPU
        if choice.is_npu(self.where):
            from anygpu.session.cpu import npu, whole

            handed = npu.open_session(
                self.settings.model.parsed(), self.where, self.settings.fallback
            )
            self.interpreter = whole.OnOnnxRuntime(self.settings, *handed)
        elif device.info is not choice.CPU:
            if not self.settings.fallback:
                self._check_operators()
            self.interpreter = Interpreter(self.settings, device, compiling)

    def __del__(self, is_finalizing: Callable[[], bool] = sys.is_finalizing) -> None:
        """The last run that uses it has ended, so its memory goes back to the driver."""
        if hasattr(self, "_states") and (queue := self.device._queue) and not is_finalizing():
            for state in self._states:
                state._unbind(self)
            vars(self).clear()
            queue.trim()

    def bound_by(self, state: State) -> None:
        """The state is bound to one of our programs, and must not keep its weights alive."""
        with self._lock:
            self._states.add(state)

    def _check_operators(self) -> None:
        unimplemented = self.settings.model.interface.unimplemented
        if unknown := [name for name in unimplemented if name not in self.settings.operators]:
            others = [repr(op_type)[1:-1] for _, op_type in unknown if op_type != unknown[0][1]]
            raise UnsupportedError(
                f"{unimplemented[unknown[0]]} cannot run on {self.where}: the operator is not "
                f"implemented{f'; neither is {listed(others)}' if others else ''}"
            )

    def run(self, request: Request, reason: str | None = None) -> Result:
        """With a `reason`, it runs on the CPU."""
        data, carried, wanted, progress, watch = request
        results = None
        if self.interpreter is not None and reason is None:
            log = Log(self.where, wanted.tensors, progress=progress, watch=watch)
            try:
                if wanted.pictures or Pictures in map(type, data.values()):
                    results = self.with_pictures(self.interpreter, Job(data, carried), wanted, log)
                else:
                    results = self.interpreter.run(Job(data, carried), log)
            except UnsupportedError as error:
                if not self.settings.fallback:
                    raise
                reason = str(error)
        if results is None:
            results, log = self._run_on_cpu(request, reason or self.why_cpu)
        self.stage, outputs = log.stage, {}
        for name in self._names:
            x = results[name]
            if x is data.get(name):  # an input that is also an output, and so the caller's own
                x = copied(x)
            if name in wanted.tensors:
                x = as_tensor(name, x, wanted.tensors[name], self.device)
            elif isinstance(x, Tensor) and name not in carried:
                x = x.numpy()
            outputs[name] = x
        return outputs, log

    def _run_on_cpu(self, request: Request, reason: str | None) -> tuple[dict[Key, Any], Log]:
        data, _, wanted, progress, _ = request
        self.stage = None
        if progress is not None:
            progress.total = progress.done
        inner = Log("cpu", progress=progress)
        arrays = Job({key: as_array(x) for key, x in data.items()}, {})
        results = self.with_pictures(self.cpu, arrays, wanted, inner)
        log = Log("cpu", assumptions=inner.assumptions)
        if reason is not None:
            nodes = (node for node, _, _ in self.settings.model.parsed().tasks if node is not None)
            log.fallbacks = dict.fromkeys(Fallback(x.name or "", x.op_type, reason) for x in nodes)
        return results, log

    def with_pictures(
        self, interpreter: Interpreter, job: Job, wanted: Destinations, log: Log
    ) -> dict[Key, Any]:
        results = self._imaging.run(interpreter, job, wanted.pictures, log)
        log.stage = None  # its inputs and outputs are not the model's
        return results

    @functools.cached_property
    def cpu(self) -> Interpreter:
        from anygpu.session.cpu.whole import on_cpu

        return on_cpu(self.settings)
