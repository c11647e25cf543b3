"""Rows for the operators of hybrid language models and mixtures of experts."""

import numpy as np

from tests.onnx.cases import Fixed, integers, normal, uniform
from tests.onnx.microsoft.row import NEW, Row, plain


def row(op, *inputs, **settings):
    return Row(op, *inputs, since=NEW, **{"atol": 1e-4, **settings})


def octets(*shape, seed=0):
    return Fixed(integers(0, 256, *shape, dtype="uint8", seed=seed))


def conv(x, *optional, **attributes):
    return row("CausalConvWithState", x, Fixed(normal(6, 1, 3)), *optional, outputs=2, **attributes)


def linear(queries, keys, values, *optional, **attributes):
    """Heads of 20 in keys, and of 6 in values."""
    q, k = (normal(2, 7, 20 * heads, seed=seed) / 5 for seed, heads in enumerate((queries, keys)))
    heads = {"q_num_heads": queries, "kv_num_heads": values}
    inputs = q, k, normal(2, 7, 6 * values), *optional
    return row("LinearAttention", *inputs, outputs=2, **heads, **attributes)


def delta(decay, beta, *optional, **attributes):
    q, k = (normal(2, 5, 2, 8, seed=seed) / 3 for seed in range(2))
    inputs = q, k, normal(2, 5, 4, 6), None, decay, beta, normal(2, 4, 6, 8), *optional
    return row("GatedDeltaNet", *inputs, outputs=2, **attributes)


def rotary(x, half, **attributes):
    tables = Fixed(normal(9, half)), Fixed(normal(9, half, seed=1))
    return row("MRotaryEmbedding", x, integers(0, 9, 3, 2, 5), *tables, **attributes)


def _by_definition(x, scores, w1, b1, w2, b2=None, w3=None, b3=None, **attributes):
    """For what only CUDA's kernels have. It follows the schema, and Phi-3.5-MoE's own mixer."""
    settings = {"activation_type": "relu", "swiglu_limit": np.inf, "k": 1} | attributes
    kind, limit, y = settings["activation_type"], settings["swiglu_limit"], np.zeros_like(x)

    def silu(value):
        return value / (1 + np.exp(-value))

    for token, own in enumerate(scores):
        left = own.copy()
        for _ in range(settings["k"]):
            shares = np.exp(own)
            if settings.get("normalises"):
                shares = np.where(own >= np.sort(own)[-settings["k"]], shares, 0)
            expert = left.argmax()
            if settings.get("use_sparse_mixer"):
                is_far = (own[expert] - own) / np.maximum(abs(own), own[expert]) > 0.02
                shares = np.where(is_far, 0, np.exp(left))
            left[expert] = -np.inf
            h = w1[expert] @ x[token] + (0 if b1 is None else b1[expert])
            if kind == "swiglu":
                gate, up = (
                    np.split(h, 2) if settings.get("swiglu_fusion") == 2 else (h[::2], h[1::2])
                )
                is_late = settings.get("swiglu_limit_after_activation")
                gate = np.minimum(silu(gate), limit) if is_late else silu(np.minimum(gate, limit))
                h = gate * up.clip(-limit, limit)
            else:
                h = silu(h) if kind == "silu" else np.maximum(h, 0)
                h = h if w3 is None else h * (w3[expert] @ x[token] + b3[expert])
            result = w2[expert] @ h + (0 if b2 is None else b2[expert])
            y[token] += shares[expert] / shares.sum() * result
    return [y]


def experts(tokens, hidden, b1=None, *optional, scores=None, **attributes):
    w1, w2 = Fixed(normal(6, hidden, 32) / 6), Fixed(normal(6, 32, 16) / 4)
    scores = normal(tokens, 6) if scores is None else scores
    return row("MoE", normal(tokens, 32), scores, w1, b1, w2, *optional, **attributes)


def _dequantised(codes, scales, zeros, bits):
    def unpacked(packed):
        fields = packed[..., None] >> np.arange(0, 8, bits) & (1 << bits) - 1
        return fields.reshape(*packed.shape[:-1], -1).astype("float32")

    values = unpacked(codes).reshape(*scales.shape, -1)
    zero = 1 << bits - 1 if zeros is None else unpacked(zeros)[..., : scales.shape[-1], None]
    return ((values - zero) * scales[..., None]).reshape(*codes.shape[:2], -1)


