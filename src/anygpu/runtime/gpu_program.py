"""A program on a GPU: finds the plan for the sizes at hand, and runs it in a leased frame."""

import functools
import threading
from collections import defaultdict
from collections.abc import Callable, Collection, Hashable, Mapping
from typing import Any, NamedTuple

import numpy as np

from anygpu.backends.base import ALIGNMENT, Barrier, Command, Copy, Span, Timestamp
from anygpu.compiler.lower import Layouts, Lowering, weights_of
from anygpu.compiler.optimise import Options, optimise
from anygpu.compiler.plan import Area
from anygpu.ir.dtypes import Array, DType
from anygpu.ir.graph import Graph, Value
from anygpu.ir.sizes import Bindings, Shape, Size, Symbol
from anygpu.kernels.problem import Stored
from anygpu.kernels.registry import Implementation
from anygpu.runtime import tensor
from anygpu.runtime.executable import Executable, Key
from anygpu.runtime.frame import Call, Frame, stage
from anygpu.runtime.program import Data, Outcome, Program
from anygpu.runtime.queue import Queue
from anygpu.runtime.recent import Recent
from anygpu.runtime.rehearsal import Rehearsal
from anygpu.runtime.replay import Levels, Work
from anygpu.runtime.tensor import Tensor

_MOST_CALLS = 256
_RUN = 8  # elements in the widest access that a kernel makes


class _Prepared(NamedTuple):
    call: Call
    kept: dict[str, tuple[DType, tuple[int, ...]]]


def _signature(data: Data) -> Hashable:
    if isinstance(data, Tensor):
        return data.shape, data.dtype, data.strides, data._offset
    return data.shape, data.dtype


