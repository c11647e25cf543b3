"""One of PyTorch's operators with its lowering: checks a call, and adds it to a trace."""

from collections.abc import Callable
from typing import Any, NamedTuple, TypeAlias

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map

from anygpu import ops
from anygpu.compiler.passes.orders import Orders
from anygpu.errors import InputError, UnsupportedError
from anygpu.ir import sizes
from anygpu.ir.graph import Value
from anygpu.kernels.problem import Order
from anygpu.torch.dtypes import ours
from anygpu.torch.eager.arguments import Role, role_of
from anygpu.torch.lowerings.registry import OpLowering
from anygpu.torch.runtime import memory
from anygpu.torch.schemas import Operator
from anygpu.torch.tracing.trace import CallTrace

# Makes what the operator returns, of the new tensors and its arguments.
Finish: TypeAlias = Callable[[list[Tensor], tuple[Any, ...]], Any]
Results: TypeAlias = list[tuple[Value, Order]]

_NAMES_OF_AXES = ("dim", "dims", "reduction", "ignore_index")  # and others that no size limits


class Lowered(NamedTuple):
    results: Results  # each in its type, with the order of its axes in memory
    places: list[int]  # theirs among all that the operator returns, some of which may be None
    finish: Finish


def _as_meta(x: Any) -> Any:
    if isinstance(x, Tensor):
        return torch.empty_strided(x.shape, x.stride(), dtype=x.dtype, device="meta")
    if isinstance(x, torch.device):
        return torch.device("meta")
    return None if isinstance(x, torch._C.Generator) else x


def _shaped_like(lowered: Any) -> Finish:
    if isinstance(lowered, Value):
        return lambda results, _: results[0]
    if lowered is None:
        return lambda *_: None
    kind, present = type(lowered), [x is not None for x in lowered]
    if all(present):
        return lambda results, _: kind(results)
    return lambda results, _: kind([results.pop(0) if x else None for x in present])


def strides_of(like: Tensor) -> tuple[int, ...]:
    return (like if memory.is_dense(like) else like.contiguous()).stride()


def _order_of(like: Tensor) -> Order:
    """With the axes of size 1 too, by whose strides PyTorch tells a memory format."""
    shape, strides = tuple(like.shape), strides_of(like)
    usual = tuple(range(len(shape)))
    if not like.numel() or sizes.dense_strides(shape) == strides:
        return usual
    return tuple(sorted(usual, key=lambda axis: (-strides[axis], shape[axis] == 1)))


def _as_expected(x: Value, like: Tensor | None) -> tuple[Value, Order]:
    if like is None or [*map(x.graph.guards.example, x.shape)] != [*like.shape]:
        raise UnsupportedError(f"its lowering gives {x}, where PyTorch expects {like}")
    return ops.cast(x, ours(like.dtype)), _order_of(like)


class LoweredOperator:
    """With `in_place`, the first argument takes the result."""

    def __init__(self, op: Operator, lowering: OpLowering, *, in_place: bool = False) -> None:
        self.op, self.lowering, self._in_place = op, lowering, in_place
        self._returns_first = any(x.alias_info for x in op._schema.returns)
        self.roles = {x.name: role_of(x, lowering) for x in op._schema.arguments}
        self.positional = list(self.roles.values())
        # Whether PyTorch may compare a size with one of its settings, as it does for `kthvalue`.
        self.has_limits = any(
            "int" in str(x.real_type) and self.roles[x.name] is Role.SETTING
            for x in op._schema.arguments
            if x.name not in _NAMES_OF_AXES
        )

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
    ) -> Lowered:
        with trace.origin([self.op._schema.name]):
            dtype = getattr(expected[0], "dtype", None) if expected else None
            lowered = self.lowering.apply(trace, dtype, values, named)
            if self._in_place:
                trace.overwrite(values[0], lowered)
            if self._returns_first:
                return Lowered([], [], lambda _, args: args[0])
            found = {place: x for place, x in enumerate(tree_leaves(lowered)) if x is not None}
            if expected is None:
                orders = Orders()
                results = [(x, orders[x]) for x in found.values()]
            else:
                found = {place: x for place, x in found.items() if place < len(expected)}
                results = [_as_expected(x, expected[place]) for place, x in found.items()]
            return Lowered(results, [*found], _shaped_like(lowered))
