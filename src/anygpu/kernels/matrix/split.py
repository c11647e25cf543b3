"""Splits the depth of a product between workgroups, where its tiles would leave cores idle."""

import functools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

from anygpu.ir import dtypes, sizes
from anygpu.ir.sizes import Shape
from anygpu.kernels.matrix.estimate import Counts, Pace
from anygpu.kernels.matrix.product import Product, Tile, product_of
from anygpu.kernels.problem import Launch, Problem, Stored
from anygpu.kernels.reduce.reduce import Reduction, candidates
from anygpu.kernels.registry import Candidate
from anygpu.ops import views

Build = Callable[[Problem, Product], list[Launch]]

_PARTS = (2, 3, 4, 6, 8, 16, 64)
_SHORTEST_SHARE = 256  # below it, the second pass costs about what the split saves


class Entry(NamedTuple):
    """A tiling of a kernel on the skeleton."""

    name: str
    tile: Tile
    pace: Pace
    registers: int
    build: Build


def _in_parts(problem: Problem, product: Product, parts: int, entry: Entry) -> list[Launch]:
    """One launch multiplies each share of the depth, and another adds them up and finishes."""
    share = sizes.round_up(sizes.ceil_divide(product.depth, parts), entry.tile.k)
    spare, batch = (0, parts * share - product.depth), product.a.shape[:-2]
    a = views.reshape(views.pad(product.a, [spare]), (*batch, product.rows, parts, share))
    b = views.pad(product.b, [spare, (0, 0)])
    b = views.reshape(b, (*batch, parts, share, product.columns))

    def to_partial(index: Shape) -> Shape:
        return (*product.to_anchor(index[1:]), index[0])

    anchor, last = problem.anchor, problem.anchor.rank
    shape, order = (*anchor.shape, parts), (last, *problem.orders[anchor])
    partial = anchor.graph.add(anchor.op, anchor.inputs, anchor.dtype, shape, parts=parts)
    tensor = Stored.dense(dtypes.widened(anchor.dtype), shape, order)
    launches = entry.build(
        replace(problem, root=partial, anchor=partial, path=(), target=tensor),
        Product(views.move_axis(a, -2, 0), views.move_axis(b, -3, 0), to_partial),
    )
    rest = replace(problem, stored={**problem.stored, partial: tensor})
    return launches + next(candidates(rest, Reduction(partial, "sum", (last,), order))).build()


def ranked(problem: Problem, entries: Sequence[Entry]) -> Iterator[Candidate]:
    """Each entry, whole and with the split that suits it best, in the order of their estimates."""
    product = product_of(problem.anchor)
    counts = Counts.of(problem, product)
    splits = [1, *(n for n in _PARTS if counts.depth >= n * _SHORTEST_SHARE)]
    timed = []
    for entry in entries:
        estimate = functools.partial(entry.pace.time, entry.tile, counts)
        whole = functools.partial(entry.build, problem, product)
        timed.append((estimate(1), Candidate(entry.name, whole, True, entry.registers)))
        if (parts := min(splits, key=estimate)) > 1:
            split = functools.partial(_in_parts, problem, product, parts, entry)
            name = f"{entry.name} parts{parts}"
            timed.append(
                (estimate(parts), Candidate(name, split, False, entry.registers, entry.name))
            )
    return (candidate for _, candidate in sorted(timed, key=lambda pair: pair[0]))
