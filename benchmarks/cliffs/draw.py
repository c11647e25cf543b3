"""Draws one case: its sizes, its type, how its operands lie, and what is fused into it."""

import math
import random
from collections.abc import Sequence
from typing import TypeVar

import numpy as np

import anygpu
from anygpu import Value, ops
from anygpu.ir import dtypes
from benchmarks.models import Array, Inputs

T = TypeVar("T")

_FLOATS = ("float16", "float16", "float16", "float32", "bfloat16")
_SHARE_OF_ODD_SIZES = 0.3
_WIDEST_SPAN = 8  # between the limit and a case's largest operand


class Draw:
    """No operand has much more than `most` elements. `words` describe what has been drawn."""

    def __init__(self, seed: str, most: int, dtype: str | None = None) -> None:
        self._random, self._most = random.Random(seed), most
        self._numbers = np.random.default_rng(self._random.getrandbits(64))
        self.graph, self.dtype = anygpu.Graph(), dtype or self.pick(*_FLOATS)
        self.inputs: Inputs = {}
        self.words = [self.dtype]
        self.bytes = 0  # of the operands
        self.multiplied = "float32"  # the type whose rate bounds it
        self.needed = 1.0  # the share of its operations that no mask hides

    def pick(self, *options: T) -> T:
        return self._random.choice(options)

    def option(self, name: str, *options: T) -> T:
        self.words.append(f"{name}={(chosen := self.pick(*options))}")
        return chosen

    def size(self, least: int, most: int) -> int:
        """Of any magnitude alike. Most are round, as models' sizes are."""
        size = round(math.exp(self._random.uniform(math.log(least), math.log(most))))
        if self._random.random() > _SHARE_OF_ODD_SIZES:
            unit = 1 << max(size.bit_length() - 3, 0)
            size = max(size // unit * unit, least)
        return size

    def sizes(
        self, *ranges: tuple[int, int], within: Sequence[Sequence[int]] = (), times: int = 1
    ) -> list[int]:
        """So many `times` their product, or that of each group `within`, stays under the limit.

        The largest product is near that limit, since a small case only times a dispatch.
        """
        drawn, most = [self.size(*each) for each in ranges], max(self._most // times, 1)
        groups, least = within or [range(len(ranges))], most / self.size(1, _WIDEST_SPAN)

        def product(group: Sequence[int]) -> int:
            return math.prod(drawn[axis] for axis in group)

        while max(map(product, groups)) < least and (
            short := [axis for axis, size in enumerate(drawn) if 2 * size <= ranges[axis][1]]
        ):
            drawn[self.pick(*short)] *= 2
        for group in groups:
            while product(group) > most:
                drawn[self.pick(*(axis for axis in group if drawn[axis] > 1))] //= 2
        return drawn

    def _array(self, shape: Sequence[int], scale: float) -> Array:
        array = self._numbers.standard_normal(shape, np.float32) * np.float32(scale)
        return array.astype(dtypes.as_dtype(self.dtype))

    def given(self, array: Array) -> Value:
        name = f"x{len(self.inputs)}"
        self.inputs[name] = array
        self.bytes += array.nbytes
        return self.graph.input(name, array.shape, array.dtype)

    def input(self, *shape: int, order: Sequence[int] | None = None, scale: float = 1) -> Value:
        """`order` has its axes as they lie in memory."""
        order = order or range(len(shape))
        self.words.append("×".join(map(str, shape)))
        if list(order) != sorted(order):
            self.words[-1] += f"@{''.join(map(str, order))}"
        stored = self.given(self._array([shape[axis] for axis in order], scale))
        return ops.transpose(stored, np.argsort(order).tolist())

    def in_any_order(self, *shape: int) -> Value:
        axes = list(range(len(shape)))
        return self.input(*shape, order=self.pick(axes, axes, self._random.sample(axes, len(axes))))

    def picture(self, *shape: int) -> Value:
        """With its channels last in memory, as a convolution leaves them."""
        return self.input(*shape, order=[0, *range(2, len(shape)), 1])

    def integers(self, shape: Sequence[int], low: int, high: int, dtype: str) -> Array:
        return self._numbers.integers(low, high, shape).astype(dtype)

    def constant(self, array: Array) -> Value:
        self.bytes += array.nbytes
        return self.graph.constant(array)

    def weights(self, *shape: int, depth: int = 1) -> Value:
        """Sums of `depth` products keep the size of their terms."""
        return self.constant(self._array(shape, depth**-0.5))

    def followed(self, y: Value, channels: int = -1) -> Value:
        """By what a model would fuse into it."""
        sizes = [self.graph.guards.fix(size) for size in y.shape]
        per_channel = [n if axis == channels % y.rank else 1 for axis, n in enumerate(sizes)]
        match self.option("then", "nothing", "relu", "gelu", "silu", "residual"):
            case "nothing":
                return y
            case "residual":
                return y + (self.input(*sizes) if channels == -1 else self.picture(*sizes))
            case name:
                activated: Value = getattr(ops, name)(y + self.weights(*per_channel))
                return activated
