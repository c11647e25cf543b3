"""The limits on a Loop's iterations, and the nodes that make ONNX Runtime keep them too."""

import itertools
from typing import Any

import numpy as np
import onnx_ir

from anygpu.limits import MOST_COUNTED_ITERATIONS, MOST_OPEN_ITERATIONS
from anygpu.onnx.tasks import describe, tasks_of

_DRAWS = ("Random", "Bernoulli", "Multinomial", "Dropout")
_FLOAT, _INT64 = int(onnx_ir.DataType.FLOAT), int(onnx_ir.DataType.INT64)


def is_loop(node: onnx_ir.Node) -> bool:
    return (node.domain, node.op_type) == ("", "Loop")


def _subgraphs(node: onnx_ir.Node) -> list[onnx_ir.Graph]:
    return [x.value for x in node.attributes.values() if x.type is onnx_ir.AttributeType.GRAPH]


def is_counted(body: onnx_ir.Graph) -> bool:
    """Whether a Loop that starts a second iteration is sure to go on to its trip count, if any.

    The count itself says nothing: exporters write the largest int64 for an ordinary `while`.
    """
    changing = {body.inputs[0], *body.inputs[2:]}
    return body.outputs[0] not in changing and not any(
        node is None
        or node.domain
        or node.op_type.startswith(_DRAWS)
        or _subgraphs(node)
        or not changing.isdisjoint(reads)
        for node, reads, _ in tasks_of(body, body.outputs[:1])
    )


def refusal(loop: onnx_ir.Node, counted: bool) -> str:
    if not counted:
        limit = f"{MOST_OPEN_ITERATIONS:,} iterations, which is the limit"
        return f"{describe(loop)} has not ended after {limit}"
    limit = f"{MOST_COUNTED_ITERATIONS:,} iterations, those of the loops around it counted in"
    return f"{describe(loop)} would not end within the limit of {limit}"


class Tripwires:
    """Gives each Loop a Gather whose index leaves its range at the limit, and so fails the run."""

    def __init__(self, graph: onnx_ir.Graph) -> None:
        self.refusals: dict[str, str] = {}  # by the name of the Gather
        self._names = (f"anygpu::limit::{number}::" for number in itertools.count())
        self._made: list[onnx_ir.Node] = []
        self._lay_in(graph, None)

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

    def _lay_in(self, graph: onnx_ir.Graph, around: onnx_ir.Value | None) -> None:
        """`around` is the product of the enclosing loops' trip counts."""
        for node in list(graph):
            for body in _subgraphs(node):
                if is_loop(node) and len(body.inputs) >= 2 and body.outputs:
                    self._lay(graph, node, body, around)
                else:
                    self._lay_in(body, around)

    def _lay(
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
        self._lay_in(body, around)

        index = op("Div", op("Reshape", body.inputs[0], scalar), allowed)
        wire = op("Gather", np.array([True]), index)
        self.refusals[f"{wire.name}"] = refusal(loop, counted)
        going = op("And", body.outputs[0], wire)
        going.type, going.shape = body.outputs[0].type, body.outputs[0].shape
        body.extend(self._taken())
        body.outputs[0] = going
