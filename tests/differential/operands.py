"""The inputs and constants of a generated graph, and the numbers in them."""

import ml_dtypes
import numpy as np

import anygpu
from anygpu.ir import dtypes, sizes

_SPECIAL_FLOATS = (0, 1, -1, 0.5, 1000, -1000, 1e-3, np.inf, -np.inf, np.nan)
# By the width of the exponent. Products of the large overflow float16, and those of the small
# vanish in it. The huge and the tiny do so to their own type.
MAGNITUDES = {
    "large": {5: 300, 8: 1e5, 11: 1e30},
    "small": {5: 1e-3, 8: 1e-6, 11: 1e-30},
    "huge": {5: 1e4, 8: 1e18, 11: 1e150},
    "tiny": {5: 1e-6, 8: 1e-18, 11: 1e-150},
}


def _floats(generator, shape, dtype, kind):
    if kind == "grid":  # sums and products of these are exact, and ties are common
        return generator.integers(-8, 9, shape) / 4
    if kind == "positive":
        return generator.uniform(0.25, 2, shape)
    if kind == "scale":
        return generator.uniform(0.01, 0.05, shape)
    if kind == "weights":
        return generator.standard_normal(shape) / 4
    normal = generator.standard_normal(shape)
    if kind == "special":
        rare = generator.random(shape) < 0.05
        return np.where(rare, generator.choice(_SPECIAL_FLOATS, shape), normal)
    if kind in MAGNITUDES:
        return normal * MAGNITUDES[kind][ml_dtypes.finfo(dtype).nexp]
    return normal


def _integers(generator, shape, dtype, kind):
    low, high = dtypes.lowest(dtype), dtypes.highest(dtype)
    if kind == "normal":
        return generator.integers(low, high, shape, dtype, endpoint=True)
    small = generator.integers(1 if kind == "positive" else max(low, -9), 10, shape, dtype)
    if kind == "special":
        extremes = np.array([low, low + 1, high - 1, high, high // 2, high // 2 + 1], dtype)
        return np.where(generator.random(shape) < 0.3, generator.choice(extremes, shape), small)
    return small


def numbers(seed, shape, dtype, kind):
    generator = np.random.default_rng(seed)
    if dtype == dtypes.bool_:
        return np.asarray(generator.random(shape) < 0.6)
    if dtype in dtypes.FLOATS:
        return np.asarray(_floats(generator, shape, dtype, kind)).astype(dtype)
    return np.asarray(_integers(generator, shape, dtype, kind), dtype)


class Operands:
    """Makes a graph's leaves. `examples` are hints for its symbols, as a front end gives them."""

    def __init__(self, examples=None):
        self.graph = anygpu.Graph()
        self.symbols = {name: sizes.Symbol(name) for name in "nm"}
        self.graph.guards.examples.update(self.bindings(examples or {}))
        self._recipes, self.kinds = {}, set()

    def bindings(self, lengths):
        return {self.symbols[name]: length for name, length in lengths.items()}

    def input(self, shape, dtype, kind, seed):
        name = f"x{len(self.graph.inputs)}"
        self._recipes[name] = kind, seed
        self.kinds.add(kind)
        return self.graph.input(name, [self.symbols.get(size, size) for size in shape], dtype)

    def constant(self, shape, dtype, kind, seed):
        self.kinds.add(kind)
        return self.graph.constant(numbers(seed, shape, np.dtype(dtype), kind))

    def arrays(self, lengths, run):
        """Each run has other numbers, so that a result left over from the last one is wrong."""
        bindings, arrays = self.bindings(lengths), {}
        for name, value in self.graph.inputs.items():
            kind, seed = self._recipes[name]
            shape = [sizes.evaluate(size, bindings) for size in value.shape]
            arrays[name] = numbers((seed, run), shape, value.dtype, kind)
        return arrays
