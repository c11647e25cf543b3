"""A generated function that works on a run of neighbouring elements: its lanes."""

from collections.abc import Sequence
from typing import NamedTuple

from anygpu.ir import sizes
from anygpu.ir.dtypes import DType
from anygpu.ir.sizes import Apply, Atom, Index, Monomial, Size
from anygpu.kernels.codegen.builder import Builder


class Raw(NamedTuple):
    """All the lanes of a term as they were loaded. They count as zeros unless they are `valid`."""

    dtype: DType
    words: tuple[str, ...]
    valid: str


class Term(NamedTuple):
    """A Slang expression without side effects."""

    code: str
    varying: bool = False  # whether it differs between lanes, and so lives in the lane loop
    raw: Raw | None = None


# Conditions that must all hold for an access to be inside its tensor.
Mask = tuple[Term, ...]


class Function:
    """Statements go before the loop over the lanes unless they depend on the lane."""

    def __init__(self, builder: Builder, width: int) -> None:
        self.builder = builder
        self.width = width
        self.lane: Size = Index("lane", width) if width > 1 else 0
        self.before: list[str] = []
        self.loop: list[str] = []
        self.after: list[str] = []
        self._varying = set(sizes.variables_of(self.lane))
        self._integers: dict[Size, Term] = {}
        self._names = 0

    def name(self) -> str:
        self._names += 1
        return f"t{self._names}"

    def emit(self, statement: str, varying: bool) -> None:
        (self.loop if varying else self.before).append(statement)

    def let(self, type_name: str, code: str, *operands: Term) -> Term:
        term = Term(self.name(), any(operand.varying for operand in operands))
        self.emit(f"{type_name} {term.code} = {code};", term.varying)
        return term

    def clamp(self, name: str, most: Size) -> None:
        """Limit one of the function's parameters, before its first use."""
        self.before.append(f"{name} = min({name}, {self.builder.size(most)});")

    def as_index(self, term: Term, limit: Size) -> Index:
        """An index that was computed from data, for further index arithmetic."""
        index = Index(term.code, limit)
        if term.varying:
            self._varying.add(index)
        return index

    def varies(self, size: Size) -> bool:
        return not self._varying.isdisjoint(sizes.variables_of(size))

    def run_start(self, position: Size, multiple: int) -> Size | None:
        """Lane 0's position, if the lanes are neighbours that start at such a multiple."""
        start = position - self.lane
        if self.width > 1 and not self.varies(start) and sizes.is_multiple(start, multiple):
            return start
        return None

    def integer(self, size: Size) -> Term:
        if isinstance(size, Index):
            return Term(size.name, self.varies(size))
        if isinstance(size, int) or not size.indexed:
            return Term(str(size) if size in (0, 1) else self.builder.size(size))
        if size not in self._integers:
            code = self._apply(size) if isinstance(size, Apply) else self._sum(size)
            self._integers[size] = self.let("int", code, Term("", self.varies(size)))
        return self._integers[size]

    def lanes(self, array: str) -> Term:
        lane = self.integer(self.lane)
        return Term(f"{array}[{lane.code}]", lane.varying)

    def _sum(self, size: Size) -> str:
        parts = []
        for atoms, coefficient in sorted(sizes.by_index(size).items(), key=lambda t: _form(t[0])):
            factors = [self.integer(atom).code for atom in atoms]
            if coefficient != 1:
                factors.append(self.builder.wrapping(coefficient))
            parts.append(" * ".join(factors) or "1")
        return " + ".join(parts)

    def _apply(self, atom: Apply) -> str:
        a, b = (self.integer(arg).code for arg in atom.args)
        if atom.function is not sizes.quotient:
            return f"{atom.function.__name__}({a}, {b})"
        return f"int(uint({a}) / uint({b}))" if atom.nonnegative else f"floor_quotient({a}, {b})"

    def inside(self, index: Size, extent: Size) -> Mask:
        """The condition `0 <= index < extent`."""
        if sizes.is_multiple(extent, self.width):
            start = self.run_start(index, self.width)
            index = index if start is None else start
        if isinstance(index, int) and isinstance(extent, int):
            return () if 0 <= index < extent else (Term("false"),)
        term = self.integer(index)
        return (self.let("bool", f"uint({term.code}) < uint({self.builder.size(extent)})", term),)

    def statements(self) -> list[str]:
        loop = self.loop
        if loop:
            head = f"[unroll] for (int lane = 0; lane < {self.width}; lane++) {{"
            loop = [head, *(f"    {line}" for line in loop), "}"]
        return [*self.before, *loop, *self.after]

    def finish(self, signature: str) -> None:
        declare(self.builder, signature, self.statements())


def declare(builder: Builder, signature: str, statements: Sequence[str]) -> None:
    builder.functions.append("\n".join([f"{signature} {{", *(f"    {s}" for s in statements), "}"]))


def all_of(mask: Mask) -> str:
    return " && ".join(term.code for term in mask) or "true"


def _form(atoms: Monomial) -> list[tuple[str, int, int]]:
    """Sorts terms by their form and not their sizes, so that like layers get the same source."""

    def form(atom: Atom) -> tuple[str, int, int]:
        names = " ".join(sorted(variable.name for variable in atom.variables))
        divisor = atom.args[1:] if isinstance(atom, Apply) else ()
        terms = [term for size in divisor for term in sizes.terms_of(size).items()]
        return names, sum(len(atoms) for atoms, _ in terms), sum(c for _, c in terms)

    return [form(atom) for atom in atoms]
