"""Convolutions with almost no channels in a group, which would fill one column of each tile."""

import functools
from collections.abc import Iterator
from dataclasses import dataclass

from anygpu.ir import dtypes, sizes
from anygpu.ir.graph import Value
from anygpu.ir.sizes import Index, Shape
from anygpu.kernels.codegen.builder import Builder
from anygpu.kernels.codegen.epilogue import generate_tile_store
from anygpu.kernels.codegen.reader import Reader, widest_run
from anygpu.kernels.matrix.product import patches
from anygpu.kernels.problem import Launch, Problem
from anygpu.kernels.reduce.reduce import Reduction, candidates
from anygpu.kernels.registry import Candidate, kernel
from anygpu.ops import convolution, views
from anygpu.ops.elementwise import cast

_THREADS = 128
_MOST_TAPS = 32  # in a row of the kernel
_MOST_UNROLLED = 9  # taps of a kernel whose rows are unrolled too
_FOR_THE_REST = 32  # registers
_THREADS_TO_FILL_A_CORE = 384


def is_depthwise(conv: Value) -> bool:
    outputs, inputs = conv.inputs[1].shape[:2]
    groups = conv.attrs["groups"]
    return groups > 1 and inputs in (1, 2) and outputs // groups in (1, 2, 3, 4)


@dataclass(frozen=True)
class _Block:
    """The positions and the channels of a thread."""

    count: int
    width: int

    @property
    def registers(self) -> int:
        """For its sums, and for the weights that they need at once."""
        return _FOR_THE_REST + self.width * 2 * self.count


def _build(problem: Problem, block: _Block) -> list[Launch]:
    builder, conv, width = Builder(problem), problem.anchor, block.width
    (batch, channels, *outer, length), weights = conv.shape, conv.inputs[1]
    padded, (*rows, taps) = views.pad(conv.inputs[0], conv.attrs["padding"]), weights.shape[2:]
    (*strides, stride), gaps = conv.attrs["stride"], conv.attrs["dilation"][:-1]
    lines, values = (batch, *outer), f"out float values[{width}]"
    image, *position = sizes.unravel(Index("line", sizes.product(lines)), lines)
    row = sizes.unravel(Index("row", sizes.product(rows)), tuple(rows))
    run = Index("run", channels // width) * width

    reader = Reader(builder, width)
    parts = zip(position, strides, row, gaps, strict=True)
    at = (*(i * step + tap * gap for i, step, tap, gap in parts), Index("column", padded.shape[-1]))
    reader.write_lanes("values", reader.read(padded, (image, run + reader.lane, *at)))
    reader.finish(f"void load_input(int line, int row, int column, int run, {values})")
    reader = Reader(builder, width)
    term = reader.read(weights, (run + reader.lane, 0, *row, Index("tap", taps)))
    reader.write_lanes("values", term)
    reader.finish(f"void load_weights(int row, int tap, int run, {values})")

    def to_anchor(index: Shape) -> Shape:
        return (index[0], index[-1], *index[1:-1])

    generate_tile_store(builder, (*lines, length, channels), width, to_anchor, (block.count, width))
    size = sizes.product(weights.shape[2:])
    is_small = problem.specialised and isinstance(size, int) and size <= _MOST_UNROLLED
    builder.define(THREADS=_THREADS, COUNT=block.count, WIDTH=width, TAPS=taps, STRIDE=stride)
    builder.define(UNROLL_ROWS="UNROLL_FOR_SPEED" if is_small else "[loop]")
    blocks = sizes.ceil_divide(length, block.count)
    items = sizes.product(lines) * blocks * (channels // width)
    builder.sizes(ITEMS=items, BLOCKS=blocks, RUNS=channels // width)
    builder.sizes(KERNEL_ROWS=sizes.product(rows), LAST_COLUMN=padded.shape[-1] - 1)
    return [builder.launch("matrix/depthwise.slang", sizes.ceil_divide(items, _THREADS))]


def _in_blocks(problem: Problem) -> Iterator[Candidate]:
    conv, device, roughly = problem.anchor, problem.capabilities, problem.guards.roughly
    taps, stride = conv.inputs[1].shape[-1], conv.attrs["stride"][-1]
    is_plain = conv.inputs[1].shape[:2] == (conv.attrs["groups"], 1)
    if not (is_plain and isinstance(taps, int) and stride < taps <= _MOST_TAPS):
        return
    if conv.attrs["dilation"][-1] != 1 or conv.dtype not in dtypes.FLOATS - {dtypes.float64}:
        return
    length, size = max(roughly(conv.shape[-1]), 1), roughly(conv.size)

    def time(block: _Block) -> float:
        """In instructions of a thread that has its core's share of the work."""
        loads = (block.count - 1) * stride + 2 * taps
        each: int = block.width * (block.count * taps + loads) + 6 * loads
        threads = size / length / block.width * -(-length // block.count)
        return each * (threads + device.cores * _THREADS_TO_FILL_A_CORE)

    widths = {widest_run(conv.shape[1], most) for most in (4, 16 // conv.dtype.itemsize)}
    # A narrow window waits for memory, which more threads hide better.
    blocks = [_Block(count, width) for count in (1, 2, 4) if count < taps for width in widths]
    for block in sorted(blocks, key=time):
        build = functools.partial(_build, problem, block)
        yield Candidate(f"{block.count}x{block.width}", build, registers=block.registers)


def _as_a_reduction(problem: Problem) -> Iterator[Candidate]:
    conv = problem.anchor
    weights, groups, n = conv.inputs[1], conv.attrs["groups"], conv.rank - 2
    batch, outputs, *spatial = conv.shape
    _, inputs, *kernel = weights.shape

    # Both as (batch, outputs, *positions, inputs, *kernel).
    x = views.reshape(patches(conv), (batch, groups, 1, inputs, *spatial, *kernel))
    x = views.broadcast_to(x, (batch, groups, outputs // groups, inputs, *spatial, *kernel))
    x = views.move_axis(views.reshape(x, (batch, outputs, inputs, *spatial, *kernel)), 2, 2 + n)
    weights = views.reshape(weights, (outputs, *[1] * n, inputs, *kernel))
    terms = cast(x, conv.dtype) * cast(weights, conv.dtype)

    window = tuple(range(2 + n, terms.rank))
    return candidates(problem, Reduction(terms, "sum", window, (*window, 0, *range(2, 2 + n), 1)))


@kernel(convolution.CONV, priority=1)
def depthwise(problem: Problem) -> Iterator[Candidate]:
    if is_depthwise(problem.anchor):
        yield from _in_blocks(problem)
        yield from _as_a_reduction(problem)
