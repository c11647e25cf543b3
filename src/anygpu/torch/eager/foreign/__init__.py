"""Operators on the element types that kernels lack, in terms of those that they have."""

from typing import Any

import torch

from anygpu.torch.eager.foreign import complex_numbers, float8
from anygpu.torch.schemas import Operator


def spelled(op: Operator, dtype: torch.dtype, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """The result of a call that involves `dtype`, or NotImplemented."""
    if dtype in float8.FORMATS:
        return float8.spelled(op, args, kwargs)
    return complex_numbers.spelled(op, args, kwargs) if dtype.is_complex else NotImplemented
