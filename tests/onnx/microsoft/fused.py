"""Activations, norms, products and convolutions."""

import numpy as np

from tests.onnx.cases import Fixed, integers, normal
from tests.onnx.microsoft.row import NEW, Row, plain

X, OTHER, THIRD = (normal(2, 5, 16, seed=i) for i in range(3))
GAMMA, BETA, BIAS = (Fixed(normal(16, seed=i)) for i in range(3))
FLAGS = np.array([[1, 1, 1, 1, 1], [1, 1, 1, 0, 0]], "int32")
TOKENS = integers(0, 9, 2, 5, dtype="int32")
WORDS, POSITIONS, SEGMENTS = (Fixed(normal(rows, 16)) for rows in (9, 12, 2))
IMAGES = normal(2, 3, 5, 16, seed=1)
A, B = normal(3, 4), normal(4, 5)
SPARSE = {"group": 2, "pads": [1, 0, 1, 1], "strides": [2, 1], "dilations": [1, 2]}
SAME = {"auto_pad": "SAME_LOWER", "kernel_shape": [2, 2]}


def group_norm(x, gamma, beta, *, activation, groups, channels_last=1, epsilon=1e-5):
    axis = 3 if channels_last else 1
    first = np.moveaxis(x, axis, 1)
    (y,) = plain("GroupNormalization", first, gamma, beta, num_groups=groups, epsilon=epsilon)
    return [np.moveaxis(y / (1 + np.exp(-y)) if activation else y, 1, axis)]


def skip_group_norm(x, gamma, beta, skip, bias=0, **attributes):
    total = x + (skip[:, None, None] if skip.ndim == 2 else skip) + bias
    return [*group_norm(total, gamma, beta, **attributes), total]


def channels_last_conv(x, w, *bias, **attributes):
    (y,) = plain("Conv", np.moveaxis(x, 3, 1), np.moveaxis(w, 3, 1), *bias, **attributes)
    return [np.moveaxis(y, 1, 3)]


def bias_split_gelu(x, bias):
    left, right = np.split(x + bias, 2, -1)
    return [left * plain("Gelu", right)[0]]


def activated(name, **parameters):
    named = {f"activation_{key}": x for key, x in parameters.items()}
    return Row("FusedGemm", A, B, activation=name, **named)


def skipping(skip, *bias, **attributes):
    inputs = IMAGES, GAMMA, BETA, skip, *bias
    return Row("SkipGroupNorm", *inputs, outputs=2, groups=4, like=skip_group_norm, **attributes)


ROWS = [
    Row("Gelu", X),
    Row("BiasGelu", X, BIAS),
    Row("FastGelu", X),
    Row("FastGelu", X, BIAS),
    Row("QuickGelu", X),
    Row("QuickGelu", X, alpha=0.8),
    Row("BiasSplitGelu", X, BIAS, like=bias_split_gelu),
    Row("BiasAdd", X, BIAS, OTHER, like=lambda x, bias, skip: [x + bias + skip]),
    Row("CDist", A, normal(5, 4), metric="euclidean"),
    Row("SkipLayerNormalization", X, OTHER, GAMMA, BETA, BIAS, outputs=[1, 0, 0, 1]),
    Row("SkipLayerNormalization", X, OTHER[0], GAMMA, outputs=4, epsilon=0.3, since=NEW),
    Row("SkipSimplifiedLayerNormalization", X, OTHER, GAMMA, outputs=[1, 0, 0, 1]),
    Row("SkipSimplifiedLayerNormalization", X, OTHER[:1], GAMMA, BIAS, outputs=4, epsilon=0.3,
        since=NEW),
    Row("EmbedLayerNormalization", TOKENS, FLAGS, WORDS, POSITIONS, SEGMENTS, GAMMA, BETA, FLAGS,
        TOKENS[1:] + 3, outputs=3, epsilon=0.3, mask_index_type=1),
    Row("EmbedLayerNormalization", TOKENS, None, WORDS, POSITIONS, None, GAMMA, BETA, outputs=2),
    Row("GroupNorm", IMAGES, GAMMA, BETA, activation=1, groups=4, epsilon=0.3, like=group_norm),
    Row("GroupNorm", normal(2, 16, 3, 5), GAMMA, BETA, activation=0, groups=2, channels_last=0,
        like=group_norm),
    skipping(normal(2, 3, 5, 16), BIAS, activation=1),
    skipping(normal(2, 1, 1, 16), BIAS, activation=1, channels_last=1),
    skipping(normal(2, 16), activation=0, epsilon=0.3),
    Row("FusedMatMul", normal(5, 2, 16), OTHER, alpha=0.5, transB=1, transBatchA=1),
    Row("FusedMatMul", X, normal(5, 2, 3), transA=1, transBatchB=1),
    Row("TransposeMatMul", B, A, alpha=0.5, transA=1, transB=1),
    Row("FusedGemm", B, A, normal(3), alpha=0.5, beta=2.0, transA=1, transB=1,
        activation="LeakyRelu", activation_alpha=0.1),
    activated("Selu", alpha=0.3, gamma=0.7),
    activated("Celu", alpha=0.3),
    activated("ThresholdedRelu", alpha=0.6),
    activated("HardSigmoid", alpha=0.3, beta=0.4),
    activated("ScaledTanh", alpha=0.3, beta=0.4),
    activated("ParametricSoftplus", alpha=0.3, beta=0.4),
    Row("FusedConv", normal(1, 3, 5, 5), normal(4, 3, 2, 2), normal(4), normal(1, 4, 5, 5),
        activation="Clip", activation_params=[0.0, 6.0], **SAME),
    Row("FusedConv", normal(2, 4, 6, 7), normal(6, 2, 2, 2), activation="HardSigmoid",
        activation_params=[0.3, 0.4], **SPARSE),
    Row("NhwcConv", normal(2, 6, 7, 4), Fixed(normal(6, 3, 2, 2)), normal(6),
        like=channels_last_conv, **SPARSE),
    Row("NhwcConv", normal(2, 6, 7, 4), normal(6, 2, 2, 4), like=channels_last_conv, **SAME),
]  # fmt: skip
