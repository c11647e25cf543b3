"""Bags of embeddings, and their gradients."""

import math

from anygpu import ops
from anygpu.errors import UnsupportedError
from anygpu.ir import dtypes
from anygpu.ir.graph import Value
from anygpu.ir.sizes import Size
from anygpu.ops.creation import positions
from anygpu.ops.indexing import take, take_along
from anygpu.torch.lowerings.indexing import add_rows, embedding_backward, scatter_along
from anygpu.torch.lowerings.operands import checked_index, demand, filled, verified, wide
from anygpu.torch.lowerings.ordering import search
from anygpu.torch.lowerings.registry import aten, lowering

_SUM, _MEAN, _MAX = range(3)


def _counts(index: Value, bag: Value, bags: Size, padding: int) -> Value:
    return ops.not_equal(index, padding) & (bag < bags)


def _peaks(rows: Value, index: Value, bag: Value, bags: Size) -> tuple[Value, Value]:
    """Each bag's largest elements, and the first index that gave each. `bags` is no bag."""
    length, width = rows.shape
    bag = ops.broadcast_to(bag[:, None], rows.shape)
    peaks = scatter_along(filled(rows, -math.inf, (bags + 1, width)), 0, bag, rows, "max")
    leads = ops.equal(rows, take_along(peaks, bag, 0)) | ops.is_nan(rows)
    places = ops.where(leads, positions(rows, 0), length)
    first = scatter_along(filled(places, length, peaks.shape), 0, bag, places, "min")[:bags]
    return ops.where(first < length, peaks[:bags], 0), take(ops.pad(index, [(0, 1)]), first, 0)


@lowering(aten._embedding_bag, aten._embedding_bag_forward_only)
def embedding_bag(
    table: Value,
    index: Value,
    offsets: Value,
    by_frequency: bool = False,
    mode: int = _SUM,
    sparse: bool = False,
    weights: Value | None = None,
    has_end: bool = False,
    padding: int = -1,
) -> tuple[Value, Value, Value, Value]:
    """Also the bag of each index, the size of each bag, and the indices of the maxima."""
    demand(index.rank == offsets.rank == 1, "its indices and offsets are not vectors")
    demand(weights is None or weights.dtype == table.dtype, "its weights have another type")
    bags, index = offsets.size - has_end, checked_index(index, table.shape[0])
    earlier = ops.pad(offsets, [(1, -1)])
    in_order = ops.where(positions(offsets, 0) > 0, offsets >= earlier, ops.equal(offsets, 0))
    offsets = verified(
        offsets,
        in_order & (offsets <= index.size),
        "the offsets must rise from 0 to at most the number of indices",
    )
    bag = search(ops.cast(offsets, dtypes.int32), positions(index, 0), right=True) - 1
    bag = ops.maximum(bag, 0)
    counted = ops.where(_counts(index, bag, bags, padding), bag, bags)
    sizes = add_rows(filled(bag, 1)[:, None], counted, bags + 1)
    rows, peaks = take(wide(table), index, 0), filled(index, 0, [0])
    if mode == _MAX:
        result, peaks = _peaks(rows, index, counted, bags)
    else:
        rows = rows if weights is None else rows * wide(weights)[:, None]
        result = add_rows(rows, counted, bags + 1)
        result = result / ops.cast(ops.maximum(sizes, 1), rows.dtype) if mode == _MEAN else result
    return result[:bags], bag, sizes[: offsets.size, 0], peaks


def _of_own_bag(per_bag: Value, bag: Value) -> Value:
    """0 for an index that is past the last bag."""
    padded = ops.pad(per_bag, [(0, 1), (0, 0)])
    return take(padded, checked_index(bag, padded.shape[0]), 0)


@lowering(aten._embedding_bag_dense_backward)
def embedding_bag_dense_backward(
    grad: Value,
    index: Value,
    bag: Value,
    sizes: Value,
    peaks: Value,
    count: Size,
    by_frequency: bool,
    mode: int,
    weights: Value | None,
    padding: int = -1,
) -> Value:
    grad, sizes = wide(grad), sizes[: grad.shape[0], None]
    if mode == _MAX:
        zeros = filled(grad, 0, (count, grad.shape[1]))
        return scatter_along(zeros, 0, peaks, ops.where(sizes > 0, grad, 0), "add")
    grad = grad / ops.cast(ops.maximum(sizes, 1), grad.dtype) if mode == _MEAN else grad
    rows = _of_own_bag(grad, bag)
    rows = rows if weights is None else rows * wide(weights)[:, None]
    return embedding_backward(rows, index, count, padding, by_frequency)


@lowering(aten._embedding_bag_backward)
def embedding_bag_backward(
    grad: Value,
    index: Value,
    offsets: Value,
    bag: Value,
    sizes: Value,
    peaks: Value,
    count: Size,
    by_frequency: bool,
    mode: int,
    sparse: bool,
    weights: Value | None,
    padding: int = -1,
) -> Value:
    if sparse:
        raise UnsupportedError("the device has no sparse tensors")
    return embedding_bag_dense_backward(
        grad, index, bag, sizes, peaks, count, by_frequency, mode, weights, padding
    )


@lowering(aten._embedding_bag_per_sample_weights_backward)
def bag_weights_backward(
    grad: Value,
    table: Value,
    index: Value,
    offsets: Value,
    bag: Value,
    mode: int,
    padding: int = -1,
) -> Value:
    rows = take(wide(table), checked_index(index, table.shape[0]), 0)
    products = ops.reduce_sum(rows * _of_own_bag(wide(grad), bag), 1)
    return ops.where(ops.equal(index, padding), 0, products)
