"""A model's weights as constants of a graph."""

import functools

import ml_dtypes
import numpy as np
import onnx_ir

from anygpu import ops
from anygpu.ir import dtypes
from anygpu.ir.graph import Graph, Value
from anygpu.onnx.model import weight_array

_PACKED = {
    np.dtype(ml_dtypes.int4): (dtypes.int8, 4),
    np.dtype(ml_dtypes.uint4): (dtypes.uint8, 4),
    np.dtype(ml_dtypes.int2): (dtypes.int8, 2),
    np.dtype(ml_dtypes.uint2): (dtypes.uint8, 2),
}
_DEQUANTISERS = ("DequantizeLinear", "GatherBlockQuantized")


def weight_constant(graph: Graph, weight: onnx_ir.Value) -> Value:
    """Narrow weights stay packed, and read as bytes. So only a dequantiser may read them."""
    array = weight_array(weight)
    dequantised = all(use.node.op_type in _DEQUANTISERS for use in weight.uses())
    if array.dtype not in _PACKED or not dequantised or weight.is_graph_output():
        return graph.constant(array)

    dtype, bits = _PACKED[array.dtype]
    codes = np.pad(array.astype(dtype).ravel().view(np.uint8), (0, -array.size % (32 // bits)))
    codes &= (1 << bits) - 1
    fields = (codes[shift // bits :: 8 // bits] << shift for shift in range(0, 8, bits))
    words = functools.reduce(np.bitwise_or, fields).view(f"<{dtype.kind}4")
    values = ops.narrow(ops.unpack_bits(graph.constant(words), bits), 0, 0, array.size)
    return ops.cast(ops.reshape(values, array.shape), dtype)
