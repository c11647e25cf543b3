"""Computes all the iterations of a Scan at once, where none depends on another.

skl2onnx writes pairwise distances as such a Scan, with one iteration for each training sample.
"""

from collections.abc import Mapping, Sequence

import onnx_ir

from anygpu.errors import Error, UnsupportedError
from anygpu.ir.graph import Kind, Op, Value, walk
from anygpu.ir.rewrite import users
from anygpu.onnx import host
from anygpu.onnx.nodes import import_body
from anygpu.ops import elementwise, reductions, views

# Stands for what one iteration gets, and never reaches the compiler.
_ARGUMENT = Op("argument", Kind.POINTWISE, lambda x, number: x, foldable=False)


def _for_all(value: Value, inputs: Sequence[Value]) -> Value:
    """`value`, from inputs that have a first axis for the iterations, which may broadcast."""
    x, op, attrs = inputs[0], value.op, value.attrs
    if op.kind is Kind.POINTWISE:
        return elementwise.apply(op, value.dtype, list(inputs), **attrs)
    shape = (x.shape[0], *value.shape)
    if op is views.RESHAPE:
        return views.reshape(x, shape)
    if op is views.BROADCAST:
        return views.broadcast_to(x, shape)
    if op is reductions.REDUCE:
        axes = tuple(axis + 1 for axis in attrs["axes"])
        return x.graph.add(op, [x], value.dtype, shape, how=attrs["how"], axes=axes)
    raise UnsupportedError(f"{op} has no form for all iterations")


def _batched(
    body: onnx_ir.Graph,
    states: Sequence[Value],
    scanned: Sequence[Value],
    outer: Mapping[onnx_ir.Value, Value],
    opsets: Mapping[str, int],
) -> list[Value] | None:
    graph, length = scanned[0].graph, scanned[0].shape[0]
    shapes = [*(x.shape for x in states), *(x.shape[1:] for x in scanned)]
    arguments = [
        graph.add(_ARGUMENT, [x], x.dtype, shape, number=number)
        for number, (x, shape) in enumerate(zip([*states, *scanned], shapes, strict=True))
    ]
    results = import_body(graph, body, arguments, outer, opsets)
    carried, rows = results[: len(states)], results[len(states) :]
    if carried != arguments[: len(states)]:
        return None

    same = {*outer.values(), *arguments}
    whole = dict(zip(arguments, [*(x[None] for x in states), *scanned], strict=True))
    readers = users(rows)
    for value in walk(rows, stop=same.__contains__):
        if value in same or whole.keys().isdisjoint(value.inputs):
            continue
        if len(readers[value]) > 1:  # it would be stored for all iterations, and may be huge
            return None
        whole[value] = _for_all(value, [whole.get(x, x[None]) for x in value.inputs])
    return [*states, *(views.broadcast_to(whole.get(x, x), (length, *x.shape)) for x in rows)]


def batched_scan(
    node: onnx_ir.Node, values: Mapping[onnx_ir.Value, Value], opsets: Mapping[str, int]
) -> list[Value] | None:
    """The node's outputs from the `values` that it reads, or None if it has to run as a loop."""
    body, count = node.attributes.get_graph("body"), node.attributes.get_int("num_scan_inputs", 0)
    inputs = [values[x] for x in node.inputs if x is not None]
    if body is None or len(node.attributes) != 2 or opsets[""] < 9 or not 0 < count <= len(inputs):
        return None
    states, scanned = inputs[:-count], inputs[-count:]
    if any(not x.rank or x.shape[0] != scanned[0].shape[0] for x in scanned):
        return None
    try:
        results = _batched(body, states, scanned, values, opsets)
    except (Error, host.NeedsValue):  # the loop copes with it, or names the node at fault
        return None
    return results if results is not None and len(results) == len(node.outputs) else None
