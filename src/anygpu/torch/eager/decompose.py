"""Operators with no lowering of their own: they are spelled in others, or else run on the CPU."""

import functools
import threading
from collections.abc import Callable
from typing import Any

import torch
import torch._refs.linalg
import torch._refs.nn.functional
import torch._refs.special
from torch import Tensor
from torch._decomp import decomposition_table
from torch.utils._pytree import tree_leaves, tree_map

from anygpu.torch import schemas
from anygpu.torch.dtypes import OURS
from anygpu.torch.eager import autocast
from anygpu.torch.eager.fallback import check_devices, on_cpu
from anygpu.torch.lowerings.registry import COMPOSITES, DISTRUSTED, LOWERINGS
from anygpu.torch.runtime import context, memory
from anygpu.torch.schemas import Operator


class _Active(threading.local):
    """The operators that are being decomposed. PyTorch's primitives lead back to them."""

    def __init__(self) -> None:
        self.ops: set[object] = set()


_active = _Active()


@functools.cache
def decompositions() -> dict[Operator, Callable[..., Any]]:
    """PyTorch's own, for the operators that return new tensors."""
    return {
        op: function
        for op, function in decomposition_table.items()
        if isinstance(op, torch._ops.OpOverload)
        and op.namespace == "aten"
        and torch._C._dispatch_has_kernel(op.name())
        and not op._schema.is_mutable
        and op.overloadpacket not in DISTRUSTED
        and not schemas.has_kernel(op, "CompositeImplicitAutograd")
    }


def _spelling(op: Operator) -> Callable[..., Any] | None:
    return COMPOSITES.get(op) or (None if op.is_view else decompositions().get(op))


def _stored(op: Operator, functional: Operator, /, *args: Any, **kwargs: Any) -> Any:
    """An in-place or `out=` operator, as the functional one and a copy."""
    targets = [kwargs.pop(name) for name in schemas.outs(op)]
    if targets and schemas.is_factory(functional):
        kwargs |= {"dtype": targets[0].dtype, "device": targets[0].device}
    results = functional(*args, **kwargs)
    for target, result in zip(tree_leaves(targets or args[:1]), tree_leaves(results), strict=True):
        if not torch.can_cast(result.dtype, target.dtype):
            raise RuntimeError(
                f"result type {result.dtype} can't be cast to the desired output type "
                f"{target.dtype}"
            )
        if targets and target.shape != result.shape:
            memory.resize_(target, result.shape)
        if target.shape != result.shape:
            raise RuntimeError(
                f"output with shape {list(target.shape)} doesn't match the broadcast shape "
                f"{list(result.shape)}"
            )
        target.copy_(result)
    return (targets[0] if len(targets) == 1 else tuple(targets)) if targets else args[0]


def _fresh(results: Any, tensors: list[Tensor]) -> Any:
    """A decomposition may return a view, where its operator promises a tensor of its own."""
    taken = {id(memory.lease_of(x)) for x in tensors if memory.is_ours(x)}

    def fresh(x: Any) -> Any:
        if not isinstance(x, Tensor):
            return x
        if not memory.is_ours(x):
            return x.to(context.torch_device())
        is_own = id(memory.lease_of(x)) not in taken and not x._is_view() and memory.is_dense(x)
        x = x if is_own else x.clone()
        taken.add(id(memory.lease_of(x)))
        return x

    return tree_map(fresh, results)


def without_kernel(op: Operator, args: tuple[Any, ...], kwargs: dict[str, Any], why: str) -> Any:
    tensors = [x for x in tree_leaves((args, kwargs)) if isinstance(x, Tensor)]
    foreign = next((x.dtype for x in tensors if x.dtype not in OURS), None)
    if foreign is not None:
        return on_cpu(op, args, kwargs, f"kernels have no {foreign}")
    spelling = _spelling(op)
    functional = None if spelling else schemas.functional_of(op)
    is_free = functional is not None and functional not in _active.ops
    if functional and is_free and (functional in LOWERINGS or _spelling(functional)):
        spelling = functools.partial(_stored, op, functional)
    if spelling is None or op in _active.ops or context.current().queue is None:
        return on_cpu(op, args, kwargs, why)

    check_devices(op, (args, kwargs))
    _active.ops.add(op)
    try:
        with torch._C._ExcludeDispatchKeyGuard(autocast.KEY), torch.no_grad():
            results = spelling(*args, **kwargs)
        if results is NotImplemented:
            return on_cpu(op, args, kwargs, why)
        return results if op._schema.is_mutable else _fresh(results, tensors)
    finally:
        _active.ops.discard(op)


def any_operator(op: Operator, /, *args: Any, **kwargs: Any) -> Any:
    return without_kernel(op, args, kwargs, "anygpu has no kernel for it")
