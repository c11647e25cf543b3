"""Operators of our own, for work that PyTorch has none for, or spells as several."""

import functools
import operator
from collections.abc import Callable
from typing import Any

import torch
from torch.autograd import forward_ad

from anygpu.torch.schemas import Operator

LIBRARY = torch.library.Library("anygpu", "DEF")

_keys_of, _thread_keys = torch._C._dispatch_keys, torch._C._dispatch_tls_local_include_set


def _bits(*names: str) -> int:
    sets = (torch._C.DispatchKeySet(torch._C._dispatch_key_parse(name)) for name in names)
    return functools.reduce(operator.or_, (x.raw_repr() for x in sets))


_UNUSUAL = ~_bits(
    *("PrivateUse1", "AutocastPrivateUse1", "AutogradPrivateUse1"),
    *("ADInplaceOrView", "BackendSelect"),
)


def define(
    schema: str, results: Callable[..., Any], on_cpu: Callable[..., Any] | None = None
) -> Operator:
    """`results` makes empty tensors like those that the operator returns."""
    name = LIBRARY.define(schema)
    if on_cpu is not None:
        LIBRARY.impl(name, on_cpu, "CPU")
    torch.library.register_fake(f"anygpu::{name}", results, lib=LIBRARY)
    return getattr(torch.ops.anygpu, name).default  # type: ignore[no-any-return]


def are_ordinary(*tensors: torch.Tensor | None) -> bool:
    """Whether they are on the device, and no subclass, mode, transform or lazy sign has a say."""
    keys = _thread_keys().raw_repr()
    for x in tensors:
        if x is not None:
            keys |= _keys_of(x).raw_repr()
    return not keys & _UNUSUAL


def may_have_tangents() -> bool:
    """Forward-mode differentiation would lose them in an operator of ours."""
    return forward_ad._current_level >= 0


def as_pytorch_spells(op: Operator, /, *args: Any, **kwargs: Any) -> Any:
    return op._op_dk(torch._C.DispatchKey.CompositeImplicitAutograd, *args, **kwargs)
