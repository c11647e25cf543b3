"""Runs a graph as a tree of stages, loops and CPU calls, which grows as runs reach its parts.

A stage is traced when it is first needed, so it sees real sizes, also those that were read back or
that a CPU call made. A broken guard, such as the other side of an `If`, adds a branch to the tree.
"""

import threading
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import numpy as np
import onnx_ir

from anygpu import activity
from anygpu.errors import InputError, ModelError, UnsupportedError
from anygpu.onnx.agenda import Agenda
from anygpu.onnx.external import ExternalWeights
from anygpu.onnx.formatting import Formatter
from anygpu.onnx.model import weight_array
from anygpu.onnx.nodes import decoded
from anygpu.onnx.registry import Custom
from anygpu.onnx.scores import needs_float32
from anygpu.onnx.tasks import Key, Task, describe, tasks_of
from anygpu.onnx.trace import LOOPS, Dimensions, Surroundings, Tracer, as_array
from anygpu.runtime.device import Device
from anygpu.runtime.program import Mismatch
from anygpu.runtime.tensor import Tensor
from anygpu.session import loops, provider
from anygpu.session.report import Fallback, Log
from anygpu.session.stage import Stage

_MOST_BRANCHES = 32  # of one flow; beyond that the least recently used is dropped

Data = dict[Key, Any]
Step = Callable[[Data, Log], None]


@dataclass(frozen=True)
class Settings:
    device: Device
    opsets: Mapping[str, int]
    options: Mapping[str, Any]  # for `Device.compile`
    fallback: bool
    operators: Custom
    weights: ExternalWeights
    lock: threading.RLock = field(default_factory=threading.RLock)  # guards tracing

    def for_tasks(self, tasks: Sequence[Task]) -> "Settings":
        if self.options.get("precision") == "fp16" and any(
            task.node is not None and needs_float32(task.node) for task in tasks
        ):
            return replace(self, options={**self.options, "precision": "model"})
        return self


class Branch(NamedTuple):
    stage: Stage
    steps: Sequence[Step]
    rest: "Flow | None"


def _fetch(key: Key, data: Data, around: Surroundings) -> Any:
    if key in data:
        return data[key]
    if key in around.constants:
        return around.constants[key].view()  # which shows that its memory is another's
    assert isinstance(key, onnx_ir.Value)
    return decoded(weight_array(key)).view()


class Flow:
    """Computes `results` by `tasks`. Those in `on_host` come as arrays; others may be tensors."""

    def __init__(
        self,
        settings: Settings,
        tasks: Sequence[Task] | Agenda,
        results: Sequence[Key],
        on_host: Collection[Key],
        around: Surroundings,
        state: Mapping[Key, Key] | None = None,
    ) -> None:
        self._agenda = tasks if isinstance(tasks, Agenda) else Agenda.of(tasks)
        self._settings, self._around = settings.for_tasks([*self._agenda.due.values()]), around
        self._results, self._on_host, self._state = results, on_host, state or {}
        self._seen: dict[Key, Dimensions] = {}
        self._branches: list[Branch] = []

    def run(self, data: Data, log: Log) -> list[Any]:
        return self.finish(self.start(data, log), data, log)

    def finish(self, branch: Branch, data: Data, log: Log) -> list[Any]:
        """Run all that follows the first stage."""
        while True:
            stage, steps, rest = branch
            for step in steps:
                with self._settings.weights:
                    step(data, log)
            if rest is None:
                return [data[k] if k in data else self._constant(k, stage) for k in self._results]
            data = {key: data[key] for key in stage.carried if key in data}
            branch = rest.start(data, log)

    def _constant(self, key: Key, stage: Stage) -> Any:
        with self._settings.weights:
            return np.array(_fetch(key, {}, stage.after))

    def start(self, data: Data, log: Log) -> Branch:
        """Run the first stage."""
        activity.check()
        tried: list[Branch] = []
        while True:
            for branch in (branches := self._branches):
                if branch in tried:
                    continue
                try:
                    branch.stage.run(data, log)
                except Mismatch:
                    tried.append(branch)
                    continue
                if branch is not branches[0]:
                    self._promote(branch)
                return branch
            with self._settings.lock:
                if branches is self._branches:  # or else another thread has traced meanwhile
                    with self._settings.weights:
                        branch = self._trace(data)
                    self._promote(branch)
                    break
        branch.stage.run(data, log)
        return branch

    def _promote(self, branch: Branch) -> None:
        with self._settings.lock:
            others = [other for other in self._branches if other is not branch]
            self._branches = [branch, *others][:_MOST_BRANCHES]

    def _dimensions(self, key: Key, shape: tuple[int, ...]) -> Dimensions:
        """Where nothing is declared, an axis is fixed until it has been seen to change."""
        known = self._seen.get(key, self._around.dimensions.get(key, shape))
        if len(known) != len(shape):
            known = shape
        self._seen[key] = [
            None if isinstance(label, int) and label != size else label
            for label, size in zip(known, shape, strict=True)
        ]
        return self._seen[key]

    def _trace(self, data: Data) -> Branch:
        settings, device = self._settings, self._settings.device
        shaped = {k: x.shape for k, x in data.items() if isinstance(x, np.ndarray | Tensor)}
        dimensions = {key: self._dimensions(key, shape) for key, shape in shaped.items()}
        around = replace(self._around, dimensions=dimensions)
        tracer = Tracer(data, around, settings.opsets, device._obstacle, settings.operators)
        tracer.trace(self._agenda)
        left = tracer.rest()
        if not (left.is_empty or tracer.outside or tracer.values or tracer.round.finished):
            raise ModelError("the model's nodes wait for each other")

        makers = [self._maker(task, reason) for task, reason in tracer.outside]
        on_host = {*self._on_host}
        for task, _ in tracer.outside:
            on_host.update(() if _is_loop(task) else task.reads)
        given = (self._results, left.needed(), on_host, self._state)
        stage = Stage(tracer, around, *given, device, settings.options, settings.weights)
        stage.carried += [key for task, _ in tracer.outside for key in task.writes]
        steps = [make(stage.after) for make in makers]
        if left.is_empty:
            return Branch(stage, steps, None)
        results = self._results, self._on_host
        rest = Flow(settings, left, *results, stage.after, self._state)
        return Branch(stage, steps, rest)

    def _maker(self, task: Task, reason: Formatter | str) -> Callable[[Surroundings], Step]:
        if isinstance(reason, Formatter):
            return lambda around: _Format(task, around, reason)
        if task.node is None:
            return lambda around: _Rename(task, around)
        if _is_loop(task):
            return lambda around: _Loop(self._settings, task, around)
        if not self._settings.fallback:
            where = self._settings.device.info.id
            raise UnsupportedError(f"{describe(task.node)} cannot run on {where}: {reason}")
        return lambda around: _CpuCall(self._settings, task, around, reason)


