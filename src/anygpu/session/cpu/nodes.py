"""Single nodes that follow a stage on the host."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

from anygpu.errors import InputError, ModelError, UnsupportedError
from anygpu.module.module import Key
from anygpu.onnx.formatting import Formatter
from anygpu.onnx.stages import BlockImporter, Frontend, ImportedStage
from anygpu.onnx.tasks import Operand, Task, describe
from anygpu.onnx.trace import Surroundings
from anygpu.runtime.device.device import Device
from anygpu.runtime.memory.tensor import as_array
from anygpu.session.cpu import provider
from anygpu.session.report import Fallback, Log

Data = dict[Key, Any]
Values = dict[Any, Any]  # by the front end's operands
OnNumpy = Callable[[BlockImporter], Callable[[Data], list[Any]]]


def _format(task: Task, formatter: Formatter, inputs: Values) -> Values:
    node, reads, writes = task
    assert node is not None
    # A task lists each value once, however often its node reads it.
    operands = node.inputs if reads[0] in node.inputs else reads
    try:
        result = formatter.run(*map(inputs.get, operands))
    except (InputError, ModelError) as error:
        raise type(error)(f"{describe(node)}: {error}") from None
    return dict(zip(writes, result if isinstance(result, tuple) else [result], strict=True))


class _CpuCall:
    """One node on ONNX Runtime or, if that cannot take it, on the NumPy definitions."""

    def __init__(self, frontend: Frontend, task: Task, reason: str, on_numpy: OnNumpy) -> None:
        assert task.node is not None
        self._frontend, self._task, self._node, self._numpy = frontend, task, task.node, on_numpy
        self.fallback = Fallback(task.node.name or "", task.node.op_type, reason)
        self._run: Callable[[Values], Values] | None = None

    def _open(self, inputs: Values) -> Callable[[Values], Values]:
        if (self._node.domain, self._node.op_type) in self._frontend.operators:
            return self._on_numpy(UnsupportedError("it cannot run on NumPy either"))
        try:
            session, outputs = provider.for_node(self._node, inputs, self._frontend.opsets)
        except UnsupportedError as refusal:
            return self._on_numpy(refusal)

        def run(inputs: Values) -> Values:
            try:
                results = session.run({operand.name: x for operand, x in inputs.items()})
            except InputError as error:
                raise InputError(f"{describe(self._node)}: {error}") from None
            return dict(zip(outputs, results, strict=True))

        return run

    def _on_numpy(self, refusal: Exception) -> Callable[[Values], Values]:
        outputs = [x for x in self._task.writes if x.uses() or x.is_graph_output()]
        frontend = replace(self._frontend, obstacle=Device("cpu")._obstacle, refuses="cpu")
        block = self._numpy(
            BlockImporter(frontend, [self._task], outputs, outputs, Surroundings({}, {}, ()))
        )

        def run(inputs: Values) -> Values:
            try:
                results = block({frontend.keys.of(operand): x for operand, x in inputs.items()})
            except UnsupportedError:
                reasons = f"{self.fallback.reason}, and {refusal}"
                raise UnsupportedError(f"{describe(self._node)} cannot run: {reasons}") from None
            return dict(zip(outputs, results, strict=True))

        return run

    def __call__(self, inputs: Values) -> Values:
        self._run = self._run or self._open(inputs)
        return self._run(inputs)


def host_step(
    stage: ImportedStage, number: int, fetch: Callable[[Key, Data], Any], on_numpy: OnNumpy
) -> Callable[[Data, Log], None]:
    (task, reason), key_of = stage.host_nodes[number], stage.frontend.keys.of
    keys: dict[Operand, Key] = {x: key_of(x) for x in (*task.reads, *task.writes)}
    call = _CpuCall(stage.frontend, task, reason, on_numpy) if isinstance(reason, str) else None

    def step(data: Data, log: Log) -> None:
        inputs = {x: as_array(fetch(keys[x], data)) for x in task.reads}
        if call is not None:
            results, log.fallbacks[call.fallback] = call(inputs), None
        else:
            assert isinstance(reason, Formatter)
            results = _format(task, reason, inputs)
        data.update({keys[x]: result for x, result in results.items()})

    return step
