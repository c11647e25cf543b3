"""The `foreach` operators, each in terms of the one on single tensors."""

import functools
import itertools
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch

from anygpu.torch import schemas
from anygpu.torch.lists import ListKernel
from anygpu.torch.lowerings.registry import LOWERINGS
from anygpu.torch.schemas import Operator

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


def kernels(known: Mapping[Operator, Any]) -> dict[Operator, Callable[..., Any]]:
    found: dict[Operator, Callable[..., Any]] = {}
    for pair in singles().items():
        for op, single in (pair, tuple(map(schemas.in_place_of, pair))):
            if op is not None and single is not None:
                found[op] = ListKernel(known[single], functools.partial(calls, single))
    return found
