"""Generated loaders that fetch one run of a matrix tile.

Elements beyond the matrix are zero where they are summed, and else may be anything.
"""

from collections.abc import Callable
from dataclasses import dataclass

from anygpu.ir import dtypes, sizes
from anygpu.ir.graph import Source, Value
from anygpu.ir.sizes import Index, Shape, Size
from anygpu.kernels.codegen import scalars
from anygpu.kernels.codegen.builder import Builder
from anygpu.kernels.codegen.dequantise import ZERO, affine_of, affine_terms, dequantised, field_of
from anygpu.kernels.codegen.function import Mask, Raw, Term, declare
from anygpu.kernels.codegen.prefetch import Prefetcher
from anygpu.kernels.codegen.reader import Reader, scattered
from anygpu.kernels.problem import PLAIN_VIEWS, Problem

# Elements in a run. Halves and bytes stay packed in a uint4.
HALF_RUN = 8
BYTE_RUN = 16
NUMBER_RUN = 4
_DECODED = (dtypes.float16, dtypes.float32)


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
    summed: bool = False  # whether a product sums along the outer axis too

    def _place(self, reader: Reader, along_depth: bool, first_lane: int) -> tuple[Shape, Mask]:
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
        if not sizes.is_multiple(outers, self.outer_tile):
            if along_depth and not self.summed:
                reader.clamp("outer", outers - 1)
            else:
                mask += reader.inside(outer, outers)
        if not sizes.is_multiple(depths, self.depth_tile):
            mask += reader.inside(depth, depths)
        index: Shape = sizes.unravel(Index("batch", sizes.product(batch)), tuple(batch))
        index += (outer, depth) if self.outer_axis == -2 else (depth, outer)
        return index, mask

    def _read(self, reader: Reader, along_depth: bool, first_lane: int) -> Term:
        index, mask = self._place(reader, along_depth, first_lane)
        term = reader.read(self.value, index, mask)
        if mask and not term.raw and not _is_zero_when_masked(reader.problem, self.value):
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
        if self._has_bit_fields(problem):
            return True
        along, across = (self.contiguous(problem, direction) for direction in (True, False))
        if along != across:
            return along > across
        rank = self.value.rank
        order = problem.orders.get(self.value, tuple(range(rank)))
        return order[-1] != rank + self.outer_axis

    def generate(self, builder: Builder, name: str, along_depth: bool) -> None:
        """Declare `load_<name>`, which only starts the loads, and returns a `Loaded<NAME>`.

        Its `get` waits for them, and gives a uint4 of packed elements, or a vector of NUMBER_RUN.
        """
        if along_depth and self._has_bit_fields(builder.problem):
            return self._generate_decoding(builder, name)
        width = self.contiguous(builder.problem, along_depth)
        packed, dtype = self.run != NUMBER_RUN, self.value.dtype
        if width < (4 if packed and dtype == dtypes.int8 else 2):  # a part must be whole words
            width = self.run
        number = builder.type(dtype)
        loading, getting, count = [], [], 0
        for part, first in enumerate(range(0, self.run, width)):
            reader = Reader(builder, width)
            raw = self._raw(reader, self._read(reader, along_depth, first))
            reader.after += [f"loaded.bits[{i}] = {w};" for i, w in enumerate(raw.words, count)]
            reader.after.append(f"loaded.valid[{part}] = {raw.valid};")
            loading += ["{", *(f"    {line}" for line in reader.statements()), "}"]
            words = [f"select(valid[{part}], bits[{count + i}], 0u)" for i in range(len(raw.words))]
            getting += words if packed else scalars.elements(raw.dtype, words)
            count += len(words)
        getting += ["0u"] * (4 - len(getting))  # a run of eight bytes fills half of its uint4

        result, kind = (
            "uint4" if packed else f"vector<{number}, {self.run}>",
            f"Loaded{name.upper()}",
        )
        builder.functions.append(
            f"struct {kind} {{\n    uint bits[{count}];\n    bool valid[{self.run // width}];\n"
            f"    {result} get() {{ return {result}({', '.join(getting)}); }}\n}};"
        )
        signature = f"{kind} load_{name}(int batch, int outer, int step, int depth)"
        declare(builder, signature, [f"{kind} loaded;", *loading, "return loaded;"])

    def _has_bit_fields(self, problem: Problem) -> bool:
        if self.value.source is not Source.CONSTANTS or self.value.dtype not in _DECODED:
            return False
        index, _ = self._place(Reader(Builder(problem), 1), True, 0)
        code = affine_of(problem.source, self.value, index).code
        return field_of(problem.source, code) is not None

    def _generate_decoding(self, builder: Builder, name: str) -> None:
        """Codes and scales stay as they were loaded until `get`, which would else wait for them."""
        reader, run, place = Prefetcher(builder, self.run), self.run, "batch, outer, step, depth"
        index, mask = self._place(reader, True, 0)
        term = dequantised(*affine_terms(reader, self.value, index, mask))
        reader.write_lanes("lanes", reader.choose(self.value, mask, term, ZERO))
        declared = f"int {place.replace(', ', ', int ')}"
        reader.finish_halves(f"{name}codes", declared, f"out float lanes[{run}]")
        words, result = [f"lanes[{lane}]" for lane in range(run)], "float4"
        if run != NUMBER_RUN:
            words, result = scalars.to_words(dtypes.float16, words), "uint4"
        kind = f"Loaded{name.upper()}"
        builder.functions.append(
            f"struct {kind} {{\n    Loaded{name.title()}codes codes;\n    int {place};\n"
            f"    {result} get() {{ float lanes[{run}]; use_{name}codes(codes, {place}, lanes); "
            f"return {result}({', '.join(words)}); }}\n}};"
        )
        loading = f"return {{ load_{name}codes({place}), {place} }};"
        declare(builder, f"{kind} load_{name}({declared})", [loading])

    def _raw(self, reader: Reader, term: Term) -> Raw:
        """The lanes as words: as they were loaded if they came in one piece, or else encoded."""
        dtype = scalars.register_type(self.value.dtype)
        if self.run != NUMBER_RUN:
            is_kept = self.value.dtype in (dtypes.int8, dtypes.bfloat16)
            dtype = self.value.dtype if is_kept else dtypes.float16
        if term.raw and (self.run == NUMBER_RUN or term.raw.dtype == dtype):
            return term.raw
        reader.before.append(f"{scalars.type_name(dtype)} lanes[{reader.width}];")
        reader.write_lanes("lanes", term)
        lanes = [f"lanes[{lane}]" for lane in range(reader.width)]
        return Raw(dtype, tuple(scalars.to_words(dtype, lanes)), "true")
