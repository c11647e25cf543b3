"""The operators of the domain com.microsoft on tensors that are quantised to 8 bits."""

from collections.abc import Callable

from anygpu import ops
from anygpu.errors import ModelError
from anygpu.ir.graph import Value
from anygpu.onnx.operators import activations, matrix, pooling, recurrent
from anygpu.onnx.operators.microsoft import MICROSOFT, embeddings, plus, refuse, token_counts
from anygpu.onnx.operators.microsoft_attention import Scoring
from anygpu.onnx.operators.quantization import matmul_integer
from anygpu.onnx.registry import grouped, operator
from anygpu.ops.matrix import swap_last
from anygpu.ops.quantized import requantize


def _through_floats(
    function: Callable[[Value], Value],
    x: Value,
    x_scale: Value,
    x_zero: Value | None,
    y_scale: Value,
    y_zero: Value | None,
) -> Value:
    return ops.quantize(function(_real(x, x_scale, x_zero)), *_scalars(y_scale, y_zero), x.dtype)


def _scalars(scale: Value, zero: Value | None) -> tuple[Value, Value | None]:
    return ops.reshape(scale, ()), None if zero is None else ops.reshape(zero, ())


def _real(x: Value, scale: Value, zero: Value | None) -> Value:
    return ops.dequantize(x, *_scalars(scale, zero))


def _register_binary(name: str, function: Callable[[Value, Value], Value]) -> None:
    @operator(name, domain=MICROSOFT)
    def binary(
        a: Value,
        a_scale: Value,
        a_zero: Value | None,
        b: Value,
        b_scale: Value,
        b_zero: Value | None,
        y_scale: Value,
        y_zero: Value | None = None,
    ) -> Value:
        other = _real(b, b_scale, b_zero)
        return _through_floats(lambda x: function(x, other), a, a_scale, a_zero, y_scale, y_zero)


_register_binary("QLinearAdd", ops.add)
_register_binary("QLinearMul", ops.multiply)


@operator("QLinearSigmoid", domain=MICROSOFT)
def sigmoid(
    x: Value, x_scale: Value, x_zero: Value | None, y_scale: Value, y_zero: Value | None = None
) -> Value:
    return _through_floats(ops.sigmoid, x, x_scale, x_zero, y_scale, y_zero)


@operator("QLinearLeakyRelu", domain=MICROSOFT)
def leaky_relu(
    x: Value,
    x_scale: Value,
    x_zero: Value | None,
    y_scale: Value,
    y_zero: Value | None = None,
    *,
    alpha: float = 0.01,
) -> Value:
    return _through_floats(lambda v: ops.leaky_relu(v, alpha), x, x_scale, x_zero, y_scale, y_zero)


@operator("QLinearSoftmax", domain=MICROSOFT)
def softmax(
    x: Value,
    x_scale: Value,
    x_zero: Value | None,
    y_scale: Value,
    y_zero: Value,
    *,
    opset: int,
    axis: int = -1,
) -> Value:
    function = activations.softmax if opset >= 13 else activations.flat_softmax
    return _through_floats(lambda v: function(v, axis=axis), x, x_scale, x_zero, y_scale, y_zero)


@operator("QLinearGlobalAveragePool", domain=MICROSOFT)
def global_average_pool(
    x: Value,
    x_scale: Value,
    x_zero: Value,
    y_scale: Value,
    y_zero: Value,
    *,
    channels_last: int = 0,
) -> Value:
    axes = range(1, x.rank - 1) if channels_last else range(2, x.rank)
    mean = ops.reduce_mean(_real(x, x_scale, x_zero), axes, keepdims=True)
    return ops.quantize(mean, *_scalars(y_scale, y_zero))


@operator("QLinearAveragePool", domain=MICROSOFT)
@grouped
def average_pool(
    x: Value,
    x_scale: Value,
    x_zero: Value | None,
    y_scale: Value,
    y_zero: Value | None = None,
    *,
    how: pooling.Pooling,
    channels_last: int = 0,
    count_include_pad: int = 0,
) -> Value:
    axis = -1 if channels_last else 1
    real = ops.move_axis(_real(x, x_scale, x_zero), axis, 1)
    y = pooling.average_pool(real, count_include_pad=count_include_pad, **vars(how))
    return ops.quantize(ops.move_axis(y, 1, axis), *_scalars(y_scale, y_zero), x.dtype)


@operator("QLinearConcat", domain=MICROSOFT)
def concat(y_scale: Value, y_zero: Value, *triples: Value, axis: int) -> Value:
    if len(triples) % 3:
        raise ModelError("each tensor needs a scale and a zero point")
    parts = [_real(*triples[i : i + 3]) for i in range(0, len(triples), 3)]
    return ops.quantize(ops.concat(parts, axis), *_scalars(y_scale, y_zero))


@operator("QLinearWhere", domain=MICROSOFT)
def where(
    condition: Value,
    a: Value,
    a_scale: Value,
    a_zero: Value,
    b: Value,
    b_scale: Value,
    b_zero: Value,
    y_scale: Value,
    y_zero: Value,
) -> Value:
    y = ops.where(condition, _real(a, a_scale, a_zero), _real(b, b_scale, b_zero))
    return ops.quantize(y, *_scalars(y_scale, y_zero))


