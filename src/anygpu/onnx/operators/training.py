"""Losses and optimisers."""

from collections.abc import Callable, Sequence

from anygpu import ops
from anygpu.errors import ModelError
from anygpu.ir.graph import Value
from anygpu.onnx.registry import choose, operator
from anygpu.ops.indexing import checked_index

TRAINING = "ai.onnx.preview.training"


@operator("NegativeLogLikelihoodLoss")
def negative_log_likelihood(
    x: Value,
    target: Value,
    weights: Value | None = None,
    *,
    ignore_index: int | None = None,
    reduction: str = "mean",
) -> Value:
    counted = ops.full(x.graph, target.shape, True, bool)
    if ignore_index is not None:
        counted = ops.not_equal(target, ignore_index)
    target = checked_index(ops.where(counted, target, 0), x.shape[1], "a class is out of range")
    loss = -ops.squeeze(ops.gather_elements(x, ops.expand_dims(target, 1), 1), 1)
    weight = ops.cast(counted, x.dtype)
    if weights is not None:
        weight = ops.where(counted, ops.gather(weights, target), 0)
    loss = ops.where(counted, loss * weight, 0)
    total = ops.reduce_sum(loss)
    results = {"none": loss, "sum": total, "mean": total / ops.reduce_sum(weight)}
    return choose("reduction", reduction, results)


@operator("SoftmaxCrossEntropyLoss")
def softmax_cross_entropy(
    scores: Value,
    labels: Value,
    weights: Value | None = None,
    *,
    ignore_index: int | None = None,
    reduction: str = "mean",
) -> list[Value]:
    x = ops.softmax(scores, 1, log=True)
    loss = negative_log_likelihood(
        x, labels, weights, ignore_index=ignore_index, reduction=reduction
    )
    return [loss, x]


def _each(
    tensors: Sequence[Value], kinds: int, step: Callable[..., Sequence[Value]]
) -> list[Value]:
    """Inputs and outputs list every tensor of one kind, and then every tensor of the next."""
    count, extra = divmod(len(tensors), kinds)
    if extra:
        raise ModelError(f"it needs {kinds} tensors for each parameter, but has {len(tensors)}")
    results = [step(*tensors[i::count]) for i in range(count)]
    return [value for kind in zip(*results, strict=True) for value in kind]


@operator("Momentum", domain=TRAINING)
def momentum(
    rate: Value,
    count: Value,
    *tensors: Value,
    alpha: float,
    beta: float,
    mode: str,
    norm_coefficient: float,
) -> list[Value]:
    nesterov = choose("mode", mode, {"standard": False, "nesterov": True})

    def step(x: Value, gradient: Value, velocity: Value) -> Sequence[Value]:
        gradient = gradient + norm_coefficient * x
        velocity = alpha * velocity + ops.where(count > 0, beta * gradient, gradient)
        direction = gradient + alpha * velocity if nesterov else velocity
        return x - ops.cast(rate, x.dtype) * direction, velocity

    return _each(tensors, 3, step)


@operator("Adagrad", domain=TRAINING)
def adagrad(
    rate: Value,
    count: Value,
    *tensors: Value,
    decay_factor: float = 0.0,
    epsilon: float = 1e-6,
    norm_coefficient: float = 0.0,
) -> list[Value]:
    rate = rate / (1 + ops.cast(count, rate.dtype) * decay_factor)

    def step(x: Value, gradient: Value, squares: Value) -> Sequence[Value]:
        gradient = gradient + norm_coefficient * x
        squares = squares + gradient * gradient
        return x - ops.cast(rate, x.dtype) * gradient / (ops.sqrt(squares) + epsilon), squares

    return _each(tensors, 3, step)


@operator("Adam", domain=TRAINING)
def adam(
    rate: Value,
    count: Value,
    *tensors: Value,
    alpha: float = 0.9,
    beta: float = 0.999,
    epsilon: float = 1e-6,
    norm_coefficient: float = 0.0,
    norm_coefficient_post: float = 0.0,
) -> list[Value]:
    def step(x: Value, gradient: Value, mean: Value, squares: Value) -> Sequence[Value]:
        gradient = gradient + norm_coefficient * x
        x, mean, squares = ops.adam(
            x, gradient, mean, squares, count, rate=rate, beta1=alpha, beta2=beta, epsilon=epsilon
        )
        return (1 - norm_coefficient_post) * x, mean, squares

    return _each(tensors, 4, step)
