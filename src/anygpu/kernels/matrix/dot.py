"""The meta-command for int8 products on dot-product instructions: four multiplies in one."""

import dataclasses
from collections.abc import Iterator

from anygpu.backends.base import Feature
from anygpu.kernels.codegen.builder import Builder
from anygpu.kernels.codegen.tiles import BYTE_RUN, NUMBER_RUN
from anygpu.kernels.matrix import scalar
from anygpu.kernels.matrix.cooperative import integer_race, integer_sample
from anygpu.kernels.matrix.product import Product, fill_skeleton
from anygpu.kernels.problem import Launch, Problem
from anygpu.kernels.registry import Candidate, metacommand
from anygpu.ops import convolution, matrix

_BYTES_A_WORD = 4


def _build(tiling: scalar.Tiling, problem: Problem, product: Product) -> list[Launch]:
    """The scalar tile multiply, which takes each word of four bytes for one number."""
    builder = Builder(problem)
    in_bytes = dataclasses.replace(tiling, k=tiling.k * _BYTES_A_WORD)
    groups = fill_skeleton(builder, product, in_bytes, BYTE_RUN, (True, True), NUMBER_RUN)
    builder.define(TILE_K=tiling.k)
    return [scalar.launch(builder, tiling, groups, dot_products=True)]


@metacommand(matrix.MATMUL, convolution.CONV, sample=integer_sample, race=integer_race)
def dot_product(problem: Problem) -> Iterator[Candidate]:
    features = problem.capabilities.features
    if problem.anchor.attrs.get("widen") and Feature.INTEGER_DOT_PRODUCT in features:
        yield from scalar.offer(problem, _build)
