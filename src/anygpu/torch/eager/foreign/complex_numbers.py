"""Complex tensors, as real ones with a last axis of two."""

import functools
import math
import operator
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves

from anygpu.torch import schemas
from anygpu.torch.eager.foreign import linear
from anygpu.torch.eager.foreign.complex_functions import APPLY, COMPLEX, FUNCTIONS
from anygpu.torch.lowerings.registry import aten
from anygpu.torch.runtime import context, memory
from anygpu.torch.schemas import Operator

_WHOLE_POWERS: dict[object, Callable[[Tensor], Tensor]] = {
    **{1: torch.clone, 2: lambda z: z * z, 3: lambda z: z * z * z},
    **{-1: torch.reciprocal, -2: lambda z: (z * z).reciprocal()},
    **{0.5: torch.sqrt, -0.5: torch.rsqrt},
}


def common_type(*operands: Any) -> torch.dtype:
    """The complex type that they promote to."""
    kind = torch._prims_common.ELEMENTWISE_TYPE_PROMOTION_KIND.DEFAULT
    return torch._prims_common.elementwise_dtypes(*operands, 1j, type_promotion_kind=kind)[1]


def _pairs(x: Any, dtype: torch.dtype) -> Tensor:
    """With a last axis of one, if it is real."""
    if isinstance(x, Tensor) and memory.is_ours(x):
        return torch.view_as_real(x.resolve_conj()) if x.is_complex() else x.unsqueeze(-1)
    return _constant(repr(complex(x)), dtype)


@functools.lru_cache(256)
def _constant(number: str, dtype: torch.dtype) -> Tensor:
    """As text, zeros of either sign differ."""
    with torch.inference_mode(False):
        parts = [complex(number).real, complex(number).imag]
        return torch.tensor(parts, dtype=dtype, device="cpu").to(context.torch_device())


def applied(name: str, *operands: Any, dtype: torch.dtype | None = None) -> Tensor:
    real = (dtype or common_type(*operands)).to_real()
    result: Tensor = APPLY(name, [_pairs(x, real) for x in operands], real)
    return torch.view_as_complex(result) if name in COMPLEX else result


