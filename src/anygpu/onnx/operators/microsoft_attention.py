"""The attention operators of the domain com.microsoft."""

from collections.abc import Sequence

from anygpu import ops
from anygpu.errors import ModelError, UnsupportedError
from anygpu.ir import dtypes, sizes
from anygpu.ir.graph import Value
from anygpu.onnx import host
from anygpu.onnx.operators import attention as standard
from anygpu.onnx.operators.attention import band_mask
from anygpu.onnx.operators.microsoft import MICROSOFT, plus
from anygpu.onnx.registry import operator
from anygpu.ops import indexing
from anygpu.ops.heads import merge_heads, per_batch, split_heads


def refuse(**settings: object) -> None:
    """Each of these inputs and attributes must be absent, or off."""
    for name, setting in settings.items():
        if setting not in (None, 0, "NONE"):
            raise UnsupportedError(f"its {name} is not implemented")


def _visible(mask: Value, q: Value, k: Value) -> Value:
    """Which keys a mask allows. It may hold flags, lengths, or ends followed by starts."""
    batch, guards, keys = q.shape[0], q.graph.guards, ops.iota(q.graph, k.shape[2])
    if mask.rank == 1 and guards.equal(mask.size, batch):
        return keys < per_batch(mask)
    if mask.rank == 1 and guards.equal(mask.size, 2 * batch):
        return (keys < per_batch(mask[:batch])) & (keys >= per_batch(mask[batch:]))
    if mask.rank not in (2, 3):
        raise UnsupportedError(f"a mask of shape {list(mask.shape)} is not implemented")
    return ops.expand_dims(mask > 0, (1, 2) if mask.rank == 2 else 1)


def _attend(
    q: Value,
    k: Value,
    v: Value,
    mask: Value | None,
    bias: Value | None,
    causal: int,
    hidden: float,
    scale: float,
) -> Value:
    masks = [] if bias is None else [bias]
    if mask is not None:
        masks.append(ops.cast(~_visible(mask, q, k), dtypes.float32) * hidden)
    return merge_heads(ops.attention(q, k, v, *masks, scale=scale or None, causal=bool(causal)))


@operator("Attention", domain=MICROSOFT)
def attention(
    x: Value,
    weights: Value,
    bias: Value | None = None,
    mask: Value | None = None,
    past: Value | None = None,
    attention_bias: Value | None = None,
    past_length: Value | None = None,
    *,
    num_heads: int,
    do_rotary: int = 0,
    mask_filter_value: float = -10000.0,
    past_present_share_buffer: int = 0,
    qkv_hidden_sizes: Sequence[int] = (),
    scale: float = 0.0,
    unidirectional: int = 0,
) -> list[Value | None]:
    refuse(do_rotary=do_rotary, past_present_share_buffer=past_present_share_buffer)
    return attend_projected(
        plus(x @ weights, bias),
        qkv_hidden_sizes,
        num_heads,
        past,
        (mask, attention_bias, unidirectional, mask_filter_value, scale),
    )


