"""A model's weights as constants of a graph."""

from typing import Any

import numpy as np
import onnx_ir

from anygpu import ops
from anygpu.ir import dtypes
from anygpu.ir.graph import Graph, Value
from anygpu.onnx.model import weight_array

_PACKED = {
    onnx_ir.DataType.INT4: (dtypes.int8, 4),
    onnx_ir.DataType.UINT4: (dtypes.uint8, 4),
    onnx_ir.DataType.INT2: (dtypes.int8, 2),
    onnx_ir.DataType.UINT2: (dtypes.uint8, 2),
}
_DEQUANTISERS = ("DequantizeLinear", "GatherBlockQuantized")


def weight_constant(graph: Graph, weight: onnx_ir.Value) -> Value:
    """Narrow weights stay packed, and read as bytes. So only a dequantiser may read them."""
    tensor: Any = weight.const_value
    dequantised = all(use.node.op_type in _DEQUANTISERS for use in weight.uses())
    if tensor.dtype not in _PACKED or not dequantised or weight.is_graph_output():
        return graph.constant(weight_array(weight))

    dtype, bits = _PACKED[tensor.dtype]
    is_at_hand = isinstance(tensor, onnx_ir.PackedTensor)  # and so stays in its file
    packed = tensor.numpy_packed() if is_at_hand else np.frombuffer(tensor.tobytes(), np.uint8)
    words = (np.pad(packed, (0, extra)) if (extra := -packed.size % 4) else packed).view(
        f"<{dtype.kind}4"
    )
    values = ops.narrow(ops.unpack_bits(graph.constant(words), bits), 0, 0, tensor.size)
    return ops.cast(ops.reshape(values, tensor.shape.numpy()), dtype)
