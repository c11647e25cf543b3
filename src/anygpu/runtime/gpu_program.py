"""A program on a GPU: binds a plan to a run's arguments, and submits it."""

import math
from collections.abc import Callable, Collection, Hashable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from anygpu.backends.base import ALIGNMENT, Span
from anygpu.ir import dtypes
from anygpu.ir.dtypes import DType, native
from anygpu.module.expressions import Bindings, Conditions, Place
from anygpu.module.function import Function, Input
from anygpu.module.plan import NOT_OURS, Layout, stride_symbol
from anygpu.runtime.encoding import Invocation, encode
from anygpu.runtime.fence import Overflow
from anygpu.runtime.memory import tensor
from anygpu.runtime.memory.tensor import Tensor
from anygpu.runtime.plan import BoundPlan, Located, Staged, locate_all
from anygpu.runtime.plans import Owner, Plans
from anygpu.runtime.profiling.timing import TimedRun
from anygpu.runtime.program import NOTHING, Data, Mismatch, Outcome, Program, bind_symbols
from anygpu.runtime.queue import Queue
from anygpu.runtime.submission import Submission

if TYPE_CHECKING:
    from anygpu.compiler.compilation import Compilation

_MOST_BOUND = 256
_RUN = 8  # elements in the widest access that a kernel makes
SMALL_INPUT = 2.0**-6  # and so many times smaller than any before it
_PROBES = (0, 3, 5, 2, 6, 1, 4)  # sevenths of an input


def strided_layout(
    argument: int, stored: DType, strides: Sequence[int], offset: int, bindings: dict[str, int]
) -> Layout:
    """It says no more about the strides than is needed to load runs of elements."""
    factors = []
    for axis, number in enumerate((*strides, offset)):
        if number == 1 and axis < len(strides):
            factors.append(0)
        else:
            factors.append(factor := _RUN if number % _RUN == 0 else 1)
            bindings[stride_symbol(argument, axis)] = number // factor
    return Layout(argument, stored, tuple(factors))


def _layout(argument: int, data: Tensor, bindings: dict[str, int]) -> Layout:
    if data._contiguous and not data._offset:
        return Layout(argument, data._stored, ())
    return strided_layout(argument, data._stored, data.strides, data._offset, bindings)


