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
from anygpu.torch.eager import autocast, foreign
from anygpu.torch.eager.fallback import check_devices, on_cpu
from anygpu.torch.lowerings.registry import COMPOSITES, DISTRUSTED, LOWERINGS
from anygpu.torch.runtime import context, memory
from anygpu.torch.schemas import Operator


class _Active(threading.local):
    """The operators that are being decomposed, on real types or not. Primitives lead back."""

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


def _spelling(op: Operator, *, is_complex: bool = False) -> Callable[..., Any] | None:
    """Ours are for real numbers, but for those of the Fourier transform."""
    ours = None if is_complex and "fft" not in op.name() else COMPOSITES.get(op)
    return ours or (None if op.is_view else decompositions().get(op))


def _stored(op: Operator, functional: Operator, /, *args: Any, **kwargs: Any) -> Any:
    """An in-place or `out=` operator, as the functional one and a copy."""
    targets = [kwargs.pop(name) for name in schemas.outs(op)]
    if targets and schemas.is_factory(functional):
        kwargs |= {"dtype": targets[0].dtype, "device": targets[0].device}
    results = functional(*schemas.with_defaults(op, args), **kwargs)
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
        is_whole = x.nbytes == x.untyped_storage().nbytes() and not (x.is_conj() or x.is_neg())
        is_own = id(memory.lease_of(x)) not in taken and is_whole and memory.is_dense(x)
        if not is_own:
            x = x.clone()
        elif x._is_view():
            x = memory.tensor_on(x.untyped_storage(), x.dtype, x.shape, x.stride())
        taken.add(id(memory.lease_of(x)))
        return x

    return tree_map(fresh, results)


def _foreign_type(arguments: list[Any]) -> torch.dtype | None:
    for x in arguments:
        dtype = torch.complex64 if isinstance(x, complex) else getattr(x, "dtype", x)
        if isinstance(dtype, torch.dtype) and dtype not in OURS:
            return dtype
    return None


def _spelled(op: Operator, foreign_type: torch.dtype | None, /, *args: Any, **kwargs: Any) -> Any:
    if foreign_type is not None:
        results = foreign.spelled(op, foreign_type, args, kwargs)
        if results is not NotImplemented:
            return results
    is_known = foreign_type is None or foreign_type.is_complex
    if is_known and (spelling := _spelling(op, is_complex=foreign_type is not None)):
        return spelling(*args, **kwargs)
    functional = schemas.functional_of(op)
    if functional is None or (functional, foreign_type is None) in _active.ops:
        return NotImplemented
    if functional in LOWERINGS or _spelling(functional) or foreign_type is not None:
        return _stored(op, functional, *args, **kwargs)
    return NotImplemented


def without_kernel(op: Operator, args: tuple[Any, ...], kwargs: dict[str, Any], why: str) -> Any:
    args, kwargs = memory.with_true_shapes((args, kwargs))
    arguments = tree_leaves((args, kwargs))
    if (foreign_type := _foreign_type(arguments)) is not None:
        why = f"kernels have no {foreign_type}"
    if (call := (op, foreign_type is None)) in _active.ops or context.current().queue is None:
        return on_cpu(op, args, kwargs, why)

    check_devices(op, (args, kwargs))
    _active.ops.add(call)
    try:
        with torch._C._ExcludeDispatchKeyGuard(autocast.KEY), torch.no_grad():
            results = _spelled(op, foreign_type, *args, **kwargs)
    finally:
        _active.ops.discard(call)
    if results is NotImplemented:
        return on_cpu(op, args, kwargs, why)
    tensors = [x for x in arguments if isinstance(x, Tensor)]
    return results if op._schema.is_mutable else _fresh(results, tensors)


def any_operator(op: Operator, /, *args: Any, **kwargs: Any) -> Any:
    return without_kernel(op, args, kwargs, "anygpu has no kernel for it")
