"""Feature extraction for classical machine learning, on numbers."""

import functools
import itertools
from collections.abc import Iterator

import numpy as np

from anygpu import ops
from anygpu.errors import ModelError
from anygpu.ir import dtypes
from anygpu.ir.graph import Value
from anygpu.onnx.operators.convolution import Ints
from anygpu.onnx.registry import choose, operator
from anygpu.ops import views

ML = "ai.onnx.ml"


@operator("ArrayFeatureExtractor", domain=ML)
def array_feature_extractor(x: Value, indices: Value) -> Value:
    return ops.gather(x[None] if x.rank == 1 else x, ops.reshape(indices, [indices.size]), -1)


@operator("Binarizer", domain=ML)
def binarizer(x: Value, *, threshold: float = 0.0) -> Value:
    number = x if x.dtype in dtypes.FLOATS else ops.cast(x, dtypes.float32)
    return ops.cast(number > threshold, x.dtype)


def _occurrences(x: Value, grams: Value, n: int, skips: int) -> Iterator[Value]:
    """For each gap between the items, how often each row of `grams` occurs in each row of `x`."""
    for gap in range(1, 2 + (skips if n > 1 else 0)):
        if x.graph.guards.at_most((n - 1) * gap + 1, x.shape[-1]):
            same = ops.equal(views.windows(x, [n], [1], [gap])[..., None, :], grams)
            found = functools.reduce(ops.bitwise_and, (same[..., i] for i in range(n)))
            yield ops.reduce_sum(ops.cast(found, dtypes.float32), -2)


@operator("TfIdfVectorizer")
def tf_idf(
    x: Value,
    *,
    max_gram_length: int,
    max_skip_count: int,
    min_gram_length: int,
    mode: str,
    ngram_counts: Ints,
    ngram_indexes: Ints,
    pool_int64s: Ints,
    weights: tuple[float, ...] = (),
) -> Value:
    graph, x, counts = x.graph, ops.cast(x, dtypes.int64), []
    for n, (start, stop) in enumerate(itertools.pairwise([*ngram_counts, len(pool_int64s)]), 1):
        if (stop - start) % n:
            raise ModelError(f"its pool has {stop - start} items for n-grams of length {n}")
        grams = graph.constant(np.reshape(pool_int64s[start:stop], (-1, n)), dtypes.int64)
        wanted = start < stop and min_gram_length <= n <= max_gram_length
        found = _occurrences(x, grams, n, max_skip_count) if wanted else ()
        counts.append(sum(found, ops.full(graph, (*x.shape[:-1], grams.shape[0]), 0)))
    tf = ops.concat(counts, -1)
    indices = ops.broadcast_to(graph.constant(ngram_indexes), tf.shape)
    zeros = ops.full(graph, (*x.shape[:-1], max(ngram_indexes) + 1), 0)
    tf = ops.scatter_elements(zeros, indices, tf, -1, reduction="add")
    # The weights follow the output's order, as they do in ONNX Runtime.
    weight = graph.constant(weights or 1, dtypes.float32)
    return choose(
        "mode", mode, {"TF": tf, "IDF": ops.minimum(tf, 1) * weight, "TFIDF": tf * weight}
    )