def _is_loop(task: Task) -> bool:
    return task.node is not None and (task.node.domain, task.node.op_type) in LOOPS


@dataclass
class _Rename:
    task: Task
    around: Surroundings

    def __call__(self, data: Data, log: Log) -> None:
        data[self.task.writes[0]] = _fetch(self.task.reads[0], data, self.around)


@dataclass
class _Format:
    task: Task
    around: Surroundings
    formatter: Formatter

    def __call__(self, data: Data, log: Log) -> None:
        node, reads, writes = self.task
        assert node is not None
        # A task lists each value once, however often its node reads it.
        keys = node.inputs if reads[0] in node.inputs else reads
        inputs = [None if x is None else as_array(_fetch(x, data, self.around)) for x in keys]
        try:
            result = self.formatter.run(*inputs)
        except (InputError, ModelError) as error:
            raise type(error)(f"{describe(node)}: {error}") from None
        data.update(zip(writes, result if isinstance(result, tuple) else [result], strict=True))


class _Loop:
    def __init__(self, settings: Settings, task: Task, around: Surroundings) -> None:
        assert task.node is not None
        self._node, self._task, self._around = task.node, task, around
        self._loop = loops.loop_of(task.node, settings.opsets[""])
        body = self._loop.body
        self._body = Flow(settings, tasks_of(body), body.outputs, self._loop.on_host, around)

    def __call__(self, data: Data, log: Log) -> None:
        outer = {key: data[key] for key in self._task.reads if key in data}

        def iterate(arguments: Sequence[Any]) -> list[Any]:
            return self._body.run(
                outer | dict(zip(self._loop.body.inputs, arguments, strict=True)), log
            )

        inputs = [None if x is None else _fetch(x, data, self._around) for x in self._node.inputs]
        data.update(zip(self._task.writes, self._loop.run(inputs, iterate), strict=False))


class _CpuCall:
    """One node on ONNX Runtime or, if that cannot take it, on the NumPy definitions."""

    def __init__(self, settings: Settings, task: Task, around: Surroundings, reason: str) -> None:
        assert task.node is not None
        self._settings, self._task, self._node, self._around = settings, task, task.node, around
        self._fallback = Fallback(task.node.name or "", task.node.op_type, reason)
        self._run: Callable[[dict[Any, Any]], dict[Key, Any]] | None = None

    def _open(self, inputs: dict[Any, Any]) -> Callable[[dict[Any, Any]], dict[Key, Any]]:
        if (self._node.domain, self._node.op_type) in self._settings.operators:
            return self._on_numpy(UnsupportedError("it cannot run on NumPy either"))
        try:
            session, outputs = provider.for_node(self._node, inputs, self._settings.opsets)
        except UnsupportedError as refusal:
            return self._on_numpy(refusal)

        def run(inputs: dict[Any, Any]) -> dict[Key, Any]:
            try:
                results = session.run({key.name: x for key, x in inputs.items()})
            except InputError as error:
                raise InputError(f"{describe(self._node)}: {error}") from None
            return dict(zip(outputs, results, strict=True))

        return run

    def _on_numpy(self, refusal: Exception) -> Callable[[dict[Any, Any]], dict[Key, Any]]:
        outputs = [x for x in self._task.writes if x.uses() or x.is_graph_output()]
        settings = replace(self._settings, device=Device("cpu"), fallback=False)
        flow = Flow(settings, [self._task], outputs, outputs, Surroundings({}, {}, ()))

        def run(inputs: dict[Any, Any]) -> dict[Key, Any]:
            try:
                return dict(zip(outputs, flow.run(inputs, Log("cpu")), strict=True))
            except UnsupportedError:
                reasons = f"{self._fallback.reason}, and {refusal}"
                raise UnsupportedError(f"{describe(self._node)} cannot run: {reasons}") from None

        return run

    def __call__(self, data: Data, log: Log) -> None:
        inputs = {key: as_array(_fetch(key, data, self._around)) for key in self._task.reads}
        self._run = self._run or self._open(inputs)
        data.update(self._run(inputs))
        log.fallbacks[self._fallback] = None
