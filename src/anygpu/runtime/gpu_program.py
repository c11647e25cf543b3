"""A program on a GPU: finds the plan for the sizes at hand, and runs it in a leased frame."""

import copy
import dataclasses
import functools
import threading
import weakref
from collections import defaultdict
from collections.abc import Callable, Collection, Hashable, Mapping
from contextlib import AbstractContextManager, nullcontext
from typing import Any, NamedTuple

from anygpu.backends.base import ALIGNMENT, Barrier, Command, Span, Timestamp
from anygpu.compiler.lower import Layouts, Lowering, weights_of
from anygpu.compiler.optimise import Options, optimise
from anygpu.compiler.plan import Area, Weight
from anygpu.ir import sizes
from anygpu.ir.dtypes import Array, DType, native
from anygpu.ir.graph import Graph, Value
from anygpu.ir.guards import Guards
from anygpu.ir.sizes import Bindings, Shape, Size, Symbol
from anygpu.kernels.problem import Stored
from anygpu.kernels.registry import Implementation
from anygpu.runtime import tensor
from anygpu.runtime.executable import SCRATCH, STATUS, Executable, Key, Located
from anygpu.runtime.fence import Overflow
from anygpu.runtime.frame import Call, Frame, stage
from anygpu.runtime.program import Data, Mismatch, Outcome, Program
from anygpu.runtime.queue import Queue
from anygpu.runtime.recent import Recent
from anygpu.runtime.rehearsal import Rehearsal
from anygpu.runtime.replay import Levels, Work
from anygpu.runtime.tensor import Tensor
from anygpu.runtime.vetting import WrongVariants
from anygpu.runtime.widening import Widening

_MOST_CALLS = 256
_MOST_PLANS = 64  # a kernel may need one for each size
_RUN = 8  # elements in the widest access that a kernel makes


class _Prepared(NamedTuple):
    call: Call
    kept: dict[str, tuple[DType, tuple[int, ...]]]
    bindings: Bindings


def _signature(data: Data) -> Hashable:
    if isinstance(data, Tensor):
        return data.shape, data.dtype, data.strides, data._offset, data._stored
    return data.shape, data.dtype


def _spans(inputs: Mapping[str, Data], outputs: Mapping[str, Tensor]) -> dict[Key, Span]:
    return {
        (area, name): x._span()
        for area, arguments in ((Area.INPUT, inputs), (Area.OUTPUT, outputs))
        for name, x in arguments.items()
        if isinstance(x, Tensor)
    }


