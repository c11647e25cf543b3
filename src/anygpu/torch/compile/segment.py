"""Nodes that become one program, and run as one job."""

import functools
import math
import warnings
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import SymInt, Tensor
from torch.fx import Node
from torch.fx.node import map_arg

from anygpu.compiler.passes.orders import Orders
from anygpu.errors import FallbackWarning, UnsupportedError
from anygpu.ir import dtypes, sizes
from anygpu.ir.graph import Value
from anygpu.ir.sizes import Size, Symbol
from anygpu.kernels.problem import Order
from anygpu.lru import LruCache
from anygpu.runtime.program import Mismatch
from anygpu.torch.compile import nodes
from anygpu.torch.dtypes import ours
from anygpu.torch.eager.arguments import describe
from anygpu.torch.tracing.routine import Compiled, Routine
from anygpu.torch.tracing.trace import CallTrace, Layout, Number, inverse

aten = torch.ops.aten

_MOST_PLANS = 256
_MOST_PROGRAMS = 16
_SMALLEST_SPECIALISED = 1 << 18  # elements of all inputs; with fewer, the host's time decides


class _SegmentProgram(NamedTuple):
    compiled: Compiled
    assumed: object  # the orders of its tensors' axes, and the numbers that it takes as fixed
    symbols: Mapping[str, Symbol]
    sizes: Sequence[Size]


class _SegmentPlan(NamedTuple):
    routine: Routine | None
    sizes: tuple[int, ...] = ()


def in_order(x: Tensor, order: Order) -> Tensor:
    """`x`, or a copy, whose axes lie densely in this order."""
    moved = x.permute(order)
    return x if moved.is_contiguous() else moved.contiguous().permute(inverse(order))


