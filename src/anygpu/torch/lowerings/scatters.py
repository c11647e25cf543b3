"""Writing and combining elements at indices along one axis, or in the flattened tensor."""

import torch

from anygpu import ops
from anygpu.ir import dtypes
from anygpu.ir.graph import Value
from anygpu.ops.indexing import take, wrap_index
from anygpu.ops.scattering import scatter_flat
from anygpu.torch.lowerings.indexing import scatter_along
from anygpu.torch.lowerings.operands import (
    Operand,
    as_value,
    demand,
    flat,
    verified,
    wide,
    with_axis,
)
from anygpu.torch.lowerings.reductions import vector_norm
from anygpu.torch.lowerings.registry import aten, lowering

_COMBINATIONS = {"sum": "add", "mean": "add", "prod": "mul", "amax": "max", "amin": "min"}
_SYNONYMS = {"max": "amax", "min": "amin"}


def neutral(like: Value, reduce: str) -> float:
    """The number that changes nothing under this reduction."""
    extremes = {"amax": dtypes.lowest(like.dtype), "amin": dtypes.highest(like.dtype)}
    return extremes.get(reduce, int(reduce == "prod"))


@lowering(aten.scatter_reduce.two)
def scatter_reduce(
    x: Value, dim: int, index: Value, source: Value, reduce: str, *, include_self: bool = True
) -> Value:
    reduce = _SYNONYMS.get(reduce, reduce)
    demand(reduce in _COMBINATIONS and source.dtype == x.dtype, "its arguments do not fit")
    x, source = wide(x), wide(source)
    if not include_self:
        x = scatter_along(x, dim, index, neutral(x, reduce), "replace")
    total = scatter_along(x, dim, index, source, _COMBINATIONS[reduce])
    if reduce != "mean":
        return total
    counts = scatter_along(ops.full(x.graph, x.shape, int(include_self)), dim, index, 1, "add")
    if x.dtype in dtypes.FLOATS:
        return total / ops.cast(ops.maximum(counts, 1), x.dtype)
    return ops.cast(total, dtypes.int64) // ops.cast(ops.maximum(counts, 1), dtypes.int64)


def _of_slices(x: Value, dim: int, index: Value, source: Value | None = None) -> Value:
    """A vector of indices, stretched over the slices of `x` that they choose."""
    demand(
        index.rank <= 1 and index.dtype in (dtypes.int32, dtypes.int64), "its index is no vector"
    )
    rows = with_axis(x)
    dim %= rows.rank
    shape = (*rows.shape[:dim], index.size, *rows.shape[dim + 1 :])
    if source is not None:
        message = f"its source is not {x.dtype}{list(shape)}"
        demand(source.dtype == x.dtype and with_axis(source).rank == rows.rank, message)
        for own, wanted in zip(with_axis(source).shape, shape, strict=True):
            x.graph.guards.require_equal(own, wanted, message)
    lone = [index.size if axis == dim else 1 for axis in range(rows.rank)]
    return ops.broadcast_to(ops.reshape(index, lone), shape)


@lowering(aten.index_add.default, varying=["alpha"])
def index_add(x: Value, dim: int, index: Value, source: Value, *, alpha: Operand = 1) -> Value:
    index, source = _of_slices(x, dim, index, source), wide(source)
    factor = as_value(x.graph, alpha, source.dtype)
    scaled = source & factor if x.dtype == dtypes.bool_ else source * factor
    return scatter_along(x, dim, index, scaled, "add")


@lowering(aten.index_reduce)
def index_reduce(
    x: Value, dim: int, index: Value, source: Value, reduce: str, *, include_self: bool = True
) -> Value:
    demand(reduce != "sum", "it has no sum")
    index = _of_slices(x, dim, index, source)
    return scatter_reduce(x, dim, index, source, reduce, include_self=include_self)


@lowering(aten.index_copy.default)
def index_copy(x: Value, dim: int, index: Value, source: Value) -> Value:
    return scatter_along(x, dim, _of_slices(x, dim, index, source), source, "replace")


@lowering(aten.index_fill.int_Scalar, aten.index_fill.int_Tensor, varying=["value"])
def index_fill(x: Value, dim: int, index: Value, value: Operand) -> Value:
    index = wrap_index(index, with_axis(x).shape[dim])
    return scatter_along(x, dim, _of_slices(x, dim, index), value, "replace")


def _flat_index(x: Value, index: Value) -> Value:
    demand(index.dtype == dtypes.int64, "its index is not int64")
    if x.graph.guards.equal(x.size, 0):
        x.graph.guards.require_equal(index.size, 0, "the tensor is empty")
    return wrap_index(index, x.size)


@lowering(aten.take)
def take_flat(x: Value, index: Value) -> Value:
    return take(flat(x), _flat_index(x, index), 0)


@lowering(aten.put)
def put(x: Value, index: Value, source: Value, accumulate: bool = False) -> Value:
    x.graph.guards.require_equal(index.size, source.size, "it needs one index for each element")
    how = "add" if accumulate else "replace"
    return scatter_flat(x, flat(_flat_index(x, index)), flat(source), how)


@lowering(aten.masked_scatter)
def masked_scatter(x: Value, mask: Value, source: Value) -> Value:
    demand(mask.dtype == dtypes.bool_, "its mask is not bool")
    mask = ops.broadcast_to(mask, ops.views.broadcast_shape(x, mask.shape))
    taken = ops.cumulative_sum(ops.cast(flat(mask), dtypes.int32), 0)
    taken = verified(taken, taken <= source.size, "the mask selects more than the source holds")
    padded = ops.pad(flat(source), [(1, 0)])
    return ops.where(
        mask, take(padded, ops.reshape(ops.minimum(taken, source.size), mask.shape), 0), x
    )


@lowering(aten.embedding_renorm, results=lambda table, *_: torch.empty_like(table))
def embedding_renorm(table: Value, index: Value, most: float, order: float) -> Value:
    """Rows that are named twice get the same new elements twice."""
    demand(table.rank == 2 and table.dtype in dtypes.FLOATS, "its table is no matrix of floats")
    index = wrap_index(flat(index), table.shape[0])
    rows = take(wide(table), index, 0)
    norm = vector_norm(rows, order, [1], keepdim=True)
    rows = ops.where(norm > most, rows * (most / (norm + 1e-7)), rows)
    return index_copy(table, 0, index, ops.cast(rows, table.dtype))
