"""Runs an operator on lists of tensors, as optimisers call them, in terms of the one on a tensor.

At first it is a loop over the kernel for single tensors, which checks each. A list that keeps
coming gets one plan, in which its tensors share barriers and cost the host a tenth as much.
"""

import functools
import itertools
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor

from anygpu.errors import InputError, UnsupportedError
from anygpu.lru import LruCache
from anygpu.torch import schemas
from anygpu.torch.eager.arguments import Arguments, ArgumentTracer, Role
from anygpu.torch.eager.kernel import EagerKernel
from anygpu.torch.eager.operator import Results, strides_of
from anygpu.torch.lowerings.registry import LOWERINGS
from anygpu.torch.runtime import memory
from anygpu.torch.schemas import Operator
from anygpu.torch.tracing.routine import Compiled, Overlap, Routine

aten = torch.ops.aten

# For each list operator, the one on single tensors. Its lowering takes tensors and numbers alike.
_SINGLES = {
    **{name: f"{name}.Tensor" for name in ("add", "sub", "mul", "div", "lerp")},
    **{name: name for name in ("addcmul", "addcdiv", "maximum", "minimum", "abs", "neg", "sqrt")},
    **{name: name for name in ("reciprocal", "rsqrt", "sign", "exp", "log", "sigmoid", "tanh")},
    **{"clamp_min": "clamp_min", "clamp_max": "clamp_max"},
}
_ON_NUMBERS = {
    "lerp": aten.lerp.Scalar,
    "maximum": aten.clamp_min.default,
    "minimum": aten.clamp_max.default,
}

_LOOPS_BEFORE_A_PLAN = 2
_MOST_PLANS = 64

# Takes the arguments of the operator on lists, and gives those of the kernel for each tensor.
Rows = Callable[
    [tuple[Any, ...], Mapping[str, Any]], Iterable[tuple[tuple[Any, ...], dict[str, Any]]]
]


def _is_on_device(args: tuple[Any, ...]) -> bool:
    """A list may hold tensors of several devices."""
    return memory.is_ours(next(x for x in args if isinstance(x, Tensor)))


class _ListPlan:
    loops = 0
    routine: Routine | None = None


