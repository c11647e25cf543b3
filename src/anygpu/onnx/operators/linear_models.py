"""Linear models and support vector machines."""

from dataclasses import dataclass

import numpy as np

from anygpu import ops
from anygpu.errors import ModelError
from anygpu.ir import dtypes
from anygpu.ir.dtypes import Array
from anygpu.ir.graph import Value
from anygpu.onnx import scores
from anygpu.onnx.operators.convolution import Ints
from anygpu.onnx.registry import Context, choose, grouped, operator
from anygpu.onnx.scores import ML, Floats, Strings
from anygpu.ops.coupling import couple

_LEAST_PROBABILITY = 1e-7  # of a pair of classes, as in LIBSVM


def _matrix(name: str, numbers: Floats, rows: int) -> Array:
    if rows < 1 or not numbers or len(numbers) % rows:
        raise ModelError(f"its {len(numbers)} {name} do not make {rows} rows")
    return np.array(numbers, np.float32).reshape(rows, -1)


def _vector(x: Value, name: str, numbers: Floats) -> Value:
    """A number for each column of `x`."""
    if len(numbers) != x.shape[1]:
        raise ModelError(f"it needs {x.shape[1]} numbers in {name}, but has {len(numbers)}")
    return x.graph.constant(numbers, dtypes.float32)


def _features(x: Value, count: int) -> Value:
    rows = scores.as_rows(x)
    message = f"it takes {count} features, but its input is {list(x.shape)}"
    x.graph.guards.require_equal(rows.shape[1], count, message)
    return ops.reshape(rows, (rows.shape[0], count))


def _linear(x: Value, coefficients: Floats, rows: int, intercepts: Floats) -> Value:
    weights = _matrix("coefficients", coefficients, rows)
    product = _features(x, weights.shape[1]) @ x.graph.constant(weights.T)
    return product + _vector(product, "intercepts", intercepts) if intercepts else product


@operator("LinearRegressor", domain=ML)
def linear_regressor(
    x: Value,
    *,
    coefficients: Floats,
    intercepts: Floats = (),
    targets: int = 1,
    post_transform: str = "NONE",
    context: Context,
) -> Value:
    result = scores.transformed(_linear(x, coefficients, targets, intercepts), post_transform)
    return scores.as_declared(result, context)


# `multi_class` tells how the model was trained, and `post_transform` all that follows from that.
@operator("LinearClassifier", domain=ML)
def linear_classifier(
    x: Value,
    *,
    coefficients: Floats,
    intercepts: Floats = (),
    classlabels_ints: Ints = (),
    classlabels_strings: Strings = (),
    multi_class: int = 0,
    post_transform: str = "NONE",
    context: Context,
) -> tuple[Value, Value]:
    classes = scores.class_count(classlabels_ints, classlabels_strings)
    rows = len(intercepts)
    if not rows:
        rows = 1 if len(coefficients) == x.graph.guards.fix(x.shape[-1]) else classes
    if classes != max(rows, 2):
        raise ModelError(f"it has {classes} class labels for {rows} rows of coefficients")
    raw = _linear(x, coefficients, rows, intercepts)
    if rows == 1:
        result = scores.both_classes(raw, post_transform, is_probability=True)
    else:
        result = scores.transformed(raw, post_transform)
    winner = scores.best_class(raw)
    return scores.label(winner, classlabels_ints), scores.as_declared(result, context)


