"""Graphs of pure, immutable values."""

from __future__ import annotations

import enum
import functools
import weakref
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from anygpu.errors import InputError
from anygpu.ir import sizes
from anygpu.ir.dtypes import Array, DType, as_dtype, native
from anygpu.ir.guards import Guards
from anygpu.ir.sizes import Expr, Shape, Size, Symbol


class Kind(enum.Enum):
    LEAF = enum.auto()  # has no inputs
    POINTWISE = enum.auto()  # maps elements; its inputs have its shape
    VIEW = enum.auto()  # moves elements, by index arithmetic in whichever kernel reads it
    KERNEL = enum.auto()  # needs a kernel of its own, which its neighbours fuse into


@dataclass(frozen=True, eq=False, repr=False)
class Op:
    """A primitive or composite operation.

    `numpy` is its definition, and takes the input arrays and the attributes. A composite also has
    a `decomposition`, which takes values instead. A view's `index` maps an index of the view to
    one of its input.
    """

    name: str
    kind: Kind
    numpy: Callable[..., Any]
    decomposition: Callable[..., Value] | None = None
    index: Callable[[Value, Shape], Shape] | None = None
    foldable: bool = True  # if not, its result counts as depending on the inputs

    def __repr__(self) -> str:
        return self.name


def _unbound(name: str) -> Array:
    raise InputError(f"input {name!r} is missing")


INPUT = Op("input", Kind.LEAF, _unbound, foldable=False)
CONSTANT = Op("constant", Kind.LEAF, lambda array, derivation=None: array)
SIZES = Op("sizes", Kind.LEAF, lambda items, shape, dtype: np.array(items, dtype).reshape(shape))


class Source(enum.IntEnum):
    """The latest thing that a value depends on."""

    CONSTANTS = 0
    SIZES = 1
    INPUTS = 2


# `ops` fills this in, since it defines what Python's operators mean.
OPERATORS: dict[str, Callable[..., Value]] = {}


def _operator(name: str, *, reflected: bool = False) -> Callable[[Value, Operand], Value]:
    def method(self: Value, other: Operand) -> Value:
        return OPERATORS[name](other, self) if reflected else OPERATORS[name](self, other)

    return method


@dataclass(frozen=True, eq=False, repr=False)
class Value:
    """A tensor in a graph, and the operation that computes it."""

    graph: Graph
    op: Op
    inputs: tuple[Value, ...]
    attrs: Mapping[str, Any]
    dtype: DType
    shape: Shape
    source: Source
    origin: tuple[str, ...]  # the front end's nodes that it stands for

    @property
    def rank(self) -> int:
        return len(self.shape)

    @functools.cached_property
    def size(self) -> Size:
        return sizes.product(self.shape)

    def __repr__(self) -> str:
        return f"<{self.op} {self.dtype}{list(self.shape)}>"

    def __bool__(self) -> bool:
        raise TypeError("a value of a graph has no truth value; use ops.where")

    def __neg__(self) -> Value:
        return OPERATORS["negative"](self)

    def __invert__(self) -> Value:
        return OPERATORS["invert"](self)

    def __getitem__(self, key: Any) -> Value:
        return OPERATORS["getitem"](self, key)

    __array_ufunc__ = None  # so that NumPy's scalars defer to the reflected operators
    __iter__ = None

    __add__, __radd__ = _operator("add"), _operator("add", reflected=True)
    __sub__, __rsub__ = _operator("subtract"), _operator("subtract", reflected=True)
    __mul__, __rmul__ = _operator("multiply"), _operator("multiply", reflected=True)
    __truediv__, __rtruediv__ = _operator("divide"), _operator("divide", reflected=True)
    __floordiv__, __mod__ = _operator("floor_divide"), _operator("mod")
    __pow__, __matmul__ = _operator("power"), _operator("matmul")
    __lt__, __gt__ = _operator("less"), _operator("greater")
    __le__, __ge__ = _operator("less_equal"), _operator("greater_equal")
    __and__, __or__ = _operator("bitwise_and"), _operator("bitwise_or")
    __xor__ = _operator("bitwise_xor")


Operand: TypeAlias = Value | float | Expr


def _is_symbolic(things: tuple[object, ...]) -> bool:
    return any(_is_symbolic(x) if isinstance(x, tuple) else isinstance(x, Expr) for x in things)


