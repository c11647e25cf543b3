"""Generated loaders that fetch one run of a matrix tile. Elements beyond the matrix are zero."""

from collections.abc import Callable
from dataclasses import dataclass

from anygpu.ir import dtypes, sizes
from anygpu.ir.graph import Value
from anygpu.ir.sizes import Index, Shape, Size
from anygpu.kernels.codegen import scalars
from anygpu.kernels.codegen.builder import Builder
from anygpu.kernels.codegen.function import Mask, Term, declare
from anygpu.kernels.codegen.reader import Reader, scattered
from anygpu.kernels.problem import PLAIN_VIEWS, Problem

HALF_RUN = 8  # packed into a uint4
NUMBER_RUN = 4


def _is_zero_when_masked(problem: Problem, value: Value) -> bool:
    while problem.source(value) is None:
        if value.op not in PLAIN_VIEWS or value.attrs.get("value", 0) != 0:
            return False
        value = value.inputs[0]
    return True


@dataclass(frozen=True)
class Tiles:
    """A matrix, cut into tiles of `outer_tile` × `depth_tile`.

    Its loader takes `(batch, outer, step, depth)`. `outer` counts from the matrix's edge, and
    `depth` from the start of tile number `step`. The one that a run lies along counts runs.
    """

    value: Value
    outer_axis: int  # -2 or -1; the other of the two is the depth
    outer_tile: int
    depth_tile: int
    run: int

    def _read(self, reader: Reader, along_depth: bool, first_lane: int) -> Term:
        *batch, rows, columns = self.value.shape
        outers, depths = (rows, columns) if self.outer_axis == -2 else (columns, rows)
        lane, run = reader.lane + first_lane, self.run
        step = Index("step", sizes.ceil_divide(depths, self.depth_tile))
        if along_depth:
            outer: Size = Index("outer", outers)
            within = Index("depth", self.depth_tile // run) * run + lane
        else:
            outer = Index("outer", sizes.ceil_divide(outers, run)) * run + lane
            within = Index("depth", self.depth_tile)
        depth = (
            within
            if sizes.is_nonnegative(self.depth_tile - depths)
            else step * self.depth_tile + within
        )

        mask: Mask = ()
        for at, extent, tile in (
            (outer, outers, self.outer_tile),
            (depth, depths, self.depth_tile),
        ):
            if not sizes.is_multiple(extent, tile):
                mask += reader.inside(at, extent)
        index: Shape = sizes.unravel(Index("batch", sizes.product(batch)), tuple(batch))
        index += (outer, depth) if self.outer_axis == -2 else (depth, outer)
        term = reader.read(self.value, index, mask)
        if mask and not term.words and not _is_zero_when_masked(reader.problem, self.value):
            term = reader.choose(
                self.value, mask, term, Term(f"{reader.builder.type(self.value.dtype)}(0)")
            )
        return term

    def contiguous(self, problem: Problem, along_depth: bool) -> int:
        """The widest part of a run that can be loaded in one piece."""
        width = self.run
        while width > 1 and scattered(problem, width, self._trial(along_depth)):
            width //= 2
        return width

    def _trial(self, along_depth: bool) -> Callable[[Reader], Term]:
        return lambda reader: self._read(reader, along_depth, 0)

    def prefers_depth(self, problem: Problem) -> bool:
        """Whether runs should lie along the depth, because memory does."""
        along, across = (self.contiguous(problem, direction) for direction in (True, False))
        if along != across:
            return along > across
        rank = self.value.rank
        order = problem.orders.get(self.value, tuple(range(rank)))
        return order[-1] != rank + self.outer_axis

    def generate(self, builder: Builder, name: str, along_depth: bool) -> None:
        """Declare the loader, which returns packed halves for HALF_RUN, and else a vector."""
        width = self.contiguous(builder.problem, along_depth)
        width = width if width > 1 else self.run
        packed = self.run == HALF_RUN
        number = builder.type(self.value.dtype)
        result = "uint4" if packed else f"vector<{number}, {self.run}>"
        statements = [f"{result} run;"]
        for first in range(0, self.run, width):
            reader = Reader(builder, width)
            term = self._read(reader, along_depth, first)
            parts = list(term.words) if packed else []
            if not parts:
                reader.before.append(f"{number} lanes[{width}];")
                reader.write_lanes("lanes", term)
                parts = [f"lanes[{lane}]" for lane in range(width)]
                parts = scalars.to_words(dtypes.float16, parts) if packed else parts
            start = first // 2 if packed else first
            reader.after += [f"run[{i}] = {part};" for i, part in enumerate(parts, start)]
            statements += ["{", *(f"    {line}" for line in reader.statements()), "}"]
        signature = f"{result} {name}(int batch, int outer, int step, int depth)"
        declare(builder, signature, [*statements, "return run;"])
