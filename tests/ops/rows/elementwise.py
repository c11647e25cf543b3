"""Arithmetic, logic, activations and reductions."""

import numpy as np
import torch
from torch.nn import functional as F

from anygpu import ops
from tests.ops.rows.row import TIED, NumPyRow, Row, X, Y, integers, normal

UNIT, POSITIVE = np.tanh(X), np.abs(X) + 0.1
SPECIAL = np.array([-np.inf, -1, -0.0, 0.5, np.inf, np.nan], "float32")
HALVES = np.array([-2.5, -1.5, -0.5, -0.2, 0.49999997, 0.5, 1.7, 2.5, 2**23 + 1], "float32")
SMALL, OTHER = integers(-2, 2, 4, 6, dtype="int32"), integers(-2, 2, 6, dtype="int32")
COUNTS = integers(0, 31, 6, dtype="int32")


def as_numpy(names, *arrays):
    return {
        name: NumPyRow(getattr(ops, name), getattr(np, name), *arrays) for name in names.split()
    }


def bit_count(dtype, gpu=False):
    x = integers(np.iinfo(dtype).min, np.iinfo(dtype).max, 50, dtype=dtype)
    return NumPyRow(ops.bit_count, lambda x: np.bitwise_count(x.view(f"u{x.itemsize}")), x, gpu=gpu)


def reduction(function, reference, x=X):
    return NumPyRow(
        lambda x: function(x, (0, 2), keepdims=True),
        lambda x: reference(x, axis=(0, 2), keepdims=True),
        x,
    )


def last_of(function):
    return lambda x: 19 - function(x[:, ::-1], 1)


def hardmax(x):
    rows = x.transpose(0, 1).flatten(1)
    return F.one_hot(rows.argmax(1), 15).reshape(4, 3, 5).transpose(0, 1).float()


