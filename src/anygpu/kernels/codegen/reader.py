"""Generates the code for an element of a value: views become index arithmetic, the rest inlines."""

from collections.abc import Callable
from itertools import pairwise

from anygpu.ir import dtypes, sizes
from anygpu.ir.graph import CONSTANT, SIZES, Kind, Op, Value
from anygpu.ir.reshaping import reshaped_runs
from anygpu.ir.sizes import Expr, Shape, Size
from anygpu.kernels.codegen import memory, scalars
from anygpu.kernels.codegen.builder import Builder
from anygpu.kernels.codegen.function import Function, Mask, Term, all_of
from anygpu.kernels.codegen.overflow import check_float16_range
from anygpu.kernels.problem import Assertion, Problem
from anygpu.ops import creation, elementwise, indexing, views


class Reader(Function):
    def __init__(self, builder: Builder, width: int) -> None:
        super().__init__(builder, width)
        self.problem = builder.problem
        self.scattered = 0  # how many accesses could not move their lanes together
        self.positions: list[Size] = []  # of all its loads
        self._given: dict[Value, Term] = {}
        self._terms: dict[tuple[Value, Shape, Mask], Term] = {}
        self._sources: dict[tuple[Value, Shape], Shape] = {}  # indices that views are known to read

    def read(self, value: Value, index: Shape, mask: Mask = ()) -> Term:
        """The element of `value` at `index`. Where `mask` fails, nothing is loaded."""
        if value in self._given:
            return self._given[value]
        key = (value, index, mask)
        if key not in self._terms:
            self._terms[key] = self._compute(value, index, mask)
        return self._terms[key]

    def _compute(self, value: Value, index: Shape, mask: Mask) -> Term:
        tensor = self.problem.source(value)
        if tensor is not None:
            self.positions.append(position := tensor.position(index))
            if self.varies(position) and not memory.is_run(self, tensor, position, mask):
                self.scattered += 1
            return memory.load(self, tensor, position, mask)
        if value.op.kind is not Kind.POINTWISE:
            self.builder.counts(_counts(value))
        if value.op.index is not None:
            known = self._sources.get((value, index))
            at = value.op.index(value, index) if known is None else known
            return self.read(value.inputs[0], at, mask)
        if value.op in _SPECIAL:
            return _SPECIAL[value.op](self, value, index, mask)
        operands = [self.read(x, index, mask) for x in value.inputs]
        source = value.inputs[-1].dtype
        code = scalars.pointwise(value.op, source, value.dtype, [x.code for x in operands])
        dividend = _constant_dividend(value)
        if dividend == 1:  # as in a sigmoid; only quotients need the repair of `op_divide`
            code = f"1 / {operands[1].code}"
        elif _multiplies_by_zero(value):  # which some drivers take for 0, even beside a NaN
            code = f"zero_product({operands[0].code}, {operands[1].code})"
        elif dividend == 0:  # likewise
            code = f"zero_quotient({operands[0].code}, {operands[1].code})"
        if code == operands[0].code:
            return operands[0]
        return self.let(self.builder.type(value.dtype), code, *operands)

    def choose(self, value: Value, mask: Mask, a: Term, b: Term) -> Term:
        code = f"select({all_of(mask)}, {a.code}, {b.code})"
        return self.let(self.builder.type(value.dtype), code, a, b, *mask)

    def write_root(self, index: Shape, term: Term | None = None) -> None:
        """Store the root's element at `index`, which is computed here unless it is given."""
        root, target = self.problem.root, self.problem.target
        term = term or self.read(root, index)
        if target.narrowed:
            check_float16_range(self, term)
        position = target.position(index)
        self.scattered += self.width > 1 and not memory.is_run(self, target, position, ())
        memory.store(self, target, position, term)

    def give(self, value: Value, array: str) -> None:
        """The template computes the lanes of `value`, in 32 bits or more, and passes `array`."""
        term = self.lanes(array)
        self._given[value] = term._replace(code=scalars.narrowed(value.dtype, term.code))

    def read_epilogue(self, index: Shape, results: str) -> Term:
        """The root's element that the anchor's at `index`, in the array `results`, becomes."""
        self.give(self.problem.anchor, results)
        # Mapping an index forth and then back would not cancel, but grow with every view.
        indices = self.problem.path_indices(index)
        for view, (before, after) in zip(self.problem.path, pairwise(indices), strict=True):
            self._sources[view, after] = before
        return self.read(self.problem.root, indices[-1])

    def write_epilogue(self, index: Shape, results: str) -> None:
        self.write_root(self.problem.root_index(index), self.read_epilogue(index, results))

    def write_lanes(self, results: str, term: Term) -> None:
        self.emit(f"{results}[{self.integer(self.lane).code}] = {term.code};", self.width > 1)


