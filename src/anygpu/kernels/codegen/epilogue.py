"""The generated end of a kernel whose results are tiles of a matrix."""

from collections.abc import Callable

from anygpu.ir import sizes
from anygpu.ir.sizes import Index, Shape, Size
from anygpu.kernels.codegen.builder import Builder
from anygpu.kernels.codegen.function import declare
from anygpu.kernels.codegen.reader import Reader, widest_run


def generate_tile_store(
    builder: Builder, shape: Shape, run: int, to_anchor: Callable[[Shape], Shape]
) -> None:
    """Declare `store_run(batch, row, column, results)`, for `run` columns from `column`.

    `shape` is (*batch, rows, columns), and `to_anchor` maps an index in it to one in the anchor.
    Results that lie beyond the matrix are dropped.
    """
    *batch, rows, columns = shape
    number = builder.type(builder.problem.anchor.dtype)
    width = widest_run(columns, run)
    reader = Reader(builder, width)
    column: Size = Index("part", columns // width) * width + reader.lane
    index = sizes.unravel(Index("batch", sizes.product(batch)), tuple(batch))
    reader.write_epilogue(to_anchor((*index, Index("row", rows), column)), "results")
    reader.finish(f"void store_part(int batch, int row, int part, {number} results[{width}])")

    declare(
        builder,
        f"void store_run(int batch, int row, int column, {number} results[{run}])",
        [
            f"[unroll] for (int first = 0; first < {run}; first += {width}) {{",
            f"    {number} part[{width}];",
            f"    [unroll] for (int i = 0; i < {width}; i++) part[i] = results[first + i];",
            f"    if (row < {builder.size(rows)} && column + first < {builder.size(columns)})",
            f"        store_part(batch, row, int(uint(column + first) / {width}), part);",
            "}",
        ],
    )
