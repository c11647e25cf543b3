"""Gradients against autograd, and the optimiser."""

from functools import partial

import numpy as np
import torch
from torch.nn import functional as F

from anygpu import ops
from tests.ops.rows.images import BOXES, IMAGES, REGIONS, roi_align
from tests.ops.rows.layers import GAIN, MEAN, VARIANCE, spatial_response_norm
from tests.ops.rows.row import CONV, IMAGE, POOL, VOLUME, Row, X, normal

WEIGHTS = normal(6, 2, 3, 2)
STATISTICS = IMAGE.mean((0, 2, 3)), IMAGE.var((0, 2, 3))


def gradient(ours, forward, *arrays, of=(0,), gpu=False):
    """`ours` gives the gradients of `forward` for the arrays numbered in `of`."""

    def theirs(grad, *inputs):
        wanted = [inputs[number].requires_grad_() for number in of]
        return torch.autograd.grad(forward(*inputs), wanted, grad)

    grad = normal(*forward(*map(torch.tensor, arrays)).shape, seed=9)
    return Row(ours, theirs, grad, *arrays, gpu=gpu)


def convolution(function, number, x, weights, gpu=False, **options):
    forward = partial(getattr(F, f"conv{x.ndim - 2}d"), **options)
    return gradient(partial(function, **options), forward, x, weights, of=[number], gpu=gpu)


def resizing(size, torch_mode, gpu=False, **options):
    forward = partial(F.interpolate, size=size, mode=torch_mode, antialias="antialias" in options)
    return gradient(partial(ops.resize_grad, shape=size, **options), forward, IMAGE, gpu=gpu)


def regions(gpu=False, **options):
    ours, theirs = (partial(each, **REGIONS, **options) for each in (ops.roi_align_grad, roi_align))
    return gradient(ours, theirs, IMAGE, BOXES, IMAGES, of=(0, 1), gpu=gpu)


def batch_norm(mean, variance, training):
    def forward(x, scale, mean, variance, bias):
        return F.batch_norm(x, mean.clone(), variance.clone(), scale, bias, training)

    def ours(*inputs):
        return ops.batch_norm_grad(*inputs[:-1], training=training)

    return gradient(ours, forward, IMAGE, GAIN, mean, variance, GAIN, of=(0, 1, 4), gpu=training)


def even_response_norm(x):
    """PyTorch's even windows reach further behind, and ours further ahead."""
    return F.local_response_norm(x.flip(1), 2, 0.5).flip(1)


def our_adam(x, *grads):
    state = x * 0, x * 0
    for step, grad in enumerate(grads, 1):
        x, *state = ops.adam(x, grad, *state, step, rate=0.1, epsilon=0)
    return x, *state


def their_adam(x, *grads):
    optimiser = torch.optim.Adam([x], lr=0.1, eps=0)
    for grad in grads:
        x.grad = grad
        optimiser.step()
    return x, optimiser.state[x]["exp_avg"], optimiser.state[x]["exp_avg_sq"]


ROWS = {
    "relu_grad": gradient(ops.relu_grad, F.relu, X.round()),
    "clip_grad": gradient(partial(ops.clip_grad, low=-1, high=1), F.hardtanh, np.round(2 * X) / 2),
    "strided_slice_grad": gradient(
        partial(
            ops.strided_slice_grad, starts=(1, None, 3), stops=(9, None, None), steps=(1, 2, -3)
        ),
        lambda x: x[1:, ::2, [3, 0]],
        X,
        gpu=True,
    ),
    "strided_slice_grad empty": gradient(
        partial(ops.strided_slice_grad, starts=[2], stops=[1], steps=[2]), lambda x: x[2:1:2], X
    ),
    "conv_input_grad": convolution(ops.conv_input_grad, 0, IMAGE, WEIGHTS, gpu=True, **CONV),
    "conv_input_grad with a rest": convolution(
        ops.conv_input_grad, 0, VOLUME, normal(3, 2, 2, 1, 3), stride=3
    ),
    "conv_weights_grad": convolution(ops.conv_weights_grad, 1, IMAGE, WEIGHTS, gpu=True, **CONV),
    "conv_weights_grad depthwise": convolution(
        ops.conv_weights_grad,
        1,
        normal(2, 8, 7, 6),
        normal(8, 1, 3, 2),
        gpu=True,
        groups=8,
        stride=2,
    ),
    "conv_weights_grad with a rest": convolution(
        ops.conv_weights_grad, 1, VOLUME, normal(3, 2, 2, 1, 3), stride=3
    ),
    "average_pool_grad": gradient(
        partial(ops.average_pool_grad, kernel=3, **POOL),
        partial(F.avg_pool2d, kernel_size=3, count_include_pad=False, **POOL),
        IMAGE[..., 1:],
        gpu=True,
    ),
    "average_pool_grad with padding": gradient(
        partial(ops.average_pool_grad, kernel=3, count_padding=True, **POOL),
        partial(F.avg_pool3d, kernel_size=3, **POOL),
        VOLUME,
    ),
    "max_pool_grad": gradient(
        partial(ops.max_pool_grad, kernel=(3, 2), dilation=(1, 2), **POOL),
        partial(F.max_pool2d, kernel_size=(3, 2), dilation=(1, 2), **POOL),
        IMAGE.round(),
        gpu=True,
    ),
    "resize_grad": resizing((13, 5), "bilinear", gpu=True),
    "resize_grad cubic": resizing((4, 17), "bicubic", mode="cubic"),
    "resize_grad antialias": resizing((4, 3), "bilinear", antialias=True, exclude_outside=True),
    "resize_grad nearest": resizing(
        (18, 7), "nearest", mode="nearest", coordinates="asymmetric", rounding="floor"
    ),
    "resize_grad repeats": gradient(
        partial(ops.resize_grad, scales=(2, 3), mode="nearest"),
        partial(F.interpolate, scale_factor=(2, 3)),
        IMAGE,
    ),
    "roi_align_grad": regions(samples=(1, 3), gpu=True),
    "roi_align_grad max": regions(reduction="max", align_corners=True, fill=0.5),
    "batch_norm_grad": batch_norm(MEAN, VARIANCE, training=False),
    "batch_norm_grad training": batch_norm(*STATISTICS, training=True),
    "local_response_norm_grad": gradient(
        partial(ops.local_response_norm_grad, size=2, alpha=0.5),
        even_response_norm,
        IMAGE,
        gpu=True,
    ),
    "local_response_norm_grad spatial": gradient(
        partial(ops.local_response_norm_grad, size=3, alpha=0.5, bias=2, across_channels=False),
        spatial_response_norm,
        IMAGE,
    ),
    "adam": Row(our_adam, their_adam, *(normal(3, 4, seed=seed) for seed in range(4)), gpu=True),
}
