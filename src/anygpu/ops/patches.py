"""Cutting (batch, channels, *spatial) into overlapping patches, and adding those back."""

from collections.abc import Sequence

from anygpu.errors import InputError
from anygpu.ir import sizes
from anygpu.ir.graph import Value
from anygpu.ir.sizes import Size
from anygpu.ops import creation, views
from anygpu.ops.convolution import Padding, PerAxis
from anygpu.ops.elementwise import clip, equal, where
from anygpu.ops.indexing import take
from anygpu.ops.pooling import Window
from anygpu.ops.reductions import reduce_sum


def _swap_taps(x: Value) -> Value:
    """Between (batch, channels, *positions, *kernel) and (batch, channels, *kernel, *positions)."""
    middle = x.rank // 2 + 1
    return views.transpose(x, (0, 1, *range(middle, x.rank), *range(2, middle)))


def add_windows(
    x: Value, size: Size, taps: int, stride: int, before: Size = 0, gap: int = 1
) -> Value:
    """Sum (..., windows, taps) into (..., size). One tap may stand for all.

    Each pixel gathers from the windows that cover it, so the sums need no atomics and are the same
    in every run.
    """
    count, given = x.shape[-2:]
    if given == stride == 1:  # a sliding sum, which needs no table of places
        padded = views.pad(x[..., 0], [((taps - 1) * gap - before, size + before - count)])
        return reduce_sum(views.windows(padded, [taps], [1], [gap]), -1)
    pixel = creation.iota(x.graph, size)[:, None] + before
    if gap == 1:  # only every `stride`-th tap can reach a pixel
        tap = pixel % stride + creation.iota(x.graph, -(-taps // stride)) * stride
    else:
        tap = creation.iota(x.graph, taps)
    start = pixel - tap * gap
    at = clip(start / stride, 0, count - 1)
    flat = views.reshape(x, (*x.shape[:-2], count * given))
    taken = take(flat, at * given + clip(tap, 0, given - 1), flat.rank - 1)
    return reduce_sum(where(equal(at * stride, start) & (tap < taps), taken, 0), -1)


def overlap_add(x: Value, window: Window, spatial: Sequence[Size]) -> Value:
    """The gradient of `window.slide`, one axis at a time."""
    for i, size in enumerate(spatial):
        x = views.move_axis(views.move_axis(x, 2, -1), 1 + len(spatial) - i, -1)
        steps = window.kernel[i], window.stride[i]
        x = add_windows(x, size, *steps, window.padding[i][0], window.dilation[i])
    return x


def unfold(
    x: Value, kernel: PerAxis, *, stride: PerAxis = 1, padding: Padding = 0, dilation: PerAxis = 1
) -> Value:
    """Every patch as a column: the result is (batch, channels × kernel, positions)."""
    patches = _swap_taps(Window.over(x, kernel, stride, padding, dilation, False).slide(x, 0))
    rows, columns = patches.shape[1 : x.rank], patches.shape[x.rank :]
    return views.reshape(patches, (x.shape[0], sizes.product(rows), sizes.product(columns)))


def fold(
    x: Value,
    shape: Sequence[Size],
    kernel: PerAxis,
    *,
    stride: PerAxis = 1,
    padding: Padding = 0,
    dilation: PerAxis = 1,
) -> Value:
    """Sum the columns that `unfold` makes into images of the spatial `shape`."""
    if x.rank != 3:
        raise InputError(f"expected (batch, patch, positions), but got {list(x.shape)}")
    image = creation.full(x.graph, (1, 1, *shape), 0)
    window = Window.over(image, kernel, stride, padding, dilation, False)
    positions = window.slide(image, 0).shape[2 : image.rank]
    channels = x.shape[1] // sizes.product(window.kernel)
    message = f"{list(x.shape)} does not hold the patches of an image of {list(shape)}"
    x.graph.guards.require_equal(x.shape[2], sizes.product(positions), message)
    patches = views.reshape(x, (x.shape[0], channels, *window.kernel, *positions))
    return overlap_add(_swap_taps(patches), window, image.shape[2:])