ROWS = {
    **as_numpy("absolute negative sign floor ceil exp expm1 sin cos tan atan reciprocal", X),
    **as_numpy("sinh cosh tanh asinh", X),
    **as_numpy("asin acos atanh", UNIT),
    **as_numpy("sqrt log log1p acosh", POSITIVE + 1),
    **as_numpy("rint trunc", HALVES),
    **as_numpy("add subtract multiply divide minimum maximum atan2 fmod mod", X, Y),
    **as_numpy("power", POSITIVE, Y),
    **as_numpy("equal not_equal less less_equal greater greater_equal", SMALL, OTHER),
    **as_numpy("bitwise_and bitwise_or bitwise_xor", SMALL, OTHER),
    **as_numpy("logical_and logical_or logical_xor", SMALL, SPECIAL),
    **as_numpy("invert logical_not", SMALL),
    **as_numpy("where", X > 0, X, Y),
    **as_numpy("clip", X, -np.abs(Y), np.abs(Y)),
    "identity": NumPyRow(ops.identity, np.copy, X),
    "affine": NumPyRow(lambda x, y: ops.affine(x, 2, y), lambda x, y: 2 * x + y, X, Y),
    "average": NumPyRow(lambda x, y: ops.average(x, y, 1), lambda x, y: (x + y + 1) / 3, X, Y),
    "squared_difference": NumPyRow(ops.squared_difference, lambda x, y: (x - y) ** 2, X, Y),
    "floor_divide": Row(lambda x: (x - 2) // -3, lambda x: (x - 2) // -3, TIED),
    "round_half_away": NumPyRow(
        ops.round_half_away,
        lambda x: np.float32([-3, -2, -1, 0, 0, 1, 2, 3, 2**23 + 1]),
        HALVES,
        gpu=True,
    ),
    "erf": Row(ops.erf, torch.erf, X),
    "is_nan": NumPyRow(ops.is_nan, np.isnan, SPECIAL),
    "is_inf": NumPyRow(
        lambda x: [ops.is_inf(x), ops.is_inf(x, positive=False), ops.is_inf(x, negative=False)],
        lambda x: [np.isinf(x), np.isneginf(x), np.isposinf(x)],
        SPECIAL,
    ),
    "shift_left": NumPyRow(ops.shift_left, np.left_shift, SMALL, COUNTS),
    "shift_right": NumPyRow(ops.shift_right, np.right_shift, SMALL * 99_999, COUNTS),
    "bit_count": bit_count("int8", gpu=True),
    "bit_count of 32": bit_count("uint32"),
    "bit_count of 64": bit_count("int64", gpu=True),
    "cast": NumPyRow(lambda x: ops.cast(x, "int16"), lambda x: x.astype("int16"), 9 * X),
    "bitcast": NumPyRow(lambda x: ops.bitcast(x, "int32"), lambda x: x.view("int32"), X),
    "relu": Row(ops.relu, F.relu, X),
    "leaky_relu": Row(ops.leaky_relu, lambda x, slope: F.prelu(x, slope[:, 0]), X, Y),
    "thresholded_relu": Row(ops.thresholded_relu, lambda x: F.threshold(x, 1, 0), X),
    "shrink": Row(lambda x: ops.shrink(x, 0.3, 0.3), lambda x: F.softshrink(x, 0.3), X),
    "elu": Row(lambda x: ops.elu(x, 2), lambda x: F.elu(x, 2), X),
    "celu": Row(lambda x: ops.celu(x, 2), lambda x: F.celu(x, 2), X),
    "selu": Row(ops.selu, F.selu, X),
    "gelu": Row(ops.gelu, F.gelu, 5 * X),
    "sigmoid": Row(ops.sigmoid, F.sigmoid, 50 * X),
    "silu": Row(lambda x: ops.silu(x, 2), lambda x: F.silu(2 * x) / 2, X),
    "hard_sigmoid": Row(ops.hard_sigmoid, F.hardsigmoid, 3 * X),
    "hard_swish": Row(ops.hard_swish, F.hardswish, 3 * X),
    "softplus": Row(lambda x: ops.softplus(x, 3), lambda x: F.softplus(x, 3), 20 * X),
    "scaled_softplus": Row(
        lambda x: ops.scaled_softplus(x, 2, 3), lambda x: 2 * F.softplus(3 * x), X
    ),
    "scaled_tanh": Row(lambda x: ops.scaled_tanh(x, 2, 3), lambda x: 2 * F.tanh(3 * x), X),
    "softsign": Row(ops.softsign, lambda x: F.softsign(x.clamp(-1e30, 1e30)), SPECIAL),
    "softmax": Row(lambda x: ops.softmax(x, 1), lambda x: x.softmax(1), X),
    "softmax log": Row(lambda x: ops.softmax(x, log=True), lambda x: x.log_softmax(-1), 99 * X),
    "hardmax": Row(lambda x: ops.hardmax(x, (0, 2)), hardmax, X.round(), gpu=True),
    "reduce_sum": reduction(ops.reduce_sum, np.sum),
    "reduce_prod": reduction(ops.reduce_prod, np.prod),
    "reduce_mean": reduction(ops.reduce_mean, np.mean),
    "reduce_max": reduction(ops.reduce_max, np.max),
    "reduce_min": reduction(ops.reduce_min, np.min),
    "reduce_l1": reduction(ops.reduce_l1, lambda x, **over: np.abs(x).sum(**over)),
    "reduce_l2": reduction(ops.reduce_l2, np.linalg.vector_norm),
    "reduce_sum_square": reduction(ops.reduce_sum_square, lambda x, **over: (x * x).sum(**over)),
    "reduce_log_sum": reduction(
        ops.reduce_log_sum, lambda x, **over: np.log(x.sum(**over)), POSITIVE
    ),
    "reduce_log_sum_exp": Row(
        lambda x: ops.reduce_log_sum_exp(x, 1), lambda x: x.logsumexp(1), 1000 * X
    ),
    "argmax": NumPyRow(lambda x: ops.argmax(x, 1, last=True), last_of(np.argmax), TIED),
    "argmin": NumPyRow(ops.argmin, np.argmin, X),
    "cumulative_sum": Row(
        lambda x: ops.cumulative_sum(x, 1, exclusive=True, reverse=True),
        lambda x: x.flip(1).cumsum(1).flip(1) - x,
        TIED,
    ),
    "cumulative_prod": Row(lambda x: ops.cumulative_prod(x, 0), lambda x: x.cumprod(0), X),
    "cumulative_max": Row(lambda x: ops.cumulative_max(x, 1), lambda x: x.cummax(1).values, X),
    "argsort": Row(
        lambda x: ops.argsort(x, descending=True),
        lambda x: x.argsort(descending=True, stable=True),
        TIED,
    ),
    "top_k": Row(lambda x: ops.top_k(x, 2, 1), lambda x: x.topk(2, 1), X),
    "dft": Row(
        ops.dft,
        lambda x: torch.view_as_real(torch.fft.fft(torch.view_as_complex(x))),
        normal(3, 6, 2),
    ),
}
