"""ONNX Runtime's fused operators, from the domain com.microsoft. We fuse for ourselves."""

from collections.abc import Callable, Mapping, Sequence

from anygpu import ops
from anygpu.errors import InputError, ModelError, UnsupportedError
from anygpu.ir import dtypes
from anygpu.ir.graph import Value
from anygpu.onnx.operators import activations, experimental, matrix
from anygpu.onnx.operators.convolution import Convolving
from anygpu.onnx.registry import choose, grouped, operator
from anygpu.ops.indexing import rows_at
from anygpu.ops.norms import moments

MICROSOFT = "com.microsoft"


def refuse(**settings: int) -> None:
    """Each of these attributes must be off."""
    for name, setting in settings.items():
        if setting:
            raise UnsupportedError(f"its {name} is not implemented")


def plus(x: Value, *others: Value | None) -> Value:
    """The sum of the operands that are present."""
    return sum((other for other in others if other is not None), x)


@operator("CDist", domain=MICROSOFT)
def pairwise_distances(a: Value, b: Value, *, metric: str = "sqeuclidean") -> Value:
    squares = ops.reduce_sum_square(a[:, None] - b, -1)
    return choose("metric", metric, {"sqeuclidean": squares, "euclidean": ops.sqrt(squares)})


@operator("Gelu", "BiasGelu", domain=MICROSOFT)
def gelu(x: Value, bias: Value | None = None) -> Value:
    return ops.gelu(plus(x, bias))


@operator("FastGelu", domain=MICROSOFT)
def fast_gelu(x: Value, bias: Value | None = None) -> Value:
    return ops.gelu(plus(x, bias), approximate=True)


@operator("QuickGelu", domain=MICROSOFT)
def quick_gelu(x: Value, *, alpha: float = 1.702) -> Value:
    return activations.swish(x, alpha=alpha)


