"""Maps an index from one shape to another, in arithmetic that 32 bits can compute.

Sums and products may wrap around, since their result is in range again. What is divided must not.
Simplifying a quotient can part the two terms of a remainder, `c*x - c*d*(x // d)`, each of which
may be far larger than the tensor. Such a quotient is left as it is.
"""

import functools

from anygpu.ir import sizes
from anygpu.ir.sizes import Apply, Expr, Index, Shape, Size, Sum

_MOST_INT32 = 2**31 - 1


def _reach(size: Expr) -> Size | None:
    """A bound on its magnitude, free of kernel variables."""
    reaches: dict[Size, Size] = {}
    for part in sizes.in_order([size], lambda part: not part.indexed):
        if isinstance(part, Index) and part.limit is not None:
            reaches[part] = part.limit - 1
        elif isinstance(part, Apply) and part.function is sizes.quotient:
            numerator, divisor = (reaches.get(x, x) for x in part.args)
            reaches[part] = numerator // divisor + (not part.nonnegative)
        elif isinstance(part, Sum):
            reaches[part] = sizes.total(
                abs(c) * sizes.product(reaches.get(atom, atom) for atom in atoms)
                for atoms, c in part.terms.items()
            )
        else:
            return None
    return reaches[size]


def _varying(size: Size) -> Size:
    return size - sizes.by_index(size).get((), 0)


def _numerators(size: Size) -> set[Size]:
    atoms = (atom for atoms in sizes.terms_of(size) for atom in atoms)
    return {_varying(x.args[0]) for x in atoms if isinstance(x, Apply) and x.indexed}


def _unravel(position: Size, shape: Shape) -> Shape:
    def fits(numerator: Size) -> bool:
        if not isinstance(numerator, Sum):
            return True
        reach = _reach(numerator)
        limit = _MOST_INT32 if isinstance(reach, int) else sizes.product(shape)
        return reach is not None and sizes.is_nonnegative(limit - reach)

    def divide(a: Size, b: Size) -> Size:
        simplified, whole = 0 if b == 0 else a // b, _varying(a)
        if sizes.is_nonnegative(whole):  # then no part of it is larger
            return simplified
        is_safe = all(map(fits, _numerators(simplified) - _numerators(a) - {whole}))
        return simplified if is_safe else Apply(sizes.quotient, a, b, nonnegative=False)

    return sizes.unravel(position, shape, divide)


@functools.lru_cache(maxsize=1024)
def reshaped_runs(source: Shape, target: Shape) -> tuple[tuple[slice, slice], ...]:
    """The runs of axes that hold the same elements in both shapes."""
    runs = []
    start = first = 0
    for end in range(1, len(source)):
        count = sizes.product(source[start:end])
        for stop in range(first + 1, len(target)):
            if sizes.product(target[first:stop]) == count:
                runs.append((slice(start, end), slice(first, stop)))
                start, first = end, stop
                break
    return (*runs, (slice(start, None), slice(first, None)))


def reshape_index(index: Shape, source: Shape, target: Shape) -> Shape:
    """Where the element at `index` of a tensor of shape `source` lies in one of shape `target`.

    Runs of axes with equal products are mapped apart, which keeps the arithmetic short.
    """
    result: list[Size] = []
    for own, other in reshaped_runs(source, target):
        result += _unravel(sizes.ravel(index[own], source[own]), target[other])
    return tuple(result)