def _constant_dividend(value: Value) -> float | None:
    is_quotient = value.op is elementwise.divide.op and value.dtype in dtypes.FLOATS
    return elementwise.constant_number(value.inputs[0]) if is_quotient else None


def _multiplies_by_zero(value: Value) -> bool:
    is_product = value.op is elementwise.multiply.op and value.dtype in dtypes.FLOATS
    return is_product and 0 in map(elementwise.constant_number, value.inputs)


def _counts(value: Value) -> Shape:
    """A view is not stored, so it may have any number of elements. Only its indices must fit."""
    if value.op is views.RESHAPE:
        runs = reshaped_runs(value.shape, value.inputs[0].shape)
        return tuple(sizes.product(value.shape[axes]) for axes, _ in runs)
    if value.op is views.PAD:
        return (*value.shape, *(x for shift in value.attrs["before"] for x in (shift, -shift)))
    return value.shape


def scattered(problem: Problem, width: int, generate: Callable[[Reader], object]) -> int:
    """How many of the accesses that `generate` makes would go lane by lane."""
    trial = Reader(Builder(problem), width)
    generate(trial)
    return trial.scattered


def widest_run(count: Size, limit: int) -> int:
    """The largest power of two up to `limit` that is sure to divide `count`."""
    while not sizes.is_multiple(count, limit):
        limit //= 2
    return limit


def _iota(reader: Reader, value: Value, index: Shape, mask: Mask) -> Term:
    at = reader.integer(index[0])
    return reader.let(reader.builder.type(value.dtype), _from_int(value, at.code), at)


def _word(reader: Reader, value: Value, index: Shape, mask: Mask) -> Term:
    word = reader.builder.size(value.attrs["symbol"])
    return reader.let(reader.builder.type(value.dtype), f"uint({word})")


def _from_int(value: Value, code: str) -> str:
    return scalars.cast(dtypes.int32, dtypes.widened(value.dtype), code)


def _table(reader: Reader, value: Value, index: Shape, mask: Mask) -> Term:
    """A few numbers or sizes, which need no buffer."""

    def item(size: Size | float) -> str:
        if not isinstance(size, Expr):
            return reader.builder.number(size, value.dtype)
        return _from_int(value, reader.builder.size(size))

    items = value.attrs["items"] if value.op is SIZES else value.attrs["array"].ravel().tolist()
    position = sizes.ravel(index, value.shape) if len(items) > 1 else 0
    if isinstance(position, int):
        return reader.let(reader.builder.type(value.dtype), item(items[position % len(items)]))
    at, code = reader.integer(position), item(items[0])
    for number, size in enumerate(items[1:], 1):
        code = f"select({at.code} == {number}, {item(size)}, {code})"
    return reader.let(reader.builder.type(value.dtype), code, at)


def _block(
    reader: Reader, x: Value, starts: Shape, whole: Shape, index: Shape
) -> tuple[Shape, Mask]:
    """The index in `x`, which lies at `starts` in a tensor of shape `whole`, and its mask."""
    shifted = tuple(i - start for i, start in zip(index, starts, strict=True))
    mask: Mask = ()
    for i, start, size, total in zip(shifted, starts, x.shape, whole, strict=True):
        if not (sizes.is_nonnegative(-start) and sizes.is_nonnegative(start + size - total)):
            mask += reader.inside(i, size)
    return shifted, mask


