"""PyTorch's element types, and ours."""

import torch

from anygpu.errors import UnsupportedError
from anygpu.ir import dtypes
from anygpu.ir.dtypes import DType

OURS: dict[torch.dtype, DType] = {getattr(torch, dtype.name): dtype for dtype in dtypes.ALL}
THEIRS: dict[DType, torch.dtype] = {ours: theirs for theirs, ours in OURS.items()}
USUAL_FLOATS = frozenset({torch.float16, torch.bfloat16, torch.float32})


def ours(dtype: torch.dtype) -> DType:
    if dtype not in OURS:
        raise UnsupportedError(f"kernels have no {dtype}")
    return OURS[dtype]


def default_float() -> DType:
    return ours(torch.get_default_dtype())