class GpuProgram(Program):
    # Widening reads the constants again, and they may lie in a file that has changed since.
    reading_weights: AbstractContextManager[None] = nullcontext()

    def __init__(
        self,
        queue: Queue,
        graph: Graph,
        outputs: Mapping[str, Value],
        aliases: Mapping[str, str],
        options: Options,
        trusts: Callable[[Implementation], bool],
        wrong: WrongVariants = lambda _: (),
    ) -> None:
        queue.backend.check()
        super().__init__(queue, graph, outputs, aliases)
        self._queue: Queue
        if queue.backend.precompiled is not None:
            options = dataclasses.replace(options, hinted=False)
        self._backend, self._options, self._trusts = queue.backend, options, trusts
        self._wrong = wrong
        overwritten = {name: graph.inputs[source] for name, source in aliases.items()}
        optimised = optimise(outputs, overwritten, self._backend.capabilities, options, trusts)
        self._widening = Widening(optimised, options)
        self._watches_inputs, self._is_pinned = options.precision == "fp16", False
        self._scratch = queue.scratch()

        self._lock = threading.Lock()  # guards compiling, not running
        self._strides: dict[Hashable, Symbol] = {}
        self._prepared: Recent[_Prepared] = Recent(_MOST_CALLS)
        self._frames: list[Frame] = []
        self._weights: dict[Value, Weight] = {}
        self._resident: dict[Key, Span] = {}
        self._load()
        queue.add_keeper(self)

    def _load(self) -> None:
        """Take up the graph as it is now widened. Runs in flight may still read the old weights."""
        optimised = self._widening.optimised
        weights = weights_of(optimised)
        weights |= {k: x for k, x in self._weights.items() if x.dtype == weights[k].dtype}
        new = [x for x in weights.values() if (Area.WEIGHT, x) not in self._resident]
        with self.reading_weights:
            buffers = self._queue.resident(new)
        self._resident = self._resident | {
            (Area.WEIGHT, weight): Span(buffer, 0, buffer.size)
            for weight, buffer in buffers.items()
        }
        self._optimised, self._weights = optimised, weights
        self.persistent_size = sum(span.size for span in set(self._resident.values()))
        self._executables: dict[Hashable, list[Executable]] = defaultdict(list)
        self._settle({})

    @property
    def has_outgrown_an_output(self) -> bool:
        """Whether a value has overflowed that a caller's tensor holds in float16 for float32."""
        return self._widening.has_outgrown_an_output

    def widens(self, overflow: Overflow) -> bool:
        """Whether another run would store the value in float32."""
        assert overflow.value is not None
        with self._lock, self.reading_weights:
            is_ours = self._widening.learn_from_overflow(overflow.value)
            self._reload()
        return is_ours

    def _reload(self) -> None:
        if self._optimised is not self._widening.optimised and not self._is_pinned:
            self._load()

    def watch(self, inputs: Mapping[str, Data]) -> None:
        """Under `fp16`, inputs that are very small keep what follows from them in float32."""
        if self._watches_inputs and (small := self._widening.small_inputs(inputs)):
            if self._is_pinned:
                raise Mismatch("an input is smaller than those before")
            with self._lock, self.reading_weights:
                self._widening.learn_from_inputs(small)
                self._reload()

    def release(self) -> None:
        self._frames.clear()

    def _settle(self, layouts: Layouts) -> None:
        """Start what depends on the resident memory, and so is not shared with a pinned copy."""
        self._identity, self._pinned_layouts = object(), layouts
        self._located = weakref.WeakKeyDictionary[Executable, Located]()
        self._usual = self._variants({})

    def pin(self, inputs: Mapping[str, Tensor], outputs: Mapping[str, Tensor]) -> "GpuProgram":
        """This program without some arguments, which then cost a run no more than weights do.

        They must be contiguous, and include every aliased input. Each run must be told the values
        of the symbols in the inputs' shapes.
        """
        self._check_tensors(inputs, outputs)
        pinned = copy.copy(self)
        pinned._inputs = {k: x for k, x in self._inputs.items() if k not in inputs}
        written = {*outputs, *self._aliases}
        pinned._outputs = {k: x for k, x in self._outputs.items() if k not in written}
        pinned._aliases, pinned._is_pinned = {}, True
        pinned._resident = self._resident | _spans(inputs, outputs)

        guards = Guards()
        guards.conditions = dict(self._conditions)
        for name, target in outputs.items():
            for size, actual in zip(self._outputs[name][1], target.shape, strict=True):
                guards.require_equal(size, actual, f"output {name!r} must fit {target}")
        pinned._first_broken = guards.checker()
        with self._lock:
            pinned._settle(self._layouts(inputs, outputs, {}))
        return pinned

    def _layout(self, key: Key, data: Tensor, shape: Shape, bindings: dict[Symbol, int]) -> Stored:
        """Symbolic strides, which say no more than what is needed to load runs of elements."""
        narrowed = data._stored != data.dtype
        if data._contiguous and not data._offset:
            return Stored(data._stored, shape, sizes.dense_strides(shape), narrowed=narrowed)

        def symbolic(axis: int, number: int) -> Size:
            if number == 1 and axis >= 0:
                return 1
            factor = _RUN if number % _RUN == 0 else 1
            symbol = self._strides.setdefault((key, axis), Symbol(f"stride{axis}"))
            bindings[symbol] = number // factor
            return symbol * factor

        strides = tuple(symbolic(axis, stride) for axis, stride in enumerate(data.strides))
        return Stored(data._stored, shape, strides, symbolic(-1, data._offset), narrowed)

    def _layouts(
        self, inputs: Mapping[str, Data], outputs: Mapping[str, Tensor], bindings: dict[Symbol, int]
    ) -> Layouts:
        layouts = {}
        for name, data in inputs.items():
            if isinstance(data, Tensor) and not data._dense:
                key = (Area.INPUT, name)
                layouts[key] = self._layout(key, data, self._inputs[name].shape, bindings)
        for name, data in outputs.items():
            if not data._dense:
                key = (Area.OUTPUT, name)
                layouts[key] = self._layout(key, data, self._outputs[name][1], bindings)
        return layouts

    def _lowering(self, bindings: Bindings, layouts: Layouts, tuned: Mapping[str, str]) -> Lowering:
        device = (self._backend.capabilities, self._options, self._trusts)
        layouts = {**self._pinned_layouts, **layouts}
        choosing = (tuned, self._backend.precompiled)
        return Lowering(self._optimised, self._weights, *device, bindings, layouts, *choosing)

    def _variants(self, layouts: Layouts) -> list[Executable]:
        items = (*self._pinned_layouts.items(), *layouts.items())
        return self._executables[frozenset((k, x.dtype, x.strides, x.offset) for k, x in items)]

    def _executable(
        self, inputs: Mapping[str, Data], outputs: Mapping[str, Tensor], bindings: dict[Symbol, int]
    ) -> Executable:
        layouts = self._layouts(inputs, outputs, bindings)
        variants = self._variants(layouts) if layouts else self._usual
        for executable in variants:
            if executable.first_broken(bindings) is None:
                break
        else:
            lowering = self._lowering(bindings, layouts, self._queue.tuned.known)
            executable = Executable(self._backend, *self._queue.vetting.plan(lowering, self._wrong))
            variants.append(executable)
        if executable is not variants[0]:  # the next sizes will probably be near these
            variants.remove(executable)
            variants.insert(0, executable)
            del variants[_MOST_PLANS:]
        if executable not in self._located:
            self._located[executable] = executable.locate(self._resident)
        return executable

    def _prepare(
        self,
        inputs: Mapping[str, Data],
        outputs: Mapping[str, Tensor],
        kept: Collection[str],
        known: Bindings,
    ) -> _Prepared:
        self._backend.check()
        bindings = self._bind(inputs, outputs, known)
        with self._lock:
            self._reload()
            executable = self._executable(inputs, outputs, bindings)
            fixed = self._located[executable]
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
        numbers = executable.numbers(bindings)
        call = Call(executable, numbers, fixed, staged_in, staged_out, input_bytes, output_bytes)
        return _Prepared(call, {name: made[name] for name in kept}, bindings)

    def _lease(self, call: Call) -> Frame:
        try:
            frame = self._frames.pop()
        except IndexError:
            return Frame(self._backend, call.input_bytes, call.output_bytes)
        if frame.fits(call):
            return frame
        needs = max(call.input_bytes, frame.input_bytes), max(call.output_bytes, frame.output_bytes)
        del frame  # so that its memory can serve
        return Frame(self._backend, *needs)

    def _scratch_size(self, inputs: Mapping[str, Tensor], outputs: Mapping[str, Tensor]) -> int:
        return self._prepare(inputs, outputs, (), {}).call.numbers.scratch

    def _work(
        self, inputs: Mapping[str, Tensor], outputs: Mapping[str, Tensor], scratch: Span | None
    ) -> Work:
        """A run for a command list, on tensors that have been checked."""
        call = self._prepare(inputs, outputs, (), {}).call
        buffer, start, _ = scratch or Span(self._scratch.at_least(call.numbers.scratch), 0, 0)
        scratch = Span(buffer, start, call.numbers.scratch)
        spans = self._resident | {SCRATCH: scratch} | _spans(inputs, outputs)
        executable = call.executable

        def encode(parameters: Span, status: Span) -> tuple[Levels, Array]:
            return executable.encode(call.numbers, spans | {STATUS: status}, parameters)

        encode(scratch, scratch)  # so that what the device cannot bind is refused now
        written = [*outputs.values(), *(inputs[source] for source in self._aliases.values())]
        reads, writes = ([x._range() for x in tensors] for tensors in (inputs.values(), written))
        failure = self._failure(executable)
        return Work(reads, [*writes, scratch], encode, executable.parameter_bytes, failure)

    def _failure(self, executable: Executable) -> Callable[[int], str] | None:
        """What a caller has recorded cannot be repeated here, but the next recording learns."""
        checks, widening = executable.checks, self._widening

        def failure(status: int) -> str:
            check = checks[status - 1]
            if check.is_overflow and widening.learn_from_overflow(check.value):
                return f"{check.message}. Dispatch or prepare it again: it is now kept in float32"
            return check.message

        return failure if checks else None

    def execute(
        self,
        inputs: Mapping[str, Data],
        outputs: Mapping[str, Tensor],
        kept: Collection[str],
        known: Bindings,
    ) -> Outcome:
        self.watch(inputs)
        while True:
            try:
                return self._execute(inputs, outputs, kept, known)
            except Overflow as overflow:
                # Only the caller knows whether the inputs that have been overwritten still serve.
                if self._is_pinned or not self.widens(overflow) or self._aliases:
                    raise

    def _execute(
        self,
        inputs: Mapping[str, Data],
        outputs: Mapping[str, Tensor],
        kept: Collection[str],
        known: Bindings,
    ) -> Outcome:
        key = (
            self._identity,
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
        spans = _spans(inputs, tensors) if tensors or len(call.inputs) < len(inputs) else {}
        if spans:
            self._check_tensors(inputs, tensors)

        # A frame whose run is interrupted is not reused, since the device may still be writing it.
        frame, scratch = self._lease(call), self._scratch.at_least(call.numbers.scratch)
        results: dict[str, Data] = frame.run(call, inputs, scratch, spans)
        self._frames.append(frame)

        if len(results) < len(self._outputs):
            results |= tensors | {name: inputs[source] for name, source in self._aliases.items()}
            results = {name: results[name] for name in self._outputs}
        executable = call.executable
        return Outcome(results, executable.dispatches, executable.shaders, prepared.bindings)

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
        spans = self._resident | _spans(tensors, outputs)
        with self._lock:
            layouts = self._layouts(tensors, outputs, bindings)
        lowering = functools.partial(self._lowering, bindings, layouts)
        return Rehearsal(self._queue, lowering, spans, outputs, self._wrong)

    def forget_plans(self) -> None:
        """Later runs choose their kernels again, as the tuner has left them."""
        with self._lock:
            for variants in self._executables.values():
                variants.clear()
            self._located.clear()
            self._prepared.clear()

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
        given = {k: x if isinstance(x, Tensor) else native(x) for k, x in inputs.items()}
        kept = [name for name in self._outputs if name not in self._aliases]
        call, shapes, _ = self._prepare(given, {}, kept, known)
        tensors = {
            k: tensor.empty(self._queue, shape, dtype) for k, (dtype, shape) in shapes.items()
        }
        # Held here, since the shared scratch may be replaced while the recording still uses it.
        scratch, frame = self._scratch.at_least(call.numbers.scratch), self._lease(call)
        self._check_tensors(given, tensors)
        frame.run(call, given, scratch, _spans(given, tensors))
        recording = self._backend.record(arrange(frame.dispatches()))
        self._backend.wait(self._backend.submit(recording))
        self._frames.append(frame)
        return recording.timestamps()
