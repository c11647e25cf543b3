"""Finds a cutoff a byte at a time: one launch for each byte, and one that gives the answer."""

import functools
from collections.abc import Iterator

from anygpu.ir import dtypes, sizes
from anygpu.kernels.codegen.passes import THREADS, Pass
from anygpu.kernels.problem import Launch, Problem, Stored
from anygpu.kernels.registry import Candidate, kernel
from anygpu.ops import nucleus

_LEVELS = nucleus.KEY_BITS // 8
_PARTS = 32  # of a row, each with a histogram of its own


def _build(problem: Problem) -> list[Launch]:
    (gaps, amount), launches = problem.anchor.inputs, []
    rows, length = gaps.shape
    histograms = Stored.dense(dtypes.float32, (rows * _LEVELS * _PARTS, THREADS))
    for level in range(_LEVELS + 1):
        builder = Pass(problem)
        if level:
            builder.loads(amount=amount, histogram=histograms)
        if level < _LEVELS:
            builder.loads(gap=gaps)
            builder.stores(histogram=histograms)
        else:
            builder.stores(cutoff=problem.target)
        builder.define(LEVEL=level, LEVELS=_LEVELS, PARTS=_PARTS, WIDEST_GAP=nucleus.WIDEST_GAP)
        builder.define(BY_MASS=problem.anchor.attrs["by_mass"])
        builder.sizes(LENGTH=length, SHARE=sizes.ceil_divide(length, _PARTS))
        groups = rows * (_PARTS if level < _LEVELS else 1)
        launches.append(builder.launch("nucleus/nucleus.slang", groups))
    return launches


@kernel(nucleus.CUTOFF, epilogue=False)
def cutoff(problem: Problem) -> Iterator[Candidate]:
    yield Candidate("radix", functools.partial(_build, problem))
