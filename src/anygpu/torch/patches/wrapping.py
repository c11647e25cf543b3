"""Replaces a function of another library by one that may still call it."""

import functools
import sys
from collections.abc import Callable
from types import ModuleType
from typing import Any


def around(owner: object, name: str, ours: Callable[..., Any]) -> None:
    """`ours` takes the function that it replaces, and then the arguments."""
    usual = getattr(owner, name)

    @functools.wraps(usual)
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        return ours(usual, *args, **kwargs)

    setattr(owner, name, wrapper)


def around_everywhere(module: ModuleType, name: str, ours: Callable[..., Any]) -> None:
    """Also in the modules that have imported it by name already."""
    usual = getattr(module, name)
    around(module, name, ours)
    for other in list(sys.modules.values()):
        # Asking a lazy module for an attribute would load it.
        names = object.__getattribute__(other, "__dict__") if isinstance(other, ModuleType) else {}
        if names.get(name) is usual:
            names[name] = getattr(module, name)
