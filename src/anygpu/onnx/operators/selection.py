"""Sorting, and operators whose output's size depends on the data."""

from anygpu import ops
from anygpu.errors import InputError
from anygpu.ir import dtypes
from anygpu.ir.graph import Value
from anygpu.onnx import host
from anygpu.onnx.registry import operator
from anygpu.ops import sorting, views
from anygpu.ops._checks import axis_of
from anygpu.ops.indexing import take, take_along
from anygpu.ops.scattering import scatter_flat
from anygpu.ops.selection import coordinates


def _true_positions(mask: Value) -> Value:
    """The flat positions where `mask` holds. Their count is read back."""
    positions, count = sorting.true_positions(mask)
    return ops.narrow(positions, 0, 0, host.size_of(count))


@operator("TopK")
def top_k_by_attribute(x: Value, *, k: int, axis: int = -1) -> tuple[Value, Value]:
    return ops.top_k(x, k, axis)


@operator("TopK", since=10)
def top_k(
    x: Value, k: Value, *, axis: int = -1, largest: int = 1, sorted: int = 1
) -> tuple[Value, Value]:
    return ops.top_k(x, host.size_of(k), axis, largest=bool(largest))


@operator("NonZero")
def non_zero(x: Value) -> Value:
    positions = _true_positions(ops.cast(x, dtypes.bool_))
    if x.rank == 0:
        return ops.full(x.graph, (0, positions.size), 0, dtypes.int64)
    return ops.cast(ops.stack(coordinates(positions, x.shape)), dtypes.int64)


@operator("Compress")
def compress(x: Value, condition: Value, *, axis: int | None = None) -> Value:
    if axis is None:
        x, axis = ops.reshape(x, [x.size]), 0
    return ops.gather(x, _true_positions(condition), axis)


@operator("Unique")
def unique(x: Value, *, axis: int | None = None, sorted: int = 1) -> list[Value]:
    if axis is None:
        x, axis = ops.reshape(x, [x.size]), 0
    axis = axis_of(axis, x.rank)
    rows = views.flatten(ops.move_axis(x, axis, 0), 1)
    rows = ops.cast(rows, dtypes.uint8) if rows.dtype == dtypes.bool_ else rows
    order = places = ops.iota(x.graph, rows.shape[0])
    for column in reversed(range(x.graph.guards.fix(rows.shape[1]))):
        order = take(order, sorting.sort_order(take(rows[:, column], order, 0)), 0)

    rows = take(rows, order, 0)
    before = take(rows, ops.maximum(places - 1, 0), 0)
    differs = ops.not_equal(rows, before) & (ops.equal(rows, rows) | ops.equal(before, before))
    is_new = ops.reduce_max(differs, 1) | ops.equal(places, 0)
    starts = _true_positions(is_new)
    first = take(order, starts, 0)
    inverse = scatter_flat(places, order, ops.cumulative_sum(ops.cast(is_new, order.dtype), 0) - 1)
    counts = ops.pad(starts - order.size, [(-1, 1)]) + order.size - starts
    if not sorted:
        by_first = sorting.sort_order(first)
        inverse = take(scatter_flat(first, by_first, ops.iota(x.graph, first.size)), inverse, 0)
        first, counts = take(first, by_first, 0), take(counts, by_first, 0)
    return [take(x, first, axis), *(ops.cast(v, dtypes.int64) for v in (first, inverse, counts))]


@operator("NonMaxSuppression")
def non_max_suppression(
    boxes: Value,
    scores: Value,
    limit: Value | None = None,
    iou_threshold: Value | None = None,
    score_threshold: Value | None = None,
    *,
    center_point_box: int = 0,
) -> Value:
    graph = boxes.graph
    if scores.rank != 3 or boxes.rank != 3:
        raise InputError(f"boxes {list(boxes.shape)} do not fit scores {list(scores.shape)}")
    if limit is None:
        return ops.full(graph, (0, 3), 0, dtypes.int64)
    batch, classes, count = scores.shape
    a, b = ops.split(ops.reshape(boxes, (batch, 1, count, 4)), [2, 2], -1)
    corners = (
        [a - b * 0.5, a + b * 0.5] if center_point_box else [ops.minimum(a, b), ops.maximum(a, b)]
    )
    boxes = ops.broadcast_to(ops.concat(corners, -1), (batch, classes, count, 4))

    order = sorting.sort_order(scores, descending=True)
    candidates = ops.full(graph, scores.shape, True, dtypes.bool_)
    if score_threshold is not None:
        candidates = take_along(scores, order, 2) > ops.reshape(score_threshold, ())
    keep = sorting.suppress_sorted(
        ops.reshape(take_along(boxes, order[..., None], 2), (batch * classes, count, 4)),
        views.flatten(candidates, 2),
        graph.constant(0) if iou_threshold is None else iou_threshold,
        ops.clip(limit, 0, count),
    )
    kept = _true_positions(keep)
    image, label, _ = coordinates(kept, scores.shape)
    box = take(ops.reshape(order, [order.size]), kept, 0)
    return ops.cast(ops.stack([image, label, box], 1), dtypes.int64)
