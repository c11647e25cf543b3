"""Lowers single nodes of PyTorch's graphs, and tells which ones can be."""

import operator
from collections.abc import Callable
from typing import Any

import torch
from torch import SymInt, Tensor
from torch.fx import Node
from torch.fx.node import map_arg
from torch.utils._pytree import tree_leaves

from anygpu import ops
from anygpu.compiler.passes.decompose import decompose
from anygpu.errors import UnsupportedError
from anygpu.ir import sizes
from anygpu.ir.graph import Kind, Value, walk
from anygpu.ir.sizes import Size, Symbol
from anygpu.kernels.support import obstacle
from anygpu.torch.dtypes import ours
from anygpu.torch.eager import foreach
from anygpu.torch.lowerings.registry import LOWERINGS, OpLowering
from anygpu.torch.runtime import context, memory
from anygpu.torch.tracing.trace import CallTrace, Number

aten = torch.ops.aten

SIZES_OF_TENSORS: dict[Any, Callable[..., Size]] = {
    aten.sym_size.int: lambda x, axis: x.shape[axis],
    aten.sym_numel.default: lambda x: x.size,
}
ON_SIZES: dict[Any, Callable[..., Size]] = {
    **{f: f for f in (operator.add, operator.sub, operator.mul, operator.neg)},
    **{f: f for f in (operator.floordiv, operator.mod)},
    torch.sym_max: sizes.maximum,
    torch.sym_min: sizes.minimum,
    **SIZES_OF_TENSORS,
}
# These take their numbers in one tensor.
_STACKED = {
    aten._foreach_addcdiv.Tensor: aten.addcdiv.default,
    aten._foreach_addcmul.Tensor: aten.addcmul.default,
}


def example_value(node: Node) -> Any:
    """What PyTorch knows of the node's result: fake tensors and symbolic numbers."""
    return node.meta.get("val")


def hint(size: int | SymInt) -> int:
    """The example's value. `int(size)` would make PyTorch specialise on it."""
    example = size.node.hint if isinstance(size, SymInt) else size
    if example is None:
        raise UnsupportedError("the size depends on data")
    return int(example)


def is_on_device(x: object) -> bool:
    return isinstance(x, Tensor) and memory.is_ours(x)


def lowering_of(node: Node) -> OpLowering | None:
    return LOWERINGS.get(_single(node) or node.target)  # type: ignore[arg-type]


def _single(node: Node) -> Any:
    return {**foreach.singles(), **_STACKED}.get(node.target)  # type: ignore[call-overload]


class Symbols:
    """One of our symbols for each expression that PyTorch gives a size."""

    def __init__(self, trace: CallTrace) -> None:
        self._trace = trace
        self.by_name: dict[str, Symbol] = {}

    def size(self, like: int | SymInt, example: int) -> Size:
        """Sizes 0 and 1 stay fixed, as they do in PyTorch."""
        if not isinstance(like, SymInt) or like.node.expr.is_number or example < 2:
            return example
        symbol = self.by_name.setdefault(str(like), Symbol(str(like)))
        self._trace.guards.examples[symbol] = example
        return symbol


def _apply(trace: CallTrace, lowering: OpLowering, like: Any, args: Any, kwargs: Any) -> Any:
    def arrives(x: Any) -> Any:
        if isinstance(x, list | tuple):
            return [arrives(item) for item in x]
        return lowering.host_tensor(x) if isinstance(x, Number) and x.is_tensor else x

    named = {name: arrives(x) for name, x in kwargs.items()}
    lowered = lowering.apply(trace, getattr(like, "dtype", None), arrives(args), named)
    if isinstance(like, Tensor):
        return ops.cast(lowered, ours(like.dtype))
    pairs = zip(lowered, like, strict=False)
    return [None if x is None or y is None else ops.cast(x, ours(y.dtype)) for x, y in pairs]


def lower(trace: CallTrace, node: Node, known: Callable[[Node], Any]) -> Any:
    """`known` gives what each input of the node has become."""
    args: Any = map_arg(node.args, known)
    kwargs: Any = map_arg(node.kwargs, known)
    if node.target is operator.getitem:
        return args[0][args[1]]
    if node.target in ON_SIZES:
        return ON_SIZES[node.target](*args)
    lowering, like = lowering_of(node), example_value(node)
    assert lowering is not None
    with trace.origin([node.name]):
        if (single := _single(node)) is None:
            return _apply(trace, lowering, like, args, kwargs)
        if node.target in _STACKED:
            args = (*args[:-1], [args[-1][i] for i in range(len(like))])
        calls = zip(like, foreach.calls(single, args, kwargs), strict=True)
        return [_apply(trace, lowering, each, *call) for each, call in calls]


def _example(trace: CallTrace, symbols: Symbols, node: Node) -> Any:
    like = example_value(node)
    if isinstance(like, int | SymInt):
        return symbols.size(like, hint(like))
    if isinstance(like, torch.SymFloat):
        return float(like.node.hint)
    if is_on_device(like):
        shape = [symbols.size(size, hint(size)) for size in like.shape]
        return trace.input(node.name, shape, ours(like.dtype))
    if isinstance(like, Tensor) and like.is_cpu and not like.dim():
        return Number(trace, 0, ours(like.dtype), True)
    raise UnsupportedError(f"{node.name} is neither a number nor on the device")


def _fits(trace: CallTrace, x: Value | None, like: Tensor | None) -> bool:
    if x is None or like is None:
        return x is None
    return [*map(trace.guards.example, x.shape)] == [*map(hint, like.shape)]


def can_lower(node: Node) -> bool:
    """Tries it, on inputs like the node's."""
    likes = tree_leaves(example_value(node))
    if node.op != "call_function" or lowering_of(node) is None:
        return False
    if not all(x is None or is_on_device(x) for x in likes):
        return False
    trace, capabilities = CallTrace(), context.current().device.capabilities
    assert capabilities is not None
    symbols = Symbols(trace)
    try:
        examples = {x: _example(trace, symbols, x) for x in node.all_input_nodes}
        results = tree_leaves(lower(trace, node, examples.__getitem__))
        values = walk(decompose([x for x in results if x is not None]))
        return all(_fits(trace, *pair) for pair in zip(results, likes, strict=False)) and not any(
            obstacle(x, capabilities)
            for x in values
            if x.op.kind is not Kind.LEAF or x.dtype.itemsize == 8
        )
    except Exception:  # the eager call then runs it some other way, or says what is wrong
        return False
