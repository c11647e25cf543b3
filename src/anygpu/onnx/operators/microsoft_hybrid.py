"""The operators of the domain com.microsoft in hybrid language models, such as Qwen3.5 and LFM2."""

import dataclasses

import numpy as np

from anygpu import ops
from anygpu.errors import ModelError, UnsupportedError
from anygpu.ir import dtypes, sizes
from anygpu.ir.graph import Value
from anygpu.onnx.operators import attention, convolution
from anygpu.onnx.operators.microsoft import MICROSOFT, refuse
from anygpu.onnx.registry import Context, choose, operator
from anygpu.ops.indexing import rows_at
from anygpu.ops.matrix import swap_last


def _wide(x: Value) -> Value:
    return ops.cast(x, dtypes.float32)


@operator("CausalConvWithState", domain=MICROSOFT)
def causal_conv(
    x: Value,
    w: Value,
    bias: Value | None = None,
    state: Value | None = None,
    *,
    activation: str = "none",
    channels_last: int = 0,
    dilation: int = 1,
    ndim: int = 1,
    state_window: int = 0,
) -> list[Value]:
    refuse(state_window=state_window, ndim=ndim != 1)
    if not channels_last:
        return convolution.causal_conv(x, w, bias, state, activation=activation, dilation=dilation)
    channels = x.shape[2:]

    def first(y: Value) -> Value:
        return swap_last(ops.reshape(y, (*y.shape[:2], sizes.product(channels))))

    state = None if state is None else first(state)
    results = causal_conv(first(x), w, bias, state, activation=activation, dilation=dilation)
    return [ops.reshape(swap_last(y), (y.shape[0], y.shape[2], *channels)) for y in results]


@operator("LinearAttention", domain=MICROSOFT)
def linear_attention(
    query: Value,
    key: Value,
    value: Value,
    past: Value | None = None,
    decay: Value | None = None,
    beta: Value | None = None,
    *,
    context: Context,
    kv_num_heads: int,
    q_num_heads: int,
    chunk_size: int = 64,  # only a hint
    scale: float = 0.0,
    state_window: int = 0,
    update_rule: str = "gated_delta",
) -> list[Value]:
    """The keys may have fewer heads than the values, which their width then shows."""
    refuse(state_window=state_window)
    widths = [query.graph.guards.fix(x.shape[-1]) for x in (query, key)]
    return attention.linear_attention(
        *(query, key, value, past, decay, beta),
        context=context,
        kv_num_heads=q_num_heads * widths[1] // max(widths[0], 1),
        q_num_heads=q_num_heads,
        scale=scale,
        update_rule=update_rule,
        v_num_heads=kv_num_heads,
    )


@operator("LinearAttentionGate", domain=MICROSOFT)
def linear_attention_gate(
    a: Value, bias: Value, decay_scale: Value, b: Value | None = None
) -> list[Value | None]:
    decay = _wide(decay_scale) * ops.softplus(_wide(a) + _wide(bias))
    return [ops.cast(decay, a.dtype), None if b is None else ops.sigmoid(b)]


