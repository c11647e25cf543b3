"""Finds normalisations, GELU and softmax where an exporter spelled them out."""

import math
from collections.abc import Sequence

from anygpu.compiler.passes.algebra import ADD, DIVIDE, MULTIPLY, SUBTRACT, factors, with_number
from anygpu.ir import dtypes, sizes
from anygpu.ir.graph import Kind, Value
from anygpu.ir.rewrite import origins, rewrite
from anygpu.ops import activations, convolution, elementwise, matrix, norms, reductions, views
from anygpu.ops.elementwise import constant_number
from anygpu.ops.views import unbroadcast

Axes = tuple[int, ...]

# Exporters round the constants of a formula, at worst to float16.
_TOLERANCE = 1e-3


def _mean(value: Value) -> tuple[Value, Axes] | None:
    """`(x, axes)` if `value` is a mean of x, or its sum over the count."""
    parts = factors(value)
    total = parts.single()
    if total is None or total.op is not reductions.REDUCE:
        return None
    x, axes = total.inputs[0], total.attrs["axes"]
    count = {"mean": 1, "sum": sizes.product(x.shape[a] for a in axes)}.get(total.attrs["how"])
    matches = isinstance(count, int) and math.isclose(parts.coefficient * count, 1, rel_tol=1e-6)
    return (x, axes) if matches else None


def _squared(value: Value) -> Value | None:
    value = unbroadcast(value)
    return value.inputs[0] if value.op is MULTIPLY and value.inputs[0] is value.inputs[1] else None


def _uncentred(value: Value, axes: Axes) -> Value | None:
    """x, if `value` is x less its mean."""
    if value.op is SUBTRACT and _mean(value.inputs[1]) == (value.inputs[0], axes):
        return value.inputs[0]
    return None


def _mean_square(value: Value, candidate: Value) -> Axes | None:
    """The axes, if `value` is the mean square of `candidate` over them."""
    if (mean := _mean(value)) and _squared(mean[0]) is candidate:
        return mean[1]
    # Flax writes a variance as max(mean(x²) - mean(x)², 0).
    clipped = with_number(value, elementwise.maximum.op)
    value = unbroadcast(clipped[0] if clipped and clipped[1] == 0 else value)
    if value.op is SUBTRACT and (mean := _mean(value.inputs[0])):
        x, root = _uncentred(candidate, mean[1]), _squared(value.inputs[1])
        if x is not None and root is not None and _squared(mean[0]) is x:
            return mean[1] if _mean(root) == (x, mean[1]) else None
    return None


def _normalisation(value: Value) -> Value | None:
    """d / sqrt(mean(d²) + epsilon), among any other factors."""
    if value.op not in (MULTIPLY, DIVIDE) or value.dtype not in dtypes.FLOATS:
        return None
    parts = factors(value)
    roots = [(x, parts.below) for x in parts.below if x.op is elementwise.sqrt.op]
    for side, exponent in ((parts.above, -0.5), (parts.below, 0.5)):
        powers = [x for x in side if x.op is elementwise.POWER]
        roots += [(x, side) for x in powers if constant_number(x.inputs[1]) == exponent]

    for root, side in roots:
        variance, epsilon = with_number(root.inputs[0], ADD) or (root.inputs[0], 0.0)
        for position, deviation in enumerate(parts.above):
            if (axes := _mean_square(variance, deviation)) is None:
                continue
            x = _uncentred(deviation, axes)
            source = deviation if x is None else x
            with value.graph.origin(origins(root, [source]) + list(value.origin)):
                normal = norms.normalize(source, axes, epsilon=epsilon, center=x is not None)
            parts.above[position] = normal
            side.remove(root)
            return parts.build(value)
    return None


def _distributed_normalisation(value: Value) -> Value | None:
    """TensorFlow's x * scale + (bias - mean(x) * scale)."""
    if value.op is not ADD:
        return None
    for scaled, rest in (value.inputs, value.inputs[::-1]):
        rest = unbroadcast(rest)
        if scaled.op is not MULTIPLY or rest.op is not SUBTRACT:
            continue
        bias, shift = rest.inputs[0], unbroadcast(rest.inputs[1])
        for x, scale in (scaled.inputs, scaled.inputs[::-1]):
            others = [y for y in shift.inputs if unbroadcast(y) is not unbroadcast(scale)]
            if shift.op is MULTIPLY and len(others) == 1 and (mean := _mean(others[0])):
                normal = _normalisation((x - others[0]) * scale) if mean[0] is x else None
                if normal is not None:
                    return views.broadcast_to(normal + bias, value.shape)
    return None


