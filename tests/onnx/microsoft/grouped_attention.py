"""GroupQueryAttention."""

import numpy as np

from tests.onnx.cases import integers, normal, uniform
from tests.onnx.microsoft.attention import TABLES, ints
from tests.onnx.microsoft.row import NEW, Row, plain

OPTIONAL = (
    "cos",
    "sin",
    "positions",
    "bias",
    "sink",
    "k_scale",
    "v_scale",
    "q_norm",
    "k_norm",
    "valid",
)


def grouped(length, capacity, totals, *, keys=None, packed=False, outputs=3, **settings):
    """Four heads of 16 share two. `totals` has each sequence's length after this step."""
    batch, keys = len(totals), length if keys is None else keys
    shapes = (batch, length, 64), (batch, keys, 32), (batch, keys, 32)
    parts = [normal(*shape, seed=i) for i, shape in enumerate(shapes)]
    parts = [np.concatenate(parts, 2), None, None] if packed else parts

    past = [None, None]
    if capacity is not None:
        bits = settings.get("kv_cache_bit_width")
        before = np.subtract(totals, settings.get("valid", keys)).reshape(-1, 1, 1, 1)
        for i in range(2):
            shape = batch, 2, capacity, 8 if bits == 4 else 16
            codes = integers(0, 256, *shape, dtype="uint8" if bits == 4 else "int8", seed=i)
            past[i] = codes if bits else normal(*shape, seed=i)
            past[i] *= np.arange(capacity)[:, None] < before

    if settings.get("do_rotary"):
        settings["cos"], settings["sin"] = TABLES
    optional = [settings.pop(name, None) for name in OPTIONAL]
    while optional and optional[-1] is None:
        optional.pop()
    inputs = *parts, *past, ints(*totals) - 1, np.array(max(totals), "int32"), *optional
    return Row(
        "GroupQueryAttention", *inputs, outputs=outputs, num_heads=4, kv_num_heads=2, **settings
    )


def normed_first(q, k, *others, qk_norm_epsilon=1e-6, **attributes):
    *others, q_norm, k_norm = others

    def norm(x, weights, name):
        heads = x.reshape(*x.shape[:2], -1, 16)
        squares = (heads**2).mean(-1, keepdims=True) + attributes.pop(name, qk_norm_epsilon)
        return (heads / np.sqrt(squares) * weights).reshape(x.shape)

    q, k = norm(q, q_norm, "q_norm_epsilon"), norm(k, k_norm, "k_norm_epsilon")
    return plain("com.microsoft.GroupQueryAttention", q, k, *others[:7], outputs=3, **attributes)


def normed(**epsilons):
    weights = {"q_norm": normal(16), "k_norm": normal(16, seed=1)}
    return grouped(1, 4, [5], do_rotary=1, like=normed_first, **weights, **epsilons)


def quantised(length, capacity, totals, bits, kind, **settings):
    shape, most = (1,) if kind == "PER_TENSOR" else (1, 2, 1, 16), 4 / 2**bits
    scales = {name: uniform(most / 2, most, *shape, seed=i) for i, name in enumerate(OPTIONAL[5:7])}
    kinds = {"k_quant_type": kind, "v_quant_type": kind, "kv_cache_bit_width": bits}
    return grouped(length, capacity, totals, **scales, **kinds, **settings)


def leading(queries, rows):
    """For each sequence, so many of the results, and so many rows of its caches."""

    def cut(outputs):
        y, *caches = outputs
        parts = [x[:count] for x, count in zip(y, queries, strict=True)]
        return parts + [x[:, :n] for cache in caches for x, n in zip(cache, rows, strict=True)]

    return cut


SLIDING = {"sliding_window_cache": 1, "local_window_size": 3, "since": NEW}

ROWS = [
    grouped(5, 0, [5, 5], do_rotary=1, packed=True),
    grouped(1, 9, [7, 4], do_rotary=1, rotary_interleaved=1, local_window_size=3),
    grouped(3, 4, [7], bias=normal(1, 4, 3, 7), sink=normal(4), softcap=3.0),
    grouped(4, None, [4, 2], scale=0.4, smooth_softmax=1),
    grouped(4, 6, [4, 3], causal=0, since=NEW),
    grouped(3, 4, [7], local_window_size=0, since=NEW),
    # A first prompt counts up from the first position; later steps take each as it is.
    grouped(4, 0, [4, 4], do_rotary=1, positions=np.array([[5, 9, 2, 7], [1, 0, 3, 3]])),
    grouped(4, 2, [6], do_rotary=1, positions=np.array([[5, 9, 2, 7]])),
    grouped(3, 7, [7], keys=0, do_rotary=1),
    grouped(3, 5, [3, 3], keys=0, do_rotary=1),
    grouped(3, 4, [7], outputs=4, qk_output=1, bias=normal(1, 1, 3, 7), softcap=3.0,
        local_window_size=4),
    grouped(1, 9, [7, 4], outputs=4, qk_output=2, sink=normal(4)),
    normed(qk_norm_epsilon=0.5, q_norm_epsilon=0.1),
    normed(k_norm_epsilon=0.1),
    quantised(3, 4, [7], 8, "PER_TENSOR", do_rotary=1),
    quantised(1, 9, [7, 4], 4, "PER_CHANNEL"),
    grouped(4, 12, [7, 2, 5], valid=ints(4, 2, 0), do_rotary=1, local_window_size=4, since=NEW,
        specified=leading([4, 2, 0], [7, 2, 5])),
    # A cache of 5 with a window of 3 drops three tokens at once: at 6, 9, 12 and so on.
    grouped(1, 5, [2, 5, 6, 11, 12], do_rotary=1, bias=normal(5, 1, 1, 12), **SLIDING,
        specified=leading([1] * 5, [2, 5, 3, 5, 3])),
    grouped(7, 3, [7, 7], **SLIDING),
    grouped(4, 5, [13, 6], valid=ints(4, 1), **SLIDING, specified=leading([4, 1], [4, 3])),
    quantised(4, 3, [9], 8, "PER_CHANNEL", **SLIDING),
]  # fmt: skip
