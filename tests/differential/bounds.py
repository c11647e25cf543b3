"""Carries a bound on the error of each element through a graph.

The bounds hold for any order of summation, with or without fused multiply-adds, and whichever
16-bit values are stored. So they hold for every plan, and none is fitted to a result.
"""

import functools
import math

import numpy as np

from anygpu.ir import dtypes, sizes
from anygpu.ir.graph import Graph, Kind, walk
from anygpu.ir.interpret import interpret
from anygpu.kernels.problem import base_of
from anygpu.ops import attend, norms
from tests.differential import sequences
from tests.differential.rounding import (
    Ball,
    arithmetic,
    distance,
    pointwise,
    spread,
    stored,
    unless,
)

_GRID = 16  # sums of few enough multiples of 1/16 are exact in any order
_MOST_EXACT = 2**22


def _is_on_grid(x):
    return not x.radius.any() and bool((x.wide * _GRID % 1 == 0).all())


def _is_float(x):
    return x.centre.dtype in dtypes.FLOATS


def _finite_part(x):
    """The magnitudes and the radii, which are 0 at the elements that the third result marks."""
    bad = x.unknown | ~np.isfinite(x.wide)
    return np.where(bad, 0, abs(x.wide)), np.where(bad, 0, x.radius), bad


def _sum_error(x, magnitude, count, grid):
    """Twice the usual bound for sums that round to nearest, since the reference errs as well."""
    exact = bool(grid) & (magnitude * grid <= _MOST_EXACT)
    ulp, tiny, _ = arithmetic(x.centre)
    return np.where(exact, 0, (count + 2) * (ulp * magnitude + tiny))


def _fold(fold, how, centre, x):
    """A reduction or a scan, which `fold(array, how)` computes."""
    unknown = fold(x.unknown, "max")
    if not _is_float(x):
        return unless(unknown, np.zeros(centre.shape))
    if how in ("max", "min"):
        return unless(unknown, spread(lambda end: fold(end, how), centre, [x]))
    size, radius, bad = _finite_part(x)
    count, (ulp, tiny, huge) = fold(np.ones(size.shape), "sum"), arithmetic(centre)
    if how == "prod":
        most, peak = fold(size + radius, how), fold(np.maximum(size + radius, 1), how)
        error = most - fold(size, how) + count * (ulp * most + tiny * peak)
        return unless(fold(bad, "max") | (peak > huge / 1e8), error)
    magnitude = fold(size + radius, "sum")
    error = fold(radius, "sum") + _sum_error(x, magnitude, count, _GRID * _is_on_grid(x))
    if how == "mean":
        error = error / count + 4 * ulp * abs(centre) + tiny
    return unless(unknown | (magnitude > huge), np.where(np.isfinite(centre), error, 0))


def _product(multiply, depth, a, b, weights_error=0):
    """Of a function that is linear in both operands. Infinite ones make a result unknown."""
    (x, dx, bad_x), (y, dy, bad_y) = _finite_part(a), _finite_part(b)
    unknown = multiply(bad_x * 1.0, np.ones(y.shape)) + multiply(np.ones(x.shape), bad_y * 1.0) > 0
    if not _is_float(a):
        return unless(unknown, np.zeros(unknown.shape))
    dy = dy + weights_error
    magnitude = multiply(x + dx, y + dy)
    grid = _GRID**2 * (_is_on_grid(a) and _is_on_grid(b) and not np.any(weights_error))
    error = multiply(dx, y + dy) + multiply(x, dy) + _sum_error(a, magnitude, depth, grid)
    return unless(unknown | (magnitude > arithmetic(a.centre).huge), error)


def _softmax(centre, x, axes, log):
    def over(function, array, **initial):
        return function(array, axes, keepdims=True, **initial)

    masked, (ulp, tiny, _) = (x.wide == -np.inf) & ~x.unknown, arithmetic(x.centre)
    size, radius, bad = _finite_part(x)
    # A kernel may scale before it subtracts the peak, and rescale its sum for each new peak.
    shift = over(np.max, radius + 6 * ulp * size, initial=0)
    slack = 2 * shift + 4 * ulp * (4 + math.prod(centre.shape[axis] for axis in axes))
    error = slack + 20 * ulp * abs(centre) if log else centre * np.expm1(slack) + tiny
    unknown = over(np.any, bad & ~masked) | over(np.all, masked)
    return unless(unknown, np.where(masked, 0, error))


def _normalize(x, axes, epsilon, center):
    mean = functools.partial(np.mean, axis=axes, keepdims=True)
    size, radius, bad = _finite_part(x)
    ulp, tiny, huge = arithmetic(x.centre)
    summing = ulp * (math.prod(size.shape[axis] for axis in axes) + 8)
    deviation = x.wide - mean(x.wide) if center else x.wide
    if center:
        radius = radius + mean(radius) + summing * mean(size) + ulp * abs(deviation)
    root = np.sqrt(mean(deviation**2) + epsilon)
    least = root * (1 - summing) - np.sqrt(mean(radius**2))
    error = (abs(deviation) + radius) / least - abs(deviation) / root + tiny
    squares_fit = (least > 1e4 * tiny**0.5) & (root < huge**0.5 / 1e4)
    return unless((mean(bad) > 0) | ~squares_fit, error)


