"""The meta-command for products of few rows with quantised weights, as a language model decodes."""

import functools
import itertools
import math
from collections.abc import Iterator

from anygpu.ir import dtypes
from anygpu.kernels.codegen.tiles import HALF_RUN
from anygpu.kernels.matrix import codes, fragment
from anygpu.kernels.matrix.vector import FewRows, Tiling, few_rows_of, fill_skeleton
from anygpu.kernels.matrix.vector_weights import Run
from anygpu.kernels.problem import Launch, Problem
from anygpu.kernels.registry import Candidate, metacommand
from anygpu.ops import matrix

_PIECE, _ACROSS, _INNER = Run(8, 4), 8, 4
_THREADS_A_CORE = 1024
THREADS, TURNS = (64, 128, 256, 512, 1024), (1, 2, 4, 8)


def _build(problem: Problem, work: FewRows, tiling: Tiling) -> list[Launch]:
    codes.generate_codes(builder := fragment.begin(problem, dtypes.float16), work.weights)
    groups = fill_skeleton(builder, work, tiling, HALF_RUN)
    return [builder.launch("matrix/vector_fragments.slang", groups, subgroups=True)]


def _cost(work: FewRows, tiling: Tiling, cores: int) -> float:
    """A subgroup has few loads in flight, so the best tiling has as many as the cores hold."""
    tiles = work.batch * -(-work.columns // tiling.columns)
    threads = min(cores * _THREADS_A_CORE / max(tiles, 1), work.depth / 2)
    return abs(math.log2(tiling.threads / max(threads, 128))) + abs(math.log2(tiling.turns / 2))


@metacommand(
    *matrix.MATMULS,
    sample=lambda graph: [*codes.layer(graph, 3, 264, 1120), *codes.layer(graph, 1, 32, 64, 8)],
    priority=2,
    speculative=True,
)
def fragment_vector_product(problem: Problem) -> Iterator[Candidate]:
    device, anchor = problem.capabilities, problem.anchor
    if codes.packed_words(problem, anchor.inputs[1]) is None or not (work := few_rows_of(problem)):
        return
    words = [codes.packed_words(problem, x) for x in work.weights]
    is_alike = len({None if x is None else x.shape for x in words}) == 1
    if not is_alike or (work.norm is None and not problem.is_half(anchor.inputs[0])):
        return
    choices = itertools.product(TURNS, (x for x in THREADS if x <= device.threads))
    tilings = [Tiling(_PIECE, *each, _ACROSS, _INNER) for each in choices]
    fitting = (x for x in tilings if work.shared_memory(x, device.subgroup) <= device.shared_memory)
    for tiling in sorted(fitting, key=lambda x: _cost(work, x, device.cores)):
        build = functools.partial(_build, problem, work, tiling)
        yield Candidate(str(tiling), build, tested_as="any")
