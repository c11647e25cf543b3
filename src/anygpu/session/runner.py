"""A model on one open device, with all the memory that it holds there."""

import functools
import sys
import threading
import weakref
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import onnx_ir

from anygpu.activity import Progress
from anygpu.errors import UnsupportedError
from anygpu.onnx.model import Model
from anygpu.onnx.registry import Custom
from anygpu.onnx.tasks import Key, Task, describe
from anygpu.onnx.trace import as_array, is_implemented
from anygpu.runtime import choice
from anygpu.runtime.device import Device
from anygpu.session import executors, npu
from anygpu.session.destinations import Destinations, as_tensor
from anygpu.session.executors import Executor, Job
from anygpu.session.flow import Settings
from anygpu.session.image_inputs import Pictures
from anygpu.session.imaging import Imaging
from anygpu.session.report import Fallback, Log, listed
from anygpu.session.stage import Stage
from anygpu.session.state import State, copied

Result = tuple[dict[str, Any], Log]


class Loaded(NamedTuple):
    """What a session has that does not depend on a device."""

    model: Model
    imaging: Imaging
    tasks: list[Task]
    results: dict[str, onnx_ir.Value]  # by the outputs' names
    options: Mapping[str, Any]  # for `Device.compile`
    fallback: bool
    operators: Custom


class Request(NamedTuple):
    data: dict[Key, Any]
    carried: Mapping[Key, Key]  # such outputs may come as tensors
    wanted: Destinations
    progress: Progress | None = None


class Runner:
    """`where` is the device's name, or an NPU's. `why_cpu` is the reason, if a GPU was wanted."""

    def __init__(
        self, loaded: Loaded, device: Device, where: str | None = None, why_cpu: str | None = None
    ) -> None:
        self.loaded, self.device, self.why_cpu = loaded, device, why_cpu
        self._states: weakref.WeakSet[State] = weakref.WeakSet()
        self._lock = threading.Lock()
        self.where = where or device.info.id
        self.stage: Stage | None = None  # if one made up the whole of the last run
        model, *_, options, fallback, operators = loaded
        self.settings = Settings(device, model.opsets, options, fallback, operators, model.weights)

        self.executor: Executor | None = None  # unless all runs on the CPU
        if choice.is_npu(self.where):
            handed = npu.open_session(model, self.where, fallback)
            self.executor = executors.Whole(model, self.settings, *handed)
        elif device.info is not choice.CPU:
            self.executor = executors.Flows(model, self.settings, loaded.tasks)
            if not fallback:
                self._check_operators()

    def __del__(self, is_finalizing: Callable[[], bool] = sys.is_finalizing) -> None:
        """The last run that uses it has ended, so its memory goes back to the driver."""
        if hasattr(self, "_states") and (queue := self.device._queue) and not is_finalizing():
            for state in self._states:
                state._drop_shortcut(self)
            vars(self).clear()
            queue.trim()

    def pinned_by(self, state: State) -> None:
        """The state has a shortcut to our programs, which must not keep their weights."""
        with self._lock:
            self._states.add(state)

    def _check_operators(self) -> None:
        nodes = (node for node, _, _ in self.loaded.tasks if node is not None)
        unknown = [
            x
            for x in nodes
            if (x.domain, x.op_type) not in self.settings.operators and not is_implemented(x)
        ]
        if unknown:
            others = [repr(x.op_type)[1:-1] for x in unknown if x.op_type != unknown[0].op_type]
            raise UnsupportedError(
                f"{describe(unknown[0])} cannot run on {self.where}: the operator is not "
                f"implemented{f'; neither is {listed(others)}' if others else ''}"
            )

    def run(self, request: Request) -> Result:
        data, carried, wanted, progress = request
        if self.executor is None:
            return self.run_on_cpu(request, self.why_cpu)
        log = Log(self.where, wanted.tensors, progress=progress)
        try:
            results = self.execute(self.executor, Job(data, carried), wanted, log)
        except UnsupportedError as reason:
            if not self.settings.fallback:
                raise
            return self.run_on_cpu(request, str(reason))
        self.stage = log.stage
        return self._outputs(request, results), log

    def run_on_cpu(self, request: Request, reason: str | None) -> Result:
        data, _, wanted, progress = request
        self.stage = None
        if progress is not None:
            progress.total = progress.done
        inner = Log("cpu", progress=progress)
        arrays = Job({key: as_array(x) for key, x in data.items()}, {})
        results = self.execute(self.cpu, arrays, wanted, inner)
        log = Log("cpu", assumptions=inner.assumptions)
        if reason is not None:
            nodes = (node for node, _, _ in self.loaded.tasks if node is not None)
            log.fallbacks = dict.fromkeys(Fallback(x.name or "", x.op_type, reason) for x in nodes)
        return self._outputs(request, results), log

    def execute(
        self, executor: Executor, job: Job, wanted: Destinations, log: Log
    ) -> dict[Key, Any]:
        if wanted.pictures or Pictures in map(type, job.data.values()):
            results = self.loaded.imaging.run(executor, job, wanted.pictures, log)
            log.stage = None  # its inputs and outputs are not the model's
            return results
        return executor.run(job, log)

    @functools.cached_property
    def cpu(self) -> Executor:
        return executors.on_cpu(self.loaded.model, self.settings, self.loaded.tasks)

    def _outputs(self, request: Request, results: Mapping[Key, Any]) -> dict[str, Any]:
        data, carried, wanted, _ = request
        outputs = {}
        for name, key in self.loaded.results.items():
            x = results[key]
            if x is data.get(key):  # an input that is also an output, and so the caller's own
                x = copied(x)
            if key in wanted.tensors:
                outputs[name] = as_tensor(name, x, wanted.tensors[key], self.device)
            else:
                outputs[name] = x if key in carried else as_array(x)
        return outputs
