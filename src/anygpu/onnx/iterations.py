"""The limits on a Loop's iterations."""

import onnx_ir

from anygpu.onnx.tasks import tasks_of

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
