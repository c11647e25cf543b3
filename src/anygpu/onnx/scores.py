"""What the classical models share: their rows of features, and how scores become results.

Where the specification is silent, as on classifiers with one score for two classes, this follows
ONNX Runtime, which exporters test against.
"""

import math
from collections.abc import Callable, Sequence

import numpy as np
import onnx_ir

from anygpu import ops
from anygpu.errors import InputError, ModelError
from anygpu.ir import dtypes
from anygpu.ir.dtypes import DType
from anygpu.ir.graph import Value
from anygpu.onnx.registry import Context, choose
from anygpu.ops.indexing import TAKE, take
from anygpu.ops.reductions import first_largest

ML = "ai.onnx.ml"

Floats = tuple[float, ...]
Strings = tuple[str, ...]


def needs_float32(node: onnx_ir.Node) -> bool:
    """Whether this is, or holds, a model for which float16 is not safe, nor for its features.

    A rounded feature takes another branch of a tree, and raw features often exceed the range.
    """
    graphs = (x.as_graph() for x in node.attributes.values() if x.type is x.type.GRAPH)
    return any(
        x.domain == ML and x.op_type.startswith(("TreeEnsemble", "SVM", "Linear"))
        for x in (node, *(inner for graph in graphs for inner in graph.all_nodes()))
    )


def as_rows(x: Value, dtype: DType = dtypes.float32) -> Value:
    if x.rank not in (1, 2):
        raise InputError(f"its input must be a row or a matrix of rows, but is {list(x.shape)}")
    return ops.cast(x[None] if x.rank == 1 else x, dtype)


def _softmax_of_nonzero(scores: Value) -> Value:
    return ops.softmax(ops.where(ops.absolute(scores) <= 1e-7, -math.inf, scores))


def _probit(p: Value) -> Value:
    """By Winitzki's approximation of the inverse error function, as in ONNX's reference."""
    shape, logarithm = 0.147, ops.log(4 * p * (1 - p))
    middle, product = 2 / (math.pi * shape) + logarithm / 2, -logarithm / shape
    # Near the centre the root is close to `middle`, and their difference would cancel.
    root = ops.sqrt(middle * middle + product)
    square = ops.where(middle > 0, product / (root + middle), root - middle)
    return ops.sign(p - 0.5) * ops.sqrt(2 * ops.absolute(square))


# In the order in which TreeEnsemble numbers them.
TRANSFORMS: dict[str, Callable[[Value], Value]] = {
    "NONE": ops.identity,
    "SOFTMAX": ops.softmax,
    "LOGISTIC": ops.sigmoid,
    "SOFTMAX_ZERO": _softmax_of_nonzero,
    "PROBIT": _probit,
}


def transformed(scores: Value, post_transform: str) -> Value:
    """Only PROBIT applies to a single column."""
    transform = choose("post_transform", post_transform, TRANSFORMS)
    return scores if scores.shape[1] == 1 and post_transform != "PROBIT" else transform(scores)


def both_classes(score: Value, post_transform: str, *, is_probability: bool) -> Value:
    """The scores of two classes, from a column with those of the second."""
    choose("post_transform", post_transform, TRANSFORMS)
    other = 1 - score if is_probability and post_transform != "LOGISTIC" else -score
    scores = ops.concat([other, score], 1)
    return scores if "SOFTMAX" in post_transform else transformed(scores, post_transform)


def as_declared(scores: Value, context: Context) -> Value:
    """Scores are float32, but skl2onnx declares them as float64 where the input is."""
    wide = context.declared[-1] is onnx_ir.DataType.DOUBLE
    return ops.cast(scores, dtypes.float64 if wide else dtypes.float32)


def class_count(integers: Sequence[int], strings: Strings) -> int:
    if bool(integers) == bool(strings):
        raise ModelError("it needs class labels, as either integers or strings")
    return len(integers or strings)


def best_class(scores: Value, threshold: float = 0) -> Value:
    """The winner's number. A single column is for the second class, which must pass `threshold`."""
    if scores.shape[1] == 1:
        return ops.cast(scores[:, 0] > threshold, dtypes.int32)
    return first_largest(scores, 1)


def label(winner: Value, integers: Sequence[int]) -> Value:
    """With strings for labels, the winner's number stands in until the host looks it up."""
    if not integers:
        return winner
    return take(winner.graph.constant(np.array(integers, np.int64)), winner, 0)


def winner_of(label: Value) -> Value:
    return label.inputs[1] if label.op is TAKE else label
