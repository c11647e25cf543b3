"""The generated end of a kernel whose results are tiles of a matrix."""

from collections.abc import Callable

from anygpu.ir import sizes
from anygpu.ir.sizes import Index, Shape, Size
from anygpu.kernels.codegen.builder import Builder, template
from anygpu.kernels.codegen.prefetch import Prefetcher
from anygpu.kernels.codegen.reader import Reader, widest_run


def generate_tile_store(
    builder: Builder,
    shape: Shape,
    run: int,
    to_anchor: Callable[[Shape], Shape],
    tile: tuple[int, int] | None = None,
) -> None:
    """Declare the two halves of an epilogue, for `run` columns of one row from `column`.

    `finish_run(batch, row, column, results)` loads and computes, and `store_run` takes its answer.
    A kernel finishes many runs before it stores any, since no load may pass an earlier store.
    It may also start the loads early, with `fetch_run`, and hand them to `finish_run`.
    `shape` is (*batch, rows, columns), and `to_anchor` maps an index in it to one in the anchor.
    Results that lie beyond the matrix are computed as if at its edge, and then dropped.
    There are none if the kernel's `tile` divides the matrix.
    """
    *batch, rows, columns = shape
    problem = builder.problem
    number, finished = builder.type(problem.anchor.dtype), builder.type(problem.root.dtype)
    width = widest_run(columns, run)

    def anchor_index(reader: Reader) -> Shape:
        column: Size = Index("part", columns // width) * width + reader.lane
        index = sizes.unravel(Index("batch", sizes.product(batch)), tuple(batch))
        return to_anchor((*index, Index("row", rows), column))

    place = "int batch, int row, int part"
    reader = Prefetcher(builder, width)
    reader.write_lanes("values", reader.read_epilogue(anchor_index(reader), "results"))
    arguments = f"{number} results[{width}], out {finished} values[{width}]"
    reader.finish_halves("part", place, arguments)

    writer = Reader(builder, width)
    writer.write_root(problem.root_index(anchor_index(writer)), writer.lanes("values"))
    writer.finish(f"void store_part({place}, {finished} values[{width}])")

    builder.define(RESULT=number, FINISHED=finished, RESULT_RUN=run, RESULT_PART=width)
    whole = tile is not None and all(map(sizes.is_multiple, (rows, columns), tile))
    builder.sizes(RAGGED=int(not whole), RESULT_ROWS=rows, RESULT_PARTS=columns // width)
    builder.functions.append(template("codegen/epilogue.slang"))
