"""A model's weights as constants of a graph."""

import ml_dtypes
import numpy as np
import onnx_ir

from anygpu import ops
from anygpu.ir import dtypes
from anygpu.ir.graph import Graph, Value
from anygpu.onnx.model import weight_array

_NIBBLES = {np.dtype(ml_dtypes.int4): dtypes.int8, np.dtype(ml_dtypes.uint4): dtypes.uint8}
_NIBBLES_A_WORD = 8
_DEQUANTISERS = ("DequantizeLinear", "GatherBlockQuantized")


def weight_constant(graph: Graph, weight: onnx_ir.Value) -> Value:
    """4-bit weights stay packed, and read as bytes. So only a dequantiser may read them."""
    array = weight_array(weight)
    dequantised = all(use.node.op_type in _DEQUANTISERS for use in weight.uses())
    if array.dtype not in _NIBBLES or not dequantised or weight.is_graph_output():
        return graph.constant(array)

    dtype = _NIBBLES[array.dtype]
    nibbles = np.pad(array.astype(dtype).ravel().view(np.uint8), (0, -array.size % _NIBBLES_A_WORD))
    words = (nibbles[::2] & 0xF | nibbles[1::2] << 4).view(f"<{dtype.kind}4")
    values = ops.narrow(ops.unpack_bits(graph.constant(words), 4), 0, 0, array.size)
    return ops.cast(ops.reshape(values, array.shape), dtype)
