"""Operators that read images at computed places: grids, regions and deformed kernels."""

import functools

from anygpu import ops
from anygpu.ir import dtypes, sizes
from anygpu.ir.graph import Value
from anygpu.onnx import host
from anygpu.onnx.operators.convolution import Ints, explicit_padding, with_kernel
from anygpu.onnx.registry import Context, choose, operator
from anygpu.ops import creation, regions
from anygpu.ops.convolution import per_axis
from anygpu.ops.deformable import DeformableConv
from anygpu.ops.elementwise import divide_exact
from anygpu.ops.norms import per_channel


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
    regions.check_boxes(x, rois, images)
    default = "half_pixel" if context.opset >= 16 else "output_half_pixel"
    shifts = {"half_pixel": 0.5, "output_half_pixel": 0}
    shift = choose(
        "coordinate_transformation_mode", coordinate_transformation_mode or default, shifts
    )
    corners = ops.cast(rois, dtypes.widened(rois.dtype)) * spatial_scale - shift

    def samples(length: Value, bins: int) -> regions.Samples:
        if sampling_ratio > 0:
            return sampling_ratio
        most = ops.maximum(ops.reduce_max(ops.ceil(divide_exact(length, bins))), 1)
        return 0, host.size_of(ops.cast(most, dtypes.int32))

    lines = regions.lines_through(corners, (output_height, output_width), samples, bool(shift))
    grid = regions.Grid(x, images, lines)
    if choose("mode", mode, {"avg": True, "max": False}):
        return grid.pool(grid.values(), "mean")
    # ONNX's maximum is over the weighted corners of the samples, and not over their sums.
    return grid.pool(functools.reduce(ops.maximum, grid.terms()), "max")


@operator("MaxRoiPool")
def max_roi_pool(x: Value, rois: Value, *, pooled_shape: Ints, spatial_scale: float = 1.0) -> Value:
    images = ops.cast(rois[:, 0], dtypes.int32)
    return ops.roi_pool(x, rois[:, 1:], images, pooled_shape, scale=spatial_scale)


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
    w, n = with_kernel(w, kernel_shape), x.rank - 2
    gaps, steps = per_axis("dilations", dilations or 1, n), per_axis("strides", strides or 1, n)
    settings = steps, explicit_padding(pads, n), gaps, group, offset_group
    y = DeformableConv(x, w, offset, mask, *settings).result()
    return y if bias is None else y + per_channel(bias, y)