def _pad(reader: Reader, value: Value, index: Shape, mask: Mask) -> Term:
    x, fill = value.inputs[0], value.attrs["value"]
    shifted, inside = _block(reader, x, value.attrs["before"], value.shape, index)
    term = reader.read(x, shifted, mask + inside)
    if not inside or (fill == 0 and term.raw):  # a masked load has already given zeros
        return term
    return reader.choose(value, inside, term, Term(reader.builder.number(fill, value.dtype)))


def _concat(reader: Reader, value: Value, index: Shape, mask: Mask) -> Term:
    axis, result = value.attrs["axis"], None
    start: Size = 0
    for part in value.inputs:
        inside = reader.inside(index[axis] - start, part.shape[axis])
        shifted = (*index[:axis], index[axis] - start, *index[axis + 1 :])
        term = reader.read(part, shifted, mask + inside)
        result = term if result is None else reader.choose(value, inside, term, result)
        start += part.shape[axis]
    assert result is not None
    return result


def _update_slice(reader: Reader, value: Value, index: Shape, mask: Mask) -> Term:
    x, update = value.inputs
    shifted, inside = _block(reader, update, value.attrs["starts"], value.shape, index)
    new, old = reader.read(update, shifted, mask + inside), reader.read(x, index, mask)
    return reader.choose(value, inside, new, old)


def _take(reader: Reader, value: Value, index: Shape, mask: Mask) -> Term:
    (x, indices), axis = value.inputs, value.attrs["axis"]
    end = axis + (indices.rank if value.op is indexing.TAKE else 1)
    found = reader.read(indices, index[axis:end] if value.op is indexing.TAKE else index, mask)
    # Mesa's software driver runs a loop's loads once more after its end, on whatever lies there.
    last = reader.builder.size(sizes.maximum(x.shape[axis] - 1, 0))
    bounded = reader.let("int", f"int(min(uint({found.code}), uint({last})))", found)
    at = reader.as_index(bounded, x.shape[axis])
    if not sizes.is_nonnegative(x.shape[axis] - 1):  # an empty axis has no safe index
        mask += reader.inside(0, x.shape[axis])
    return reader.read(x, (*index[:axis], at, *index[end:]), mask)


def _wrap_index(reader: Reader, value: Value, index: Shape, mask: Mask) -> Term:
    kind = reader.builder.type(value.inputs[0].dtype)
    given, size = (
        reader.read(value.inputs[0], index, mask),
        reader.builder.size(value.attrs["size"]),
    )
    shift = f" + select({given.code} < 0, {kind}({size}), {kind}(0))" * value.attrs["from_end"]
    at = reader.let(kind, given.code + shift, given)
    valid = reader.let("bool", f"and({at.code} >= 0, {at.code} < {kind}({size}))", at, *mask)
    fault = f"an index is out of range for an axis of size {value.attrs['size']}"
    check = Assertion(value, f": {value.attrs['fault'] or fault}")
    reader.emit(
        f"if (!{valid.code} && {all_of(mask)}) {memory.report(reader, check)}", valid.varying
    )
    return reader.let("int", f"select({valid.code}, int({at.code}), 0)", valid)


_SPECIAL: dict[Op, Callable[[Reader, Value, Shape, Mask], Term]] = {
    CONSTANT: _table,
    SIZES: _table,
    creation.IOTA: _iota,
    creation.WORD: _word,
    views.PAD: _pad,
    views.CONCAT: _concat,
    indexing.UPDATE_SLICE: _update_slice,
    indexing.TAKE: _take,
    indexing.TAKE_ALONG: _take,
    indexing.WRAP_INDEX: _wrap_index,
}
