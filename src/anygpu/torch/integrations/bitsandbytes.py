"""Adds the device to bitsandbytes, whose own kernels in PyTorch's operators do most of the work.

The 4-bit weights that every step decodes get a kernel of ours.
"""

import functools
import math
from collections.abc import Sequence
from types import ModuleType
from typing import Any

import torch
from torch import Tensor

from anygpu import ops
from anygpu.errors import InputError
from anygpu.ir import dtypes
from anygpu.ir.graph import Value
from anygpu.torch.eager import library
from anygpu.torch.eager.kernel import EagerKernel
from anygpu.torch.lowerings.registry import LOWERINGS, lowering
from anygpu.torch.runtime import context

_DECODE = library.define(
    "decode_4bit(Tensor pairs, Tensor scales, Tensor code, int block, int[] shape, "
    "ScalarType dtype) -> Tensor",
    lambda pairs, scales, code, block, shape, dtype: pairs.new_empty(shape, dtype=dtype),
)


@lowering(_DECODE)
def _decode(
    pairs: Value, scales: Value, code: Value, block: int, shape: Sequence[int], dtype: object
) -> Value:
    """The first of two numbers is in a byte's high half."""
    places = ops.iota(pairs.graph, math.prod(shape))
    byte = ops.cast(ops.indexing.take(pairs, places // 2, 0), dtypes.int32)
    index = ops.shift_right(byte, 4 - (places & 1) * 4) & 15
    numbers = ops.indexing.take(code, index, 0) * ops.indexing.take(scales, places // block, 0)
    return ops.reshape(numbers, shape)


def install(module: ModuleType) -> None:
    module.supported_torch_devices.add(context.NAME)
    library.LIBRARY.impl(_DECODE, EagerKernel(_DECODE, LOWERINGS[_DECODE]), "PrivateUse1")

    @functools.cache
    def code(kind: str) -> Tensor:
        with torch.inference_mode(False):
            return module.functional.get_4bit_type(kind, context.NAME)  # type: ignore[no-any-return]

    def dequantise(
        packed: Tensor, scales: Tensor, block: int, kind: str, shape: list[int], dtype: torch.dtype
    ) -> Any:
        pairs, count = packed.reshape(-1).view(torch.uint8), math.prod(shape)
        if 2 * len(pairs) < count or scales.numel() * block < count:
            raise InputError(f"the 4-bit weights or their scales are too few for {shape}")
        return _DECODE(pairs, scales.reshape(-1).float(), code(kind), block, shape, dtype)

    torch.library.register_kernel("bitsandbytes::dequantize_4bit", context.NAME, dequantise)