def _stage(
    arrays: Mapping[str, tuple[DType, tuple[int, ...]]], numbers: Mapping[str, int], start: int
) -> tuple[dict[str, Staged], int]:
    staged = {}
    for name, (dtype, shape) in arrays.items():
        size = math.prod(shape) * dtype.itemsize
        staged[name] = Staged(numbers[name], start, size, dtype, shape)
        start += -(-size // ALIGNMENT) * ALIGNMENT
    return staged, start


def _magnitude_below(array: Any, limit: float) -> float:
    """Its largest magnitude if that is below the limit, or else 0. One look is enough for most."""
    count = array.size
    for at in _PROBES if count else ():
        if not abs(array.item(count * at // 7)) < limit:
            return 0
    size = float(max(array.max(), -array.min())) if count else 0
    return size if size < limit else 0


class BindGroup:
    """Tensors that are checked and located once, and then cost a run no more than weights do.

    They must include every aliased input. It does not keep them alive.
    """

    def __init__(
        self, program: "GpuProgram", inputs: Mapping[str, Tensor], outputs: Mapping[str, Tensor]
    ) -> None:
        program._check_tensors(inputs, outputs)
        signature = program._signature
        self.bindings = bind_symbols({k: signature.inputs[k] for k in inputs}, inputs, {})
        self.other_inputs: dict[str, Input] = {
            name: x for name, x in signature.inputs.items() if name not in inputs
        }
        self.other_outputs = [name for name in program._outputs if name not in outputs]
        self.sizes: set[tuple[Place, int]] = {
            pair
            for name, target in outputs.items()
            for pair in zip(signature.outputs[name].shape, target.shape, strict=True)
        }
        tensors = program._tensors(inputs, outputs)
        self.layouts = [_layout(n, x, self.bindings) for n, x in tensors.items() if not x._dense]
        table = np.zeros(len(signature.inputs) + len(program._outputs) + 1, np.int64)
        spans = {number: x._span() for number, x in tensors.items()}
        self.located = Located(table, locate_all(program._queue.backend, spans, table))


class Pending(NamedTuple):
    """A run that has been submitted. Its `tensors` may be given to later runs at once."""

    plan: BoundPlan
    submission: Submission
    tensors: dict[str, Data]


class GpuProgram(Program):
    def __init__(
        self,
        queue: Queue,
        function: Function,
        compile: Callable[[], "Compilation"],
        owner: Owner | None = None,
    ) -> None:
        """`compile` gives the compiler's side of the function, and is called only if need be."""
        queue.backend.check()
        super().__init__(queue, function.signature)
        self._queue: Queue
        self._inputs, self._outputs = function.signature.arguments()
        self._plans = Plans(queue, function, compile, owner or Owner())
        self._scratch = queue.scratch()
        self._bound: dict[Hashable, BoundPlan] = {}
        self._idle: list[Submission] = []
        queue.add_keeper(self)

    @classmethod
    def of(
        cls, queue: Queue, compilation: "Compilation", owner: Owner | None = None
    ) -> "GpuProgram":
        program = cls(queue, compilation.function, lambda: compilation, owner)
        program._plans.compilation()
        return program

    @property
    def persistent_size(self) -> int:  # type: ignore[override]
        return sum(buffer.size for buffer in self._plans.weights.values())

    def release(self) -> None:
        self._idle.clear()

    def forget_plans(self) -> None:
        """Later runs choose their kernels again, as the tuner has left them."""
        self._plans.forget()
        self._bound = {}

    def widens(self, overflow: Overflow) -> bool:
        """Whether another run would store the value in float32."""
        number = NOT_OURS if overflow.value is None else overflow.value
        is_ours = self._plans.learn(lambda x: x.learn_from_overflow(number))
        self._bound = {}
        return is_ours

    def watch(self, inputs: Mapping[str, Data]) -> None:
        """Under `fp16`, inputs that are very small keep what follows from them in float32."""
        if (smallest := self._plans.function.smallest) is None:
            return
        found = {}
        for name, x in inputs.items():
            is_watched = isinstance(x, np.ndarray) and x.dtype == dtypes.float32
            if is_watched and (size := _magnitude_below(x, smallest.get(name, 1) * SMALL_INPUT)):
                found[name] = size
        if found:
            self._plans.learn(lambda x: x.learn_from_inputs(found))
            self._bound = {}

    def _tensors(
        self, inputs: Mapping[str, Data], outputs: Mapping[str, Tensor]
    ) -> dict[int, Tensor]:
        """By their numbers as arguments."""
        tensors = {self._inputs[k]: x for k, x in inputs.items() if isinstance(x, Tensor)}
        return tensors | {self._outputs[name]: x for name, x in outputs.items()}

    def _arguments(
        self,
        inputs: Mapping[str, Data],
        outputs: Mapping[str, Tensor],
        known: Bindings,
        group: BindGroup | None = None,
    ) -> tuple[dict[str, int], list[int], tuple[Layout, ...]]:
        """The symbols' values, the signature's sizes, and the tensors that are not dense."""
        if group is None:
            (bindings, sizes), layouts = self._check(inputs, outputs, known), []
        else:
            if any(known.get(name, size) != size for name, size in group.bindings.items()):
                raise Mismatch("a size differs from that of a bound tensor")
            bindings, sizes = self._check(
                inputs, outputs, {**known, **group.bindings}, group.other_inputs
            )
            if any(sizes[place] != size for place, size in group.sizes):
                raise Mismatch("an output no longer fits its bound tensor")
            layouts = list(group.layouts)
        for number, x in self._tensors(inputs, outputs).items():
            if not x._dense:
                layouts.append(_layout(number, x, bindings))
        return bindings, sizes, tuple(sorted(layouts))

    def bind(
        self,
        inputs: Mapping[str, Data],
        outputs: Mapping[str, Tensor],
        kept: Collection[str] = (),
        known: Bindings = NOTHING,
        group: BindGroup | None = None,
    ) -> BoundPlan:
        """For any arguments of these forms. Outputs that are not given or `kept` are arrays."""
        self._queue.backend.check()
        bindings, sizes, layouts = self._arguments(inputs, outputs, known, group)
        loaded, is_best = self._plans.find(bindings, layouts)
        plan = BoundPlan(loaded, bindings, group.located if group else None)
        plan.is_best = is_best
        made = {
            name: (self._signature.outputs[name].dtype, self._output_shape(name, sizes))
            for name in (self._outputs if group is None else group.other_outputs)
            if name not in outputs
        }
        arrays = {
            name: (x.dtype, x.shape)
            for name, x in inputs.items()
            if not isinstance(x, Tensor) and self._inputs[name] in loaded.plan.read
        }
        plan.kept = {name: made.pop(name) for name in kept}
        plan.inputs, plan.input_bytes = _stage(arrays, self._inputs, plan.input_bytes)
        plan.outputs, plan.output_bytes = _stage(made, self._outputs, plan.output_bytes)
        return plan

    def bind_sizes(self, bindings: Bindings, layouts: tuple[Layout, ...]) -> BoundPlan:
        """For a caller that has checked its tensors, and knows the symbols' values."""
        self._queue.backend.check()
        return BoundPlan(self._plans.find(bindings, layouts)[0], bindings)

    def submit(
        self,
        inputs: Mapping[str, Data],
        outputs: Mapping[str, Tensor] = NOTHING,
        kept: Collection[str] = (),
        known: Bindings = NOTHING,
        group: BindGroup | None = None,
        lends: bool = True,
    ) -> Pending:
        """Start a run, without waiting for it. The arrays may be changed at once."""
        if self._plans.function.smallest is not None:
            self.watch(inputs)
        key: list[Hashable] = [group, *kept, None, *known.values()]
        has_tensors = bool(outputs or kept)
        for name, x in (*inputs.items(), *outputs.items()):
            if isinstance(x, Tensor):
                has_tensors = True
                key += name, x.shape, x.dtype, x.strides, x._offset, x._stored
            else:
                key += name, x.shape, x.dtype
        bound = self._bound
        if (plan := bound.get(signature := (len(inputs), *key))) is None:
            plan = self.bind(inputs, outputs, kept, known, group)
            if plan.is_best:
                if len(bound) >= _MOST_BOUND:
                    bound = self._bound = dict(list(bound.items())[_MOST_BOUND // 2 :])
                bound[signature] = plan

        tensors: dict[str, Any] = {}
        spans: dict[int, Span] = {}
        if has_tensors:
            tensors.update(outputs)
            for name, (dtype, shape) in plan.kept.items():
                tensors[name] = tensor.empty(self._queue, shape, dtype)
            self._check_tensors(inputs, tensors)
            spans = {number: x._span() for number, x in self._tensors(inputs, tensors).items()}
            tensors |= {k: inputs[x] for k, x in self._signature.aliases.items() if x in inputs}

        # One whose run is interrupted is not used again, since the device may still be writing it.
        try:
            submission = self._idle.pop()
        except IndexError:
            submission = Submission(self._queue.backend, plan.input_bytes, plan.output_bytes)
        if plan.input_bytes > submission.input_bytes or plan.output_bytes > submission.output_bytes:
            room = (
                max(plan.input_bytes, submission.input_bytes),
                max(plan.output_bytes, submission.output_bytes),
            )
            del submission  # so that its memory can serve
            submission = Submission(self._queue.backend, *room)
        scratch = self._scratch.buffer
        if scratch is None or scratch.size < plan.scratch:
            del scratch
            scratch = self._scratch.at_least(plan.scratch)
        submission.start(plan, inputs, spans, scratch, lends)
        return Pending(plan, submission, tensors)

    def retire(self, pending: Pending) -> None:
        """Once its submission has been waited for, and its arrays are no longer needed."""
        self._idle.append(pending.submission)

    def execute(
        self,
        inputs: Mapping[str, Data],
        outputs: Mapping[str, Tensor],
        kept: Collection[str],
        known: Bindings,
        group: BindGroup | None = None,
    ) -> Outcome:
        while True:
            try:
                plan, submission, tensors = self.submit(inputs, outputs, kept, known, group)
                results: dict[str, Any] = submission.wait()
                break
            except Overflow as overflow:
                # Only the caller knows whether the inputs that have been overwritten still serve.
                if not self.widens(overflow) or self._signature.aliases:
                    raise
        self._idle.append(submission)
        if tensors:
            results |= tensors
            results = {name: results[name] for name in self._signature.outputs if name in results}
        return Outcome(results, plan.loaded.infos, plan.loaded.shaders, plan.bindings)

    def served(self, bindings: Bindings) -> Sequence[Conditions]:
        plan = self._plans.find(bindings, ())[0].plan
        return plan.required, plan.preferred

    def _scratch_size(self, inputs: Mapping[str, Tensor], outputs: Mapping[str, Tensor]) -> int:
        return self.bind(inputs, outputs).scratch

    def invocation(
        self,
        inputs: Mapping[str, Tensor],
        outputs: Mapping[str, Tensor],
        scratch: Span | None = None,
    ) -> Invocation:
        """A run for a list of commands, on tensors that have been checked."""
        plan = self.bind(inputs, outputs)
        buffer, start, _ = scratch or Span(self._scratch.at_least(plan.scratch), 0, 0)
        spans = {number: x._span() for number, x in self._tensors(inputs, outputs).items()}
        run = Invocation(plan, spans, scratch := Span(buffer, start, plan.scratch))
        # So that what the device cannot bind is refused now.
        encode([run], Span(buffer, 0, plan.loaded.parameter_bytes), [scratch])
        return run

    def on_device(
        self, inputs: Mapping[str, Data], known: Bindings
    ) -> tuple[dict[str, Tensor], dict[str, Tensor]]:
        """Tensors for all the inputs and outputs of a run."""
        _, sizes = self._check(inputs, {}, known)
        tensors = {}
        for name, data in inputs.items():
            if not isinstance(data, Tensor):
                array, data = data, tensor.empty(self._queue, data.shape, data.dtype)
                data._fill(array)
            tensors[name] = data
        declared: Sequence[tuple[str, Any]] = [
            (x, self._signature.outputs[x].dtype) for x in self._outputs
        ]
        return tensors, {
            name: tensor.empty(self._queue, self._output_shape(name, sizes), dtype)
            for name, dtype in declared
        }

    def time(self, inputs: Mapping[str, Any], repeats: int = 10) -> float:
        given = {k: x if isinstance(x, Tensor) else native(x) for k, x in inputs.items()}
        tensors, outputs = self.on_device(given, {})
        self.submit(tensors, outputs).submission.wait()  # which raises a check that fails
        return TimedRun(self._queue, self.invocation(tensors, outputs)).once(repeats)
