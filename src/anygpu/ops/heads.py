"""Attention on sequences whose heads lie side by side, with a key-value cache."""

from collections.abc import Sequence

from anygpu.errors import InputError
from anygpu.ir import dtypes
from anygpu.ir.graph import Operand, Value
from anygpu.ir.sizes import Size
from anygpu.ops import creation, views
from anygpu.ops.attend import attention
from anygpu.ops.elementwise import cast, clip
from anygpu.ops.indexing import update_rows

_LONGEST = 2**30


def split_heads(x: Value, heads: Size) -> Value:
    """(batch, length, heads * depth) as (batch, heads, length, depth). Four axes stay so."""
    if x.rank == 4:
        return x
    if x.rank != 3 or heads == 0:
        raise InputError(f"cannot split {list(x.shape)} into {heads} heads")
    return views.move_axis(views.reshape(x, (*x.shape[:2], heads, x.shape[2] // heads)), 2, 1)


def merge_heads(x: Value) -> Value:
    batch, heads, length, depth = x.shape
    return views.reshape(views.move_axis(x, 1, 2), (batch, length, heads * depth))


def per_batch(lengths: Value) -> Value:
    """One integer a sequence, shaped to broadcast against the scores."""
    if lengths.dtype.itemsize > 4:  # a cast alone would turn a huge length into a small one
        lengths = clip(lengths, max(dtypes.lowest(lengths.dtype), -_LONGEST), _LONGEST)
    return views.reshape(cast(lengths, dtypes.int32), (lengths.size, 1, 1, 1))


def multi_head_attention(
    q: Value,
    k: Value,
    v: Value,
    *masks: Value,
    heads: int,
    key_heads: int | None = None,
    key_starts: Value | None = None,
    key_ends: Value | None = None,
    past: Sequence[Value] | None = None,
    past_lengths: Value | None = None,
    scale: float | None = None,
    causal: bool = False,
    mask_value: float | None = None,
) -> tuple[Value, Value, Value]:
    """`attention` on (batch, length, heads × depth). It gives the result, all keys and all values.

    Those keys and values, and the pair in `past`, are (batch, key heads, length, depth), a form
    that `q`, `k` and `v` may have too. New keys follow the past ones or, given `past_lengths`, are
    written into them at each sequence's length. A sequence sees the keys from its entry in
    `key_starts` up to that in `key_ends`. If there is a `mask_value`, it is added to the scores
    that those or a bool mask would hide.
    """
    q, k, v = split_heads(q, heads), *(split_heads(x, key_heads or heads) for x in (k, v))
    new, rules = k.shape[2], []
    if past_lengths is None:
        if past is not None:
            k, v = (views.concat(pair, 2) for pair in zip(past, (k, v), strict=True))
        end: Operand = k.shape[2]
    elif past is None:
        raise InputError("past_lengths needs past keys and values")
    else:
        k, v = (update_rows(*pair, past_lengths, 2) for pair in zip(past, (k, v), strict=True))
        end = per_batch(past_lengths) + new

    keys = creation.iota(q.graph, k.shape[2])
    if causal:
        rules.append(keys <= creation.iota(q.graph, q.shape[2])[:, None] + end - q.shape[2])
    elif past_lengths is not None:
        rules.append(keys < end)
    if key_starts is not None:
        masks = (*masks, keys >= per_batch(key_starts))
    if key_ends is not None:
        masks = (*masks, keys < per_batch(key_ends))
    if mask_value is not None:
        masks = tuple(
            cast(~mask, dtypes.float32) * mask_value if mask.dtype == dtypes.bool_ else mask
            for mask in masks
        )
    return merge_heads(attention(q, k, v, *masks, *rules, scale=scale)), k, v
