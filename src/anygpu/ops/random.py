"""Random numbers from a counter-based generator: each is a function of its key and its position."""

import math
from collections.abc import Sequence

import numpy as np
from numpy.typing import DTypeLike

from anygpu.errors import InputError
from anygpu.ir import dtypes, sizes
from anygpu.ir.dtypes import Array
from anygpu.ir.graph import Kind, Op, Operand, Value
from anygpu.ir.sizes import Size
from anygpu.ops import creation, views
from anygpu.ops.elementwise import apply, cast, cos, log1p, shift_right, sqrt

# Threefry-2x32 with 20 rounds (Salmon et al., "Parallel random numbers: as easy as 1, 2, 3").
# Unlike Philox, it needs no 64-bit product.
_ROTATIONS = (13, 15, 26, 6), (17, 29, 16, 24)
_PARITY = 0x1BD11BDA

_PHILOX_FACTORS = 0xD2511F53, 0xCD9E8D57
_PHILOX_KEY_STEPS = 0x9E3779B9, 0xBB67AE85


def _threefry(counter: Array, low: Array, high: Array) -> tuple[Array, Array]:
    words = low, high, low ^ high ^ np.uint32(_PARITY)
    a, b = counter + words[0], words[1]
    for block in range(1, 6):
        for turn in _ROTATIONS[(block - 1) % 2]:
            a = a + b
            b = (b << turn | b >> 32 - turn) ^ a
        a, b = a + words[block % 3], b + words[(block + 1) % 3] + block
    return a, b


# Primitives, since their hundred operations would be more than one kernel fuses.
_THREEFRY = (
    Op("threefry_first", Kind.POINTWISE, lambda *words: _threefry(*words)[0]),
    Op("threefry_second", Kind.POINTWISE, lambda *words: _threefry(*words)[1]),
)


def random_bits(key: Value, shape: Sequence[Size]) -> tuple[Value, Value]:
    """Two independent tensors of uniform uint32."""
    if key.dtype != dtypes.uint32 or key.shape != (2,):
        raise InputError(f"a random key is uint32[2], but got {key.dtype}{list(key.shape)}")
    counter = views.reshape(creation.iota(key.graph, sizes.product(shape), dtypes.uint32), shape)
    first, second = (apply(op, dtypes.uint32, [counter, key[0], key[1]]) for op in _THREEFRY)
    return first, second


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


def _wide_product(x: Value, factor: int) -> tuple[Value, Value]:
    """The high and the low word, from halves, since not every device has 64-bit integers."""
    x_high, x_low, (high, low) = shift_right(x, 16), x & 0xFFFF, divmod(factor, 1 << 16)
    first = x_high * low + shift_right(x_low * low, 16)
    second = x_low * high + (first & 0xFFFF)
    return x_high * high + shift_right(first, 16) + shift_right(second, 16), x * factor


def _advanced(counter: Sequence[Value], steps: Operand) -> list[Value]:
    words = []
    for word in counter:
        words.append(word + steps)
        steps = cast(words[-1] < word, dtypes.uint32)
    return words


def philox(state: Value, shape: Sequence[Size]) -> tuple[Value, Value]:
    """Uniform uint32 from Philox-4x32-10, and the next state.

    `state` is six uint32: a 128-bit counter from its lowest word, and then the key. The counter
    advances by one for every four numbers.
    """
    message = f"Philox's state is uint32[6], but got {state.dtype}{list(state.shape)}"
    if state.dtype != dtypes.uint32:
        raise InputError(message)
    state.graph.guards.require_equal(state.size, 6, message)
    *counter, low, high = (views.reshape(state, [6])[i] for i in range(6))
    count = sizes.product(views.as_shape(shape))
    blocks = sizes.ceil_divide(count, 4)
    following = views.stack([*_advanced(counter, blocks), low, high])
    a, b, c, d = _advanced(counter, creation.iota(state.graph, blocks, dtypes.uint32))
    for _ in range(10):
        (a_high, a_low), (c_high, c_low) = map(_wide_product, (a, c), _PHILOX_FACTORS)
        a, b, c, d = c_high ^ b ^ low, c_low, a_high ^ d ^ high, a_low
        low, high = low + _PHILOX_KEY_STEPS[0], high + _PHILOX_KEY_STEPS[1]
    words = views.reshape(views.stack([a, b, c, d], 1), [4 * blocks])
    return views.reshape(views.narrow(words, 0, 0, count), shape), views.reshape(
        following, state.shape
    )
