"""Nodes that make ONNX Runtime refuse what anygpu does. Each is a Gather whose index fails."""

import itertools
from typing import Any

import numpy as np
import onnx_ir

from anygpu.limits import MOST_COUNTED_ITERATIONS, MOST_OPEN_ITERATIONS, loop_refusal
from anygpu.onnx.iterations import is_counted, is_loop, subgraphs
from anygpu.onnx.tasks import describe

_FLOAT, _INT64 = int(onnx_ir.DataType.FLOAT), int(onnx_ir.DataType.INT64)
# For a bad index, it fails in a nameless node.
_LOSSES = {("", "NegativeLogLikelihoodLoss"), ("", "SoftmaxCrossEntropyLoss")}


def is_needed(node: onnx_ir.Node) -> bool:
    return is_loop(node) or (node.domain, node.op_type) in _LOSSES


class Assertions:
    """Inserts the nodes in a graph."""

    def __init__(self, graph: onnx_ir.Graph) -> None:
        self.refusals: dict[str, str] = {}  # by the name of the Gather
        self._names = (f"anygpu::limit::{number}::" for number in itertools.count())
        self._made: list[onnx_ir.Node] = []
        self._insert_in(graph, None)

    def _op(self, operator: str, *operands: Any, **attributes: Any) -> onnx_ir.Value:
        inputs = [
            x if isinstance(x, onnx_ir.Value) else self._op("Constant", value=onnx_ir.tensor(x))
            for x in operands
        ]
        self._made.append(node := onnx_ir.node(operator, inputs, attributes))
        node.name = node.outputs[0].name = next(self._names)
        return node.outputs[0]

    def _taken(self) -> list[onnx_ir.Node]:
        made, self._made = self._made, []
        return made

    def _insert_in(self, graph: onnx_ir.Graph, around: onnx_ir.Value | None) -> None:
        """`around` is the product of the enclosing loops' trip counts."""
        for node in list(graph):
            if (node.domain, node.op_type) in _LOSSES:
                self._check_classes(graph, node)
            for body in subgraphs(node):
                if is_loop(node) and len(body.inputs) >= 2 and body.outputs:
                    self._limit_loop(graph, node, body, around)
                else:
                    self._insert_in(body, around)

    def _limit_loop(
        self,
        graph: onnx_ir.Graph,
        loop: onnx_ir.Node,
        body: onnx_ir.Graph,
        around: onnx_ir.Value | None,
    ) -> None:
        op, scalar, counted = self._op, np.empty(0, np.int64), is_counted(body)
        allowed: Any = np.array(1 if counted else MOST_OPEN_ITERATIONS, np.int64)
        if counted and loop.inputs and loop.inputs[0] is not None:
            one, beyond = (np.array(x, np.float32) for x in (1, MOST_COUNTED_ITERATIONS + 1))
            count = op("Cast", op("Reshape", loop.inputs[0], scalar), to=_FLOAT)
            outer = one if around is None else around
            fits = op("Cast", op("Less", op("Mul", count, outer), beyond), to=_INT64)
            allowed = op("Gather", np.array([1, MOST_COUNTED_ITERATIONS], np.int64), fits)
            is_sane = op("Cast", op("Less", count, beyond), to=_FLOAT)
            around = op("Mul", outer, op("Max", op("Mul", count, is_sane), one))
            graph.insert_before(loop, self._taken())
        self._insert_in(body, around)

        index = op("Div", op("Reshape", body.inputs[0], scalar), allowed)
        check = op("Gather", np.array([True]), index)
        self.refusals[f"{check.name}"] = loop_refusal(describe(loop), counted)
        going = op("And", body.outputs[0], check)
        going.type, going.shape = body.outputs[0].type, body.outputs[0].shape
        body.extend(self._taken())
        body.outputs[0] = going

    def _check_classes(self, graph: onnx_ir.Graph, node: onnx_ir.Node) -> None:
        op, (scores, given), zero = self._op, node.inputs[:2], np.array(0, np.int64)
        count = op("Gather", op("Shape", scores), np.array(1, np.int64))
        indices = op("Cast", given, to=_INT64)
        tried = op("Where", op("Less", indices, zero), count, indices)
        if (ignored := node.attributes.get_int("ignore_index")) is not None:
            tried = op("Where", op("Equal", indices, np.array(ignored, np.int64)), zero, tried)
        zeros = op("Expand", zero, op("Reshape", count, np.ones(1, np.int64)))
        check = op("Gather", zeros, tried)
        self.refusals[f"{check.name}"] = f"{describe(node)}: an index is out of range"
        node.replace_input_with(1, op("Add", indices, check))
        graph.insert_before(node, self._taken())
