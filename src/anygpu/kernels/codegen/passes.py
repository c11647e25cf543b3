"""For kernels of several passes, whose templates move one element at a time."""

from anygpu.ir import dtypes, sizes
from anygpu.ir.dtypes import DType
from anygpu.ir.graph import Value
from anygpu.ir.sizes import Apply, Index, Shape, Size
from anygpu.kernels.codegen import memory
from anygpu.kernels.codegen.builder import Builder
from anygpu.kernels.codegen.function import Term
from anygpu.kernels.codegen.reader import Reader
from anygpu.kernels.problem import Launch, Problem, Stored

THREADS = 256


class Pass(Builder):
    """One launch. It sees each tensor as a matrix whose columns are the tensor's last axis."""

    def __init__(self, problem: Problem) -> None:
        super().__init__(problem)
        self.define(THREADS=THREADS)

    def loads(self, **sources: Value | Stored) -> None:
        """Declare `load_<name>(row, column)` for each source."""
        for name, source in sources.items():
            term = _read(reader := Reader(self, 1), source, _index(source.shape))
            reader.after.append(f"return {term.code};")
            reader.finish(f"{self.type(source.dtype)} load_{name}(int row, int column)")

    def loads_runs(self, width: int, **sources: Value | Stored) -> None:
        """Declare `load_<name>(row, run, values)` for each, whose columns `width` must divide."""
        for name, source in sources.items():
            reader, (*row, _) = Reader(self, width), _index(source.shape)
            column = Index("run", source.shape[-1] // width) * width + reader.lane
            reader.write_lanes("values", _read(reader, source, (*row, column)))
            values = f"out {self.type(source.dtype)} values[{width}]"
            reader.finish(f"void load_{name}(int row, int run, {values})")

    def stores(self, **targets: Stored) -> None:
        """Declare `store_<name>(row, column, value)` for each scratch tensor or the target."""
        for name, target in targets.items():
            reader, index, number = Reader(self, 1), _index(target.shape), self.type(target.dtype)
            if target is self.problem.target:
                reader.before.append(f"{number} results[1] = {{ value }};")
                reader.write_epilogue(index, "results")
            else:
                memory.store(reader, target, target.position(index), Term("value"))
            reader.finish(f"void store_{name}(int row, int column, {number} value)")

    def for_each(self, path: str, items: Size) -> Launch:
        """Launch a template whose `compute(item)` has a thread for each item."""
        self.sizes(ITEMS=items)
        return self.launch(path, sizes.ceil_divide(items, THREADS))


def _read(reader: Reader, source: Value | Stored, index: Shape) -> Term:
    if isinstance(source, Stored):
        return memory.load(reader, source, source.position(index), ())
    return reader.read(source, index)


def _index(shape: Shape) -> Shape:
    if not shape:
        return ()
    row = Index("row", sizes.product(shape[:-1]))
    return (*sizes.unravel(row, shape[:-1]), Index("column", shape[-1]))


def in_registers(dtype: DType) -> DType:
    """The type for scratch memory that must not round, and that needs no narrow stores."""
    if dtype.itemsize >= 4:
        return dtype
    if dtype in dtypes.FLOATS:
        return dtypes.float32
    return dtypes.int32 if dtype in dtypes.SIGNED else dtypes.uint32


def next_power_of_two(n: int) -> int:
    return 1 << max(n - 1, 0).bit_length()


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
