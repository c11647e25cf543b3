"""Distances between rows and the norms of weights, with their gradients."""

import math

from anygpu import ops
from anygpu.ir import dtypes
from anygpu.ir.graph import Value
from anygpu.ops.indexing import take
from anygpu.torch.lowerings.operands import filled, wide
from anygpu.torch.lowerings.registry import aten, lowering


def _norms(differences: Value, p: float) -> Value:
    """Along the last axis."""
    sizes = ops.absolute(differences)
    if p == math.inf:
        return ops.maximum(ops.reduce_max(sizes, -1), 0)
    if p == 0:
        return ops.reduce_sum(ops.sign(sizes), -1)
    return ops.reduce_sum(sizes**p, -1) ** (1 / p)


def _pull(grad: Value, a: Value, b: Value, p: float, distances: Value) -> Value:
    """The gradient of the rows of `a`, from that of their distances to the rows of `b`."""
    differences = wide(a)[..., :, None, :] - wide(b)[..., None, :, :]
    sizes, slopes = ops.absolute(differences), ops.sign(differences)
    distances = wide(distances)[..., None]
    if p == 0:
        slopes = filled(slopes, 0)
    elif p == math.inf:  # a distance in 16 bits was rounded
        slopes = ops.where(ops.equal(sizes, ops.reduce_max(sizes, -1, keepdims=True)), slopes, 0)
    elif p != 1:
        is_flat = ops.equal(distances, 0) | ops.equal(sizes, 0)
        slopes = ops.where(is_flat, 0, slopes * (sizes / distances) ** (p - 1))
    return ops.reduce_sum(slopes * wide(grad)[..., None], -2)


@lowering(aten._cdist_forward.default)
def cdist(a: Value, b: Value, p: float, mode: int | None) -> Value:
    return _norms(wide(a)[..., :, None, :] - wide(b)[..., None, :, :], p)


lowering(
    aten._cdist_backward.default,  # whose meta kernel gives other sizes for an empty batch
    results=lambda grad, a, *_: a.new_empty(*grad.shape[:-2], *a.shape[-2:]),
)(_pull)


def _pairs_before(row: Value, x: Value) -> Value:
    """`pdist` lists each row of `x` with all the later ones."""
    return row * (2 * x.shape[0] - 1 - row) / 2


@lowering(aten._pdist_forward.default)
def pdist(x: Value, p: float = 2) -> Value:
    count = x.shape[0] * (x.shape[0] - 1) // 2
    fits = x.graph.guards.at_most(x.shape[0] * x.shape[0], 2**31 - 1)
    pair = ops.iota(x.graph, count, dtypes.int32 if fits else dtypes.int64)
    # Counted from the end, the rows start at the triangular numbers. The root may be one off.
    root = ops.sqrt(ops.cast(count - pair, dtypes.float32) * 2)
    row = ops.maximum(x.shape[0] - 1 - ops.cast(ops.rint(root), pair.dtype), 0)
    row = ops.where(pair < _pairs_before(row, x), row - 1, row)
    row = ops.where(pair < _pairs_before(row + 1, x), row, row + 1)
    other = pair - _pairs_before(row, x) + row + 1
    a, b = (take(wide(x), ops.cast(index, dtypes.int32), 0) for index in (row, other))
    return _norms(a - b, p)


@lowering(aten._pdist_backward.default)
def pdist_backward(grad: Value, x: Value, p: float, distances: Value) -> Value:
    if x.graph.guards.equal(grad.size, 0):
        return filled(x, 0)
    rows = ops.iota(x.graph, x.shape[0])
    low, high = ops.minimum(rows[:, None], rows), ops.maximum(rows[:, None], rows)
    pair = ops.maximum(_pairs_before(low, x) + high - low - 1, 0)
    grad = ops.where(low < high, take(grad, pair, 0), 0)
    return _pull(grad, x, x, p, take(distances, pair, 0))


def _all_but(x: Value, dim: int) -> list[int]:
    return [axis for axis in range(x.rank) if axis != dim % x.rank]


@lowering(aten._weight_norm_interface.default)
def weight_norm(direction: Value, gain: Value, dim: int = 0) -> tuple[Value, Value]:
    norms = ops.reduce_l2(wide(direction), _all_but(direction, dim), keepdims=True)
    factor = ops.reshape(wide(gain), norms.shape) / norms
    return wide(direction) * factor, norms


@lowering(aten._weight_norm_interface_backward.default)
def weight_norm_backward(
    grad: Value, direction: Value, gain: Value, norms: Value, dim: int
) -> tuple[Value, Value]:
    grad, direction = wide(grad), wide(direction)
    along = ops.reduce_sum(grad * direction, _all_but(direction, dim), keepdims=True)
    factor, norms = (ops.reshape(wide(x), along.shape) for x in (gain, norms))
    of_direction = factor / norms * (grad - direction * (along / (norms * norms)))
    return of_direction, ops.reshape(along / norms, gain.shape)
