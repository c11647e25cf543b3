"""Random numbers from a counter-based generator: each is a function of its key and its position."""

import math
from collections.abc import Sequence

from numpy.typing import DTypeLike

from anygpu.errors import InputError
from anygpu.ir import dtypes, sizes
from anygpu.ir.graph import Value
from anygpu.ir.sizes import Size
from anygpu.ops import creation, views
from anygpu.ops.elementwise import cast, cos, log1p, shift_left, shift_right, sqrt

# Threefry-2x32 with 20 rounds (Salmon et al., "Parallel random numbers: as easy as 1, 2, 3").
# Unlike Philox, it needs no 64-bit product.
_ROTATIONS = (13, 15, 26, 6), (17, 29, 16, 24)
_PARITY = 0x1BD11BDA


def random_bits(key: Value, shape: Sequence[Size]) -> tuple[Value, Value]:
    """Two independent tensors of uniform uint32."""
    if key.dtype != dtypes.uint32 or key.shape != (2,):
        raise InputError(f"a random key is uint32[2], but got {key.dtype}{list(key.shape)}")
    words = key[0], key[1], key[0] ^ key[1] ^ _PARITY
    a = creation.iota(key.graph, sizes.product(shape), dtypes.uint32) + words[0]
    b = words[1]
    for block in range(1, 6):
        for turn in _ROTATIONS[(block - 1) % 2]:
            a = a + b
            b = (shift_left(b, turn) | shift_right(b, 32 - turn)) ^ a
        a, b = a + words[block % 3], b + words[(block + 1) % 3] + block
    return views.reshape(a, shape), views.reshape(b, shape)


def _unit(bits: Value, digits: int) -> Value:
    return cast(shift_right(bits, 32 - digits), dtypes.float32) * 2.0**-digits


def random_uniform(key: Value, shape: Sequence[Size], dtype: DTypeLike = "float32") -> Value:
    """Uniform in [0, 1). `key` is two uint32, and equal keys give equal numbers."""
    # No more digits than the type holds, or some numbers would round up to 1.
    digits = {dtypes.float16: 11, dtypes.bfloat16: 8}.get(dtypes.as_dtype(dtype), 24)
    return cast(_unit(random_bits(key, shape)[0], digits), dtype)


def random_normal(key: Value, shape: Sequence[Size], dtype: DTypeLike = "float32") -> Value:
    """Standard normal. `key` is two uint32, and equal keys give equal numbers."""
    radius, angle = (_unit(bits, 24) for bits in random_bits(key, shape))
    return cast(sqrt(-2 * log1p(-radius)) * cos(2 * math.pi * (angle - 0.5)), dtype)
