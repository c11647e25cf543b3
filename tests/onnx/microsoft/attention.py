"""Attention, MultiHeadAttention and the encodings of positions."""

import math

import numpy as np

from tests.onnx.cases import Fixed, integers, normal
from tests.onnx.microsoft.fused import FLAGS, OTHER, THIRD, X
from tests.onnx.microsoft.row import Row, plain

WEIGHTS = Fixed(normal(16, 48) / 4), Fixed(normal(48))
PAST = normal(2, 2, 3, 8), normal(2, 2, 3, 8, seed=1)
TABLES = Fixed(np.cos(normal(20, 8))), Fixed(np.sin(normal(20, 8)))
SELF, MULTI_HEAD = "com.microsoft.Attention", "com.microsoft.MultiHeadAttention"


def ints(*items):
    return np.array(items, "int32")


def with_square_mask(x, weights, bias, mask, past, **attributes):
    before, total = past.shape[3], past.shape[3] + x.shape[1]
    rows = mask[:, 0, before:total, :total]
    return plain(SELF, x, weights, bias, rows, past, outputs=2, **attributes)


def with_shared_buffer(x, w, bias, mask, buffer, _, length, past_present_share_buffer=0, **others):
    past = buffer[..., : length[0], :] if past_present_share_buffer else buffer
    y, present = plain(SELF, x, w, bias, mask, past, outputs=2, **others)
    return y, np.concatenate([present, buffer[..., present.shape[3] :, :]], 3)


def as_gpt_neox(x, weights, bias, _, past, *, num_heads, do_rotary=0, rotary_embedding_dim=8):
    q, k, v = np.split(x @ weights + bias, 3, -1)
    if do_rotary:
        half = rotary_embedding_dim // 2
        angles = np.outer(np.arange(20), 1e4 ** (-np.arange(half) / half)).astype("float32")
        tables = np.array([past.shape[3]]), np.cos(angles), np.sin(angles)
        settings = {"num_heads": num_heads, "rotary_embedding_dim": rotary_embedding_dim}
        q, k = (plain("com.microsoft.RotaryEmbedding", y, *tables, **settings)[0] for y in (q, k))
    y, *present = plain(MULTI_HEAD, q, k, v, *[None] * 3, *past, num_heads=num_heads, outputs=3)
    return y, np.stack(present)


def unpacked(*inputs, **attributes):
    parts = [y for x in inputs for y in (np.moveaxis(x, 3, 0) if x.ndim == 5 else [x])]
    return plain(MULTI_HEAD, *(x.reshape(*x.shape[:2], -1) for x in parts), **attributes)


def with_shared_buffers(*inputs, **attributes):
    *others, keys, values, (length,) = inputs
    past = keys[:, :, :length], values[:, :, :length]
    y, *present = plain(MULTI_HEAD, *others, *past, outputs=3, **attributes)
    pairs = zip(present, (keys, values), strict=True)
    return y, *(np.concatenate([new, old[:, :, new.shape[2] :]], 2) for new, old in pairs)


def as_t5(table, queries, keys, *, max_distance, is_bidirectional=0):
    count = len(table) // (1 + is_bidirectional)
    exact = count // 2

    def bucket(ahead):
        distance = abs(ahead) if is_bidirectional else max(-ahead, 0)
        if distance >= exact:
            share = math.log2(distance / exact) / math.log2(max_distance / exact)
            distance = min(exact + int(share * (count - exact)), count - 1)
        return distance + count * (is_bidirectional and ahead > 0)

    buckets = [[bucket(j - i) for j in range(keys.item())] for i in range(queries.item())]
    return [table.reshape(table.shape[::-1])[None, :, np.array(buckets)]]


def multi_head(*inputs, **attributes):
    return Row("MultiHeadAttention", *inputs, num_heads=2, **attributes)