def attend_projected(
    projected: Value,
    widths: Sequence[int],
    heads: int,
    past: Value | None,
    scoring: tuple[Value | None, Value | None, int, float, float],
) -> list[Value | None]:
    """Self-attention on queries, keys and values side by side. `scoring` is as `_attend` has it."""
    parts = ops.split(projected, widths or [projected.shape[-1] // 3] * 3, -1)
    q, k, v = (split_heads(part, heads) for part in parts)
    if past is not None:
        k, v = ops.concat([past[0], k], 2), ops.concat([past[1], v], 2)
    return [_attend(q, k, v, *scoring), ops.stack([k, v]) if k.shape[3] == v.shape[3] else None]


@operator("MultiHeadAttention", domain=MICROSOFT)
def multi_head_attention(
    query: Value,
    key: Value | None = None,
    value: Value | None = None,
    bias: Value | None = None,
    mask: Value | None = None,
    attention_bias: Value | None = None,
    past_key: Value | None = None,
    past_value: Value | None = None,
    past_sequence_length: Value | None = None,
    cache_indirection: Value | None = None,
    *,
    num_heads: int,
    mask_filter_value: float = -10000.0,
    scale: float = 0.0,
    unidirectional: int = 0,
) -> list[Value]:
    refuse(past_sequence_length=past_sequence_length, cache_indirection=cache_indirection)
    parts: list[Value] = []
    for x in (query, key, value):
        if x is not None and x.rank == 5:  # packed, as (batch, length, heads, 2 or 3, depth)
            count = x.graph.guards.fix(x.shape[3])
            parts += [ops.move_axis(x[:, :, :, i], 2, 1) for i in range(count)]
        elif x is not None:
            parts.append(split_heads(x, num_heads))
    if len(parts) != 3:
        raise ModelError("it needs queries, keys and values")
    if bias is not None:
        biases = ops.split(bias, [num_heads * part.shape[3] for part in parts])
        # Keys and values that come split into heads were projected in an earlier run.
        for i in range(1 if key is not None and key.rank == 4 else 3):
            parts[i] = parts[i] + ops.reshape(biases[i], (num_heads, 1, parts[i].shape[3]))
    q, k, v = parts
    if past_key is not None and past_value is not None:
        k, v = ops.concat([past_key, k], 2), ops.concat([past_value, v], 2)
    return [_attend(q, k, v, mask, attention_bias, unidirectional, mask_filter_value, scale), k, v]


@operator("RotaryEmbedding", domain=MICROSOFT)
def rotary_embedding(
    x: Value,
    positions: Value,
    cos: Value,
    sin: Value,
    *,
    interleaved: int = 0,
    is_packed_batching: int = 0,
    num_heads: int = 0,
    rotary_embedding_dim: int = 0,
    scale: float = 1.0,
) -> Value:
    refuse(is_packed_batching=is_packed_batching, scale=scale != 1)
    if positions.rank < 2:  # that of the first token
        positions = (positions + ops.iota(x.graph, x.shape[-2], positions.dtype))[None]
    turned = rotary_embedding_dim or 2 * x.graph.guards.fix(cos.shape[-1])
    return standard.rotary_embedding(
        x,
        cos,
        sin,
        positions,
        interleaved=interleaved,
        num_heads=num_heads or x.graph.guards.fix(x.shape[-1] // turned),
        rotary_embedding_dim=turned,
    )


def _appended(past: Value | None, new: Value, starts: Value, total: sizes.Size) -> Value:
    """The cache keeps its capacity if that is enough, and grows if not."""
    past = ops.narrow(new, 2, 0, 0) if past is None else past
    grown = ops.pad(past, [(0, sizes.maximum(total - past.shape[2], 0)), (0, 0)])
    return indexing.update_rows(grown, new, starts, 2)


@operator("GroupQueryAttention", domain=MICROSOFT)
def group_query_attention(
    query: Value,
    key: Value | None,
    value: Value | None,
    past_key: Value | None,
    past_value: Value | None,
    last: Value,
    total_length: Value,
    cos: Value | None = None,
    sin: Value | None = None,
    positions: Value | None = None,
    bias: Value | None = None,
    sink: Value | None = None,
    k_scale: Value | None = None,
    v_scale: Value | None = None,
    q_norm: Value | None = None,
    k_norm: Value | None = None,
    query_seqlens: Value | None = None,
    *,
    kv_num_heads: int,
    num_heads: int,
    causal: int = 1,
    do_rotary: int = 0,
    k_quant_type: str = "NONE",
    local_window_size: int = -1,
    qk_norm_epsilon: float = 1e-6,
    qk_output: int = 0,
    rotary_interleaved: int = 0,
    scale: float = 0.0,
    sliding_window_cache: int = 0,
    smooth_softmax: int = 0,
    softcap: float = 0.0,
    v_quant_type: str = "NONE",
) -> list[Value]:
    refuse(k_scale=k_scale, v_scale=v_scale, k_quant_type=k_quant_type, v_quant_type=v_quant_type)
    refuse(query_seqlens=query_seqlens, sliding_window_cache=sliding_window_cache)
    graph, counts = query.graph, [num_heads, kv_num_heads, kv_num_heads]
    if key is None or value is None:
        q, k, v = ops.split(split_heads(query, sum(counts)), counts, 1)
    else:
        q, k, v = map(split_heads, (query, key, value), counts)
    if q_norm is not None and k_norm is not None:
        q = ops.rms_norm(q, q_norm, epsilon=qk_norm_epsilon)
        k = ops.rms_norm(k, k_norm, epsilon=qk_norm_epsilon)

    # A first prompt may be padded at its end, and so be longer than its sequence.
    lengths = per_batch(last) + 1
    starts = ops.maximum(lengths - q.shape[2], 0)
    if do_rotary:
        if cos is None or sin is None:
            raise ModelError("do_rotary needs cos_cache and sin_cache")
        at = starts[:, 0, 0] + ops.iota(graph, q.shape[2]) if positions is None else positions
        q, k = (rotary_embedding(x, at, cos, sin, interleaved=rotary_interleaved) for x in (q, k))
    total = host.size_of(total_length)
    # Checked where the cache is written, which spares attention's inner loop the test.
    room = total if past_key is None else sizes.maximum(total, past_key.shape[2])
    rows = ops.maximum(per_batch(indexing.checked_length(last, room)) + 1 - q.shape[2], 0)
    present = [_appended(past_key, k, rows, total), _appended(past_value, v, rows, total)]
    k, v = (ops.narrow(each, 2, 0, total) for each in present)

    left = local_window_size - 1 if local_window_size > 0 else -1
    masks = [ops.iota(graph, total) < lengths, *band_mask(q, k, starts, left, 0 if causal else -1)]
    masks += [] if bias is None else [ops.narrow(bias, -1, 0, total)]
    if sink is not None or smooth_softmax > 0:  # one more key, whose value is zero
        k, v = (ops.pad(x, [(0, 1), (0, 0)]) for x in (k, v))
        masks = [ops.pad(mask, [(0, 1)], mask.dtype == dtypes.bool_) for mask in masks]
        masks += [] if sink is None else [ops.pad(sink[:, None, None], [(total, 0)])]
    y = ops.attention(q, k, v, *masks, scale=scale or None, softcap=softcap)
    return [merge_heads(y), *present]
