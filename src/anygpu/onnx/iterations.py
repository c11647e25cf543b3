"""The limits on a Loop's iterations."""

import onnx_ir

from anygpu.limits import MOST_COUNTED_ITERATIONS, MOST_OPEN_ITERATIONS
from anygpu.onnx.tasks import describe, tasks_of

_DRAWS = ("Random", "Bernoulli", "Multinomial", "Dropout")


def is_loop(node: onnx_ir.Node) -> bool:
    return (node.domain, node.op_type) == ("", "Loop")


def subgraphs(node: onnx_ir.Node) -> list[onnx_ir.Graph]:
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
        or subgraphs(node)
        or not changing.isdisjoint(reads)
        for node, reads, _ in tasks_of(body, body.outputs[:1])
    )


def refusal(loop: onnx_ir.Node, counted: bool) -> str:
    if not counted:
        limit = f"{MOST_OPEN_ITERATIONS:,} iterations, which is the limit"
        return f"{describe(loop)} has not ended after {limit}"
    limit = f"{MOST_COUNTED_ITERATIONS:,} iterations, those of the loops around it counted in"
    return f"{describe(loop)} would not end within the limit of {limit}"