@dataclass(frozen=True)
class Machine:
    """Without support vectors, the coefficients apply to the features themselves."""

    coefficients: Floats
    rho: Floats
    support_vectors: Floats = ()
    kernel_type: str = "LINEAR"
    kernel_params: Floats = ()

    def similarities(self, x: Value, count: int) -> Value:
        """The kernel function of each row and each of the `count` support vectors."""
        if len(self.kernel_params) not in (0, 3):
            raise ModelError("its kernel_params must be gamma, coef0 and degree")
        gamma, offset, degree = self.kernel_params or (0, 0, 0)
        vectors = x.graph.constant(_matrix("support_vectors", self.support_vectors, count))
        x = _features(x, x.graph.guards.fix(vectors.shape[1]))
        product = x @ ops.transpose(vectors, (1, 0))
        # Distances do not come from the product, which cancels where features are not scaled.
        kernels = {
            "LINEAR": product,
            "POLY": ops.power(product * gamma + offset, degree),
            "RBF": ops.exp(ops.reduce_sum_square(x[:, None] - vectors, -1) * -gamma),
            "SIGMOID": ops.tanh(product * gamma + offset),
        }
        return choose("kernel_type", self.kernel_type, kernels)

    def duels(self, x: Value, vectors_per_class: Ints) -> Value:
        """For each pair of classes, a number that is positive if the first one wins."""
        classes, count = len(vectors_per_class), sum(vectors_per_class)
        if min(vectors_per_class) < 0 or len(self.coefficients) != (classes - 1) * count:
            raise ModelError(
                f"its {len(self.coefficients)} coefficients do not fit "
                f"the vectors_per_class {list(vectors_per_class)}"
            )
        # A vector has a coefficient against each class but its own.
        against = _matrix("coefficients", self.coefficients, classes - 1).T
        owner = np.repeat(np.arange(classes), vectors_per_class)[:, None]
        first, second = np.triu_indices(classes, 1)
        weights = against[:, second - 1] * (owner == first) + against[:, first] * (owner == second)
        total = self.similarities(x, count) @ x.graph.constant(weights)
        return total + _vector(total, "rho", self.rho)


@operator("SVMRegressor", domain=ML)
@grouped
def svm_regressor(
    x: Value,
    *,
    machine: Machine,
    n_supports: int = 0,
    one_class: int = 0,
    post_transform: str = "NONE",
    context: Context,
) -> Value:
    if n_supports and len(machine.coefficients) != n_supports:
        raise ModelError(
            f"it has {len(machine.coefficients)} coefficients for {n_supports} vectors"
        )
    x = machine.similarities(x, n_supports) if n_supports else x
    result = _linear(x, machine.coefficients, 1, machine.rho[:1])
    if one_class:
        result = ops.cast(result > 0, dtypes.float32) * 2 - 1
    return scores.as_declared(scores.transformed(result, post_transform), context)


def _votes(duels: Value, classes: int) -> Value:
    first, second = (np.eye(classes, dtype=np.float32)[x] for x in np.triu_indices(classes, 1))
    swing = ops.cast(duels > 0, dtypes.float32) @ duels.graph.constant(first - second)
    return swing + duels.graph.constant(second.sum(0))


@operator("SVMClassifier", domain=ML)
@grouped
def svm_classifier(
    x: Value,
    *,
    machine: Machine,
    vectors_per_class: Ints = (),
    prob_a: Floats = (),
    prob_b: Floats = (),
    classlabels_ints: Ints = (),
    classlabels_strings: Strings = (),
    post_transform: str = "NONE",
    context: Context,
) -> tuple[Value, Value]:
    classes = scores.class_count(classlabels_ints, classlabels_strings)
    if classes < 2:
        raise ModelError("it needs at least two classes")
    if not any(vectors_per_class):
        raw = tally = _linear(x, machine.coefficients, classes, machine.rho[:1] * classes)
    elif len(vectors_per_class) != classes:
        raise ModelError(f"it has {len(vectors_per_class)} vectors_per_class for {classes} classes")
    else:
        raw = machine.duels(x, vectors_per_class)
        tally = _votes(raw, classes)
        if prob_a or prob_b:
            pairs = ops.sigmoid(
                -(raw * _vector(raw, "prob_a", prob_a) + _vector(raw, "prob_b", prob_b))
            )
            raw = couple(ops.clip(pairs, _LEAST_PROBABILITY, 1 - _LEAST_PROBABILITY), classes)

    if raw.shape[1] == 1:
        result = scores.both_classes(raw, post_transform, is_probability=post_transform != "NONE")
    else:
        result = scores.transformed(raw, post_transform)
    winner = scores.best_class(tally)
    return scores.label(winner, classlabels_ints), scores.as_declared(result, context)
