"""Symbolic integers, for tensor sizes and for the index arithmetic of kernels.

An expression is a polynomial in normal form, so equal polynomials compare equal. Its atoms are
symbols and applications of floor division, minimum, maximum or a scalar function. The remainder
`a % b` is kept as `a - b * (a // b)`, which lets an index that one reshape takes apart and the
next one puts together cancel with no rule of its own.

`==` is structural. To ask whether two sizes are equal for the inputs at hand, use `Guards`.
"""

from __future__ import annotations

import functools
import itertools
import math
import operator
import weakref
import zlib
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import TypeAlias, TypeVar

T = TypeVar("T")

_serials = itertools.count()

# An expression is light if it has fewer parts than this when written out. Others may be thousands
# deep and share their parts, so nothing recurses into them.
_HEAVY = 100
_MOST_FACTORS = 32  # in all the terms of a short sum


class Expr:
    """An integer that is not known while the graph is built."""

    terms: Terms
    parts: Sequence[Expr] = ()  # what it is computed from
    weight = 1  # its parts when it is written out, up to _HEAVY
    variables: frozenset[Index] = frozenset()
    indexed = False  # whether it has any, and so varies between the threads of a kernel
    order: int  # a digest that sorts atoms alike in every process, so that shaders stay cached
    _symbols: frozenset[Symbol]  # once they have been asked for

    def _consist_of(self, parts: Sequence[Expr]) -> None:
        weight, variables = 1, self.variables
        for part in parts:
            weight += part.weight
            if part.indexed:
                variables |= part.variables
        self.parts, self.weight = parts, min(weight, _HEAVY)
        self.variables, self.indexed = variables, bool(variables)

    def __add__(self, other: Size) -> Size:
        if not isinstance(other, int | Expr):
            return NotImplemented
        return total((self, other)) if isinstance(other, Expr) or other else self

    def __mul__(self, other: Size) -> Size:
        if not isinstance(other, int | Expr):
            return NotImplemented
        if isinstance(other, int):
            scaled = {atoms: c * other for atoms, c in self.terms.items()}
            return self if other == 1 else from_terms(scaled)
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
        if not isinstance(other, int | Expr):
            return NotImplemented
        terms = dict(self.terms)
        for atoms, c in terms_of(other).items():
            terms[atoms] = terms.get(atoms, 0) - c
        return from_terms(terms)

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

    def __repr__(self) -> str:
        return self.name


class Index(Symbol):
    """A variable of a kernel, in `range(limit)`."""

    def __init__(self, name: str, limit: Size | None = None) -> None:
        super().__init__(name)
        self.limit = limit
        self.variables, self.indexed = frozenset({self}), True


class _Identity:
    """Equal heavy expressions share one, so comparing them takes one step."""


_identities: weakref.WeakValueDictionary[object, _Identity] = weakref.WeakValueDictionary()


class Apply(Atom):
    """A function of sizes that is no polynomial."""

    def __init__(self, function: Callable[..., int], *args: Size, nonnegative: bool) -> None:
        self.function = function
        self.args = args
        self.nonnegative = nonnegative
        self.order = hash((zlib.crc32(function.__name__.encode()), *map(_order, args)))
        self.terms = {(self,): 1}
        self._consist_of([arg for arg in args if isinstance(arg, Expr)])
        is_heavy = self.weight == _HEAVY
        self._identity = _identities.setdefault((function, args), _Identity()) if is_heavy else None

    @functools.cached_property
    def largest(self) -> Size | None:
        numerator = _largest(self.args[0]) if self.function is quotient else None
        return None if numerator is None else numerator // self.args[1]

    def __hash__(self) -> int:
        return self.order

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, Apply) or self._identity is not other._identity:
            return False
        return bool(self._identity) or (self.function is other.function and self.args == other.args)

    def __repr__(self) -> str:
        if self._identity:
            return f"{self.function.__name__}(...)"
        if self.function is quotient:
            a, b = (f"({arg})" if isinstance(arg, Sum) else arg for arg in self.args)
            return f"({a} // {b})"
        return f"{self.function.__name__}({', '.join(map(repr, self.args))})"


class Sum(Expr):
    """Any polynomial but a constant or a lone atom."""

    def __init__(self, terms: Terms) -> None:
        if len(terms) > 1:
            terms = {atoms: terms[atoms] for atoms in sorted(terms, key=_monomial_order)}
        self.terms = terms
        self._consist_of([*itertools.chain.from_iterable(terms)])
        self.order = hash(tuple([(c, *map(_digest, atoms)) for atoms, c in terms.items()]))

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


_digest, _atom_order = operator.attrgetter("order"), operator.attrgetter("order", "serial")


