"""A function for each family of kernels, which draws one use of it."""

import math
from collections.abc import Callable

import numpy as np

from anygpu import Value, ops
from benchmarks.cliffs.draw import Draw

FAMILIES: dict[str, Callable[[Draw], Value]] = {}
SERIAL = {"recurrent"}  # each step waits for the one before, so no ceiling is within reach


def _family(function: Callable[[Draw], Value]) -> Callable[[Draw], Value]:
    FAMILIES[function.__name__] = function
    return function


def _channels_last(y: Value) -> Value:
    return ops.move_axis(y, 1, -1)


def _product_sizes(d: Draw) -> list[int]:
    rows = d.pick((1, 8), (8, 16384), (8, 16384))
    return d.sizes(rows, (16, 8192), (16, 8192), within=[(0, 1), (1, 2), (0, 2)])


@_family
def linear(d: Draw) -> Value:
    (rows, depth, columns), d.multiplied = _product_sizes(d), d.dtype
    d.words.append(f"columns={columns}")
    return d.followed(d.input(rows, depth) @ d.weights(depth, columns, depth=depth))


@_family
def batched_product(d: Draw) -> Value:
    ranges, groups = ((1, 256), *[(4, 4096)] * 3), [(0, 1, 2), (0, 2, 3), (0, 1, 3)]
    (batch, rows, depth, columns), d.multiplied = d.sizes(*ranges, within=groups), d.dtype
    orders = (0, 1, 2), (0, 2, 1), (1, 0, 2)
    a = d.input(batch, rows, depth, order=d.pick(*orders), scale=depth**-0.5)
    return a @ d.input(batch, depth, columns, order=d.pick(*orders))


