"""Attention, MultiHeadAttention and the encodings of positions, from the domain com.microsoft."""

from collections.abc import Sequence
from dataclasses import dataclass

import ml_dtypes
import numpy as np

from anygpu import ops
from anygpu.errors import InputError, ModelError, UnsupportedError
from anygpu.ir import dtypes
from anygpu.ir.graph import Value
from anygpu.ir.sizes import Size
from anygpu.onnx import host
from anygpu.onnx.operators import attention as standard
from anygpu.onnx.operators.microsoft import MICROSOFT, plus
from anygpu.onnx.registry import grouped, operator
from anygpu.ops import indexing
from anygpu.ops.heads import merge_heads, per_batch, split_heads

_ROTARY_BASE = 10000.0
_LONGEST_DISTANCE = 2**20  # RelativePositionBias has a table with an entry for each


def _visible(mask: Value, q: Value, k: Value) -> Value:
    """Which keys a mask allows. It may hold flags, lengths, or ends followed by starts."""
    batch, guards, keys = q.shape[0], q.graph.guards, ops.iota(q.graph, k.shape[2])
    if mask.rank == 1 and guards.equal(mask.size, batch):
        return keys < per_batch(mask)
    if mask.rank == 1 and guards.equal(mask.size, 2 * batch):
        return (keys < per_batch(mask[:batch])) & (keys >= per_batch(mask[batch:]))
    if mask.rank == 1 and guards.equal(mask.size, 3 * batch + 2):  # lengths, then offsets
        return keys < per_batch(mask[:batch])
    if mask.rank == 4:  # a square for the longest sequence
        rows = ops.narrow(mask, 2, k.shape[2] - q.shape[2], q.shape[2])
        return ops.narrow(rows, 3, 0, k.shape[2]) > 0
    if mask.rank not in (2, 3):
        raise InputError(f"a mask of {list(mask.shape)} does not fit a batch of {batch}")
    return ops.expand_dims(mask > 0, (1, 2) if mask.rank == 2 else 1)


