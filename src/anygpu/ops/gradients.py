"""Gradients of activations, convolution, pooling and norms, and the optimiser that uses them.

`f_grad(grad, ...)` takes the gradient of the result of `f`, and then the arguments of `f`.
"""

import math
from collections.abc import Sequence

from anygpu.ir import dtypes, sizes
from anygpu.ir.graph import Operand, Value
from anygpu.ops import convolution, norms, pooling, views
from anygpu.ops._checks import check_gradient
from anygpu.ops.convolution import Padding, PerAxis, pad_widths, per_axis
from anygpu.ops.elementwise import as_value, cast, equal, expm1, sqrt, where
from anygpu.ops.patches import overlap_add
from anygpu.ops.pooling import Window
from anygpu.ops.reductions import reduce_sum


def relu_grad(grad: Value, x: Value) -> Value:
    """It is 0 at 0."""
    return clip_grad(grad, x, 0)


def clip_grad(
    grad: Value, x: Value, low: Operand | None = None, high: Operand | None = None
) -> Value:
    """It is 0 at the bounds."""
    grad = check_gradient(grad, x)
    grad = grad if low is None else where(x <= low, 0, grad)
    return grad if high is None else where(x >= high, 0, grad)


def conv_input_grad(
    grad: Value,
    x: Value,
    weights: Value,
    *,
    stride: PerAxis = 1,
    padding: Padding = 0,
    dilation: PerAxis = 1,
    groups: int = 1,
) -> Value:
    y = convolution.conv(
        x, weights, stride=stride, padding=padding, dilation=dilation, groups=groups
    )
    grad, n = check_gradient(grad, y), x.rank - 2
    steps, gaps = per_axis("stride", stride, n), per_axis("dilation", dilation, n)
    crops = []
    for i, (before, _) in enumerate(pad_widths(padding, n)):
        reached = (y.shape[2 + i] - 1) * steps[i] + (weights.shape[2 + i] - 1) * gaps[i] + 1
        crops.append((before, reached - before - x.shape[2 + i]))
    return convolution.conv_transpose(
        grad, weights, stride=stride, padding=crops, dilation=dilation, groups=groups
    )