def _gelu(value: Value) -> Value | None:
    """x * (1 + erf(x / sqrt(2))), among any other factors."""
    if value.op is not MULTIPLY:
        return None
    parts = factors(value)
    for position, factor in enumerate(parts.above):
        erf, one = with_number(factor, ADD) or (factor, 0)
        if one != 1 or erf.op is not elementwise.erf.op:
            continue
        argument = factors(erf.inputs[0])
        x = argument.single()
        if x in parts.above and math.isclose(argument.coefficient**2, 0.5, rel_tol=_TOLERANCE):
            if x is None or argument.coefficient < 0:
                continue
            others = [y for y in (*parts.above, *parts.below) if y is not factor]
            with value.graph.origin(origins(value, others)):
                parts.above[position] = activations.gelu(x)
            parts.above.remove(x)
            parts.coefficient *= 2
            return parts.build(value)
    return None


def _shifted_tanh(value: Value) -> Value | None:
    """c + c * tanh(x), as in GELU's approximation. As a sigmoid it is cheaper, and cancels less."""
    found = with_number(value, ADD) if value.op is ADD and value.dtype in dtypes.FLOATS else None
    parts = factors(found[0]) if found else None
    tanh = parts.single() if parts else None
    if not found or not parts or tanh is None or tanh.op is not elementwise.tanh.op:
        return None
    if parts.coefficient != found[1] or not math.isfinite(found[1]):
        return None
    with value.graph.origin(origins(value, tanh.inputs)):
        y = activations.sigmoid(tanh.inputs[0] * 2) * (2 * found[1])
        return views.broadcast_to(y, value.shape)


def _softmax(value: Value) -> Value | None:
    """exp(d) / sum(exp(d)) or d - log(sum(exp(d))), where d is x less its maximum."""
    if value.op not in (DIVIDE, SUBTRACT):
        return None
    left, total, log = value.inputs[0], unbroadcast(value.inputs[1]), value.op is SUBTRACT
    if log and total.op is not elementwise.log.op:
        return None
    total = total.inputs[0] if log else total
    if total.op is not reductions.REDUCE or total.attrs["how"] != "sum":
        return None
    (powers,), axes = total.inputs, total.attrs["axes"]
    if powers.op is not elementwise.exp.op or left is not (powers.inputs[0] if log else powers):
        return None
    (shifted,) = powers.inputs
    if shifted.op is not SUBTRACT:
        return None
    x, peak = shifted.inputs[0], unbroadcast(shifted.inputs[1])
    if peak is not reductions.reduce_max(x, axes, keepdims=True):
        return None
    with value.graph.origin(origins(value, [x])):
        return norms.softmax(x, axes, log=log)


def _is_a_sum_of_products(value: Value) -> bool:
    while value.op.kind is Kind.VIEW or value.op is elementwise.CAST:
        value = value.inputs[0]
    return value.op in (matrix.MATMUL, convolution.CONV)


def _phase(value: Value) -> Value | None:
    """atan(im / re) of a spectrum, which is how exporters spell atan2.

    Whether a silent bin comes out as exactly 0 / 0 depends on the order of its sum. Its phase is 0.
    """
    if value.op is not elementwise.atan2.op or constant_number(value.inputs[1]) != 1:
        return None
    ratio = value.inputs[0]
    if ratio.op is not DIVIDE or not all(map(_is_a_sum_of_products, ratio.inputs)):
        return None
    imaginary, real = (elementwise.equal(x, 0) for x in ratio.inputs)
    return elementwise.where(imaginary & real, 0, value)


def recognise(outputs: Sequence[Value]) -> list[Value]:
    rules = (_normalisation, _distributed_normalisation, _gelu, _shifted_tanh, _softmax, _phase)
    return rewrite(outputs, *rules)