def _attention(storage, q, k, v, *operands, steps, zero_masked, zero_nan):
    def step(op, arguments):
        centre = op.numpy(*(x.centre for x in arguments))
        return Ball(centre, pointwise(op, centre, arguments, {}))

    k = Ball(*(x.swapaxes(-1, -2) for x in k))
    scores = Ball(q.centre @ k.centre, _product(np.matmul, q.centre.shape[-1], q, k))
    scores = attend.run_steps(steps, scores, operands, step)
    centre = norms.SOFTMAX.numpy(scores.wide, (-1,), False)
    radius = _softmax(centre, scores, (-1,), False)
    if zero_masked or zero_nan:
        nowhere = ((scores.centre == -np.inf) & ~scores.unknown).all(-1, keepdims=True)
        centre, radius = np.where(nowhere, 0, centre), np.where(nowhere, 0, radius)
    weights = Ball(centre, radius + _rounding(centre, storage))
    return _product(np.matmul, centre.shape[-1], weights, v)


def _rounding(array, dtype):
    """Of an array that is scaled by some factor near 1, and then rounded."""
    if dtype.itemsize >= 4:
        return 2 * arithmetic(np.empty(0, dtype)).ulp * abs(array)
    return abs(array) * 2.0**-7 if dtype == dtypes.bfloat16 else abs(array) * 2.0**-10 + 2.0**-24


def _arg_reduce(centre, x, how, axes):
    low, high = x.ends() if how == "argmax" else (-end for end in x.ends()[::-1])
    winner = functools.partial(np.take_along_axis, indices=centre, axis=axes[0])
    rivals = (high >= winner(low)) & (x.radius + winner(x.radius) > 0)
    np.put_along_axis(rivals, centre, False, axes[0])
    return unless((rivals | x.unknown).any(axes, keepdims=True), np.zeros(centre.shape))


def _argsort(centre, x):
    """A place is known if the element there is apart from all others, or its row is exact."""
    low, high = (np.take_along_axis(end, centre, -1) for end in x.ends())
    before, after = np.maximum.accumulate(high, -1), np.fmin.accumulate(low[..., ::-1], -1)
    meets = before[..., :-1] >= after[..., ::-1][..., 1:]
    unknown = np.zeros(centre.shape, bool)
    unknown[..., 1:] |= meets
    unknown[..., :-1] |= meets
    unknown = unknown & x.radius.any(-1, keepdims=True) | x.unknown.any(-1, keepdims=True)
    return unless(unknown, np.zeros(centre.shape))


def _scatter(op, centre, base, indices, updates, how, depth):
    matrix = math.prod(centre.shape[:depth]), updates.centre.shape[1]
    base = Ball(*(np.reshape(x, matrix) for x in base))
    radius = _scatter_rows(op, centre.reshape(matrix), base, indices, updates, how)
    return radius.reshape(centre.shape)


def _scatter_rows(op, centre, base, indices, updates, how):
    if indices.unknown.any():
        return np.full(centre.shape, np.inf)
    if how == "replace":  # any of several updates may win
        repeated = np.bincount(indices.centre, minlength=len(centre))[:, None] > 1
        return unless(repeated, op.numpy(base.radius, indices.centre, updates.radius, how, 1))

    def fold(array, how):
        how = {"sum": "add", "prod": "mul"}.get(how, how)
        return op.numpy(array[: len(centre)], indices.centre, array[len(centre) :], how, 1)

    both = Ball(*map(np.concatenate, zip(base, updates, strict=True)))
    return _fold(fold, {"add": "sum", "mul": "prod"}.get(how, how), centre, both)


def _resample(op, x, first, weights, axis):
    def multiply(x, weights):
        return op.numpy(x, first.centre, weights, axis)

    return unless(first.unknown.any(), _product(multiply, weights.centre.shape[2], x, weights))


def _suppression(centre, boxes, *others):
    """Exact if the areas are. One other decision could change all later ones."""
    is_exact = _is_on_grid(boxes) and abs(boxes.wide).max() < 64
    return unless(not is_exact or any(x.radius.any() for x in others), np.zeros(centre.shape))


def _recurrent(centre, storage, inputs, weights, state, extra, lengths, cell, functions):
    """Step by step, through the cell as it is spelled in primitives."""
    graph, radii = Graph(), []
    shapes = inputs.centre.shape[1:], *(x.centre.shape for x in (weights, state, extra))
    leaves = [graph.input(f"x{n}", shape, storage) for n, shape in enumerate(shapes)]
    after = sequences.spelled_cell(cell, functions, *leaves)
    for time, x in enumerate(map(Ball, *inputs)):
        given = dict(zip(leaves, (x, weights, state, extra), strict=True))
        new = _carried([after], given, {}, "model")[after]
        radius = new.radius + distance(new.centre, centre[time])
        radii.append(np.where(time < lengths.centre[:, None], radius, state.radius))
        state = Ball(centre[time], radii[-1])
    return unless(lengths.unknown[:, None], np.array(radii))


