"""Kernels with the arguments of torchvision's operators. They need no torchvision themselves."""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from anygpu import ops
from anygpu.ir import dtypes
from anygpu.ir.graph import Value
from anygpu.ir.sizes import Size
from anygpu.ops import regions
from anygpu.ops.deformable import DeformableConv
from anygpu.ops.sorting import suppress_sorted
from anygpu.torch.eager import library
from anygpu.torch.lowerings.operands import Operand, as_value, filled, wide
from anygpu.torch.lowerings.registry import lowering

_BINS = "Tensor boxes, float scale, int height, int width, int fewest, int most, bool aligned"
_DEFORMING = "Tensor x, Tensor weights, Tensor offset, Tensor? mask, Tensor bias, int[] settings"

_SUPPRESS = library.define(
    "suppress(Tensor boxes, float threshold) -> Tensor",
    lambda boxes, _: boxes.new_empty(len(boxes), dtype=torch.bool),
)
_ALIGN = library.define(
    f"roi_align(Tensor x, {_BINS}) -> Tensor",
    lambda x, boxes, _, height, width, *__: x.new_empty(len(boxes), x.shape[1], height, width),
)
_ALIGN_BACKWARD = library.define(
    f"roi_align_backward(Tensor grad, SymInt[] shape, {_BINS}) -> Tensor",
    lambda grad, shape, *_: grad.new_empty(shape),
)
_DEFORM = library.define(
    f"deform_conv({_DEFORMING}) -> Tensor",
    lambda x, weights, offset, *_: x.new_empty(len(x), len(weights), *offset.shape[2:]),
)
_DEFORM_BACKWARD = library.define(
    f"deform_conv_backward(Tensor grad, {_DEFORMING}) -> (Tensor, Tensor, Tensor, Tensor, Tensor)",
    lambda grad, *given: tuple(grad.new_empty(0 if x is None else x.shape) for x in given[:5]),
)


@lowering(_SUPPRESS, varying=["threshold"])
def _suppress(boxes: Value, threshold: Operand) -> Value:
    graph, count = boxes.graph, boxes.shape[0]
    everything = ops.full(graph, (1, count), True, dtypes.bool_)
    limits = as_value(graph, threshold, dtypes.float32), as_value(graph, count, dtypes.int32)
    return suppress_sorted(boxes[None], everything, *limits)[0]


def nms(boxes: Tensor, scores: Tensor, threshold: float) -> Any:
    if boxes.shape != (*scores.shape, 4) or scores.dim() != 1 or boxes.dtype == torch.float64:
        return NotImplemented
    order = scores.argsort(descending=True, stable=True)
    return order[_SUPPRESS(boxes[order], threshold)] if len(order) else order


def _grid(x: Value, boxes: Value, scale: float, *settings: Any) -> regions.Grid:
    *bins, fewest, most, aligned = settings
    images = ops.cast(boxes[:, 0], dtypes.int32)
    regions.check_boxes(x, boxes[:, 1:], images)
    corners = wide(boxes[:, 1:]) * scale - 0.5 * aligned
    lines = regions.lines_through(corners, bins, lambda *_: (fewest, most), aligned)
    return regions.Grid(x, images, lines)


@lowering(_ALIGN)
def _align(x: Value, *args: Any) -> Value:
    grid = _grid(x, *args)
    return grid.pool(grid.values(), "mean")


@lowering(_ALIGN_BACKWARD)
def _align_backward(grad: Value, shape: list[Size], *args: Any) -> Value:
    grid = _grid(filled(grad, 0, shape), *args)
    return grid.image_grad(grid.pool_grad(grad, "mean", 0))


def _samples(boxes: Tensor, scale: float, height: int, width: int, ratio: int) -> tuple[int, int]:
    """The fewest and the most in a bin. Without a ratio, that is one for each pixel."""
    if ratio > 0:
        return ratio, ratio
    across, down = (boxes[:, 3:] - boxes[:, 1:3]).nan_to_num(0).amax(0).tolist()
    return 0, max(math.floor(max(across / width, down / height) * scale) + 1, 1)


def roi_align(x: Tensor, boxes: Tensor, scale: float, *settings: Any) -> Any:
    height, width, ratio, aligned = settings
    if x.dim() != 4 or boxes.shape[1:] != (5,) or boxes.dtype != x.dtype:
        return NotImplemented
    if not boxes.numel() or not x.numel():
        return x.new_zeros(len(boxes), x.shape[1], height, width)
    samples = _samples(boxes, scale, height, width, ratio)
    return _ALIGN(x, boxes, scale, height, width, *samples, aligned)


def roi_align_backward(grad: Tensor, boxes: Tensor, scale: float, *settings: Any) -> Any:
    height, width, *shape, ratio, aligned = settings
    if not grad.numel():
        return grad.new_zeros(shape)
    samples = _samples(boxes, scale, height, width, ratio)
    return _ALIGN_BACKWARD(grad, shape, boxes, scale, height, width, *samples, aligned)


def _deformable(
    x: Value, weights: Value, offset: Value, mask: Value | None, settings: list[int]
) -> DeformableConv:
    stride, padding, dilation, groups = settings[:2], settings[2:4], settings[4:6], settings[6:]
    widths = [(size, size) for size in padding]
    return DeformableConv(x, weights, offset, mask, stride, widths, dilation, *groups)


@lowering(_DEFORM)
def _deform(
    x: Value, weights: Value, offset: Value, mask: Value | None, bias: Value, settings: list[int]
) -> Value:
    return (
        wide(_deformable(x, weights, offset, mask, settings).result()) + wide(bias)[:, None, None]
    )


@lowering(_DEFORM_BACKWARD)
def _deform_backward(grad: Value, *args: Any) -> tuple[Value, ...]:
    *tensors, _, settings = args
    *found, of_mask = _deformable(*tensors, settings).gradients(grad)  # type: ignore[call-arg]
    of_mask = filled(grad, 0, [0]) if of_mask is None else of_mask
    return *found, of_mask, ops.reduce_sum(wide(grad), (0, 2, 3))


def deform_conv2d(x: Tensor, weights: Tensor, offset: Tensor, mask: Tensor, *rest: Any) -> Any:
    bias, *settings, has_mask = rest
    if len({each.dtype for each in (x, weights, offset)}) > 1 or not x.numel():
        return NotImplemented
    return _DEFORM(x, weights, offset, mask if has_mask else None, bias, settings)


def deform_conv2d_backward(grad: Tensor, *given: Any) -> Any:
    x, weights, offset, mask, bias, *settings, has_mask = given
    if not x.numel():
        return NotImplemented
    found = [
        *_DEFORM_BACKWARD(grad, x, weights, offset, mask if has_mask else None, bias, settings)
    ]
    found[3] = found[3] if has_mask else torch.zeros_like(mask)
    return tuple(found)


SPELLINGS: dict[str, Callable[..., Any]] = {
    "nms": nms,
    "roi_align": roi_align,
    "_roi_align_backward": roi_align_backward,
    "deform_conv2d": deform_conv2d,
    "_deform_conv2d_backward": deform_conv2d_backward,
}
