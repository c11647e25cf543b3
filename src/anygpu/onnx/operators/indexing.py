"""Gathers and scatters."""

from anygpu import ops
from anygpu.ir.graph import Value
from anygpu.onnx import host
from anygpu.onnx.registry import choose, operator
from anygpu.ops import indexing

_REDUCTIONS = {"none": "replace"} | {name: name for name in ("add", "mul", "max", "min", "mean")}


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


@operator("Scatter", "ScatterElements")
def scatter_elements(
    x: Value, indices: Value, updates: Value, *, axis: int = 0, reduction: str = "none"
) -> Value:
    how = choose("reduction", reduction, _REDUCTIONS)
    return ops.scatter_elements(x, indices, updates, axis, reduction=how)


@operator("ScatterND")
def scatter_nd(x: Value, indices: Value, updates: Value, *, reduction: str = "none") -> Value:
    return ops.scatter_nd(
        x, indices, updates, reduction=choose("reduction", reduction, _REDUCTIONS)
    )


@operator("TensorScatter")
def tensor_scatter(
    cache: Value,
    update: Value,
    starts: Value | None = None,
    *,
    axis: int = -2,
    mode: str = "linear",
) -> Value:
    wrap = choose("mode", mode, {"linear": False, "circular": True})
    if starts is None:
        return ops.update_slice(cache, update, [0] * cache.rank)
    return indexing.update_rows(cache, update, starts, axis, wrap=wrap)


@operator("ReverseSequence")
def reverse_sequence(x: Value, lengths: Value, *, batch_axis: int = 1, time_axis: int = 0) -> Value:
    return ops.reverse_sequence(x, lengths, time_axis=time_axis, batch_axis=batch_axis)