class GpuProgram(Program):
    def __init__(
        self,
        queue: Queue,
        graph: Graph,
        outputs: Mapping[str, Value],
        aliases: Mapping[str, str],
        options: Options,
        trusts: Callable[[Implementation], bool],
    ) -> None:
        super().__init__(queue, graph, outputs, aliases)
        self._queue: Queue
        self._backend, self._options, self._trusts = queue.backend, options, trusts
        overwritten = {name: graph.inputs[source] for name, source in aliases.items()}
        self._optimised = optimise(
            outputs, overwritten, self._backend.capabilities, options, trusts
        )
        self._weights = weights_of(self._optimised)
        self._resident: dict[Key, Span] = {
            (Area.WEIGHT, weight): Span(buffer, 0, buffer.size)
            for weight, buffer in queue.resident(list(self._weights.values())).items()
        }
        self.persistent_size = sum(span.size for span in set(self._resident.values()))
        self._scratch = queue.scratch()

        self._lock = threading.Lock()  # guards compiling, not running
        self._executables: dict[Hashable, list[Executable]] = defaultdict(list)
        self._strides: dict[Hashable, Symbol] = {}
        self._prepared: Recent[_Prepared] = Recent(_MOST_CALLS)
        self._frames: list[Frame] = []

    def _layout(self, key: Key, data: Tensor, shape: Shape, bindings: dict[Symbol, int]) -> Stored:
        """Symbolic strides, which say no more than what is needed to load runs of elements."""

        def symbolic(axis: int, number: int) -> Size:
            if number == 1 and axis >= 0:
                return 1
            factor = _RUN if number % _RUN == 0 else 1
            symbol = self._strides.setdefault((key, axis), Symbol(f"stride{axis}"))
            bindings[symbol] = number // factor
            return symbol * factor

        strides = tuple(symbolic(axis, stride) for axis, stride in enumerate(data.strides))
        return Stored(data.dtype, shape, strides, symbolic(-1, data._offset))

    def _layouts(
        self, inputs: Mapping[str, Data], outputs: Mapping[str, Tensor], bindings: dict[Symbol, int]
    ) -> Layouts:
        arguments = [((Area.INPUT, k), x, self._inputs[k].shape) for k, x in inputs.items()]
        arguments += [((Area.OUTPUT, k), x, self._outputs[k][1]) for k, x in outputs.items()]
        return {
            key: self._layout(key, data, shape, bindings)
            for key, data, shape in arguments
            if isinstance(data, Tensor) and not data._dense
        }

    def _lowering(self, bindings: Bindings, layouts: Layouts, tuned: Mapping[str, str]) -> Lowering:
        device = (self._backend.capabilities, self._options, self._trusts)
        return Lowering(self._optimised, self._weights, *device, bindings, layouts, tuned)

    def _executable(
        self, inputs: Mapping[str, Data], outputs: Mapping[str, Tensor], bindings: dict[Symbol, int]
    ) -> Executable:
        layouts = self._layouts(inputs, outputs, bindings)
        variants = self._executables[
            frozenset((k, x.strides, x.offset) for k, x in layouts.items())
        ]
        for executable in variants:
            if executable.first_broken(bindings) is None:
                return executable
        plan = self._lowering(bindings, layouts, self._queue.tuned.known).plan()
        variants.append(Executable(plan, self._backend))
        return variants[-1]

    def _prepare(
        self,
        inputs: Mapping[str, Data],
        outputs: Mapping[str, Tensor],
        kept: Collection[str],
        known: Bindings,
    ) -> _Prepared:
        bindings = self._bind(inputs, outputs, known)
        with self._lock:
            executable = self._executable(inputs, outputs, bindings)
        made = {
            name: (dtype, self._output_shape(name, bindings))
            for name, (dtype, _) in self._outputs.items()
            if name not in outputs and name not in self._aliases
        }
        arrays = {
            k: (x.dtype, x.shape)
            for k, x in inputs.items()
            if not isinstance(x, Tensor) and (Area.INPUT, k) in executable.read
        }
        staged_in, input_bytes = stage(arrays, executable.parameter_bytes)
        staged_out, output_bytes = stage({k: made[k] for k in made if k not in kept}, ALIGNMENT)
        scratch, numbers = executable.numbers(bindings)
        call = Call(executable, scratch, numbers, staged_in, staged_out, input_bytes, output_bytes)
        return _Prepared(call, {name: made[name] for name in kept})

    def _lease(self, call: Call) -> Frame:
        try:
            frame = self._frames.pop()
        except IndexError:
            return Frame(self._backend, call.input_bytes, call.output_bytes)
        if frame.fits(call):
            return frame
        needs = max(call.input_bytes, frame.input_bytes), max(call.output_bytes, frame.output_bytes)
        return Frame(self._backend, *needs)

    def _spans(
        self, call: Call, inputs: Mapping[str, Data], outputs: Mapping[str, Tensor]
    ) -> dict[Key, Span]:
        scratch = self._scratch.at_least(call.scratch)
        spans: dict[Key, Span] = {(Area.SCRATCH, None): Span(scratch, 0, 0)}
        if outputs or len(call.inputs) < len(inputs):
            self._check_tensors(inputs, outputs)
            for area, arguments in ((Area.INPUT, inputs), (Area.OUTPUT, outputs)):
                spans |= {
                    (area, k): x._span() for k, x in arguments.items() if isinstance(x, Tensor)
                }
        return spans

    def _scratch_size(self, inputs: Mapping[str, Tensor], outputs: Mapping[str, Tensor]) -> int:
        return self._prepare(inputs, outputs, (), {}).call.scratch

    def _work(
        self, inputs: Mapping[str, Tensor], outputs: Mapping[str, Tensor], scratch: Span | None
    ) -> Work:
        """A run for a command list, on tensors that have been checked."""
        call = self._prepare(inputs, outputs, (), {}).call
        buffer, start, _ = scratch or Span(self._scratch.at_least(call.scratch), 0, 0)
        scratch = Span(buffer, start, call.scratch)
        spans = self._resident | {(Area.SCRATCH, None): scratch}
        for area, tensors in ((Area.INPUT, inputs), (Area.OUTPUT, outputs)):
            spans |= {(area, name): x._span() for name, x in tensors.items()}
        executable = call.executable

        def encode(parameters: Span, status: Span) -> tuple[Levels, Array]:
            return executable.encode(
                call.numbers, spans | {(Area.STATUS, None): status}, parameters
            )

        encode(scratch, scratch)  # so that what the device cannot bind is refused now
        written = [*outputs.values(), *(inputs[source] for source in self._aliases.values())]
        reads, writes = ([x._range() for x in tensors] for tensors in (inputs.values(), written))
        return Work(
            reads, [*writes, scratch], encode, executable.parameter_bytes, executable.checks
        )

    def execute(
        self,
        inputs: Mapping[str, Data],
        outputs: Mapping[str, Tensor],
        kept: Collection[str],
        known: Bindings,
    ) -> Outcome:
        key = (
            *inputs,
            *map(_signature, inputs.values()),
            *outputs,
            *map(_signature, outputs.values()),
            tuple(kept),
            *known.values(),
        )
        prepared = self._prepared.get(key)
        if prepared is None:
            prepared = self._prepared.put(key, self._prepare(inputs, outputs, kept, known))
        call = prepared.call
        tensors = dict(outputs)
        for name, (dtype, shape) in prepared.kept.items():
            tensors[name] = tensor.empty(self._queue, shape, dtype)

        # A frame whose run is interrupted is not reused, since the device may still be writing it.
        frame, spans = self._lease(call), self._spans(call, inputs, tensors)
        results: dict[str, Data] = {
            **frame.finish(call, frame.load(call, inputs, self._resident, spans))
        }
        self._frames.append(frame)

        if len(results) < len(self._outputs):
            results |= tensors | {name: inputs[source] for name, source in self._aliases.items()}
            results = {name: results[name] for name in self._outputs}
        return Outcome(results, call.executable.dispatches, call.executable.shaders)

    def rehearsal(self, inputs: Mapping[str, Data], known: Bindings) -> Rehearsal:
        """For the profiler and the tuner. Each of their runs overwrites an aliased input."""
        bindings = self._bind(inputs, {}, known)
        tensors = {}
        for name, data in inputs.items():
            if not isinstance(data, Tensor):
                array, data = data, tensor.empty(self._queue, data.shape, data.dtype)
                data._fill(array)
            tensors[name] = data
        outputs = {
            name: tensor.empty(self._queue, self._output_shape(name, bindings), dtype)
            for name, (dtype, _) in self._outputs.items()
            if name not in self._aliases
        }
        spans = dict(self._resident)
        for area, arguments in ((Area.INPUT, tensors), (Area.OUTPUT, outputs)):
            spans |= {(area, name): x._span() for name, x in arguments.items()}
        with self._lock:
            layouts = self._layouts(tensors, outputs, bindings)
        lowering = functools.partial(self._lowering, bindings, layouts)
        return Rehearsal(self._queue, lowering, spans, outputs)

    def forget_plans(self) -> None:
        """Later runs choose their kernels again, as the tuner has left them."""
        with self._lock:
            self._executables.clear()
            self._prepared = Recent(_MOST_CALLS)

    def time(self, inputs: Mapping[str, Any], repeats: int = 10) -> float:
        def repeated(work: list[Command]) -> list[Command]:
            return [Timestamp(), *[*work, Barrier()] * repeats, Timestamp()]

        start, end = self._timestamps(inputs, {}, repeated)
        return (end - start) / repeats

    def _timestamps(
        self,
        inputs: Mapping[str, Any],
        known: Bindings,
        arrange: Callable[[list[Command]], list[Command]],
    ) -> list[float]:
        """Run once, then run the dispatches as `arrange` has them, and read its timestamps."""
        given = {k: x if isinstance(x, Tensor) else np.asarray(x) for k, x in inputs.items()}
        kept = [name for name in self._outputs if name not in self._aliases]
        call, shapes = self._prepare(given, {}, kept, known)
        tensors = {
            k: tensor.empty(self._queue, shape, dtype) for k, (dtype, shape) in shapes.items()
        }
        frame, spans = self._lease(call), self._spans(call, given, tensors)
        frame.finish(call, frame.load(call, given, self._resident, spans))
        commands, _ = frame.commands(call, self._resident | spans)
        recording = self._backend.record(arrange([x for x in commands if not isinstance(x, Copy)]))
        self._backend.wait(self._backend.submit(recording))
        self._frames.append(frame)
        return recording.timestamps()
