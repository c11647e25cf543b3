"""Pooling on (batch, channels, *spatial): reductions over a view of the windows."""

from collections.abc import Sequence
from dataclasses import dataclass

from anygpu.errors import InputError
from anygpu.ir import dtypes, sizes
from anygpu.ir.graph import Value
from anygpu.ir.sizes import Size
from anygpu.ops import creation, elementwise, indexing, reductions, scattering, views
from anygpu.ops.convolution import Padding, PerAxis, Widths, pad_widths, per_axis


@dataclass(frozen=True)
class Window:
    kernel: tuple[int, ...]
    stride: tuple[int, ...]
    dilation: tuple[int, ...]
    padding: Widths
    overhang: tuple[Size, ...]  # what `ceil_mode` adds after the padding

    @classmethod
    def over(
        cls,
        x: Value,
        kernel: PerAxis,
        stride: PerAxis | None,
        padding: Padding,
        dilation: PerAxis,
        ceil_mode: bool,
    ) -> "Window":
        n = x.rank - 2
        if n < 1:
            raise InputError(f"pooling needs (batch, channels, *spatial), but got {list(x.shape)}")
        kernel, dilation = per_axis("kernel", kernel, n), per_axis("dilation", dilation, n)
        stride = kernel if stride is None else per_axis("stride", stride, n)
        widths = pad_widths(padding, n)
        overhang: list[Size] = [0] * n
        for i, (before, after) in enumerate(widths if ceil_mode else ()):
            size, span = x.shape[2 + i] + before, (kernel[i] - 1) * dilation[i] + 1
            # The last window may hang over the end, but not start in the padding after it.
            last = sizes.minimum(
                sizes.ceil_divide(size + after - span, stride[i]), (size - 1) // stride[i]
            )
            overhang[i] = last * stride[i] + span - size - after
        return cls(kernel, stride, dilation, widths, tuple(overhang))

    @property
    def axes(self) -> Sequence[int]:
        return range(-len(self.kernel), 0)

    def slide(self, x: Value, fill: float, *, padded: bool = False) -> Value:
        """The windows of `x`, whose last axes may already include the padding."""
        padding = [(0, 0)] * len(self.kernel) if padded else self.padding
        widths = [(a, b + more) for (a, b), more in zip(padding, self.overhang, strict=True)]
        return views.windows(views.pad(x, widths, fill), self.kernel, self.stride, self.dilation)

    def coverage(self, x: Value, count_padding: bool) -> Value | None:
        """The part of each window that counts towards its mean, or None if all of it does."""
        unpadded = count_padding or set(self.padding) == {(0, 0)}
        if unpadded and set(self.overhang) == {0}:
            return None
        counted = [
            size + (before + after if count_padding else 0)
            for size, (before, after) in zip(x.shape[2:], self.padding, strict=True)
        ]
        inside = self.slide(creation.full(x.graph, counted, 1, x.dtype), 0, padded=count_padding)
        return reductions.reduce_mean(inside, self.axes)


def max_pool(
    x: Value,
    kernel: PerAxis,
    *,
    stride: PerAxis | None = None,
    padding: Padding = 0,
    dilation: PerAxis = 1,
    ceil_mode: bool = False,
) -> Value:
    window = Window.over(x, kernel, stride, padding, dilation, ceil_mode)
    return reductions.reduce_max(window.slide(x, dtypes.lowest(x.dtype)), window.axes)


def first_peaks(x: Value, window: Window) -> tuple[Value, Value]:
    """The flat position of each window's elements, and that of its first largest one."""
    values, nowhere = window.slide(x, dtypes.lowest(x.dtype)), dtypes.highest(dtypes.int32)
    peak = reductions.reduce_max(values, window.axes, keepdims=True)
    is_peak = elementwise.equal(values, peak) | elementwise.not_equal(values, values)
    places = window.slide(views.reshape(creation.iota(x.graph, x.size), x.shape), nowhere)
    peaks = elementwise.where(is_peak, places, nowhere)
    return places, reductions.reduce_min(peaks, window.axes, keepdims=True)


def max_pool_indices(
    x: Value,
    kernel: PerAxis,
    *,
    stride: PerAxis | None = None,
    padding: Padding = 0,
    dilation: PerAxis = 1,
    ceil_mode: bool = False,
) -> Value:
    """Where in the flattened `x` each window has its first largest element."""
    window = Window.over(x, kernel, stride, padding, dilation, ceil_mode)
    _, first = first_peaks(x, window)
    return elementwise.cast(views.squeeze(first, window.axes), dtypes.int64)


def max_unpool(x: Value, indices: Value, shape: Sequence[Size]) -> Value:
    """Zeros of `shape`, with `x` at the flat `indices` that `max_pool_indices` gives."""
    zeros = creation.full(x.graph, shape, 0, x.dtype)
    places = indexing.checked_index(views.reshape(indices, x.shape), zeros.size)
    return scattering.scatter_flat(zeros, places, x)


def average_pool(
    x: Value,
    kernel: PerAxis,
    *,
    stride: PerAxis | None = None,
    padding: Padding = 0,
    dilation: PerAxis = 1,
    ceil_mode: bool = False,
    count_padding: bool = False,
) -> Value:
    """With `count_padding`, the padding's zeros count towards the mean."""
    window = Window.over(x, kernel, stride, padding, dilation, ceil_mode)
    mean = reductions.reduce_mean(window.slide(x, 0), window.axes)
    coverage = window.coverage(x, count_padding)
    return mean if coverage is None else mean / coverage


def lp_pool(
    x: Value,
    kernel: PerAxis,
    p: float = 2,
    *,
    stride: PerAxis | None = None,
    padding: Padding = 0,
    dilation: PerAxis = 1,
    ceil_mode: bool = False,
) -> Value:
    window = Window.over(x, kernel, stride, padding, dilation, ceil_mode)
    powers = elementwise.absolute(window.slide(x, 0)) ** p
    return reductions.reduce_sum(powers, window.axes) ** (1 / p)