class Segment:
    """Takes the results of `inputs`, and returns those of `results` and then of `lengths`.

    Each result has the order of its axes in memory, or None to leave that to the compiler.
    """

    def __init__(
        self,
        body: Sequence[Node],
        inputs: Sequence[Node],
        results: Mapping[Node, Order | None],
        lengths: Sequence[Node],
    ) -> None:
        self._body, self._inputs, self._results, self._lengths = body, inputs, results, lengths
        self._likes = [nodes.example_value(x) for x in inputs]
        places = range(len(inputs))
        self._tensors = [i for i in places if nodes.is_on_device(self._likes[i])]
        self._numbers = [i for i in places if self._may_vary(inputs[i], set(body))]
        self._others = sorted(set(places) - {*self._tensors, *self._numbers})
        self._programs: list[_SegmentProgram] = []
        self._plans: LruCache[_SegmentPlan] = LruCache(_MOST_PLANS)

    @staticmethod
    def _may_vary(node: Node, body: set[Node]) -> bool:
        like = nodes.example_value(node)
        if isinstance(like, torch.SymFloat):
            lowerings = map(nodes.lowering_of, body.intersection(node.users))
            return all(x is not None and x.varying is True for x in lowerings)
        return isinstance(like, Tensor) and like.is_cpu

    def run(self, *args: Any) -> Sequence[Any]:
        tensors = [args[i] for i in self._tensors]
        key = (*describe(tensors), *[args[i] for i in self._others])
        plan = self._plans.get(key) or self._plans.put(key, self._plan(args))
        if plan.routine is None:
            return self._one_by_one(args)
        numbers = [x.item() if isinstance(x := args[i], Tensor) else x for i in self._numbers]
        return [*plan.routine(tensors, numbers), *plan.sizes]

    def _plan(self, args: Sequence[Any]) -> _SegmentPlan:
        layouts = [Layout.of(args[i]) for i in self._tensors]
        fixed = [x for i in self._others if not self._is_size(i, x := args[i])]
        assumed = ([x.order for x in layouts], fixed)
        for program in self._programs:
            try:
                if program.assumed == assumed:
                    return self._fitted(program, layouts, args)
            except Mismatch:
                continue
        try:
            program = self._compile(args, layouts, assumed)
            self._programs = [program, *self._programs][:_MOST_PROGRAMS]
            return self._fitted(program, layouts, args)
        except UnsupportedError as error:
            message = f"a compiled graph runs one operator at a time: {error}"
            warnings.warn(message, FallbackWarning, stacklevel=2)
            return _SegmentPlan(None)

    def _is_size(self, place: int, given: Any) -> bool:
        return isinstance(self._likes[place], SymInt) and given >= 2

    @functools.cached_property
    def _sources(self) -> dict[str, tuple[int, int | None]]:
        """The input and the axis that give each symbolic size, whose name is slow to print."""
        found: list[tuple[object, int, int | None]]
        found = [(self._likes[i], i, None) for i in self._others]
        for i in self._tensors:
            found += [(size, i, axis) for axis, size in enumerate(self._likes[i].shape)]
        return {str(size): (i, axis) for size, i, axis in found if isinstance(size, SymInt)}

    def _size(self, name: str, args: Sequence[Any]) -> Any:
        place, axis = self._sources[name]
        return args[place] if axis is None else args[place].size(axis)

    def _fitted(
        self, program: _SegmentProgram, layouts: Sequence[Layout], args: Sequence[Any]
    ) -> _SegmentPlan:
        known = {symbol: self._size(name, args) for name, symbol in program.symbols.items()}
        if min(known.values(), default=2) < 2:
            raise Mismatch("a symbol is 0 or 1")
        lengths = tuple(sizes.evaluate(size, known) for size in program.sizes)
        compiled = program.compiled
        compiled.check(layouts, bindings := compiled.names.named(known))
        return _SegmentPlan(Routine(compiled, layouts, bindings), lengths)

    def _compile(
        self, args: Sequence[Any], layouts: Sequence[Layout], assumed: object
    ) -> _SegmentProgram:
        trace, known = CallTrace(), dict[Node, Any]()
        symbols = nodes.Symbols(trace)
        for i, layout in zip(self._tensors, layouts, strict=True):
            shape = map(symbols.size, self._likes[i].shape, args[i].shape)
            known[self._inputs[i]] = trace.tensor(layout, list(shape))
        for number, i in enumerate(self._numbers):
            is_tensor = isinstance(args[i], Tensor)
            dtype = ours(args[i].dtype) if is_tensor else dtypes.float64
            known[self._inputs[i]] = Number(trace, number, dtype, is_tensor)
        for i in self._others:
            is_size = self._is_size(i, args[i])
            known[self._inputs[i]] = symbols.size(self._likes[i], args[i]) if is_size else args[i]

        for node in self._body:
            if node.target is aten.copy_.default:
                target, source = (known[x] for x in node.args[:2])  # type: ignore[index]
                trace.overwrite(target, source)
            else:
                known[node] = nodes.lower(trace, node, known.__getitem__)

        natural = Orders()
        results: list[tuple[Value, Order]] = [
            (known[x], natural[known[x]] if order is None else order)
            for x, order in self._results.items()
        ]
        is_large = sum(math.prod(x.shape) for x in layouts) >= _SMALLEST_SPECIALISED
        compiled = Compiled(trace, results, specialised=is_large)
        return _SegmentProgram(
            compiled, assumed, symbols.by_name, [known[x] for x in self._lengths]
        )

    def _one_by_one(self, args: Sequence[Any]) -> Sequence[Any]:
        known = dict(zip(self._inputs, args, strict=True))
        for node in self._body:
            is_view = node.target in (aten.view.default, aten._unsafe_view.default)
            call: Any = aten.reshape.default if is_view else node.target  # for any strides
            given: Any = map_arg((node.args, node.kwargs), known.__getitem__)
            known[node] = call(*given[0], **given[1])
        tensors = (
            known[x] if o is None else in_order(known[x], o) for x, o in self._results.items()
        )
        return [*tensors, *(known[x] for x in self._lengths)]