def _quantised_by_definition(x, scores, *inputs, **attributes):
    w1, s1, b1, w2, s2, b2, w3, s3, b3, *zeros = [*inputs, *[None] * 12][:12]
    widths = [attributes.get(f"fc{n}_expert_weight_bits", 4) for n in (1, 2, 3)]
    parts = zip((w1, w2, w3), (s1, s2, s3), zeros, widths, strict=True)
    w1, w2, w3 = (None if each[0] is None else _dequantised(*each) for each in parts)
    return _by_definition(x, scores, w1, b1, w2, b2, w3, b3, normalises=True, **attributes)


def layer(columns, depth, bits=4, blocks=(), bias=False, seed=0):
    scales = Fixed(uniform(0.2, 1, 6, columns, *blocks) / 2**bits)
    return (
        octets(6, columns, depth * bits // 8, seed=seed),
        scales,
        Fixed(normal(6, columns)) if bias else None,
    )


def quantised(tokens, *inputs, **attributes):
    return row("QMoE", normal(tokens, 64), normal(tokens, 6), *inputs, atol=1e-3, **attributes)


def _projected(x, skip, scale, triples, widths, **attributes):
    total, epsilon = x if skip is None else x + skip, attributes.pop("epsilon", 1e-5)
    y = (
        total
        if scale is None
        else total / np.sqrt((total**2).mean(-1, keepdims=True) + epsilon) * scale
    )
    sizes = {name: attributes[name] for name in ("K", "block_size")} | {
        "bits": attributes.get("bits", 4)
    }
    triples = [*triples, None]
    results = []
    for number, width in enumerate(widths):
        b, scales, bias = triples[3 * number : 3 * number + 3]
        inputs = (
            y.astype("float32"),
            Fixed(b),
            Fixed(scales),
            None,
            None,
            None if bias is None else Fixed(bias),
        )
        results += plain("com.microsoft.MatMulNBits", *inputs, N=width, **sizes)
    return results, total


def _qkv(x, skip, scale, *triples, Nq, Nkv, **attributes):
    results, total = _projected(x, skip, scale, triples, (Nq, Nkv, Nkv), **attributes)
    return [*results, total]


def _mlp(x, skip, scale, *triples, N, activation, **attributes):
    (gate, up), total = _projected(x, skip, scale, triples, (N, N), **attributes)
    return [gate / (1 + np.exp(-gate)) * up, total]


def fused(op, like, widths, is_full, **attributes):
    bits, inputs = 8 if is_full else 4, [normal(2, 3, 64)]
    inputs += [normal(2, 3, 64, seed=1) if is_full else None]
    inputs += [Fixed(normal(64)) if is_full or len(widths) == 3 else None]
    for seed, width in enumerate(widths):
        scales = Fixed(uniform(0, 0.5 / 2**bits, width, 2))
        inputs += octets(width, 2, 4 * bits, seed=seed), scales, normal(width) if is_full else None
    more = {"bits": 8, "epsilon": 0.5, "accuracy_level": 1} if is_full else {}
    sizes = {"K": 64, "block_size": 32, "outputs": 2 * len(widths) - 2}
    return row(op, *inputs, like=like, **sizes, **more, **attributes)


DECAY, RATE = uniform(-1, 0, 2, 7, 4), uniform(0, 1, 2, 7, 4)
GATES = Fixed(normal(4)), Fixed(normal(4, seed=1))
RAW = normal(2, 5, 4), normal(2, 5, 4, seed=1)
SWIGLU = {"activation_type": "swiglu", "swiglu_fusion": 1, "k": 2}
CLAMPED = {"activation_alpha": 1.7, "activation_beta": 1.0, "swiglu_limit": 0.8, **SWIGLU}
BIASES = Fixed(normal(6, 16)), Fixed(normal(6, 32))
BLOCKED = *layer(64, 64, blocks=[2], bias=True), *layer(64, 32, blocks=[1], bias=True)
BY_ROWS = *layer(64, 64, 8), *layer(64, 32, 8)
NORMALISED = {"normalize_routing_weights": 1}
DEFINED = {"like": _quantised_by_definition, "k": 2, "block_size": 32}

ROWS = [
    conv(normal(2, 6, 5), ndim=1, state_window=0),
    conv(normal(2, 6, 1), Fixed(normal(6)), normal(2, 6, 4), activation="silu", dilation=2),
    conv(normal(2, 5, 2, 3), None, normal(2, 2, 2, 3), channels_last=1),
    linear(4, 2, 2, update_rule="linear", scale=0.5, state_window=0),
    linear(2, 2, 4, normal(2, 4, 20, 6), DECAY, RATE, chunk_size=16),
    linear(4, 4, 4, None, uniform(-1, 0, 2, 7, 80), update_rule="gated"),
    linear(4, 4, 4, None, None, RATE[..., :1], update_rule="delta"),
    row("LinearAttentionGate", RAW[0], *GATES),
    row("LinearAttentionGate", RAW[0], *GATES, RAW[1], outputs=2),
    delta(None, None, update_rule="linear", scale=0.5, state_update_capacity=0, chunk_size=32),
    delta(*RAW, *GATES, gate_activation="softplus", beta_activation="sigmoid", qk_l2_norm=1),
    delta(RAW[0], uniform(0, 1, 2, 5, 4), *GATES, gate_activation="kda", gate_lower_bound=-1.0),
    row("GatedRMSNorm", normal(2, 3, 16), Fixed(normal(8)), normal(2, 3, 16, seed=1)),
    row(
        "GatedRMSNorm",
        normal(3, 8),
        normal(8),
        normal(3, 8, seed=1),
        activation="sigmoid",
        epsilon=0.5,
    ),
    row("GatedAdd", normal(2, 3, 8), normal(2, 3, 8, seed=1), normal(2, 3, 1)),
    row(
        "GatedAdd",
        *(normal(3, 8), normal(3, 8, seed=1), normal(3, 5), Fixed(normal(5, 1))),
        like=lambda x, y, gate, weight: [x + y / (1 + np.exp(-gate @ weight))],
    ),
    rotary(normal(2, 3, 5, 12), 6, mrope_section=[3, 2, 1], scale=0.5, is_packed_batching=0),
    rotary(
        normal(2, 5, 40),
        8,
        mrope_section=[3, 3, 2],
        mrope_layout=1,
        interleaved=1,
        num_heads=2,
        rotary_embedding_dim=16,
    ),
    experts(1, 16),
    experts(2, 16, *BIASES, k=3, activation_type="gelu", **NORMALISED),
    experts(70, 32, **CLAMPED),
    experts(9, 32, like=_by_definition, **SWIGLU | {"swiglu_fusion": 2}),
    experts(
        9, 32, like=_by_definition, swiglu_limit=0.8, swiglu_limit_after_activation=1, **SWIGLU
    ),
    experts(
        9,
        16,
        *(*BIASES, Fixed(normal(6, 16, 32, seed=1) / 6), BIASES[0]),
        scores=1 + normal(9, 6) / 50,
        like=_by_definition,
        activation_type="silu",
        use_sparse_mixer=1,
        k=2,
    ),
    quantised(1, *BY_ROWS, expert_weight_bits=8, quant_type="int", **NORMALISED, **SWIGLU),
    quantised(
        40, *BLOCKED, block_size=32, accuracy_level=1, weights_prepacked=0, **NORMALISED, **CLAMPED
    ),
    quantised(3, *BLOCKED, block_size=32, **SWIGLU),
    quantised(
        3,
        *(*BLOCKED, None, None, None, octets(6, 64, 1), octets(6, 64, 1, seed=1), None),
        uniform(0.1, 1, 3, 6),
        block_size=32,
        **NORMALISED,
        **SWIGLU,
    ),
    quantised(
        9,
        *layer(32, 64, 8, [2]),
        *layer(64, 32, 2, [1]),
        *layer(32, 64, 8, [2], bias=True, seed=1),
        *(None, None, octets(6, 32, 2)),
        activation_type="silu",
        use_sparse_mixer=1,
        **{f"fc{n}_expert_weight_bits": bits for n, bits in enumerate((8, 2, 8), 1)},
        **DEFINED,
    ),
    quantised(
        9,
        *BLOCKED,
        **DEFINED | SWIGLU | {"swiglu_fusion": 2},
        swiglu_limit=0.8,
        swiglu_limit_after_activation=1,
    ),
    *(fused("MatMulNBitsQkv", _qkv, (24, 8, 8), x, Nq=24, Nkv=8) for x in (False, True)),
    *(fused("MatMulNBitsMlp", _mlp, (24, 24), x, N=24, activation="silu") for x in (False, True)),
]
