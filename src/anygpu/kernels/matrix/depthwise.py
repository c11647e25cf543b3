"""Convolutions with almost no channels in a group, as a sum over each window.

On the skeleton they would fill one column of each tile.
"""

from collections.abc import Iterator

from anygpu.ir.graph import Value
from anygpu.kernels.matrix.product import patches
from anygpu.kernels.problem import Problem
from anygpu.kernels.reduce.reduce import Reduction, candidates
from anygpu.kernels.registry import Candidate, kernel
from anygpu.ops import convolution, views
from anygpu.ops.elementwise import cast


def is_depthwise(conv: Value) -> bool:
    outputs, inputs = conv.inputs[1].shape[:2]
    groups = conv.attrs["groups"]
    return groups > 1 and inputs in (1, 2) and outputs // groups in (1, 2, 3, 4)


@kernel(convolution.CONV, priority=1)
def depthwise(problem: Problem) -> Iterator[Candidate]:
    conv = problem.anchor
    if not is_depthwise(conv):
        return iter(())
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
