"""Quantisation and random bits. The scales are powers of two, so that results are exact."""

import numpy as np
import torch
from torch.nn import functional as F

from anygpu import ops
from tests.ops.rows.row import CONV, NumPyRow, X, integers, normal


def tensor(shape, parameters, dtype, seed=0):
    """Values, scales and zero points."""
    limits = np.iinfo(dtype).min, np.iinfo(dtype).max
    scale = np.float32(2.0 ** integers(-6, -4, *parameters, seed=seed))
    values, zero = (
        integers(*limits, *each, dtype=dtype, seed=seed) for each in (shape, parameters)
    )
    return values, np.asarray(scale), zero


def real(values, scale, zero):
    return (values.astype("float64") - zero) * scale


def rounded(x, scale, zero, low=-128, high=127):
    return np.clip(np.rint(x / scale) + zero, low, high).astype("int8")


def conv(x, weights):
    return F.conv2d(torch.tensor(x), torch.tensor(weights), **CONV).numpy()


def filters(weights, scale, zero):
    return real(weights, *(each.reshape(-1, 1, 1, 1) for each in (scale, zero)))


def grouped(function, count):
    """`function`, taking its first `count` arguments as three values each."""

    def call(*inputs):
        operands = (ops.Quantized(*inputs[3 * i : 3 * i + 3]) for i in range(count))
        return function(*operands, *inputs[3 * count :])

    return call


def by_block(parameter):
    return parameter.repeat(2, 0).repeat(3, 1)[:, :5]


def dynamic_quantize(x):
    scale = (x.max() - x.min()) / 255
    zero = np.int8(np.rint(-x.min() / scale) - 128)
    return rounded(x, scale, zero), scale, zero


def philox(state, count=10):
    counter, numbers = int.from_bytes(state[:4].tobytes(), "little"), []
    while len(numbers) < count:
        (a, b, c, d), (low, high) = words(counter), state[4:].tolist()
        for _ in range(10):
            first, second = divmod(a * 0xD2511F53, 2**32), divmod(c * 0xCD9E8D57, 2**32)
            a, b, c, d = second[0] ^ b ^ low, second[1], first[0] ^ d ^ high, first[1]
            low, high = (low + 0x9E3779B9) % 2**32, (high + 0xBB67AE85) % 2**32
        counter, numbers = counter + 1, [*numbers, a, b, c, d]
    return np.uint32(numbers[:count]).reshape(2, -1), np.uint32([*words(counter), *state[4:]])


def words(number):
    return [(number >> shift) % 2**32 for shift in (0, 32, 64, 96)]


def nibbles(x):
    return np.stack([(x << 4) >> 4, x >> 4], -1).reshape(len(x), -1)


LEFT, RIGHT = tensor((5, 7), (5,), "uint8"), tensor((7, 6), (6,), "int8")
IMAGE, FILTERS = tensor((2, 4, 6, 7), (), "uint8"), tensor((6, 2, 3, 2), (6,), "int8")
BLOCKS = tensor((4, 5), (2, 2), "int8")
OUTPUT = np.array(0.5, "float32"), np.array(-3, "int8")
PRODUCT = real(LEFT[0], LEFT[1][:, None], LEFT[2][:, None]) @ real(*RIGHT)

ROWS = {
    "quantize": NumPyRow(ops.quantize, rounded, np.round(200 * X) / 4, *OUTPUT),
    "quantize blocks": NumPyRow(
        lambda x, scale, zero: ops.quantize(x, scale, zero, block=(2, 3), bits=4),
        lambda x, scale, zero: rounded(x, by_block(scale), by_block(zero), -8, 7),
        *(X / 4, BLOCKS[1], BLOCKS[2] // 32),
        gpu=True,
    ),
    "dequantize": NumPyRow(
        lambda *inputs: ops.dequantize(*inputs, block=(2, 3)),
        lambda x, scale, zero: np.float32(real(x, by_block(scale), by_block(zero))),
        *BLOCKS,
    ),
    "dynamic_quantize": NumPyRow(lambda x: ops.dynamic_quantize(x, "int8"), dynamic_quantize, X),
    "unpack_bits": NumPyRow(
        lambda *both: [ops.unpack_bits(x, 4) for x in both],
        lambda *both: [nibbles(x) for x in both],
        *(LEFT[0], RIGHT[0]),
        gpu=True,
    ),
    "pack_bits": NumPyRow(
        lambda x: ops.pack_bits(x, 4),
        lambda x: x[:, ::2] & 15 | np.pad(x[:, 1::2], [(0, 0), (0, 1)]) << 4,
        integers(-8, 7, 3, 7, dtype="int8"),
        gpu=True,
    ),
    "matmul_integer": NumPyRow(
        ops.matmul_integer,
        lambda a, b, a_zero, b_zero: np.int32(real(a, 1, a_zero[:, None]) @ real(b, 1, b_zero)),
        *(LEFT[0], RIGHT[0], LEFT[2], RIGHT[2]),
    ),
    "matmul_to_float": NumPyRow(
        grouped(ops.matmul_to_float, 2),
        lambda *inputs: np.float32(PRODUCT + inputs[-1]),
        *(*LEFT, *RIGHT, normal(6)),
    ),
    "quantized_matmul": NumPyRow(
        grouped(ops.quantized_matmul, 2),
        lambda *_: rounded(PRODUCT, *OUTPUT),
        *(*LEFT, *RIGHT, *OUTPUT),
        gpu=True,
    ),
    "conv_integer": NumPyRow(
        lambda *inputs: ops.conv_integer(*inputs, **CONV),
        lambda x, w, x_zero, w_zero: np.int32(
            conv(real(x, 1, x_zero), filters(w, np.ones(1), w_zero))
        ),
        *(IMAGE[0], FILTERS[0], IMAGE[2], FILTERS[2]),
    ),
    "quantized_conv": NumPyRow(
        grouped(lambda *inputs: ops.quantized_conv(*inputs, **CONV), 2),
        lambda *inputs: rounded(
            conv(real(*IMAGE), filters(*FILTERS))
            + (inputs[-1] * IMAGE[1] * FILTERS[1])[:, None, None],
            *OUTPUT,
        ),
        *(*IMAGE, *FILTERS, *OUTPUT, integers(-9999, 9999, 6, dtype="int32")),
    ),
    "quantized_add": NumPyRow(
        grouped(ops.quantized_add, 2),
        lambda *inputs: rounded(real(*inputs[:3]) + real(*inputs[3:6]), *OUTPUT),
        *(*IMAGE, *tensor((6, 7), (), "int8"), *OUTPUT),
    ),
    "quantized_average_pool": NumPyRow(
        grouped(lambda x, *output: ops.quantized_average_pool(x, 2, *output), 1),
        lambda *_: rounded(F.avg_pool2d(torch.tensor(real(*IMAGE)), 2).numpy(), *OUTPUT),
        *(*IMAGE, *OUTPUT),
    ),
    "philox": NumPyRow(
        lambda state: ops.philox(state, (2, 5)),
        philox,
        np.uint32([2**32 - 2, 2**32 - 1, 7, 0, 0xA4093822, 0x299F31D0]),
        gpu=True,
    ),
}