@operator("QGemm", domain=MICROSOFT)
def gemm(
    a: Value,
    a_scale: Value,
    a_zero: Value,
    b: Value,
    b_scale: Value,
    b_zero: Value,
    c: Value | None = None,
    y_scale: Value | None = None,
    y_zero: Value | None = None,
    *,
    alpha: float = 1.0,
    transA: int = 0,
    transB: int = 0,
) -> Value:
    if (y_scale is None) != (y_zero is None):
        raise ModelError("it has only one of y_scale and y_zero_point")
    a, b = matrix.transposed(a, transA), matrix.transposed(b, transB)
    total, scale = plus(matmul_integer(a, b, a_zero, b_zero), c), alpha * a_scale * b_scale
    if y_scale is None or y_zero is None:
        return ops.dequantize(total, scale)
    return requantize(total, scale, y_scale, y_zero, y_zero.dtype)


@operator("MatMulIntegerToFloat", domain=MICROSOFT)
def matmul_to_float(
    a: Value,
    b: Value,
    a_scale: Value,
    b_scale: Value,
    a_zero: Value | None = None,
    b_zero: Value | None = None,
    bias: Value | None = None,
) -> Value:
    operands = ops.Quantized(a, a_scale, a_zero), ops.Quantized(b, b_scale, b_zero)
    return ops.matmul_to_float(*operands, bias)


@operator("DynamicQuantizeMatMul", domain=MICROSOFT)
def dynamic_matmul(
    x: Value, b: Value, b_scale: Value, b_zero: Value | None = None, bias: Value | None = None
) -> Value:
    a, a_scale, a_zero = ops.dynamic_quantize(x)
    return matmul_to_float(a, b, a_scale, b_scale, a_zero, b_zero, bias)


@operator("DynamicQuantizeLSTM", domain=MICROSOFT)
@grouped
def dynamic_lstm(
    x: Value,
    w: Value,
    r: Value,
    bias: Value | None,
    lengths: Value | None,
    initial_h: Value | None,
    initial_c: Value | None,
    peepholes: Value | None,
    w_scale: Value,
    w_zero: Value,
    r_scale: Value,
    r_zero: Value,
    *,
    how: recurrent.Recurring,
    input_forget: int = 0,
) -> list[Value]:
    """The state stays in floats, where ONNX Runtime rounds it to 8 bits for each product."""

    def real(weights: Value, scale: Value, zero: Value) -> Value:
        scale, zero = (v[:, None, None] if v.rank == 1 else v[:, None] for v in (scale, zero))
        return swap_last(ops.dequantize(weights, scale, zero))

    return recurrent.lstm(
        ops.dequantize(*ops.dynamic_quantize(x)),
        real(w, w_scale, w_zero),
        real(r, r_scale, r_zero),
        bias,
        lengths,
        initial_h,
        initial_c,
        peepholes,
        input_forget=input_forget,
        **vars(how),
    )


@operator("QAttention", domain=MICROSOFT)
@grouped
def attention(
    x: Value,
    weights: Value,
    bias: Value,
    x_scale: Value,
    weight_scale: Value,
    mask: Value | None = None,
    x_zero: Value | None = None,
    weight_zero: Value | None = None,
    past: Value | None = None,
    *,
    how: Scoring,
    do_rotary: int = 0,
    past_present_share_buffer: int = 0,
) -> list[Value | None]:
    refuse(do_rotary=do_rotary, past_present_share_buffer=past_present_share_buffer)
    projected = matmul_to_float(x, weights, x_scale, weight_scale, x_zero, weight_zero, bias)
    return how.attend_to_self(how.split(projected), past, mask, None)


@operator("QEmbedLayerNormalization", domain=MICROSOFT)
def quantized_embed_layer_norm(
    tokens: Value,
    segments: Value | None,
    words: Value,
    position_table: Value,
    segment_table: Value | None,
    gamma: Value,
    beta: Value,
    mask: Value | None,
    words_scale: Value,
    position_scale: Value,
    segment_scale: Value | None,
    gamma_scale: Value,
    beta_scale: Value,
    words_zero: Value,
    position_zero: Value,
    segment_zero: Value | None,
    gamma_zero: Value,
    beta_zero: Value,
    *,
    epsilon: float = 1e-12,
) -> list[Value]:
    """Rows are looked up first, so that the tables stay bytes."""
    rows = embeddings(tokens, segments, words, position_table, segment_table)
    total = _real(rows[0], words_scale, words_zero) + _real(rows[1], position_scale, position_zero)
    if segments is not None:
        if segment_scale is None:
            raise ModelError("segment_embedding needs segment_embedding_scale")
        total = total + _real(rows[2], segment_scale, segment_zero)
    gamma, beta = _real(gamma, gamma_scale, gamma_zero), _real(beta, beta_scale, beta_zero)
    return [ops.layer_norm(total, gamma, beta, epsilon=epsilon), token_counts(mask, tokens)]
