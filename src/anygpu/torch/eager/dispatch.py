"""The table of the device's kernels, for PyTorch's dispatcher."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from anygpu.torch import schemas
from anygpu.torch.dtypes import OURS
from anygpu.torch.eager.decompose import any_operator, decompositions
from anygpu.torch.eager.fallback import on_cpu
from anygpu.torch.eager.foreign import complex_numbers, float8
from anygpu.torch.eager.kernel import EagerKernel
from anygpu.torch.lowerings.registry import COMPOSITES, LOWERINGS
from anygpu.torch.runtime import context, memory, transfers, views
from anygpu.torch.schemas import Operator

aten = torch.ops.aten

_VIEWS = (
    *(aten.unfold.default, aten.is_set_to.default),
    *(aten.view_as_real.default, aten.view_as_complex.default),
    *(aten.set_.source_Storage, aten.set_.source_Storage_storage_offset, aten.set_.source_Tensor),
)

_COPIED = {*OURS, *float8.FORMATS, torch.complex32, torch.complex64, torch.complex128}
_AS_USUAL = {None, False, torch.strided, torch.preserve_format}

_copy_kernel = EagerKernel(aten.copy_.default, LOWERINGS[aten.copy.default], in_place=True)
_cast_kernel = EagerKernel(aten._to_copy.default, LOWERINGS[aten._to_copy.default])
_clone_kernel = EagerKernel(aten.clone.default, LOWERINGS[aten.clone.default])
_generic_to_copy = memory.on_metadata(aten._to_copy.default)  # which allocates, and calls `copy_`


def _copy_within(target: Tensor, source: Tensor) -> None:
    types = {target.dtype, source.dtype}
    if context.current().queue is None or not types <= _COPIED:
        if not transfers.copy_bytes(target, source):
            on_cpu(aten.copy_.default, (target, source), {}, f"kernels have no {source.dtype}")
    elif target.is_neg() or source.is_neg():
        plain = [torch._neg_view(x) if x.is_neg() else x for x in (target, source)]
        if target.is_neg() and not source.is_neg():
            plain[1] = source.to(target.dtype)
        _copy_within(plain[0], plain[1] if target.is_neg() == source.is_neg() else -plain[1])
    elif target.is_complex() or source.is_complex():
        complex_numbers.copy_(target, source)
    elif types & float8.FORMATS:
        float8.copy_(target, source)
    else:
        _copy_kernel(target, source)


def copy_(target: Tensor, source: Tensor, non_blocking: bool = False) -> Tensor:
    if not isinstance(source, Tensor):
        return target.fill_(source)
    if not memory.is_ours(target):
        transfers.download(target, source)
    elif not memory.is_ours(source):
        transfers.upload(target, source.cpu())
    elif transfers.is_plain(source) and transfers.is_plain(target):
        _copy_kernel(target, source)
    else:
        _copy_within(target, source)
    return target


def _to_copy(
    x: Tensor, dtype: torch.dtype | None = None, device: torch.device | None = None, **options: Any
) -> Any:
    """Autocast calls this for most operands."""
    is_usual, dtype = _AS_USUAL.issuperset(options.values()), dtype or x.dtype
    if not memory.is_ours(x):
        if is_usual and x.is_cpu and x.dtype == dtype and x.is_contiguous():
            return transfers.to_device(x)
    elif (device is None or device in memory.DEVICES) and options.get("layout") in _AS_USUAL:
        if dtype in OURS and transfers.is_plain(x):
            if is_usual:
                return _cast_kernel(x, dtype=dtype)
            return _cast_kernel(x, dtype=dtype, memory_format=options.get("memory_format"))
        if dtype in OURS and x.dtype in float8.FORMATS and is_usual and context.has_gpu():
            return float8.converted(x, dtype)
    options["non_blocking"] = False  # or it would pin memory
    return _generic_to_copy(x, dtype=dtype, device=device, **options)


def _clone(x: Tensor, **options: Any) -> Any:
    """PyTorch resolves a lazy sign by this operator, so it is the only one that meets them."""
    if transfers.is_plain(x):
        return _clone_kernel(x, **options)
    return copy_(torch.empty_like(x, **options), x)


def _index_put_(
    usual: Callable[..., Any], x: Tensor, indices: list[Any], value: Tensor, *rest: bool
) -> Any:
    """`x[mask] = number` needs no positions, for which it would have to wait."""
    (mask, *others), accumulates = indices or [None], any(rest[:1])
    if (
        (others or accumulates or mask is None or value.dim())
        or (mask.dtype, mask.shape, value.dtype) != (torch.bool, x.shape[: mask.dim()], x.dtype)
        or not (memory.is_ours(x) and memory.is_ours(mask) and transfers.is_plain(x))
    ):
        return usual(x, indices, value, *rest)
    return x.masked_fill_(mask[(..., *[None] * (x.dim() - mask.dim()))], value)


def _set_empty(x: Tensor) -> Tensor:
    return x.set_(x.new_empty(0).untyped_storage())


def kernels() -> dict[Operator, Callable[..., Any]]:
    """Later entries replace earlier ones."""
    found: dict[Operator, Callable[..., Any]] = {}
    # PyTorch would otherwise allocate the result and call the `out=` form, at the cost of a copy.
    spelled = [op for op in decompositions() if schemas.has_kernel(op, "CPU") and not op.is_view]
    for op in (*spelled, *COMPOSITES):
        found[op] = functools.partial(any_operator, op)
    for op, lowering in LOWERINGS.items():
        if lowering.eager and op.namespace != "prims":
            found[op] = EagerKernel(op, lowering)
            in_place = None if op._schema.is_mutable else schemas.in_place_of(op)
            if in_place and not schemas.has_kernel(in_place, "CompositeImplicitAutograd"):
                found[in_place] = EagerKernel(in_place, lowering, in_place=True)
    put = aten._index_put_impl_.default
    return found | {
        put: functools.partial(_index_put_, found[put]),
        **{op: memory.on_metadata(op) for op in _VIEWS},
        aten.as_strided.default: views.as_strided,
        aten._reshape_alias.default: views.as_strided,
        aten.view.default: views.view,
        aten.set_.default: _set_empty,
        aten.empty.memory_format: memory.empty,
        aten.empty_strided.default: memory.empty_strided,
        aten._efficientzerotensor.default: torch.zeros,
        aten.resize_.default: memory.resize_,
        aten.copy_.default: copy_,
        aten._copy_from.default: lambda source, target, _=False: copy_(target, source),
        aten._to_copy.default: _to_copy,
        aten.clone.default: _clone,
        aten.conj_physical_.default: lambda x: x.copy_(x.conj_physical()) if x.is_complex() else x,
        aten._local_scalar_dense.default: transfers.item,
    }
