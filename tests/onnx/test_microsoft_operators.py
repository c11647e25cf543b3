"""The operators of the domain com.microsoft, against ONNX Runtime, which defines them."""

import numpy as np
import pytest

from tests.onnx.cases import Case, Fixed, each, integers, normal, uniform


def fused(op, *inputs, **attributes):
    return Case(f"com.microsoft.{op}", *inputs, **attributes)


X, OTHER, THIRD = (normal(2, 5, 16, seed=i) for i in range(3))
GAMMA, BETA, BIAS = (Fixed(normal(16, seed=i)) for i in range(3))
FLAGS = np.array([[1, 1, 1, 1, 1], [1, 1, 1, 0, 0]], "int32")
TOKENS = integers(0, 9, 2, 5, dtype="int32")


@each(
    fused("BiasGelu", X, BIAS),
    fused("FastGelu", X, BIAS),
    fused("QuickGelu", X),
    fused("SkipLayerNormalization", X, OTHER, GAMMA, BETA, BIAS, outputs=[1, 0, 0, 1]),
    fused("SkipSimplifiedLayerNormalization", X, OTHER, GAMMA, outputs=[1, 0, 0, 1]),
    Case("SimplifiedLayerNormalization", X, GAMMA),
    fused(
        "EmbedLayerNormalization",
        TOKENS,
        FLAGS,
        Fixed(normal(9, 16)),
        Fixed(normal(7, 16)),
        Fixed(normal(2, 16)),
        GAMMA,
        BETA,
        FLAGS,
        outputs=3,
    ),
    fused(
        "EmbedLayerNormalization",
        TOKENS,
        None,
        Fixed(normal(9, 16)),
        Fixed(normal(7, 16)),
        None,
        GAMMA,
        BETA,
        outputs=2,
    ),
    fused("FusedMatMul", normal(5, 2, 16), OTHER, alpha=0.5, transB=1, transBatchA=1),
    fused(
        "FusedGemm",
        normal(3, 4),
        normal(4, 5),
        normal(5),
        activation="LeakyRelu",
        activation_alpha=0.1,
    ),
    fused(
        "FusedConv",
        normal(1, 3, 5, 5),
        normal(4, 3, 3, 3),
        normal(4),
        normal(1, 4, 3, 3),
        activation="Clip",
        activation_params=[0.0, 6.0],
    ),
)
def test_fused(case, device):
    case.check(device)


# ONNX Runtime's CPU provider has neither of these two, so it runs what they stand for.
@pytest.mark.parametrize("shape", [(2, 3, 5, 16), (2, 1, 1, 16), (2, 16)])
def test_skip_group_norm(shape, device):
    x, skip = normal(2, 3, 5, 16, seed=1), normal(*shape)
    case = fused("SkipGroupNorm", x, GAMMA, BETA, skip, BIAS, outputs=2, activation=1, groups=4)
    y, total = case.run(device)
    right = x + (skip[:, None, None] if skip.ndim == 2 else skip) + BIAS.array
    plain = Case("GroupNormalization", np.moveaxis(right, 3, 1), GAMMA, BETA, num_groups=4)
    normed = np.moveaxis(plain.expected(*plain.build())[0], 1, 3)
    np.testing.assert_allclose(total, right, rtol=1e-4, atol=2e-5)
    np.testing.assert_allclose(y, normed / (1 + np.exp(-normed)), rtol=1e-4, atol=2e-5)


def test_channels_last_conv(device):
    x, w, settings = normal(2, 6, 7, 4), normal(6, 3, 2, 2), {"group": 2, "pads": [1, 0, 1, 1]}
    (y,) = fused("NhwcConv", x, Fixed(w), normal(6), **settings).run(device)
    plain = Case("Conv", np.moveaxis(x, 3, 1), np.moveaxis(w, 3, 1), normal(6), **settings)
    (right,) = plain.expected(*plain.build())
    np.testing.assert_allclose(y, np.moveaxis(right, 1, 3), rtol=1e-4, atol=2e-5)


WEIGHTS = Fixed(normal(16, 48) / 4), Fixed(normal(48))
PAST = normal(2, 2, 3, 8), normal(2, 2, 3, 8, seed=1)
TABLES = Fixed(np.cos(normal(20, 8))), Fixed(np.sin(normal(20, 8)))


def grouped(length, capacity, totals, *more, packed=False, **attributes):
    """Four heads of 16 share two. `totals` has each sequence's length after this step."""
    parts = [normal(len(totals), length, width, seed=i) for i, width in enumerate([64, 32, 32])]
    parts = [np.concatenate(parts, 2), None, None] if packed else parts
    filled = np.arange(capacity)[:, None] < np.reshape(totals, (-1, 1, 1, 1)) - length
    past = [normal(len(totals), 2, capacity, 16, seed=i) * filled for i in range(2)]
    lengths = np.array(totals, "int32") - 1, np.array(max(totals), "int32")
    inputs = *parts, *past, *lengths, *more
    return fused(
        "GroupQueryAttention", *inputs, outputs=3, num_heads=4, kv_num_heads=2, **attributes
    )