class ListKernel:
    """An argument may vary if the one that `single` has in its place, or by its name, may."""

    def __init__(self, single: EagerKernel, rows: Rows) -> None:
        self._single, self._rows = single, rows
        self._returns = not single.op._schema.is_mutable
        self._entries: LruCache[_ListPlan] = LruCache(_MOST_PLANS)

    def __call__(self, /, *args: Any, **kwargs: Any) -> list[Tensor] | None:
        call = Arguments()
        call.key += kwargs
        for x, role in self._columns(args, kwargs):
            items = x if isinstance(x, list | tuple) else [x]
            call.key.append(items is x and len(x))
            call.add_column(items, role)
        entry = self._entries.get(key := tuple(call.key)) or self._entries.put(key, _ListPlan())
        if entry.loops == _LOOPS_BEFORE_A_PLAN:
            entry.routine, entry.loops = self._plan(args, kwargs), entry.loops + 1

        if entry.routine is not None and not any(map(Tensor.is_neg, call.tensors)):
            try:
                results = entry.routine(call.tensors, call.numbers)
                return results if self._returns else None
            except Overlap:
                pass
        results = [self._one(*row) for row in self._rows(args, kwargs)]
        entry.loops += 1
        return results if self._returns else None

    def _columns(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[tuple[Any, Role]]:
        named = [(x, self._single.roles.get(name, Role.SETTING)) for name, x in kwargs.items()]
        return [*zip(args, self._single.positional, strict=False), *named]

    def _one(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """Calling the kernel spares a tensor the dispatcher, which only unusual ones need."""
        is_plain = _is_on_device(args) and not any(
            isinstance(x, Tensor) and x.is_neg() for x in args
        )
        return (self._single if is_plain else self._single.op)(*args, **kwargs)

    def _plan(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Routine | None:
        single, tracer = self._single, ArgumentTracer(self._single.lowering)
        results: Results = []
        likes = []
        try:
            columns = [
                [tracer.traced(item, role) for item in x]
                if isinstance(x, list | tuple)
                else tracer.traced(x, role)
                for x, role in self._columns(args, kwargs)
            ]
            named = dict(zip(kwargs, columns[len(args) :], strict=True))
            traced = self._rows(tuple(columns[: len(args)]), named)
            for row, (values, settings) in zip(self._rows(args, kwargs), traced, strict=True):
                if not _is_on_device(row[0]) or (expected := single.expected(*row)) is None:
                    return None
                own, places, _ = single.lower(tracer.trace, list(values), settings, expected)
                results += own
                likes += [(expected[i].shape, strides_of(expected[i])) for i in places]
            compiled = Compiled(tracer.trace, results, specialised=False)
            return Routine(compiled, tracer.layouts, {}, likes, refuses_overlap=True)
        except (UnsupportedError, InputError):
            return None


@functools.cache
def singles() -> dict[Operator, Operator]:
    """The functional operator that each functional list operator maps."""
    found = {}
    for name, single in _SINGLES.items():
        packet, _, overload = single.partition(".")
        for op in schemas.functional_overloads(getattr(aten, f"_foreach_{name}")):
            on_numbers = op._overloadname.startswith("Scalar") and name in _ON_NUMBERS
            usual = getattr(getattr(aten, packet), overload or "default")
            if name.startswith("clamp") and op._overloadname == "List":
                usual = getattr(aten, name).Tensor
            found[op] = _ON_NUMBERS[name] if on_numbers else usual
    for name in ("addcmul", "addcdiv"):  # which take their numbers in a tensor of the CPU
        del found[getattr(aten, f"_foreach_{name}").Tensor]
    found[aten._foreach_pow.Scalar] = found[aten._foreach_pow.ScalarList] = aten.pow.Tensor_Scalar
    found[aten._foreach_pow.List] = aten.pow.Tensor_Tensor
    found[aten._foreach_pow.ScalarAndTensor] = aten.pow.Scalar
    assert set(found.values()) <= set(LOWERINGS)
    return found


def calls(
    single: Operator, args: tuple[Any, ...], kwargs: Mapping[str, Any]
) -> Iterator[tuple[tuple[Any, ...], dict[str, Any]]]:
    """The arguments of `single` for each tensor."""
    lengths = {len(x) for x in args if isinstance(x, list | tuple)}
    if len(lengths) != 1 or 0 in lengths:
        raise RuntimeError(f"the lists must have one length, and not 0, but have {sorted(lengths)}")
    parameters = single._schema.arguments
    positional = sum(not x.kwarg_only for x in parameters)
    names = [x.name for x in parameters[positional:]]
    columns = (x if isinstance(x, list | tuple) else itertools.repeat(x) for x in args)
    for row in zip(*columns, strict=False):
        yield row[:positional], {**dict(zip(names, row[positional:], strict=False)), **kwargs}


def _norms(
    args: tuple[Any, ...], kwargs: Mapping[str, Any]
) -> list[tuple[tuple[Any, ...], dict[str, Any]]]:
    return [((x, *args[1:2]), dict(zip(["dtype"], args[2:], strict=False))) for x in args[0]]


def kernels(known: Mapping[Operator, Any]) -> dict[Operator, Callable[..., Any]]:
    found: dict[Operator, Callable[..., Any]] = {
        aten._foreach_norm.Scalar: ListKernel(known[aten.linalg_vector_norm.default], _norms)
    }
    for pair in singles().items():
        for op, single in (pair, tuple(map(schemas.in_place_of, pair))):
            if op is not None and single is not None:
                found[op] = ListKernel(known[single], functools.partial(calls, single))
    return found