@operator("BiasSplitGelu", domain=MICROSOFT)
def bias_split_gelu(x: Value, bias: Value) -> Value:
    left, right = ops.split(x + bias, [x.shape[-1] // 2] * 2, -1)
    return left * ops.gelu(right)


@operator("BiasAdd", domain=MICROSOFT)
def bias_add(x: Value, bias: Value, skip: Value) -> Value:
    return x + bias + skip


@operator("SkipLayerNormalization", domain=MICROSOFT)
def skip_layer_norm(
    x: Value,
    skip: Value,
    gamma: Value,
    beta: Value | None = None,
    bias: Value | None = None,
    *,
    epsilon: float = 1e-12,
) -> list[Value]:
    total = plus(x, bias, skip)
    mean, variance = moments(total, -1)
    y = ops.layer_norm(total, gamma, beta, epsilon=epsilon)
    return [y, mean, 1 / ops.sqrt(variance + epsilon), total]


@operator("SkipSimplifiedLayerNormalization", domain=MICROSOFT)
def skip_rms_norm(
    x: Value, skip: Value, gamma: Value, bias: Value | None = None, *, epsilon: float = 1e-12
) -> list[Value]:
    total = plus(x, bias, skip)
    square = ops.reduce_mean(ops.cast(total, dtypes.widened(x.dtype)) ** 2, -1, keepdims=True)
    mean = ops.full(x.graph, square.shape, 0, square.dtype)
    return [
        ops.rms_norm(total, gamma, epsilon=epsilon),
        mean,
        1 / ops.sqrt(square + epsilon),
        total,
    ]


def embeddings(
    tokens: Value,
    segments: Value | None,
    words: Value,
    position_table: Value,
    segment_table: Value | None,
    positions: Value | None = None,
) -> list[Value]:
    """The rows for the words, the positions and, if there are any, the segments."""
    if tokens.rank != 2:
        raise InputError(f"expected (batch, length), but got {list(tokens.shape)}")
    if (segments is None) != (segment_table is None):
        raise ModelError("it has only one of segment_ids and segment_embedding")
    rows = [rows_at(words, tokens)]
    if positions is None:
        rows.append(ops.narrow(position_table, 0, 0, tokens.shape[1]))
    else:
        rows.append(rows_at(position_table, positions))
    if segments is not None and segment_table is not None:
        rows.append(rows_at(segment_table, segments))
    return rows


def token_counts(mask: Value | None, tokens: Value) -> Value:
    mask = ops.full(tokens.graph, tokens.shape, 0, dtypes.int32) if mask is None else mask
    return ops.reduce_sum(ops.cast(ops.equal(mask, 1), dtypes.int32), 1)


@operator("EmbedLayerNormalization", domain=MICROSOFT)
def embed_layer_norm(
    tokens: Value,
    segments: Value | None,
    words: Value,
    position_table: Value,
    segment_table: Value | None,
    gamma: Value,
    beta: Value,
    mask: Value | None = None,
    positions: Value | None = None,
    *,
    epsilon: float = 1e-12,
    mask_index_type: int = 1,  # only for the inference of shapes
) -> list[Value]:
    total = plus(*embeddings(tokens, segments, words, position_table, segment_table, positions))
    return [ops.layer_norm(total, gamma, beta, epsilon=epsilon), token_counts(mask, tokens), total]


@operator("GroupNorm", domain=MICROSOFT)
def group_norm(
    x: Value,
    gamma: Value,
    beta: Value,
    *,
    activation: int,
    groups: int,
    channels_last: int = 1,
    epsilon: float = 1e-5,
) -> Value:
    axis, gamma, beta = (
        -1 if channels_last else 1,
        ops.cast(gamma, x.dtype),
        ops.cast(beta, x.dtype),
    )
    y = ops.group_norm(ops.move_axis(x, axis, 1), groups, gamma, beta, epsilon=epsilon)
    return ops.move_axis(ops.silu(y) if activation else y, 1, axis)


@operator("SkipGroupNorm", domain=MICROSOFT)
def skip_group_norm(
    x: Value,
    gamma: Value,
    beta: Value,
    skip: Value,
    bias: Value | None = None,
    *,
    activation: int,
    groups: int,
    channels_last: int = 1,
    epsilon: float = 1e-5,
) -> list[Value]:
    if not channels_last:
        raise UnsupportedError("the shapes of its skip are specified only with channels last")
    total = plus(x, skip[:, None, None] if skip.rank == 2 else skip, bias)
    y = group_norm(total, gamma, beta, activation=activation, groups=groups, epsilon=epsilon)
    return [y, total]


@operator("FusedMatMul", "TransposeMatMul", domain=MICROSOFT)
def fused_matmul(
    a: Value,
    b: Value,
    *,
    alpha: float = 1.0,
    transA: int = 0,
    transB: int = 0,
    transBatchA: int = 0,
    transBatchB: int = 0,
) -> Value:
    a = ops.move_axis(a, 0, -2) if transBatchA else a
    b = ops.move_axis(b, 0, -2) if transBatchB else b
    return ops.gemm(matrix.transposed(a, transA), matrix.transposed(b, transB), alpha=alpha)


# Each function, and its parameters in the order in which FusedConv lists them.
_ACTIVATIONS: Mapping[str, tuple[Callable[..., Value], Sequence[str]]] = {
    "": (lambda x: x, ()),
    "Relu": (ops.relu, ()),
    "Tanh": (ops.tanh, ()),
    "Sigmoid": (ops.sigmoid, ()),
    "Softplus": (ops.softplus, ()),
    "Softsign": (ops.softsign, ()),
    "HardSwish": (activations.hard_swish, ()),
    "Elu": (activations.elu, ["alpha"]),
    "Celu": (activations.celu, ["alpha"]),
    "LeakyRelu": (activations.leaky_relu, ["alpha"]),
    "ThresholdedRelu": (activations.thresholded_relu, ["alpha"]),
    "Selu": (activations.selu, ["alpha", "gamma"]),
    "HardSigmoid": (activations.hard_sigmoid, ["alpha", "beta"]),
    "ScaledTanh": (experimental.scaled_tanh, ["alpha", "beta"]),
    "ParametricSoftplus": (experimental.parametric_softplus, ["alpha", "beta"]),
    "Clip": (lambda x, alpha=None, beta=None: ops.clip(x, alpha, beta), ["alpha", "beta"]),
}


@operator("FusedGemm", domain=MICROSOFT)
def fused_gemm(
    a: Value,
    b: Value,
    c: Value | None = None,
    *,
    activation: str = "",
    activation_alpha: float | None = None,
    activation_beta: float | None = None,
    activation_gamma: float | None = None,
    alpha: float = 1.0,
    beta: float = 1.0,
    transA: int = 0,
    transB: int = 0,
) -> Value:
    y = matrix.gemm(a, b, c, alpha=alpha, beta=beta, transA=transA, transB=transB)
    activate, names = choose("activation", activation, _ACTIVATIONS)
    given = {"alpha": activation_alpha, "beta": activation_beta, "gamma": activation_gamma}
    return activate(y, **{name: given[name] for name in names if given[name] is not None})


@operator("FusedConv", domain=MICROSOFT)
@grouped
def fused_conv(
    x: Value,
    w: Value,
    bias: Value | None = None,
    residual: Value | None = None,
    *,
    activation: str = "",
    activation_params: Sequence[float] = (),
    how: Convolving,
) -> Value:
    activate, names = choose("activation", activation, _ACTIVATIONS)
    given = dict(zip(names, activation_params, strict=False))
    return activate(plus(how.convolve(x, w, bias), residual), **given)


@operator("NhwcConv", domain=MICROSOFT)
@grouped
def channels_last_conv(x: Value, w: Value, bias: Value | None = None, *, how: Convolving) -> Value:
    """The weights have their input channels last too, though the schema's text denies it."""
    y = how.convolve(ops.move_axis(x, -1, 1), ops.move_axis(w, -1, 1), bias)
    return ops.move_axis(y, 1, -1)
