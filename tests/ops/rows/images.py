"""Convolution, pooling and resampling."""

import itertools
import math

import numpy as np
import torch
from torch.nn import functional as F

from anygpu import ops
from tests.ops.rows.row import CONV, IMAGE, POOL, VOLUME, NumPyRow, Row, alike, normal

PATCH = {"stride": (2, 1), "padding": (1, 2), "dilation": (1, 2)}
BOXES = np.float32([[1.3, 0.4, 16.2, 6.1], [-6.4, 2.1, 5.3, 11.7], [9.1, 7.2, 2.4, 3.3]])
IMAGES = np.array([1, 0, 1])
REGIONS = {"size": (2, 3), "scale": (1.0, 0.5)}


def roi_align(
    x, boxes, images, size, scale, samples=(2, 2), reduction="mean", align_corners=False, fill=0.0
):
    """One box at a time, through `grid_sample`, so that autograd reaches the boxes too."""
    results = []
    for box, image in zip(boxes, images, strict=True):
        places = []
        for start, end, bins, factor in zip(box[[1, 0]], box[[3, 2]], size, scale, strict=True):
            length = (end - start) * factor
            count = bins * np.clip(math.ceil(length.item() / bins), *samples)
            steps = torch.arange(count)
            share = steps / (count - 1) if align_corners else (steps + 0.5) / count
            places.append(start * factor - 0.5 + share * length)
        at, extent = (
            torch.stack(torch.meshgrid(*places, indexing="ij"), -1),
            torch.tensor(x.shape[2:]),
        )
        grid = ((2 * at + 1) / extent - 1).flip(-1)[None]
        values = F.grid_sample(x[image][None], grid, padding_mode="border", align_corners=False)
        values = values.where(((at >= -1) & (at <= extent)).all(-1), fill)
        pool = F.adaptive_avg_pool2d if reduction == "mean" else F.adaptive_max_pool2d
        results.append(pool(values, size))
    return torch.cat(results)


def roi_pool(x, boxes, images):
    crops = (
        x[image, :, top : bottom + 1, left : right + 1]
        for (left, top, right, bottom), image in zip(boxes.round().int(), images, strict=True)
    )
    return torch.stack([F.adaptive_max_pool2d(crop, (2, 3)) for crop in crops])


def flat_max_indices(x):
    within = F.max_pool3d(x, 3, **POOL, return_indices=True)[1]
    return within + torch.arange(2).reshape(1, 2, 1, 1, 1) * x[0, 0].numel()


def shifted(x):
    """Along the last axis, output `i` lies at `(i + 0.25) / 1.5 - 1`."""
    y = np.empty((*x.shape[:-1], 16), x.dtype)
    for row in itertools.product(*map(range, x.shape[:-1])):
        y[row] = np.interp((np.arange(16) + 0.25) / 1.5 - 1, np.arange(11), x[row])
    return y


ROWS = {
    "conv": alike(ops.conv, F.conv2d, IMAGE, normal(6, 2, 3, 2), normal(6), **CONV),
    "conv_transpose": alike(
        ops.conv_transpose,
        F.conv_transpose2d,
        IMAGE,
        normal(4, 3, 3, 2),
        output_padding=(1, 0),
        **CONV,
    ),
    "unfold": Row(
        lambda x: ops.unfold(x, (3, 2), **PATCH), lambda x: F.unfold(x, (3, 2), **PATCH), IMAGE
    ),
    "fold": Row(
        lambda x: ops.fold(x, (9, 11), (3, 2), **PATCH),
        lambda x: F.fold(x, (9, 11), (3, 2), **PATCH),
        normal(2, 18, 65),
        gpu=True,
    ),
    "max_pool": Row(
        lambda x: ops.max_pool(x, 3, **POOL), lambda x: F.max_pool3d(x, 3, **POOL), VOLUME
    ),
    "max_pool_indices": Row(lambda x: ops.max_pool_indices(x, 3, **POOL), flat_max_indices, VOLUME),
    "max_unpool": Row(
        lambda x: ops.max_unpool(ops.max_pool(x, 2), ops.max_pool_indices(x, 2), x.shape),
        lambda x: F.max_unpool2d(*F.max_pool2d(x, 2, return_indices=True), 2, output_size=x.shape),
        IMAGE,
    ),
    "average_pool": Row(
        lambda x: ops.average_pool(x, 3, count_padding=True, **POOL),
        lambda x: F.avg_pool3d(x, 3, **POOL),
        VOLUME,
    ),
    "lp_pool": Row(lambda x: ops.lp_pool(x, 2, 3), lambda x: F.lp_pool2d(x.abs(), 3, 2), IMAGE),
    "resize": Row(
        lambda x: ops.resize(x, (8, 3, 9)),
        lambda x: F.interpolate(x, (8, 3, 9), mode="trilinear"),
        VOLUME,
    ),
    "resize cubic": Row(
        lambda x: ops.resize(x, scales=(2.5, 0.5), mode="cubic"),
        lambda x: F.interpolate(x, scale_factor=(2.5, 0.5), mode="bicubic"),
        IMAGE,
    ),
    "resize antialias": Row(
        lambda x: ops.resize(x, (4, 3), antialias=True, exclude_outside=True),
        lambda x: F.interpolate(x, (4, 3), mode="bilinear", antialias=True),
        IMAGE,
    ),
    "resize offsets": NumPyRow(
        lambda x: ops.resize(x, scales=[1.5], offsets=[(1, -0.25)]), shifted, IMAGE
    ),
    "resize only offsets": NumPyRow(
        lambda x: ops.resize(x, scales=[1], offsets=[(0.25, 0)], mode="nearest", rounding="floor"),
        lambda x: x[..., [0, *range(10)]],
        IMAGE,
    ),
    "grid_sample": Row(
        lambda x, grid: ops.grid_sample(x, grid, padding="reflection", align_corners=True),
        lambda x, grid: F.grid_sample(x, grid, padding_mode="reflection", align_corners=True),
        IMAGE,
        3 * normal(2, 5, 6, 2),
    ),
    "roi_align": alike(
        ops.roi_align,
        roi_align,
        IMAGE,
        BOXES,
        IMAGES,
        samples=(1, 3),
        fill=2.0,
        gpu=True,
        **REGIONS,
    ),
    "roi_align corners": alike(
        ops.roi_align,
        roi_align,
        IMAGE,
        BOXES,
        IMAGES,
        reduction="max",
        align_corners=True,
        **REGIONS,
    ),
    "roi_align nearest": NumPyRow(
        lambda *inputs: ops.roi_align(*inputs, (1, 3), samples=1, mode="nearest"),
        lambda x, boxes, images: x[:1, :, 3:4, [1, 1, 2]],
        IMAGE,
        np.float32([[1, 3, 3, 5]]),
        np.array([0]),
    ),
    "roi_pool": Row(
        lambda *inputs: ops.roi_pool(*inputs, (2, 3)),
        roi_pool,
        IMAGE,
        np.float32([[0.2, 1.1, 9.7, 7.9], [3, 4, 4, 4], [2, 0, 8, 2]]),
        IMAGES,
    ),
}
