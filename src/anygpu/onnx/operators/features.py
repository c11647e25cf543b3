"""Feature extraction for classical machine learning, on numbers."""

import functools
import itertools
import math
from collections.abc import Iterator

import numpy as np

from anygpu import ops
from anygpu.errors import InputError, ModelError
from anygpu.ir import dtypes
from anygpu.ir.graph import Value
from anygpu.onnx.operators.convolution import Ints
from anygpu.onnx.registry import choose, operator
from anygpu.onnx.scores import ML, Floats
from anygpu.ops import views


@operator("ArrayFeatureExtractor", domain=ML)
def array_feature_extractor(x: Value, indices: Value) -> Value:
    return ops.gather(x[None] if x.rank == 1 else x, ops.reshape(indices, [indices.size]), -1)


@operator("Binarizer", domain=ML)
def binarizer(x: Value, *, threshold: float = 0.0) -> Value:
    number = x if x.dtype in dtypes.FLOATS else ops.cast(x, dtypes.float32)
    return ops.cast(number > threshold, x.dtype)


def _per_feature(x: Value, name: str, numbers: Floats) -> Value:
    """One number for all of the last axis, or one for each of its entries."""
    if len(numbers) != 1:
        message = f"it has {len(numbers)} numbers in {name}, but its input is {list(x.shape)}"
        x.graph.guards.require_equal(x.shape[-1], len(numbers), message)
    return x.graph.constant(numbers[0] if len(numbers) == 1 else numbers, x.dtype)


@operator("Scaler", domain=ML)
def scaler(x: Value, *, offset: Floats = (0.0,), scale: Floats = (1.0,)) -> Value:
    x = x if x.dtype == dtypes.float64 else ops.cast(x, dtypes.float32)
    centred = x - _per_feature(x, "offset", offset)
    return ops.cast(centred * _per_feature(x, "scale", scale), dtypes.float32)


@operator("Normalizer", domain=ML)
def normalizer(x: Value, *, norm: str = "MAX") -> Value:
    x = ops.cast(x, dtypes.float32)
    norms = {"MAX": ops.reduce_max, "L1": ops.reduce_l1, "L2": ops.reduce_l2}
    length = choose("norm", norm, norms)(x, -1, keepdims=True)
    return x / ops.where(ops.equal(length, 0), 1, length)


@operator("Imputer", domain=ML)
def imputer(
    x: Value,
    *,
    imputed_value_floats: Floats = (),
    imputed_value_int64s: Ints = (),
    replaced_value_float: float = 0.0,
    replaced_value_int64: int = 0,
) -> Value:
    floats = x.dtype in dtypes.FLOATS
    name = "imputed_value_floats" if floats else "imputed_value_int64s"
    imputed = imputed_value_floats if floats else imputed_value_int64s
    replaced = replaced_value_float if floats else replaced_value_int64
    if not imputed:
        raise ModelError(f"its input is {x.dtype}, so it needs {name}")
    missing = ops.is_nan(x) if math.isnan(replaced) else ops.equal(x, replaced)
    return ops.where(missing, _per_feature(x, name, imputed), x)


@operator("FeatureVectorizer", domain=ML)
def feature_vectorizer(*inputs: Value, inputdimensions: Ints) -> Value:
    """Each input is cut to its number of columns, or filled up with zeros."""
    if len(inputs) != len(inputdimensions):
        raise InputError(f"it has {len(inputs)} inputs, but {len(inputdimensions)} inputdimensions")
    parts = []
    for x, width in zip(inputs, inputdimensions, strict=True):
        rows = ops.cast(views.flatten(x, int(x.rank > 1)), dtypes.float32)
        parts.append(views.pad(rows, [(0, width - x.graph.guards.fix(rows.shape[1]))]))
    return ops.concat(parts, 1)


def _occurrences(x: Value, grams: Value, n: int, skips: int) -> Iterator[Value]:
    """For each gap between the items, how often each row of `grams` occurs in each row of `x`."""
    for gap in range(1, 2 + (skips if n > 1 else 0)):
        if not x.graph.guards.at_most((n - 1) * gap + 1, x.shape[-1]):
            return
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
