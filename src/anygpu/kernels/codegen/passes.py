"""For kernels of several passes, whose templates move an element or a run at a time."""

from collections.abc import Mapping

from anygpu.ir import dtypes, sizes
from anygpu.ir.dtypes import DType
from anygpu.ir.graph import Value
from anygpu.ir.sizes import Apply, Index, Shape, Size, next_power_of_two
from anygpu.kernels.codegen import memory
from anygpu.kernels.codegen.builder import Builder
from anygpu.kernels.codegen.function import Term
from anygpu.kernels.codegen.reader import Reader
from anygpu.kernels.problem import Launch, Problem, Stored

THREADS = 256

_COMBINATIONS = {
    **dict.fromkeys(("add", "sum"), "a + b"),
    **dict.fromkeys(("mul", "prod"), "a * b"),
    "max": "op_maximum(a, b)",
    "min": "op_minimum(a, b)",
}


class Pass(Builder):
    """One launch. It sees each tensor as a matrix whose columns are the tensor's last axis.

    Those in `depths` have their rows on that many axes, and their columns on all others.
    """

    def __init__(self, problem: Problem, depths: Mapping[str, int] = {}) -> None:
        super().__init__(problem)
        self.define(THREADS=THREADS)
        self._depths = depths

    def _index(self, name: str, shape: Shape, runs: Reader | None = None) -> Shape:
        depth = self._depths.get(name, -1)
        rows, columns = sizes.product(shape[:depth]), sizes.product(shape[depth:])
        column: Size = Index("column", columns)
        if runs is not None:
            column = Index("run", columns // runs.width) * runs.width + runs.lane
        row = sizes.unravel(Index("row", rows), shape[:depth])
        return (*row, *sizes.unravel(column, shape[depth:]))

    def loads(self, **sources: Value | Stored) -> None:
        """Declare `load_<name>(row, column)` for each source."""
        for name, source in sources.items():
            term = _read(reader := Reader(self, 1), source, self._index(name, source.shape))
            reader.after.append(f"return {term.code};")
            reader.finish(f"{self.type(source.dtype)} load_{name}(int row, int column)")

    def loads_runs(self, width: int, **sources: Value | Stored) -> None:
        """Declare `load_<name>(row, run, values)` for each, whose columns `width` must divide."""
        for name, source in sources.items():
            reader = Reader(self, width)
            index = self._index(name, source.shape, reader)
            reader.write_lanes("values", _read(reader, source, index))
            values = f"out {self.type(source.dtype)} values[{width}]"
            reader.finish(f"void load_{name}(int row, int run, {values})")

    def stores(self, **targets: Stored) -> None:
        """Declare `store_<name>(row, column, value)` for each scratch tensor or the target."""
        for name, target in targets.items():
            reader, number = Reader(self, 1), self.type(target.dtype)
            reader.before.append(f"{number} values[1] = {{ value }};")
            self._write(reader, target, self._index(name, target.shape))
            reader.finish(f"void store_{name}(int row, int column, {number} value)")

    def stores_runs(self, width: int, **targets: Stored) -> None:
        """Declare `store_<name>(row, run, values)` for each."""
        for name, target in targets.items():
            reader = Reader(self, width)
            self._write(reader, target, self._index(name, target.shape, reader))
            values = f"{self.type(target.dtype)} values[{width}]"
            reader.finish(f"void store_{name}(int row, int run, {values})")

    def _write(self, reader: Reader, target: Stored, index: Shape) -> None:
        if target is self.problem.target:
            reader.write_epilogue(index, "values")
        else:
            memory.store(reader, target, target.position(index), reader.lanes("values"))

    def combines(self, how: str, dtype: DType) -> None:
        """Declare `combine(a, b)`."""
        number, code = self.type(dtype), _COMBINATIONS[how]
        self.functions.append(f"{number} combine({number} a, {number} b) {{ return {code}; }}")

    def for_each(self, path: str, items: Size) -> Launch:
        """Launch a template whose `compute(item)` has a thread for each item."""
        self.sizes(ITEMS=items)
        return self.launch(path, sizes.ceil_divide(items, THREADS))


def _read(reader: Reader, source: Value | Stored, index: Shape) -> Term:
    if isinstance(source, Stored):
        return memory.load(reader, source, source.position(index), ())
    return reader.read(source, index)


def in_registers(dtype: DType) -> DType:
    """The type for scratch memory that must not round, and that needs no narrow stores."""
    if dtype.itemsize >= 4:
        return dtype
    if dtype in dtypes.FLOATS:
        return dtypes.float32
    return dtypes.int32 if dtype in dtypes.SIGNED else dtypes.uint32


def power_of_two(size: Size) -> Size:
    """The smallest one that is at least `size`."""
    if isinstance(size, int):
        return next_power_of_two(size)
    return Apply(next_power_of_two, size, nonnegative=True)


def parameter(number: int) -> Size:
    """A number that is no specialisation constant, so that the passes share one pipeline."""
    return Apply(int, number, nonnegative=True)


def bound(problem: Problem, size: Size, least: int) -> int:
    """A number of at least `size`, to count launches by. A symbolic size may grow up to it."""
    if isinstance(size, int):
        return size
    while not problem.guards.at_most(size, least):
        least *= 2
    return least
