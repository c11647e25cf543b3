"""Attention and rotary embedding."""

import functools
import math

from anygpu import ops
from anygpu.errors import InputError, ModelError
from anygpu.ir import dtypes
from anygpu.ir.graph import Operand, Value
from anygpu.ir.sizes import Size
from anygpu.onnx.registry import Context, choose, operator
from anygpu.ops import attend


def split_heads(x: Value, heads: Size) -> Value:
    """(batch, length, heads * depth) as (batch, heads, length, depth). Four axes stay so."""
    if x.rank == 4:
        return x
    if x.rank != 3 or heads == 0:
        raise InputError(f"cannot split {list(x.shape)} into {heads} heads")
    return ops.transpose(ops.reshape(x, (*x.shape[:2], heads, x.shape[2] // heads)), (0, 2, 1, 3))


def merge_heads(x: Value) -> Value:
    batch, heads, length, depth = x.shape
    return ops.reshape(ops.transpose(x, (0, 2, 1, 3)), (batch, length, heads * depth))


def per_batch(lengths: Value) -> Value:
    """One integer a sequence, shaped to broadcast against the scores."""
    return ops.reshape(ops.cast(lengths, dtypes.int32), (lengths.size, 1, 1, 1))


def band_mask(q: Value, k: Value, offset: Operand, left: int, right: int) -> list[Value]:
    """Query `i` sees the keys from `offset + i - left` to `offset + i + right`; -1 is no bound."""
    at = ops.iota(q.graph, q.shape[-2])[:, None] + offset
    ahead = ops.iota(q.graph, k.shape[-2]) - at
    limit = int(dtypes.highest(dtypes.int32))
    bounds = [ahead >= -min(left, limit)] * (left >= 0) + [ahead <= min(right, limit)] * (
        right >= 0
    )
    return [functools.reduce(ops.bitwise_and, bounds)] if bounds else []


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
        masks.append(ops.iota(q.graph, k.shape[2]) < per_batch(lengths))
        offset = per_batch(lengths) - q.shape[2] if past_key is None else offset
    masks += band_mask(q, k, offset, left_window_size, 0 if is_causal else right_window_size)

    y = ops.attention(q, k, ops.cast(v, q.dtype), *masks, scale=scale, softcap=softcap)
    outputs = [merge_heads(y) if query.rank == 3 else y, k, v]
    if context.outputs > 3:
        stages = {0: ([], 0.0), 1: ([], softcap), 2: (masks, softcap), 3: (masks, softcap)}
        applied, cap = choose("qk_matmul_output_mode", qk_matmul_output_mode, stages)
        steps = attend.score_steps(q, applied, scale, cap)
        scores = attend.scores_of(q, attend.share_heads(k, q.shape[1]), *steps)
        scores = attend.masked_softmax(scores) if qk_matmul_output_mode == 3 else scores
        outputs.append(ops.cast(scores, q.dtype))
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
        cos, sin = ops.gather(cos, positions), ops.gather(sin, positions)
    cos, sin = (ops.narrow(table, -1, 0, half)[:, None] for table in (cos, sin))
    y = ops.rotary_embedding(heads, cos, sin, interleaved=bool(interleaved))
    return merge_heads(y) if x.rank == 3 else y
