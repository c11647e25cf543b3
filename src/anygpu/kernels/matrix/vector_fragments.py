"""The meta-command for products of few rows with quantised weights, as a language model decodes."""

import functools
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
_THREADS, _TURNS = (128, 256, 512, 1024), 2


def _build(problem: Problem, work: FewRows, tiling: Tiling) -> list[Launch]:
    codes.generate_codes(builder := fragment.begin(problem, dtypes.float16), work.weights)
    groups = fill_skeleton(builder, work, tiling, HALF_RUN)
    return [builder.launch("matrix/vector_fragments.slang", groups, subgroups=True)]


def _misfit(work: FewRows, threads: int, cores: int) -> float:
    """A subgroup keeps few loads in flight, so it is best to have as many as the cores hold."""
    tiles = work.batch * -(-work.columns // (_ACROSS * _PIECE.columns))
    best = min(cores * _THREADS_A_CORE / max(tiles, 1), work.depth / _TURNS)
    return abs(math.log2(threads / best))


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
    for threads in sorted(_THREADS, key=lambda x: _misfit(work, x, device.cores)):
        tiling = Tiling(_PIECE, _TURNS, threads, _ACROSS, _INNER)
        has_room = work.shared_memory(tiling, device.subgroup) <= device.shared_memory
        if has_room and threads <= device.threads:
            build = functools.partial(_build, problem, work, tiling)
            yield Candidate(str(tiling), build, tested_as="any")