def _monomial_order(atoms: Monomial) -> tuple[int, list[tuple[int, int]]]:
    return len(atoms), [*map(_atom_order, atoms)]


def terms_of(size: Size) -> Terms:
    if isinstance(size, int):
        return {(): size} if size else {}
    return size.terms


def variables_of(size: Size) -> frozenset[Index]:
    return frozenset() if isinstance(size, int) else size.variables


def in_order(
    sizes: Iterable[Size], is_done: Callable[[Expr], bool] = lambda _: False
) -> Iterable[Expr]:
    """The expressions and all their parts that are not done, each after its own parts."""
    order: dict[Expr, None] = {}
    stack = [(size, False) for size in sizes if isinstance(size, Expr)]
    while stack:
        size, expanded = stack.pop()
        if expanded:
            order[size] = None
        elif size not in order and not is_done(size):
            stack += [(size, True), *((part, False) for part in size.parts)]
    return order


def symbols_of(size: Size) -> frozenset[Symbol]:
    found: dict[Expr, frozenset[Symbol]] = {}  # only one of several equal parts is visited
    for whole in in_order([size], lambda part: hasattr(part, "_symbols")):
        own = frozenset({whole} if isinstance(whole, Symbol) else ())
        parts = (x._symbols if hasattr(x, "_symbols") else found[x] for x in whole.parts)
        whole._symbols = found[whole] = own.union(*parts)
    return frozenset() if isinstance(size, int) else size._symbols


def shortened(size: Size) -> Size:
    """The same number, as one term if it is a long sum that would be copied or multiplied out."""
    if isinstance(size, Sum) and len(size.parts) > _MOST_FACTORS:
        return Apply(int, size, nonnegative=is_nonnegative(size))
    return size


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
    return math.prod(sizes)


def ceil_divide(a: Size, b: Size) -> Size:
    return (a + b - 1) // b


def round_up(a: Size, multiple: int) -> Size:
    return ceil_divide(a, multiple) * multiple


def next_power_of_two(n: int) -> int:
    return 1 << max(n - 1, 0).bit_length()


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
    if isinstance(b, int):
        exact = {atoms: c // b for atoms, c in terms_of(a).items() if c % b == 0}
        return from_terms(exact) if len(exact) == len(terms_of(a)) else None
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
        if not isinstance(by_index(small).get((), 0), int):  # no number bounds a symbol
            break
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
            elif isinstance(atom, Apply) and atom.largest is not None:
                term = term * atom.largest
            else:
                return None
        bound = bound + term
    return bound


def evaluate(size: Size, bindings: Bindings, known: dict[Expr, int] | None = None) -> int:
    """The value of `size`. Raises KeyError for a symbol that is not bound.

    `known` remembers the parts of heavy expressions, for further calls with the same bindings.
    """
    if isinstance(size, int):
        return size
    if size.weight < _HEAVY:
        return _value(size, bindings, {})
    known = {} if known is None else known
    for part in in_order([size], known.__contains__):
        known[part] = _value(part, bindings, known)
    return known[size]


def _value(size: Size, bindings: Bindings, known: Mapping[Expr, int]) -> int:
    if isinstance(size, int):
        return size
    if isinstance(size, Symbol):
        return bindings[size]
    if known and size in known:
        return known[size]
    if isinstance(size, Apply):
        return size.function(*(_value(arg, bindings, known) for arg in size.args))
    terms = size.terms.items()
    return sum(c * math.prod(_value(atom, bindings, known) for atom in atoms) for atoms, c in terms)


def dense_strides(shape: Shape, order: Sequence[int] | None = None) -> Shape:
    """Strides of a tensor without gaps, whose axes lie in `order` from the outermost."""
    strides: list[Size] = [0] * len(shape)
    stride: Size = 1
    for axis in reversed(range(len(shape)) if order is None else order):
        strides[axis], stride = stride, stride * shape[axis]
    return tuple(strides)


def ravel(index: Shape, shape: Shape) -> Size:
    return total(i * stride for i, stride in zip(index, dense_strides(shape), strict=True))


def unravel(
    position: Size, shape: Shape, divide: Callable[[Size, Size], Size] = _floor_divide
) -> Shape:
    """The index of the element at `position`, which must lie inside `shape`."""
    index: list[Size] = [0] * len(shape)
    axes = [axis for axis, size in enumerate(shape) if size != 1]
    for axis in reversed(axes[1:]):
        outer = divide(position, shape[axis])
        index[axis], position = position - outer * shape[axis], outer
    if axes:
        index[axes[0]] = position
    return tuple(index)


def resized(shape: Sequence[T], axis: int, size: T) -> tuple[T, ...]:
    return (*shape[:axis], size, *shape[axis + 1 :])
