"""Operators that read images at computed places: grids, regions and deformed kernels."""

import functools
import math

from anygpu import ops
from anygpu.errors import InputError
from anygpu.ir import dtypes, sizes
from anygpu.ir.graph import Value
from anygpu.ir.sizes import Size
from anygpu.onnx import host
from anygpu.onnx.operators.convolution import Ints, explicit_padding, with_kernel
from anygpu.onnx.registry import Context, choose, operator
from anygpu.ops import creation, views
from anygpu.ops.convolution import per_axis
from anygpu.ops.elementwise import divide_exact
from anygpu.ops.indexing import wrap_index
from anygpu.ops.norms import per_channel
from anygpu.ops.sampling import weighted_pixels


@operator("GridSample")
def grid_sample(
    x: Value,
    grid: Value,
    *,
    align_corners: int = 0,
    mode: str = "linear",
    padding_mode: str = "zeros",
) -> Value:
    mode = mode.removeprefix("bi")  # as opset 16 spells them
    return ops.grid_sample(
        x, grid, mode=mode, padding=padding_mode, align_corners=bool(align_corners)
    )


@operator("AffineGrid")
def affine_grid(theta: Value, size: Value, *, align_corners: int = 0) -> Value:
    batch, _, *spatial = host.sizes_of(size)
    n, wide = len(spatial), dtypes.widened(theta.dtype)
    matrix = ops.reshape(ops.cast(theta, wide), (batch, *(1,) * n, n, n + 1))
    grid = ops.broadcast_to(matrix[..., n], (batch, *spatial, n))
    for axis, length in enumerate(spatial):
        steps = ops.cast(creation.positions(grid, 1 + axis), wide)
        if align_corners:
            unit = 2 * steps / sizes.maximum(length - 1, 1) - 1
        else:
            unit = (2 * steps + 1) / length - 1
        grid = grid + unit * matrix[..., n - 1 - axis]
    return ops.cast(grid, theta.dtype)


def _check_regions(x: Value, rois: Value, columns: int) -> None:
    message = f"regions {list(rois.shape)} do not fit the images {list(x.shape)}"
    if x.rank != 4 or rois.rank != 2:
        raise InputError(message)
    x.graph.guards.require_equal(rois.shape[1], columns, message)


def _bin_samples(start: Value, length: Value, bins: int, ratio: int) -> tuple[Value, Value, Value]:
    """Along one axis, as (region, bin, sample): each sample's place, and whether it counts.

    The third result is the number of samples in each region's bins.
    """
    start, width = start[:, None, None], divide_exact(length, bins)[:, None, None]
    most: Size = ratio
    if ratio > 0:
        count = ops.full(start.graph, width.shape, ratio, width.dtype)
    else:
        count = ops.ceil(width)
        most = host.size_of(ops.cast(ops.maximum(ops.reduce_max(count), 1), dtypes.int32))
    sample = ops.iota(start.graph, most, width.dtype)
    at = start + ops.iota(start.graph, bins, width.dtype)[:, None] * width
    at = at + (sample + 0.5) * width / count
    return at, sample < count, ops.maximum(count, 1)


@operator("RoiAlign")
def roi_align(
    x: Value,
    rois: Value,
    images: Value,
    *,
    context: Context,
    coordinate_transformation_mode: str | None = None,
    mode: str = "avg",
    output_height: int = 1,
    output_width: int = 1,
    sampling_ratio: int = 0,
    spatial_scale: float = 1.0,
) -> Value:
    _check_regions(x, rois, 4)
    default = "half_pixel" if context.opset >= 16 else "output_half_pixel"
    shifts = {"half_pixel": 0.5, "output_half_pixel": 0}
    shift = choose(
        "coordinate_transformation_mode", coordinate_transformation_mode or default, shifts
    )
    corners = ops.cast(rois, dtypes.widened(rois.dtype)) * spatial_scale - shift

    # The points are (region, row, sample, column, sample).
    places, used, inside, counts = [], [], [], []
    for axis, bins in enumerate((output_height, output_width)):
        start, size = corners[:, 1 - axis], x.shape[2 + axis]
        length = ops.clip(corners[:, 3 - axis] - start, None if shift else 1)
        spread = (1, 2) if axis else (3, 4)
        at, real, count = (
            ops.expand_dims(v, spread) for v in _bin_samples(start, length, bins, sampling_ratio)
        )
        places.append(at)
        used.append(real)
        inside.append(real & (at >= -1) & (at <= size))
        counts.append(count)
    image = ops.reshape(wrap_index(images, x.shape[0]), (rois.shape[0], 1, 1, 1, 1))
    terms = weighted_pixels(x, image, places, padding="border")

    # ONNX's maximum is over the weighted corners of the samples, and not over their sums.
    combined = functools.reduce(choose("mode", mode, {"avg": ops.add, "max": ops.maximum}), terms)
    values = ops.where((inside[0] & inside[1])[..., None], combined, 0)
    if mode == "avg":
        y = ops.reduce_sum(values, (2, 4), keepdims=True) / (counts[0] * counts[1])[..., None]
    else:
        values = ops.where((used[0] & used[1])[..., None], values, -math.inf)
        y = ops.reduce_max(values, (2, 4), keepdims=True)
        y = ops.where(ops.equal(y, -math.inf), 0, y)
    return ops.cast(ops.move_axis(ops.squeeze(y, (2, 4)), -1, 1), x.dtype)


