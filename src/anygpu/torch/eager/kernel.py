"""Runs one lowered operator. A call at new sizes binds a program that its family has compiled."""

import contextlib
import functools
import math
from typing import Any, NamedTuple

from torch import SymInt

from anygpu.errors import InputError, UnsupportedError
from anygpu.ir.graph import Value
from anygpu.ir.sizes import dense_strides
from anygpu.lru import LruCache
from anygpu.runtime.program import Mismatch
from anygpu.torch.eager import families
from anygpu.torch.eager.arguments import Arguments, ArgumentTracer
from anygpu.torch.eager.decompose import without_kernel
from anygpu.torch.eager.fallback import check_devices, on_cpu
from anygpu.torch.eager.families import Needs, Pattern, Sizing
from anygpu.torch.eager.operator import Finish, Lowered, LoweredOperator, strides_of
from anygpu.torch.lowerings.registry import COMPOSITES, OpLowering
from anygpu.torch.runtime import memory
from anygpu.torch.schemas import Operator
from anygpu.torch.tracing.routine import Compiled, Routine
from anygpu.torch.tracing.trace import CallTrace, Layout

# Of one operator.
_MOST_PLANS = 4096
_MOST_PROGRAMS = 1024
_MOST_VARIANTS = 16  # of one program, which differ in their guards
# With more sets of fixed sizes than this, they are not a model's, and will keep changing.
_MOST_FIXED, _MOST_FIXED_IF_TILED = 12, 96

# The driver takes up to a second over a pipeline for fixed sizes, so only large calls get one.
_SMALLEST_SPECIALISED = 1 << 18  # elements of all operands
_SIZE_BITS, _SIZE_BITS_IF_TILED = 1, 3


class _Plan(NamedTuple):
    routine: Routine
    finish: Finish


class _Refusal(NamedTuple):
    reason: str
    is_invalid: bool  # PyTorch's decompositions check less than its CPU kernels do


class _Program(NamedTuple):
    compiled: Compiled
    places: list[int]
    finish: Finish
    is_checked: bool  # whether PyTorch would accept any call that its guards do, with such results


def _roots(trace: CallTrace, lowered: Lowered) -> list[Value]:
    return [*(x for x, _ in lowered.results), *trace.overwritten.values()]


