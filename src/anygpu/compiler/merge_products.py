"""Merges projections of one input, such as attention's queries, keys and values, into one product.

It applies to three or more with constant weights. Two are usually a gate and what it gates, where
one product is better off in the epilogue of the other.
"""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from anygpu.compiler.algebra import ADD
from anygpu.ir.graph import CONSTANT, Source, Value, walk
from anygpu.ir.rewrite import rebuild, users
from anygpu.kernels.codegen.tiles import HALF_RUN
from anygpu.ops import creation, matrix, views

_FEWEST = 3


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


def merge_products(outputs: Sequence[Value]) -> list[Value]:
    readers = users(outputs)
    siblings: dict[Value, list[_Projection]] = defaultdict(list)
    for value in walk(outputs):
        if value.op is matrix.MATMUL and value.rank == 2:
            a, b = value.inputs
            if b.op is CONSTANT and b.shape[1] % HALF_RUN == 0 and not value.attrs:
                siblings[a].append(_projection(value, readers))
    parts: dict[Value, Value] = {}

    def rule(old: Value, new: Value) -> Value | None:
        group = siblings.get(old, [])
        if len(group) >= _FEWEST:
            names = [name for p in group for name in p.product.origin + p.result.origin]
            with new.graph.origin(names):
                weights = views.concat([p.product.inputs[1] for p in group], 1)
                source = parts.get(old, new)
                merged = matrix.matmul(source, weights) + views.concat([p.bias for p in group])
            pieces = views.split(merged, [p.product.shape[1] for p in group], 1)
            for projection, piece in zip(group, pieces, strict=True):
                parts[projection.result] = views.reshape(piece, projection.result.shape)
        return parts.get(old)

    return rebuild(outputs, rule)