BEAMS = [normal(4, 1, 16, seed=i) for i in range(3)]
BUFFERS = normal(4, 2, 6, 8), normal(4, 2, 6, 8, seed=1)

ROWS = [
    Row("Attention", X, *WEIGHTS, FLAGS, num_heads=2, mask_filter_value=-2.0),
    Row("Attention", X, *WEIGHTS, ints(5, 4, 0, 2), None, normal(1, 2, 5, 5), num_heads=2,
        scale=0.2),
    Row("Attention", X, *WEIGHTS, ints(8, 6), np.stack(PAST), outputs=2, num_heads=2,
        unidirectional=1),
    Row("Attention", X, *WEIGHTS, num_heads=2, qkv_hidden_sizes=[12, 12, 24]),
    Row("Attention", X, WEIGHTS[0], num_heads=2,
        like=lambda x, w, **given: plain(SELF, x, w, np.zeros(48, "float32"), **given)),
    Row("Attention", X, *WEIGHTS, integers(0, 4, 2, 1, 10, 10, dtype="int32"), np.stack(PAST),
        num_heads=2, outputs=2, like=with_square_mask),
    Row("Attention", X[:, :2], *WEIGHTS, None, normal(2, 2, 2, 7, 8), None, ints(3), outputs=2,
        num_heads=2, past_present_share_buffer=1, like=with_shared_buffer),
    Row("Attention", X, *WEIGHTS, None, np.stack(PAST), outputs=2, num_heads=2, do_rotary=1,
        rotary_embedding_dim=4, like=as_gpt_neox),
    multi_head(X, OTHER, THIRD, normal(48), FLAGS, normal(2, 1, 5, 5), outputs=4, scale=0.2,
        mask_filter_value=-2.0),
    multi_head(X, OTHER, THIRD, None, None, None, *PAST, outputs=3, unidirectional=1),
    multi_head(X, *PAST, normal(48)),
    # With more keys than queries, or fewer, the mask is aligned at the first new key.
    multi_head(X[:, :3], OTHER, THIRD, unidirectional=1),
    multi_head(X[:, :1], OTHER, THIRD, unidirectional=1),
    multi_head(X, OTHER[:, :3], THIRD[:, :3], unidirectional=1),
    multi_head(X[:, :3], OTHER, THIRD, None, integers(0, 4, 2, 3, 8, dtype="int32"), None, *PAST,
        outputs=4, unidirectional=1, mask_filter_value=-3.0),
    multi_head(X, OTHER, THIRD, None, ints(5, 3, 0, 5, 10, 0, 5, 10)),
    multi_head(normal(2, 5, 2, 3, 8), like=unpacked),
    multi_head(X, normal(2, 3, 2, 2, 8), like=unpacked),
    multi_head(*BEAMS, None, None, None, *BUFFERS, ints(3), outputs=3, like=with_shared_buffers),
    multi_head(*BEAMS, None, None, None, *BUFFERS, ints(3), integers(0, 2, 2, 2, 6, dtype="int32"),
        outputs=4),
    Row("RotaryEmbedding", normal(2, 3, 32), np.array([4]), *TABLES, scale=2.0),
    Row("RotaryEmbedding", normal(2, 2, 3, 16), integers(0, 20, 2, 3), *TABLES, interleaved=1),
    Row("RotaryEmbedding", normal(1, 23, 48), integers(0, 20, 1, 23), *TABLES, num_heads=2,
        rotary_embedding_dim=16, is_packed_batching=1),
    Row("RotaryEmbedding", normal(2, 3, 32), integers(0, 20, 2, 3), *TABLES, num_heads=2,
        rotary_embedding_dim=6),
    Row("RelativePositionBias", Fixed(normal(32, 3)), np.array(140), np.array(140),
        max_distance=128, is_bidirectional=1, like=as_t5),
    Row("RelativePositionBias", normal(32, 3), np.array([140]), np.array([9]), max_distance=128,
        like=as_t5),
]  # fmt: skip