class _NewCall:
    """A call at sizes that have no plan yet."""

    def __init__(
        self, op: LoweredOperator, call: Arguments, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> None:
        self._op, self._call, self._args, self._kwargs = op, call, args, kwargs
        self.pattern = Pattern(call.key)
        self._layouts = [*map(Layout.of, call.tensors)]

    @functools.cached_property
    def _expected(self) -> list[Any] | None:
        check_devices(self._op.op, (self._args, self._kwargs))
        return self._op.expected(self._args, self._kwargs)

    def _traced(self, sizing: Sizing) -> tuple[CallTrace, Lowered]:
        symbolic, examples = sizing.symbolic(self.pattern.sizes)
        op, expected = self._op, self._expected
        tracer = ArgumentTracer(op.lowering, symbolic)
        tracer.trace.guards.examples.update(examples)
        values = list(map(tracer.traced, self._args, op.positional))
        named = {name: tracer.traced(x, op.roles[name]) for name, x in self._kwargs.items()}
        return tracer.trace, op.lower(tracer.trace, values, named, expected)

    def needs(self) -> Needs:
        given = self.pattern.sizes
        with contextlib.suppress(Exception):
            return Needs.of(_roots(*self._traced(families.any_size(given))))
        needs = Needs.of(_roots(*self._traced(families.as_given(given))))
        return needs._replace(fixed=frozenset(map(families.symbol_name, range(len(given)))))

    def _is_checked(self, compiled: Compiled, places: list[int]) -> bool:
        if self._expected is None:
            return True
        numbers = (x[0] for x in self._call.key if type(x) is tuple and x[1] is SymInt)
        seen = {size for x in self._call.tensors for size in x.size()}
        likes = [self._expected[place] for place in places]
        has_usual_strides = all(
            x.numel() and dense_strides(tuple(x.shape), order) == strides_of(x)
            for x, (_, _, order) in zip(likes, compiled.results, strict=True)
        )
        return has_usual_strides and not self._op.has_limits and seen.issuperset(numbers)

    def compiled(self, sizing: Sizing, is_tiled: bool, is_general: bool) -> _Program:
        trace, (results, places, finish) = self._traced(sizing)
        elements = sum(math.prod(layout.shape) for layout in self._layouts)
        compiled = Compiled(
            trace,
            results,
            specialised=is_tiled and not is_general and elements >= _SMALLEST_SPECIALISED,
            size_bits=_SIZE_BITS_IF_TILED if is_tiled else _SIZE_BITS,
        )
        return _Program(compiled, places, finish, self._is_checked(compiled, places))

    def bound(self, program: _Program, sizing: Sizing) -> _Plan:
        """Raises Mismatch if the program is not for these sizes."""
        likes = None
        if not program.is_checked and (expected := self._expected) is not None:
            likes = [(expected[i].shape, strides_of(expected[i])) for i in program.places]
        bindings = sizing.bindings(self.pattern.sizes)
        return _Plan(Routine(program.compiled, self._layouts, bindings, likes), program.finish)


class EagerKernel(LoweredOperator):
    """What the dispatcher calls for `op`."""

    def __init__(self, op: Operator, lowering: OpLowering, *, in_place: bool = False) -> None:
        super().__init__(op, lowering, in_place=in_place)
        self._prepare = lowering.prepare
        self._plans: dict[object, _Plan | _Refusal] = {}
        self._needs: LruCache[Needs] = LruCache(_MOST_PROGRAMS)
        self._programs: LruCache[list[_Program]] = LruCache(_MOST_PROGRAMS)
        self._fixed: set[frozenset[int]] = set()

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if self._prepare is not None:
            args = self._prepare(*args)
        call = Arguments()
        call.add(args, self.positional)
        if kwargs:
            call.key += kwargs
            call.add(kwargs.values(), map(self.roles.__getitem__, kwargs))
        plan = self._plans.get(key := tuple(call.key))
        if plan is None:
            if len(self._plans) >= _MOST_PLANS:
                self._plans = {}
            plan = self._plans[key] = self._plan(call, args, kwargs)
        if isinstance(plan, _Plan):
            return plan.finish(plan.routine(call.tensors, call.numbers, call.generator), args)
        if plan.is_invalid and self.op not in COMPOSITES:
            return on_cpu(self.op, args, kwargs, plan.reason)
        return without_kernel(self.op, args, kwargs, plan.reason)

    def _plan(
        self, arguments: Arguments, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> _Plan | _Refusal:
        try:
            call = _NewCall(self, arguments, *memory.with_true_shapes((args, kwargs)))
            key, given = call.pattern.key, call.pattern.sizes
            needs = self._needs.get(key) or self._needs.put(key, call.needs())
            is_general = not self._may_fix(sizing := needs.sizing(given), needs)
            if is_general:
                sizing = needs.sizing(given, is_general=True)
            # A lowering may need a size fixed, and only the exact call says what is wrong with it.
            with contextlib.suppress(UnsupportedError, InputError, TypeError):
                return self._bound(call, sizing, needs.is_tiled, is_general)
            return self._bound(call, families.as_given(given), needs.is_tiled, is_general)
        except (UnsupportedError, InputError) as error:
            return _Refusal(str(error), isinstance(error, InputError))

    def _may_fix(self, sizing: Sizing, needs: Needs) -> bool:
        if len(self._fixed) < (_MOST_FIXED_IF_TILED if needs.is_tiled else _MOST_FIXED):
            self._fixed.add(frozenset(sizing.fixed))
        return frozenset(sizing.fixed) in self._fixed

    def _bound(self, call: _NewCall, sizing: Sizing, is_tiled: bool, is_general: bool) -> _Plan:
        programs = self._programs.get(key := (call.pattern.key, sizing)) or []
        for program in programs:
            with contextlib.suppress(Mismatch):
                return call.bound(program, sizing)
        program = call.compiled(sizing, is_tiled, is_general)
        self._programs.put(key, [program, *programs][:_MOST_VARIANTS])
        return call.bound(program, sizing)
