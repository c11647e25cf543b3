"""Shape folding: the elements of a small value, as sizes, while the graph is being built."""

import functools
import operator
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np

from anygpu.ir import dtypes, sizes
from anygpu.ir.dtypes import Array
from anygpu.ir.graph import SIZES, Kind, Op, Source, Value, walk
from anygpu.ir.interpret import interpret
from anygpu.ir.sizes import Apply, Expr, Shape, Size, Symbol
from anygpu.ops import elementwise, indexing, reductions

LARGEST = 64  # elements; anything larger is data, not a shape


class _Unknown(Exception):
    """The form of the sizes does not decide the result."""


def _divide(a: Size, b: Size) -> Size:
    if not (sizes.is_nonnegative(a) and sizes.is_nonnegative(b)):
        raise _Unknown
    return a // b


def _less_equal(a: Size, b: Size) -> bool:
    if not (sizes.is_nonnegative(b - a) or sizes.is_nonnegative(a - b - 1)):
        raise _Unknown
    return sizes.is_nonnegative(b - a)


def _equal(a: Size, b: Size) -> bool:
    if a != b and not (sizes.is_nonnegative(a - b - 1) or sizes.is_nonnegative(b - a - 1)):
        raise _Unknown
    return a == b


def _where(condition: Size, a: Size, b: Size) -> Size:
    return b + condition * (a - b)


_RULES: dict[Op, Callable[..., Any]] = {
    elementwise.add.op: operator.add,
    elementwise.subtract.op: operator.sub,
    elementwise.multiply.op: operator.mul,
    elementwise.negative.op: operator.neg,
    elementwise.divide.op: _divide,
    elementwise.fmod.op: lambda a, b: a - b * _divide(a, b),
    elementwise.minimum.op: sizes.minimum,
    elementwise.maximum.op: sizes.maximum,
    elementwise.absolute.op: lambda a: sizes.maximum(a, -a),
    elementwise.equal.op: _equal,
    elementwise.less.op: lambda a, b: _less_equal(a + 1, b),
    elementwise.less_equal.op: _less_equal,
    elementwise.WHERE: _where,
}


def is_foldable(value: Value) -> bool:
    size = value.size
    small = (
        all(isinstance(n, int) for n in value.shape) and isinstance(size, int) and size <= LARGEST
    )
    return small and value.source < Source.INPUTS and value.dtype not in dtypes.FLOATS


def _by_rule(value: Value, inputs: list[Array]) -> Any:
    if value.op is SIZES:
        return np.array(value.attrs["items"], object).reshape(value.attrs["shape"])
    attrs = [
        x for attr in value.attrs.values() for x in (attr if isinstance(attr, tuple) else [attr])
    ]
    if any(isinstance(attr, Expr) for attr in attrs):
        raise _Unknown
    if value.op in (indexing.TAKE, indexing.TAKE_ALONG):
        if any(isinstance(index, Expr) for index in inputs[1].flat):
            raise _Unknown
        inputs[1] = inputs[1].astype(np.int64)
    if value.op.kind is Kind.VIEW:
        return value.op.numpy(*inputs, **value.attrs)
    if value.op is elementwise.CAST and value.dtype in (dtypes.int32, dtypes.int64):
        return inputs[0]
    if value.op is reductions.REDUCE and value.attrs["how"] in ("sum", "prod"):
        return getattr(np, value.attrs["how"])(inputs[0], value.attrs["axes"], keepdims=True)
    if value.op in _RULES and value.dtype in (dtypes.int32, dtypes.int64, dtypes.bool_):
        rule = _RULES[value.op]
        return np.frompyfunc(lambda *items: sizes.shortened(rule(*items) + 0), len(inputs), 1)(
            *inputs
        )
    raise _Unknown


def _expressions(thing: object) -> list[Expr]:
    if isinstance(thing, tuple):
        return [size for item in thing for size in _expressions(item)]
    return [thing] if isinstance(thing, Expr) else []


def symbols_in(values: Iterable[Value]) -> list[Symbol]:
    """In the order in which they were made."""
    expressions = _expressions(tuple((x.shape, *x.attrs.values()) for x in values))
    found = frozenset[Symbol]().union(*map(sizes.symbols_of, expressions))
    return sorted(found, key=lambda symbol: symbol.serial)


def _fixed_shape(value: Value) -> tuple[int, ...]:
    return tuple(map(value.graph.guards.fix, value.shape))


def _elements(value: Value) -> Array:
    return np.array(value.graph.folded[value], object).reshape(_fixed_shape(value))


def _by_host(value: Value) -> Shape:
    """Sizes that run NumPy for each new binding: for arithmetic in floats, for example."""

    def is_known(x: Value) -> bool:  # NumPy would take a list with a large uint64 for floats
        return x in value.graph.folded and (x.source is Source.SIZES or x.dtype != dtypes.uint64)

    # Starting from folded operands keeps arithmetic on a tensor's fixed sizes free of its symbols.
    order = walk([value], stop=is_known)
    known = {x: value.graph.folded[x] for x in order if is_known(x)}
    symbols = symbols_in(x for x in order if x not in known)
    operands = list(dict.fromkeys([*symbols, *_expressions(tuple(known.values()))]))

    @functools.lru_cache(maxsize=64)
    def compute(*arguments: int) -> list[int]:
        numbers: dict[Size, Any] = dict(zip(operands, arguments, strict=True))
        given = {
            x: np.reshape([numbers.get(n, n) for n in items], _fixed_shape(x))
            for x, items in known.items()
        }
        array = interpret([value], given, {symbol: numbers[symbol] for symbol in symbols})[0]
        return [int(item) for item in array.flat]

    def element(position: int) -> Size:
        def computed(*arguments: int) -> int:
            return compute(*arguments)[position]

        return Apply(computed, *operands, nonnegative=False) if operands else computed()

    return tuple(map(element, range(value.graph.guards.fix(value.size))))


def _fold(value: Value) -> Array:
    folded = value.graph.folded
    for x in walk([value], stop=lambda x: x in folded or x.source is Source.CONSTANTS):
        if x in folded or not is_foldable(x):
            continue
        try:
            if x.source is Source.CONSTANTS or not all(map(is_foldable, x.inputs)):
                raise _Unknown
            folded[x] = tuple(np.asarray(_by_rule(x, [*map(_elements, x.inputs)]), object).flat)
        except _Unknown:
            folded[x] = _by_host(x)
    return _elements(value)


def known_sizes(value: Value) -> Array | None:
    """An object array of the elements as sizes, or None if `value` is not `is_foldable`."""
    return _fold(value) if is_foldable(value) else None
