"""States a matmul or a convolution as a batch of matrix products, and fills in the skeleton."""

from collections.abc import Callable
from dataclasses import dataclass

from anygpu.ir import sizes
from anygpu.ir.graph import Value
from anygpu.ir.sizes import Index, Shape, Size
from anygpu.kernels.codegen.builder import Builder
from anygpu.kernels.codegen.epilogue import generate_tile_store
from anygpu.kernels.codegen.reader import Reader
from anygpu.kernels.codegen.tiles import Tiles
from anygpu.kernels.problem import Problem
from anygpu.ops import indexing, matrix, views


@dataclass(frozen=True)
class Product:
    a: Value  # (*batch, rows, depth)
    b: Value  # (*batch, depth, columns)
    to_anchor: Callable[[Shape], Shape]

    @property
    def batch(self) -> Size:
        return sizes.product(self.a.shape[:-2])

    @property
    def rows(self) -> Size:
        return self.a.shape[-2]

    @property
    def depth(self) -> Size:
        return self.b.shape[-2]

    @property
    def columns(self) -> Size:
        return self.b.shape[-1]

    def directions(self, problem: Problem, run: int) -> tuple[bool, bool]:
        """For each operand, whether its runs should lie along the depth."""
        a, b = (Tiles(x, axis, run, run, run) for x, axis in ((self.a, -2), (self.b, -1)))
        return a.prefers_depth(problem), b.prefers_depth(problem)


def patches(conv: Value) -> Value:
    """The windows that a convolution reads: (batch, channels, *positions, *kernel)."""
    x, weights = conv.inputs
    padded = views.pad(x, conv.attrs["padding"])
    return views.windows(padded, weights.shape[2:], conv.attrs["stride"], conv.attrs["dilation"])


def _convolution(conv: Value) -> Product:
    """Rows are pixels, and the depth runs over the window and, innermost, the channels."""
    weights, groups, n = conv.inputs[1], conv.attrs["groups"], conv.rank - 2
    batch, outputs, *spatial = conv.shape
    _, inputs, *kernel = weights.shape
    pixels, columns = (batch, *spatial), outputs // groups
    depth = inputs * sizes.product(kernel)

    a = views.reshape(patches(conv), (batch, groups, inputs, *spatial, *kernel))
    a = views.transpose(a, (1, 0, *range(3, 3 + 2 * n), 2))
    b = views.reshape(weights, (groups, columns, inputs, *kernel))
    b = views.transpose(b, (0, *range(3, 3 + n), 2, 1))

    def to_anchor(index: Shape) -> Shape:
        group, row, column = index
        image, *position = sizes.unravel(row, pixels)
        return (image, group * columns + column, *position)

    a = views.reshape(a, (groups, sizes.product(pixels), depth))
    return Product(a, views.reshape(b, (groups, depth, columns)), to_anchor)


def as_weights(anchor: Value, b: Value) -> Value:
    """The second input of `anchor`, given the `b` of its product."""
    if anchor.op in matrix.MATMULS:
        return b
    outputs, inputs, *kernel = anchor.inputs[1].shape
    n = len(kernel)
    b = views.reshape(b, (b.shape[0], *kernel, inputs, b.shape[2]))
    b = views.transpose(b, (0, n + 2, n + 1, *range(1, n + 1)))
    return views.reshape(b, (outputs, inputs, *kernel))


def product_of(anchor: Value) -> Product:
    if anchor.op is matrix.MATMUL:
        return Product(anchor.inputs[0], anchor.inputs[1], lambda index: index)
    if anchor.op is matrix.INDEXED_MATMUL:
        a, b, chosen = anchor.inputs
        return Product(a, indexing.take(b, chosen, 0), lambda index: index)
    return _convolution(anchor)


def matrices_of(anchor: Value) -> Value:
    """The `b` of its product, but with each matrix once. `matrix_of` gives a batch's."""
    return anchor.inputs[1] if anchor.op is matrix.INDEXED_MATMUL else product_of(anchor).b


def generate_matrix_of(builder: Builder) -> None:
    reader, anchor, code = Reader(builder, 1), builder.problem.anchor, "batch"
    if anchor.op is matrix.INDEXED_MATMUL:
        code = reader.read(anchor.inputs[2], (Index("batch", anchor.shape[0]),)).code
    reader.after.append(f"return {code};")
    reader.finish("int matrix_of(int batch)")


@dataclass(frozen=True)
class Tile:
    """The part of a product that one workgroup handles in one step."""

    m: int
    n: int
    k: int
    stages: int


def fill_skeleton(
    builder: Builder,
    product: Product,
    tile: Tile,
    run: int,
    along_depth: tuple[bool, bool],
    result_run: int,
) -> Size:
    """Generate the loaders and the epilogue. Returns the number of workgroups."""
    Tiles(product.a, -2, tile.m, tile.k, run).generate(builder, "a", along_depth[0])
    Tiles(product.b, -1, tile.n, tile.k, run).generate(builder, "b", along_depth[1])
    results = (*product.a.shape[:-1], product.columns)
    generate_tile_store(builder, results, result_run, product.to_anchor, (tile.m, tile.n))
    builder.define(A_ALONG_DEPTH=along_depth[0], B_ALONG_DEPTH=along_depth[1])
    return define_tiles(builder, product, tile)


def define_tiles(builder: Builder, product: Product, tile: Tile) -> Size:
    """Returns the number of workgroups."""
    builder.define(TILE_M=tile.m, TILE_N=tile.n, TILE_K=tile.k, STAGES=tile.stages)
    builder.define(BATCHED=product.batch != 1)
    down = sizes.ceil_divide(product.rows, tile.m)
    across = sizes.ceil_divide(product.columns, tile.n)
    builder.sizes(TILES_M=down, TILES_N=across, STEPS=sizes.ceil_divide(product.depth, tile.k))
    return product.batch * down * across
