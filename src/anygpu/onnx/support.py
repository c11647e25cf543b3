"""Which of ONNX's operators can be imported."""

import onnx_ir

import anygpu.onnx.operators  # noqa: F401 (fills the registry)
from anygpu.onnx import formatting
from anygpu.onnx.registry import OPERATORS

LOOPS = {("", "Loop"), ("", "Scan")}
IF = ("", "If")
CONTROL_FLOW = {*LOOPS, IF}


def is_implemented(node: onnx_ir.Node) -> bool:
    name = (node.domain, node.op_type)
    return name in OPERATORS or name in CONTROL_FLOW or name in formatting.ALWAYS