def conv_weights_grad(
    grad: Value,
    x: Value,
    weights: Value,
    *,
    stride: PerAxis = 1,
    padding: Padding = 0,
    dilation: PerAxis = 1,
    groups: int = 1,
) -> Value:
    y = convolution.conv(
        x, weights, stride=stride, padding=padding, dilation=dilation, groups=groups
    )
    batch, (outputs, inputs, *kernel), n = x.shape[0], weights.shape, x.rank - 2
    steps, gaps = per_axis("stride", stride, n), per_axis("dilation", dilation, n)
    patches = views.windows(views.pad(x, pad_widths(padding, n)), kernel, steps, gaps)
    samples = batch * sizes.product(y.shape[2:])

    if inputs == 1 and outputs == groups:  # as a product, each channel would have just one row
        grad = views.expand_dims(check_gradient(grad, y), range(-n, 0))
        products = cast(patches, wide := dtypes.widened(x.dtype)) * cast(grad, wide)
        return views.expand_dims(cast(reduce_sum(products, (0, *range(2, 2 + n))), x.dtype), 1)

    # The channels come innermost on both sides, as they lie in memory after a convolution.
    patches = views.reshape(patches, (batch, groups, inputs, *patches.shape[2:]))
    patches = views.transpose(patches, (1, 0, *range(3, 3 + 2 * n), 2))
    right = views.reshape(patches, (groups, samples, inputs * sizes.product(kernel)))
    left = views.move_axis(check_gradient(grad, y), 1, 0)
    left = views.reshape(left, (groups, outputs // groups, samples))
    return views.move_axis(views.reshape(left @ right, (outputs, *kernel, inputs)), -1, 1)


def average_pool_grad(
    grad: Value,
    x: Value,
    kernel: PerAxis,
    *,
    stride: PerAxis | None = None,
    padding: Padding = 0,
    dilation: PerAxis = 1,
    ceil_mode: bool = False,
    count_padding: bool = False,
) -> Value:
    window = Window.over(x, kernel, stride, padding, dilation, ceil_mode)
    patches = window.slide(x, 0)
    share = check_gradient(grad, reduce_sum(patches, window.axes)) / math.prod(window.kernel)
    coverage = window.coverage(x, count_padding)
    share = views.expand_dims(share if coverage is None else share / coverage, window.axes)
    return overlap_add(share, window, x.shape[2:])


def max_pool_grad(
    grad: Value,
    x: Value,
    kernel: PerAxis,
    *,
    stride: PerAxis | None = None,
    padding: Padding = 0,
    dilation: PerAxis = 1,
    ceil_mode: bool = False,
) -> Value:
    """A window's gradient goes to its first largest element."""
    window = Window.over(x, kernel, stride, padding, dilation, ceil_mode)
    grad = check_gradient(grad, reduce_sum(window.slide(x, 0), window.axes))
    places, first = pooling.first_peaks(x, window)
    routed = where(equal(places, first), views.expand_dims(grad, window.axes), 0)
    return overlap_add(routed, window, x.shape[2:])


def batch_norm_grad(
    grad: Value,
    x: Value,
    scale: Value,
    mean: Value,
    variance: Value,
    *,
    epsilon: float = 1e-5,
    training: bool = False,
) -> tuple[Value, Value, Value]:
    """The gradients of `x`, the scale and the bias.

    With `training`, the statistics are those that `batch_norm_training` found, so they depend on
    `x` too.
    """
    wide = dtypes.widened(x.dtype)
    grad, axes = cast(check_gradient(grad, x), wide), norms.shared_axes(scale, x)
    gain, mean, variance = (norms.statistic(each, x) for each in (scale, mean, variance))
    centred, inverse = cast(x, wide) - mean, 1 / sqrt(variance + epsilon)
    of_x, *sums = affine_norm_grads(grad, centred, inverse, gain * inverse, axes, training)
    of_scale, of_bias = (cast(views.reshape(each, scale.shape), scale.dtype) for each in sums)
    return cast(of_x, x.dtype), of_scale, of_bias


def affine_norm_grads(
    grad: Value, centred: Value, inverse: Value, factor: Value, axes: Sequence[int], training: bool
) -> tuple[Value, Value, Value]:
    """For `centred * factor + bias`, where `factor` is the scale times the `inverse` deviation.

    What is the same along `axes` is multiplied first, so each element takes few operations.
    """
    of_scale = reduce_sum(grad * centred, axes, keepdims=True) * inverse
    of_x, of_bias = grad * factor, reduce_sum(grad, axes, keepdims=True)
    if training:
        share = factor / sizes.product(centred.shape[axis] for axis in axes)
        of_x = of_x - of_bias * share - centred * (of_scale * inverse * share)
    return of_x, of_scale, of_bias


def local_response_norm_grad(
    grad: Value,
    x: Value,
    size: int,
    *,
    alpha: float = 1e-4,
    beta: float = 0.75,
    bias: float = 1.0,
    across_channels: bool = True,
) -> Value:
    base = bias + alpha * norms.local_mean(x, size, across_channels, 2)
    direct = check_gradient(grad, x) / base**beta
    others = norms.local_mean(direct * x / base, size, across_channels, 1, mirrored=True)
    return direct - 2 * alpha * beta * x * others


def adam_moments(
    grad: Value, mean: Value, squares: Value, beta1: float, beta2: float
) -> tuple[Value, Value]:
    return mean * beta1 + grad * (1 - beta1), squares * beta2 + grad * (1 - beta2) * grad


def adam_corrections(time: Value, *betas: float) -> list[Value]:
    """`1 - beta**time`, which as written would lose most of its digits in the first steps."""
    return [-expm1(time * (math.log(beta) if beta else -math.inf)) for beta in betas]


def adam(
    x: Value,
    grad: Value,
    mean: Value,
    squares: Value,
    step: Value | int,
    *,
    rate: Operand = 1e-3,
    beta1: float = 0.9,
    beta2: float = 0.999,
    epsilon: float = 1e-8,
) -> tuple[Value, Value, Value]:
    """One step of Adam: the new `x`, and the new running means of its gradient and their squares.

    `step` counts from 1; 0 turns the correction of the means' bias off. `epsilon` is added to the
    root of the uncorrected `squares`, as in ONNX and TensorFlow.
    """
    wide = dtypes.widened(x.dtype)
    time, rate = (cast(as_value(x.graph, each, wide), wide) for each in (step, rate))
    first, second = adam_corrections(time, beta1, beta2)
    rate = where(time > 0, rate * sqrt(second) / first, rate)
    mean, squares = adam_moments(check_gradient(grad, x), mean, squares, beta1, beta2)
    return x - cast(rate, x.dtype) * mean / (sqrt(squares) + epsilon), mean, squares