def _function(op: Operator, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    given = schemas.named(op, args, kwargs)
    if given.pop("rounding_mode", None) is not None:
        return NotImplemented
    if op is aten.pow.Tensor_Scalar and args[1] in _WHOLE_POWERS and args[0].is_complex():
        return _WHOLE_POWERS[args[1]](args[0])
    names = (x for x in op._schema.arguments if x.name != "rounding_mode")
    operands = [given.get(x.name, x.default_value) for x in names]
    return applied(op.overloadpacket.__name__, *operands)


def _by_parts(op: Operator, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    given, found = schemas.named(op, args, kwargs), list[Any]()
    linear.mapped(op, args, kwargs, found.append)
    is_scaled = isinstance(given.get("alpha"), complex) or given.get("reduce") == "multiply"
    dtype = given.get("dtype") or common_type(*tree_leaves(found))
    if op.overloadpacket not in (aten.cat, aten.stack, aten.where) and isinstance(args[0], Tensor):
        dtype = given.get("dtype") or args[0].dtype
    if is_scaled or not dtype.is_complex:
        return NotImplemented

    def call(name: str) -> Tensor:
        def part(x: Any) -> Any:
            return getattr(x.to(dtype) if isinstance(x, Tensor) else complex(x), name)

        positional, named = linear.mapped(op, args, kwargs, part)
        if "dtype" in named:
            named["dtype"] = dtype.to_real()
        return op(*positional, **named)  # type: ignore[no-any-return]

    return applied("complex", call("real"), call("imag"), dtype=dtype)


def _product(multiply: Callable[[Tensor, Tensor], Tensor], a: Tensor, b: Tensor) -> Any:
    if a.dtype != b.dtype:
        return NotImplemented
    p, q, r, s = (part.contiguous() for x in (a, b) for part in (x.real, x.imag))
    return applied("complex", multiply(p, r) - multiply(q, s), multiply(p, s) + multiply(q, r))


def _added(multiply: Callable[[Tensor, Tensor], Tensor]) -> Callable[..., Tensor]:
    def spelling(c: Tensor, a: Tensor, b: Tensor, *, beta: Any = 1, alpha: Any = 1) -> Any:
        y = multiply(a, b) * alpha
        return y if beta == 0 else torch.add(y, c.expand_as(y), alpha=beta)

    return spelling


def _folded(x: Tensor, dim: int | None = None, keepdim: bool = False, *, dtype: Any = None) -> Any:
    """The product, by halves."""
    y = x.to(dtype or x.dtype)
    y = y.flatten() if dim is None or not x.dim() else y.movedim(dim, 0)
    if not len(y):
        y = y.new_ones(1, *y.shape[1:])
    while half := len(y) // 2:
        y = torch.cat([y[:half] * y[half : 2 * half], y[2 * half :]])
    return y[0].unsqueeze(dim) if keepdim and dim is not None and x.dim() else y[0]


def _running_product(x: Tensor, dim: int, *, dtype: Any = None) -> Tensor:
    y, gap = x.to(dtype or x.dtype).reshape(x.shape or -1).movedim(dim, 0), 1
    while gap < len(y):
        y, gap = torch.cat([y[:gap], y[gap:] * y[:-gap]]), 2 * gap
    return y.movedim(0, dim).reshape(x.shape)


def _variance(x: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    real, imag = (aten.var.correction(part, *args, **kwargs) for part in (x.real, x.imag))
    return real + imag  # type: ignore[no-any-return]


def _with_mean(spread: Callable[..., Tensor]) -> Callable[..., tuple[Tensor, Tensor]]:
    def spelling(x: Tensor, dim: Any = None, **kwargs: Any) -> tuple[Tensor, Tensor]:
        return spread(x, dim, **kwargs), x.mean(dim, kwargs.get("keepdim", False))

    return spelling


def _deviation(*args: Any, **kwargs: Any) -> Tensor:
    return _variance(*args, **kwargs).sqrt()


def _norm(x: Tensor, *args: Any, dtype: torch.dtype | None = None) -> Any:
    return aten.linalg_vector_norm(x.to(dtype or x.dtype).abs(), *args)


def _normal_(x: Tensor, mean: float = 0, std: float = 1, **generator: Any) -> Tensor:
    torch.view_as_real(x).normal_(mean, std / math.sqrt(2), **generator)
    return x


def _uniform_(x: Tensor, *args: Any, **generator: Any) -> Tensor:
    torch.view_as_real(x).uniform_(*args, **generator)
    return x


def _from_real(op: Operator, *args: Any, dtype: torch.dtype, **options: Any) -> Any:
    return op(*args, dtype=dtype.to_real(), **options).to(dtype)


def _on_truth(op: Operator, x: Tensor, *args: Any, **kwargs: Any) -> Any:
    return op(x != 0, *args, **kwargs)


_SPELLINGS: dict[Operator, Callable[..., Any]] = {
    **{x.default: functools.partial(_product, x) for x in (aten.mm, aten.bmm, aten.mv, aten.dot)},
    **{
        op: functools.partial(_on_truth, op)
        for packet in (aten.any, aten.all, aten.nonzero, aten.nonzero_static, aten.count_nonzero)
        for op in schemas.functional_overloads(packet)
    },
    **{x: functools.partial(_from_real, x) for x in (aten.eye.default, aten.eye.m)},
    aten.conj_physical.out: lambda z, out: out.copy_(applied("conj_physical", z)),
    aten.vdot.default: lambda a, b: torch.dot(a.conj(), b),
    aten.addmm.default: _added(torch.mm),
    aten.addmv.default: _added(torch.mv),
    aten.baddbmm.default: _added(torch.bmm),
    aten.addbmm.default: _added(lambda a, b: torch.bmm(a, b).sum(0)),
    aten.addr.default: _added(torch.outer),
    aten.prod.default: _folded,
    aten.prod.dim_int: _folded,
    aten.cumprod.default: _running_product,
    aten.var.correction: _variance,
    aten.std.correction: _deviation,
    aten.var_mean.correction: _with_mean(_variance),
    aten.std_mean.correction: _with_mean(_deviation),
    aten.linalg_vector_norm.default: _norm,
    aten.equal.default: lambda a, b: a.shape == b.shape and bool(operator.eq(a, b).all()),
    aten.normal_.default: _normal_,
    aten.uniform_.default: _uniform_,
}


def copy_(target: Tensor, source: Tensor) -> None:
    """One of them is complex. Either may be a conjugated view."""
    if not target.is_complex():
        if target.dtype != torch.bool:
            torch.zeros((), dtype=source.dtype, device="cpu").to(target.dtype)  # which warns
        target.copy_(source != 0 if target.dtype == torch.bool else source.real)
    elif not source.is_complex():
        target.real.copy_(source)
        target.imag.zero_()
    elif target.is_conj() == source.is_conj():
        a, b = (torch.view_as_real(x.conj() if x.is_conj() else x) for x in (target, source))
        a.copy_(b)
    elif target.is_conj():
        copy_(target.conj(), source.conj())
    else:
        copy_(target, applied("conj_physical", source.conj()))


def spelled(op: Operator, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    if op in _SPELLINGS:
        return _SPELLINGS[op](*args, **kwargs)
    if op._schema.is_mutable:
        return NotImplemented
    if op.overloadpacket.__name__ in FUNCTIONS:
        return _function(op, args, kwargs)
    is_linear = op.overloadpacket in linear.MOVES or op.overloadpacket in linear.SUMS
    return _by_parts(op, args, kwargs) if is_linear else NotImplemented
