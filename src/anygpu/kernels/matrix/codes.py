"""Weights that are quantised in blocks: the order in which codes.slang wants them, and its loader.

A thread takes a run of eight depths in four neighbouring columns, so the words of such a run lie
together, and so do the scales of 32 columns.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from anygpu import ops
from anygpu.ir import sizes
from anygpu.ir.graph import CONSTANT, Graph, Value, walk
from anygpu.ir.rewrite import rewrite
from anygpu.ir.sizes import Index, Shape
from anygpu.kernels.codegen.builder import Builder
from anygpu.kernels.codegen.dequantise import (
    ONE,
    ZERO,
    Affine,
    Element,
    IsStored,
    affine_of,
    as_float,
    field_of,
)
from anygpu.kernels.codegen.prefetch import Prefetcher
from anygpu.kernels.problem import PACK, Problem, pack
from anygpu.ops import views

BLOCK = 32  # of the depth, and of the columns
_RUN, _COLUMNS = 8, 4
# Of (matrix, group, g, column, block, t, word), and of (matrix, group, column, block).
_WORDS_ORDER, _SCALES_ORDER = (0, 1, 4, 6, 2, 5, 3), (0, 1, 3, 2)


class Coding(NamedTuple):
    bits: int
    affine: Affine  # of a run's first weight
    words: list[Element]  # of that run


def _number(element: Element) -> object:
    value, position = element.value, sizes.ravel(element.at, element.value.shape)
    is_fixed = value.op is CONSTANT and isinstance(position, int)
    return value.attrs["array"].item(position) if is_fixed else None


def _coding(is_stored: IsStored, weights: Value, column: sizes.Size) -> Coding | None:
    """If each run has one scale and one zero point, and its codes fill words from the bottom."""
    *batch, depths, _ = weights.shape
    matrix = sizes.unravel(Index("matrix", sizes.product(batch)), tuple(batch))
    first = Index("run", depths // _RUN) * _RUN
    run = [affine_of(is_stored, weights, (*matrix, first + at, column)) for at in range(_RUN)]
    fields = [x for each in run if (x := field_of(is_stored, each.code))]
    if len(fields) < _RUN or any(each[:2] != run[0][:2] for each in run):
        return None
    if not (bits := {0xF: 4, 0xFF: 8}.get(fields[0].mask)):
        return None
    count = 32 // bits
    words = [field.word for field in fields[::count]]
    found = [(field.word, _number(field.shift)) for field in fields]
    expected = [(words[depth // count], depth % count * bits) for depth in range(_RUN)]
    return Coding(bits, run[0], words) if found == expected else None


def coding_of(weights: Value) -> Coding | None:
    """Of weights (*batch, depth, columns) that have not been `packed` yet."""
    *batch, depth, columns = weights.shape
    if not all(isinstance(x, int) for x in weights.shape) or not sizes.is_multiple(depth, BLOCK):
        return None
    coding = _coding(lambda x: x.op in (CONSTANT, PACK), weights, Index("column", columns))
    if coding is None or coding.words[0].value.op is not PACK:
        return None
    shape = (*batch, columns, depth * coding.bits // 32)
    return coding if coding.words[0].value.shape == shape else None


def packed(weights: Value, coding: Coding) -> Value:
    """The same, computed from copies of its constants in the order of the threads."""
    *batch, depth, columns = weights.shape
    matrices, groups = sizes.product(batch), sizes.ceil_divide(columns, BLOCK)
    words, others = coding.words[0].value, [x.value for x in coding.affine[:2] if x is not None]

    def rule(x: Value) -> Value | None:
        if x is words:
            parts: Shape = (_RUN, _COLUMNS, depth // BLOCK, BLOCK // _RUN, coding.bits // 4)
            x, order = x.inputs[0], tuple(_WORDS_ORDER)
        elif x in others and x.op is CONSTANT and x.shape[: len(batch) + 1] == (*batch, columns):
            parts, order = (BLOCK, x.size // (matrices * columns)), _SCALES_ORDER
        else:
            return None
        lines = views.reshape(x, (matrices, columns, -1))
        padded = views.pad(lines, [(0, groups * BLOCK - columns), (0, 0)])
        copy = pack(views.reshape(padded, (matrices, groups, *parts)), order)
        return views.reshape(
            views.narrow(views.reshape(copy, padded.shape), 1, 0, columns), x.shape
        )

    return rewrite([weights], rule)[0]


def packed_words(problem: Problem, weights: Value) -> Value | None:
    """The constant that holds the codes, if the layout pass has `packed` them."""
    inside = walk([weights], stop=lambda x: problem.source(x) is not None)
    words = next((x for x in inside if x.op is PACK and x.attrs["order"] == _WORDS_ORDER), None)
    column = Index("column", weights.shape[-1])
    return words if words is not None and _coding(problem.source, weights, column) else None


def generate_codes(builder: Builder, weights: Sequence[Value]) -> None:
    """Declare `load_codes` and `use_codes`, for weights that are all coded like the first."""
    reader, groups = Prefetcher(builder, _COLUMNS), sizes.ceil_divide(weights[0].shape[-1], BLOCK)
    column = Index("part", groups * BLOCK // _COLUMNS) * _COLUMNS + reader.lane
    for number, value in enumerate(weights):
        coding = _coding(builder.problem.source, value, column)
        assert coding is not None
        for place, word in enumerate(coding.words):
            reader.write_lanes(f"words[{number}][{place}]", reader.read(*word))
        reader.write_lanes(f"scale[{number}]", as_float(reader, coding.affine.scale, ONE))
        reader.write_lanes(f"zero[{number}]", as_float(reader, coding.affine.zero, ZERO))
        builder.define(BITS=coding.bits, PRODUCTS=len(weights))
    each = f"[PRODUCTS][{_COLUMNS}]"
    results = f"out uint words[PRODUCTS][BITS / 4][4], out float zero{each}, out float scale{each}"
    reader.finish_halves("codes", "int matrix, int run, int part", results)


def random_weights(graph: Graph, depth: int, columns: int, bits: int = 4) -> Value:
    numbers, blocks = np.random.default_rng(len(graph.inputs)), (columns, depth // BLOCK)
    words = graph.constant(numbers.integers(0, 2**32, (columns, depth * bits // 32), np.uint32))
    codes = ops.reshape(ops.cast(ops.unpack_bits(words, bits), "float16"), (*blocks, BLOCK))
    scales = graph.constant(numbers.uniform(-4, 4, (*blocks, 1)) / 2**bits / depth**0.5, "float16")
    return ops.transpose(ops.reshape((codes - 2 ** (bits - 1)) * scales, (columns, depth)))


def layer(graph: Graph, rows: int, columns: int, depth: int, bits: int = 4) -> list[Value]:
    """A product with such weights, for a device's tests."""
    a = graph.input(f"a{bits}", (rows, depth), "float16")
    return [a @ random_weights(graph, depth, columns, bits)]
