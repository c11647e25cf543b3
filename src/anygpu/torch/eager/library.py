"""Operators of our own, for work that PyTorch has none for, or only one on lists."""

from collections.abc import Callable
from typing import Any

import torch

from anygpu.torch.schemas import Operator

LIBRARY = torch.library.Library("anygpu", "DEF")


def define(
    schema: str, results: Callable[..., Any], on_cpu: Callable[..., Any] | None = None
) -> Operator:
    """`results` makes empty tensors like those that the operator returns."""
    name = LIBRARY.define(schema)
    if on_cpu is not None:
        LIBRARY.impl(name, on_cpu, "CPU")
    torch.library.register_fake(f"anygpu::{name}", results, lib=LIBRARY)
    return getattr(torch.ops.anygpu, name).default  # type: ignore[no-any-return]