@dataclass(frozen=True, kw_only=True)
class Scoring:
    """The attributes of Attention, QAttention and MultiHeadAttention."""

    num_heads: int
    mask_filter_value: float = -10000.0
    scale: float = 0.0
    unidirectional: int = 0

    def attend(
        self, q: Value, k: Value, v: Value, mask: Value | None, bias: Value | None, past: Size
    ) -> tuple[Value, Value]:
        """The result, and the scores. The first `past` keys are those of earlier runs."""
        masks, causal = [] if bias is None else [bias], []
        if mask is not None:
            masks.append(ops.cast(~_visible(mask, q, k), dtypes.float32) * self.mask_filter_value)
        if self.unidirectional:
            queries = ops.iota(q.graph, q.shape[2])[:, None]
            causal = [ops.iota(q.graph, k.shape[2]) <= queries + past]
            if not q.graph.guards.at_most(k.shape[2], past + q.shape[2]):
                # ONNX Runtime never masks the last query, however many keys there are.
                causal[0] |= queries >= q.shape[2] - 1
        y = ops.attention(q, k, v, *masks, *causal, scale=self.scale or None)
        scores = ops.cast(standard.scores(q, k, masks, self.scale or None), q.dtype)
        if causal:
            lowest = ml_dtypes.finfo(q.dtype).min  # type: ignore[no-untyped-call]
            scores = ops.where(causal[0], scores, float(lowest))
        return merge_heads(y), scores

    def split(self, projected: Value, widths: Sequence[int] = ()) -> list[Value]:
        """The queries, keys and values that lie side by side."""
        parts = ops.split(projected, widths or [projected.shape[-1] // 3] * 3, -1)
        return [split_heads(part, self.num_heads) for part in parts]

    def attend_to_self(
        self, qkv: Sequence[Value], past: Value | None, mask: Value | None, bias: Value | None
    ) -> list[Value | None]:
        """The result and the present. That and `past` are keys stacked on values."""
        q, k, v = qkv
        if past is not None:
            k, v = ops.concat([past[0], k], 2), ops.concat([past[1], v], 2)
        y, _ = self.attend(q, k, v, mask, bias, k.shape[2] - q.shape[2])
        return [y, ops.stack([k, v]) if k.shape[3] == v.shape[3] else None]


def _rotated(x: Value, start: Size, width: int) -> Value:
    """GPT-NeoX's rotary embedding, of the first `width` channels."""
    rates = x.graph.table(_ROTARY_BASE ** (-np.arange(0, width, 2) / width), dtypes.float32)
    angles = ops.cast(ops.iota(x.graph, x.shape[2]) + start, dtypes.float32)[:, None] * rates
    return ops.rotary_embedding(x, *(ops.cast(f(angles), x.dtype) for f in (ops.cos, ops.sin)))


@operator("Attention", domain=MICROSOFT)
@grouped
def attention(
    x: Value,
    weights: Value,
    bias: Value | None = None,
    mask: Value | None = None,
    past: Value | None = None,
    attention_bias: Value | None = None,
    past_length: Value | None = None,
    *,
    how: Scoring,
    do_rotary: int = 0,
    past_present_share_buffer: int = 0,
    qkv_hidden_sizes: Sequence[int] = (),
    rotary_embedding_dim: int = 0,
) -> list[Value | None]:
    q, k, v = how.split(plus(x @ weights, bias), qkv_hidden_sizes)
    buffer = past if past_present_share_buffer else None
    if buffer is not None:
        if past_length is None:
            raise ModelError("past_present_share_buffer needs past_sequence_length")
        past = ops.narrow(buffer, 3, 0, host.size_of(past_length))
    start = 0 if past is None else past.shape[3]
    if do_rotary:
        width = rotary_embedding_dim or x.graph.guards.fix(q.shape[3])
        q, k = _rotated(q, start, width), _rotated(k, start, width)
    y, present = how.attend_to_self([q, k, v], past, mask, attention_bias)
    if buffer is not None:
        present = indexing.update_slice(buffer, ops.stack([k, v]), [0, 0, 0, start, 0])
    return [y, present]


def _along_beams(past: Value, beams: Value) -> Value:
    """`beams` is (batch, beam, token): the beam whose entry holds each token of each beam."""
    batch, width, _ = beams.shape
    past.graph.guards.require_equal(
        batch * width, past.shape[0], f"cache_indirection {list(beams.shape)} does not fit the past"
    )
    own = indexing.checked_index(ops.narrow(beams, 2, 0, past.shape[2]), width)
    entries = own + ops.iota(past.graph, batch)[:, None, None] * width
    return indexing.take_along(past, ops.reshape(entries, (past.shape[0], 1, past.shape[2], 1)), 0)


def _extended(
    past: Value, new: Value, length: Value | None, beams: Value | None
) -> tuple[Value, Value]:
    """What the queries see, and the present. Given its `length`, the past has room to spare."""
    if length is None:
        return (joined := ops.concat([past, new], 2)), joined
    start = host.size_of(length)
    filled = ops.narrow(past, 2, 0, start)
    seen = ops.concat([filled if beams is None else _along_beams(filled, beams), new], 2)
    return seen, indexing.update_slice(past, new, [0, 0, start, 0])


@operator("MultiHeadAttention", domain=MICROSOFT)
@grouped
def multi_head_attention(
    query: Value,
    key: Value | None = None,
    value: Value | None = None,
    bias: Value | None = None,
    mask: Value | None = None,
    attention_bias: Value | None = None,
    past_key: Value | None = None,
    past_value: Value | None = None,
    past_length: Value | None = None,
    beams: Value | None = None,
    *,
    how: Scoring,
) -> list[Value]:
    parts: list[Value] = []
    for x in (query, key, value):
        if x is not None and x.rank == 5:  # packed, as (batch, length, heads, 2 or 3, depth)
            count = x.graph.guards.fix(x.shape[3])
            parts += [ops.move_axis(x[:, :, :, i], 2, 1) for i in range(count)]
        elif x is not None:
            parts.append(split_heads(x, how.num_heads))
    if len(parts) != 3:
        raise ModelError("it needs queries, keys and values")
    if bias is not None:
        biases = ops.split(bias, [how.num_heads * part.shape[3] for part in parts])
        # Keys and values that come split into heads were projected in an earlier run.
        for i in range(1 if key is not None and key.rank == 4 else 3):
            parts[i] = parts[i] + ops.reshape(biases[i], (how.num_heads, 1, parts[i].shape[3]))
    q, k, v = parts
    new, present_key, present_value = k.shape[2], k, v
    if past_key is not None and past_value is not None:
        if beams is not None and past_length is None:
            raise ModelError("cache_indirection needs past_sequence_length")
        k, present_key = _extended(past_key, k, past_length, beams)
        v, present_value = _extended(past_value, v, past_length, beams)
    elif past_key is not None or past_value is not None:
        raise ModelError("it has only one of past_key and past_value")
    y, scores = how.attend(q, k, v, mask, attention_bias, k.shape[2] - new)
    return [y, present_key, present_value, scores]


@operator("RotaryEmbedding", domain=MICROSOFT)
def rotary_embedding(
    x: Value,
    positions: Value,
    cos: Value,
    sin: Value,
    *,
    interleaved: int = 0,
    is_packed_batching: int = 0,  # only lets a row be longer than the tables, as any may here
    num_heads: int = 0,
    rotary_embedding_dim: int = 0,
    scale: float = 1.0,  # the schema gives it no meaning, and ONNX Runtime applies it to nothing
) -> Value:
    if positions.rank < 2:  # that of the first token
        positions = (positions + ops.iota(x.graph, x.shape[-2], positions.dtype))[None]
    width = x.graph.guards.fix(cos.shape[-1])
    turned = rotary_embedding_dim or 2 * width
    if turned < 2 * width:  # ONNX Runtime takes a wider table's memory for rows of that length
        rows = cos.shape[0]
        cos, sin = (
            ops.reshape(ops.reshape(table, (-1,))[: rows * (turned // 2)], (rows, turned // 2))
            for table in (cos, sin)
        )
    return standard.rotary_embedding(
        x,
        cos,
        sin,
        positions,
        interleaved=interleaved,
        num_heads=num_heads or x.graph.guards.fix(x.shape[-1] // turned),
        rotary_embedding_dim=turned,
    )


def _buckets(count: int, max_distance: int) -> list[int]:
    """T5's bucket for each distance. Half of them are exact, and the rest grow geometrically."""
    exact = count // 2
    if not 0 < exact < max_distance:
        raise ModelError(f"its max_distance of {max_distance} does not fit {count} buckets a side")
    if max_distance > _LONGEST_DISTANCE:
        raise UnsupportedError(f"its max_distance is over {_LONGEST_DISTANCE:,}")
    shares = np.log(np.arange(exact, max_distance + 1) / exact) / np.log(max_distance / exact)
    far = exact + np.round(shares * (count - exact), 9).astype(int)  # an edge is a whole number
    return [*range(exact), *np.minimum(far, count - 1).tolist()]


@operator("RelativePositionBias", domain=MICROSOFT)
def relative_position_bias(
    table: Value,
    query_length: Value,
    key_length: Value,
    *,
    max_distance: int,
    is_bidirectional: int = 0,
) -> Value:
    """The table's shape says (buckets, heads), but its memory holds (heads, buckets)."""
    graph, (count, heads) = table.graph, table.shape
    a_side = graph.guards.fix(count) // (2 if is_bidirectional else 1)
    behind = _buckets(a_side, max_distance)
    ahead = [a_side + x if is_bidirectional else 0 for x in behind[1:]]
    queries, keys = (ops.iota(graph, host.size_of(x)) for x in (query_length, key_length))
    at = ops.clip(keys - queries[:, None], -max_distance, max_distance) + max_distance
    buckets = graph.table(behind[::-1] + ahead, dtypes.int32)
    by_distance = indexing.take(ops.reshape(table, (heads, count)), buckets, 1)
    return indexing.take(by_distance, at, 1)[None]
