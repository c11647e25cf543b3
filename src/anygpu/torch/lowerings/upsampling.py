"""`interpolate` in all its modes, and its gradients.

`ops.resize` places pixels by exact fractions. PyTorch rounds their coordinates to float32, which
at times picks another nearest pixel, so its arithmetic is followed here.
"""

import functools
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch._prims_common import suggest_memory_format

from anygpu import ops
from anygpu.ir import dtypes, sizes
from anygpu.ir.graph import Graph, Value
from anygpu.ir.sizes import Size
from anygpu.ops.elementwise import divide_exact
from anygpu.ops.filters import filter_weight
from anygpu.ops.indexing import take
from anygpu.torch.lowerings.bands import Band, runs, through
from anygpu.torch.lowerings.operands import as_value, floating, wide
from anygpu.torch.lowerings.registry import aten, lowering

_SCALE_UNIT = 256  # a given scale is bounded by multiples of its reciprocal


def _real(x: Value) -> Value:
    return ops.cast(x, dtypes.float32)


def _whole(x: Value) -> Value:
    return ops.cast(ops.floor(x), dtypes.int32)


@dataclass(frozen=True)
class _ScaledAxis:
    """One on which `size` pixels become `length` outputs."""

    graph: Graph
    axis: int
    size: Size
    length: Size
    corners: bool  # whether the first and the last pixels keep their places
    scale: float | None

    @property
    def ratio(self) -> tuple[Size, Size]:
        if not self.corners:
            return self.size, self.length
        gaps = self.length - 1
        return (self.size - 1) * sizes.minimum(gaps, 1), sizes.maximum(gaps, 1)

    @property
    def step(self) -> Value:
        """The pixels from one output to the next."""
        if self.scale:
            return as_value(self.graph, 1 / self.scale, dtypes.float32)
        return divide_exact(*(as_value(self.graph, n, dtypes.float32) for n in self.ratio))

    def pixels_under(self, outputs: int) -> Size:
        if self.scale:
            return math.ceil(outputs / self.scale)
        return sizes.ceil_divide(outputs * self.ratio[0], self.ratio[1])

    def outputs_over(self, pixels: int) -> Size:
        """With those that a given scale puts beyond the input, which read its last pixel."""
        if not self.scale:
            return sizes.ceil_divide(pixels * self.ratio[1], sizes.maximum(self.ratio[0], 1))
        within = self.size * math.floor(self.scale * _SCALE_UNIT) // _SCALE_UNIT
        return math.ceil(pixels * self.scale) + sizes.maximum(self.length - within, 0)

    def first_output(self, coordinate: Value, offset: float) -> Value:
        """The first output `j` for which `(j + offset) * step` is beyond `coordinate`."""
        at = ops.where(self.step > 0, coordinate / self.step - offset, -1)
        return _whole(at) + 1

    @property
    def pixels(self) -> Value:
        return ops.iota(self.graph, self.size)

    @property
    def outputs(self) -> Value:
        return ops.iota(self.graph, self.length)

    @property
    def is_kept(self) -> bool:
        return self.graph.guards.equal(self.size, self.length)


@dataclass(frozen=True)
class _Nearest:
    offset: float  # of the point in each output that picks its pixel

    def _repeats(self, line: _ScaledAxis) -> int | None:
        """Only for a power of two is it certain that rounding gives each pixel an equal share."""
        count = sizes.divide_exactly(line.length, line.size)
        if not isinstance(count, int) or count.bit_count() != 1:
            return None
        ignores_scale = count <= 2 and not self.offset
        return count if ignores_scale or line.scale in (None, count) else None

    def _source(self, line: _ScaledAxis, output: Value) -> Value:
        return ops.minimum(_whole((_real(output) + self.offset) * line.step), line.size - 1)

    def forward(self, x: Value, lines: Sequence[_ScaledAxis]) -> Value:
        for line in lines:
            if count := self._repeats(line):
                x = ops.repeat(x, count, line.axis)
            else:
                x = take(x, self._source(line, line.outputs), line.axis)
        return x

    def _readers(self, line: _ScaledAxis) -> Band:
        if count := self._repeats(line):
            outputs = runs(line.pixels * count, count, line.length)
            return Band(line.axis, outputs, ops.full(line.graph, outputs.shape, 1))
        # Rounding may move either end of a pixel's run by one.
        first = line.first_output(_real(line.pixels), self.offset) - 2
        outputs = runs(first, line.outputs_over(1) + 3, line.length)
        return Band(line.axis, outputs, ops.equal(self._source(line, outputs), line.pixels))

    def backward(self, grad: Value, lines: Sequence[_ScaledAxis]) -> Value:
        return through(wide(grad), [self._readers(line) for line in lines])