@_family
def quantised_linear(d: Draw) -> Value:
    rows, depth, columns = _product_sizes(d)
    depth = max(depth // 32, 1) * 32
    d.words.append(f"columns={columns}")
    if d.option("weights", "int4", "int8") == "int4":
        codes = ops.unpack_bits(d.constant(d.integers((columns, depth // 2), -128, 128, "int8")), 4)
        scales = d.weights(columns, depth // 32, depth=16 * depth)
        d.multiplied = d.dtype
        return d.input(rows, depth) @ ops.transpose(ops.dequantize(codes, scales, block=(1, 32)))
    d.words.append(f"{rows}×{depth}")
    a, d.multiplied = d.given(d.integers((rows, depth), -128, 128, "int8")), "int8"
    return ops.matmul_integer(a, d.constant(d.integers((depth, columns), -128, 128, "int8")))


def _picture_sizes(d: Draw, *kernels: int) -> tuple[int, int, int, list[int], list[int]]:
    """The batch, the channels before and after, the sides, and a window's."""
    sides = d.pick([(8, 1024)] * 2, [(8, 1024)] * 2, [(64, 65536)], [(4, 128)] * 3)
    window = [d.option("kernel", *(x for x in kernels if x <= 3 or len(sides) < 3))] * len(sides)
    spatial, times = range(3, 3 + len(sides)), max(math.prod(window) // 4, 1)
    ranges, groups = ((1, 32), (3, 1280), (3, 1280)), [(0, 1, *spatial), (0, 2, *spatial), (1, 2)]
    batch, before, after, *drawn = d.sizes(*ranges, *sides, within=groups, times=times)
    return batch, before, after, drawn, window


@_family
def convolution(d: Draw) -> Value:
    batch, before, after, sides, kernel = _picture_sizes(d, 1, 3, 3, 5, 7)
    x, stride = d.picture(batch, before, *sides), d.option("stride", 1, 1, 2)
    side, depth, d.multiplied = kernel[0], before * math.prod(kernel), d.dtype
    d.words.append(f"channels={after}")
    if d.option("transposed", False, False, False, True):
        weights = d.weights(before, after, *kernel, depth=depth)
        y = ops.conv_transpose(x, weights, stride=stride, padding=side // 2)
    else:
        weights, gap = d.weights(after, before, *kernel, depth=depth), d.option("dilation", 1, 1, 4)
        y = ops.conv(x, weights, stride=stride, padding=side // 2 * gap, dilation=gap)
    return _channels_last(d.followed(y, 1))


@_family
def depthwise(d: Draw) -> Value:
    batch, channels, _, sides, kernel = _picture_sizes(d, 3, 5, 7, 13)
    x, stride = d.picture(batch, channels, *sides), d.option("stride", 1, 1, 2)
    weights = d.weights(channels, 1, *kernel, depth=math.prod(kernel))
    y = ops.conv(x, weights, stride=stride, padding=kernel[0] // 2, groups=channels)
    return _channels_last(d.followed(y, 1))


@_family
def attention(d: Draw) -> Value:
    ranges = (1, 16), (1, 512), d.pick((1, 4), (16, 8192), (16, 8192)), (16, 8192), (16, 256)
    groups = [(0, 1, 2, 4), (0, 1, 3, 4), (1, 2, 3)]  # the reference stores the scores
    (batch, heads, queries, keys, depth), d.multiplied = d.sizes(*ranges, within=groups), d.dtype
    q, k, v = (d.input(batch, heads, n, depth, order=(0, 2, 1, 3)) for n in (queries, keys, keys))
    mask = d.option("mask", "none", "causal", "padding", "bias", "computed")
    masks = []
    if mask == "padding":
        masks = [d.given(np.arange(keys) <= d.integers((batch, 1, 1, 1), 0, keys, "int32"))]
    elif mask == "bias":
        masks = [d.input(heads, queries, keys)]
    elif mask == "computed":  # as SAM's relative positions are
        masks = [d.input(batch, heads, queries, 1) + d.input(batch, heads, 1, keys)]
    if causal := mask == "causal" and queries <= keys:
        d.needed = 1 - queries / (2 * keys)
    y = ops.attention(q, k, v, *masks, causal=causal)
    return ops.transpose(y, (0, 2, 1, 3))


def _block(d: Draw) -> tuple[Value, int]:
    """Any three sizes in any order, and one of their axes."""
    x = d.in_any_order(*d.sizes((1, 65536), (1, 65536), (2, 65536)))
    return x, d.option("axis", 2, 2, 1, 0)


@_family
def norm(d: Draw) -> Value:
    x, axis = _block(d)
    name = d.option("op", "layer_norm", "rms_norm", "softmax")
    y: Value = getattr(ops, name)(x, axes=axis)
    return y


@_family
def group_norm(d: Draw) -> Value:
    groups = d.option("groups", 1, 8, 32)
    batch, each, *sides = d.sizes((1, 8), (1, 40), (8, 512), (8, 512), times=groups)
    x = d.pick(d.picture, d.picture, d.input)(batch, each * groups, *sides)
    return _channels_last(d.followed(ops.group_norm(x, groups), 1))


@_family
def reduction(d: Draw) -> Value:
    x, axis = _block(d)
    y: Value = getattr(ops, d.option("op", "reduce_mean", "reduce_max", "argmax"))(x, axis)
    return y


@_family
def scan(d: Draw) -> Value:
    return ops.cumulative_sum(*_block(d))


@_family
def top_k(d: Draw) -> Value:
    rows, length = d.sizes((1, 4096), (64, 262144))
    return ops.top_k(d.input(rows, length), min(d.option("k", 1, 5, 50, 300), length))[0]


@_family
def pool(d: Draw) -> Value:
    batch, channels, _, sides, kernel = _picture_sizes(d, 2, 3, 5)
    name = d.option("op", "max_pool", "average_pool")
    x, stride = d.picture(batch, channels, *sides), d.option("stride", 1, 2)
    y = getattr(ops, name)(x, kernel, stride=stride, padding=kernel[0] // 2)
    return _channels_last(y)


@_family
def resize(d: Draw) -> Value:
    factor = d.option("scale", 2, 2, 1.5, 0.5)
    shape = d.sizes((1, 8), (3, 512), (8, 1024), (8, 1024), times=4)
    x, scales = d.picture(*shape), [factor if side > 1 else 1 for side in shape[2:]]
    return _channels_last(ops.resize(x, scales=scales, mode=d.option("mode", "nearest", "linear")))


@_family
def grid_sample(d: Draw) -> Value:
    batch, channels, height, width = d.sizes((1, 8), (2, 256), (8, 1024), (8, 1024))
    grid = d.given(d.integers((batch, height, width, 2), -128, 128, "float32") / 128)
    return _channels_last(ops.grid_sample(d.picture(batch, channels, height, width), grid))


@_family
def elementwise(d: Draw) -> Value:
    shape = d.sizes((1, 4096), (1, 4096), (1, 4096))
    other = [d.pick(size, size, 1) for size in shape]
    return d.followed(d.in_any_order(*shape) * d.in_any_order(*other))


@_family
def concatenation(d: Draw) -> Value:
    count, *shape = d.sizes((2, 8), (1, 4096), (1, 1024), (1, 1024))
    return ops.concat([d.input(*shape) for _ in range(count)], d.option("axis", 2, 1, 0))


@_family
def gather(d: Draw) -> Value:
    """Of as many rows as there are, so that the table's bytes all count."""
    rows, width = d.sizes((16, 262144), (1, 4096))
    return ops.gather(d.input(rows, width), d.given(d.integers([rows], 0, rows, "int32")), 0)


@_family
def scatter(d: Draw) -> Value:
    rows, updates, width = d.sizes((16, 65536), (16, 65536), (1, 1024), within=[(0, 2), (1, 2)])
    places, how = d.given(d.integers((updates, 1), 0, rows, "int32")), d.option("op", "add", "max")
    return ops.scatter_nd(d.input(rows, width), places, d.input(updates, width), reduction=how)


@_family
def recurrent(d: Draw) -> Value:
    steps, batch, width = d.sizes((8, 512), (1, 64), (32, 1024), times=4)
    gates, d.multiplied = d.option("gates", 3, 4), d.dtype
    weights = (d.weights(1, gates * width, width, depth=width) for _ in range(2))
    return (ops.gru if gates == 3 else ops.lstm)(d.input(steps, batch, width), *weights)[0]
