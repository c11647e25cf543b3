"""Operators on quantised tensors and weights."""

import ml_dtypes
import numpy as np

from tests.onnx.cases import Fixed, integers, normal, uniform
from tests.onnx.microsoft.attention import PAST, ints
from tests.onnx.microsoft.fused import FLAGS, SAME, SPARSE, TOKENS, X
from tests.onnx.microsoft.row import NEW, Row, plain


def octets(*shape, seed=0):
    return integers(0, 256, *shape, dtype="uint8", seed=seed)


def quantised(*shape, seed=0):
    return octets(*shape, seed=seed), 0.031 + seed / 97, np.uint8(120 + seed)


def weights(*shape):
    """Small enough that no sum of two products saturates on a CPU."""
    return Fixed(integers(-60, 60, *shape, dtype="int8"))


def rounded(op, *inputs, **attributes):
    """It goes through floats, so a result that is all but a tie may round either way."""
    return Row(op, *inputs, atol=1, **attributes)


def with_zeros(op, *inputs, **attributes):
    """ONNX Runtime cannot infer the type of these nodes, whose zero points are left out."""

    def like(*given, **named):
        zeroed = [np.uint8(0) if x is None else x for x in given]
        return plain(f"com.microsoft.{op}", *zeroed, **named)

    return rounded(op, *inputs, like=like, **attributes)


def with_float_zeros(a, b, scales, zeros, *others, **attributes):
    """Beside g_idx, the CPU provider takes 8 for every packed zero point. CUDA's reads them."""
    unpacked = np.stack([zeros & 15, zeros >> 4], -1).reshape(len(zeros), -1)
    zeros = unpacked[:, : scales.shape[1]].astype("float32")
    return plain("com.microsoft.MatMulNBits", a, b, scales, zeros, *others, **attributes)


def untransposed(a, *weights, transB=1, **attributes):
    """The CPU provider reads outside the weights if transB is 0."""
    identity = np.eye(attributes["K"], dtype="float32")
    (matrix,) = plain("com.microsoft.MatMulBnb4", identity, *weights, **attributes)
    return [a @ (matrix if transB else matrix.T)]


def n_bits(bits, zeros=None, g_idx=None, bias=None, *, depth=48, b=None, **attributes):
    b = Fixed(octets(7, 3, 2 * bits)) if b is None else b
    inputs = normal(2, 3, depth), b, Fixed(uniform(0, 2 / 2**bits, 7, 3)), zeros, g_idx, bias
    return Row("MatMulNBits", *inputs, K=depth, N=7, bits=bits, block_size=16, **attributes)


def bnb4(width, **attributes):
    """Its blocks run over the ends of rows, and its last byte is half full."""
    inputs = normal(2, 3, width), Fixed(octets(88)), Fixed(uniform(0.5, 1, 11))
    return Row("MatMulBnb4", *inputs, K=25, N=7, block_size=16, **attributes)


def nibbles(dtype, *shape):
    low = ml_dtypes.iinfo(dtype).min
    return Fixed(integers(low, low + 16, *shape).astype(dtype))


def gather(table, indices, blocks, zeros=None, **attributes):
    scales = Fixed(uniform(0, 0.1, *blocks))
    return Row("GatherBlockQuantized", table, indices, scales, zeros, block_size=16, **attributes)


def embedding(segments, mask, **attributes):
    shapes = (9, 16), (7, 16), (2, 16), (16,), (16,)
    parts = [quantised(*shape, seed=i) for i, shape in enumerate(shapes)]
    parts = [(Fixed(codes), scale, zero) for codes, scale, zero in parts]
    parts[2] = (None,) * 3 if segments is None else parts[2]
    tables, scales, zeros = zip(*parts, strict=True)
    inputs = TOKENS, segments, *tables, mask, *scales, *zeros
    return Row("QEmbedLayerNormalization", *inputs, outputs=2, **attributes)


def lstm(scales, *optional, **attributes):
    """ONNX Runtime also rounds the state to 8 bits, which moves its results by about 1e-3."""
    sides = scales[0]
    scale, zero = Fixed(uniform(0.002, 0.004, *scales)), Fixed(np.zeros(scales, "int8"))
    optional = (*optional, *[None] * 5)[:5]
    inputs = X, weights(sides, 16, 24), weights(sides, 6, 24), *optional, scale, zero, scale, zero
    return Row("DynamicQuantizeLSTM", *inputs, outputs=3, hidden_size=6, atol=2e-3, **attributes)


