"""Gathers and scatters."""

from anygpu import ops
from anygpu.ir.graph import Value
from anygpu.onnx import host
from anygpu.onnx.registry import operator


@operator("Gather")
def gather(x: Value, indices: Value, *, axis: int = 0) -> Value:
    if host.constant_of(indices) is not None:  # as a plain constant, it makes the gather a slice
        indices = x.graph.constant(host.array_of(indices))
    return ops.gather(x, indices, axis)


@operator("GatherElements")
def gather_elements(x: Value, indices: Value, *, axis: int = 0) -> Value:
    return ops.gather_elements(x, indices, axis)


@operator("GatherND")
def gather_nd(x: Value, indices: Value, *, batch_dims: int = 0) -> Value:
    return ops.gather_nd(x, indices, batch_dims)
