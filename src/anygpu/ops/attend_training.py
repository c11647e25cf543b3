"""Attention with dropout, and attention's gradients, in memory that is linear in the length.

As in FlashAttention (Dao et al., 2022), the weights are computed again from each query's
statistics. Each gradient is then itself a weighted sum, which attention's own kernels compute: for
those of the keys and values, the keys take the part of the queries.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np

from anygpu.ir import dtypes
from anygpu.ir.dtypes import Array
from anygpu.ir.graph import Kind, Op, Value
from anygpu.ops import creation, elementwise, views
from anygpu.ops.attend import (
    FACTOR_DEPTH,
    Result,
    Step,
    attention_with_steps,
    score_steps,
    share_heads,
)
from anygpu.ops.elementwise import cast
from anygpu.ops.matrix import swap_last
from anygpu.ops.random import random_bits
from anygpu.ops.reductions import reduce_sum

_FEWEST_COLUMNS = 8  # that kernels load as one run


def _dropped(x: Array, query: Array, key: Array, threshold: Array, fill: Array) -> Array:
    mixed = (query ^ key) * np.uint32(0x9E3779B1)
    return np.where((mixed ^ mixed >> 15) * np.uint32(0x85EBCA6B) < threshold, fill, x)


# A score's random number mixes one of its query's with one of its key's, since drawing it from the
# generator would take several times as long as all else that is done with it.
_DROP = Step(Op("dropped", Kind.POINTWISE, _dropped), 0, 4)
_ADD = Step(elementwise.add.op, 0, 1)


class _Chain(NamedTuple):
    steps: tuple[Step, ...] = ()
    operands: tuple[Value, ...] = ()

    def then(self, steps: Sequence[Step], operands: Sequence[Value]) -> "_Chain":
        return _Chain((*self.steps, *steps), (*self.operands, *operands))


def _wide(x: Value) -> Value:
    return cast(x, dtypes.widened(x.dtype))


def _side_by_side(a: Value, b: Value, depth: int) -> Value:
    return views.concat([views.pad(x, [(0, depth - x.shape[-1])]) for x in (a, b)], -1)


@dataclass(frozen=True)
class TrainedAttention:
    """Of (..., heads, length, depth). `key` is two uint32, and decides which weights are dropped.

    The masks are those of `attention`.
    """

    q: Value
    k: Value
    v: Value
    masks: Sequence[Value]
    scale: float
    dropout: float = 0
    key: Value | None = None

    def _number(self, number: float) -> Value:
        return creation.scalar(self.q.graph, number, dtypes.widened(self.q.dtype))

    def _shared(self, x: Value) -> Value:
        return share_heads(x, self.q.shape[-3])

    def _drop(self, fill: float) -> _Chain:
        if self.key is None:
            return _Chain()
        queries = random_bits(self.key, (*self.q.shape[:-1], 1))[0]
        keys = random_bits(self.key, (*self.q.shape[:-2], 1, self.k.shape[-2]))[1]
        threshold = creation.scalar(self.q.graph, int(self.dropout * 2**32), dtypes.uint32)
        return _Chain((_DROP,), (queries, keys, threshold, self._number(fill)))

    @cached_property
    def _scores(self) -> _Chain:
        return _Chain().then(*score_steps(self.q, self.masks, self.scale, 0))

    def _statistics(self, q: Value, k: Value, *, has_factors: bool) -> tuple[list[Value], Value]:
        """What turns the scores into the logarithms of the weights, and the factors' mean.

        That mean is also the result times its gradient, but the result has been rounded, and where
        one weight is nearly 1 the gradients are smaller than that error.
        """
        width = q.graph.guards.fix(k.shape[-1])
        unused = views.pad(k, [(0, max(_FEWEST_COLUMNS - width, 0))])[..., :_FEWEST_COLUMNS]
        factors = _Chain()
        if has_factors:
            factors = self._drop(0) if self.key is not None else _Chain((_ADD,), (self._number(0),))
        found = attention_with_steps(
            *(q, k, unused, *factors.then(*self._scores)),
            zero_masked=True,
            result=Result.STATISTICS,
            factor_steps=len(factors.steps),
        )
        peak, logarithm, mean = (found[..., i : i + 1] for i in range(3))
        # Beside a mask of the lowest float, the logarithm would be lost in their sum.
        is_added = any(x.dtype != dtypes.bool_ for x in self.masks)
        return [-peak, -logarithm] if is_added else [-peak - logarithm], mean

    def _sum(
        self, operands: Sequence[Value], shifts: list[Value], *, mean: Value | None, of_keys: bool
    ) -> Value:
        """Weighted by the second products less `mean`, or else by the weights that are kept."""
        (scale, *masks), (number, *others) = self._scores
        # In one tensor, since a kernel may have only eight buffers.
        joined = views.concat([*shifts, *([] if mean is None else [-mean])], -1)
        shifts = [joined[..., i : i + 1] for i in range(len(shifts))]
        factors = None if mean is None else self._drop(0).then([_ADD], [joined[..., -1:]])
        chain = (factors or _Chain()).then([scale], [number])
        chain = chain if factors else chain.then(*self._drop(-np.inf))
        chain = chain.then(masks, others).then([_ADD] * len(shifts), shifts)
        shape = (*self.q.shape[:-1], self.k.shape[-2])
        given = [views.broadcast_to(x, shape) for x in chain.operands]
        q, k, v = operands
        return attention_with_steps(
            *((k, q) if of_keys else (q, k)),
            v,
            chain.steps,
            [*map(swap_last, given)] if of_keys else given,
            zero_masked=True,
            result=Result.SUM,
            factor_steps=len(factors.steps) if factors else 0,
        )

    def result(self) -> Value:
        operands = self.q, self._shared(self.k), self._shared(self.v)
        shifts, _ = self._statistics(*operands[:2], has_factors=False)
        total = self._sum(operands, shifts, mean=None, of_keys=False)
        return _wide(total) * (1 / (1 - self.dropout))

    def _over_shared_heads(self, grad: Value, factor: float) -> Value:
        *batch, heads, length, depth = grad.shape
        own, grad = self.k.shape[-3], _wide(grad) * factor
        if own == heads:
            return grad
        return reduce_sum(views.reshape(grad, (*batch, own, heads // own, length, depth)), -3)

    def gradients(self, grad: Value) -> tuple[Value, Value, Value]:
        """Those of the queries, the keys and the values, given that of the result."""
        q, k, v, kept = self.q, self.k, self.v, 1 / (1 - self.dropout)
        guards, keys = q.graph.guards, self._shared(k)
        depth = -(-max(guards.fix(x.shape[-1]) for x in (q, v)) // FACTOR_DEPTH) * FACTOR_DEPTH
        both = _side_by_side(q, grad, depth), self._shared(_side_by_side(k, v, depth))
        shifts, mean = self._statistics(*both, has_factors=True)
        of_v = self._sum((q, keys, grad), shifts, mean=None, of_keys=True)
        if guards.equal(k.shape[-2], 1):  # the terms would not cancel exactly
            return _wide(q) * 0, _wide(k) * 0, self._over_shared_heads(of_v, kept)
        of_q = self._sum((*both, keys), shifts, mean=mean, of_keys=False)
        of_k = self._sum((*both, q), shifts, mean=mean, of_keys=True)
        return (
            _wide(of_q) * (self.scale * kept),
            self._over_shared_heads(of_k, self.scale * kept),
            self._over_shared_heads(of_v, kept),
        )
