"""What the schemas of PyTorch's operators say about them, and about each other."""

import functools
from collections.abc import Collection, Iterator
from typing import Any, TypeAlias

import torch
from torch import Tensor
from torch._ops import OpOverload, OpOverloadPacket
from torch.utils._pytree import tree_leaves

Operator: TypeAlias = OpOverload

_OPTIONS = ("dtype", "layout", "device", "pin_memory")  # a factory's `out=` form has none of them


def has_kernel(op: Operator, key: str) -> bool:
    return torch._C._dispatch_has_kernel_for_dispatch_key(op.name(), key)


def overloads(packet: Any) -> Iterator[Operator]:
    """Those that reach a device's kernel. TorchScript adds others, for plain numbers."""
    for op in (getattr(packet, name) for name in packet.overloads()):
        if torch._C._dispatch_has_kernel(op.name()):
            yield op


def functional_overloads(op: Any) -> list[Operator]:
    if not isinstance(op, OpOverloadPacket):
        return [op]
    return [
        each
        for each in overloads(op)
        if not outs(each) and not has_kernel(each, "CompositeImplicitAutograd")
    ]


def outs(op: Operator) -> list[str]:
    return [argument.name for argument in op._schema.arguments if argument.is_out]


def _inputs(op: Operator) -> list[tuple[str, str]]:
    return [(x.name, str(x.type)) for x in op._schema.arguments if not x.is_out]


def is_factory(op: Operator) -> bool:
    return tuple(name for name, _ in _inputs(op)[-len(_OPTIONS) :]) == _OPTIONS


def _without_options(op: Operator) -> list[tuple[str, str]]:
    return _inputs(op)[: -len(_OPTIONS)] if is_factory(op) else _inputs(op)


def _packet(op: Operator, name: str) -> Any:
    return getattr(getattr(torch.ops, op.namespace), name, None)


def in_place_of(op: Operator) -> Operator | None:
    """The overload that stores the result of `op` in its first argument."""
    packet = _packet(op, op.overloadpacket.__name__.removesuffix("_functional") + "_")
    types = [kind for _, kind in _inputs(op)]
    for other in overloads(packet) if packet else ():
        if [kind for _, kind in _inputs(other)] == types:
            return other
    return None


@functools.cache
def functional_of(op: Operator) -> Operator | None:
    """For an in-place or `out=` overload, the one that returns the same in new tensors."""
    name = op.overloadpacket.__name__
    if outs(op):
        fits = (x for x in overloads(op.overloadpacket) if not outs(x))
        fitting = (x for x in fits if _inputs(op) in (_inputs(x), _without_options(x)))
        return next(fitting, None)
    packet = _packet(op, name[:-1]) if name.endswith("_") else None
    return next((x for x in (overloads(packet) if packet else ()) if in_place_of(x) is op), None)


def named(op: Operator, args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[str, Any]:
    return {x.name: value for x, value in zip(op._schema.arguments, args, strict=False)} | kwargs


def with_defaults(op: Operator, args: tuple[Any, ...]) -> tuple[Any, ...]:
    """The dispatcher drops trailing defaults, which another form of the operator may not have."""
    positional = [x for x in op._schema.arguments if not x.kwarg_only]
    return *args, *(x.default_value for x in positional[len(args) :])


def written(
    op: Operator, args: tuple[Any, ...], kwargs: dict[str, Any], also: Collection[str] = ()
) -> list[Tensor]:
    given = named(op, args, kwargs)
    names = [x.name for x in op._schema.arguments if x.is_write or x.name in also]
    return [x for x in tree_leaves([given.get(name) for name in names]) if isinstance(x, Tensor)]
