"""Launches a pass of resampling."""

from collections.abc import Iterator

from anygpu.ir import sizes
from anygpu.ir.graph import Value
from anygpu.ir.sizes import Index, Shape
from anygpu.kernels.codegen.builder import Builder
from anygpu.kernels.codegen.reader import Reader
from anygpu.kernels.problem import Launch, Problem
from anygpu.kernels.registry import Candidate, kernel
from anygpu.ops import resampling

_THREADS = 128


def _arguments(value: Value) -> tuple[Shape, str]:
    """An index into `value`, and the parameters of a function that takes it."""
    index = tuple(Index(f"axis{axis}", size) for axis, size in enumerate(value.shape))
    return index, ", ".join(f"int axis{axis}" for axis in range(value.rank))


def _build(problem: Problem) -> list[Launch]:
    builder, anchor = Builder(problem), problem.anchor
    for name, operand in zip(("load", "load_first", "load_weight"), anchor.inputs, strict=True):
        reader, (index, parameters) = Reader(builder, 1), _arguments(operand)
        reader.emit(f"return {reader.read(operand, index).code};", False)
        reader.finish(f"{builder.type(operand.dtype)} {name}({parameters})")

    epilogue, (index, parameters) = Reader(builder, 1), _arguments(anchor)
    epilogue.write_epilogue(index, "results")
    epilogue.finish(f"void store({parameters}, float results[1])")

    (x, _, weights), axis = anchor.inputs, anchor.attrs["axis"]
    batch, rows, columns, channels = anchor.shape
    pixels = batch * rows * columns
    builder.define(THREADS=_THREADS, CHANNELS=channels, ACROSS=axis == 2)
    builder.sizes(
        PIXELS=pixels, ROWS=rows, COLUMNS=columns, TAPS=weights.shape[2], LAST=x.shape[axis] - 1
    )
    return [builder.launch("resample/resample.slang", sizes.ceil_divide(pixels, _THREADS))]


@kernel(resampling.RESAMPLE)
def resample(problem: Problem) -> Iterator[Candidate]:
    way = "across" if problem.anchor.attrs["axis"] == 2 else "down"
    yield Candidate(way, lambda: _build(problem))