@each(
    fused("Attention", X, *WEIGHTS, FLAGS, num_heads=2),
    fused(
        "Attention",
        X,
        *WEIGHTS,
        np.array([5, 4, 0, 2], "int32"),
        None,
        normal(1, 2, 5, 5),
        num_heads=2,
        scale=0.2,
    ),
    fused(
        "Attention",
        X,
        *WEIGHTS,
        np.array([8, 6], "int32"),
        np.stack(PAST),
        outputs=2,
        num_heads=2,
        unidirectional=1,
    ),
    fused("MultiHeadAttention", X, OTHER, THIRD, normal(48), FLAGS, num_heads=2),
    fused(
        "MultiHeadAttention",
        X,
        OTHER,
        THIRD,
        None,
        None,
        None,
        *PAST,
        outputs=3,
        num_heads=2,
        unidirectional=1,
    ),
    fused("MultiHeadAttention", X, *PAST, normal(48), num_heads=2),
    fused("RotaryEmbedding", normal(2, 3, 32), np.array([4]), *TABLES),
    fused("RotaryEmbedding", normal(2, 2, 3, 16), integers(0, 20, 2, 3), *TABLES, interleaved=1),
    grouped(5, 0, [5, 5], *TABLES, do_rotary=1, packed=True),
    grouped(1, 9, [7, 4], *TABLES, do_rotary=1, rotary_interleaved=1, local_window_size=3),
    grouped(3, 4, [7], None, None, None, normal(1, 4, 3, 7), normal(4), softcap=3.0),
)
def test_attention(case, device):
    case.check(device)


def quantised(*shape, seed=0):
    return (
        integers(0, 256, *shape, dtype="uint8", seed=seed),
        0.031 + seed / 97,
        np.uint8(120 + seed),
    )


A, B, IMAGE = quantised(5, 16), quantised(5, 16, seed=1), quantised(1, 6, 6, 3)
OUT = 0.053, np.uint8(100)
MATRIX = Fixed(integers(-60, 60, 16, 48, dtype="int8"))
SCALES = Fixed(uniform(0.002, 0.004, 48))
NIBBLES = Fixed(integers(0, 256, 7, 3, 8, dtype="uint8")), Fixed(uniform(0, 0.1, 7, 3))


@each(
    # These go through floats, so a result that is all but a tie may round either way.
    fused("QLinearAdd", *A, *B, *OUT, atol=1),
    fused("QLinearMul", *A, *B, *OUT, atol=1),
    fused("QLinearSigmoid", *A, 1 / 256, np.uint8(0), atol=1),
    fused("QLinearLeakyRelu", *A, *OUT, alpha=0.2, atol=1),
    fused("QLinearSoftmax", *A, 1 / 256, np.uint8(0), opset_=13, atol=1),
    fused("QLinearConcat", *OUT, *A, *B, axis=1, atol=1),
    fused("QLinearWhere", normal(5, 16) > 0, *A, *B, *OUT, atol=1),
    fused("QLinearGlobalAveragePool", *IMAGE, *OUT, channels_last=1, atol=1),
    fused("QLinearAveragePool", *IMAGE, *OUT, kernel_shape=[3, 3], pads=[1, 1, 1, 1], atol=1),
    fused("QGemm", *A, *B, integers(-999, 999, 5, dtype="int32"), 0.7, np.uint8(90), transB=1),
    fused("DynamicQuantizeMatMul", X, MATRIX, SCALES, None, normal(48)),
    fused("MatMulIntegerToFloat", A[0], MATRIX, A[1], SCALES, A[2]),
    fused(
        "QAttention",
        quantised(2, 5, 16)[0],
        MATRIX,
        normal(48),
        0.02,
        SCALES,
        FLAGS,
        np.uint8(128),
        num_heads=2,
    ),
    fused("MatMulNBits", normal(2, 3, 40), *NIBBLES, K=40, N=7, bits=4, block_size=16),
    fused(
        "MatMulNBits",
        normal(3, 48),
        *NIBBLES,
        Fixed(integers(0, 256, 7, 2, dtype="uint8")),
        None,
        Fixed(normal(7)),
        K=48,
        N=7,
        bits=4,
        block_size=16,
    ),
    fused(
        "GatherBlockQuantized",
        Fixed(NIBBLES[0].array.reshape(7, 24)),
        integers(0, 7, 2, 3),
        NIBBLES[1],
        block_size=16,
    ),
)
def test_quantised(case, device):
    case.check(device)


@pytest.mark.parametrize("scales", [(2,), (2, 24)])
def test_dynamic_lstm(scales, device):
    """ONNX Runtime also rounds the state to 8 bits, which moves its results by about 1e-3."""
    weights = [Fixed(integers(-60, 60, 2, depth, 24, dtype="int8")) for depth in (16, 6)]
    scale, zero = Fixed(uniform(0.002, 0.004, *scales)), Fixed(np.zeros(scales, "int8"))
    inputs = X, *weights, normal(2, 48), None, None, None, None, scale, zero, scale, zero
    settings = {"direction": "bidirectional", "hidden_size": 6}
    fused("DynamicQuantizeLSTM", *inputs, outputs=3, atol=2e-3, **settings).check(device)
