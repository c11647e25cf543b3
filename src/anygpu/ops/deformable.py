"""Convolution whose taps are moved by offsets (Dai et al., 2017), and its gradients."""

import functools
import operator
from collections.abc import Sequence
from dataclasses import dataclass

from anygpu.ir import dtypes, sizes
from anygpu.ir.graph import Value
from anygpu.ir.sizes import Shape, Size
from anygpu.ops import creation, views
from anygpu.ops.elementwise import cast, floor
from anygpu.ops.matrix import swap_last
from anygpu.ops.reductions import reduce_sum
from anygpu.ops.sampling import image_grad, pixel_taps, weighted_pixels


@dataclass(frozen=True)
class DeformableConv:
    """The points that it samples are (image and offset group, *tap, *position)."""

    x: Value
    weights: Value
    offset: Value
    mask: Value | None
    stride: Sequence[int]
    padding: Sequence[tuple[Size, Size]]
    dilation: Sequence[int]
    groups: int
    offset_groups: int

    @functools.cached_property
    def _spatial(self) -> Shape:
        padded, kernel = views.pad(self.x, self.padding), self.weights.shape[2:]
        return views.windows(padded, kernel, self.stride, self.dilation).shape[2 : self.x.rank]

    @functools.cached_property
    def _images(self) -> Value:
        (batch, channels, *spatial), groups = self.x.shape, self.offset_groups
        return views.reshape(self.x, (batch * groups, channels // groups, *spatial))

    @functools.cached_property
    def _places(self) -> list[Value]:
        n, wide, places = self.x.rank - 2, dtypes.widened(self.x.dtype), []
        shape = (self._images.shape[0], *self.weights.shape[2:], n, *self._spatial)
        offset = views.reshape(cast(self.offset, wide), shape)
        for i in range(n):
            moved = offset[(slice(None),) * (1 + n) + (i,)]
            tap, position = creation.positions(moved, 1 + i), creation.positions(moved, 1 + n + i)
            start = position * self.stride[i] + tap * self.dilation[i] - self.padding[i][0]
            places.append(moved + cast(start, wide))
        return places

    def _samples(self, places: Sequence[Value]) -> Value:
        """With a last axis of channels."""
        terms = weighted_pixels(self._images, creation.positions(places[0], 0), places)
        return functools.reduce(operator.add, terms)

    def _masked(self, samples: Value) -> Value:
        if self.mask is None:
            return samples
        return samples * cast(views.reshape(self.mask, (*samples.shape[:-1], 1)), samples.dtype)

    @functools.cached_property
    def _filters(self) -> Value:
        outputs, *window = self.weights.shape
        shape = (self.groups, outputs // self.groups, sizes.product(window))
        return views.reshape(self.weights, shape)

    @functools.cached_property
    def _columns(self) -> Value:
        patches = cast(self._masked(self._samples(self._places)), self.x.dtype)
        shape = (self.x.shape[0], self.groups, self._filters.shape[2], sizes.product(self._spatial))
        return views.reshape(views.move_axis(patches, -1, 1), shape)

    def result(self) -> Value:
        shape = (self.x.shape[0], self.weights.shape[0], *self._spatial)
        return views.reshape(self._filters @ self._columns, shape)

    def _image_grad(self, grad: Value) -> Value:
        taps = pixel_taps(self._images, creation.positions(self._places[0], 0), self._places)
        return image_grad(self._images, taps, grad)

    def _slope(self, axis: int) -> Value:
        before, after = list(self._places), list(self._places)
        before[axis] = floor(self._places[axis])
        after[axis] = before[axis] + 1
        return self._samples(after) - self._samples(before)

    def gradients(self, grad: Value) -> tuple[Value, Value, Value, Value | None]:
        """Those of the input, the weights, the offsets and the mask."""
        batch, groups, _, positions = self._columns.shape
        wide, n = dtypes.widened(grad.dtype), self.x.rank - 2
        grad = views.reshape(grad, (batch, groups, self._filters.shape[1], positions))
        of_weights = reduce_sum(cast(grad @ swap_last(self._columns), wide), 0)
        shape = (*self._images.shape[:2], *self._places[0].shape[1:])
        pull = views.reshape(cast(swap_last(self._filters) @ grad, wide), shape)
        pull = views.move_axis(pull, 1, -1)
        slopes = [reduce_sum(self._masked(pull) * self._slope(axis), -1) for axis in range(n)]
        of_mask = reduce_sum(pull * self._samples(self._places), -1)
        return (
            views.reshape(self._image_grad(self._masked(pull)), self.x.shape),
            views.reshape(of_weights, self.weights.shape),
            views.reshape(views.stack(slopes, 1 + n), self.offset.shape),
            None if self.mask is None else views.reshape(of_mask, self.mask.shape),
        )
