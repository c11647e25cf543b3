"""GroupQueryAttention, of the domain com.microsoft, and the forms of its key-value cache."""

from dataclasses import dataclass

from anygpu import ops
from anygpu.errors import ModelError, UnsupportedError
from anygpu.ir import dtypes, sizes
from anygpu.ir.graph import Value
from anygpu.ir.sizes import Size
from anygpu.onnx import host
from anygpu.onnx.operators import attention as standard
from anygpu.onnx.operators.microsoft import MICROSOFT
from anygpu.onnx.operators.microsoft_attention import rotary_embedding
from anygpu.onnx.registry import choose, operator
from anygpu.ops import attend, indexing, views
from anygpu.ops.heads import merge_heads, per_batch, split_heads
from anygpu.ops.known import known_sizes

_NIBBLE_ZERO = 8


@dataclass(frozen=True)
class _Coding:
    """How a cache holds keys or values: as they are, as int8, or as two nibbles a byte."""

    scale: Value | None = None
    bits: int = 0

    def encode(self, x: Value) -> Value:
        if self.scale is None:
            return x
        codes = ops.quantize(x, self.scale, dtype=dtypes.int8, bits=self.bits)
        if self.bits == 8:
            return codes
        return ops.pack_bits(ops.cast(codes + _NIBBLE_ZERO, dtypes.uint8), 4)

    def decode(self, codes: Value, like: Value) -> Value:
        if self.scale is None:
            return codes
        if self.bits == 4:
            nibbles = ops.narrow(ops.unpack_bits(codes, 4), 3, 0, like.shape[3])
            codes = ops.cast(nibbles, dtypes.int32) - _NIBBLE_ZERO
        return ops.cast(ops.dequantize(codes, self.scale), like.dtype)


def _coding(name: str, kind: str, scale: Value | None, bits: int, x: Value) -> _Coding:
    shapes = {"NONE": None, "PER_TENSOR": (), "PER_CHANNEL": (x.shape[1], 1, x.shape[3])}
    if (shape := choose(f"{name}_quant_type", kind, shapes)) is None:
        return _Coding()
    if scale is None or bits not in (4, 8):
        raise ModelError(f"a quantised cache needs {name}_scale and a kv_cache_bit_width of 4 or 8")
    return _Coding(ops.reshape(scale, shape), bits)


def _appended(past: Value | None, new: Value, starts: Value, total: Size) -> Value:
    """The cache keeps its capacity if that is enough, and grows if not."""
    past = ops.narrow(new, 2, 0, 0) if past is None else past
    if past.dtype != new.dtype:
        raise ModelError(f"its past is {past.dtype}, but its new entries are {new.dtype}")
    grown = ops.pad(past, [(0, sizes.maximum(total - past.shape[2], 0)), (0, 0)])
    return indexing.update_rows(grown, new, starts, 2)


def _all_end_at(last: Value, total: Size) -> bool:
    """Whether every sequence is known to be that long."""
    while last.op in (views.RESHAPE, views.BROADCAST):
        last = last.inputs[0]
    ends = known_sizes(last)
    return ends is not None and ends.size == 1 and last.graph.guards.equal(ends.item() + 1, total)


def _first_rows(x: Value, counts: Value) -> Value:
    """Zeros replace the rest, which may be anything: a NaN would get past a weight of 0."""
    return ops.where(ops.iota(x.graph, x.shape[2])[:, None] < counts, x, 0)


def _evicted(lengths: Value, capacity: Size, window: int) -> Value:
    """How many tokens a sliding cache has dropped. Once full, it drops all but a window."""
    step = capacity - window + 1
    return ops.maximum(lengths - window, 0) / step * step


def _held(length: Size, capacity: Size, window: int) -> Size:
    """How many of a sequence's tokens have not been `_evicted`."""
    step = capacity - window + 1
    return length - sizes.maximum(length - window, 0) // step * step


def _slid(
    past: Value, new: Value, starts: Value, lengths: Value, window: int
) -> tuple[Value, Value]:
    """What the queries see, from the oldest token that a sliding cache holds, and its present."""
    capacity, length = past.shape[2], new.shape[2]
    before, after = (_evicted(x, capacity, window) for x in (starts, lengths))
    seen = _first_rows(_appended(past, new, starts - before, capacity + length), lengths - before)
    rows = ops.iota(past.graph, capacity)[:, None] + (after - before)
    kept = indexing.take_along(seen, ops.minimum(rows, capacity + length - 1), 2)
    return seen, _first_rows(kept, lengths - after)


