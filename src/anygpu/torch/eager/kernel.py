"""Runs one lowered operator. Its first call with given types, sizes and strides makes a plan."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map

from anygpu import ops
from anygpu.compiler.passes.orders import Orders, row_major
from anygpu.errors import InputError, UnsupportedError
from anygpu.ir.graph import Value, walk
from anygpu.kernels.problem import Order
from anygpu.lru import LruCache
from anygpu.ops import convolution, matrix, views
from anygpu.torch.dtypes import ours
from anygpu.torch.eager.arguments import Arguments, ArgumentTracer
from anygpu.torch.eager.decompose import without_kernel
from anygpu.torch.eager.fallback import check_devices, on_cpu
from anygpu.torch.lowerings.registry import COMPOSITES, OpLowering
from anygpu.torch.runtime import memory
from anygpu.torch.schemas import Operator
from anygpu.torch.tracing.routine import Compiled, Routine
from anygpu.torch.tracing.trace import CallTrace, Layout, order_of

_MOST_PLANS = 1024  # of one operator

# The driver takes up to a second over a pipeline for fixed sizes, so most plans share general ones.
# A few gain enough from their own: large products and windows, which divide many indices.
_SMALLEST_SPECIALISED = 1 << 18  # elements of all operands
_MOST_SPECIALISED = 64  # of one operator; with more, its sizes will keep changing
_INDEX_HEAVY = (matrix.MATMUL, convolution.CONV, views.WINDOWS)

Finish = Callable[[list[Tensor], tuple[Any, ...]], Any]
Results = list[tuple[Value, Order]]
Strides = list[tuple[int, ...]]


class EagerPlan(NamedTuple):
    routine: Routine | None
    finish: Finish  # makes what the operator returns of the new tensors and its arguments
    obstacle: str = ""  # why there is no routine
    is_invalid: bool = False  # PyTorch's decompositions check less than its CPU kernels do


def _as_meta(x: Any) -> Any:
    if isinstance(x, Tensor):
        return torch.empty_strided(x.shape, x.stride(), dtype=x.dtype, device="meta")
    if isinstance(x, torch.device):
        return torch.device("meta")
    return None if isinstance(x, torch._C.Generator) else x


def _first_argument(results: list[Tensor], args: tuple[Any, ...]) -> Any:
    return args[0]


def _shaped_like(lowered: Any) -> Finish:
    if isinstance(lowered, Value):
        return lambda results, _: results[0]
    if lowered is None:
        return lambda *_: None
    kind, present = type(lowered), [x is not None for x in lowered]
    return lambda results, _: kind(results.pop(0) if x else None for x in present)


def _results(
    lowered: list[Value | None], expected: list[Any] | None
) -> tuple[Results, Strides | None]:
    """Each result in its type with the order of its axes, and the strides that PyTorch expects."""
    if expected is None:
        orders = Orders()
        return [(x, orders[x]) for x in lowered if x is not None], None
    results, strides = [], []
    for x, like in zip(lowered, expected, strict=False):
        if x is not None:
            if like is None or x.shape != like.shape:
                raise UnsupportedError(f"its lowering gives {x}, where PyTorch expects {like}")
            like = like if memory.is_dense(like) else like.contiguous()
            order = row_major(x.rank) if like.is_contiguous() else order_of(like.stride())
            results.append((ops.cast(x, ours(like.dtype)), order))
            strides.append(like.stride())
    return results, strides


class EagerKernel:
    """What the dispatcher calls for `op`. With `in_place`, the first argument takes the result."""

    def __init__(self, op: Operator, lowering: OpLowering, *, in_place: bool = False) -> None:
        self.op, self.lowering, self._in_place = op, lowering, in_place
        self._returns_first = any(x.alias_info for x in op._schema.returns)
        self.varies = {x.name: lowering.varies(x.name) for x in op._schema.arguments}
        self.varying = list(self.varies.values())
        self._plans: LruCache[EagerPlan] = LruCache(_MOST_PLANS)
        self._specialised = 0

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if self.lowering.prepare is not None:
            args = self.lowering.prepare(*args)
        call = Arguments()
        call.add(args, self.varying)
        if kwargs:
            call.key += kwargs
            call.add(kwargs.values(), map(self.varies.__getitem__, kwargs))
        plan = self._plans.get(key := tuple(call.key))
        if plan is None:
            plan = self._plans.put(key, self._plan(args, kwargs))
        if plan.routine is None:
            if plan.is_invalid and self.op not in COMPOSITES:
                return on_cpu(self.op, args, kwargs, plan.obstacle)
            return without_kernel(self.op, args, kwargs, plan.obstacle)
        return plan.finish(plan.routine(call.tensors, call.numbers, call.generator), args)

    def _plan(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> EagerPlan:
        check_devices(self.op, (args, kwargs))
        try:
            expected, tracer = self.expected(args, kwargs), ArgumentTracer(self.lowering)
            values = list(map(tracer.traced, args, self.varying))
            named = {name: tracer.traced(x, self.varies[name]) for name, x in kwargs.items()}
            lowered, results, strides = self.lower(tracer.trace, values, named, expected)
            roots = [*(x for x, _ in results), *tracer.trace.overwritten.values()]
            specialised = self._specialises(roots, tracer.layouts)
            compiled = Compiled(tracer.trace, results, specialised=specialised)
            finish = _first_argument if self._returns_first else _shaped_like(lowered)
            return EagerPlan(Routine(compiled, tracer.layouts, {}, strides), finish)
        except (UnsupportedError, InputError) as error:
            return EagerPlan(None, _first_argument, str(error), isinstance(error, InputError))

    def expected(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[Any] | None:
        """PyTorch checks the arguments, and says what the results are like, if it can."""
        args, kwargs = tree_map(_as_meta, (args, kwargs))
        try:
            return tree_leaves((self.lowering.results or self.op)(*args, **kwargs))
        except NotImplementedError:
            return None
        except Exception as error:  # the CPU's kernel will raise it in its usual form
            raise InputError(str(error)) from None

    def lower(
        self, trace: CallTrace, values: list[Any], named: dict[str, Any], expected: list[Any] | None
    ) -> tuple[Any, Results, Strides | None]:
        """Add one call to `trace`. Gives what the lowering returns, and the results among that."""
        with trace.origin([self.op._schema.name]):
            dtype = getattr(expected[0], "dtype", None) if expected else None
            lowered = self.lowering.apply(trace, dtype, values, named)
            if self._in_place:
                trace.overwrite(values[0], lowered)
            if self._returns_first:
                lowered = None
            return lowered, *_results(tree_leaves(lowered), expected)

    def _specialises(self, roots: list[Value], layouts: list[Layout]) -> bool:
        elements = sum(math.prod(layout.stored.shape) for layout in layouts)
        worthy = elements >= _SMALLEST_SPECIALISED and self._specialised < _MOST_SPECIALISED
        worthy = worthy and any(x.op in _INDEX_HEAVY for x in walk(roots))
        self._specialised += worthy
        return worthy