def _view(op, operands, attrs):
    if op.name not in ("take", "take_along"):
        attrs = attrs | {"value": 0} if op.name == "pad" else attrs
        return op.numpy(*(x.radius for x in operands), **attrs)
    x, indices = operands
    radius, unknown = op.numpy(x.radius, indices.centre, **attrs), indices.unknown
    if op.name == "take":
        unknown = unknown.reshape(unknown.shape + (1,) * (x.radius.ndim - attrs["axis"] - 1))
    return unless(unknown, radius)


def _radius(op, centre, operands, attrs, storage):
    if op.kind is Kind.LEAF or not centre.size:
        return np.zeros(centre.shape)
    if op.kind is Kind.VIEW:
        return _view(op, operands, attrs)
    if op.kind is Kind.POINTWISE:
        return pointwise(op, centre, operands, attrs)
    match op.name:
        case "reduce" | "cumulative":
            rest = {name: attr for name, attr in attrs.items() if name != "how"}
            return _fold(lambda x, how: op.numpy(x, how, **rest), attrs["how"], centre, *operands)
        case "matmul":
            return _product(np.matmul, operands[0].centre.shape[-1], *operands)
        case "conv":  # a scale that follows it may be folded into weights that are not 16-bit
            weights = operands[1].wide
            folds = _is_float(operands[1]) and storage.itemsize > 2
            folding = _rounding(np.nan_to_num(weights), storage) if folds else 0
            convolve = functools.partial(op.numpy, **attrs)
            return _product(convolve, math.prod(weights.shape[1:]), *operands, 2 * folding)
        case "softmax":
            return _softmax(centre, *operands, **attrs)
        case "normalize":
            return _normalize(*operands, **attrs)
        case "attention":
            return _attention(storage, *operands, **attrs)
        case "arg_reduce":
            return _arg_reduce(centre, *operands, **attrs)
        case "argsort":
            return _argsort(centre, *operands)
        case "scatter":
            return _scatter(op, centre, *operands, **attrs)
        case "resample":
            return _resample(op, *operands, **attrs)
        case "non_max_suppression":
            return _suppression(centre, *operands)
        case "recurrent":
            return _recurrent(centre, storage, *operands, **attrs)
    raise NotImplementedError(f"no bound is known for {op}")


def _operands(value, balls):
    """A product may skip a cast that rounds its operand, as in attention or after dequantising."""
    for x in value.inputs:
        centre, radius = balls[x]
        is_rounded = base_of(x).op.name == "cast" and dtypes.widened(x.dtype) != x.dtype
        if value.op.name in ("matmul", "conv") and is_rounded:
            radius = radius + _rounding(np.nan_to_num(centre), x.dtype)
        yield Ball(centre, radius)


def _concrete(attr, bindings):
    if isinstance(attr, tuple):
        return tuple(_concrete(item, bindings) for item in attr)
    return sizes.evaluate(attr, bindings) if isinstance(attr, sizes.Expr) else attr


def _as_decomposed(value, balls, attrs, precision):
    graph = Graph()
    given = {
        graph.input(f"x{number}", balls[x].centre.shape, x.dtype): balls[x]
        for number, x in enumerate(value.inputs)
    }
    result = value.op.decomposition(*given, **attrs)
    return _carried([result], given, {}, precision)[result].radius


def _carried(outputs, given, bindings, precision):
    """`given` has a ball for each input."""
    order, balls = walk(outputs), {}
    centres = interpret(order, {k: x.centre for k, x in given.items()}, bindings, rounded=False)
    for value, centre in zip(order, centres, strict=True):
        narrowed = precision == "fp16" and value.dtype == dtypes.float32
        storage = dtypes.float16 if narrowed else value.dtype
        attrs = {name: _concrete(attr, bindings) for name, attr in value.attrs.items()}
        if value in given:
            radius = given[value].radius
        elif value.op.name == "grid_sample":
            radius = _as_decomposed(value, balls, attrs, precision)
        else:
            radius = _radius(value.op, centre, [*_operands(value, balls)], attrs, storage)
        ball = Ball(centre, np.broadcast_to(radius, centre.shape))
        if storage in dtypes.FLOATS and value.op.kind is not Kind.VIEW:
            ball = Ball(centre, stored(ball, storage))
        balls[value] = ball
    return balls


def bounds(outputs, given, bindings, precision="model"):
    """A ball for each value, in which a device's result must lie."""
    exact = {value: Ball(array, np.zeros(array.shape)) for value, array in given.items()}
    with np.errstate(all="ignore"):
        return _carried(outputs, exact, bindings, precision)