class Graph:
    """Makes the values of one computation. Equal operations on equal inputs give one value."""

    def __init__(self) -> None:
        self.inputs: dict[str, Value] = {}
        self.guards = Guards()
        self._symbols: dict[str, Symbol] = {}
        self.current_origin: tuple[str, ...] = ()
        # The elements of small values, as far as `ops.known` has worked them out.
        self.folded: weakref.WeakKeyDictionary[Value, Shape | None] = weakref.WeakKeyDictionary()
        self.tables: weakref.WeakSet[Value] = weakref.WeakSet()
        self._values: weakref.WeakValueDictionary[object, Value] = weakref.WeakValueDictionary()

    def input(self, name: str, shape: Sequence[Size | str], dtype: DTypeLike = "float32") -> Value:
        """A tensor that each run supplies. A string names a size that may change between runs."""
        if name in self.inputs:
            raise InputError(f"the graph already has an input named {name!r}")
        resolved: list[Size] = []
        for size in shape:
            if isinstance(size, str):
                resolved.append(self._symbols.setdefault(size, Symbol(size)))
            elif isinstance(size, Expr):
                resolved.append(size)
            elif isinstance(size, int | np.integer) and size >= 0:
                resolved.append(int(size))
            else:
                raise InputError(f"input {name!r}: {size!r} is neither a size nor a size's name")
        self.inputs[name] = self.add(INPUT, (), as_dtype(dtype), tuple(resolved), name=name)
        return self.inputs[name]

    def constant(self, array: ArrayLike, dtype: DTypeLike | None = None) -> Value:
        """A tensor that never changes. It is not copied until the graph is compiled."""
        data = native(array, dtype)
        return self.unrounded(data, as_dtype(data.dtype))

    def table(self, array: ArrayLike, dtype: DTypeLike | None = None) -> Value:
        """A constant that holds nothing of a user's weights, so that the cache may keep it."""
        self.tables.add(value := self.constant(array, dtype))
        return value

    def unrounded(self, data: Any, dtype: DType, **attrs: Any) -> Value:
        """A constant whose data may be wider than its type, as an intermediate result may be."""
        key = object()
        if data.size <= 64:  # later plans read it again, to write it into their shaders
            key, data = (dtype, data.dtype, data.shape, data.tobytes()), data.copy()
        return self._intern(key, CONSTANT, (), {"array": data, **attrs}, dtype, data.shape)

    def size_tensor(self, items: Sequence[Size], shape: Sequence[int], dtype: DType) -> Value:
        """A small integer tensor whose elements may be symbolic."""
        if not _is_symbolic(tuple(items)):
            return self.constant(np.array(items, np.int64).reshape(shape).astype(dtype))
        return self.add(
            SIZES, (), dtype, tuple(shape), items=tuple(items), shape=tuple(shape), dtype=dtype
        )

    def add(
        self, op: Op, inputs: Iterable[Value], dtype: DType, shape: Shape, /, **attrs: Any
    ) -> Value:
        inputs = tuple(inputs)
        if any(value.graph is not self for value in inputs):
            raise InputError(f"{op}: the operands belong to different graphs")
        key = (op, tuple(map(id, inputs)), dtype, shape, *attrs.items())
        return self._intern(key, op, inputs, attrs, dtype, shape)

    def _intern(
        self,
        key: object,
        op: Op,
        inputs: tuple[Value, ...],
        attrs: Mapping[str, Any],
        dtype: DType,
        shape: Shape,
    ) -> Value:
        value = self._values.get(key)
        if value is None:
            own = Source.SIZES if _is_symbolic((shape, *attrs.values())) else Source.CONSTANTS
            source = max([own if op.foldable else Source.INPUTS, *(x.source for x in inputs)])
            value = Value(self, op, inputs, attrs, dtype, shape, source, self.current_origin)
            self._values[key] = value
        return value

    @contextmanager
    def origin(self, names: Iterable[str]) -> Iterator[None]:
        """Attribute the values made in this block to the front end's nodes `names`."""
        outer, self.current_origin = self.current_origin, tuple(dict.fromkeys(names))
        try:
            yield
        finally:
            self.current_origin = outer


def walk(outputs: Iterable[Value], stop: Callable[[Value], bool] | None = None) -> list[Value]:
    """All that `outputs` depend on, inputs before users. Where `stop` holds, it goes no further."""
    order: list[Value] = []
    seen: set[Value] = set()
    path: list[Value] = []
    waiting = [iter(outputs)]  # the rest of the outputs, and of the inputs of each on the path
    while waiting:
        for value in waiting[-1]:
            if value in seen:
                continue
            seen.add(value)
            if (stop is not None and stop(value)) or not value.inputs:
                order.append(value)
            else:
                path.append(value)
                waiting.append(iter(value.inputs))
                break
        else:
            waiting.pop()
            if path:
                order.append(path.pop())
    return order
