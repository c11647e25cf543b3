"""Pinned memory, for which PyTorch would ask an allocator written in C++.

Uploads go through staging memory anyway, so a pinned tensor is an ordinary one with a mark.
"""

import functools
import pkgutil
from collections.abc import Callable
from typing import Any

import torch
import torch.jit._builtins
from torch import Tensor

_FACTORIES = """
    empty empty_like empty_strided zeros zeros_like ones ones_like full full_like arange rand randn
    randint randperm eye linspace tensor
"""


def _marked(x: Tensor) -> Tensor:
    if type(x) is Tensor and x.is_cpu:
        vars(x.untyped_storage())["is_marked_pinned"] = True
    return x


class _Factory:
    """To those who look functions up, as modes and compilers do, it is the one that it wraps.

    A kernel in the dispatcher would spare this, but put Python into every allocation of the CPU.
    """

    def __init__(self, usual: Callable[..., Tensor]) -> None:
        self._usual = usual
        functools.update_wrapper(self, usual)

    def __call__(self, *args: Any, **kwargs: Any) -> Tensor:
        if kwargs.get("pin_memory") is not True:
            return self._usual(*args, **kwargs)
        return _marked(self._usual(*args, **kwargs | {"pin_memory": False}))

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return type(self._usual)

    def __getattr__(self, name: str) -> Any:
        return getattr(vars(self).get("_usual"), name)

    def __eq__(self, other: object) -> bool:
        return other is self or other is self._usual

    def __hash__(self) -> int:
        return hash(self._usual)

    def __repr__(self) -> str:
        return repr(self._usual)

    def __reduce_ex__(self, protocol: object) -> tuple[Any, ...]:
        return pkgutil.resolve_name, (f"torch:{self._usual.__name__}",)


def install(ops: torch.library.Library) -> None:
    ops.impl("_pin_memory", lambda x, device=None: _marked(x.clone()), "CPU")
    ops.impl(
        "is_pinned", lambda x, device=None: "is_marked_pinned" in vars(x.untyped_storage()), "CPU"
    )
    for name in _FACTORIES.split():
        setattr(torch, name, factory := _Factory(getattr(torch, name)))
        torch.jit._builtins._register_builtin(factory, f"aten::{name}")
