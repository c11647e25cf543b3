"""Attention and rotary embedding."""

import functools
import math
from collections.abc import Sequence

import onnx_ir

from anygpu import limits, ops
from anygpu.errors import ModelError
from anygpu.ir import dtypes
from anygpu.ir.graph import Operand, Value
from anygpu.ir.sizes import Size
from anygpu.onnx import host
from anygpu.onnx.nodes import import_graph
from anygpu.onnx.registry import Context, choose, operator
from anygpu.ops import attend
from anygpu.ops import linear_attention as linear
from anygpu.ops.heads import merge_heads, per_batch, split_heads
from anygpu.ops.indexing import checked_length, rows_at


def band_mask(q: Value, k: Value, offset: Operand, left: int, right: int) -> list[Value]:
    """Query `i` sees the keys from `offset + i - left` to `offset + i + right`; -1 is no bound."""
    at = ops.iota(q.graph, q.shape[-2])[:, None] + offset
    ahead = ops.iota(q.graph, k.shape[-2]) - at
    limit = int(dtypes.highest(dtypes.int32))
    bounds = [ahead >= -min(left, limit)] * (left >= 0) + [ahead <= min(right, limit)] * (
        right >= 0
    )
    return [functools.reduce(ops.bitwise_and, bounds)] if bounds else []


def scores(
    q: Value, k: Value, masks: Sequence[Value], scale: float | None, softcap: float = 0.0
) -> Value:
    """What `ops.attention` takes the softmax of."""
    steps = attend.score_steps(q, masks, scale, softcap)
    return attend.scores_of(q, attend.share_heads(k, q.shape[1]), *steps)


@operator("Attention")
def attention(
    query: Value,
    key: Value,
    value: Value,
    mask: Value | None = None,
    past_key: Value | None = None,
    past_value: Value | None = None,
    lengths: Value | None = None,
    *,
    context: Context,
    is_causal: int = 0,
    kv_num_heads: int = 0,
    left_window_size: int = -1,
    q_num_heads: int = 0,
    qk_matmul_output_mode: int = 0,
    right_window_size: int = -1,
    scale: float | None = None,
    softcap: float = 0.0,
    softmax_precision: int | None = None,  # it is never below float32 here
) -> list[Value]:
    q = split_heads(query, q_num_heads)
    k, v = split_heads(key, kv_num_heads), split_heads(value, kv_num_heads)
    offset: Operand = 0
    if past_key is not None and past_value is not None:
        k, v = ops.concat([past_key, k], 2), ops.concat([past_value, v], 2)
        offset = past_key.shape[2]
    elif past_key is not None or past_value is not None:
        raise ModelError("it has only one of past_key and past_value")

    masks = []
    if mask is not None:
        if mask.rank and not q.graph.guards.equal(mask.shape[-1], k.shape[2]):
            hidden = False if mask.dtype == dtypes.bool_ else -math.inf
            mask = ops.pad(mask, [(0, k.shape[2] - mask.shape[-1])], hidden)
        masks.append(mask if mask.dtype not in dtypes.INTEGERS else ops.cast(mask, q.dtype))
    if lengths is not None:
        lengths = per_batch(checked_length(lengths, k.shape[2]))
        masks.append(ops.iota(q.graph, k.shape[2]) < lengths)
        offset = lengths - q.shape[2] if past_key is None else offset
    masks += band_mask(q, k, offset, left_window_size, 0 if is_causal else right_window_size)

    y = ops.attention(q, k, ops.cast(v, q.dtype), *masks, scale=scale, softcap=softcap)
    outputs = [merge_heads(y) if query.rank == 3 else y, k, v]
    if context.outputs > 3:
        stages = {0: ([], 0.0), 1: ([], softcap), 2: (masks, softcap), 3: (masks, softcap)}
        applied, cap = choose("qk_matmul_output_mode", qk_matmul_output_mode, stages)
        qk = scores(q, k, applied, scale, cap)
        qk = attend.masked_softmax(qk) if qk_matmul_output_mode == 3 else qk
        outputs.append(ops.cast(qk, q.dtype))
    return outputs


@operator("RotaryEmbedding")
def rotary_embedding(
    x: Value,
    cos: Value,
    sin: Value,
    positions: Value | None = None,
    *,
    interleaved: int = 0,
    num_heads: int = 0,
    rotary_embedding_dim: int = 0,
) -> Value:
    heads = split_heads(x, num_heads)
    half = (rotary_embedding_dim or heads.shape[-1]) // 2
    if positions is not None:
        cos, sin = rows_at(cos, positions), rows_at(sin, positions)
    cos, sin = (ops.narrow(table, -1, 0, half)[:, None] for table in (cos, sin))
    y = ops.rotary_embedding(heads, cos, sin, interleaved=bool(interleaved))
    return merge_heads(y) if x.rank == 3 else y


@operator("FlexAttention", domain="ai.onnx.preview")
def flex_attention(
    q: Value,
    k: Value,
    v: Value,
    *,
    context: Context,
    prob_mod: onnx_ir.Graph | None = None,
    scale: float | None = None,
    score_mod: onnx_ir.Graph | None = None,
    softmax_precision: int | None = None,
) -> Value:
    if score_mod is None and prob_mod is None:
        return ops.attention(q, k, v, scale=scale)
    qk, v = scores(q, k, [], scale), attend.share_heads(v, q.shape[1])
    if softmax_precision is not None:
        qk = ops.cast(qk, host.dtype_of(softmax_precision))
    weights = ops.softmax(qk if score_mod is None else import_graph(context, score_mod, qk))
    weights = weights if prob_mod is None else import_graph(context, prob_mod, weights)
    return ops.cast(weights, v.dtype) @ v


@operator("LinearAttention")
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
    update_rule: str = "gated_delta",
    v_num_heads: int = 0,
) -> list[Value]:
    rules = {"linear": (0, 0), "gated": (1, 0), "delta": (0, 1), "gated_delta": (1, 1)}
    if choose("update_rule", update_rule, rules) != (decay is not None, beta is not None):
        raise ModelError(f"its inputs decay and beta do not fit the rule {update_rule!r}")
    guards, states = query.graph.guards, v_num_heads or kv_num_heads
    guards.require_at_most(
        query.shape[1], limits.MOST_UNROLLED, f"it has over {limits.MOST_UNROLLED:,} tokens"
    )
    heads = max(q_num_heads, states)  # queries that share a state each get a copy of it

    def for_each_head(x: Value, own: Size) -> Value:
        x = ops.cast(x, dtypes.float32) if x.dtype == dtypes.float64 else x
        return attend.share_heads(split_heads(x, own), heads)

    q, k, v = map(for_each_head, (query, key, value), (q_num_heads, kv_num_heads, states))
    kept = None if decay is None else ops.exp(ops.cast(decay, dtypes.float32))
    y, last, every = linear.linear_attention(
        q,
        k,
        v,
        ops.full(q.graph, (), 0) if past is None else for_each_head(past, states),
        None if kept is None else for_each_head(kept, states),
        None if beta is None else for_each_head(beta, beta.shape[-1]),
        every=context.outputs > 2,
    )
    y = merge_heads(y) * (scale or attend.default_scale(guards.fix(k.shape[-1])))
    last, every = (x[:, :: heads // states] for x in (last, every))
    stored = query.dtype if past is None else past.dtype
    results = [ops.cast(x, stored) for x in (last, ops.move_axis(every, 1, 2))]
    return [ops.cast(y, query.dtype), *results[: context.outputs - 1]]
