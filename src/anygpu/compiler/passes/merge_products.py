"""Merges projections of one input, such as attention's queries, keys and values, into one product.

It applies to three or more with constant weights, which may be quantised alike. Two are usually a
gate and what it gates, where one product is better off in the epilogue of the other.
"""

import functools
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

from anygpu.compiler.constants import folded
from anygpu.compiler.passes.algebra import ADD
from anygpu.ir import sizes
from anygpu.ir.graph import CONSTANT, Kind, Source, Value, walk
from anygpu.ir.rewrite import rebuild, users
from anygpu.ir.sizes import Index
from anygpu.kernels.codegen.tiles import HALF_RUN
from anygpu.ops import creation, matrix, views

_FEWEST = 3
_MOST_STEPS = 128  # in computing one's weights, which joining recurses through

_Parts = tuple[Value, ...]


class _Projection(NamedTuple):
    product: Value
    bias: Value
    result: Value  # the product with its bias, perhaps reshaped


def _projection(product: Value, readers: Mapping[Value, list[Value | None]]) -> _Projection:
    def only_reader(value: Value) -> Value | None:
        return readers[value][0] if len(readers[value]) == 1 else None

    columns = product.shape[-1]
    x, reader = product, only_reader(product)
    if reader is not None and reader.op is views.RESHAPE and reader.shape[-1:] == (columns,):
        x, reader = reader, only_reader(reader)
    if reader is not None and reader.op is ADD:
        bias = views.unbroadcast(reader.inputs[reader.inputs[0] is x])
        if bias.source is Source.CONSTANTS and set(bias.shape[:-1]) <= {1}:
            bias = views.broadcast_to(views.reshape(bias, (-1,)), (columns,))
            return _Projection(product, bias, reader)
    return _Projection(product, creation.full(product.graph, (columns,), 0, product.dtype), product)


def _source_axes(view: Value, axis: int) -> list[int] | None:
    """The axis of its input that `axis` of a view is, or none if it is broadcast, or else None."""
    index = tuple(Index(f"i{number}", size) for number, size in enumerate(view.shape))
    assert view.op.index is not None
    source, shape = view.op.index(view, index), view.inputs[0].shape
    axes = [a for a, at in enumerate(source) if index[axis] in sizes.variables_of(at)]
    whole = all((source[a], shape[a]) == (index[axis], view.shape[axis]) for a in axes)
    return axes if whole and len(axes) <= 1 else None


def _join(parts: _Parts, axis: int, joined: Callable[[_Parts, int], Value | None]) -> Value | None:
    """The concatenation of weights that are computed alike, from those of their constants.

    So quantised weights are joined as codes and as scales, and stay quantised.
    """

    def form(x: Value) -> object:
        own = {} if x.op is CONSTANT else x.attrs
        attrs = {name: attr for name, attr in own.items() if name != "shape"}
        return x.op, x.dtype, x.shape[:axis], x.shape[axis + 1 :], attrs

    first = parts[0]
    if any(form(x) != form(first) for x in parts):
        return None
    if first.op is CONSTANT:
        return folded(views.concat(parts, axis))

    sources = list(zip(*(x.inputs for x in parts), strict=True))
    if first.op.kind is Kind.POINTWISE:
        inputs = [joined(source, axis) for source in sources]
    elif first.op.index is not None:
        axes, *others = (_source_axes(x, axis) for x in parts)
        if axes is None or any(other != axes for other in others):
            return None
        same = first.inputs[0] if len(set(sources[0])) == 1 else None
        inputs = [joined(sources[0], axes[0]) if axes else same]
    else:
        return None
    found = [x for x in inputs if x is not None]
    if len(found) < len(inputs):
        return None

    length = sizes.total(x.shape[axis] for x in parts)
    shape = (*first.shape[:axis], length, *first.shape[axis + 1 :])
    attrs = {name: shape if name == "shape" else attr for name, attr in first.attrs.items()}
    return first.graph.add(first.op, found, first.dtype, shape, **attrs)


def merge_products(outputs: Sequence[Value]) -> list[Value]:
    readers = users(outputs)
    siblings: dict[Value, list[_Projection]] = defaultdict(list)
    for value in walk(outputs):
        if value.op is matrix.MATMUL and value.rank == 2:
            a, b = value.inputs
            is_constant = b.source is Source.CONSTANTS and len(walk([b])) <= _MOST_STEPS
            if is_constant and b.shape[1] % HALF_RUN == 0 and not value.attrs:
                siblings[a].append(_projection(value, readers))
    parts: dict[Value, Value] = {}

    @functools.cache  # a constant that the weights read twice is still joined once
    def joined(parts: _Parts, axis: int) -> Value | None:
        return _join(parts, axis, joined)

    def rule(old: Value, new: Value) -> Value | None:
        everyone = siblings.get(old, [])
        plain = [p for p in everyone if p.product.inputs[1].op is CONSTANT]
        computed = [p for p in everyone if p.product.inputs[1].op is not CONSTANT]
        for group in (plain, computed):
            operands = tuple(p.product.inputs[1] for p in group)
            if len(group) < _FEWEST or (weights := joined(operands, 1)) is None:
                continue
            names = [name for p in group for name in p.product.origin + p.result.origin]
            bias = views.concat([p.bias for p in group])
            with new.graph.origin(names):
                merged = matrix.matmul(parts.get(old, new), weights) + bias
            pieces = views.split(merged, [p.product.shape[1] for p in group], 1)
            for projection, piece in zip(group, pieces, strict=True):
                parts[projection.result] = views.reshape(piece, projection.result.shape)
        return parts.get(old)

    return rebuild(outputs, rule)
