"""Pooling over windows of one size, and its gradients."""

import functools
import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any

from anygpu import ops
from anygpu.ir import dtypes, sizes
from anygpu.ir.graph import Value
from anygpu.ops.indexing import take
from anygpu.ops.pooling import Window
from anygpu.torch.lowerings.indexing import scatter_along
from anygpu.torch.lowerings.operands import filled, per_axis, wide
from anygpu.torch.lowerings.registry import aten, lowering

_MOST_GATHERED = 9  # windows over one element, beyond which a gradient is scattered


def batched(x: Value, rank: int) -> Value:
    """With a batch axis before the channels and `rank` spatial axes."""
    return x if x.rank == rank + 2 else x[None]


def unbatched(y: Value, like: Value) -> Value:
    return y if y.rank == like.rank else y[0]


def as_rows(x: Value, rank: int) -> Value:
    """With its last `rank` axes as one."""
    return ops.reshape(x, (*x.shape[:-rank], sizes.product(x.shape[-rank:])))


def _settings(
    rank: int,
    kernel: Sequence[int],
    stride: Sequence[int] = (),
    padding: Sequence[int] = (0,),
    dilation: Sequence[int] = (1,),
    ceil_mode: bool = False,
) -> dict[str, Any]:
    given = {"kernel": kernel, "stride": stride or kernel, "padding": padding, "dilation": dilation}
    return {name: per_axis(x, rank) for name, x in given.items()} | {"ceil_mode": ceil_mode}


def max_pool(rank: int, x: Value, *args: Any) -> tuple[Value, Value]:
    """An index counts within its image's channel."""
    images, settings = batched(x, rank), _settings(rank, *args)
    places = ops.cast(ops.max_pool_indices(images, **settings), dtypes.int32)
    places = ops.fmod(places, sizes.product(images.shape[2:]))
    return unbatched(ops.max_pool(images, **settings), x), unbatched(places, x)


def scattered_to_peaks(rank: int, grad: Value, x: Value, places: Value) -> Value:
    """The gradient of any pooling that took the elements at `places`."""
    zeros = as_rows(filled(wide(grad), 0, x.shape), rank)
    total = scatter_along(zeros, -1, as_rows(places, rank), as_rows(grad, rank), "add")
    return ops.reshape(total, x.shape)


def max_pool_backward(rank: int, grad: Value, x: Value, *args: Any) -> Value:
    """Each element asks the few windows over it whether it was their peak."""
    *settings, places = args
    window = Window.over(batched(x, rank), **_settings(rank, *settings))
    spans = zip(window.kernel, window.dilation, window.stride, strict=True)
    counts = [((size - 1) * gap) // step + 1 for size, gap, step in spans]
    if math.prod(counts) > _MOST_GATHERED:
        return scattered_to_peaks(rank, grad, x, places)

    own = ops.reshape(ops.iota(x.graph, sizes.product(x.shape[-rank:])), x.shape[-rank:])
    total = filled(wide(grad), 0, ())
    for earlier in itertools.product(*map(range, counts)):
        share, peak, exists = wide(grad), ops.cast(places, dtypes.int32), x.graph.constant(True)
        for i, axis in enumerate(range(x.rank - rank, x.rank)):
            at = (ops.iota(x.graph, x.shape[axis]) + window.padding[i][0]) / window.stride[i]
            at = at - earlier[i]
            inside = ops.clip(at, 0, grad.shape[axis] - 1)
            share, peak = take(share, inside, axis), take(peak, inside, axis)
            exists = exists & ops.reshape(
                ops.equal(at, inside), ops.creation.positions(x, axis).shape
            )
        total = total + ops.where(exists & ops.equal(peak, own), share, 0)
    return total


def _averaging(
    pool: Callable[..., Value],
    rank: int,
    x: Value,
    kernel: Sequence[int],
    stride: Sequence[int] = (),
    padding: Sequence[int] = (0,),
    ceil_mode: bool = False,
    count_padding: bool = True,
    divisor: int | None = None,
) -> tuple[Callable[..., Value], Value | float]:
    """`pool` with these settings, and the factor that turns a mean into what `divisor` asks."""
    settings = _settings(rank, kernel, stride, padding, (1,), ceil_mode)
    window = Window.over(x, **settings)
    factor: Value | float = 1
    if divisor is not None:
        coverage = window.coverage(x, count_padding)
        factor = math.prod(window.kernel) / divisor * (1 if coverage is None else coverage)
    return functools.partial(pool, **settings, count_padding=count_padding), factor


def average_pool(rank: int, x: Value, *args: Any) -> Value:
    images = batched(wide(x), rank)
    pool, factor = _averaging(ops.average_pool, rank, images, *args)
    return unbatched(pool(images) * factor, x)


def average_pool_backward(rank: int, grad: Value, x: Value, *args: Any) -> Value:
    images = batched(wide(x), rank)
    spread, factor = _averaging(ops.average_pool_grad, rank, images, *args)
    return unbatched(spread(batched(wide(grad), rank) * factor, images), x)


_BY_RANK: dict[str, Callable[..., Any]] = {
    "max_pool{}d_with_indices": max_pool,
    "max_pool{}d_with_indices_backward": max_pool_backward,
    "avg_pool{}d": average_pool,
    "avg_pool{}d_backward": average_pool_backward,
}
for _rank, (_name, _function) in itertools.product((2, 3), _BY_RANK.items()):
    lowering(getattr(aten, _name.format(_rank)))(functools.partial(_function, _rank))
