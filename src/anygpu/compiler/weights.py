"""Says how each weight's buffer is filled, without putting any of a user's weights in a module.

What comes from a model's files is copied or packed on the GPU. The host computes the rest: tables,
the constants of a graph that was built in Python, and what the device has no kernel for.
"""

import functools
import hashlib
from collections.abc import Callable, Hashable, Mapping
from typing import NamedTuple

import numpy as np

from anygpu import threads
from anygpu.compiler.constants import derivation_of
from anygpu.compiler.optimise import Optimised
from anygpu.compiler.passes.fuse import is_weight
from anygpu.compiler.passes.orders import row_major, same_layout
from anygpu.ir import dtypes
from anygpu.ir.dtypes import Array, DType
from anygpu.ir.graph import CONSTANT, Graph, Value, walk
from anygpu.kernels.problem import PACK, Order
from anygpu.module.function import Extent, Files, Function, Weight
from anygpu.ops import elementwise, views
from anygpu.ops.known import LARGEST

_LARGEST_TABLE = 4 << 20  # bytes that a module holds itself
_HASHING_THREADS = 16

# Compiles graphs, each with its only output. It gives None for one that the device cannot run.
CompilePackers = Callable[[Mapping[str, Value]], Mapping[str, Function | None]]


class Stored(NamedTuple):
    """A constant, in the order and the type that kernels load it in."""

    constant: Value
    order: Order
    dtype: DType

    def packed(self) -> Array:
        ordered = np.asarray(self.constant.attrs["array"]).transpose(self.order)
        return ordered.astype(self.dtype, order="C", copy=False).reshape(-1).view(np.uint8)


class _Recipe(NamedTuple):
    root: Value
    sources: dict[Value, Extent]
    is_public: bool  # whether all its other leaves are


def is_public(array: Array) -> bool:
    """A number, a shape or a few indices, and so no weight."""
    return array.size <= (LARGEST if array.dtype in (dtypes.int64, dtypes.bool_) else 1)


def _key(*parts: object) -> str:
    return hashlib.sha256(repr(parts).encode()).hexdigest()[:32]


def _recipe(constant: Value, files: Files | None) -> _Recipe:
    root, sources, are_public = derivation_of(constant), {}, True
    for leaf in filter(is_weight, walk([root])):
        array = leaf.attrs["array"]
        if leaf in leaf.graph.tables or is_public(array):
            continue
        extent = files.locate(array) if files and array.dtype == leaf.dtype else None
        if extent is None:
            are_public = False
        else:
            sources[leaf] = extent
    return _Recipe(root, sources, are_public)


def _is_copy(stored: Stored, root: Value) -> bool:
    shape = root.shape
    while root.op is views.RESHAPE:
        root = root.inputs[0]
    is_plain = same_layout(shape, stored.order, row_major(len(shape)))
    return root.op is CONSTANT and root.dtype == stored.dtype and is_plain


def _structure(stored: Stored, recipe: _Recipe) -> str:
    """Equal for weights that one function can pack."""
    numbers = {value: number for number, value in enumerate(walk([recipe.root]))}

    def described(x: Value) -> Hashable:
        if x.op is not CONSTANT:
            return x.op.name, tuple(x.attrs.items()), *map(numbers.get, x.inputs)
        return None if x in recipe.sources else x.attrs["array"].tobytes()

    return _key([(described(x), x.dtype.name, x.shape) for x in numbers], stored[1:])


def _packing(stored: Stored, recipe: _Recipe) -> Value:
    """The weight in a graph of its own, whose inputs are the sources."""
    graph, copies = Graph(), dict[Value, Value]()
    for x in walk([recipe.root]):
        with graph.origin(x.origin):
            if x in recipe.sources:
                copies[x] = graph.input(f"{len(graph.inputs)}", x.shape, x.dtype)
            elif x.op is CONSTANT:
                graph.tables.add(copies.setdefault(x, graph.unrounded(x.attrs["array"], x.dtype)))
            else:
                copies[x] = graph.add(
                    x.op, map(copies.__getitem__, x.inputs), x.dtype, x.shape, **x.attrs
                )
    return views.transpose(elementwise.cast(copies[recipe.root], stored.dtype), stored.order)


class Weights:
    """`keys`, `weights` and `packers` are those of the graph that `describe` was last given."""

    def __init__(self, files: Files | None, compile: CompilePackers) -> None:
        self._files, self._compile = files, compile
        self._described: dict[Stored, tuple[str, Weight]] = {}
        self._compiled: dict[str, Function | None] = {}
        self._on_host: dict[str, Stored] = {}
        self._fresh: dict[str, Array] = {}  # which have not been uploaded yet
        self.keys: dict[Value, str] = {}
        self.weights: dict[str, Weight] = {}
        self.packers: dict[str, Function] = {}

    def describe(self, optimised: Optimised) -> None:
        stored = {
            value: Stored(
                value.inputs[0] if value.op is PACK else value,
                optimised.orders[value],
                optimised.storage.get(value, value.dtype),
            )
            for group in optimised.placement.groups
            for value in filter(is_weight, group.reads)
        }
        new = {
            x: _recipe(x.constant, self._files) for x in stored.values() if x not in self._described
        }
        packed = {
            x: _structure(x, recipe)
            for x, recipe in new.items()
            if recipe.sources and recipe.is_public and not _is_copy(x, recipe.root)
        }
        missing = {name: x for x, name in packed.items() if name not in self._compiled}
        self._compiled |= self._compile({name: _packing(x, new[x]) for name, x in missing.items()})

        describe = functools.partial(self._weight, new, packed)
        with threads.in_parallel(describe, new, _HASHING_THREADS) as described:
            self._described.update(zip(new, described, strict=True))
        self.keys = {value: self._described[x][0] for value, x in stored.items()}
        self.weights = dict(self._described[x] for x in stored.values())
        self.packers = {name: x for name, x in self._compiled.items() if x is not None}

    def _weight(
        self, recipes: Mapping[Stored, _Recipe], packed: Mapping[Stored, str], stored: Stored
    ) -> tuple[str, Weight]:
        recipe, packer = recipes[stored], packed.get(stored)
        sources = tuple(recipe.sources.values())
        size = stored.constant.attrs["array"].size * stored.dtype.itemsize
        if self._files and sources and recipe.is_public and (not packer or self._compiled[packer]):
            digests = [*map(self._files.digest, sources)]
            key = _key(packer, digests) if packer else _key(*digests)
            return key, Weight(size, sources, packer)
        data = stored.packed()
        key = _key(hashlib.sha256(data.data).digest())
        if recipe.is_public and not sources and size <= _LARGEST_TABLE:
            return key, Weight(size, table=data.tobytes())
        self._on_host[key], self._fresh[key] = stored, data
        return key, Weight(size)

    def computed(self, key: str) -> Array:
        """The bytes of a weight that has neither sources nor a table."""
        fresh = self._fresh.pop(key, None)
        return self._on_host[key].packed() if fresh is None else fresh

    def forget_bytes(self) -> None:
        self._fresh.clear()
