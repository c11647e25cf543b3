"""Symbolic integers, for tensor sizes and for the index arithmetic of kernels.

An expression is a polynomial in normal form, so equal polynomials compare equal. Its atoms are
symbols and applications of floor division, minimum, maximum or a host function. The remainder
`a % b` is kept as `a - b * (a // b)`, which lets an index that one reshape takes apart and the
next one puts together cancel with no rule of its own.

`==` is structural. To ask whether two sizes are equal for the inputs at hand, use `Guards`.
"""

from __future__ import annotations

import itertools
import math
import zlib
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, TypeAlias

_serials = itertools.count()


class Expr:
    """An integer that is not known while the graph is built."""

    terms: Terms
    symbols: frozenset[Symbol]
    indexed: bool  # whether it varies between the threads of a kernel
    order: int  # a digest that sorts atoms alike in every process, so that shaders stay cached

    def __add__(self, other: Size) -> Size:
        if not isinstance(other, int | Expr):
            return NotImplemented
        return total((self, other)) if isinstance(other, Expr) or other else self

    def __mul__(self, other: Size) -> Size:
        if not isinstance(other, int | Expr):
            return NotImplemented
        terms: Terms = {}
        for (left, a), (right, b) in itertools.product(self.terms.items(), terms_of(other).items()):
            atoms = tuple(sorted(left + right, key=_atom_order)) if right else left
            terms[atoms] = terms.get(atoms, 0) + a * b
        return from_terms(terms)

    __radd__ = __add__
    __rmul__ = __mul__

    def __neg__(self) -> Size:
        return self * -1

    def __sub__(self, other: Size) -> Size:
        return self + -other if isinstance(other, int | Expr) else NotImplemented

    def __rsub__(self, other: Size) -> Size:
        return -self + other

    def __floordiv__(self, other: Size) -> Size:
        return _floor_divide(self, other)

    def __rfloordiv__(self, other: Size) -> Size:
        return _floor_divide(other, self)

    def __mod__(self, other: Size) -> Size:
        return self - other * (self // other)

    def __rmod__(self, other: Size) -> Size:
        return other - self * (other // self)

    def __bool__(self) -> bool:
        raise TypeError(f"the size {self} is symbolic, so it has no truth value")


class Atom(Expr):
    serial = 0
    nonnegative: bool


class Symbol(Atom):
    """A named size. Two symbols are the same only if they are one object."""

    def __init__(self, name: str, *, nonnegative: bool = True) -> None:
        self.name = name
        self.nonnegative = nonnegative
        self.serial = next(_serials)
        self.order = zlib.crc32(name.encode(errors="replace"))
        self.terms = {(self,): 1}
        self.symbols = frozenset({self})
        self.indexed = False

    def __repr__(self) -> str:
        return self.name


class Index(Symbol):
    """A variable of a kernel, in `range(limit)`."""

    def __init__(self, name: str, limit: Size | None = None) -> None:
        super().__init__(name)
        self.limit = limit
        self.indexed = True


class Apply(Atom):
    """A function of sizes that is no polynomial."""

    def __init__(self, function: Callable[..., int], *args: Size, nonnegative: bool) -> None:
        self.function = function
        self.args = args
        self.nonnegative = nonnegative
        self.order = hash((zlib.crc32(function.__name__.encode()), *map(_order, args)))
        self.terms = {(self,): 1}
        self.symbols = frozenset().union(*map(symbols_of, args))
        self.indexed = any(symbol.indexed for symbol in self.symbols)

    def __hash__(self) -> int:
        return self.order

    def __eq__(self, other: object) -> bool:
        return (
            isinstance(other, Apply) and self.function is other.function and self.args == other.args
        )

    def __repr__(self) -> str:
        if self.function is quotient:
            a, b = (f"({arg})" if isinstance(arg, Sum) else arg for arg in self.args)
            return f"({a} // {b})"
        return f"{self.function.__name__}({', '.join(map(repr, self.args))})"


class Sum(Expr):
    """Any polynomial but a constant or a lone atom."""

    def __init__(self, terms: Terms) -> None:
        self.terms = dict(sorted(terms.items(), key=lambda term: _monomial_order(term[0])))
        self.symbols = frozenset().union(*(atom.symbols for atoms in terms for atom in atoms))
        self.indexed = any(symbol.indexed for symbol in self.symbols)
        self.order = hash(tuple((c, *map(_order, atoms)) for atoms, c in self.terms.items()))

    def __hash__(self) -> int:
        return self.order

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Sum) and self.terms == other.terms

    def __repr__(self) -> str:
        parts = (
            "*".join(map(repr, atoms if c == 1 and atoms else (c, *atoms)))
            for atoms, c in reversed(self.terms.items())
        )
        return " + ".join(parts).replace("+ -", "- ")


Size: TypeAlias = int | Expr
Shape: TypeAlias = tuple[Size, ...]
Monomial: TypeAlias = tuple[Atom, ...]
Terms: TypeAlias = dict[Monomial, int]
Bindings: TypeAlias = Mapping[Symbol, int]


def _order(size: Size) -> int:
    return size if isinstance(size, int) else size.order


def _atom_order(atom: Atom) -> tuple[int, int]:
    return atom.order, atom.serial


def _monomial_order(atoms: Monomial) -> tuple[int, list[tuple[int, int]]]:
    return len(atoms), [_atom_order(atom) for atom in atoms]


def terms_of(size: Size) -> Terms:
    if isinstance(size, int):
        return {(): size} if size else {}
    return size.terms


def symbols_of(size: Size) -> frozenset[Symbol]:
    return frozenset() if isinstance(size, int) else size.symbols


def from_terms(terms: Terms) -> Size:
    terms = {atoms: c for atoms, c in terms.items() if c}
    if not terms:
        return 0
    if len(terms) == 1:
        ((atoms, c),) = terms.items()
        if not atoms:
            return c
        if c == 1 and len(atoms) == 1:
            return atoms[0]
    return Sum(terms)


def total(sizes: Iterable[Size]) -> Size:
    terms: Terms = {}
    for size in sizes:
        for atoms, c in terms_of(size).items():
            terms[atoms] = terms.get(atoms, 0) + c
    return from_terms(terms)


def product(sizes: Iterable[Size]) -> Size:
    result: Size = 1
    for size in sizes:
        result = result * size
    return result


def ceil_divide(a: Size, b: Size) -> Size:
    return (a + b - 1) // b


def round_up(a: Size, multiple: int) -> Size:
    return ceil_divide(a, multiple) * multiple


def minimum(a: Size, b: Size) -> Size:
    if is_nonnegative(b - a):
        return a
    if is_nonnegative(a - b):
        return b
    return Apply(min, *sorted((a, b), key=_order), nonnegative=all(map(is_nonnegative, (a, b))))


def maximum(a: Size, b: Size) -> Size:
    if is_nonnegative(a - b):
        return a
    if is_nonnegative(b - a):
        return b
    return Apply(max, *sorted((a, b), key=_order), nonnegative=any(map(is_nonnegative, (a, b))))


def is_nonnegative(size: Size) -> bool:
    """True if the form of `size` proves it. False means unknown."""
    return all(
        c > 0 and all(atom.nonnegative for atom in atoms) for atoms, c in terms_of(size).items()
    )


def is_at_most_one(size: Size) -> bool:
    """True if the form of `size` proves it. False means unknown."""
    if isinstance(size, int):
        return size <= 1
    return isinstance(size, Apply) and size.function is min and 1 in size.args


def is_multiple(size: Size, factor: int) -> bool:
    """True if the form of `size` proves it. False means unknown."""
    return all(c % factor == 0 for c in terms_of(size).values())


def by_index(size: Size) -> dict[Monomial, Size]:
    """The coefficient of each product of kernel variables. The key `()` has the rest."""
    groups: dict[Monomial, Terms] = {}
    for atoms, c in terms_of(size).items():
        varying = tuple(atom for atom in atoms if atom.indexed)
        groups.setdefault(varying, {})[tuple(atom for atom in atoms if not atom.indexed)] = c
    return {varying: from_terms(terms) for varying, terms in groups.items()}


def divide_exactly(a: Size, b: Size) -> Size | None:
    """The polynomial `a / b`, or None if there is a remainder."""
    if b == 0:
        return None
    lead, lead_coefficient = list(terms_of(b).items())[-1]
    result: Size = 0
    while a != 0:
        atoms, c = list(terms_of(a).items())[-1]
        rest = list(atoms)
        for atom in lead:
            if atom not in rest:
                return None
            rest.remove(atom)
        if c % lead_coefficient:
            return None
        step = from_terms({tuple(rest): c // lead_coefficient})
        result, a = result + step, a - step * b
    return result


def quotient(a: int, b: int) -> int:
    """Floor division. Only an empty tensor divides by zero, and any answer serves it."""
    return a // b if b else 0


def _floor_divide(a: Size, b: Size) -> Size:
    if isinstance(a, int) and isinstance(b, int):
        return quotient(a, b)
    if isinstance(b, int) and b <= 0:
        return _floor_divide(-a, -b) if b else 0

    whole: list[Size] = []
    for varying, coefficient in by_index(a).items():
        exact = divide_exactly(coefficient, b)
        if exact is None and isinstance(b, int):
            exact = from_terms(
                {
                    k: c // b
                    for k, c in terms_of(coefficient).items()
                    if c % b == 0 or not k + varying
                }
            )
        whole.append(from_terms({varying: 1}) * (0 if exact is None else exact))
    result = total(whole)
    return result + _divide_rest(a - result * b, b)


def _divide_rest(a: Size, b: Size) -> Size:
    """`a // b`, where `a` has no term that is a multiple of `b`."""
    if a == 0 or is_below(a, b):
        return 0
    if a == -1 and is_nonnegative(b):
        return -1

    # (f*x + y) // (f*z) is x // z, as long as y is in range(f).
    terms = sorted(terms_of(a).items(), key=lambda term: (bool(term[0]), abs(term[1])))
    for cut in range(len(terms)):
        factor = math.gcd(*terms_of(b).values(), *(c for _, c in terms[cut:]))
        small = from_terms(dict(terms[:cut]))
        constant = terms_of(small).get((), 0) // factor
        if factor > 1 and is_below(small - constant * factor, factor):
            large = from_terms({atoms: c // factor for atoms, c in terms[cut:]}) + constant
            return _floor_divide(large, _floor_divide(b, factor))

    constant = terms_of(a).get((), 0)
    inner = a - constant
    if isinstance(inner, Apply) and inner.function is quotient and is_nonnegative(b):
        numerator, divisor = inner.args
        return _floor_divide(numerator + constant * divisor, divisor * b)
    return Apply(quotient, a, b, nonnegative=is_nonnegative(a) and is_nonnegative(b))


def is_below(size: Size, limit: Size) -> bool:
    """True if `size` is provably in `range(limit)`. False means unknown."""
    if not is_nonnegative(size):
        return False
    largest = _largest(size)
    return largest is not None and is_nonnegative(limit - 1 - largest)


def _largest(size: Size) -> Size | None:
    """An upper bound of a size that is provably not negative, free of kernel variables."""
    bound: Size = 0
    for varying, term in by_index(size).items():
        for atom in varying:
            if isinstance(atom, Index) and atom.limit is not None:
                term = term * (atom.limit - 1)
            elif isinstance(atom, Apply) and atom.function is quotient:
                numerator = _largest(atom.args[0])
                if numerator is None:
                    return None
                term = term * (numerator // atom.args[1])
            else:
                return None
        bound = bound + term
    return bound


def evaluate(size: Size, bindings: Bindings) -> int:
    """The value of `size`. Raises KeyError for a symbol that is not bound."""
    if isinstance(size, int):
        return size
    if isinstance(size, Symbol):
        return bindings[size]
    if isinstance(size, Apply):
        return size.function(*(evaluate(arg, bindings) for arg in size.args))
    return sum(
        c * math.prod(evaluate(atom, bindings) for atom in atoms) for atoms, c in size.terms.items()
    )


def evaluator(sizes: Sequence[Size]) -> Callable[[Bindings], tuple[int, ...]]:
    """A function that evaluates many sizes at once, far faster than `evaluate` does."""
    scope: dict[str, Any] = {}
    names: dict[Expr, str] = {}
    lines: list[str] = []

    def name_of(size: Size) -> str:
        if isinstance(size, int):
            return str(size)
        if size not in names:
            if isinstance(size, Symbol):
                code = f"bindings[{hold(size)}]"
            elif isinstance(size, Apply):
                code = f"{hold(size.function)}({', '.join(map(name_of, size.args))})"
            else:
                code = " + ".join(
                    "*".join([str(c), *map(name_of, atoms)]) for atoms, c in size.terms.items()
                )
            names[size] = f"v{len(names)}"
            lines.append(f"    {names[size]} = {code}\n")
        return names[size]

    def hold(thing: object) -> str:
        scope[name := f"held{len(scope)}"] = thing
        return name

    results = "".join(f"{name_of(size)}, " for size in sizes)
    exec(f"def run(bindings):\n{''.join(lines)}    return ({results})", scope)
    run: Callable[[Bindings], tuple[int, ...]] = scope["run"]
    return run


def dense_strides(shape: Shape, order: Sequence[int] | None = None) -> Shape:
    """Strides of a tensor without gaps, whose axes lie in `order` from the outermost."""
    strides: list[Size] = [0] * len(shape)
    stride: Size = 1
    for axis in reversed(range(len(shape)) if order is None else order):
        strides[axis], stride = stride, stride * shape[axis]
    return tuple(strides)


def ravel(index: Shape, shape: Shape) -> Size:
    return total(i * stride for i, stride in zip(index, dense_strides(shape), strict=True))


def unravel(position: Size, shape: Shape) -> Shape:
    """The index of the element at `position`, which must lie inside `shape`."""
    index: list[Size] = [0] * len(shape)
    axes = [axis for axis, size in enumerate(shape) if size != 1]
    for axis in reversed(axes[1:]):
        outer = _floor_divide(position, shape[axis])
        index[axis], position = position - outer * shape[axis], outer
    if axes:
        index[axes[0]] = position
    return tuple(index)
