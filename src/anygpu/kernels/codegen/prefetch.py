"""Generated code in two halves, so that a kernel can start all its loads before it waits for one.

Where a kernel has little to do, its time is the longest chain of trips to memory.
"""

import itertools

from anygpu.ir import sizes
from anygpu.ir.graph import Value
from anygpu.ir.sizes import Index, Shape, Size
from anygpu.kernels.codegen import memory, scalars
from anygpu.kernels.codegen.builder import Builder
from anygpu.kernels.codegen.function import Function, Mask, Term, declare
from anygpu.kernels.codegen.reader import Reader
from anygpu.kernels.problem import Stored

_WORD = 4


class Prefetcher(Reader):
    """A reader that moves its loads into a function of their own.

    That takes each load whose lanes cover one stretch of memory, in any order and however often.
    Those that are masked, scattered or at an index computed from data stay where they are used.
    """

    def __init__(self, builder: Builder, width: int) -> None:
        super().__init__(builder, width)
        self.stretches: dict[Stored, int] = {}  # the elements of each tensor that move together
        self._limits = {self.lane: width} if isinstance(self.lane, Index) else {}
        self._from_data: set[Index] = set()
        self._fields: list[str] = []
        self._loading: list[str] = []

    def digits(self, *limits: int) -> Shape:
        """The lane as an index into a block of this shape."""
        digits: list[Size] = []
        for limit, stride in zip(limits, sizes.dense_strides(limits), strict=True):
            if limit in (1, self.width):
                digits.append(0 if limit == 1 else self.lane)
                continue
            term = self.let("int", f"lane / {stride} % {limit}", Term("lane", True))
            digits.append(digit := super().as_index(term, limit))
            self._limits[digit] = limit
        return tuple(digits)

    def clamp(self, name: str, most: Size) -> None:
        super().clamp(name, most)
        self._loading.append(self.before[-1])

    def as_index(self, term: Term, limit: Size) -> Index:
        self._from_data.add(index := super().as_index(term, limit))
        return index

    def _compute(self, value: Value, index: Shape, mask: Mask) -> Term:
        tensor = self.problem.source(value)
        early = None if tensor is None or mask else self._load(tensor, tensor.position(index))
        return early or super()._compute(value, index, mask)

    def _stretch(self, position: Size) -> tuple[Size, int] | None:
        """The first position of the lanes and how many there are, if they leave no gap."""
        terms = sizes.terms_of(position).items()
        offset = sizes.from_terms({atoms: c for atoms, c in terms if any(map(self.varies, atoms))})
        digits = [digit for digit in self._limits if digit in sizes.variables_of(offset)]
        if sizes.symbols_of(offset).difference(digits):
            return None
        lanes = itertools.product(*(range(self._limits[digit]) for digit in digits))
        reached = {sizes.evaluate(offset, dict(zip(digits, at, strict=True))) for at in lanes}
        count = len(reached)
        dense = reached == set(range(count)) and count.bit_count() == 1
        return (position - offset, count) if dense else None

    def _load(self, tensor: Stored, position: Size) -> Term | None:
        self.stretches.setdefault(tensor, 0)
        stretch = self._stretch(position)
        if stretch is None or not self._from_data.isdisjoint(sizes.variables_of(position)):
            return None
        (start, count), dtype = stretch, tensor.dtype
        parts = max(_WORD // dtype.itemsize, 1)
        if count == 1:  # it is unpacked in the second half, since that waits for the load
            start = start // parts * parts
        loader, field = Function(self.builder, count if count > 1 else parts), self.name()
        if loader.width > 1 and not memory.is_run(loader, tensor, start + loader.lane, ()):
            return None

        term = memory.load(loader, tensor, start + loader.lane, ())
        if term.raw is None:
            self._fields.append(f"{self.builder.type(dtype)} {field};")
            loader.after.append(f"loaded.{field} = {term.code};")
            code = f"loaded.{field}"
        else:
            self._fields.append(f"uint {field}[{len(term.raw.words)}];")
            loader.after += [f"loaded.{field}[{i}] = {w};" for i, w in enumerate(term.raw.words)]
            at = self.integer(position - start).code
            numbers = [f"2 * {at}", f"2 * {at} + 1"] if dtype.itemsize == 8 else [f"{at} / {parts}"]
            words = [f"loaded.{field}[{number if count > 1 else 0}]" for number in numbers]
            code = scalars.from_words(dtype, words, f"{at} % {parts}" if count > 1 else at)
        self._loading += ["{", *(f"    {line}" for line in loader.statements()), "}"]
        self.stretches[tensor] = count
        return Term(code, count > 1)

    def finish_halves(self, name: str, place: str, results: str) -> None:
        """Declare `Loaded<Name> load_<name>(place)` and `use_<name>(loaded, place, results)`."""
        kind = f"Loaded{name.title()}"
        fields = "".join(f"    {field}\n" for field in self._fields)
        self.builder.functions.append(f"struct {kind} {{\n{fields}}};")
        statements = [f"{kind} loaded;", *self._loading, "return loaded;"]
        declare(self.builder, f"{kind} load_{name}({place})", statements)
        self.finish(f"void use_{name}({kind} loaded, {place}, {results})")