def _attend(
    q: Value,
    k: Value,
    v: Value,
    masks: list[Value],
    sink: Value | None,
    smooth: bool,
    scale: float | None,
    softcap: float,
    qk_output: int,
) -> tuple[Value, Value | None]:
    """The result, and the scores from before (1) or after (2) softmax. Hidden ones are 0."""
    total, qk = k.shape[2], None
    if sink is not None or smooth:  # one more key, whose value is zero
        k, v = (ops.pad(x, [(0, 1), (0, 0)]) for x in (k, v))
        masks = [ops.pad(mask, [(0, 1)], mask.dtype == dtypes.bool_) for mask in masks]
        masks += [] if sink is None else [ops.pad(sink[:, None, None], [(total, 0)])]
    if choose("qk_output", qk_output, {0: False, 1: True, 2: True}):
        qk = standard.scores(q, k, masks, scale, softcap)
        if qk_output == 2:
            qk = attend.masked_softmax(qk)
        else:
            for mask in masks:
                qk = ops.where(mask, qk, 0) if mask.dtype == dtypes.bool_ else qk
        qk = ops.cast(ops.narrow(qk, 3, 0, total), q.dtype)
    return merge_heads(ops.attention(q, k, v, *masks, scale=scale, softcap=softcap)), qk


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
    query_lengths: Value | None = None,
    *,
    kv_num_heads: int,
    num_heads: int,
    causal: int = 1,
    do_rotary: int = 0,
    k_norm_epsilon: float | None = None,
    k_quant_type: str = "NONE",
    kv_cache_bit_width: int = 0,
    local_window_size: int = -1,
    q_norm_epsilon: float | None = None,
    qk_norm_epsilon: float = 1e-6,
    qk_output: int = 0,
    rotary_interleaved: int = 0,
    scale: float = 0.0,
    sliding_window_cache: int = 0,
    smooth_softmax: int = -1,
    softcap: float = 0.0,
    v_quant_type: str = "NONE",
) -> list[Value | None]:
    pairs = {
        "key and value": (key, value),
        "past_key and past_value": (past_key, past_value),
        "q_norm_weight and k_norm_weight": (q_norm, k_norm),
    }
    for names, pair in pairs.items():
        if pair.count(None) == 1:
            raise ModelError(f"it has only one of {names}")
    if not causal and (local_window_size >= 0 or query_lengths is not None):
        raise ModelError("local_window_size and query_seqlens need causal attention")
    if kv_cache_bit_width and k_quant_type == v_quant_type == "NONE":
        raise ModelError("it has a kv_cache_bit_width, but its cache is not quantised")

    graph, counts = query.graph, [num_heads, kv_num_heads, kv_num_heads]
    if key is None or value is None:
        q, k, v = ops.split(split_heads(query, sum(counts)), counts, 1)
    else:
        q, k, v = map(split_heads, (query, key, value), counts)
    length, total = q.shape[2], host.size_of(total_length)
    # A layer that shares another's cache brings no keys.
    has_keys = not graph.guards.equal(k.shape[2], 0)
    if has_keys:
        graph.guards.require_equal(k.shape[2], length, "it needs a key for each query, or none")
    elif not graph.guards.equal(length, 0):
        held = 0 if past_key is None else past_key.shape[2]
        graph.guards.require_at_most(total, held, "with no new keys, the past must hold them all")
    if q_norm is not None and k_norm is not None:
        q = ops.rms_norm(q, q_norm, epsilon=q_norm_epsilon or qk_norm_epsilon)
        k = ops.rms_norm(k, k_norm, epsilon=k_norm_epsilon or qk_norm_epsilon)

    # A first prompt may be padded at its end, and so be longer than its sequence.
    is_even = query_lengths is None and has_keys and _all_end_at(last, total)
    lengths = per_batch(graph.size_tensor([total - 1], (1,), dtypes.int32) if is_even else last) + 1
    valid: Value | Size = length
    if query_lengths is not None:
        valid = per_batch(indexing.checked_length(query_lengths, length))
    starts = ops.maximum(lengths - valid, 0)

    if do_rotary:
        if cos is None or sin is None:
            raise ModelError("do_rotary needs cos_cache and sin_cache")
        if positions is None:
            positions = starts[:, 0, 0] + ops.iota(graph, length)
        elif query_lengths is None and graph.guards.equal(length, total):
            positions = ops.reshape(positions, (-1,))[:1]  # a first prompt counts up from this
        if isinstance(valid, Value):  # padding may lie beyond the tables
            positions = ops.where(ops.iota(graph, length) < valid[:, 0, 0], positions, 0)
        q = rotary_embedding(q, positions, cos, sin, interleaved=rotary_interleaved)
        if has_keys:
            k = rotary_embedding(k, positions, cos, sin, interleaved=rotary_interleaved)

    codings = [
        _coding("k", k_quant_type, k_scale, kv_cache_bit_width, k),
        _coding("v", v_quant_type, v_scale, kv_cache_bit_width, v),
    ]
    entries = [coding.encode(x) for coding, x in zip(codings, (k, v), strict=True)]
    if isinstance(valid, Value):
        entries = [_first_rows(x, valid) for x in entries]
    caches = list(zip((past_key, past_value), entries, strict=True))

    # The lengths are checked where the cache is written, which spares attention's inner loop.
    if sliding_window_cache:
        if past_key is None or local_window_size <= 0:
            raise ModelError("sliding_window_cache needs a past and a local_window_size")
        if qk_output or not has_keys:
            raise UnsupportedError("sliding_window_cache needs new keys, and has no qk_output")
        capacity, pasts = past_key.shape[2], [(x, new) for x, new in caches if x is not None]
        graph.guards.require_at_most(local_window_size, capacity, "its window exceeds its cache")
        oldest = _evicted(starts, capacity, local_window_size)
        held = _held(total - length, capacity, local_window_size) + length
        if is_even and graph.guards.at_most(length, total) and graph.guards.at_most(held, capacity):
            present = [ops.update_slice(x, new, (0, 0, held - length, 0)) for x, new in pasts]
            seen = [ops.narrow(x, 2, 0, held) for x in present]
        else:
            ends = per_batch(indexing.checked_length(last, total - 1)) + 1
            slid = [_slid(x, new, starts, ends, local_window_size) for x, new in pasts]
            seen, present = [x for x, _ in slid], [x for _, x in slid]
        keys = seen[0].shape[2]
        starts, lengths = starts - oldest, lengths - oldest
        if bias is not None:
            bias = ops.broadcast_to(ops.narrow(bias, -1, 0, total), (*q.shape[:3], total))
            columns = ops.minimum(ops.iota(graph, keys) + oldest, total - 1)
            bias = indexing.take_along(bias, columns, 3)
    elif is_even and past_key is not None and graph.guards.equal(past_key.shape[2] + length, total):
        present = [ops.concat([past, new], 2) for past, new in caches if past is not None]
        seen, keys = list(present), total
    else:
        room = total if past_key is None else sizes.maximum(total, past_key.shape[2])
        rows = ops.maximum(per_batch(indexing.checked_length(last, room)) + 1 - valid, 0)
        present = [_appended(past, new, rows, total) for past, new in caches]
        seen, keys = [ops.narrow(x, 2, 0, total) for x in present], total
        # A buffer has spare rows, and they are read where a sequence ends before `total`.
        is_buffer = past_key is not None and graph.guards.at_most(total, past_key.shape[2])
        if query_lengths is not None or (is_buffer and not graph.guards.equal(q.shape[0], 1)):
            seen[1] = _first_rows(seen[1], lengths)
    k, v = (coding.decode(x, q) for coding, x in zip(codings, seen, strict=True))

    masks = [ops.iota(graph, keys) < (lengths if local_window_size else 0)]
    masks += standard.band_mask(q, k, starts, max(local_window_size - 1, -1), 0 if causal else -1)
    masks += [] if bias is None else [ops.narrow(bias, -1, 0, keys)]
    y, qk = _attend(q, k, v, masks, sink, smooth_softmax > 0, scale or None, softcap, qk_output)
    return [y, *present, qk]