A, B, IMAGE = quantised(5, 16), quantised(5, 16, seed=1), quantised(1, 6, 6, 4)
OUT, SHARES = (0.053, np.uint8(100)), (1 / 256, np.uint8(0))
MATRIX, SCALES = weights(16, 48), Fixed(uniform(0.002, 0.004, 48))
ZEROS = Fixed(integers(-3, 3, 48, dtype="int8"))
PER_ROW = Fixed(uniform(0.01, 0.02, 2)), Fixed(octets(2))
INT4, UINT4 = ml_dtypes.int4, ml_dtypes.uint4
GROUPS = Fixed(np.random.default_rng(0).permutation(48).astype("int32") // 16)
STRAYS = np.array([[0, 7, -7], [-8, 2**32, 6]])

ROWS = [
    Row("QuantizeLinear", X * 9, 0.3),
    Row("QuantizeLinear", X, *PER_ROW, axis=0),
    Row("DequantizeLinear", A[0], 0.3),
    Row("DequantizeLinear", octets(2, 5), *PER_ROW, axis=0),
    rounded("QLinearAdd", *A, *B, *OUT),
    with_zeros("QLinearAdd", *A[:2], None, *B[:2], None, 0.07, None),
    rounded("QLinearMul", *A, *B, *OUT),
    with_zeros("QLinearMul", *A[:2], None, *B[:2], None, 0.3, None),
    rounded("QLinearSigmoid", *A, 1 / 200, np.uint8(9)),
    rounded("QLinearSigmoid", *A[:2], None, 1 / 256, None),
    rounded("QLinearLeakyRelu", *A, *OUT, alpha=0.2),
    rounded("QLinearLeakyRelu", *A[:2], None, 0.05, None),
    rounded("QLinearSoftmax", *A, *SHARES, opset_=13, axis=0),
    rounded("QLinearSoftmax", *IMAGE[:2], None, *SHARES, opset_=11, axis=2),
    rounded("QLinearConcat", *OUT, *A, *B, axis=1),
    rounded("QLinearWhere", normal(5, 16) > 0, *A, *B, *OUT),
    rounded("QLinearGlobalAveragePool", *IMAGE, *OUT, channels_last=1),
    rounded("QLinearAveragePool", *IMAGE, *OUT, kernel_shape=[3, 3], pads=[1, 1, 1, 1],
        count_include_pad=1),
    rounded("QLinearAveragePool", *IMAGE, *OUT, kernel_shape=[3, 3], strides=[2, 2], ceil_mode=1,
        channels_last=1),
    with_zeros("QLinearAveragePool", *IMAGE[:2], None, 0.04, None, **SAME),
    Row("QLinearConv", *IMAGE, weights(6, 2, 2, 2), 0.01, np.int8(0), *OUT,
        Fixed(integers(-999, 999, 6, dtype="int32")), channels_last=1, **SPARSE),
    Row("QLinearConv", *IMAGE, weights(3, 6, 2, 2), 0.01, np.int8(0), *OUT, **SAME),
    Row("QGemm", *A, *B, integers(-999, 999, 5, dtype="int32"), 0.7, np.uint8(90), transB=1),
    Row("QGemm", *A, *B, alpha=0.5, transA=1),
    Row("DynamicQuantizeMatMul", X, MATRIX, SCALES, None, normal(48)),
    Row("DynamicQuantizeMatMul", X, MATRIX, SCALES, ZEROS),
    Row("MatMulIntegerToFloat", A[0], MATRIX, A[1], SCALES, A[2]),
    Row("MatMulIntegerToFloat", A[0], MATRIX, A[1], SCALES, None, ZEROS, normal(48)),
    Row("QAttention", octets(2, 5, 16), MATRIX, normal(48), 0.02, SCALES, FLAGS, np.uint8(128),
        num_heads=2, mask_filter_value=-2.0, scale=0.2, do_rotary=0, past_present_share_buffer=0),
    Row("QAttention", octets(2, 5, 16), MATRIX, normal(48), 0.005, SCALES, None, None, ZEROS,
        np.stack(PAST), outputs=2, num_heads=2, unidirectional=1),
    embedding(FLAGS, FLAGS, epsilon=0.3),
    embedding(None, None),
    lstm((2,), normal(2, 48), direction="bidirectional"),
    lstm((2, 24), normal(2, 48), direction="bidirectional"),
    lstm((1,), None, ints(2, 1, 2, 2, 1), normal(1, 5, 6) / 4, normal(1, 5, 6), normal(1, 18),
        activations=["HardSigmoid", "Tanh", "Tanh"], activation_alpha=[0.3], activation_beta=[0.4],
        clip=0.7, input_forget=1),
    n_bits(4, depth=40, accuracy_level=1, weight_prepacked=0),
    n_bits(4, Fixed(octets(7, 2)), None, Fixed(normal(7))),
    n_bits(4, Fixed(uniform(0, 15, 7, 3))),
    n_bits(2, Fixed(octets(7, 1))),
    n_bits(8),
    n_bits(4, None, GROUPS),
    n_bits(4, Fixed(octets(7, 2)), GROUPS, like=with_float_zeros),
    n_bits(4, Fixed(uniform(0, 15, 7, 3)), GROUPS),
    n_bits(4, b=Fixed(octets(0, 3, 8)), since=NEW),
    n_bits(4, bias=Fixed(normal(7)), b=octets(7, 0, 0), since=NEW),
    bnb4(25, quant_type=0),
    bnb4(25, quant_type=1, training_mode=1),
    bnb4(7, quant_type=1, transB=0, like=untransposed),
    gather(Fixed(octets(7, 24)), integers(0, 7, 2, 3), (7, 3)),
    gather(Fixed(octets(7, 48)), STRAYS, (7, 3), Fixed(octets(7, 3)), bits=8, since=NEW),
    gather(Fixed(octets(7, 12)), ints(3, -1), (7, 3), Fixed(octets(7, 1)), bits=2),
    gather(nibbles(INT4, 7, 41), STRAYS, (7, 3), since=NEW),
    gather(nibbles(UINT4, 7, 8), ints(3, -1), (7, 1)),
    gather(nibbles(UINT4, 3, 7, 20), ints(3, -1), (3, 7, 2), nibbles(UINT4, 3, 7, 2), gather_axis=1,
        quantize_axis=-1),
    gather(nibbles(INT4, 40, 5), ints(3, -1, 17), (3, 5), nibbles(INT4, 3, 5), quantize_axis=0),
]  # fmt: skip
