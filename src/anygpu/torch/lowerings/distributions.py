"""Random numbers of other distributions than the uniform and the normal."""

import math

from anygpu import ops
from anygpu.ir import dtypes
from anygpu.ir.graph import Value
from anygpu.ir.sizes import Size
from anygpu.ops.indexing import take_along
from anygpu.ops.scans import cumulative_max
from anygpu.torch.lowerings.operands import demand, filled, verified
from anygpu.torch.lowerings.ordering import search
from anygpu.torch.lowerings.random import exponential, normal, unit
from anygpu.torch.lowerings.registry import aten, lowering

# Rejection samplers make all their attempts at once. All fail less than once in 10^9 elements.
_GAMMA_ATTEMPTS = 8
_POISSON_ATTEMPTS = 16
_SMALL_RATE, _LARGEST_AT_SMALL_RATE = 10, 40
_SMALLEST_NORMAL = 2.0**-126


def _open_unit(like: Value) -> Value:
    """Uniform, and never 0 or 1."""
    return ops.maximum(unit(like), 2.0**-25)


@lowering(aten.cauchy)
def cauchy(x: Value, median: float = 0, scale: float = 1) -> Value:
    demand(scale > 0 and x.dtype in dtypes.FLOATS, "its scale or its type is not valid")
    return median + scale * ops.tan(math.pi * (_open_unit(x) - 0.5))


@lowering(aten.log_normal)
def log_normal(x: Value, mean: float = 1, deviation: float = 2) -> Value:
    demand(deviation > 0, "its deviation is not positive")
    return ops.exp(normal(x, mean, deviation))


@lowering(aten.geometric)
def geometric(x: Value, chance: float) -> Value:
    demand(0 < chance < 1, f"{chance} is not between 0 and 1")
    return ops.maximum(ops.ceil(ops.log(_open_unit(x)) / math.log1p(-chance)), 1)


@lowering(aten.multinomial)
def multinomial(weights: Value, count: Size, replacement: bool = False) -> Value:
    demand(weights.rank in (1, 2) and weights.dtype in dtypes.FLOATS, "its weights are not valid")
    guards, weights = weights.graph.guards, ops.cast(weights, dtypes.float32)
    guards.require_at_most(1, count, "it must draw something")
    guards.require_at_most(1 if replacement else count, weights.shape[-1], "it has too few choices")
    least, most = (f(weights, -1, keepdims=True) for f in (ops.reduce_min, ops.reduce_max))
    if replacement:
        # A parallel sum may rise by rounding at a weight of 0, which must never be drawn.
        ends = cumulative_max(ops.where(weights > 0, ops.cumulative_sum(weights, -1), 0), -1)
        points = unit(filled(weights, 0, (*weights.shape[:-1], count))) * ends[..., -1:]
        drawn = ops.minimum(search(ends, points, right=True), weights.shape[-1] - 1)
    else:  # the winners of a race of exponential clocks (Efraimidis and Spirakis, 2006)
        drawn = ops.top_k(weights / exponential(weights), count, -1)[1]
    valid = (least >= 0) & (most > 0) & (most < math.inf)
    return verified(drawn, valid, "probabilities must be finite, not negative, and not all 0")


def _first_accepted(candidates: Value, accepted: Value) -> Value:
    first = ops.argmax(ops.cast(accepted, dtypes.int32), -1, keepdims=True)
    return take_along(candidates, ops.cast(first, dtypes.int32), candidates.rank - 1)[..., 0]


def _log_gamma_variate(shape: Value) -> Value:
    """Marsaglia and Tsang, "A simple method for generating gamma variables" (2000)."""
    demand(shape.dtype in dtypes.FLOATS, "it takes floats")
    shape = ops.cast(shape, dtypes.float32)
    d = ops.where(shape < 1, shape + 1, shape)[..., None] - 1 / 3
    z = normal(filled(shape, 0, (*shape.shape, _GAMMA_ATTEMPTS)))
    t = z / ops.sqrt(9 * d)
    log_v = 3 * ops.log1p(t)
    accepted = (t > -1) & (ops.log(_open_unit(z)) < z * z / 2 + d * (log_v - ops.expm1(log_v)))
    drawn = _first_accepted(ops.log(d) + ops.where(accepted, log_v, 0), accepted)
    return drawn + ops.where(shape < 1, ops.log(_open_unit(shape)) / shape, 0)


@lowering(aten._standard_gamma)
def standard_gamma(shape: Value, *_: object) -> Value:
    return ops.cast(ops.maximum(ops.exp(_log_gamma_variate(shape)), _SMALLEST_NORMAL), shape.dtype)


@lowering(aten._sample_dirichlet)
def dirichlet(concentration: Value, *_: object) -> Value:
    shares = ops.softmax(_log_gamma_variate(concentration), -1)
    return ops.cast(ops.clip(shares, _SMALLEST_NORMAL, 1 - 2.0**-24), concentration.dtype)


def _poisson_by_inversion(rate: Value) -> Value:
    k = ops.iota(rate.graph, _LARGEST_AT_SMALL_RATE, dtypes.float32)
    chances = ops.cumulative_prod(ops.where(k > 0, rate[..., None] / k, 1), -1)
    ends = ops.cumulative_sum(chances, -1)
    return ops.reduce_sum(ops.cast(ends < unit(rate)[..., None] * ends[..., -1:], k.dtype), -1)


def _poisson_by_rejection(rate: Value) -> Value:
    """Hörmann's transformed rejection, PTRS (1993)."""
    rate = ops.broadcast_to(rate[..., None], (*rate.shape, _POISSON_ATTEMPTS))
    u, v, b = _open_unit(rate) - 0.5, _open_unit(rate), 0.931 + 2.53 * ops.sqrt(rate)
    a, edge = -0.059 + 0.02483 * b, 0.5 - ops.absolute(u)
    k = ops.floor((2 * a / edge + b) * u + rate + 0.43)
    # Stirling's series, arranged so that the large terms cancel before they are rounded.
    log_chance = (k - rate) - k * ops.log1p((k - rate) / rate) - ops.log(2 * math.pi * k) / 2
    log_chance = ops.where(k > 0, log_chance - (1 / 12 - 1 / (360 * k * k)) / k, -rate)
    hat = (1.1239 + 1.1328 / (b - 3.4)) / (a / (edge * edge) + b)
    accepted = (k >= 0) & (ops.log(v * hat) <= log_chance)
    return _first_accepted(ops.where(accepted, k, ops.floor(rate)), accepted)


@lowering(aten.poisson)
def poisson(rate: Value, *_: object) -> Value:
    demand(rate.dtype in dtypes.FLOATS, "it takes floats")
    mean = ops.cast(rate, dtypes.float32)
    drawn = ops.where(mean < _SMALL_RATE, _poisson_by_inversion(mean), _poisson_by_rejection(mean))
    return ops.cast(verified(drawn, mean >= 0, "a Poisson rate is negative or NaN"), rate.dtype)
