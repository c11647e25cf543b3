"""Shape folding: the elements of a small value, as sizes, while the graph is being built."""

import contextlib
import functools
import operator
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import numpy as np

from anygpu.ir import dtypes, sizes
from anygpu.ir.dtypes import Array
from anygpu.ir.graph import SIZES, Kind, Op, Source, Value, walk
from anygpu.ir.interpret import interpret
from anygpu.ir.sizes import Expr, Shape, Size, Symbol
from anygpu.ops import creation, elementwise, indexing, reductions, scalars, views

LARGEST = 64  # elements; anything larger is data, not a shape
_DEEPEST = 12  # larger values that an element is followed through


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
}
_REDUCTIONS = {
    "sum": operator.add,
    "prod": operator.mul,
    "min": sizes.minimum,
    "max": sizes.maximum,
}
_PLAIN = (dtypes.int32, dtypes.int64, dtypes.bool_)  # whose sizes are taken never to wrap around


def _is_small(value: Value) -> bool:
    size = value.size
    is_fixed = all(isinstance(n, int) for n in value.shape)
    return is_fixed and isinstance(size, int) and size <= LARGEST and value.source < Source.INPUTS


def is_foldable(value: Value) -> bool:
    return _is_small(value) and value.dtype not in dtypes.FLOATS


def _pointwise(value: Value, *items: Size) -> Size:
    op, source = value.op, value.inputs[-1].dtype
    if op is elementwise.WHERE:
        return sizes.shortened(_where(*items))
    if source not in dtypes.FLOATS and value.dtype in _PLAIN:
        if op is elementwise.CAST and value.dtype != dtypes.bool_:
            return items[0]
        if op in _RULES:
            with contextlib.suppress(_Unknown):
                return sizes.shortened(_RULES[op](*items) + 0)
    if not scalars.is_scalar_operation(op.name):
        raise _Unknown
    return scalars.applied(op.name, source, value.dtype, *items)


def _by_rule(value: Value, inputs: list[Array]) -> Any:
    """From the elements of all its inputs."""
    is_float = value.dtype in dtypes.FLOATS
    if value.op is SIZES:
        items = value.attrs["items"]
        if is_float:
            items = [scalars.applied("cast", dtypes.int64, value.dtype, x) for x in items]
        return np.array(items, object)
    if _expressions(tuple(value.attrs.values())):
        raise _Unknown
    if value.op in (indexing.TAKE, indexing.TAKE_ALONG):
        if any(isinstance(index, Expr) for index in inputs[1].flat):
            raise _Unknown
        inputs = [inputs[0], inputs[1].astype(np.int64)]
    if value.op.kind is Kind.VIEW and not (is_float and value.op is views.PAD):
        return value.op.numpy(*inputs, **value.attrs)
    if value.op is reductions.REDUCE and value.attrs["how"] in _REDUCTIONS and not is_float:
        combine = np.frompyfunc(_REDUCTIONS[value.attrs["how"]], 2, 1, identity=None)
        if inputs[0].size and value.dtype in (dtypes.int32, dtypes.int64):
            return combine.reduce(inputs[0], value.attrs["axes"], keepdims=True)
    if value.op.kind is Kind.POINTWISE:
        return np.frompyfunc(functools.partial(_pointwise, value), len(inputs), 1)(*inputs)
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
    if (items := value.graph.folded.get(value)) is None:
        raise _Unknown
    return np.array(items, object).reshape(_fixed_shape(value))


def _by_numpy(value: Value, given: Mapping[Value, Array]) -> list[int]:
    (array,) = interpret([value], given, {}, rounded=False)
    return [scalars.encoded(item, value.dtype) for item in array.ravel().tolist()]


def _on_numbers(value: Value) -> list[int]:
    """Any operation, if no symbol is left in its operands."""
    given = {x: _elements(x) for x in value.inputs}
    if _expressions((*value.attrs.values(), *(tuple(x.flat) for x in given.values()))):
        raise _Unknown
    return _by_numpy(value, {x: scalars.decoded(items, x.dtype) for x, items in given.items()})


def _element(value: Value, index: Shape, depth: int) -> Size:
    """One of a value that may be large, such as the last of some positions."""
    if _is_small(value) and depth:
        if value not in value.graph.folded:
            _fold(value)
        if all(isinstance(at, int) for at in index) or value.size == 1:
            place: Any = index if value.size != 1 else (0,) * value.rank
            item: Size = _elements(value).item(place)
            return item
    if depth < _DEEPEST:
        if value.op is creation.IOTA:
            is_plain = value.dtype in _PLAIN
            return (
                index[0] if is_plain else scalars.applied("cast", dtypes.int64, value.dtype, *index)
            )
        if value.op.index is not None:
            return _element(value.inputs[0], value.op.index(value, index), depth + 1)
        if value.op.kind is Kind.POINTWISE:
            return _pointwise(value, *(_element(x, index, depth + 1) for x in value.inputs))
    raise _Unknown


def _computed(value: Value) -> Iterable[Size]:
    if value.source is Source.CONSTANTS:
        folded = value.graph.folded  # from which an unrolled loop's next index is one step away
        known = [x for x in walk([value], stop=folded.__contains__) if x in folded]
        return _by_numpy(value, {x: scalars.decoded(_elements(x), x.dtype) for x in known})
    if not all(map(_is_small, value.inputs)):
        return [_element(value, index, 0) for index in np.ndindex(_fixed_shape(value))]
    try:
        return np.asarray(_by_rule(value, [*map(_elements, value.inputs)]), object).flat
    except _Unknown:
        return _on_numbers(value)


def _fold(value: Value) -> None:
    folded = value.graph.folded

    def is_leaf(x: Value) -> bool:
        return x in folded or x.source is Source.CONSTANTS

    for x in walk([value], stop=is_leaf):
        if x not in folded and _is_small(x):
            try:
                folded[x] = tuple(_computed(x))
            except _Unknown:
                folded[x] = None


def known_sizes(value: Value) -> Array | None:
    """An object array of the elements as sizes, or None if only a run can give them."""
    if not is_foldable(value):
        return None
    _fold(value)
    return None if value.graph.folded[value] is None else _elements(value)
