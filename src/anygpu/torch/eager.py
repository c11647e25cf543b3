"""Runs one lowered operator. Its first call with given types, sizes and strides makes a plan."""

import itertools
import math
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map

from anygpu import ops
from anygpu.compiler.orders import Orders, row_major
from anygpu.errors import InputError, UnsupportedError
from anygpu.ir.graph import Value, walk
from anygpu.kernels.problem import Order
from anygpu.ops import convolution, matrix, views
from anygpu.runtime.recent import Recent
from anygpu.runtime.tensor import TENSOR_ALIGNMENT
from anygpu.torch import memory
from anygpu.torch.decompose import without_kernel
from anygpu.torch.dtypes import ours
from anygpu.torch.fallback import check_devices, on_cpu
from anygpu.torch.lowerings.registry import COMPOSITES, Lowering
from anygpu.torch.routine import Compiled, Routine
from anygpu.torch.schemas import Operator
from anygpu.torch.trace import Layout, Number, Trace, order_of

_MOST_PLANS = 1024  # of one operator

# The driver takes up to a second over a pipeline for fixed sizes, so most plans share general ones.
# A few gain enough from their own: large products and windows, which divide many indices.
_SMALLEST_SPECIALISED = 1 << 18  # elements of all operands
_MOST_SPECIALISED = 64  # of one operator; with more, its sizes will keep changing
_INDEX_HEAVY = (matrix.MATMUL, convolution.CONV, views.WINDOWS)

_NUMBERS = {bool: torch.bool, int: torch.int64, float: torch.float64}

Finish = Callable[[list[Tensor], tuple[Any, ...]], Any]


class Plan(NamedTuple):
    routine: Routine | None
    finish: Finish  # makes what the operator returns of the new tensors and its arguments
    obstacle: str = ""  # why there is no routine
    is_invalid: bool = False  # PyTorch's decompositions check less than its CPU kernels do


class Arguments:
    """What a call's plan depends on, as `key`, and what it does not."""

    __slots__ = ("generator", "key", "numbers", "tensors")

    def __init__(self) -> None:
        self.key: list[object] = [torch.get_default_dtype()]
        self.tensors: list[Tensor] = []
        self.numbers: list[Any] = []
        self.generator: torch.Generator | None = None

    def add(self, items: Iterable[Any], varying: Iterable[bool]) -> None:
        key = self.key
        for x, varies in zip(items, varying, strict=False):
            kind = type(x)
            if isinstance(x, Tensor):
                if x.is_cpu or x.is_meta:
                    key.append((x.dtype, x.dim(), x.is_cpu))
                    self.numbers.append(x.item() if x.is_cpu and not x.dim() else None)
                else:
                    offset = x.storage_offset() % TENSOR_ALIGNMENT
                    key.append((x.dtype, x.shape, x.stride(), offset))
                    self.tensors.append(x)
            elif varies and kind in _NUMBERS:
                key.append(kind)
                self.numbers.append(x)
            elif kind is list or kind is tuple:
                key.append(len(x))
                self.add(x, itertools.repeat(False))
            elif isinstance(x, torch._C.Generator):
                self.generator = x
                key.append((None, type(None)))
            else:
                key.append((x, kind))  # since 1, 1.0 and True are equal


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
) -> tuple[list[tuple[Value, Order]], list[tuple[int, ...]] | None]:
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


class Kernel:
    """What the dispatcher calls for `op`. With `in_place`, the first argument takes the result."""

    def __init__(self, op: Operator, lowering: Lowering, *, in_place: bool = False) -> None:
        self._op, self._lowering, self._in_place = op, lowering, in_place
        self._returns_first = any(x.alias_info for x in op._schema.returns)
        self._varies = {x.name: lowering.varies(x.name) for x in op._schema.arguments}
        self._varying = list(self._varies.values())
        self._plans: Recent[Plan] = Recent(_MOST_PLANS)
        self._specialised = 0

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if self._lowering.prepare is not None:
            args = self._lowering.prepare(*args)
        call = Arguments()
        call.add(args, self._varying)
        if kwargs:
            call.key += kwargs
            call.add(kwargs.values(), map(self._varies.__getitem__, kwargs))
        plan = self._plans.get(key := tuple(call.key))
        if plan is None:
            plan = self._plans.put(key, self._plan(args, kwargs))
        if plan.routine is None:
            if plan.is_invalid and self._op not in COMPOSITES:
                return on_cpu(self._op, args, kwargs, plan.obstacle)
            return without_kernel(self._op, args, kwargs, plan.obstacle)
        return plan.finish(plan.routine(call.tensors, call.numbers, call.generator), args)

    def _plan(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Plan:
        check_devices(self._op, (args, kwargs))
        try:
            return self._compile(args, kwargs, self._expected(args, kwargs))
        except (UnsupportedError, InputError) as error:
            return Plan(None, _first_argument, str(error), isinstance(error, InputError))

    def _expected(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[Any] | None:
        """PyTorch checks the arguments, and says what the results are like, if it can."""
        args, kwargs = tree_map(_as_meta, (args, kwargs))
        try:
            return tree_leaves((self._lowering.results or self._op)(*args, **kwargs))
        except NotImplementedError:
            return None
        except Exception as error:  # the CPU's kernel will raise it in its usual form
            raise InputError(str(error)) from None

    def _compile(
        self, args: tuple[Any, ...], kwargs: dict[str, Any], expected: list[Any] | None
    ) -> Plan:
        trace, layouts, numbers = Trace(), [], itertools.count()

        def traced(x: Any, varies: bool = False) -> Any:
            if isinstance(x, Tensor) and memory.is_ours(x):
                layouts.append(Layout.of(x))
                return trace.tensor(layouts[-1], x.shape)
            if isinstance(x, Tensor):
                return self._lowering.host_tensor(Number(trace, next(numbers), ours(x.dtype), True))
            if varies and type(x) in _NUMBERS:
                return Number(trace, next(numbers), ours(_NUMBERS[type(x)]), False)
            if isinstance(x, complex):
                raise UnsupportedError("kernels have no complex numbers")
            return [traced(item) for item in x] if isinstance(x, list | tuple) else x

        values = list(map(traced, args, self._varying))
        named = {name: traced(x, self._varies[name]) for name, x in kwargs.items()}
        with trace.origin([self._op._schema.name]):
            dtype = getattr(expected[0], "dtype", None) if expected else None
            lowered = self._lowering.apply(trace, dtype, values, named)
            if self._in_place:
                trace.overwrite(values[0], lowered)
            if self._returns_first:
                lowered = None
            results, strides = _results(tree_leaves(lowered), expected)
        roots = [*(x for x, _ in results), *trace.overwritten.values()]
        compiled = Compiled(trace, results, specialised=self._specialises(roots, layouts))
        finish = _first_argument if self._returns_first else _shaped_like(lowered)
        return Plan(Routine(compiled, layouts, {}, strides), finish)

    def _specialises(self, roots: list[Value], layouts: list[Layout]) -> bool:
        elements = sum(math.prod(layout.stored.shape) for layout in layouts)
        worthy = elements >= _SMALLEST_SPECIALISED and self._specialised < _MOST_SPECIALISED
        worthy = worthy and any(x.op in _INDEX_HEAVY for x in walk(roots))
        self._specialised += worthy
        return worthy