@dataclass(frozen=True)
class _Interpolation:
    """Its taps beyond an edge read the pixel at the edge."""

    radius: int
    shape: Callable[[Value], Value]

    def _offset(self, line: _ScaledAxis) -> float:
        """Of the centres of pixels and outputs from their numbers."""
        return 0 if line.corners else 0.5

    def _centre(self, line: _ScaledAxis, output: Value) -> Value:
        return (_real(output) + self._offset(line)) * line.step - self._offset(line)

    def _reach(self, line: _ScaledAxis) -> Value | float:
        return self.radius

    def _width(self, line: _ScaledAxis) -> Size:
        return 2 * self.radius

    def _readers_of_one(self, line: _ScaledAxis) -> Size:
        return line.outputs_over(2 * self.radius)

    def _skips(self, line: _ScaledAxis) -> bool:
        return line.is_kept and (self.radius == 1 or line.scale in (None, 1))

    def _weight(self, line: _ScaledAxis, pixel: Value, output: Value) -> Value:
        centre = self._centre(line, output)
        taps = ops.floor(centre)[..., None] + (
            ops.iota(line.graph, 2 * self.radius, dtypes.float32) + (1 - self.radius)
        )
        reads = ops.equal(ops.clip(taps, 0, line.size - 1), _real(pixel)[..., None])
        return ops.reduce_sum(ops.where(reads, self.shape(taps - centre[..., None]), 0), -1)

    def _sources(self, line: _ScaledAxis) -> Value:
        first = _whole(self._centre(line, line.outputs) - self._reach(line)) + 1
        return runs(first, self._width(line), line.size)

    def forward(self, x: Value, lines: Sequence[_ScaledAxis]) -> Value:
        bands = []
        for line in (each for each in lines if not self._skips(each)):
            pixels = self._sources(line)
            bands.append(Band(line.axis, pixels, self._weight(line, pixels, line.outputs)))
        y = ops.cast(x, floating(x.dtype))
        if x.dtype in dtypes.FLOATS:
            return through(y, bands)
        # PyTorch follows Pillow: it rounds and saturates after each axis, from the last.
        limits = dtypes.lowest(x.dtype), dtypes.highest(x.dtype)
        for band in reversed(bands):
            y = ops.clip(ops.floor(through(y, [band]) + 0.5), *limits)
        return y

    def backward(self, grad: Value, lines: Sequence[_ScaledAxis]) -> Value:
        bands = []
        for line in (each for each in lines if not self._skips(each)):
            offset = self._offset(line)
            first = line.first_output(_real(line.pixels) + offset - self._reach(line), offset)
            outputs = runs(first, self._readers_of_one(line), line.length)
            bands.append(Band(line.axis, outputs, self._weight(line, line.pixels, outputs)))
        return through(wide(grad), bands)


class _Antialiased(_Interpolation):
    """It widens by the reduction, and its taps inside the image add up to 1."""

    def _offset(self, line: _ScaledAxis) -> float:
        return 0.5

    def _reach(self, line: _ScaledAxis) -> Value:
        return self.radius * ops.maximum(line.step, 1)

    def _width(self, line: _ScaledAxis) -> Size:
        return sizes.maximum(line.pixels_under(2 * self.radius), 2 * self.radius)

    def _readers_of_one(self, line: _ScaledAxis) -> Size:
        return sizes.maximum(line.outputs_over(2 * self.radius), 2 * self.radius)

    def _skips(self, line: _ScaledAxis) -> bool:
        return line.is_kept

    def _weight(self, line: _ScaledAxis, pixel: Value, output: Value) -> Value:
        def unscaled(pixel: Value, output: Value) -> Value:
            distance = _real(pixel) - self._centre(line, output)
            return self.shape(distance / ops.maximum(line.step, 1))

        totals = ops.reduce_sum(unscaled(self._sources(line), line.outputs), 0)
        totals = ops.where(ops.equal(totals, 0), 1, totals)
        return unscaled(pixel, output) / take(totals, output, 0)


_Mode = _Nearest | _Interpolation


def _axes(
    graph: Graph, shape: Sequence[Size], lengths: Sequence[Size], *settings: Any
) -> Iterator[_ScaledAxis]:
    """`settings` are `align_corners`, if the mode has it, and the scales that are given."""
    corners = bool(settings) and settings[0] is True
    scales = [x for x in settings if not isinstance(x, bool)] + [None] * len(lengths)
    for axis, (length, scale) in enumerate(zip(lengths, scales, strict=False), 2):
        counts = scale is not None and scale > 0 and not corners
        yield _ScaledAxis(graph, axis, shape[axis], length, corners, scale if counts else None)


def upsample(mode: _Mode, x: Value, lengths: Sequence[Size], *settings: Any) -> Value:
    return mode.forward(x, list(_axes(x.graph, x.shape, lengths, *settings)))


def upsample_backward(
    mode: _Mode, grad: Value, lengths: Sequence[Size], shape: Sequence[Size], *settings: Any
) -> Value:
    return mode.backward(grad, list(_axes(grad.graph, shape, lengths, *settings)))


def in_format_of(op: Any, argument: int = 0) -> Callable[..., Any]:
    """The results of `op` are channels-last if this argument is, whatever its meta kernel says."""

    def results(*args: Any) -> Any:
        def like(y: Tensor) -> Tensor:
            return torch.empty_like(y, memory_format=suggest_memory_format(args[argument]))

        found = op(*args)
        return like(found) if isinstance(found, Tensor) else tuple(map(like, found))

    return results


_TRIANGLE = functools.partial(filter_weight, "linear")
_MODES: dict[str, _Mode] = {
    **{f"upsample_nearest{rank}d": _Nearest(0) for rank in (1, 2, 3)},
    **{f"_upsample_nearest_exact{rank}d": _Nearest(0.5) for rank in (1, 2, 3)},
    **{
        f"upsample_{x}": _Interpolation(1, _TRIANGLE)
        for x in ("linear1d", "bilinear2d", "trilinear3d")
    },
    "upsample_bicubic2d": _Interpolation(2, functools.partial(filter_weight, "cubic", a=-0.75)),
    "_upsample_bilinear2d_aa": _Antialiased(1, _TRIANGLE),
    "_upsample_bicubic2d_aa": _Antialiased(2, functools.partial(filter_weight, "cubic", a=-0.5)),
    "_upsample_lanczos2d_aa": _Antialiased(3, functools.partial(filter_weight, "lanczos")),
}

for _name, _mode in _MODES.items():
    for _suffix, _function in (("", upsample), ("_backward", upsample_backward)):
        if hasattr(aten, _name + _suffix):
            _op = getattr(aten, _name + _suffix).default
            lowering(_op, results=in_format_of(_op))(functools.partial(_function, _mode))
