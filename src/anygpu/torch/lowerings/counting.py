"""Histograms, distinct elements and repeats. Most read a size back, so they are composites."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from anygpu import ops
from anygpu.ir import dtypes
from anygpu.ir.graph import Value
from anygpu.ops.scattering import scatter_flat
from anygpu.torch.lowerings.operands import demand, filled, flat, verified, wide
from anygpu.torch.lowerings.registry import aten, composite, lowering


@lowering(aten.histc, results=lambda x, bins=100, *_: x.new_empty(bins))
def histc(x: Value, bins: int = 100, least: float = 0, most: float = 0) -> Value:
    demand(bins > 0 and -math.inf < least <= most < math.inf, "its bins are not valid")
    x = flat(wide(x) if x.dtype in dtypes.FLOATS else ops.cast(x, dtypes.float32))
    low, high = filled(x, least, ()), filled(x, most, ())
    if least == most and not x.graph.guards.equal(x.size, 0):
        low, high = ops.reduce_min(x), ops.reduce_max(x)
        low, high = (ops.where(ops.equal(low, high), v + d, v) for v, d in ((low, -1), (high, 1)))
    place = ops.cast(ops.elementwise.divide_exact((x - low) * bins, high - low), dtypes.int32)
    inside = ops.cast((x >= low) & (x <= high), dtypes.int32)
    counts = scatter_flat(filled(inside, 0, [bins]), ops.clip(place, 0, bins - 1), inside, "add")
    return verified(counts, high - low < math.inf, "the range of the histogram is not finite")


def _edges(x: Tensor, bins: int, limits: Sequence[float] | None) -> Tensor:
    low, high = limits or (torch.stack(x.aminmax()).tolist() if x.numel() else (0, 1))
    if bins < 1 or not -math.inf < low <= high < math.inf:
        raise RuntimeError(f"a histogram cannot have {bins} bins from {low} to {high}")
    margin = 0.5 * (low == high)
    return torch.linspace(low - margin, high + margin, bins + 1, dtype=x.dtype, device=x.device)


@composite(aten._histogramdd_bin_edges)
def bin_edges(
    x: Tensor, bins: Sequence[int], *, range: Sequence[float] | None = None, **_: object
) -> Any:
    if x.dim() < 2 or len(bins) != x.shape[-1] or (range and len(range) != 2 * len(bins)):
        return NotImplemented
    return [_edges(x[..., i], n, range and range[2 * i : 2 * i + 2]) for i, n in enumerate(bins)]


@composite(aten._histogramdd_from_bin_tensors)
def histogram_of_points(
    x: Tensor, edges: Sequence[Tensor], *, weight: Tensor | None = None, density: bool = False
) -> Any:
    """The last bin of each axis includes its upper edge."""
    weight = x.new_ones(x.shape[:-1]) if weight is None else weight
    fits = x.dim() > 1 and len(edges) == x.shape[-1] and weight.shape == x.shape[:-1]
    fits = fits and all(e.dim() == 1 and len(e) > 1 for e in edges) and x.is_floating_point()
    if not fits or any(other.dtype != x.dtype for other in (weight, *edges)):
        return NotImplemented
    shape, place = [len(e) - 1 for e in edges], torch.zeros_like(weight, dtype=torch.int64)
    for coordinate, limits, bins in zip(x.unbind(-1), edges, shape, strict=True):
        own = torch.bucketize(coordinate, limits, right=True) - 1
        place = place * bins + own.clamp(0, bins - 1)
        weight = weight.where((coordinate >= limits[0]) & (coordinate <= limits[-1]), 0)
    counts = x.new_zeros(shape).put_(place, weight, accumulate=True)
    if density:
        counts /= counts.sum()
        for axis, limits in enumerate(edges):
            counts.movedim(axis, -1).div_(limits.diff())
    return counts


@composite(aten._histogramdd_from_bin_cts)
def histogram_of_points_evenly(
    x: Tensor, bins: Sequence[int], *, range: Sequence[float] | None = None, **options: Any
) -> Any:
    edges = bin_edges(x, bins, range=range)
    return edges if edges is NotImplemented else histogram_of_points(x, edges, **options)


@composite(aten.histogram)
def histogram(
    x: Tensor,
    bins: Tensor | int = 100,
    *,
    range: Sequence[float] | None = None,
    weight: Tensor | None = None,
    density: bool = False,
) -> Any:
    edges = bins if isinstance(bins, Tensor) else _edges(x, bins, range)
    weight = None if weight is None else weight.flatten()
    counts = histogram_of_points(x.reshape(-1, 1), [edges], weight=weight, density=density)
    return counts if counts is NotImplemented else (counts, edges)


@composite(aten.bincount)
def bincount(x: Tensor, weights: Tensor | None = None, least_length: int = 0) -> Any:
    if x.dim() != 1 or x.is_floating_point() or x.dtype == torch.bool or least_length < 0:
        return NotImplemented
    if not len(x):
        return x.new_zeros(least_length, dtype=torch.int64)
    low, high = torch.stack(x.aminmax()).tolist()
    if low < 0 or (weights is not None and weights.shape != x.shape):
        return NotImplemented
    if weights is None:
        ones = torch.ones_like(x, dtype=torch.int32)
        return ones.new_zeros(max(high + 1, least_length)).index_add_(0, x.int(), ones).long()
    weights = weights if weights.dtype == torch.float32 else weights.double()
    return weights.new_zeros(max(high + 1, least_length)).index_add_(0, x.int(), weights)


@composite(aten.repeat_interleave.Tensor)
def repeat_interleave(repeats: Tensor, *, output_size: int | None = None) -> Any:
    if repeats.dim() != 1 or repeats.dtype not in (torch.int32, torch.int64):
        return NotImplemented
    if not len(repeats):
        return torch.empty_like(repeats)
    ends = repeats.cumsum(0)
    least, total = torch.stack([repeats.min(), ends[-1]]).tolist()
    if least < 0 or output_size not in (None, total):
        return NotImplemented
    places = torch.arange(total, device=repeats.device)
    return torch.bucketize(places, ends, right=True, out_int32=repeats.dtype == torch.int32)


def _runs(rows: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """The first of each run of equal rows, the run of each row, and the length of each run."""
    starts = torch.ones(len(rows), dtype=torch.bool, device=rows.device)
    if len(rows) > 1:
        starts[1:] = (rows[1:] != rows[:-1]).reshape(len(rows) - 1, -1).any(1)
    first = starts.nonzero()[:, 0]
    lengths = torch.cat([first, first.new_full([1], len(rows))]).diff()
    return rows.index_select(0, first), starts.cumsum(0) - 1, lengths


def _ranks(x: Tensor) -> Tensor:
    """For each element, how many distinct ones of its column are smaller."""
    values, order = x.sort(0)
    steps = values != torch.cat([values[:1], values[:-1]])
    return torch.empty_like(order).scatter_(0, order, steps.cumsum(0) - steps[:1].long())


def _row_order(rows: Tensor) -> Tensor:
    """Lexicographic. Each round merges the ranks of neighbouring columns into one key."""
    keys = rows.reshape(len(rows), math.prod(rows.shape[1:]))
    while keys.shape[1] > 1:
        ranks = torch.nn.functional.pad(_ranks(keys), (0, keys.shape[1] % 2))
        keys = ranks[:, ::2] * len(rows) + ranks[:, 1::2]
    return keys[:, 0].argsort(stable=True)


def _distinct(x: Tensor, dim: int | None, inverse: bool, counts: bool, *, sort: bool) -> Any:
    if dim is not None and (
        not x.dim() or (not x.numel() and (x.shape[dim] or x.shape.count(0) > 1))
    ):
        return NotImplemented
    rows = x.flatten() if dim is None else x.movedim(dim, 0)
    if sort and len(rows):
        order = _row_order(rows)
        values, runs, lengths = _runs(rows.index_select(0, order))
        runs = (
            torch.empty_like(runs).scatter_(0, order, runs) if inverse or dim is not None else runs
        )
    else:
        values, runs, lengths = _runs(rows)
    if dim is not None:
        return values.movedim(0, dim).contiguous(), runs, lengths
    return values, runs.view(x.shape) if inverse else runs[:0], lengths if counts else lengths[:0]


@composite(aten._unique2)
def unique(x: Tensor, sort: bool = True, inverse: bool = False, counts: bool = False) -> Any:
    return _distinct(x, None, inverse or counts, counts, sort=True)


@composite(aten._unique)
def unique_without_counts(x: Tensor, sort: bool = True, inverse: bool = False) -> Any:
    return unique(x, sort, inverse)[:2]


@composite(aten.unique_dim)
def unique_along(x: Tensor, dim: int, *_: bool) -> Any:
    return _distinct(x, dim, True, True, sort=True)


@composite(aten.unique_consecutive)
def unique_consecutive(
    x: Tensor, inverse: bool = False, counts: bool = False, dim: int | None = None
) -> Any:
    return _distinct(
        x, dim if x.dim() > 1 or dim not in (0, -1) else None, inverse, counts, sort=False
    )


@composite(aten.unique_dim_consecutive)
def unique_consecutive_along(x: Tensor, dim: int, *_: bool) -> Any:
    return _distinct(x, dim, True, True, sort=False)