@operator("GatedDeltaNet", domain=MICROSOFT)
def gated_delta_net(
    query: Value,
    key: Value | None = None,
    value: Value | None = None,
    ends: Value | None = None,
    decay: Value | None = None,
    beta: Value | None = None,
    past: Value | None = None,
    a_log: Value | None = None,
    dt_bias: Value | None = None,
    *,
    context: Context,
    beta_activation: str = "none",
    chunk_size: int = 64,  # only a hint
    gate_activation: str = "none",
    gate_lower_bound: float = -5.0,
    qk_l2_norm: int = 0,
    scale: float = 0.0,
    state_update_capacity: int = 0,
    update_rule: str = "gated_delta",
) -> list[Value]:
    """Its state has the values' axis before the keys'."""
    refuse(state_update_capacity=state_update_capacity, cu_seqlens=ends is not None)
    if key is None or value is None or query.rank != 4:
        raise UnsupportedError("it needs queries, keys and values apart, each with a batch axis")
    q, k = (_wide(x) for x in (query, key))
    if qk_l2_norm:
        q, k = (x / ops.sqrt(ops.reduce_sum_square(x, -1, keepdims=True) + 1e-12) for x in (q, k))
    kinds = {"none": "none", "softplus": "softplus", "qwen": "softplus", "sigmoid": "", "kda": ""}
    if decay is not None and (kind := choose("gate_activation", gate_activation, kinds)) != "none":
        if a_log is None or dt_bias is None:
            raise ModelError("its gate_activation needs a_log and dt_bias")
        heads = (value.shape[2], *(-1,) * (decay.rank - 3))
        rate, raw = ops.exp(ops.reshape(a_log, heads)), _wide(decay) + ops.reshape(dt_bias, heads)
        decay = -rate * ops.softplus(raw) if kind else gate_lower_bound * ops.sigmoid(rate * raw)
    if choose("beta_activation", beta_activation, {"none": 0, "sigmoid": 1}) and beta is not None:
        beta = ops.sigmoid(_wide(beta))

    def packed(x: Value) -> Value:
        return ops.reshape(x, (*x.shape[:2], sizes.product(x.shape[2:])))

    own, heads_of_values = (query.graph.guards.fix(x.shape[2]) for x in (query, value))
    y, state = attention.linear_attention(
        packed(q),
        packed(k),
        packed(value),
        None if past is None else swap_last(past),
        None if decay is None else packed(decay),
        beta,
        context=dataclasses.replace(context, outputs=2),
        kv_num_heads=own,
        q_num_heads=own,
        scale=scale,
        update_rule=update_rule,
        v_num_heads=heads_of_values,
    )
    return [ops.cast(ops.reshape(y, value.shape), query.dtype), swap_last(state)]


@operator("GatedRMSNorm", domain=MICROSOFT)
def gated_rms_norm(
    x: Value, scale: Value, gate: Value, *, activation: str = "silu", epsilon: float = 1e-5
) -> Value:
    functions = {"silu": ops.silu, "swish": ops.silu, "sigmoid": ops.sigmoid}
    function = choose("activation", activation, functions)
    shape = (*x.shape[:-1], x.shape[-1] // scale.size, scale.size)
    y = ops.rms_norm(ops.reshape(x, shape), scale, epsilon=epsilon)
    return ops.reshape(y, x.shape) * function(gate)


@operator("GatedAdd", domain=MICROSOFT)
def gated_add(x: Value, y: Value, gate: Value, weight: Value | None = None) -> Value:
    return x + y * (gate if weight is None else ops.sigmoid(gate @ weight))


@operator("MRotaryEmbedding", domain=MICROSOFT)
def multimodal_rotary_embedding(
    x: Value,
    positions: Value,
    cos: Value,
    sin: Value,
    *,
    mrope_section: tuple[int, ...],
    interleaved: int = 0,
    is_packed_batching: int = 0,  # only lets a row be longer than the tables, as any may here
    mrope_layout: int = 0,
    num_heads: int = 0,
    rotary_embedding_dim: int = 0,
    scale: float = 1.0,
) -> Value:
    """Each angle follows one of three positions: a time, a height or a width."""
    half = x.graph.guards.fix(cos.shape[-1])
    if len(mrope_section) != 3 or min(mrope_section) < 0 or sum(mrope_section) != half:
        raise ModelError(f"its mrope_section {list(mrope_section)} is not {half} in three parts")
    x.graph.guards.require_equal(positions.shape[0], 3, "it needs three streams of positions")
    streams = np.repeat(range(3), mrope_section)
    if choose("mrope_layout", mrope_layout, {0: False, 1: True}):
        turn, stream = np.divmod(np.arange(half), 3)
        streams = np.where(turn < np.take(mrope_section, stream), stream, 0)
    own = x.graph.table(streams.tolist(), dtypes.int32)

    def mixed(table: Value) -> Value:
        time, height, width = (rows_at(table, positions[stream]) for stream in range(3))
        return ops.where(ops.equal(own, 0), time, ops.where(ops.equal(own, 1), height, width))

    return attention.rotary_embedding(
        x,
        *(mixed(table) * scale for table in (cos, sin)),
        interleaved=interleaved,
        num_heads=num_heads or x.graph.guards.fix(x.shape[-1] // (2 * half)),
        rotary_embedding_dim=rotary_embedding_dim,
    )