@operator("MaxRoiPool")
def max_roi_pool(x: Value, rois: Value, *, pooled_shape: Ints, spatial_scale: float = 1.0) -> Value:
    _check_regions(x, rois, 5)
    scaled = ops.cast(rois[:, 1:], dtypes.widened(rois.dtype)) * spatial_scale
    corners = ops.cast(scaled + 0.5 * ops.sign(scaled), dtypes.int32)[..., None, None]
    y = ops.gather(x, ops.cast(rois[:, 0], dtypes.int32))
    for axis, bins in enumerate(per_axis("pooled_shape", pooled_shape, 2)):
        start = corners[:, 1 - axis]
        length = ops.maximum(corners[:, 3 - axis] - start + 1, 1)
        first = ops.iota(x.graph, bins)[:, None] * length
        at = ops.iota(x.graph, y.shape[2]) - start
        within = (at >= first / bins) & (at * bins < first + length)
        lines = ops.move_axis(y, 2, -1)[..., None, :]
        y = ops.reduce_max(ops.where(within[:, None, None], lines, -math.inf), -1)
    return ops.where(ops.equal(y, -math.inf), 0, y)


@operator("DeformConv")
def deform_conv(
    x: Value,
    w: Value,
    offset: Value,
    bias: Value | None = None,
    mask: Value | None = None,
    *,
    dilations: Ints = (),
    group: int = 1,
    kernel_shape: Ints = (),
    offset_group: int = 1,
    pads: Ints = (),
    strides: Ints = (),
) -> Value:
    w, n, wide = with_kernel(w, kernel_shape), x.rank - 2, dtypes.widened(x.dtype)
    gaps, steps = per_axis("dilations", dilations or 1, n), per_axis("strides", strides or 1, n)
    padding = explicit_padding(pads, n)
    batch, channels, kernel = x.shape[0], x.shape[1], w.shape[2:]
    spatial = views.windows(ops.pad(x, padding), kernel, steps, gaps).shape[2 : 2 + n]

    # The points are (image and offset group, *tap, *position).
    images = batch * offset_group
    offset = ops.reshape(ops.cast(offset, wide), (images, *kernel, n, *spatial))
    places = []
    for i in range(n):
        moved = offset[(slice(None),) * (1 + n) + (i,)]
        tap, position = creation.positions(moved, 1 + i), creation.positions(moved, 1 + n + i)
        places.append(moved + ops.cast(position * steps[i] + tap * gaps[i] - padding[i][0], wide))
    grouped = ops.reshape(x, (images, channels // offset_group, *x.shape[2:]))
    terms = weighted_pixels(grouped, creation.positions(places[0], 0), places)
    patches = ops.cast(functools.reduce(ops.add, terms), x.dtype)
    if mask is not None:
        patches = patches * ops.reshape(mask, (*places[0].shape, 1))

    depth = sizes.product(w.shape[1:])
    columns = ops.reshape(
        ops.move_axis(patches, -1, 1), (batch, group, depth, sizes.product(spatial))
    )
    y = ops.reshape(w, (group, w.shape[0] // group, depth)) @ columns
    y = ops.reshape(y, (batch, w.shape[0], *spatial))
    return y if bias is None else y + per_channel(bias, y)
