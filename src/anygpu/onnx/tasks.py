"""The nodes that are still to be run, with all that each one reads."""

from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np
import onnx_ir

from anygpu.ir.dtypes import Array
from anygpu.ops.known import LARGEST

# A value of the model, or the answer to a node's n-th question about a value's elements.
Operand = onnx_ir.Value | tuple[onnx_ir.Node, int]


class Task(NamedTuple):
    """A node or, with none, the passing on of one value under another name."""

    node: onnx_ir.Node | None
    reads: tuple[Operand, ...]
    writes: tuple[onnx_ir.Value, ...]


def captured(graph: onnx_ir.Graph) -> list[onnx_ir.Value]:
    """The values from around a subgraph that it reads."""
    own = {*graph.inputs, *graph.initializers.values(), *(x for n in graph for x in n.outputs)}
    read = [*(x for node in graph for x in reads_of(node)), *graph.outputs]
    return [x for x in dict.fromkeys(read) if x not in own]


def reads_of(node: onnx_ir.Node) -> list[onnx_ir.Value]:
    graphs = (a for a in node.attributes.values() if a.type is onnx_ir.AttributeType.GRAPH)
    inner = [x for attribute in graphs for x in captured(attribute.as_graph())]
    return list(dict.fromkeys([*(x for x in node.inputs if x is not None), *inner]))


def tasks_of(graph: onnx_ir.Graph, outputs: Iterable[Operand] | None = None) -> list[Task]:
    """The nodes that these outputs, or else all of the graph's, depend on, in order."""
    needed: set[Operand] = set(graph.outputs if outputs is None else outputs)
    tasks = []
    for node in reversed(graph):
        if not needed.isdisjoint(node.outputs):
            tasks.append(Task(node, tuple(reads_of(node)), tuple(node.outputs)))
            needed.update(tasks[-1].reads)
    return tasks[::-1]


def renames(sources: Sequence[onnx_ir.Value], targets: Iterable[onnx_ir.Value]) -> list[Task]:
    return [Task(None, (x,), (y,)) for x, y in zip(sources, targets, strict=True)]


def constant_of(value: onnx_ir.Value | None) -> Array | None:
    """The elements of a small weight or `Constant` of numbers."""
    node = None if value is None else value.producer()
    held: Any = None if value is None else value.const_value
    if node is not None and node.op_type == "Constant":
        held = next((x.value for x in node.attributes.values()), None)
    if held is None or getattr(held, "size", 0) > LARGEST:
        return None
    array = np.asarray(held.numpy() if hasattr(held, "numpy") else held)
    return None if array.dtype.kind in "OSU" else array


def describe(node: onnx_ir.Node) -> str:
    return f"node {node.name!r} ({repr(node.op_type)[1:-1]})"  # with its escape sequences spelt out
